"""State labels, and the ways in which users name states, sets of states and distributions."""

import contextlib
import functools
import numbers
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.base.arguments import is_traced
from jaxmc.base.module import Array


class Labels:
    """The names of a chain's states.

    A state is named by its label. If no label is a number, its index will do as well.
    """

    def __init__(self, states: Any) -> None:
        if isinstance(states, set | frozenset):
            raise TypeError("states must be in the order of the rows, but is a set. Pass a list.")
        states = states.names if isinstance(states, Labels) else states
        names = states if isinstance(states, range) else tuple(plain(states))
        counting = range(len(names))
        counts = names == counting or all(type(name) is int and name == k for k, name in enumerate(names))
        self.names: Sequence[Any] = counting if counts else tuple(names)
        if self.names is not counting and len(self.indices) < len(names):
            twice = next(name for index, name in enumerate(names) if self.indices[name] != index)
            raise ValueError(f"states must be distinct, but {twice!r} appears more than once.")

    def __len__(self) -> int:
        return len(self.names)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Labels) and self.names == other.names

    def __hash__(self) -> int:
        return len(self.names)

    def index(self, states: Any) -> Array:
        """The index of a state, or the indices of several. Under a trace, an unknown state gives -1."""
        if isinstance(states, list) and (len(states) >= len(self) or not isinstance(self.names, range)):
            with contextlib.suppress(
                KeyError, TypeError
            ):  # A flat list of labels needs none of what follows.
                return np.fromiter(map(self.indices.__getitem__, states), int, len(states))
        if is_traced(states):
            return self._traced_index(jnp.asarray(states))
        if np.ma.is_masked(states):
            raise ValueError("A masked entry is not a state.")
        if isinstance(states, jax.Array | np.ndarray | np.generic):
            states = np.asarray(states)
            if states.dtype.kind in "iu" and (isinstance(self.names, range) or not self._numeric):
                outside = states[(states < 0) | (states >= len(self))]
                if outside.size:
                    raise self._unknown(outside[0].item())
                return states[()]
            return self.index(states.tolist())
        if (index := self._find(states)) is not None:
            return index
        if isinstance(states, str | bytes) or not isinstance(states, Iterable):
            raise self._unknown(states)
        if isinstance(states, tuple) and isinstance(self.names[0], tuple) and self._find(states[0]) is None:
            raise self._unknown(states)
        return np.array([self.index(state) for state in states], int)

    def is_one(self, value: Any) -> bool:
        """Whether `value` stands for one state, and not for several or for a distribution."""
        if hasattr(value, "ndim"):
            return value.ndim == 0
        return isinstance(value, str) or not isinstance(value, Iterable) or self._find(value) is not None

    def mask(self, name: str, states: Any) -> Array:
        """Which states are among `states`. Under a trace, none is if one of them is unknown."""
        if getattr(states, "dtype", None) == np.bool_ and np.ndim(states) == 1:
            return self.values(name, states) != 0
        if isinstance(states, list) and len(states) == len(self) > 2 and {type(s) for s in states} == {bool}:
            return np.array(states)
        indices = self.index(states)
        if is_traced(indices):
            return jnp.zeros(len(self), bool).at[indices].set((indices >= 0).all())
        return np.bincount(np.ravel(indices), minlength=len(self)) > 0

    def values(self, name: str, values: Any, missing: float | None = None) -> Array:
        """One number for each state, from a sequence in their order or a mapping from their labels."""
        if isinstance(values, Mapping) or hasattr(values, "reindex"):
            given = {int(self.index(self._spelled(state))): value for state, value in values.items()}
            if len(given) < len(values):
                raise ValueError(f"{name} has several values for one state.")
            if missing is None and len(given) < len(self):
                absent = next(index for index in range(len(self)) if index not in given)
                raise ValueError(f"{name} has no value for state {self.names[absent]!r}.")
            values = [given.get(index, missing) for index in range(len(self))]
        try:
            values = jnp.asarray(values, float) if is_traced(values) else np.array(unmasked(values), float)
        except ValueError as error:
            raise ValueError(f"{name} must hold a number for each state, but is {values!r}.") from error
        if values.shape != (len(self),):
            raise ValueError(
                f"{name} must hold a number for each of {len(self)} states, but has shape {values.shape}."
            )
        return values

    def of(self, indices: Any) -> Any:
        """The labels of `indices`, in an array of the same shape."""
        return self._array[self.counting().index(np.asarray(indices))]

    def counting(self) -> "Labels":
        """The indices, as labels."""
        return Labels(range(len(self)))

    def listed(self, indices: Any) -> list[Any]:
        """The labels of a vector of indices."""
        return [self.names[index] for index in np.asarray(indices).tolist()]

    def _spelled(self, key: Any) -> Any:
        """A key of a mapping, which as the header of a CSV file or in JSON has become text."""
        return as_parsed(key) if self._find(key) is None and as_parsed(key) in self.indices else key

    def _traced_index(self, states: jax.Array) -> jax.Array:
        whole = not jnp.issubdtype(states.dtype, jnp.floating)
        states = states.astype(int) if whole and states.dtype.itemsize < 4 else states
        if isinstance(self.names, range) or not self._numeric:
            known = (states >= 0) & (states < len(self)) & (states % 1 == 0)
            return jnp.where(known, states.astype(int), -1)
        # A label that the type cannot hold matches nothing, and neither do two that it cannot tell apart.
        limits = np.iinfo(states.dtype) if whole else jnp.finfo(states.dtype)
        held = [
            isinstance(name, int | float)
            and int(limits.min) <= name <= int(limits.max)
            and not (whole and name % 1)
            for name in self.names
        ]
        names = np.array(
            [name if fits else 0 for name, fits in zip(self.names, held, strict=True)], states.dtype
        )
        match = (states[..., None] == names) & np.array(held)
        return jnp.where(match.sum(-1) == 1, match.argmax(-1), -1)

    def _find(self, state: Any) -> int | None:
        state = state.item() if isinstance(state, np.generic) else state
        if not isinstance(self.names, range) and _hashable(state) and state in self.indices:
            return self.indices[state]
        by_index = isinstance(self.names, range) or not self._numeric
        if by_index and isinstance(state, int | float) and state % 1 == 0 and 0 <= int(state) < len(self):
            return int(state)
        return None

    def _unknown(self, state: Any) -> ValueError:
        shown = ", ".join(map(repr, self.names[:8])) + (f", ... ({len(self):,} in all)" * (len(self) > 8))
        return ValueError(f"{state!r} is not a state of this chain. Its states are {shown}.")

    @functools.cached_property
    def indices(self) -> dict[Any, int]:
        """The index of each label."""
        return {name: index for index, name in enumerate(self.names)}

    @functools.cached_property
    def _numeric(self) -> bool:
        return any(isinstance(name, numbers.Number) for name in self.names)

    @functools.cached_property
    def _array(self) -> np.ndarray:
        if len(types := set(map(type, self.names))) == 1 and types <= {int, str, float, bool}:
            with contextlib.suppress(OverflowError):
                return np.array(self.names, types.pop())
        return np.fromiter(self.names, object, len(self))


class Labelled:
    """What a chain in either kind of time tells of its states."""

    _labels: Labels

    @property
    def states(self) -> Sequence[Any]:
        """The labels, in the order of the rows."""
        return self._labels.names

    @property
    def num_states(self) -> int:
        return len(self._labels)

    def index(self, states: Any) -> Array:
        """The index of a state, or the indices of a list of states."""
        return self._labels.index(states)

    def label(self, indices: Any) -> Any:
        """The labels of an array of indices, such as those from `simulate`."""
        return self._labels.of(indices)


def is_gap(value: Any) -> bool:
    """Whether this is None, NaN, NaT or pandas's NA."""
    return value is None or (value == value) is not True


def in_order(names: Iterable[Any]) -> list[Any]:
    """Sorted if they are all strings or all numbers, and otherwise as they came."""
    names = list(names)
    sortable = any(all(isinstance(name, kind) for name in names) for kind in (str, numbers.Real))
    return sorted(names) if sortable else names


def as_parsed(label: Any) -> Any:
    """What a reader of CSV files would make of this text: a number, a truth value, or the text stripped."""
    if not isinstance(label, str):
        return label
    text = label.strip()
    if re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", text):
        return int(text) if text.lstrip("+-").isdigit() else float(text)
    return {"true": True, "false": False}.get(text.lower(), text)


def unmasked(values: Any) -> np.ndarray:
    """An array with NaN for masked entries, where `np.asarray` would show what lies under the mask."""
    return values.astype(float).filled(np.nan) if np.ma.is_masked(values) else np.asarray(values)


def plain(values: Any) -> list[Any]:
    """As Python objects, so that labels print as they were typed."""
    if hasattr(values, "tolist"):
        values = values.tolist()
    values = list(values)
    if any(issubclass(kind, np.generic | np.ndarray | jax.Array) for kind in set(map(type, values))):
        return [value.tolist() if getattr(value, "ndim", None) == 0 else value for value in values]
    return values


def _hashable(value: Any) -> bool:
    return isinstance(value, Hashable) and (not isinstance(value, tuple) or all(map(_hashable, value)))
