"""Choose scalar parameters from a pytree of draws by name."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxmc.base.module import PyTree
from jaxmc.results.coordinates import axis_labels, named_leaves

MOST_NAMED = 12
"""The most arrays that an error message names."""


def numbered(draws: PyTree) -> list[tuple[str, np.ndarray]]:
    """Each array's name, and the numbers that its entries have among all the parameters."""
    found, count = [], 0
    for name, leaf in named_leaves(draws):
        found.append((name, count + np.arange(math.prod(leaf.shape[2:])).reshape(leaf.shape[2:])))
        count += found[-1][1].size
    return found


def chosen(draws: PyTree, names: str | Iterable[str] | None, annotations: Mapping[str, Any]) -> np.ndarray:
    """The numbers of the parameters that `names` picks, in the order asked for. None picks all."""
    arrays = numbered(draws)
    if names is None:
        return np.arange(sum(numbers.size for _, numbers in arrays))
    asked = [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
    if not asked or not all(isinstance(name, str) for name in asked):
        raise TypeError(f"names must be a name or a list, such as {arrays[0][0]!r}, but is {names!r}.")
    picks = [number for name in asked for number in _matches(arrays, name, annotations).tolist()]
    return np.array(list(dict.fromkeys(picks)))


def _matches(arrays: list[tuple[str, np.ndarray]], name: str, annotations: Mapping[str, Any]) -> np.ndarray:
    found = [numbers.ravel() for stem, numbers in arrays if f"{stem}.".startswith(f"{name}.")]
    for stem, numbers in [] if found else arrays:
        if name.startswith(f"{stem}[") and name.endswith("]"):
            labels, texts = axis_labels(stem, numbers.shape, annotations), name[len(stem) + 1 : -1].split(",")
            try:
                subscripts = [_subscript(text.strip(), labels[axis]) for axis, text in enumerate(texts)]
                found = [np.ravel(numbers[*subscripts])]
            except (IndexError, TypeError, ValueError) as error:
                raise ValueError(f"names has {name!r}, but {stem} has shape {numbers.shape}.") from error
    if not sum(map(len, found)):
        known = ", ".join([stem for stem, _ in arrays[:MOST_NAMED]] + ["..."] * (len(arrays) > MOST_NAMED))
        raise ValueError(f"No parameter is named {name!r}. The draws hold {known}.")
    return np.concatenate(found)


def _subscript(text: str, labels: list[str]) -> int | slice:
    """A label comes before a position, since the label is what the summary shows."""
    if text in labels:
        return labels.index(text)
    ends = [int(end) if end.strip() else None for end in text.split(":")]
    return slice(*ends) if len(ends) > 1 else int(text)
