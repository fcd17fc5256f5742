"""Fit a metric to windows of draws.

With gradients, the fit is the geometric mean of the positions' covariance and the inverse of the gradients'.
That minimises a Fisher divergence, and is exact for a Gaussian from a few draws, even far from its mode.
Moments are kept in the coordinates that the last metric whitens, so float32 can hold any scales.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxmc.adapt.base import Phase
from jaxmc.base.module import Array
from jaxmc.core.metrics import DenseMetric, DiagonalMetric, Metric
from jaxmc.core.state import select

MOST_DENSE = 256
"""Beyond this many coordinates, a metric that was not given is diagonal."""

DENSE_FROM = 0.25
"""The share of warm-up that fits only each coordinate's scale. Those may differ by many decades."""

REACH = 30.0, 4.0
"""How far a fitted scale may exceed the spread of the draws, at the start and at the end of warm-up."""


class UnfittedDiagonal(Metric):
    """The identity, in a kernel whose metric is to stay diagonal."""


class Moments(NamedTuple):
    """Sums over a window, about a `centre` in the raw coordinates. `squares` is a matrix or its diagonal."""

    centre: Array
    total: Array
    squares: Array

    def covariance(self, count: Array) -> jax.Array:
        mean = self.total / jnp.maximum(count, 1)
        return self.squares / jnp.maximum(count, 1) - (
            jnp.outer(mean, mean) if self.squares.ndim == 2 else mean**2
        )


class Geometry(NamedTuple):
    """A metric's `factor` and its `inverse`, both matrices or both diagonals, and the present window.

    Attributes:
        count: The window's draws, over all chains.
        moves: How many of them were accepted moves.
        direction: A guess at the widest direction that the metric leaves.
        pull: The sum of each draw times its part along `direction`, for the next power iteration.
    """

    factor: Array
    inverse: Array
    count: Array
    moves: Array
    positions: Moments
    gradients: Moments | None
    direction: Array
    pull: Array

    @property
    def metric(self) -> Metric:
        return DenseMetric(self.factor) if self.factor.ndim == 2 else DiagonalMetric(self.factor)

    def widest(self) -> jax.Array:
        """The largest standard deviation in the window, in the metric's units, less what noise adds to it."""
        count = jnp.maximum(self.count, 1)
        marginal = _diagonal(self.positions.covariance(count)).max()
        noise = 1 + jnp.sqrt(4 * jnp.log(len(self.direction)).astype(count.dtype) / count)
        return jnp.sqrt(jnp.maximum(jnp.maximum(self.direction @ self._pulled(), marginal / noise), 0))

    def _pulled(self) -> jax.Array:
        mean = self.positions.total / jnp.maximum(self.count, 1)
        return self.pull / jnp.maximum(self.count, 1) - mean * (mean @ self.direction)


def first_geometry(metric: Metric, points: Array, gradients: Array | None, phase: Phase) -> Geometry | None:
    """From the metric that was given, or else from the starts. None for a low-rank one, which is kept."""
    size, dtype = points.shape[1], points.dtype
    if isinstance(metric, DenseMetric | DiagonalMetric):
        factor, inverse = (
            jnp.asarray(jax.tree.leaves(each)[0], dtype) for each in (metric, metric.inverse())
        )
        inverse = inverse.T
    elif type(metric) in (Metric, UnfittedDiagonal):
        # A step along the gradient then changes the log density by about its root, however steep it is.
        slope = jnp.ones(size, dtype) if gradients is None else phase.mean(abs(gradients))
        factor = jnp.where(jnp.isfinite(slope), jnp.maximum(slope, 1) ** -0.5, 1)
        dense = type(metric) is Metric and 1 < size <= MOST_DENSE
        factor, inverse = (jnp.diag(each) if dense else each for each in (factor, 1 / factor))
    else:
        return None
    zero = jnp.zeros(size, dtype)
    empty = Moments(zero, zero, jnp.zeros_like(factor))
    direction = jnp.sin(jnp.arange(1, size + 1, dtype=dtype) ** 2)
    direction /= jnp.linalg.norm(direction)
    return Geometry(
        factor, inverse, zero[0], zero[0], empty, None if gradients is None else empty, direction, zero
    )


def observe(
    geometry: Geometry, points: Array, gradients: Array | None, moved: Array, chains: Array, phase: Phase
) -> Geometry:
    """Add the draws of some `chains` to the window."""

    def added(moments: Moments, rows: Array, matrix: Array) -> tuple[Moments, Array]:
        centre = jnp.where(geometry.count > 0, moments.centre, phase.mean(rows, chains))
        rows = _times(jnp.where(chains[:, None], rows - centre[None], 0), matrix)
        squares = rows.T @ rows if matrix.ndim == 2 else (rows**2).sum(0)
        return Moments(
            centre, moments.total + phase.total(rows.sum(0)), moments.squares + phase.total(squares)
        ), rows

    positions, whitened = added(geometry.positions, points, geometry.inverse.T)
    return geometry._replace(
        count=geometry.count + phase.total(chains.sum(dtype=points.dtype)),
        moves=geometry.moves + phase.total((chains & moved).sum(dtype=points.dtype)),
        positions=positions,
        gradients=geometry.gradients and added(geometry.gradients, gradients, geometry.factor)[0],
        pull=geometry.pull + phase.total((whitened @ geometry.direction) @ whitened),
    )


def refit(geometry: Geometry, num_chains: Array, progress: Array) -> tuple[Geometry, jax.Array]:
    """A new metric with an empty window, and the factor by which each coordinate's scale changed."""
    count, size = jnp.maximum(geometry.count, 1), len(geometry.direction)
    of_points = geometry.positions.covariance(count)
    spread = jnp.sqrt(_diagonal(of_points))
    if geometry.gradients is None:
        # A random walk takes a few moves for each coordinate to make one independent draw.
        independent = num_chains - 1 + geometry.moves / size
        of_gradients, scale = None, spread ** (independent / (independent + 2))
        shrinkage = size / jnp.maximum(independent, 1e-3)
    else:
        of_gradients, reach = (
            geometry.gradients.covariance(count),
            REACH[0] * (REACH[1] / REACH[0]) ** progress,
        )
        scale = spread / jnp.sqrt(jnp.maximum(spread * jnp.sqrt(_diagonal(of_gradients)), reach**-2))
        shrinkage = 0.1 * (size / jnp.maximum(geometry.moves, 1)) ** 2
    usable = (scale > 1e-12) & (scale < 1e12) & (geometry.moves > 0)
    scale = jnp.where(usable, scale, 1).astype(count.dtype)
    factor, inverse = _times(geometry.factor, scale), _times(geometry.inverse.T, 1 / scale).T
    direction = geometry._pulled() / scale

    def correlated() -> tuple[Array, ...]:
        units = jnp.outer(scale, scale)
        gradients = None if of_gradients is None else of_gradients * units
        root, back = _root(of_points / units, gradients, jnp.maximum(shrinkage, 1e-4))
        fitted = factor @ root, back @ inverse, back @ direction
        return select(usable.all() & jnp.isfinite(root + back).all(), fitted, (factor, inverse, direction))

    if factor.ndim == 2:
        factor, inverse, direction = jax.lax.cond(
            progress >= DENSE_FROM, correlated, lambda: (factor, inverse, direction)
        )
    direction /= jnp.linalg.norm(direction)
    direction = jnp.where(jnp.isfinite(direction).all(), direction, geometry.direction)
    emptied: Geometry = jax.tree.map(jnp.zeros_like, geometry)
    return emptied._replace(factor=factor, inverse=inverse, direction=direction), scale


def _root(of_points: Array, of_gradients: Array | None, shrinkage: Array) -> tuple[jax.Array, jax.Array]:
    """A square root of the fitted covariance, and its inverse. Correlations are shrunk towards zero."""

    def shrunk(matrix: Array) -> jax.Array:
        return (matrix + shrinkage * jnp.diag(jnp.diagonal(matrix))) / (1 + shrinkage)

    of_points = shrunk(of_points)
    if of_gradients is None:
        values, vectors = jnp.linalg.eigh(of_points)
        return _times(vectors, values**0.5), _times(vectors, values**-0.5).T
    lower = jnp.linalg.cholesky(shrunk(of_gradients))
    values, vectors = jnp.linalg.eigh(lower.T @ of_points @ lower)
    turned = lower @ vectors
    return _times(of_points @ turned, values**-0.75), _times(turned, values**-0.25).T


def _times(rows: Array, matrix: Array) -> jax.Array:
    """A vector stands for a diagonal matrix."""
    return rows @ matrix if matrix.ndim == 2 else rows * jnp.expand_dims(matrix, range(rows.ndim - 1))


def _diagonal(matrix: Array) -> jax.Array:
    return jnp.maximum(jnp.diagonal(matrix) if matrix.ndim == 2 else matrix, 0)
