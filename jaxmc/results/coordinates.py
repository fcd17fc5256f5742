"""The names of arrays of draws and of their axes, and the labels along those."""

import datetime
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxmc.base.module import PyTree
from jaxmc.diagnostics.names import Names


def named_leaves(tree: PyTree) -> list[tuple[str, Any]]:
    """Each array of a pytree, with the name that a summary gives it."""
    names = Names(jax.tree.map(lambda _: np.empty((1, 1)), tree))
    return [(names[index], leaf) for index, leaf in enumerate(jax.tree.leaves(tree))]


def axis_names(name: str, ndim: int, given: Sequence[str | None] = ()) -> list[str]:
    """A name for each axis of an array, as ArviZ makes them where none is given."""
    padded = [*given, *[None] * ndim][:ndim]
    return [f"{name}_dim_{axis}" if dim is None else str(dim) for axis, dim in enumerate(padded)]


def plain_labels(labels: Iterable[Any]) -> Any:
    """Labels in a form that can be saved: all text, all numbers, or an array of times. Others become text."""
    items = list(np.asarray(labels) if isinstance(labels, jax.Array) else labels)
    if items and all(map(_is_plain_time, items)):
        return np.array(items, "datetime64[us]")
    items = [item.item() if isinstance(item, np.number | np.bool_) else item for item in items]
    return items if all(isinstance(item, int | float) for item in items) else [str(item) for item in items]


def check_labels(
    shapes: Mapping[str, Sequence[int]], dims: Mapping[str, Any], coords: Mapping[str, Any]
) -> None:
    """Raise unless `dims` names axes of arrays with these `shapes`, and `coords` fits those axes."""
    for name, axes in dims.items():
        if name not in shapes:
            raise ValueError(f"dims has an entry {name!r}, but the variables are {sorted(shapes)}.")
        if isinstance(axes, str) or len(axes) > len(shapes[name]):
            raise ValueError(
                f"dims[{name!r}] must be a list with a name for each axis of shape {tuple(shapes[name])}, "
                f"but is {axes!r}."
            )
        for dim, length in zip(axes, shapes[name], strict=False):
            if dim in coords and len(coords[dim]) != length:
                raise ValueError(
                    f"coords[{dim!r}] has {len(coords[dim])} labels, but that axis of {name} has length "
                    f"{length}. Give one label for each entry."
                )


def labelled_names(draws: PyTree, annotations: Mapping[str, Any]) -> list[str]:
    """The name of each scalar parameter, such as `effect[Leeds,0]`, with labels where there are some."""
    names = []
    for name, leaf in named_leaves(draws):
        labels = axis_labels(name, leaf.shape[2:], annotations)
        names += [f"{name}[{','.join(where)}]" if labels else name for where in itertools.product(*labels)]
    return names


def axis_labels(name: str, shape: Sequence[int], annotations: Mapping[str, Any]) -> list[list[str]]:
    """For each axis of an array, its labels as text, or else its positions."""
    axes = zip(axis_names(name, len(shape), annotations.get("dims", {}).get(name, ())), shape, strict=True)
    return [list(_texts(annotations.get("coords", {}).get(dim, range(length)))) for dim, length in axes]


def _is_plain_time(label: Any) -> bool:
    return isinstance(label, datetime.date | np.datetime64) and getattr(label, "tzinfo", None) is None


def _texts(labels: Any) -> Iterable[str]:
    is_time = isinstance(labels, np.ndarray) and labels.dtype.kind == "M"
    return np.datetime_as_string(labels, "auto") if is_time else map(str, labels)
