"""Metrics: linear maps A under which the target looks like a standard normal, x = A z.

The inverse mass matrix is A A^T. Kernels other than the elliptical slice use only A and its transpose, so
rounding in A can cost efficiency but not exactness.
A acts on the unconstrained position, flattened by `ravel_pytree`.
"""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.base import arguments
from jaxmc.base.module import Module


class Metric(Module):
    """The identity, and the base class of the other metrics. Tuning replaces it with a fitted one.

    Example:
        >>> jaxmc.Metric().apply(jnp.ones(2)).tolist()
        [1.0, 1.0]
    """

    def apply(self, vector: jax.Array) -> jax.Array:
        """A @ vector: carries a whitened displacement to the position."""
        return vector

    def transpose(self, vector: jax.Array) -> jax.Array:
        """A.T @ vector: carries a gradient to the whitened coordinates."""
        return self.apply(vector)

    def inverse(self) -> "Metric":
        """The metric whose `transpose` undoes this one's `apply`."""
        return self

    def check_size(self, size: int) -> None:
        """Raise unless this metric acts on `size` coordinates."""
        leaves = jax.tree.leaves(self)
        if leaves and len(leaves[0]) != size:
            raise ValueError(f"metric is for {len(leaves[0])} coordinates, but the position has {size}.")


class DiagonalMetric(Metric):
    """A = diag(scale), where `scale` is about the standard deviation of each coordinate.

    Example:
        >>> metric = jaxmc.DiagonalMetric([1.0, 10.0])
        >>> metric.apply(jnp.ones(2)).tolist()
        [1.0, 10.0]
    """

    scale: Any

    def __post_init__(self) -> None:
        self._set(scale=arguments.real_array("scale", self.scale, 1, positive=True))

    def apply(self, vector: jax.Array) -> jax.Array:
        return jnp.asarray(self.scale, vector.dtype) * vector

    def inverse(self) -> Metric:
        return DiagonalMetric(1 / self.scale)


class LowRankMetric(Metric):
    """A = diag(scale) (I + basis diag(stretch - 1) basis^T), at O(size * rank) a product.

    Attributes:
        scale: The scale of each coordinate.
        basis: Orthonormal columns, shaped (size, rank).
        stretch: The standard deviation along each column, once coordinates are divided by `scale`.

    Example:
        >>> metric = jaxmc.LowRankMetric(np.ones(3), np.eye(3, 1), stretch=[5.0])
        >>> metric.apply(jnp.ones(3)).tolist()
        [5.0, 1.0, 1.0]
    """

    scale: Any
    basis: Any
    stretch: Any

    def __post_init__(self) -> None:
        self._set(
            scale=arguments.real_array("scale", self.scale, 1, positive=True),
            basis=arguments.real_array("basis", self.basis, 2),
            stretch=arguments.real_array("stretch", self.stretch, 1, positive=True),
        )
        if self.basis.shape != (shape := (len(self.scale), len(self.stretch))):
            raise ValueError(f"basis must have shape {shape}, but has shape {self.basis.shape}.")

    def apply(self, vector: jax.Array) -> jax.Array:
        return jnp.asarray(self.scale, vector.dtype) * self._stretched(vector)

    def transpose(self, vector: jax.Array) -> jax.Array:
        return self._stretched(jnp.asarray(self.scale, vector.dtype) * vector)

    def inverse(self) -> Metric:
        return LowRankMetric(1 / self.scale, self.basis, 1 / self.stretch)

    def _stretched(self, vector: jax.Array) -> jax.Array:
        extra = _times(vector, self.basis) * jnp.asarray(self.stretch - 1, vector.dtype)
        return vector + _times(extra, self.basis.T)


class DenseMetric(Metric):
    """A = factor, any square root of the covariance: `factor @ factor.T`. See `from_covariance`.

    Example:
        >>> metric = jaxmc.DenseMetric.from_covariance([[4.0, 2.0], [2.0, 2.0]])
        >>> kernel = jaxmc.MALA(lambda x: -0.5 * x @ x, metric=metric)
        >>> metric.apply(jnp.ones(2)).tolist()
        [2.0, 2.0]
    """

    factor: Any

    def __post_init__(self) -> None:
        self._set(factor=arguments.real_array("factor", self.factor, 2))
        if self.factor.shape[0] != self.factor.shape[1]:
            raise ValueError(f"factor must be square, but has shape {self.factor.shape}.")

    @classmethod
    def from_covariance(cls, covariance: Any) -> Self:
        """The metric that whitens a Gaussian with this covariance."""
        covariance = arguments.real_array("covariance", covariance, 2)
        if arguments.is_traced(covariance):
            return cls(jnp.linalg.cholesky(covariance))
        try:
            return cls(np.linalg.cholesky(covariance))
        except np.linalg.LinAlgError as error:
            raise ValueError("covariance must be a square, positive definite matrix.") from error

    def apply(self, vector: jax.Array) -> jax.Array:
        return _times(vector, self.factor.T)

    def transpose(self, vector: jax.Array) -> jax.Array:
        return _times(vector, self.factor)

    def inverse(self) -> Metric:
        return DenseMetric((jnp if arguments.is_traced(self) else np).linalg.inv(self.factor).T)


def _times(vector: jax.Array, matrix: Any) -> jax.Array:
    # A GPU's default for float32 keeps ten bits, which loses the narrow directions of a correlated target.
    return jnp.matmul(vector, jnp.asarray(matrix, vector.dtype), precision="highest")
