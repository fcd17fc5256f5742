"""An array at every value of the few discrete variables that each of its entries depends on."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

ABSENT = -1
"""In a slot, marks an entry that does not use it. `ABSENT - 1 - k` marks one that has its value number k."""

MOST_SLOTS = 18
"""The most variables that one entry may depend on."""


class TooCostlyError(Exception):
    """The factors of the discrete variables are too large to tabulate, or to sum out."""


class Budget(NamedTuple):
    """A table is affordable if it is `small`, or has `few` joint values and at `most` this many numbers."""

    small: int = 2**18
    few: int = 2**9
    most: int = 2**23

    def check(self, sizes: Sequence[int], num_entries: int) -> None:
        """Raise unless that many entries may be tabulated over variables of these `sizes`."""
        count = math.prod(sizes)
        limit = self.most if count <= self.few else self.small
        if len(sizes) > MOST_SLOTS or (count > 1 and count * num_entries > limit):
            raise TooCostlyError


class Table(NamedTuple):
    """An array, tabulated over the discrete variables that each of its entries depends on.

    Variables are numbered. A slot gives, for each entry, the number of one variable that it depends on.
    So `P[z[:-1], z[1:]]` has two slots, however long `z` is. An axis along which `values` or a slot does not
    vary has length 1 there, and that table is no larger than `P`.

    Attributes:
        values: A leading axis for each slot, along which its variable takes each value, then the array's.
        shape: That of the array.
        slots: For each, the variable that fills it at each entry.
        domain: If each entry is just a copy of its variable, the values of these.
    """

    values: Any
    shape: tuple[int, ...]
    slots: tuple[np.ndarray, ...] = ()
    domain: tuple[Any, ...] | None = None

    @property
    def sizes(self) -> tuple[int, ...]:
        """The number of values of each slot."""
        return self.values.shape[: len(self.slots)]

    @property
    def stored(self) -> tuple[int, ...]:
        """The array's shape as it is stored, with length 1 on any axis that is broadcast."""
        return self.values.shape[len(self.slots) :]

    def expanded(self, shape: Sequence[int] | None = None) -> Any:
        """The values, with the array's axes at their full lengths, or at these."""
        wanted = (*self.sizes, *(self.shape if shape is None else shape))
        return self.values if self.values.shape == wanted else jnp.broadcast_to(self.values, wanted)

    def places(self) -> np.ndarray:
        """Where each entry is among those that are held."""
        return np.broadcast_to(np.arange(math.prod(self.stored)).reshape(self.stored), self.shape)

    def variables(self) -> np.ndarray:
        """A row for each entry, and a column for each slot."""
        columns = [np.broadcast_to(slot, self.shape).ravel() for slot in self.slots]
        return np.stack(columns, 1) if columns else np.empty((math.prod(self.shape), 0), int)


class Slots:
    """The slots of a result, gathered from those of its operands."""

    def __init__(self) -> None:
        self.variables: list[np.ndarray] = []
        self.sizes: list[int] = []

    def add(self, variables: np.ndarray, size: int, taken: Sequence[int] = ()) -> int:
        """The slot that now holds `variables`: if possible, one that has no others at the same entries."""
        for index, held in enumerate(self.variables):
            if size == self.sizes[index] and index not in taken:
                agrees = (held == variables) | (held == ABSENT) | (variables == ABSENT)
                if agrees.all():
                    self.variables[index] = compressed(np.where(held == ABSENT, variables, held))
                    return index
        if len(self.sizes) == MOST_SLOTS:
            raise TooCostlyError
        self.variables.append(variables)
        self.sizes.append(size)
        return len(self.sizes) - 1

    def add_all(self, slots: Sequence[np.ndarray], sizes: Sequence[int]) -> list[int]:
        """Another slot for each of these."""
        chosen: list[int] = []
        for variables, size in zip(slots, sizes, strict=True):
            chosen.append(self.add(variables, size, chosen))
        return chosen


def spread(values: Any, axes: Sequence[int], shape: Sequence[int]) -> Any:
    """`values` broadcast to `shape`. Its axis k becomes the axis `axes[k]`."""
    if list(axes) != sorted(axes):
        values = jnp.transpose(values, np.argsort(axes).tolist())
    if values.shape == tuple(shape):
        return values
    return jax.lax.broadcast_in_dim(values, tuple(shape), sorted(axes))


def compressed(array: np.ndarray) -> np.ndarray:
    """With length 1 on each axis that it does not vary along."""
    for axis in range(array.ndim):
        first = array[(slice(None),) * axis + (slice(1),)]
        if array.size and (not array.strides[axis] or (array == first).all()):
            array = first
    return array


def picked(values: Any, places: np.ndarray) -> Any:
    """`values[..., places]`, by a slice if possible: its derivative is far cheaper than a gather's."""
    flat = places.ravel()
    step = int(flat[1] - flat[0]) if flat.size > 1 else 1
    if not flat.size:
        values = values[..., :0]
    elif step and (np.diff(flat) == step).all():
        end = int(flat[-1]) + step
        values = values[..., int(flat[0]) : end if end >= 0 else None : step]
    else:
        values = jnp.take(values, flat, -1, mode="clip")
    return values.reshape(*values.shape[:-1], *places.shape)


def added_at(rows: jax.Array, places: np.ndarray, count: int) -> jax.Array:
    """The sums of the `rows` at each of `count` places. These are in order, and one row may stand for all."""
    first, span = int(places[0]), int(places[-1] - places[0]) + 1
    if np.array_equal(places, np.arange(count)):
        return rows
    rows = jnp.broadcast_to(rows, (*rows.shape[:-1], len(places)))
    if not np.array_equal(places, first + np.arange(span).repeat(len(places) // span)):
        return (
            jnp.zeros((*rows.shape[:-1], count), rows.dtype)
            .at[..., places]
            .add(rows, indices_are_sorted=True, mode="clip")
        )
    rows = rows.reshape(*rows.shape[:-1], span, -1).sum(-1)
    return jnp.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(first, count - first - span)])


def mixed_along(table: Table, axes: Sequence[int], budget: Budget) -> Table:
    """The same array, with slots that do not vary along `axes`, so that an operation may mix those."""
    if all(slot.shape[axis] == 1 for slot in table.slots for axis in axes):
        return table
    rank, joined, choices = len(table.shape), Slots(), []
    for slot, size in zip(table.slots, table.sizes, strict=True):
        along = [length if axis in axes else 1 for axis, length in enumerate(slot.shape)]
        across = [1 if axis in axes else length for axis, length in enumerate(slot.shape)]
        rows = np.moveaxis(slot, axes, range(len(axes))).reshape(math.prod(along), -1)
        known: dict[bytes, int] = {}
        for row in rows:
            if row.tobytes() not in known:
                known[row.tobytes()] = joined.add(compressed(row.reshape(across)), size)
        choices.append(np.reshape([known[row.tobytes()] for row in rows], along))
    budget.check(joined.sizes, math.prod(table.shape))
    grid = np.indices(joined.sizes).reshape(len(joined.sizes), -1)
    old = np.ravel_multi_index([np.moveaxis(grid[choice], rank, 0) for choice in choices], table.sizes)
    values = jnp.take_along_axis(table.values.reshape(-1, *table.stored), old, 0, mode="clip")
    return Table(values.reshape(*joined.sizes, *values.shape[1:]), table.shape, tuple(joined.variables))


@jax.custom_vjp
def guarded(values: Any) -> Any:
    """The identity. An impossible state has no weight, and its 0 * inf must not spoil the gradient."""
    return values


guarded.defvjp(lambda values: (values, None), lambda _, slope: (jnp.where(jnp.isfinite(slope), slope, 0),))
