"""Stationary masses under jit, vmap and grad.

An irreducible chain whose flows are within the float's range is solved in compiled code. Any other is sent to
the host, which keeps the compiled program small.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.base.arrays import log
from jaxmc.base.host import largest_divisor, on_cpu, serial_blas
from jaxmc.base.module import PyTree
from jaxmc.finite import elimination, implicit, masses, sweep
from jaxmc.finite.backend import all_batched, divide, on_host, when
from jaxmc.finite.graph import Graph, distinct
from jaxmc.finite.masses import Masses
from jaxmc.finite.stochastic import rescaled

CACHED_ENTRIES = 20_000
"""The entries of a batch that are factored at once."""


class Solution(NamedTuple):
    """Masses, their logs, and a number for each state's class, which is 0 for all if only one is closed."""

    mass: Any
    logs: Any
    group: Any


def dense(given: jax.Array, totals: jax.Array, exact_logs: bool) -> Masses:
    """The masses. Unless `exact_logs`, the derivative of their logs is 0 where they underflow.

    `given` is the matrix before its rows were scaled by their `totals`. A batch is swept in that form, since
    to store a scaled copy would take as long as the sweep.
    """
    values, group = _compiled(exact_logs, given, totals)
    mass, logs = (jnp.exp(values), values) if exact_logs else (values, log(values))
    return Masses(mass, logs, ~group.any())


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _values(exact_logs: bool, given: jax.Array, totals: jax.Array) -> tuple[jax.Array, jax.Array]:
    def one(given: jax.Array, totals: jax.Array) -> Solution:
        return _factored(exact_logs, rescaled(given, totals))[0]

    def swept(*batch: jax.Array) -> Solution:
        return _completed(exact_logs, *batch, *sweep.in_pieces(sweep.laws, *batch))

    found = _batched(one, swept)(given, totals)
    return found.logs if exact_logs else found.mass, found.group


@_values.defjvp
def _(exact_logs: bool, primals: Any, tangents: Any) -> Any:
    size = len(primals[0])

    def one(given: jax.Array, totals: jax.Array) -> Any:
        found, packed, root, sound = _factored(exact_logs, matrix := rescaled(given, totals))
        jumps = implicit.most_jumps(packed, implicit.leaving(matrix))
        return found, packed, root, ~sound | implicit.lingers(jumps, size)

    def swept(given: jax.Array, totals: jax.Array) -> Any:
        mass, sound, root, jumps = sweep.in_pieces(sweep.rooted_laws, given, totals)
        found = _completed(exact_logs, given, totals, mass, sound)
        # Only a Jacobian reads the factors. Otherwise the compiler drops them.
        packed = _each(lambda given, totals, root: _ended(rescaled(given, totals), root), given, totals, root)
        return found, packed, root, ~sound | implicit.lingers(jumps, size)

    found, *factors = _batched(one, swept)(*jax.lax.stop_gradient(primals))
    values, change = jax.jvp(lambda *given: _attached(exact_logs, *given, found, *factors), primals, tangents)
    return (values, found.group), (change, np.zeros(found.group.shape, jax.dtypes.float0))


_compiled = jax.jit(_values, static_argnums=0)


def _batched(one: Callable[..., PyTree], swept: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`one` of a matrix and its totals, which under vmap is `swept` if the chains are small."""
    function = jax.custom_batching.custom_vmap(one)

    @function.def_vmap
    def _(size: int, batched: Any, *given: jax.Array) -> PyTree:
        batch = all_batched(size, batched, given)
        found = swept(*batch) if batch[0].shape[-1] <= sweep.MOST_STATES else _each(one, *batch)
        return found, jax.tree.map(lambda _: True, found)

    return function


def _each(function: Callable[..., PyTree], *batch: jax.Array) -> PyTree:
    """`function` of each chain. A CPU takes as many at a time as stay in its cache."""
    count = len(batch[0])
    if on_cpu():
        count = largest_divisor(count, max(CACHED_ENTRIES // batch[0].shape[-1] ** 2, 1))
    return jax.lax.map(lambda parts: function(*parts), batch, batch_size=count if count > 1 else None)


def _ended(matrix: jax.Array, root: jax.Array) -> jax.Array:
    """The factors of the chain that ends at the one state of a mask."""
    return elimination.factor(matrix, jnp.where(root, 1, matrix[:, root.argmax()]), ~root)


def _factored(exact_logs: bool, matrix: jax.Array) -> tuple[Solution, jax.Array, jax.Array, jax.Array]:
    """The solution, the factors of the chain that ends at a root, that root, and whether they are sound."""
    index, leaving = jnp.arange(len(matrix)), implicit.leaving(matrix)
    # Any root gives the masses. A heavy one is reached soon, which LAPACK and the derivative need.
    heaviest = (jnp.where(index == index[:, None], 0, matrix).sum(0) / leaving).argmax()
    root = index == heaviest
    packed, visits = _ended(matrix, root), jnp.where(root, 1, matrix[heaviest])
    for lower in False, True:
        visits = elimination.triangular(packed, visits, lower, transpose=True)
    mass = visits / visits.sum()
    sound = (mass * packed.diagonal() > elimination.least_flow(matrix)).all()
    return _completed(exact_logs, matrix, jnp.ones_like(mass), mass, sound), packed, root, sound


def _completed(
    exact_logs: bool, matrices: jax.Array, totals: jax.Array, mass: jax.Array, sound: jax.Array
) -> Solution:
    """The solution, from the host for those chains whose `mass` is not sound."""
    group = jnp.zeros(mass.shape, jnp.int32)

    def rest() -> Solution:
        return on_host(
            partial(_on_host, exact_logs), Solution(mass, mass, group), matrices, totals, mass, sound
        )

    return when(~sound, rest, lambda: Solution(mass, jnp.log(mass), group))


@np.errstate(all="ignore")
def _on_host(
    exact_logs: bool, matrices: np.ndarray, totals: np.ndarray, mass: np.ndarray, sound: np.ndarray
) -> Solution:
    shape, size = mass.shape, mass.shape[-1]
    matrices = (np.maximum(matrices, 0, dtype=float) / totals[..., None]).reshape(-1, size, size)
    mass = mass.reshape(-1, size).astype(float)
    logs, group = np.log(mass), np.zeros(mass.shape, np.int32)
    todo = np.flatnonzero(~sound.ravel() & ~np.isnan(matrices[:, 0, 0]))
    firsts, which = distinct(matrices[todo] > 0) if len(todo) else ((), None)
    with serial_blas():
        for number, first in enumerate(firsts):
            graph, alike = Graph(matrices[todo[first]] > 0), todo[which == number]
            label, _, root = graph.classes()
            group[alike], mass[alike], solved = (
                label * (root.sum() > 1),
                0,
                np.full(len(alike), len(alike) > size),
            )
            for members in (np.flatnonzero(label == k) for k in label[root] if solved.any()):
                within = matrices[np.ix_(alike, members, members)]
                mass[np.ix_(alike, members)], fine = sweep.laws(within, np.ones(within.shape[:2]))
                solved &= fine
            logs[alike] = np.log(mass[alike])
            for k in alike[~solved]:
                mass[k], logs[k], _ = masses.dense(matrices[k], graph, exact_logs)
    broken = np.isnan(matrices[:, 0, 0])
    mass[broken] = logs[broken] = np.nan
    return Solution(*(part.reshape(shape) for part in (mass, logs, group)))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _attached(
    exact_logs: bool, given: jax.Array, totals: jax.Array, found: Solution, *factors: jax.Array
) -> jax.Array:
    """What was `found`, as a function of the matrix."""
    return found.logs if exact_logs else found.mass


@_attached.defjvp
def _(exact_logs: bool, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    given, totals, found, packed, root, hard = primals
    values, diagonal = _attached(exact_logs, *primals), jnp.eye(len(given), dtype=bool)

    # Without checkpoints, each branch would have to fill the other's intermediate results with zeros.
    @jax.checkpoint
    def by_factors(given: jax.Array, totals: jax.Array, values: jax.Array, changes: Any) -> jax.Array:
        mass, change = jnp.exp(values) if exact_logs else values, jnp.where(diagonal, 0, changes[0])
        weights = mass / totals
        inflow = jnp.where(root, 0, (weights[:, None] * change).sum(0) - weights * change.sum(1))
        # To divide a row by more only makes its state's stay longer in proportion.
        moved = implicit.solve_left(given, totals, root, inflow, packed) + weights * changes[1]
        return divide(moved, mass) - moved.sum() if exact_logs else moved - mass * moved.sum()

    @jax.checkpoint
    def by_elimination(given: jax.Array, totals: jax.Array, values: jax.Array, changes: Any) -> jax.Array:
        matrix, change = jax.jvp(rescaled, (given, totals), changes)
        change = jnp.where(diagonal, 0, change)
        return implicit.mass_changes(exact_logs, matrix, change, values, found.logs, found.group)

    parts = given, totals, values, tuple(tangents[:2])
    return values, when(hard, lambda: by_elimination(*parts), lambda: by_factors(*parts))
