"""Solving a sparse chain that is too well connected for exact elimination.

Ordinary sparse solvers are accurate on a chain that ends soon. So one state in each place where the chain
lingers is set aside as a core, the rest is solved up to the next visit to a core, and the small chain among
the cores is eliminated exactly.
"""

from typing import Any

import numpy as np
import scipy

from jaxmc.base.arrays import log
from jaxmc.finite import elimination, masses
from jaxmc.finite.graph import Graph
from jaxmc.finite.sparse import origins

DENSE_STATES = 1000
"""Up to this many states, all are cores."""

MOST_CORES = 400
"""Each costs a solve."""

MOST_JUMPS, JUMPS_PER_STATE = 1e7, 100
"""How long the chain may take to reach a core, the larger of the two. It multiplies the rounding error."""

LEAK = 1e-15
"""Added to the diagonal of approximate solves, so that they stay finite where the chain is trapped."""

FLOOR = 1e-290
"""Below this, a solution is lost to underflow."""

TRIAL_CYCLES, MOST_CYCLES, CYCLE = 3, 500, 20
"""Krylov iterations come in cycles. A few show whether factoring is needed."""


class Remainder:
    """The chain with these `jumps` among its states and these `exits`, which sum to one for each state."""

    def __init__(self, jumps: Any, exits: np.ndarray, ends: bool) -> None:
        self.jumps, self.exits, size = jumps, exits, len(exits)
        core = np.full(size, size <= DENSE_STATES)
        if size > DENSE_STATES:
            degree = np.diff(jumps.indptr) + np.bincount(jumps.indices, minlength=size)
            core[degree.argmax()] = not ends or degree.max() > 10 * np.sqrt(size)
            self._add_cores(core)
        self.cores, self.rest = np.flatnonzero(core), np.flatnonzero(~core)
        self.rates, self.core_exits = jumps[self.cores][:, self.cores].toarray(), exits[self.cores]
        self.outward, self.inward = jumps[self.cores][:, self.rest], jumps[:, self.cores][self.rest]
        if len(self.rest) and len(self.cores) > 1:
            for k in range(len(self.cores)):
                self.rates[:, k] += self.outward @ self.inner.solve(self.inward[:, [k]].toarray()[:, 0])
        if len(self.rest) and len(self.cores) and ends:
            self.core_exits = self.core_exits + self.outward @ self.inner.solve(exits[self.rest])

    def accumulate(self, costs: np.ndarray) -> np.ndarray:
        """The expected sum of `costs` over the jumps before the exit."""
        totals, rest, cores = np.zeros(len(costs)), self.rest, self.cores
        if len(cores):
            gathered = costs[cores] + (self.outward @ self.inner.solve(costs[rest]) if len(rest) else 0)
            rates = np.block([[self.rates, self.core_exits[:, None]], [np.zeros(len(cores) + 1)]])
            stop = np.arange(len(rates)) == len(cores)
            drain = Graph(rates > 0).drain(stop)
            if drain.doomed.any():
                raise beyond_range()
            with np.errstate(all="ignore"):
                packed = elimination.stopped(rates, stop, drain.order)
                found = elimination.accumulate(packed, np.append(gathered, 0)[drain.order])
            totals[cores] = found[np.argsort(drain.order)][:-1]
        if len(rest):
            if np.isinf(totals).any():
                raise beyond_range()
            totals[rest] = self.inner.solve(costs[rest] + self.inward @ totals[cores])
        return totals

    def log_masses(self) -> tuple[np.ndarray, np.ndarray]:
        """The log stationary distribution of the jumps up to a constant, and a bound on what underflow
        took."""
        logs, graph = np.full(len(self.exits), -np.inf), Graph(self.rates > 0)
        if graph.classes().root.sum() > 1:
            raise beyond_range()
        logs[self.cores] = masses.dense(self.rates, graph, exact_logs=True).log_mass
        if len(self.rest):
            logs[self.rest] = log(self.inner.solve(np.exp(logs[self.cores]) @ self.outward, transpose=True))
        return logs, np.where(logs < np.log(FLOOR) + 30, np.log(FLOOR), -np.inf)

    def _add_cores(self, core: np.ndarray) -> None:
        batch = 4
        while core.sum() <= MOST_CORES:
            self.inner = _Inner(self.jumps, self.exits, ~core)
            if self.inner.longest <= self.inner.limit:
                return
            core[np.flatnonzero(~core)[self.inner.wells()[:batch]]] = True
            batch *= 4
        raise ArithmeticError(
            f"This sparse chain lingers in more than {MOST_CORES} separate places, or iteration does not "
            "converge on it. If it fits in memory as a dense matrix, pass that: it is solved exactly."
        )


class _Inner:
    """Solves for the chain that ends on leaving the states in `mask`."""

    def __init__(self, jumps: Any, exits: np.ndarray, mask: np.ndarray) -> None:
        # In extended precision, rounding in a row's sum does not act as a leak.
        self.diagonal = (jumps @ np.ones(len(mask), np.longdouble) + exits)[mask]
        self.jumps, ones = jumps[mask][:, mask], np.ones(mask.sum())
        self.factors: Any = None
        self.limit = max(MOST_JUMPS, JUMPS_PER_STATE * len(mask))
        times, converged = self._iterate(ones, False, 0.3 / np.sqrt(len(ones)), TRIAL_CYCLES)
        if not converged and fills_little(self.jumps):
            self.factors = factorise((1 + LEAK) * scipy.sparse.eye_array(len(ones)) - self.jumps)
            times, converged = self.factors.solve(ones), True
        elif not converged:
            times, converged = self._iterate(ones, False, 0.3 / np.sqrt(len(ones)), MOST_CYCLES)
        self.times = abs(times)
        self.longest = self.times.max() if converged else np.inf

    def wells(self) -> np.ndarray:
        """The states that are visited more than their neighbours and left late, most visited first."""
        visits = abs(self._approximate(np.ones(len(self.times)), True, 1e-3))
        origin, destination = origins(self.jumps), self.jumps.indices
        peak = self.times >= np.minimum(self.limit, self.times.max())
        peak[np.where(visits[origin] < visits[destination], origin, destination)] = False
        peak[self.times.argmax()] |= not peak.any()
        return np.flatnonzero(peak)[np.argsort(-visits[peak])]

    def solve(self, right: np.ndarray, transpose: bool = False) -> np.ndarray:
        """Refine a solution until each component's residual is small beside that component."""
        jumps = self.jumps.T if transpose else self.jumps
        terms = np.bincount(self.jumps.indices if transpose else origins(self.jumps), minlength=len(right))
        tolerance = np.maximum(1e-11 / self.longest, float(np.finfo(np.longdouble).eps) * (4 + terms))
        unit, solution = right.max(), np.zeros(len(right), np.longdouble)
        for _ in range(100):  # Each pass gains several digits, in the components that are still wrong.
            residual = right - self.diagonal * solution + jumps @ solution
            residual[abs(residual) <= tolerance * solution + FLOOR * unit / self.longest] = 0
            if not (size := abs(residual).max()):
                return solution.astype(float)
            solution += size * self._approximate((residual / size).astype(float), transpose, 1e-7)
            np.maximum(solution, 0, out=solution)
        raise ArithmeticError(
            "Iteration does not converge on this sparse chain. A dense matrix is solved exactly."
        )

    def _approximate(self, right: np.ndarray, transpose: bool, tolerance: float) -> np.ndarray:
        if self.factors is not None:
            return self.factors.solve(right, "T" if transpose else "N")
        return self._iterate(right, transpose, tolerance, MOST_CYCLES)[0]

    def _iterate(
        self, right: np.ndarray, transpose: bool, tolerance: float, cycles: int
    ) -> tuple[np.ndarray, bool]:
        jumps = self.jumps.T if transpose else self.jumps
        operator = scipy.sparse.linalg.LinearOperator(
            jumps.shape, lambda x: (1 + LEAK) * x - jumps @ x, dtype=float
        )
        solution, failure = scipy.sparse.linalg.gcrotmk(
            operator, right, rtol=tolerance, maxiter=cycles, m=CYCLE, k=CYCLE // 4
        )
        return solution, not failure


def band(matrix: Any) -> tuple[np.ndarray, int]:
    """An order of the states that keeps the entries near the diagonal, and how far they then are."""
    order = scipy.sparse.csgraph.reverse_cuthill_mckee(matrix)
    place = np.argsort(order)
    return order, int(abs(place[origins(matrix)] - place[matrix.indices]).max(initial=0))


def fills_little(matrix: Any) -> bool:
    """Whether sparse LU is affordable: the graph is no wider than a plane grid, or is small anyway."""
    return is_narrow(band(matrix)[1], matrix.shape[0])


def is_narrow(width: int, size: int) -> bool:
    """`fills_little`, given the width of the band."""
    return width**2 <= 20 * size + 1e6


def factorise(matrix: Any) -> Any:
    """Sparse LU factors of a diagonally dominant matrix, which needs no pivoting."""
    options = {"SymmetricMode": True}
    return scipy.sparse.linalg.splu(
        scipy.sparse.csc_array(matrix), "MMD_AT_PLUS_A", diag_pivot_thresh=0, options=options
    )


def beyond_range() -> ArithmeticError:
    """The error for a large sparse chain whose answer depends on numbers below about 1e-290."""
    return ArithmeticError(
        "The answer depends on probabilities too small for float64, and this sparse chain is too well "
        "connected to be solved in log space. If it fits in memory as a dense matrix, pass that."
    )
