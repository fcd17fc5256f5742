"""Gaussian elimination with no subtraction (Grassmann, Taksar and Heyman), on dense matrices.

The system is M x = b, where M = diag(exits + rates.sum(1)) - rates and no rate or exit is negative. Each
pivot is recomputed as a sum of what leaves its row, so every number keeps its relative accuracy.
"""

from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
import scipy

from jaxmc.base.arguments import is_traced, namespace
from jaxmc.base.arrays import constant, log
from jaxmc.base.module import Array
from jaxmc.finite.backend import bounded_exp, checked, divide, dot, largest_log, put, repeat, seldom, when

LEAF = 32
"""Blocks up to this size are eliminated one state at a time, and larger ones by matrix products."""

TRACED_LEAF = 16
"""Up to this size, compiled elimination of one state at a time is as fast as LAPACK."""

PIVOT_ERROR = 45
"""The mean error of LAPACK's pivots in roundings, at most, for its faster factors to be kept."""

WEAK_LINK = 1e-5
"""A large matrix with many entries this far below the mean would probably fail that test, and skips it."""


def stopped(matrix: Array, stop: Array, order: Array) -> Array:
    """The factors of a chain that ends on reaching `stop`, with its states in `order`."""
    xp = namespace(matrix, stop, order)
    if is_traced(order) or (np.diff(order) != 1).any():
        matrix, stop = xp.asarray(matrix)[order[:, None], order], xp.asarray(stop)[order]
    return factor(matrix, xp.where(stop, 1, product(matrix, stop.astype(matrix.dtype))), ~stop)


def factor(rates: Array, exits: Array, free: Array = None) -> Array:
    """M = L U, in one matrix: L holds the diagonal, and U has ones there.

    The diagonal of `rates` is ignored, as are the rows and columns that are not `free`. A state that cannot
    reach an exit ends in a pivot of 0.
    """
    xp, size = namespace(rates, exits), len(rates)
    if xp is np and (packed := _by_lapack(rates, exits, free)) is not None:
        return packed
    if free is not None:
        rates = xp.where(free[:, None] & free, rates, 0)
    if size <= (LEAF if xp is np else TRACED_LEAF):
        return state_by_state(rates, exits)
    if xp is not np:
        return _traced_factor(rates, exits)
    half = size // 2
    first = factor(rates[:half, :half], exits[:half] + rates[:half, half:].sum(1))
    onward = triangular(first, np.column_stack([rates[:half, half:], exits[:half]]), lower=True)
    inward = triangular(first, rates[half:, :half].T, lower=False, transpose=True).T
    through = product(inward, onward)
    second = factor(rates[half:, half:] + through[:, :-1], exits[half:] + through[:, -1])
    return np.block([[first, -onward[:, :-1]], [-inward, second]])


def triangular(packed: Array, right: Array, lower: bool, transpose: bool = False) -> Array:
    """Solve with L or U, or with its transpose. A pivot of 0 counts as 1."""
    xp, pivots = namespace(packed, right), packed.diagonal()
    if lower and (xp is not np or not pivots.all()):
        packed = xp.where(xp.eye(len(packed), dtype=bool) & (packed == 0), 1, packed)
    if xp is not np:
        # LAPACK reads by columns, so the transpose is what it can take without a copy.
        return jax.scipy.linalg.solve_triangular(
            packed.T, right, int(not transpose), not lower, unit_diagonal=not lower
        )
    if right.ndim == 1:
        return scipy.linalg.blas.dtrsv(packed.T, right, lower=not lower, trans=not transpose, diag=not lower)
    return scipy.linalg.blas.dtrsm(
        1.0, packed.T, right, lower=not lower, trans_a=not transpose, diag=not lower
    )


def solve(packed: Array, right: Array) -> Array:
    """M⁻¹ right, where the result is known to be in range."""
    return triangular(packed, triangular(packed, right, lower=True), lower=False)


def accumulate(packed: Array, costs: Array) -> Array:
    """M⁻¹ costs, for a vector that is not negative. An infinity spreads only to states that can reach it."""

    def quick(packed: Array, costs: Array) -> tuple[Array, Array]:
        totals = solve(packed, costs)
        return totals, ((abs(totals) < np.inf) & (packed.diagonal() != 0)).all()

    def careful(packed: Array, costs: Array) -> Array:
        xp = namespace(packed, costs)
        upper = (xp.triu(packed, 1) + xp.eye(len(packed), dtype=packed.dtype))[::-1, ::-1]
        logs = log_substitute(upper, log_substitute(packed, log(costs))[::-1])[::-1]
        huge = logs >= largest_log(logs.dtype)
        return xp.where(huge, np.inf, xp.exp(xp.where(huge, 0, logs)))

    return checked(quick, careful, packed, costs)


def product(left: Array, right: Array) -> Array:
    """left @ right. On the host it is SciPy's, like the solves: NumPy's threads would spin against those."""
    if is_traced((left, right)):
        return dot(left, right)
    if right.ndim == 2:
        return scipy.linalg.blas.dgemm(1.0, right.T, left.T).T
    by_rows = left.flags.c_contiguous  # BLAS reads by columns, and would otherwise be given a copy.
    return scipy.linalg.blas.dgemv(1.0, left.T if by_rows else left, right, trans=by_rows)


def average(weights: Array, values: Array) -> Array:
    """weights @ values, where a weight of 0 on an infinity counts as 0."""
    xp, infinite = namespace(weights, values), values == np.inf

    def guarded() -> Array:
        reached = dot(constant(weights), infinite.astype(weights.dtype)) > 0
        return xp.where(reached, np.inf, dot(weights, xp.where(infinite, 0, values)))

    return when(infinite.any(), guarded, lambda: product(weights, values))


def log_substitute(lower: Array, log_right: Array) -> Array:
    """The log of the solution of a lower triangular system, so that it can span any range."""
    xp = namespace(lower, log_right)
    index = xp.arange(len(lower))

    def step(k: Any, logs: Array) -> Array:
        weights = xp.where(index < k, -lower[k], index == k)
        top = xp.where(weights > 0, log(constant(weights)) + constant(logs), -np.inf).max()
        usable = xp.isfinite(top) & (lower[k, k] > 0)
        shares = bounded_exp(xp.where(usable & (logs < np.inf), logs - top, 0))
        total = xp.where(usable, dot(weights, shares), 1)
        value = top + xp.log(total) - xp.log(xp.where(usable, lower[k, k], 1))
        return put(logs, k, xp.where(usable | (top == -np.inf), value, np.inf))

    return repeat(len(lower), step, log_right + 0 * lower[0])


def least_flow(matrix: Array) -> float:
    """The share of the flow below which underflow in other numbers could change a mass."""
    limits = np.finfo(matrix.dtype)
    return float(matrix.shape[-1] * limits.tiny / limits.eps)


def state_by_state(rates: Array, exits: Array) -> Array:
    """`factor`, in one loop."""
    xp, size = namespace(rates, exits), len(rates)
    columns, rows = xp.arange(size + 1), xp.arange(size)

    def step(k: Any, table: Array) -> Array:
        row = xp.where(columns > k, table[k], 0)
        pivot = row.sum()
        row = divide(row, xp.where(pivot > 0, pivot, 1))
        done = xp.where(columns == k, -pivot, xp.where(columns > k, row, table[k]))
        return put(table + xp.where(rows > k, table[:, k], 0)[:, None] * row, k, done)

    return -repeat(size, step, xp.column_stack([rates, exits]))[:, :-1]


@jax.custom_jvp
def _traced_factor(rates: jax.Array, exits: jax.Array) -> jax.Array:
    """LAPACK's factors if they pass the test of `_by_lapack`. Derivatives always take the exact route."""
    size, diagonal = len(rates), jnp.eye(len(rates), dtype=bool)
    moves = jnp.where(diagonal, 0, rates)
    factors, swaps, _ = jax.lax.linalg.lu(jnp.where(diagonal, (exits + moves.sum(1))[:, None], -moves).T)
    packed = factors.T
    imbalance = 1 + jnp.triu(packed, 1).sum(1) - triangular(packed, exits, lower=True)
    errors = jnp.where((swaps == jnp.arange(size)) & (packed.diagonal() > 0), abs(imbalance), np.inf)
    sound = errors.sum() <= PIVOT_ERROR * np.finfo(rates.dtype).eps * size
    return when(~sound, lambda: seldom(_by_panels, packed, rates, exits), lambda: packed)


_traced_factor.defjvp(lambda primals, tangents: jax.jvp(_by_panels, primals, tangents))


def _by_panels(rates: jax.Array, exits: jax.Array) -> jax.Array:
    """The same steps as on the host, as a loop over panels of one size, so that only one is compiled."""
    size = len(rates)
    if not is_traced((rates, exits)):
        return factor(np.asarray(rates, float), np.asarray(exits, float))
    if size <= 4 * LEAF:
        return state_by_state(rates, exits)
    spare = -size % LEAF
    table = jnp.column_stack([jnp.pad(rates, (0, spare)), jnp.pad(exits, (0, spare), constant_values=1)])
    index = jnp.arange(size + spare + 1)

    def step(panel: Any, table: jax.Array) -> jax.Array:
        start, later = panel * LEAF, index >= (panel + 1) * LEAF
        rows, columns = (jax.lax.dynamic_slice_in_dim(table, start, LEAF, axis) for axis in (0, 1))
        leaving = jnp.where(later, rows, 0)
        first = state_by_state(jax.lax.dynamic_slice_in_dim(rows, start, LEAF, 1), leaving.sum(1))
        onward = triangular(first, leaving, lower=True)
        inward = triangular(first, jnp.where(later[:-1], columns.T, 0), lower=False, transpose=True).T
        table = jax.lax.dynamic_update_slice_in_dim(
            table + dot(inward, onward), jnp.where(later, onward, rows), start, 0
        )
        columns = jax.lax.dynamic_update_slice_in_dim(
            jnp.where(later[:-1, None], inward, columns), -first, start, 0
        )
        return jax.lax.dynamic_update_slice_in_dim(table, columns, start, 1)

    return -repeat((size + spare) // LEAF, step, table)[:size, :size]


def _by_lapack(rates: np.ndarray, exits: np.ndarray, free: np.ndarray | None) -> np.ndarray | None:
    """Ordinary LU factors, if no pivot lost digits. Then each row of U balances what leaves it."""
    size, sample = len(rates), rates[:: len(rates) // 8 + 1]
    if size > 8 * LEAF and ((sample > 0) & (sample < WEAK_LINK * sample.mean())).mean() > 0.1:
        return None
    matrix = np.negative(rates, order="C")
    if free is not None:
        matrix[~free], matrix[:, ~free] = 0, 0
    matrix.flat[:: size + 1] = 0
    matrix.flat[:: size + 1] = exits - matrix.sum(1)
    factors, swaps, singular = scipy.linalg.lapack.dgetrf(matrix.T, overwrite_a=True)
    if singular or (swaps != np.arange(size)).any() or not (factors.diagonal() > 0).all():
        return None
    row_sums = scipy.linalg.blas.dtrmv(factors, np.ones(size), lower=1, trans=1, diag=1)
    imbalance = row_sums - scipy.linalg.blas.dtrsv(factors, exits, trans=1)
    return factors.T if abs(imbalance).sum() <= PIVOT_ERROR * np.finfo(float).eps * size else None
