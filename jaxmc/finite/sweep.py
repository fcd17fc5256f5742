"""Stationary distributions and passage quantities of many small chains at once, with no subtraction.

Products are written out as sums of outer products, which XLA fuses into one pass over the table. The batch
lies along the last axis while rows are too short to fill the processor's vectors.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc.base.arguments import is_traced, namespace
from jaxmc.base.host import on_cpu
from jaxmc.base.module import Array, PyTree
from jaxmc.finite.backend import all_batched, repeat
from jaxmc.finite.elimination import least_flow

MOST_STATES = 80
"""Above this size, LAPACK on each chain is faster."""

SHORT_ROWS = 24
"""Up to this many states, the batch is the last axis."""

SHORT_BLOCK, LONG_BLOCK = 4, 8
"""The most states eliminated in one pass, for short and long rows. More would spill from the registers."""

SHORT_PIECE, LONG_PIECE = 10_000, 128_000
"""The entries taken at once on a CPU: few enough to stay in the cores' caches."""


def in_pieces(solve: Callable[..., PyTree], matrices: jax.Array, *vectors: PyTree) -> PyTree:
    """A function of this module, a piece at a time on a CPU. An outer vmap joins the batch."""
    whole = jax.custom_batching.custom_vmap(functools.partial(_by_pieces, jax.jit(solve, inline=True)))

    @whole.def_vmap
    def _(size: int, batched: Any, *batches: PyTree) -> PyTree:
        found = whole(*(part.reshape(-1, *part.shape[2:]) for part in all_batched(size, batched, batches)))
        found = jax.tree.map(lambda part: part.reshape(size, -1, *part.shape[1:]), found)
        return found, jax.tree.map(lambda _: True, found)

    return whole(matrices, *vectors)


def _by_pieces(solve: Callable[..., PyTree], *batch: jax.Array) -> PyTree:
    size, states, _ = batch[0].shape
    most = max(SHORT_PIECE // states**2, 64) if states <= SHORT_ROWS else max(LONG_PIECE // states**2, 16)
    if size <= most or not on_cpu():
        return solve(*batch)
    num_pieces = -(-size // most)
    count = -(-size // num_pieces)

    def piece(index: Array, results: PyTree) -> PyTree:
        # The last piece overlaps the one before it, so that one program serves all.
        part = (jax.lax.dynamic_slice_in_dim(each, index * count, count) for each in batch)
        store = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=index * count, axis=0)
        return jax.tree.map(store, results, solve(*part))

    shapes = jax.eval_shape(solve, *(each[:count] for each in batch))
    blank = jax.tree.map(lambda like: jnp.zeros((size, *like.shape[1:]), like.dtype), shapes)
    return jax.lax.fori_loop(0, num_pieces, piece, blank)


def laws(matrices: Array, totals: Array) -> tuple[Array, Array]:
    """The stationary distributions, and whether each is sound: whether its chain is irreducible and no flow
    is tiny.

    The chains are `matrices` over their row `totals`, with 0 for entries that are negative by rounding.
    """
    xp, layout = namespace(matrices), _Layout(matrices.shape[1])
    table, stages = layout.stored(xp.maximum(matrices, 0).transpose(1, 2, 0)), []
    least = xp.ones_like(table[0, 0])
    while len(table) > 1:
        count = min(layout.block, len(table) - 1)
        onward = table[:count, count:]
        visits, least = _visits(table[:count, :count], layout.total(onward, 1), least)
        stages.append(layout.product(table[count:, :count], layout.stored(visits)))
        table = layout.product(stages[-1], onward, table[count:, count:])
    mass = xp.ones_like(table[0])
    for inward in reversed(stages):
        mass = layout.joined(layout.total(inward, 0, mass), mass)
    return _normalised(mass * totals.T, least, least_flow(matrices))


def rooted_laws(matrices: Array, totals: Array) -> tuple[Array, Array, Array, Array]:
    """`laws`, and what a derivative needs: a heavy state as a mask, and the most jumps before reaching it."""
    size, layout = matrices.shape[1], _Layout(matrices.shape[1])
    moves = layout.stored(
        jnp.where(jnp.eye(size, dtype=bool), 0, jnp.maximum(matrices, 0)).transpose(1, 2, 0)
    )
    leaving = layout.total(moves, 1)
    heaviest = (layout.total(moves, 0) / leaving).argmax(0)
    root = jnp.arange(size)[:, None] == heaviest
    entering = jnp.maximum(jax.vmap(operator.getitem)(matrices, heaviest), 0).T
    jumps, visits, least = _solved(layout, moves, root, leaving, entering)
    mass, sound = _normalised(jnp.where(root, 1, visits) * totals.T, least, least_flow(matrices))
    return mass, sound, root.T, functools.reduce(jnp.maximum, jumps)


def accumulated(matrices: Array, totals: Array, costs: Array, stop: Array) -> tuple[Array, Array]:
    """The expected sum of `costs` before each chain reaches `stop`, and whether it is sound."""
    moves = jnp.maximum(matrices, 0).transpose(1, 2, 0)
    found, _, least = _solved(_Layout(len(moves)), moves, stop.T, (costs * totals).T, None)
    return found.T, (least > least_flow(matrices)) & jnp.isfinite(_total(found))


def visited(matrices: Array, totals: Array, starts: Array, stop: Array) -> tuple[Array, Array]:
    """The expected visits to each state outside `stop` before reaching it, from `starts`, likewise."""
    moves = jnp.maximum(matrices, 0).transpose(1, 2, 0)
    _, found, least = _solved(_Layout(len(moves)), moves, stop.T, jnp.zeros_like(totals.T), starts.T)
    return found.T * totals, (least > least_flow(matrices)) & jnp.isfinite(_total(found))


def _solved(layout: "_Layout", rates: Array, stop: Array, costs: Array, starts: Array) -> tuple[Any, ...]:
    """M⁻¹ costs, any starts M⁻¹, and the least pivot. Vectors are indexed (state, chain)."""
    size = len(rates)
    # Two more columns hold the probability of ending and the cost. A state in `stop` ends at once, for free.
    more = jnp.stack([stop.astype(rates.dtype), jnp.where(stop, 0, costs)], 1)
    table = layout.concatenated([jnp.where(stop[:, None], 0, rates), more], 1)
    if starts is not None:  # One more row, which is never eliminated.
        table = layout.concatenated([table, jnp.pad(starts, [(0, 2), (0, 0)])[None]], 0)
    table, least, stages = layout.stored(table), jnp.ones_like(costs[0]), []
    for done in range(0, size, layout.block):
        count = min(layout.block, size - done)
        onward, inward = table[:count, count:], table[count:, :count]
        visits, least = _visits(table[:count, :count], layout.total(onward[:, :-1], 1), least)
        ahead = layout.product(visits := layout.stored(visits), onward)
        table = layout.product(inward, ahead, table[count:, count:])
        stages.append((inward, visits, ahead))
    right, left = jnp.stack([jnp.zeros_like(least), jnp.ones_like(least)]), jnp.ones_like(least)[None]
    for inward, visits, ahead in reversed(stages):
        right = layout.joined(layout.total(ahead, 1, right), right)
        if starts is not None:
            left = layout.joined(layout.total(visits, 0, _stored(layout.total(inward, 0, left))), left)
    return right[:-2], left[:-1], least


def _normalised(mass: Array, least: Array, least_flow: float) -> tuple[Array, Array]:
    mass = _stored(mass)
    mass = _stored(mass * (1 / _total(mass)))
    return mass.T, least * functools.reduce(namespace(mass).minimum, mass) > least_flow


class _Layout:
    """Arithmetic on tables indexed (row, column, chain). For long rows, the chain comes first in memory."""

    def __init__(self, states: int) -> None:
        self.short = states <= SHORT_ROWS
        self.block = min(max(states // 4, 2), SHORT_BLOCK) if self.short else LONG_BLOCK

    def stored(self, table: Array) -> Array:
        return _stored(table) if self.short else _stored(table.transpose(2, 0, 1)).transpose(1, 2, 0)

    def product(self, left: Array, right: Array, *start: Array) -> Array:
        """Of each chain's matrices, added to any `start`."""
        if self.short:
            return _stored(_total([*start, *(left[:, k, None] * right[k] for k in range(len(right)))]))
        left, right, *rest = (table.transpose(2, 0, 1) for table in (left, right, *start))
        terms = (left[:, :, k, None] * right[:, None, k] for k in range(right.shape[1]))
        return _stored(_total([*rest, *terms])).transpose(1, 2, 0)

    def total(self, table: Array, axis: int, weights: Array = None) -> Array:
        """The sum over the rows or the columns, with any weight for each."""
        if self.short:
            table = table.swapaxes(0, axis)
            return _total(table if weights is None else table * weights[:, None])
        table = table.transpose(2, 0, 1)
        weights = 1 if weights is None else weights.T[:, None] if axis else weights.T[..., None]
        return (table * weights).sum(axis + 1).T

    def concatenated(self, tables: list[Array], axis: int) -> Array:
        if self.short:
            return jnp.concatenate(tables, axis)
        return jnp.concatenate([table.transpose(2, 0, 1) for table in tables], axis + 1).transpose(1, 2, 0)

    def joined(self, first: Array, second: Array) -> Array:
        both = namespace(first).concatenate([first, second])
        return _stored(both) if self.short else both


def _visits(block: Array, exits: Array, least: Array) -> tuple[Array, Array]:
    """The visits among some states before leaving them, and the least pivot."""
    xp = namespace(block)
    columns, rows = xp.arange(len(block) + 1)[:, None], xp.arange(len(block))[:, None, None]

    def step(k: Any, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        block, least = carry  # Gauss-Jordan in place: column k turns into that of the inverse.
        pivot = _total(xp.where(columns > k, block[k], 0))
        row, column = _stored((xp.where(columns == k, 1, block[k]) * (1 / pivot), block[:, k]))
        rest = xp.where(columns == k, 0, block) + column[:, None] * row
        return xp.where(rows == k, row, rest), xp.minimum(least, pivot)

    block, least = repeat(len(block), step, (xp.concatenate([block, exits[:, None]], 1), least))
    return block[:, :-1], least


def _total(terms: Array) -> Array:
    """The sum over the first axis, written out. XLA's own reduction there does not use the vector unit."""
    return functools.reduce(operator.add, terms)


def _stored(values: Any) -> Any:
    """Have XLA keep these in memory, and not compute them again in each place that reads them."""
    return jax.lax.optimization_barrier(values) if is_traced(values) else values
