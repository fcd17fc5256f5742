"""Slice sampling along a line (Neal, 2003) and round an ellipse (Murray, Adams and MacKay, 2010)."""

from dataclasses import KW_ONLY
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxmc.core import arguments
from jaxmc.core.metrics import Metric
from jaxmc.core.module import PyTree, Scalar
from jaxmc.core.noise import to_normal
from jaxmc.core.scaled import ScaledKernel
from jaxmc.core.searching import Search, SearchingKernel
from jaxmc.core.state import Info, State, select

MOST_WIDTHS = 32
"""How far a bracket may step out."""

MOST_EVALUATIONS = 200
"""By then the bracket has shrunk onto the current point, and the chain stays there."""


class _Bracket(NamedTuple):
    """An interval about 0 on a path through the current point, and how far below that point the slice lies."""

    path: PyTree
    depth: jax.Array
    low: jax.Array
    high: jax.Array


def _shrink(search: Search, bracket: _Bracket, place: jax.Array, found: State, inside: jax.Array) -> Search:
    """Take the point `found` at `place` if it is `inside` the slice, or else cut the bracket there."""
    state, count = select(inside, found, search.state), search.info.num_evaluations
    low, high = select(place < 0, (place, bracket.high), (bracket.low, place))
    info = Info(inside, inside, False, -state.log_density, count)
    return Search(state, info, inside | (count >= MOST_EVALUATIONS), bracket._replace(low=low, high=high))


class Slice(ScaledKernel, SearchingKernel):
    """Slice sampling along a random direction. It needs no gradient, never rejects, and forgives its step size.

    The bracket starts `step_size` wide in the metric's coordinates, steps out, and then shrinks.
    """

    step_size: Scalar = 2.2

    target_acceptance: ClassVar[float] = 1.0  # Tuning fits the metric, and leaves the width alone.
    first_step: ClassVar[float] = 2.2

    def begin(self, state: State, vector: jax.Array, uniforms: jax.Array, old: PyTree) -> PyTree:
        normal, left = to_normal(vector), (MOST_WIDTHS * uniforms[2]).astype(jnp.int32)
        direction = self.metric.apply(
            normal * (jnp.asarray(self.step_size, normal.dtype) / jnp.sqrt(normal @ normal))
        )
        return (
            _Bracket(direction, jnp.log(uniforms[0]), -uniforms[1], 1 - uniforms[1]),
            left,
            MOST_WIDTHS - 1 - left,
        )

    def proceed(self, search: Search, uniforms: jax.Array) -> Search:
        bracket, left, right = search.scratch
        (direction, depth, low, high), (point, unravel) = bracket, ravel_pytree(search.state.free)
        place = jnp.where(left > 0, low, jnp.where(right > 0, high, low + uniforms[0] * (high - low)))
        found = self.evaluate(unravel(point + place * direction))
        inside = jnp.isfinite(found.log_density) & (found.log_density - search.state.log_density > depth)

        shrinking = (left == 0) & (right == 0)
        shrunk = _shrink(search, bracket, place, found, inside & shrinking)
        wider = bracket._replace(low=low - (inside & (left > 0)), high=high + (inside & (left == 0)))
        steps = select(left > 0, ((left - 1) * inside, right), (left, jnp.maximum(right - 1, 0) * inside))
        return shrunk._replace(scratch=(select(shrinking, shrunk.scratch, wider), *steps))


class EllipticalSlice(SearchingKernel):
    """Slice sampling round ellipses drawn from a Gaussian. It suits a Gaussian prior and a weak likelihood.

    `log_density` is the whole target, prior included. The draws are exact whatever the Gaussian is.

    Attributes:
        mean: The Gaussian's mean in free coordinates, flattened: a number or a vector.
        metric: Its shape, such as `DenseMetric.from_covariance(covariance)`. By default the identity.
    """

    mean: Any = 0.0
    metric: Metric = Metric()
    _: KW_ONLY
    _inverse: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(mean=arguments.real_array("mean", self.mean, min(np.ndim(self.mean), 1)))
        if not isinstance(self.metric, Metric):
            raise TypeError(
                f"metric must be a metric, such as jaxmc.DenseMetric, but is a {type(self.metric).__name__}."
            )
        if self._inverse is None:
            self._set(_inverse=self.metric.inverse())

    def replace(self, **changes: Any) -> Any:
        return super().replace(**changes, **({"_inverse": None} if "metric" in changes else {}))

    def begin(self, state: State, vector: jax.Array, uniforms: jax.Array, old: PyTree) -> PyTree:
        self.metric.check_size(len(vector))
        normal, here = to_normal(vector), self._inverse.transpose(self._centred(state)[0])
        # What the Gaussian's log density needs along the ellipse, so that no point on it is whitened.
        path = self.metric.apply(normal), normal @ normal - here @ here, here @ normal
        return _Bracket(path, jnp.log(uniforms[0]), 2 * jnp.pi * (uniforms[1] - 1), 2 * jnp.pi * uniforms[1])

    def proceed(self, search: Search, uniforms: jax.Array) -> Search:
        (other, excess, overlap), depth, low, high = bracket = search.scratch
        first = search.info.num_evaluations == 1
        angle = jnp.where(first, high, low + uniforms[0] * (high - low))
        (centred, unravel), sine, cosine = self._centred(search.state), jnp.sin(angle), jnp.cos(angle)
        found = self.evaluate(unravel(jnp.asarray(self.mean, other.dtype) + cosine * centred + sine * other))
        gain = found.log_density - search.state.log_density + sine * (sine * excess / 2 + cosine * overlap)
        return _shrink(search, bracket, angle, found, jnp.isfinite(found.log_density) & (gain > depth))

    def _centred(self, state: State) -> tuple[jax.Array, Any]:
        point, unravel = ravel_pytree(state.free)
        if jnp.shape(self.mean) not in ((), point.shape):
            raise ValueError(f"mean has {len(self.mean)} coordinates, but the position has {len(point)}.")
        return point - jnp.asarray(self.mean, point.dtype), unravel
