"""Slice sampling along a line (Neal, 2003) and round an ellipse (Murray, Adams and MacKay, 2010)."""

from dataclasses import KW_ONLY
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxmc.base import arguments
from jaxmc.base.module import PyTree, Scalar
from jaxmc.core.metrics import Metric
from jaxmc.core.scaled import ScaledKernel
from jaxmc.core.searching import Search, SearchingKernel
from jaxmc.core.state import Info, State, select

MOST_WIDTHS = 32
"""How far a bracket may step out."""

MOST_EVALUATIONS = 200
"""By then the bracket has shrunk onto the current point, and the chain stays there."""


class _Bracket(NamedTuple):
    """An interval about 0 on a path through the current point.

    Attributes:
        depth: How far below the current log density the slice lies.
        place, log_density: The accepted point on the path and its log density. Until one is found, the
            log density is the current one.
    """

    path: PyTree
    depth: jax.Array
    low: jax.Array
    high: jax.Array
    place: PyTree
    log_density: jax.Array


class _SliceKernel(SearchingKernel):
    patience: ClassVar[float] = 3.0  # Drawing a direction costs more than a pass, so idle chains wait longer.

    def along(self, state: State, path: PyTree, place: PyTree) -> PyTree:
        """The unconstrained position at a place on the path."""
        raise NotImplementedError

    def finish(self, search: Search) -> State:
        bracket = search.scratch[0]
        found = self.state_at(self.along(search.state, bracket.path, bracket.place), bracket.log_density)
        return select(search.info.accepted, found, search.state)


def _shrink(
    search: Search, cut: jax.Array, place: PyTree, log_density: jax.Array, inside: jax.Array
) -> tuple[Search, _Bracket]:
    """Take `place` if it is `inside` the slice, or else `cut` the bracket there."""
    bracket, count = search.scratch[0], search.info.num_evaluations
    low, high = select(cut < 0, (cut, bracket.high), (bracket.low, cut))
    place, log_density = select(
        inside & ~search.done, (place, log_density), (bracket.place, bracket.log_density)
    )
    info, done = Info(inside, inside, False, -log_density, count), inside | (count >= MOST_EVALUATIONS)
    search = search._replace(info=info, done=done)
    return search, bracket._replace(low=low, high=high, place=place, log_density=log_density)


class Slice(ScaledKernel, _SliceKernel):
    """Slice sampling along a random direction: it needs no gradient, and any step size will do.

    The bracket starts `step_size` wide in the metric's coordinates, steps out, and then shrinks.

    Example:
        >>> kernel = jaxmc.Slice(lambda x: -abs(x))
        >>> jaxmc.run(kernel, np.zeros(8), key=jax.random.key(0), num_steps=100).draws.shape
        (8, 100)

    References:
        Neal (2003), Slice sampling.
    """

    step_size: Scalar = 2.2

    target_acceptance: ClassVar[float] = 1.0  # Tuning fits the metric, and leaves the width alone.
    first_step: ClassVar[float] = 2.2

    def begin(self, state: State, normal: jax.Array, uniforms: jax.Array, old: PyTree) -> PyTree:
        left = (MOST_WIDTHS * uniforms[2]).astype(jnp.int32)
        width = jnp.asarray(self.step_size, normal.dtype)
        direction = self.metric.apply(normal * (width / jnp.sqrt(normal @ normal)))
        depth, low, high = jnp.log(uniforms[0]), -uniforms[1], 1 - uniforms[1]
        bracket = _Bracket(direction, depth, low, high, 0 * low, state.log_density)
        return bracket, left, MOST_WIDTHS - 1 - left

    def along(self, state: State, path: PyTree, place: PyTree) -> PyTree:
        point, unravel = ravel_pytree(state.free)
        return unravel(point + place * path)

    def proceed(self, search: Search, uniforms: jax.Array) -> Search:
        bracket, left, right = search.scratch
        direction, depth, low, high, *_ = bracket
        place = jnp.where(left > 0, low, jnp.where(right > 0, high, low + uniforms[0] * (high - low)))
        log_density = self.free_log_density(self.along(search.state, direction, place))
        inside = jnp.isfinite(log_density) & (log_density - search.state.log_density > depth)

        shrinking = (left == 0) & (right == 0)
        search, shrunk = _shrink(search, place, place, log_density, inside & shrinking)
        wider = bracket._replace(low=low - (inside & (left > 0)), high=high + (inside & (left == 0)))
        steps = select(left > 0, ((left - 1) * inside, right), (left, jnp.maximum(right - 1, 0) * inside))
        return search._replace(scratch=(select(shrinking, shrunk, wider), *steps))


class EllipticalSlice(_SliceKernel):
    """Slice sampling round ellipses drawn from a Gaussian. It suits a Gaussian prior and a weak likelihood.

    `log_density` is the whole target, prior included. The draws are exact whatever the Gaussian is.

    Attributes:
        mean: The Gaussian's mean in unconstrained coordinates, flattened: a number or a vector.
        metric: Its shape, such as `DenseMetric.from_covariance(covariance)`. By default the identity.

    Example:
        >>> prior = jaxmc.DiagonalMetric([3.0])
        >>> kernel = jaxmc.EllipticalSlice(lambda x: -0.5 * (x / 3) ** 2 - abs(x - 1), metric=prior)
        >>> jaxmc.run(kernel, np.zeros(8), key=jax.random.key(0), num_steps=100).draws.shape
        (8, 100)

    References:
        Murray, Adams and MacKay (2010), Elliptical slice sampling.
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

    def begin(self, state: State, normal: jax.Array, uniforms: jax.Array, old: PyTree) -> PyTree:
        self.metric.check_size(len(normal))
        here = self._inverse.transpose(self._centred(state)[0])
        # What the Gaussian's log density needs along the ellipse, so that no point on it is whitened.
        path = self.metric.apply(normal), normal @ normal - here @ here, here @ normal
        turn = 2 * jnp.pi * uniforms[1]
        place = jnp.cos(turn), jnp.sin(turn)
        bracket = _Bracket(path, jnp.log(uniforms[0]), turn - 2 * jnp.pi, turn, place, state.log_density)
        return bracket, turn, place

    def along(self, state: State, path: PyTree, place: PyTree) -> PyTree:
        centred, unravel = self._centred(state)
        return unravel(jnp.asarray(self.mean, centred.dtype) + place[0] * centred + place[1] * path[0])

    def proceed(self, search: Search, uniforms: jax.Array) -> Search:
        bracket, angle, (cosine, sine) = search.scratch
        _, excess, overlap = bracket.path
        log_density = self.free_log_density(self.along(search.state, bracket.path, (cosine, sine)))
        gain = log_density - search.state.log_density + sine * (sine * excess / 2 + cosine * overlap)
        inside = jnp.isfinite(log_density) & (gain > bracket.depth)
        search, bracket = _shrink(search, angle, (cosine, sine), log_density, inside)
        # The next point is carried, since XLA would otherwise take its sine again for every coordinate.
        angle = bracket.low + uniforms[0] * (bracket.high - bracket.low)
        return search._replace(scratch=(bracket, angle, (jnp.cos(angle), jnp.sin(angle))))

    def _centred(self, state: State) -> tuple[jax.Array, Any]:
        point, unravel = ravel_pytree(state.free)
        if jnp.shape(self.mean) not in ((), point.shape):
            raise ValueError(f"mean has {len(self.mean)} coordinates, but the position has {len(point)}.")
        return point - jnp.asarray(self.mean, point.dtype), unravel
