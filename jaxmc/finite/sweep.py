"""The stationary laws of many small chains at once, by block elimination with no subtraction.

Products are written out as sums of outer products, which XLA fuses into one pass over the table. The batch
lies along the last axis while rows are too short to fill the processor's vectors.
"""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc.core.arguments import is_traced
from jaxmc.core.host import on_cpu
from jaxmc.core.module import Array
from jaxmc.finite.backend import namespace, repeat
from jaxmc.finite.elimination import least_flow

SHORT_ROWS = 24
"""Up to this many states, the batch is the last axis."""

SHORT_BLOCK, LONG_BLOCK = 4, 8
"""The most states eliminated in one pass, for short and long rows. More would spill from the registers."""

SHORT_PIECE, LONG_PIECE = 10_000, 56_000
"""The entries taken at once on a CPU: few enough to stay in one core's cache."""


def in_pieces(matrices: jax.Array, totals: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`swept`, a piece at a time on a CPU."""
    size, states, _ = matrices.shape
    most = max(SHORT_PIECE // states**2, 64) if states <= SHORT_ROWS else max(LONG_PIECE // states**2, 16)
    if size <= most or not on_cpu():
        return swept(matrices, totals)
    num_pieces = -(-size // most)
    count = -(-size // num_pieces)

    def piece(index: Array, results: Any) -> Any:
        # The last piece overlaps the one before it, so that one program serves all.
        part = (jax.lax.dynamic_slice_in_dim(each, index * count, count) for each in (matrices, totals))
        store = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=index * count, axis=0)
        return jax.tree.map(store, results, swept(*part))

    blank = jnp.zeros((size, states), matrices.dtype), jnp.zeros(size, bool)
    return jax.lax.fori_loop(0, num_pieces, piece, blank)


def swept(matrices: Array, totals: Array) -> tuple[Array, Array]:
    """The laws, and whether each is sound: whether its chain is irreducible and no flow in it is tiny.

    The chains are `matrices` over their row `totals`, with 0 for entries that are negative by rounding.
    """
    xp, short = namespace(matrices), matrices.shape[1] <= SHORT_ROWS
    # `table` is indexed (row, column, chain) here, and `stored` decides how it lies in memory.
    stored = _stored if short else lambda table: _stored(table.transpose(2, 0, 1)).transpose(1, 2, 0)
    block = min(max(matrices.shape[1] // 4, 2), SHORT_BLOCK) if short else LONG_BLOCK
    product = _product if short else _product_by_chain
    table, stages = stored(xp.maximum(matrices, 0).transpose(1, 2, 0)), []
    least = xp.ones_like(table[0, 0])
    while len(table) > 1:
        count = min(block, len(table) - 1)
        onward = table[:count, count:]
        exits = _total(onward.transpose(1, 0, 2)) if short else onward.transpose(2, 0, 1).sum(2).T
        visits, least = _visits(xp.concatenate([table[:count, :count], exits[:, None]], 1), least)
        stages.append(stored(product(table[count:, :count], stored(visits))))
        table = stored(product(stages[-1], onward, table[count:, count:]))
    mass = xp.ones_like(table[0])
    for inward in reversed(stages):
        mass = xp.concatenate(
            [
                _total(mass[:, None] * inward)
                if short
                else (mass.T[..., None] * inward.transpose(2, 0, 1)).sum(1).T,
                mass,
            ]
        )
        mass = _stored(mass) if short else mass
    mass = _stored(mass * totals.T)
    mass = _stored(mass * (1 / _total(mass)))
    return mass.T, least * functools.reduce(xp.minimum, mass) > least_flow(matrices)


def _visits(block: Array, least: Array) -> tuple[Array, Array]:
    """The visits among some states before leaving them, and the least pivot. Exits are the last column."""
    xp = namespace(block)
    columns, rows = xp.arange(len(block) + 1)[:, None], xp.arange(len(block))[:, None, None]

    def step(k: Any, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        block, least = carry  # Gauss-Jordan in place: column k turns into that of the inverse.
        pivot = _total(xp.where(columns > k, block[k], 0))
        row, column = _stored((xp.where(columns == k, 1, block[k]) * (1 / pivot), block[:, k]))
        rest = xp.where(columns == k, 0, block) + column[:, None] * row
        return xp.where(rows == k, row, rest), xp.minimum(least, pivot)

    block, least = repeat(len(block), step, (block, least))
    return block[:, :-1], least


def _product(left: Array, right: Array, start: Array = 0) -> Array:
    return sum((left[:, k, None] * right[k] for k in range(len(right))), start)


def _product_by_chain(left: Array, right: Array, start: Array = None) -> Array:
    left, right = left.transpose(2, 0, 1), right.transpose(2, 0, 1)
    terms = (left[:, :, k, None] * right[:, None, k] for k in range(right.shape[1]))
    return _total(terms if start is None else (start.transpose(2, 0, 1), *terms)).transpose(1, 2, 0)


def _total(terms: Array) -> Array:
    """The sum over the first axis, written out. XLA's own reduction there does not use the vector unit."""
    return functools.reduce(operator.add, terms)


def _stored(values: Any) -> Any:
    """Have XLA keep these in memory, and not compute them again in each place that reads them."""
    return jax.lax.optimization_barrier(values) if is_traced(values) else values
