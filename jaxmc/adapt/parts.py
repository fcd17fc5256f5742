"""The adapter of any kernel, and those that compose the adapters of a kernel's parts."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc.adapt.base import Adapter, Phase
from jaxmc.adapt.scaled import StepSizeAndMetric
from jaxmc.adapt.step_size import StepSize
from jaxmc.base.module import Array, PyTree
from jaxmc.core.composite import Report
from jaxmc.core.kernel import Kernel
from jaxmc.core.metrics import Metric
from jaxmc.core.state import Info, State, select

RUNG_STEPS = 8
"""The most leapfrog steps on a rung of tempering, on average. Every rung waits for the slowest."""


def adapter_of(kernel: Kernel) -> Adapter:
    """The one that the kernel names, or else one for its fields `step_size` and `metric`.

    With no accept test, nothing says that a step is too large, so it is left alone.
    """
    if (named := kernel.adapter()) is not None:
        return named
    fields = {field.name for field in dataclasses.fields(kernel)}
    if "step_size" not in fields or not kernel.exact or kernel.decides is False:
        return Adapter()
    return StepSizeAndMetric() if isinstance(getattr(kernel, "metric", None), Metric) else StepSize()


class EachPart(Adapter):
    """Tunes each part of a cycle, a mixture or a Gibbs sampler from that part's own last move."""

    def init(self, kernel: Any, states: State, phase: Phase) -> PyTree:
        pairs = zip(kernel.parts, states.memory, strict=True)
        return tuple(
            (adapter_of(part).init(part, last.state, phase), last.info.energy.sum()) for part, last in pairs
        )

    def update(self, tuning: PyTree, kernel: Any, states: State, info: Info, phase: Phase) -> PyTree:
        def one(own: PyTree, part: Kernel, last: Report) -> PyTree:
            updated = adapter_of(part).update(own[0], part, _local(last), last.info, phase)
            # A part that a mixture did not choose still shows the move before, which was already counted.
            mark = last.info.energy.sum() + last.info.acceptance_rate.sum()
            rejected = (last.info.acceptance_rate == 0).all() & (last.info.num_evaluations > 0).all()
            fresh = phase.total(((mark != own[1]) | rejected).astype(int)) > 0
            return select(fresh | phase.refit, updated, own[0]), mark

        return tuple(map(one, tuning, kernel.parts, states.memory))

    def apply(self, tuning: PyTree, kernel: Any) -> Kernel:
        pairs = zip(tuning, kernel.parts, strict=True)
        return kernel.with_parts([adapter_of(part).apply(own, part) for (own, _), part in pairs])


class EachRung(Adapter):
    """Tunes each rung of tempering, and spaces the ladder so that all neighbours swap equally often.

    See Syed et al. (arXiv 1905.02939).
    """

    def init(self, kernel: Any, states: State, phase: Phase) -> PyTree:
        def one(part: Kernel, last: Report) -> PyTree:
            return adapter_of(part).init(part, last.state, _short(phase))

        ladder = jnp.asarray(kernel.ladder, states.log_density.dtype)
        return (
            jax.vmap(one, (0, 1))(kernel.stacked(), states.memory.reports),
            ladder,
            0 * ladder[1:],
            0 * ladder[0],
        )

    def update(self, tuning: PyTree, kernel: Any, states: State, info: Info, phase: Phase) -> PyTree:
        def one(own: PyTree, part: Kernel, last: Report) -> PyTree:
            return adapter_of(part).update(own, part, _local(last), last.info, _short(phase))

        rungs, ladder, rejections, count = tuning
        rungs = jax.vmap(one, (0, 0, 1))(rungs, kernel.stacked(), states.memory.reports)
        rejections, count = rejections + phase.mean(states.memory.rejections), count + 1
        spaced = _spaced(ladder, rejections / count), 0 * rejections, 0 * count
        return rungs, *select(phase.refit, spaced, (ladder, rejections, count))

    def apply(self, tuning: PyTree, kernel: Any) -> Kernel:
        parts = jax.vmap(adapter_of(kernel.parts[0]).apply)(tuning[0], kernel.stacked())
        listed = [jax.tree.map(lambda leaf, k=k: leaf[k], parts) for k in range(len(tuning[1]))]
        return kernel.replace(kernel=listed, inverse_temperatures=tuning[1])


def _local(last: Report) -> State:
    """What a part is tuned from. It moves within a conditional or one mode, which may be far narrower than
    the draws. The changes in position and gradient over its own move show that local shape."""
    state = last.state
    if state.gradient is None or state.memory is not None:
        return state
    free, gradient = jax.tree.map(
        lambda new, old: (new - old) / 2**0.5, (state.free, state.gradient), (last.origin, last.slope)
    )
    return State(free, state.log_density, gradient)


def _short(phase: Phase) -> Phase:
    return phase.replace(most_steps=jnp.minimum(phase.most_steps, RUNG_STEPS))


def _spaced(ladder: Array, rejections: Array) -> jax.Array:
    barrier = jnp.pad(jnp.cumsum(rejections + 0.01), (1, 0))
    # In logs, since rungs span decades. Zero stands in for a rung far below the first.
    logs = jnp.log(jnp.maximum(ladder, ladder[1] * jnp.maximum(1 - rejections[0], 1e-3) ** 2 / 2))
    inner = jnp.exp(jnp.interp(jnp.linspace(0, barrier[-1], len(ladder)), barrier, logs))[1:-1]
    spaced = ladder.at[1:-1].set(inner.astype(ladder.dtype))
    return jnp.where((jnp.diff(spaced) > 1e-30).all(), spaced, ladder)
