"""A chain that ends on reaching a set of states: the linear system behind every passage quantity."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from jaxmc.base.arguments import is_traced, namespace
from jaxmc.base.arrays import constant
from jaxmc.base.host import on_cpu, serial_blas
from jaxmc.base.module import Array
from jaxmc.finite import elimination, implicit, sweep
from jaxmc.finite.backend import all_batched, dot, numerical, seldom, when
from jaxmc.finite.base import Chain
from jaxmc.finite.graph import Drain, Graph, ask
from jaxmc.finite.reduction import Reduction
from jaxmc.finite.sparse import Sparse
from jaxmc.finite.stochastic import rescaled


class Stopping:
    """The chain until it reaches `target`, or a closed class that misses it.

    Attributes:
        stop: The states where it has ended.
        doomed: The states from which it may never reach `target`.
    """

    def __init__(self, chain: Chain, target: Array) -> None:
        self.rows, graph = chain._rows, chain._graph
        if isinstance(self.rows, Sparse) and is_traced(target):
            raise TypeError("A sparse chain is solved on the host, so its states cannot be traced by JAX.")
        self.stop, self.doomed, self.order = _drain(graph, target)
        if isinstance(self.rows, Sparse):
            matrix = self.rows.with_hub
            self.spare = matrix.shape[0] - len(target)
            with serial_blas():
                self.reduction = Reduction(matrix, np.pad(self.stop, (0, self.spare)))
        else:
            self.given = chain._given if is_traced(chain._dense("A passage time", 4)) else None

    @functools.cached_property
    def packed(self) -> Array:
        """The factors of a dense chain, with its states in `order`."""
        return _stopped(self.rows, self.stop, self.order)

    def accumulate(self, costs: Array) -> Array:
        """The expected sum of `costs`, which are not negative, over the states before the end."""
        if isinstance(self.rows, Sparse):
            return self._reduced(np.append(costs, np.zeros(self.spare)))
        return self._solved(costs, elimination.accumulate)

    def accumulate_signed(self, costs: Array) -> Array:
        """The same for costs of either sign, or for a matrix of them, where nothing overflows."""
        if not isinstance(self.rows, Sparse):
            return self._solved(costs, elimination.solve)
        if is_traced(costs):
            raise TypeError("A sparse chain is solved on the host, so values cannot be traced by JAX.")
        return self.accumulate(np.maximum(costs, 0)) - self.accumulate(np.maximum(-costs, 0))

    def visits(self) -> Array:
        """The expected visits to each state (column) from each (row) before the end, for a dense chain."""
        size = len(self.stop)
        if is_traced((self.rows, self.stop)) or not self.packed.diagonal().all():
            return self.accumulate_signed(np.eye(size))
        room = int(scipy.linalg.lapack.dgetri_lwork(size)[0])
        inverse = scipy.linalg.lapack.dgetri(self.packed.T, np.arange(size), lwork=room)[0].T
        if (np.diff(back := np.argsort(self.order)) != 1).any():
            inverse = inverse[np.ix_(back, back)]
        inverse[self.stop] = 0
        return inverse

    def chances(self, ends: Array) -> Array:
        """From each state, the probability of ending among the states that each column of `ends` marks."""
        xp = namespace(self.rows, ends)
        if isinstance(self.rows, Sparse):
            matrix, padded = self.rows.with_hub, np.pad(ends, [(0, self.spare), (0, 0)])
            found = np.column_stack([self._reduced(matrix @ column) for column in padded.T])
        else:
            entering = _entering(self.rows, ends)
            found = self.accumulate_signed(entering[:, 0] if ends.shape[1] == 1 else entering).reshape(
                ends.shape
            )
        return found - xp.maximum(constant(found) - 1, 0) + ends

    def _solved(self, costs: Array, solve: Callable[..., Any]) -> Array:
        if is_traced(self.rows) and costs.ndim == 1:
            return _traced_totals(self.rows, costs, self.stop, self.order, self.given, solve=solve)
        return _in_order(self.packed, self.stop, self.order, costs, solve=solve)

    def _reduced(self, costs: np.ndarray) -> np.ndarray:
        with serial_blas():
            return self.reduction.accumulate(costs)[: len(self.stop)]


def _drain(graph: Graph | Array, target: Array) -> Drain:
    if not is_traced(graph):
        return ask(Graph.drain, graph, target)
    target = jnp.asarray(target)
    plain = Drain(target, jnp.zeros_like(target), jnp.arange(len(target), dtype=jnp.int32))
    # If every state leads to the target or to a later state, there is nothing to ask the host.
    onward = target[:, None] | (graph & (target | (plain.order > plain.order[:, None])))
    return when(~onward.any(1), lambda: ask(Graph.drain, graph, target), lambda: plain)


_stopped = numerical()(elimination.stopped)


@numerical()
def _entering(matrix: Array, ends: Array) -> Array:
    return elimination.product(matrix, ends.astype(matrix.dtype))


@numerical("solve")
def _in_order(packed: Array, stop: Array, order: Array, right: Array, solve: Callable[..., Any]) -> Array:
    xp = namespace(packed, right)
    right = xp.where(stop, 0, right.T).T.astype(packed.dtype)
    return solve(packed, right[order])[xp.argsort(order)]


@numerical("solve")
def _traced_totals(
    matrix: Array, costs: Array, stop: Array, order: Array, given: Any, solve: Callable[..., Any]
) -> Array:
    """A batch of small chains is swept in the form it was `given`, unless a derivative needs the factors."""

    def factored(matrix: Array, costs: Array, stop: Array, order: Array, *_: Array) -> Array:
        packed = elimination.stopped(jax.lax.stop_gradient(matrix), stop, order)
        return _totals(solve, matrix, costs, packed, stop, order)

    swept = jax.custom_batching.custom_vmap(factored)

    @swept.def_vmap
    def _(size: int, batched: Any, *batch: Array) -> tuple[Array, bool]:
        _, costs, stop, order, *given = all_batched(size, batched, batch)

        def one(costs: Array, stop: Array, order: Array, *given: Array) -> Array:
            return factored(rescaled(*given), costs, stop, order)

        def each() -> Array:
            return jax.lax.map(lambda parts: one(*parts), (costs, stop, order, *given), batch_size=pieces)

        large = stop.shape[1] > sweep.MOST_STATES
        pieces = None if large and on_cpu() else size
        if large:
            return each(), True
        found, sound = sweep.in_pieces(sweep.accumulated, given[0], given[1], costs, stop)
        return when(~sound, each, lambda: found), True

    totals = jax.custom_jvp(lambda *parts: swept(*parts))
    totals.defjvp(lambda primals, tangents: jax.jvp(factored, primals, tangents))
    return totals(matrix, costs.astype(matrix.dtype), stop, order, *jax.lax.stop_gradient(given))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _totals(
    solve: Callable[..., Any], matrix: Array, costs: Array, packed: Array, stop: Array, order: Array
) -> Array:
    return _in_order(packed, stop, order, costs, solve=solve)


@_totals.defjvp
def _(solve: Callable[..., Any], primals: Any, tangents: Any) -> tuple[Array, Array]:
    """A change in a probability costs what it adds to the total ahead, so the derivative is one more
    solve."""
    matrix, costs, packed, stop, order = primals
    totals = _totals(solve, *primals)
    finite = jnp.isfinite(totals)
    known = jnp.where(finite, totals, 0)
    gains = known - known[:, None]

    def lost_digits() -> Array:
        rates, paid, rough = jax.lax.stop_gradient((matrix, jnp.where(stop, 0, costs), gains))
        exits = jnp.where(stop, 1, dot(rates, stop.astype(rates.dtype)))
        exact = seldom(implicit.differences, rates, packed, paid, exits, order)
        return jnp.where(finite & finite[:, None] & jnp.isfinite(exact), exact - rough, 0)

    leaving = implicit.leaving(jax.lax.stop_gradient(matrix))
    lingers = implicit.lingers(implicit.most_jumps(packed, leaving[order]), len(matrix))
    gains += when(lingers, lost_digits, lambda: jnp.zeros_like(matrix))
    extra = jnp.where(stop | ~finite, 0, tangents[1] + (tangents[0] * gains).sum(1))
    return totals, jnp.where(finite, implicit.solve(matrix, stop, extra, packed, order), 0)
