"""Derivatives of the linear systems of a chain, from the factors that gave their values.

A derivative rests on differences between states. In a chain that lingers, those are far smaller than the
values, and subtraction would lose them. They are then carried through the elimination, at O(n³).
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.base.arguments import namespace
from jaxmc.base.module import Array
from jaxmc.finite import elimination, sweep
from jaxmc.finite.backend import all_batched, bounded_exp, divide, dot, put, repeat, seldom
from jaxmc.finite.stochastic import rescaled

LOST_DIGITS = 0.45
"""The share of a float's digits that a derivative may lose to subtraction: 7 of 16."""

JUMPS_PER_STATE = 20
"""Any chain takes about as many jumps as it has states to reach one of them. This many is not lingering."""

SCALE_RANGE = 0.9
"""The share of the float's range for a ratio of masses. Sums of such ratios need the rest."""


def leaving(matrix: jax.Array) -> jax.Array:
    """Each state's probability of moving."""
    return jnp.where(jnp.eye(len(matrix), dtype=bool), 0, matrix).sum(1)


def most_jumps(packed: jax.Array, leaving: jax.Array) -> jax.Array:
    """The mean number of jumps before the end, from the worst start."""
    return elimination.solve(packed, leaving).max()


def lingers(jumps: jax.Array, num_states: int) -> jax.Array:
    """Whether `most_jumps`, which multiply a rounding error, are too many."""
    return ~(jumps <= max(float(np.finfo(jumps.dtype).eps) ** -LOST_DIGITS, JUMPS_PER_STATE * num_states))


def solve(
    matrix: jax.Array, stop: jax.Array, right: jax.Array, packed: jax.Array, order: Any = None
) -> jax.Array:
    """M⁻¹ right, for the chain that ends at `stop`. It has all derivatives."""
    inverses = (_ignoring(_by_factors, transpose, packed, order) for transpose in (False, True))
    return jax.lax.custom_linear_solve(lambda values: _applied(matrix, stop, values, False), right, *inverses)


def solve_left(
    given: jax.Array, totals: jax.Array, stop: jax.Array, left: jax.Array, packed: jax.Array
) -> jax.Array:
    """left M⁻¹, likewise, for a matrix as it was `given`, with its row `totals` and its states in order."""
    parts = *jax.lax.stop_gradient((given, totals)), stop, packed
    inverses = (_ignoring(_by_factors_or_sweep, transpose, *parts) for transpose in (True, False))
    return jax.lax.custom_linear_solve(
        lambda values: _applied(rescaled(given, totals), stop, values, True), left, *inverses
    )


def _applied(matrix: jax.Array, stop: jax.Array, values: jax.Array, transpose: bool) -> jax.Array:
    free, moves = jnp.where(stop, 0, values), jnp.where(jnp.eye(len(matrix), dtype=bool), 0, matrix)
    return jnp.where(stop, values, moves.sum(1) * free - dot(moves.T if transpose else moves, free))


def _ignoring(inverse: Callable[..., jax.Array], *args: Any) -> Callable[..., jax.Array]:
    """`inverse` as `custom_linear_solve` calls it: with a product that a direct method has no use for."""
    return lambda _, values: inverse(*args, values)


def _by_factors(transpose: bool, packed: jax.Array, order: Any, values: jax.Array) -> jax.Array:
    values = values if order is None else values[order]
    for lower in (not transpose, transpose):
        values = elimination.triangular(packed, values, lower, transpose)
    return values if order is None else values[jnp.argsort(order)]


def _by_factors_or_sweep(transpose: bool, *parts: jax.Array) -> jax.Array:
    """A batch of small chains is eliminated again, which is faster than to store and read their factors."""

    def by_factors(given: Array, totals: Array, stop: Array, packed: Array, values: Array) -> Array:
        return _by_factors(transpose, packed, None, values)

    inverse = jax.custom_batching.custom_vmap(by_factors)

    @inverse.def_vmap
    def _(size: int, batched: Any, *batch: jax.Array) -> tuple[jax.Array, bool]:
        if not batched[0] or batch[0].shape[-1] > sweep.MOST_STATES:
            return jax.vmap(by_factors, [0 if flag else None for flag in batched])(*batch), True
        given, totals, stop, _, values = all_batched(size, batched, batch)
        found, _ = sweep.in_pieces(
            sweep.visited if transpose else sweep.accumulated, given, totals, values, stop
        )
        return jnp.where(stop, values, found), True

    return inverse(*parts)


def differences(packed: Array, costs: Array, exits: Array, order: Array) -> Array:
    """The matrix of x[j] - x[i], where x = M⁻¹ costs, without subtracting one x from another.

    x[k] is a cost plus a mean of the x of later states. So its differences are means of theirs.
    """
    xp, size = namespace(packed, costs, exits, order), len(packed)
    index, back = xp.arange(size + 1), xp.argsort(order)  # One more state stands for the end, where x is 0.
    paid, ending = elimination.triangular(packed, xp.column_stack([costs, exits])[order], lower=True).T
    onward = xp.column_stack([-xp.triu(packed, 1), ending])

    def step(count: Any, table: Array) -> Array:
        k = size - 1 - count
        row = xp.where(index > k, dot(onward[k], table) - paid[k], 0)
        return put(put(table, k, row), (slice(None), k), -row)

    return repeat(size, step, xp.zeros_like(packed, shape=(size + 1, size + 1)))[back[:, None], back]


class Routes(NamedTuple):
    """What `mass_changes` needs to know of a chain. Masses are in a unit of each state's own.

    Attributes:
        inflow, outflow: Times a change in the matrix, these give the change in each flow, in the units of its
            destination and of its origin.
        order: The states, lightest first.
        later: For each of `order`, which states come after it.
        leads, scaled: For each of `order`, its probabilities of leading to those, and the same between their
            units.
        response: How each mass responds to a net flow into each of `order`.
    """

    inflow: Array
    outflow: Array
    order: Array
    later: Array
    leads: Array
    scaled: Array
    response: Array


def mass_changes(
    in_logs: bool, matrix: jax.Array, change: jax.Array, values: jax.Array, rank: jax.Array, group: jax.Array
) -> jax.Array:
    """How the stationary masses or their logs, `values`, follow a `change` in the matrix.

    It upsets the net flow between each pair of states. As a state is eliminated, its net flows are passed on
    to where it leads, so flows that cancel within a well are never added up. `rank` is in the order of the
    masses, and `group` is the same within a class.
    """
    like = Routes(matrix, matrix, group, jax.ShapeDtypeStruct(matrix.shape, bool), matrix, matrix, matrix)
    routes = seldom(partial(_routes, in_logs), like, matrix, values, rank, group)

    @partial(jax.checkpoint, prevent_cse=False)  # Nothing is then stored for each step.
    def step(flows: jax.Array, each: Any) -> tuple[jax.Array, jax.Array]:
        k, later, leads, scaled = each
        row, column = (
            jax.lax.dynamic_index_in_dim(flows, k, axis, allow_negative_indices=False) for axis in (0, 1)
        )
        row = jnp.where(later, row, 0)
        return flows + scaled[:, None] * row + column * leads, row.sum()

    flows = (routes.inflow * change).T - routes.outflow * change
    return dot(routes.response, jax.lax.scan(step, flows, routes[2:6])[1])


def _routes(in_logs: bool, matrix: Array, values: Array, rank: Array, group: Array) -> Routes:
    xp = namespace(matrix, values, rank, group)
    index = xp.arange(len(matrix))
    recurrent, together = rank > -np.inf, group == group[:, None]
    log_unit = xp.where(recurrent, values, 0) if in_logs else xp.zeros_like(values)
    mass = recurrent.astype(values.dtype) if in_logs else values
    ratios = bounded_exp(log_unit - log_unit[:, None], SCALE_RANGE)
    outflow = xp.where(together, mass[:, None], 0)

    order = xp.argsort(rank).astype(np.int32)
    back, after, pairs = xp.argsort(order), index > index[:, None], (order[:, None], order)
    packed = elimination.factor(matrix[pairs], xp.zeros_like(values))
    leads = xp.where(after, -packed, 0)[:, back]
    # The heaviest of each class is held fixed, and the class is scaled afterwards.
    held = ~(together[pairs] & after).any(1) & (packed.diagonal() == 0)
    pivots = xp.where(held, 1, packed.diagonal())
    upper = divide(xp.where(after, packed.T * ratios[pairs], 0), pivots[:, None])
    response = elimination.triangular(
        upper, xp.diag(divide(1.0 * ~held, pivots)).astype(upper.dtype), lower=False
    )[back]
    totals = dot(together.astype(mass.dtype), xp.exp(log_unit)[:, None] * response)
    response = xp.where((recurrent | (not in_logs))[:, None], response - mass[:, None] * totals, 0)
    return Routes(
        outflow * ratios.T, outflow, order, after[:, back], leads, leads * ratios.T[order], response
    )
