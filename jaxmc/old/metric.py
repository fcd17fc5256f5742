"""Fit a metric to the positions and gradients of all chains.

With gradients, the fit minimises the Fisher divergence to a standard normal (as in nutpie): the geometric
mean of the positions' covariance and the inverse of the gradients'. That is exact for a Gaussian from few
draws, even far from the mode. Without gradients it is the positions' covariance.

Directions come from half of the draws and their lengths from the other half. A direction that is only
noise then gets length one, with no shrinkage to choose.
"""

from typing import NamedTuple

import numpy as np

from jaxmc.core.metrics import DenseMetric, DiagonalMetric, LowRankMetric, Metric

ALWAYS_DENSE = 256
"""Up to this many coordinates a dense product costs less than most gradients, and saves a recompilation."""

NOTABLE_STRETCH = 1.5
"""In more coordinates, a direction must be this much wider or narrower than the rest to earn its cost."""

FIT_BUDGET = 2e9
"""Floating-point operations that finding directions may take. It limits the draws used in high dimension."""

POWER_ITERATIONS = 6
"""Enough to find a direction that is much wider than the rest, and no other direction matters."""


class Geometry(NamedTuple):
    """The fields of a `LowRankMetric`, at any rank."""

    scale: np.ndarray
    basis: np.ndarray
    stretch: np.ndarray

    def whiten(self, points: np.ndarray) -> np.ndarray:
        scaled = points / self.scale
        if not self.stretch.size:
            return scaled
        return scaled + (scaled @ self.basis * (1 / self.stretch - 1)) @ self.basis.T

    def marginal_sd(self) -> np.ndarray:
        return self.scale * np.sqrt(np.maximum(1 + self.basis**2 @ (self.stretch**2 - 1), 1e-12))


def halves(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split (draw, chain, coordinate) into two nearly independent sets of rows, each centred.

    A shared centre would tie them together, and in high dimension that tie looks like a wide direction.
    """
    rows = draws.swapaxes(0, 1).reshape(-1, draws.shape[-1])
    first, second = np.array_split(rows, 2)
    return first - first.sum(0) / len(first), second - second.sum(0) / max(len(second), 1)


def principal_sd(rows: np.ndarray, held: np.ndarray) -> float:
    """The standard deviation of `held` along the widest direction of `rows`. Both are centred."""
    direction = rows[np.argmax(np.vecdot(rows, rows))]
    for _ in range(POWER_ITERATIONS):
        direction = (rows @ direction) @ rows
        direction /= np.linalg.norm(direction)
    return root_mean_square(held @ direction[:, None]).item()


def first_geometry(points: np.ndarray, gradients: np.ndarray | None) -> Geometry:
    """Scales from the starts alone, shaped (chain, coordinate). Medians, since some gradients are huge."""

    def spread(rows: np.ndarray) -> np.ndarray:
        return np.median(np.abs(rows - np.median(rows, 0)), 0).astype(float)

    scale = np.ones(points.shape[1]) if gradients is None else np.sqrt(spread(points) / spread(gradients))
    return diagonal(np.where(_usable(scale), scale, 1))


def diagonal(scale: np.ndarray) -> Geometry:
    return Geometry(scale, np.zeros((len(scale), 0)), np.zeros(0))


def useful_rows(geometry: Geometry) -> int:
    """How many draws the next fit is worth: thousands if they are small, and a few for each direction."""
    size, rank = geometry.basis.shape
    return max(min(2**19 // size, 4096), 8 * size if rank and size**3 < FIT_BUDGET else 0)


def fit_scale(points: np.ndarray, gradients: np.ndarray | None, reach: float) -> np.ndarray:
    """The standard deviation to assume for each column of centred rows, at most `reach` times its spread."""
    spread = root_mean_square(points)
    if gradients is None:
        return spread
    return spread / np.sqrt(np.maximum(spread * root_mean_square(gradients), reach**-2))


def fit_geometry(points: np.ndarray, gradients: np.ndarray | None, reach: float) -> Geometry | None:
    """Fit to centred arrays shaped (draw, chain, coordinate). Return None if they do not determine a fit."""
    scale = fit_scale(points, gradients, reach)
    if points[..., 0].size < 4 or not (_usable(scale) & _usable(root_mean_square(points))).all():
        return None
    size = len(scale)
    x, x_held = halves(points / scale)
    g, g_held = (None, None) if gradients is None else halves(gradients * scale)
    if size > ALWAYS_DENSE and not _has_structure(x, x_held) and not _has_structure(g, g_held):
        return diagonal(scale)
    basis = _directions(x, g)
    stretch = fit_scale(x_held @ basis, None if g_held is None else g_held @ basis, reach)
    keep = _usable(stretch)
    if size > ALWAYS_DENSE and keep.any():
        # Most directions found are typical ones. Their common length belongs in the scale.
        typical = np.median(stretch[keep])
        scale, stretch = scale * typical, stretch / typical
        notable = keep & ((stretch > NOTABLE_STRETCH) | (stretch < 1 / NOTABLE_STRETCH))
        keep = keep if _wants_dense(size, int(notable.sum())) else notable
    return Geometry(scale, basis[:, keep], stretch[keep])


def as_metric(geometry: Geometry, previous: Metric) -> Metric:
    """The cheapest metric that holds `geometry`, and no smaller in kind than `previous`.

    Each change of kind or rank compiles the sampler again, so ranks are padded to a power of four.
    """
    scale, basis, stretch = geometry
    size, rank = basis.shape
    if isinstance(previous, DenseMetric) or _wants_dense(size, rank):
        return DenseMetric(scale[:, None] * (np.eye(size) + (basis * (stretch - 1)) @ basis.T))
    room = len(previous.stretch) if isinstance(previous, LowRankMetric) else 0
    while room < rank:
        room = max(4 * room, 4)
    if room == 0:
        return DiagonalMetric(scale)
    padding = (0, room - rank)
    return LowRankMetric(scale, np.pad(basis, ((0, 0), padding)), np.pad(stretch, padding, constant_values=1))


def _usable(scale: np.ndarray) -> np.ndarray:
    """Scales whose squares float32 can hold."""
    return (scale > 1e-18) & (scale < 1e18)


def _has_structure(rows: np.ndarray | None, held: np.ndarray | None) -> bool:
    """Whether some direction is notably wider than a coordinate. Far cheaper than finding them all."""
    if rows is None or held is None:
        return False
    unit = root_mean_square(rows)
    return not principal_sd(rows / unit, held / unit) < NOTABLE_STRETCH


def _wants_dense(size: int, rank: int) -> bool:
    return size <= ALWAYS_DENSE or rank > size / 4


def _directions(x: np.ndarray, g: np.ndarray | None) -> np.ndarray:
    """The eigenvectors of the fitted covariance."""
    size = x.shape[1]
    if len(x) > 1.25 * size and size**3 < FIT_BUDGET:
        return _eigenvectors(x, g, ridge=1e-14)
    # Too few rows to see every direction: work in their span, and assume unit scale where they are silent.
    stride = -(-len(x) // max(int(np.sqrt(FIT_BUDGET / size) / 8), 16))
    x, g = x[::stride], None if g is None else g[::stride]
    span = np.linalg.qr((x if g is None else np.concatenate([x, g])).T).Q
    return span @ _eigenvectors(x @ span, None if g is None else g @ span, ridge=1.0)


def _eigenvectors(x: np.ndarray, g: np.ndarray | None, ridge: float) -> np.ndarray:
    def root(rows: np.ndarray) -> np.ndarray:
        covariance = rows.T @ rows / len(rows)
        return np.linalg.cholesky(covariance + (ridge + 1e-14 * covariance.trace()) * np.eye(len(covariance)))

    factor = root(x)
    if g is not None:
        # The geometric mean from square roots, which do not square the condition number.
        _, singular, rotation = np.linalg.svd(root(g).T @ factor)
        factor = factor @ rotation.T / np.sqrt(singular + 1e-300)
    return np.linalg.eigh(factor @ factor.T).eigenvectors


def root_mean_square(rows: np.ndarray) -> np.ndarray:
    """Of each coordinate, the last axis."""
    rows = rows.reshape(-1, rows.shape[-1])
    return np.sqrt(np.einsum("ij,ij->j", rows, rows) / len(rows))
