"""A map that draws in a heavy tail along any one direction."""

from collections.abc import Callable

import jax

from jaxmc.base.arguments import namespace
from jaxmc.base.module import Array
from jaxmc.kernels.standardised import Hierarchy


class Ridge(Hierarchy):
    """Moves a point along a line, from the distance z to sinh(z). Its `latent` coordinates change the most.

    Attributes:
        centre, scale: Where the distance is 0, and the step along the line that adds 1 to it.
        dual: The distance is its product with the offset from the centre.
    """

    dual: Array

    def forward(self, log_density: Callable[[Array], Array] | None, point: Array) -> tuple[Array, Array]:
        xp, z = namespace(point), self.distance(point)
        return self.moved(point, xp.sinh(z) - z), xp.logaddexp(z, -z)

    def backward(self, log_density: Callable[[Array], Array] | None, point: Array) -> Array:
        return self.moved(point, namespace(point).arcsinh(distance := self.distance(point)) - distance)

    def distance(self, points: Array) -> Array:
        """For coordinates on the last axis."""
        centre, dual = jax.tree.map(lambda x: x.astype(points.dtype), (self.centre, self.dual))
        return ((points - centre) * dual).sum(-1)

    def moved(self, points: Array, distances: Array) -> Array:
        """Further along the line."""
        return points + distances[..., None] * self.scale.astype(points.dtype)
