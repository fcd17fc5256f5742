"""Fit a metric to the positions and gradients of all chains.

With gradients, the fit minimises the Fisher divergence to a standard normal (as in nutpie): the geometric
mean of the positions' covariance and the inverse of the gradients'. That is exact for a Gaussian from few
draws, even far from the mode. Without gradients it is the positions' covariance.

Directions come from half of the draws and their lengths from the other half. A direction that is only
noise then gets length one, with no shrinkage to choose.
"""

from typing import NamedTuple

import jax
import numpy as np

from jaxmc.base.arguments import namespace
from jaxmc.base.arrays import median, root_mean_square, when
from jaxmc.base.module import Array, PyTree
from jaxmc.core.metrics import DenseMetric, DiagonalMetric, LowRankMetric, Metric

ALWAYS_DENSE = 256
"""Up to this many coordinates a dense product costs less than most gradients, and saves a recompilation."""

NOTABLE_STRETCH = 1.5
"""In more coordinates, a direction must be this much wider or narrower than the rest to earn its cost."""

FIT_BUDGET = 2e9
"""Floating-point operations that finding directions may take. It limits the draws used in high dimension."""

POWER_ITERATIONS = 6
"""Enough to find a direction that is much wider than the rest, and no other direction matters."""


class UnfittedDiagonal(Metric):
    """The identity, in a kernel whose metric is to stay diagonal."""


class Geometry(NamedTuple):
    """The fields of a `LowRankMetric`, at any rank up to full, and the rank that the last fit `wanted`."""

    scale: Array
    basis: Array
    stretch: Array
    wanted: Array

    def whiten(self, rows: Array) -> Array:
        scaled = rows / self.scale[None]
        if not self.stretch.size:
            return scaled
        return scaled + scaled @ (self.basis * (1 / self.stretch[None] - 1)) @ self.basis.T

    def marginal_sd(self) -> Array:
        xp = namespace(self.scale)
        return self.scale * xp.sqrt(xp.maximum(1 + self.basis**2 @ (self.stretch**2 - 1), 1e-12))

    def metric(self) -> Metric:
        """The cheapest kind that holds it."""
        scale, basis, stretch, _ = self
        if not stretch.size:
            return DiagonalMetric(scale)
        if len(stretch) < len(scale):
            return LowRankMetric(scale, basis, stretch)
        identity = np.eye(len(scale), dtype=scale.dtype)
        return DenseMetric(scale[:, None] * (identity + (basis * (stretch[None] - 1)) @ basis.T))

    def useful_rows(self) -> int:
        """How many draws a fit is worth: thousands if they are small, and a few for each direction."""
        size, rank = self.basis.shape
        return max(min(2**19 // size, 4096), 8 * size if rank and size**3 < FIT_BUDGET else 32)


def first_geometry(given: Metric, points: Array, gradients: Array | None) -> Geometry:
    """Of the kind of the `given` metric, with scales from the starts, shaped (chain, coordinate)."""
    xp, size = namespace(points), points.shape[1]

    def spread(rows: Array) -> Array:
        """By medians, since some gradients are huge."""
        return median(abs(rows - median(rows)[None])).astype(float)

    scale = xp.ones(size)
    if gradients is not None:
        slopes = spread(gradients)
        scale = xp.sqrt(spread(points) / xp.where(slopes > 0, slopes, np.inf))
        # From a single start, a step along the gradient should change the log density by about its root.
        scale = xp.where(_usable(scale), scale, xp.maximum(abs(gradients[0]), 1) ** -0.5)
    dense = isinstance(given, DenseMetric) or (type(given) is Metric and size <= ALWAYS_DENSE)
    rank = size if dense else len(getattr(given, "stretch", ()))
    return _diagonal(xp.where(_usable(scale), scale, 1), rank)


def refit(
    old: Geometry, points: Array, gradients: Array | None, count: Array, reach: Array, may_grow: bool
) -> Geometry:
    """Fit to centred rows, of which `count` are distinct. If they do not determine a fit, `old` stays.

    Args:
        reach: How far a fitted scale may exceed the spread of the draws.
        may_grow: Whether to count the notable directions that the rank has no room for.
    """
    xp, (size, rank) = namespace(points), old.basis.shape
    scale = _fit_scale(points, gradients, reach)

    def with_directions(x: Array, g: Array | None) -> Geometry:
        (x, x_held), (g, g_held) = _halves(x), _halves(g)
        basis = _directions(x, g, count // 2)
        stretch = _fit_scale(x_held @ basis, None if g is None else g_held @ basis, reach)
        usable, typical, wanted = _usable(stretch), 1.0, 0
        if size > ALWAYS_DENSE or rank < size:
            # Most directions found are typical ones. Their common length belongs in the scale.
            typical = xp.where(usable.any(), median(stretch, usable), 1)
            importance = xp.where(usable, abs(xp.log(stretch / typical)), 0)
            notable, order = importance > np.log(NOTABLE_STRETCH), xp.argsort(-importance)[:rank]
            usable, wanted = (usable if rank == size else notable)[order], notable.sum() * may_grow
            basis, stretch = basis[:, order], stretch[order]
        return _padded(Geometry(scale * typical, basis, xp.where(usable, stretch / typical, 1), wanted), rank)

    def fitted() -> Geometry:
        if not rank and not may_grow:
            return _diagonal(scale, 0)
        x, g = points / scale[None], None if gradients is None else gradients * scale[None]
        structured = size == rank <= ALWAYS_DENSE or _has_structure(x) | _has_structure(g)
        return when(structured, lambda: with_directions(x, g), _diagonal(scale, rank))

    new = when((count >= 4) & (_usable(scale) & _usable(root_mean_square(points))).all(), fitted, old)
    return when(xp.isfinite(new.basis.sum()), lambda: new, old)


def widest(points: Array, geometry: Geometry) -> Array:
    """The largest standard deviation of centred rows, in the metric's units, and at least 1."""
    xp, marginal = namespace(points), root_mean_square(points) / geometry.marginal_sd()
    return xp.fmax(xp.fmax(_principal_sd(geometry.whiten(points)), marginal.max()), 1)


def lacks_rank(tuning: PyTree) -> Array:
    """Whether any geometry in it wants more directions than it has room for."""
    parts = [node for node in jax.tree.leaves(tuning, _is_geometry) if _is_geometry(node)]
    return sum((part.wanted > part.stretch.shape[-1]).sum() for part in parts) > 0


def with_room(tuning: PyTree) -> PyTree:
    """With room in each geometry for the rank that it wants. Each change compiles, so they are large."""

    def grown(node: PyTree) -> PyTree:
        if not lacks_rank(node):
            return node
        size, wanted = len(node.scale), int(node.wanted)
        rank = 4 ** max(int(np.ceil(np.log2(wanted) / 2)), 1)
        return _padded(node, size if size <= ALWAYS_DENSE or wanted > size / 4 else min(rank, size))

    return jax.tree.map(grown, tuning, is_leaf=_is_geometry)


def _is_geometry(node: PyTree) -> bool:
    return isinstance(node, Geometry)


def _diagonal(scale: Array, rank: int) -> Geometry:
    xp = namespace(scale)
    return Geometry(scale, xp.zeros((len(scale), rank)), xp.ones(rank), xp.asarray(0))


def _padded(geometry: Geometry, rank: int) -> Geometry:
    xp, (size, held) = namespace(geometry.scale), geometry.basis.shape
    return geometry._replace(
        basis=xp.concatenate([geometry.basis, xp.zeros((size, rank - held))], 1),
        stretch=xp.concatenate([geometry.stretch, xp.ones(rank - held)]),
        wanted=xp.asarray(geometry.wanted),
    )


def _fit_scale(points: Array, gradients: Array | None, reach: Array) -> Array:
    """The standard deviation to assume for each column of centred rows, at most `reach` times its spread."""
    xp, spread = namespace(points), root_mean_square(points)
    if gradients is None:
        return spread
    return spread / xp.sqrt(xp.maximum(spread * root_mean_square(gradients), reach**-2))


def _usable(scale: Array) -> Array:
    """Scales whose squares float32 can hold."""
    return (scale > 1e-18) & (scale < 1e18)


def _halves(rows: Array | None) -> tuple[Array, Array]:
    """Two nearly independent sets of rows, each centred.

    A shared centre would tie them together, and in high dimension that tie looks like a wide direction.
    """
    if rows is None:
        return None, None
    first, second = rows[: (len(rows) + 1) // 2], rows[len(rows) // 2 :]
    return first - first.sum(0)[None] / len(first), second - second.sum(0)[None] / len(second)


def _principal_sd(rows: Array) -> Array:
    """The standard deviation of one half of the rows along the widest direction of the other."""
    xp, (rows, held) = namespace(rows), _halves(rows)
    direction = rows[xp.argmax(xp.vecdot(rows, rows))]
    for _ in range(POWER_ITERATIONS):
        direction = (rows @ direction) @ rows
        direction /= xp.sqrt(direction @ direction)
    return root_mean_square(held @ direction[:, None])[0]


def _has_structure(rows: Array | None) -> Array:
    """Whether some direction is notably wider than a coordinate. Far cheaper than finding them all."""
    return rows is not None and ~(_principal_sd(rows / root_mean_square(rows)[None]) < NOTABLE_STRETCH)


def _directions(x: Array, g: Array | None, count: Array) -> Array:
    """The eigenvectors of the fitted covariance. Unit scale is assumed where too few rows are silent."""
    xp, size = namespace(x), x.shape[1]
    if size**3 < FIT_BUDGET and 2 * len(x) > size:
        return _eigenvectors(x, g, ridge=1.0 * (count <= 1.25 * size))
    stride = -(-len(x) // max(int(np.sqrt(FIT_BUDGET / size) / 8), 16))
    x, g = x[::stride], None if g is None else g[::stride]
    span = xp.linalg.qr((x if g is None else xp.concatenate([x, g])).T).Q
    return span @ _eigenvectors(x @ span, None if g is None else g @ span, ridge=1.0)


def _eigenvectors(x: Array, g: Array | None, ridge: Array) -> Array:
    xp = namespace(x)

    def covariance(rows: Array) -> Array:
        squares = rows.T @ rows / len(rows)
        rounding = 45 * xp.finfo(rows.dtype).eps * (squares.trace() + 1e-12)
        return squares + (ridge + rounding) * xp.eye(len(squares), dtype=rows.dtype)

    if g is None:
        return xp.linalg.eigh(covariance(x)).eigenvectors
    # The geometric mean from square roots, which do not square the condition number.
    of_x, of_g = xp.linalg.cholesky(xp.stack([covariance(x), covariance(g)]))
    _, singular, rotation = xp.linalg.svd(of_g.T @ of_x)
    factor = of_x @ rotation.T / xp.sqrt(singular[None] + 1e-30)
    return xp.linalg.eigh(factor @ factor.T).eigenvectors
