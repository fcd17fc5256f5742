"""Estimate a Hessian that is sparse but for a few dense terms, from the gradient's response to random signs.

Each row is a small regression of its response on the signs of its neighbours. So the number of gradients
does not grow with the model, and the log density may be a black box.
"""

from typing import NamedTuple

import numpy as np
import scipy

MOST_TIES, PICKS = 24, 2
"""The most neighbours that a row may find, and how many it may add in a round of the search."""

WEAKEST_TIE = 0.05
"""Smaller partial correlations are left out."""

DENSE_TERMS, LEAST_SHARE = 4, 0.1
"""The most terms that many rows share, such as a soft sum-to-zero constraint, and the share of the residuals
that each must explain."""

BLOCK_NUMBERS = 2**21
"""Rows are worked on in blocks of about this many numbers."""


class Probes(NamedTuple):
    """Random signs, and minus the Hessian times each column of them. Both are shaped (coordinate, probe)."""

    signs: np.ndarray
    responses: np.ndarray


class Hessian(NamedTuple):
    """Minus a Hessian.

    Attributes:
        ties: Each row's own index, and then those of its neighbours, padded with -1.
        entries: The values there.
        residuals: What those leave of the responses, shaped (coordinate, probe).
        common: An orthonormal basis, shaped (probe, term), for what the residuals of many rows share.
    """

    ties: np.ndarray
    entries: np.ndarray
    residuals: np.ndarray
    common: np.ndarray

    def noise(self) -> np.ndarray:
        """The residuals without their common part."""
        return self.residuals - self.residuals @ self.common @ self.common.T

    def sparse(self, probes: Probes) -> "scipy.sparse.csr_array":
        """The sparse part. A tie that both of its rows have found is taken from the one with less noise."""
        size, found = len(self.ties), self.ties[:, 1:] >= 0
        rows, columns = np.nonzero(found)[0], self.ties[:, 1:][found]
        variance = (self.noise() ** 2).mean(1)
        weight = 1 / (variance + 1e-12 * self.entries[:, 0] ** 2 + 1e-100)[rows]
        sums, weights = (
            scipy.sparse.csr_array((values, (rows, columns)), (size, size))
            for values in (weight * self.entries[:, 1:][found], weight)
        )
        apart = (sums + sums.T).multiply((weights + weights.T).power(-1.0))
        rest = Probes(probes.signs, probes.responses - apart @ probes.signs)
        return apart + scipy.sparse.diags_array(_regress(rest, self.ties[:, :1], self.common).entries[:, 0])


def estimate(probes: Probes, ties: np.ndarray) -> Hessian:
    """With known `ties`. The sparse and the dense parts are fitted in turn."""
    hessian = _regress(probes, ties, np.zeros((probes.signs.shape[1], 0)))
    for _ in range(3):
        noise = (hessian.noise() ** 2).sum()
        hessian = hessian._replace(common=_common(hessian.residuals))
        if not (hessian.noise() ** 2).sum() < 0.7 * noise:
            break
        hessian = _regress(probes, ties, hessian.common)
    return hessian


def search(probes: Probes) -> Hessian:
    """Find the ties too, by orthogonal matching pursuit in each row."""
    size, count = probes.signs.shape
    hessian, signs = estimate(probes, np.arange(size)[:, None]), probes.signs.T.astype(np.float32)
    # In standard errors: more than the largest of a row's chance correlations.
    least, rows = np.sqrt(2 * np.log(size)) + 0.7, np.arange(size)
    while hessian.ties.shape[1] <= MOST_TIES:
        noise, new, root = hessian.noise(), np.full((size, PICKS), -1), np.sqrt(abs(hessian.entries[:, 0]))
        spread = np.sqrt((noise**2).sum(1))
        rows = rows[spread[rows] > WEAKEST_TIE * count**0.5 * root[rows] * np.quantile(root, 0.05)]
        for block in _blocks(rows, size):
            scores = abs(noise[block].astype(np.float32) @ signs)
            np.put_along_axis(
                scores, np.where(hessian.ties[block] < 0, block[:, None], hessian.ties[block]), 0, 1
            )
            for pick in range(PICKS):
                best = np.arange(len(block)), scores.argmax(1)
                bar = np.maximum(
                    least * spread[block], 0.7 * WEAKEST_TIE * count * root[block] * root[best[1]]
                )
                new[block, pick], scores[best] = np.where(scores[best] > bar, best[1], -1), 0
        if not len(rows := np.flatnonzero(new.max(1) >= 0)):
            break
        ties, entries = np.hstack([hessian.ties, new]), np.pad(hessian.entries, ((0, 0), (0, PICKS)))
        found = _regress(Probes(probes.signs, probes.responses[rows]), ties[rows], hessian.common)
        entries[rows], hessian.residuals[rows] = found.entries, found.residuals
        hessian = Hessian(ties, entries, hessian.residuals, _common(hessian.residuals))
    return estimate(probes, hessian.ties)


def _regress(probes: Probes, ties: np.ndarray, common: np.ndarray) -> Hessian:
    signs = np.vstack([probes.signs, np.zeros(len(common))])
    projected, (size, width) = signs - signs @ common @ common.T, ties.shape
    entries, residuals = np.empty(ties.shape), np.empty(probes.responses.shape)
    for block in _blocks(np.arange(size), width * len(common)):
        design, response = projected[ties[block]], probes.responses[block]
        squares = design @ design.mT + 1e-8 * np.eye(width)
        entries[block] = np.linalg.solve(squares, design @ response[..., None])[..., 0]
        residuals[block] = response - np.vecmat(entries[block], signs[ties[block]])
    return Hessian(ties, entries, residuals, common)


def _common(residuals: np.ndarray) -> np.ndarray:
    """No few rows may make a term of their own, so large ones are scaled down."""
    norms = np.sqrt((residuals**2).sum(1, keepdims=True))
    rows = residuals / (np.maximum(norms, np.quantile(norms, 0.9)) + 1e-100)
    values, vectors = np.linalg.eigh(rows.T @ rows)
    return (vectors * (values > LEAST_SHARE * values.sum()))[:, -DENSE_TERMS:]


def _blocks(rows: np.ndarray, width: int) -> list[np.ndarray]:
    step = max(BLOCK_NUMBERS // width, 1)
    return [rows[first : first + step] for first in range(0, len(rows), step)]
