"""The Fisher divergence from a Gaussian of some draws, once a `Flow` has mapped them.

It is the mean of |z + gradient|^2 in the coordinates of the best metric, so it leaves to the metric what a
metric can do. It is 0 on a Gaussian even if the draws are few or have not mixed.
"""

from typing import NamedTuple

import numpy as np

from jaxmc.kernels.flow import features

MOST_STRETCH = 30.0
"""It keeps a wild trial of the optimiser finite."""


class Rows(NamedTuple):
    """Points and the gradients there, shaped (draw, coordinate)."""

    points: np.ndarray
    gradients: np.ndarray

    def at(self, chosen: np.ndarray | slice) -> "Rows":
        return Rows(self.points[chosen], self.gradients[chosen])


class Whitening(NamedTuple):
    """The metric that is best for some rows. Its `root` and the inverse are matrices, or diagonals."""

    means: Rows
    root: np.ndarray
    inverse: np.ndarray

    @classmethod
    def of(cls, rows: Rows, dense: bool) -> "Whitening":
        means = Rows(*(each.mean(0) for each in rows))
        points, gradients = (each - mean for each, mean in zip(rows, means, strict=True))
        if not dense:
            root = (np.vecdot(points.T, points.T) / np.vecdot(gradients.T, gradients.T)) ** 0.25
            return cls(means, root, 1 / root)
        lower = np.linalg.cholesky(points.T @ points * (1 + 1e-10 * np.eye(points.shape[1])))
        values, vectors = np.linalg.eigh(lower.T @ (gradients.T @ gradients) @ lower)
        root = lower @ vectors / np.maximum(values, 1e-14 * values[-1]) ** 0.25
        return cls(means, root, np.linalg.inv(root).T)

    def residuals(self, rows: Rows) -> np.ndarray:
        """z + gradient, in its coordinates."""
        points, gradients = (each - mean for each, mean in zip(rows, self.means, strict=True))
        return times(points, self.inverse) + times(gradients, self.root)

    def pulled_back(self, residuals: np.ndarray) -> Rows:
        """The transpose of `residuals`."""
        return Rows(times(residuals, self.inverse.T), times(residuals, self.root.T))


class Slopes(NamedTuple):
    """The derivatives of a divergence in each row.

    A weight changes the shift or the stretch of its coordinate by `values`. It also changes the gradient of
    each parent, by the derivative of its feature times `factors`, and that counts `pulls`.
    """

    values: tuple[np.ndarray, np.ndarray]
    pulls: np.ndarray
    factors: tuple[np.ndarray, np.ndarray]


class Divergence:
    """That of standardised rows, as a function of the weights of a flow with these `parents`."""

    def __init__(self, rows: Rows, parents: list[int], dense: bool) -> None:
        self.rows, self.parents, self.dense = rows, parents, dense
        self.design, self.tangents = with_tangents(rows.points[:, parents])

    def __call__(self, weights: np.ndarray) -> tuple[float, np.ndarray]:
        """With its gradient."""
        value, (values, pulls, factors) = self.slopes(weights)
        by_feature = np.vecmat(pulls[:, self.parents], self.tangents)
        return value, np.array([self.design.T @ values[k] + by_feature.T @ factors[k] for k in range(2)])

    def mapped(self, weights: np.ndarray) -> Rows:
        """The rows in the flow's coordinates."""
        return self._mapped(weights)[0]

    def slopes(self, weights: np.ndarray) -> tuple[float, Slopes]:
        """The metric is at its optimum, so it needs no derivative."""
        mapped, scale, factors = self._mapped(weights)
        residuals = (whitening := Whitening.of(mapped, self.dense)).residuals(mapped)
        by_points, pulls = whitening.pulled_back(residuals * (2 / len(residuals)))
        by_shift = np.vecmat(-pulls[:, self.parents], self.tangents) @ weights[1] * self.rows.gradients
        by_shift -= by_points / scale
        by_stretch = pulls * self.rows.gradients * scale - by_points * mapped.points
        return np.vdot(residuals, residuals) / len(residuals), Slopes((by_shift, by_stretch), pulls, factors)

    def _mapped(self, weights: np.ndarray) -> tuple[Rows, np.ndarray, tuple[np.ndarray, np.ndarray]]:
        (points, gradients), (shifts, stretches) = self.rows, weights
        scale = np.exp(np.clip(self.design @ stretches, -MOST_STRETCH, MOST_STRETCH))
        offsets, pulled = points - self.design @ shifts, gradients * scale
        factors = gradients, gradients * offsets + 1
        pulled[:, self.parents] += np.matvec(self.tangents, factors[0] @ shifts.T + factors[1] @ stretches.T)
        return Rows(offsets / scale, pulled), scale, factors


def with_tangents(parents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The `features`, and by the complex step their derivatives, shaped (..., parent, feature)."""
    return features(parents), features(parents[..., None, :] + 1e-20j * np.eye(parents.shape[-1])).imag * 1e20


def times(rows: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """The product with a matrix, or with a diagonal."""
    return rows @ matrix if matrix.ndim == 2 else rows * matrix
