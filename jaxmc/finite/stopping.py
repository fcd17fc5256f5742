"""A chain that ends on reaching a set of states: the linear system behind every passage quantity."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxmc.core.arguments import is_traced
from jaxmc.core.host import serial_blas
from jaxmc.core.module import Array
from jaxmc.finite import elimination
from jaxmc.finite.backend import constant, namespace, numerical
from jaxmc.finite.base import Chain
from jaxmc.finite.graph import Graph, ask
from jaxmc.finite.reduction import Reduction
from jaxmc.finite.sparse import Sparse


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
        self.stop, self.doomed, self.order = ask(Graph.drain, graph, target)
        if isinstance(self.rows, Sparse):
            matrix = self.rows.with_hub
            self.spare = matrix.shape[0] - len(target)
            with serial_blas():
                self.reduction = Reduction(matrix, np.pad(self.stop, (0, self.spare)))
        else:
            self.packed = _stopped(chain._dense("A passage time", 4), self.stop, self.order)

    def accumulate(self, costs: Array) -> Array:
        """The expected sum of `costs`, which are not negative, over the states before the end."""
        if isinstance(self.rows, Sparse):
            return self._reduced(np.append(costs, np.zeros(self.spare)))
        return _in_order(self.packed, self.stop, self.order, costs, solve=elimination.accumulate)

    def accumulate_signed(self, costs: Array) -> Array:
        """The same for costs of either sign, or for a matrix of them, where nothing overflows."""
        if not isinstance(self.rows, Sparse):
            return _in_order(self.packed, self.stop, self.order, costs, solve=elimination.solve)
        if is_traced(costs):
            raise TypeError("A sparse chain is solved on the host, so values cannot be traced by JAX.")
        return self.accumulate(np.maximum(costs, 0)) - self.accumulate(np.maximum(-costs, 0))

    def chances(self, ends: Array) -> Array:
        """From each state, the chance of ending among the states that each column of `ends` marks."""
        xp = namespace(self.rows, ends)
        if isinstance(self.rows, Sparse):
            matrix, padded = self.rows.with_hub, np.pad(ends, [(0, self.spare), (0, 0)])
            found = np.column_stack([self._reduced(matrix @ column) for column in padded.T])
        else:
            found = self.accumulate_signed(_entering(self.rows, ends))
        return found - xp.maximum(constant(found) - 1, 0) + ends

    def _reduced(self, costs: np.ndarray) -> np.ndarray:
        with serial_blas():
            return self.reduction.accumulate(costs)[: len(self.stop)]


_stopped = numerical()(elimination.stopped)


@numerical()
def _entering(matrix: Array, ends: Array) -> Array:
    return elimination.product(matrix, ends.astype(matrix.dtype))


@numerical("solve")
def _in_order(packed: Array, stop: Array, order: Array, right: Array, solve: Callable[..., Any]) -> Array:
    xp = namespace(packed, right)
    right = xp.where(stop, 0, right.T).T.astype(packed.dtype)
    return solve(packed, right[order])[xp.argsort(order)]
