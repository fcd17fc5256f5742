"""Tune a step size and a metric together, and for HMC the trajectories too."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxmc.adapt.base import Adapter, Phase, flat
from jaxmc.adapt.metric import Geometry, first_geometry, observe, refit
from jaxmc.adapt.step_size import next_log_step, target_acceptance
from jaxmc.adapt.stragglers import typical
from jaxmc.base.module import Array
from jaxmc.core.kernel import Kernel
from jaxmc.core.state import Info, State

NEAR_FROM = 0.3
"""Before this share of warm-up, steps are plain leapfrog, whose error favours a move towards the mass."""

LARGEST_STEP = 2.2
"""In whitened coordinates. Plain leapfrog is unstable from 2, and no trajectory needs a longer step."""

CURVED_ACCEPTANCE = 0.95
"""The rate sought on a target twice as wide as any metric can make it. There too large a step costs most."""

JITTER_RANGE = 0.2, 0.7
"""A little, so that no direction resonates, up to as much as still gives mostly useful lengths."""

SHORT_STEPS_RANGE = 0.02, 0.1
"""The chance of a short step: from what unsticks a chain in a tail to what costs a tenth of the moves."""


class Scales(NamedTuple):
    """The log step size, and the metric with its window, or None if the metric is left alone."""

    log_step: Array
    geometry: Geometry | None


class StepSizeAndMetric(Adapter):
    """Tunes the fields `step_size` and `metric`. A diagonal or dense metric keeps its kind."""

    def init(self, kernel: Any, states: State, phase: Phase) -> Scales:
        points = flat(states.free)
        given = bool(jax.tree.leaves(kernel.metric))
        step = kernel.step_size if given else getattr(kernel, "first_step", kernel.step_size)
        geometry = first_geometry(kernel.metric, points, flat(states.gradient), phase)
        return Scales(jnp.log(jnp.asarray(step, points.dtype)), geometry)

    def update(self, tuning: Scales, kernel: Kernel, states: State, info: Info, phase: Phase) -> Scales:
        chains = typical(states, phase)
        return _refitted(
            _observed(tuning, states, info, target_acceptance(kernel), chains, phase), kernel, chains, phase
        )

    def apply(self, tuning: Scales, kernel: Kernel) -> Kernel:
        metric = {} if tuning.geometry is None else {"metric": tuning.geometry.metric}
        return kernel.replace(step_size=jnp.exp(tuning.log_step), **metric)


class Paths(NamedTuple):
    """What is known of HMC's trajectories.

    Attributes:
        width: The largest standard deviation that the metric leaves. Above 1, the target is curved.
        earlier: The width at the end of the last window.
        room: The share of the ideal length that stays inside the support.
        most_steps, near: From the last `Phase`.
    """

    scales: Scales
    width: Array
    earlier: Array
    room: Array
    most_steps: Array
    near: Array


class Trajectories(Adapter):
    """Tunes all of HMC's settings. A quarter period of the widest direction gives an independent draw."""

    def init(self, kernel: Any, states: State, phase: Phase) -> Paths:
        scales = StepSizeAndMetric().init(kernel, states, phase)
        one = jnp.ones_like(scales.log_step)
        return Paths(scales, one, one, one, phase.most_steps * one, 0 * one)

    def update(self, tuning: Paths, kernel: Any, states: State, info: Info, phase: Phase) -> Paths:
        chains, dtype = typical(states, phase), tuning.width.dtype
        # Smaller steps would not stop a trajectory from leaving the support. A shorter one does.
        outside = (info.acceptance_rate == 0) & ~info.diverging & (kernel.num_steps is None)
        room = jnp.clip(tuning.room * jnp.exp(0.3 * (0.4 - phase.mean(outside, chains))), 1e-12, 1)
        target = jnp.interp(
            tuning.width, jnp.array([1, 2]), jnp.array([kernel.target_acceptance, CURVED_ACCEPTANCE])
        )
        counted = info._replace(
            acceptance_rate=jnp.where(outside, target.astype(dtype), info.acceptance_rate)
        )
        scales, width = _observed(tuning.scales, states, counted, target, chains, phase), tuning.width
        if (geometry := scales.geometry) is not None:
            trust = geometry.count / (geometry.count + 4 * phase.total(chains.sum(dtype=dtype)) + 8)
            found = jnp.clip(jnp.nan_to_num(geometry.widest(), nan=1), 1, 1e6)
            width = found**trust * tuning.earlier ** (1 - trust)
        scales = _refitted(scales, kernel, chains, phase)
        longest = _length(width, room) * (1 + kernel.jitter) if kernel.num_steps is None else jnp.inf
        scales = scales._replace(
            log_step=jnp.minimum(scales.log_step, jnp.log(jnp.minimum(longest, LARGEST_STEP)).astype(dtype))
        )
        rest = (
            width,
            jnp.where(phase.refit, width, tuning.earlier),
            room,
            phase.most_steps,
            phase.progress >= NEAR_FROM,
        )
        return Paths(scales, *(jnp.asarray(each, dtype) for each in rest))

    def apply(self, tuning: Paths, kernel: Any) -> Kernel:
        kernel = StepSizeAndMetric().apply(tuning.scales, kernel)
        if tuning.scales.geometry is None:
            return kernel
        whitened, unevenness = tuning.near * (kernel.num_steps is None), 1 - 1 / tuning.width
        return kernel.replace(
            trajectory_length=jnp.minimum(
                _length(tuning.width, tuning.room), kernel.step_size * tuning.most_steps
            ),
            jitter=jnp.clip(jnp.maximum(unevenness, 0.5 * (1 - whitened)), *JITTER_RANGE),
            short_steps=jnp.clip(SHORT_STEPS_RANGE[1] * unevenness, *SHORT_STEPS_RANGE),
            frequency=whitened,
        )


def _length(width: Array, room: Array) -> jax.Array:
    """On a curved target, paths are longer than straight lines."""
    return jnp.pi / 2 * width * (1 + (1 - 1 / width) ** 2) * room


def _observed(tuning: Scales, states: State, info: Info, target: Any, chains: Array, phase: Phase) -> Scales:
    log_step, geometry = tuning
    if not (isinstance(target, float) and target == 1):  # A slice sampler always accepts.
        log_step = next_log_step(log_step, states, info, target, chains, phase)
    if geometry is not None:
        geometry = observe(geometry, flat(states.free), flat(states.gradient), info.accepted, chains, phase)
    return Scales(log_step, geometry)


def _refitted(tuning: Scales, kernel: Kernel, chains: Array, phase: Phase) -> Scales:
    log_step, geometry = tuning
    if geometry is None:
        return tuning
    num_chains = phase.total(chains.sum(dtype=log_step.dtype))

    def fitted() -> Scales:
        new, scale = refit(geometry, num_chains, phase.progress)
        if target_acceptance(kernel) == 1:
            return Scales(log_step, new)
        if geometry.gradients is None:  # The spread of a few draws gives the shape, but not yet the size.
            return Scales(log_step - jnp.log(scale).mean(), new)
        # A step that one narrow coordinate held back is freed once the metric has that coordinate's scale.
        freed = jnp.minimum(log_step - jnp.log(scale.min()), jnp.log(getattr(kernel, "first_step", 0.5)))
        return Scales(jnp.maximum(log_step, freed.astype(log_step.dtype)), new)

    return jax.lax.cond(phase.refit, fitted, lambda: tuning)
