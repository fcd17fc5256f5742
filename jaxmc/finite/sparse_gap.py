"""Short ways to the spectral gap of a large sparse chain, which need no eigenvector and no stationary law."""

import numpy as np
import scipy

from jaxmc.finite.graph import Graph
from jaxmc.finite.remainder import band, is_narrow
from jaxmc.finite.sparse import Sparse
from jaxmc.finite.sparse_eigen import MOST_WORK, symmetrised

LEAST_GAP = 1e-7
"""Iteration finds a gap to about 1e-15 absolutely. A smaller one needs its vector."""

RESIDUAL = 1e-6
"""As a share of the gap. It bounds the error, which is usually about its square."""

TRIAL_STEPS, CHECK_EVERY = 100, 10
"""On a graph that can be factored, more steps than this would cost about as much as the factors."""


def of_teleports(rows: Sparse) -> float | None:
    """The least chance of a teleport, if two closed classes of the links have it, or a periodic one does.

    No chain forgets more slowly than it teleports, and nothing else makes this one forget its class or its
    phase (Haveliwala and Kamvar, 2003). Most graphs of links are so.
    """
    least, links = rows.leave.min(), Graph(Sparse(rows.entries))
    label, _, root = links.classes()
    slowest = root & ~np.isin(label, label[rows.leave > least])
    if slowest.sum() > 1 or (slowest.any() and links.cycles().period[slowest].max() > 1):
        return float(least)
    return None


def of_reversible(rows: Sparse, log_law: np.ndarray) -> float | None:
    """By Lanczos's recurrence, if that soon settles it. Lost orthogonality only repeats what it has found."""
    width = band(rows.entries)[1]
    if width == 1:
        return None
    most = (
        TRIAL_STEPS
        if is_narrow(width, len(rows))
        else int(10 * MOST_WORK / (rows.entries.nnz + 5 * len(rows)))
    )
    matrix, first, blas = symmetrised(rows), np.exp(log_law / 2), scipy.linalg.blas
    vector = np.random.default_rng(0).normal(size=len(rows))
    vector -= first * (first @ vector)
    vector, before = vector / np.linalg.norm(vector), np.zeros(len(rows))
    diagonal, beside, floor = [], [0.0], 2 * rows.diagonal().min() - 1
    for step in range(1, min(most, 10 * len(rows)) + 1):
        after = blas.daxpy(before, matrix @ vector, a=-beside[-1])
        diagonal.append(blas.ddot(vector, after))
        after = blas.daxpy(vector, after, a=-diagonal[-1])
        after = blas.daxpy(first, after, a=-blas.ddot(first, after))
        beside.append(blas.ddot(after, after) ** 0.5)
        if step % CHECK_EVERY == 0 or beside[-1] < RESIDUAL * LEAST_GAP:
            (low, low_error), (high, high_error) = (_ritz(diagonal, beside, end) for end in (0, step - 1))
            gap = 1 - max(high, -low)
            if gap < LEAST_GAP:
                return None
            # The end that does not give the gap need only be well clear of it.
            ends = [(high, high_error)] + [(-low, low_error)] * bool(-floor > high)
            if all(error <= max(RESIDUAL * gap, (1 - gap - size) / 100) for size, error in ends):
                return float(gap)
        before, vector = vector, blas.dscal(1 / beside[-1], after)
    return None


def _ritz(diagonal: list[float], beside: list[float], index: int) -> tuple[float, float]:
    """An eigenvalue of the tridiagonal matrix, and how far it may be from one of the chain's."""
    values, vectors = scipy.linalg.eigh_tridiagonal(
        diagonal, beside[1:-1], select="i", select_range=(index, index)
    )
    return values[0], beside[-1] * abs(vectors[-1, 0])
