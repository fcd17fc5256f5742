"""A small normalising flow: each coordinate's location and log scale are quadratic in a few others."""

from collections.abc import Callable

import numpy as np

from jaxmc.base.arguments import namespace
from jaxmc.base.arrays import clip
from jaxmc.base.module import Array
from jaxmc.functions.user_code import faithfully
from jaxmc.kernels.standardised import Hierarchy


def features(parents: Array) -> Array:
    """A 1, the parents, and their products in pairs, along the last axis."""
    xp, count = namespace(parents), parents.shape[-1]
    first, second = np.triu_indices(count + 1)
    # Products with 0 and 1 pick the factors, since the derivative of indexing is slow to compile and to run.
    picks = np.eye(count + 1, dtype=parents.dtype)[:, [*first, *second]]
    left, right = xp.split(parents @ picks[1:] + picks[0], 2, -1)
    return left * right


class Flow(Hierarchy):
    """x = centre + scale * (shift + exp(stretch) * z), where shift and stretch depend on the parents' z.

    Its `latent` coordinates are all of them.

    Attributes:
        parents: The indices of those that have no shift or stretch.
        limits: The range of their z that it follows. Beyond that it stays as it is, since a guess could hide
            a long tail from the chains.
        weights: Those of the `features`, with a column for each shift, and then for each stretch.
    """

    parents: Array
    limits: Array
    weights: Array

    def forward(self, log_density: Callable[[Array], Array] | None, point: Array) -> tuple[Array, Array]:
        shift, stretch = self._given(point)
        moved = shift + namespace(point).exp(stretch) * point
        return self.centre.astype(point.dtype) + self.scale.astype(point.dtype) * moved, stretch.sum(-1)

    def backward(self, log_density: Callable[[Array], Array] | None, point: Array) -> Array:
        point = (point - self.centre.astype(point.dtype)) / self.scale.astype(point.dtype)
        shift, stretch = self._given(point)
        return (point - shift) * namespace(point).exp(-stretch)

    @faithfully()
    def _given(self, point: Array) -> list[Array]:
        parents = point @ (self.latent[:, None] == self.parents[None]).astype(point.dtype)
        design = features(clip(parents, *self.limits.astype(point.dtype)))
        return namespace(design).split(design @ self.weights.astype(point.dtype), 2, -1)
