"""The Cholesky factor of a sparse precision, in an order whose solves take few passes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy

from jaxmc.kernels.field import Basis, Sweep

MOST_FILL = 64
"""The most entries of the factor, for each coordinate."""

DENSE_SHARE, MOST_TAIL = 0.2, 512
"""The last coordinates are factorised densely once they have this share of all ties, if few enough."""

PASS_COST = 100
"""A pass of a sweep costs about as much as this many of its entries."""

LEAST_STIFFNESS = 4.0
"""A dense term is worth a direction of its own if it multiplies the precision there by this much."""


class Plan(NamedTuple):
    """The `order` of elimination, which ends in the dense `tail`, and the entries of the other columns."""

    order: np.ndarray
    tail: np.ndarray
    sweep: Sweep


def plan(pattern: Any, rng: np.random.Generator) -> Plan | None:
    """For a symmetric sparse pattern, or None if it fills in too much.

    Each round eliminates coordinates that have few ties, and none with each other. A chain or a tree then
    takes a number of rounds that grows as the log of its size.
    """
    graph, left = _off_diagonal(pattern), np.arange(pattern.shape[0])
    rounds, entries, room = [], [], MOST_FILL * len(left)
    while len(left) and not (DENSE_SHARE * len(left) ** 2 < graph.nnz and len(left) <= MOST_TAIL):
        degree = np.diff(graph.indptr)
        priority, tied = degree + rng.random(len(left)), degree > 0
        chosen = ~tied
        if tied.any():
            least = np.minimum.reduceat(priority[graph.indices], graph.indptr[:-1][tied])
            chosen[tied] = (priority[tied] < least) & (degree[tied] <= np.median(degree[tied]))
        rest = graph[~chosen]
        links = rest[:, chosen]
        later, now = links.nonzero()
        rounds.append(left[chosen])
        entries.append(np.stack([left[chosen][now], left[~chosen][later]]))
        graph, left, room = _off_diagonal(rest[:, ~chosen] + links @ links.T), left[~chosen], room - links.nnz
        if graph.nnz // 2 > room + MOST_TAIL**2 // 2 or room < 0:
            return None
    return Plan(np.concatenate([*rounds, left]), left, _in_passes(entries[::-1]))


class Factor:
    """A `Basis` on the host, for rows of vectors.

    Args:
        sparse: The sparse part of the precision.
        loadings: Columns that span its dense part.
        response: The whole precision times each row.
    """

    def __init__(
        self, plan: Plan, sparse: Any, loadings: np.ndarray, response: Callable[[np.ndarray], np.ndarray]
    ) -> None:
        self._order, self._place = plan.order, np.argsort(plan.order)
        self._lower, pivots = _factorised(scipy.sparse.csc_array(sparse[plan.order][:, plan.order]))
        self._solver, deviation = _in_this_order(self._lower), pivots[self._place] ** -0.5
        span = scipy.linalg.orth(self._solve(loadings.T, "N").T * deviation[:, None]).T
        span = np.pad(span, ((0, loadings.shape[1] - len(span)), (0, 0)))
        directions = self._solve(span * deviation, "T")
        curvatures, vectors = np.linalg.eigh(directions @ response(directions).T)
        is_stiff, (rows, columns, _) = curvatures > LEAST_STIFFNESS, plan.sweep
        first = len(pivots) - len(plan.tail)
        weights = np.zeros(rows.shape)
        if rows.size:
            found = self._lower[self._place[columns.ravel()], self._place[rows.ravel()]]
            weights = -found.reshape(rows.shape) * (rows != columns)
        self.basis = Basis(
            span.T @ vectors * is_stiff,
            np.where(is_stiff, curvatures, 1) ** -0.5,
            deviation,
            plan.tail.astype(np.int32),
            np.triu(np.linalg.inv(self._lower[first:, first:].toarray().T)),
            Sweep(rows, columns, weights),
        )

    def colour(self, white: np.ndarray) -> np.ndarray:
        """From white coordinates to the field's."""
        return self._solve(self._shrunk(white, 1) * self.basis.deviation, "T")

    def pull(self, gradients: np.ndarray) -> np.ndarray:
        """Gradients in white coordinates."""
        return self._shrunk(self._solve(gradients, "N") * self.basis.deviation, 1)

    def whiten(self, rows: np.ndarray) -> np.ndarray:
        """Undo `colour`."""
        return self._shrunk((rows[:, self._order] @ self._lower)[:, self._place] / self.basis.deviation, -1)

    def _solve(self, rows: np.ndarray, transposed: str) -> np.ndarray:
        if self._lower.nnz == len(self._order):
            return rows
        return self._solver.solve(rows.take(self._order, 1).T, transposed).T.take(self._place, 1)

    def _shrunk(self, rows: np.ndarray, power: int) -> np.ndarray:
        stiff, shrink = self.basis[:2]
        return rows + (rows @ stiff * (shrink**power - 1)) @ stiff.T if (shrink < 1).any() else rows


def _in_this_order(matrix: Any) -> Any:
    return scipy.sparse.linalg.splu(matrix, "NATURAL", diag_pivot_thresh=0, options={"SymmetricMode": True})


def _factorised(matrix: Any) -> tuple[Any, np.ndarray]:
    """L and D of L D L^T, once enough has been added to the diagonal to make it positive definite."""
    identity, sums = scipy.sparse.eye_array(matrix.shape[0], format="csc"), abs(matrix).sum(0)
    for shift in [*np.geomspace(1e-9, 1, 10), 2]:
        found = _in_this_order(matrix + identity * (shift * sums + 1e-12))
        if (pivots := found.U.diagonal()).min() > 0:
            break
    return scipy.sparse.csc_array(found.L), pivots


def _off_diagonal(matrix: Any) -> Any:
    pattern = scipy.sparse.csr_array(matrix, dtype=bool, copy=True)
    pattern.data &= pattern.indices != np.arange(pattern.shape[0]).repeat(np.diff(pattern.indptr))
    pattern.eliminate_zeros()
    return pattern


def _in_passes(rounds: list[np.ndarray]) -> Sweep:
    """Cut each round's rows and columns into passes of one width, padded with entries that do nothing."""
    counts, widths = np.array([each.shape[1] for each in rounds], int), 2 ** np.arange(3, 20)
    width = min(widths, key=lambda width: (-(-counts // width)).sum() * (width + PASS_COST))
    padded = [np.pad(each, ((0, 0), (0, -each.shape[1] % width))) for each in rounds]
    rows, columns = np.hstack([np.zeros((2, 0)), *padded]).astype(np.int32).reshape(2, -1, width)
    return Sweep(rows, columns, None)
