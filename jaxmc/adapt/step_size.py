"""Tune a step size to a target acceptance rate."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import ndtri

from jaxmc.adapt.base import Adapter, Phase
from jaxmc.adapt.stragglers import typical
from jaxmc.base.module import Array
from jaxmc.core.kernel import Kernel
from jaxmc.core.state import Info, State

SEARCH_ENDS = 0.6
"""Until this share of warm-up, the step size may halve or double in one move. Then it averages out noise."""

DIVERGENCE_COST = 20.0
"""A divergence counts as this many rejections. The mean rate hides an unstable tail, where chains stick."""

LOG_STEP_RANGE = -40.0, 40.0
"""It keeps a step that nothing restrains within float32."""


class StepSize(Adapter):
    """Tunes the field `step_size` until the mean acceptance rate is the kernel's `target_acceptance`."""

    def init(self, kernel: Any, states: State, phase: Phase) -> jax.Array:
        return jnp.log(jnp.asarray(kernel.step_size, states.log_density.dtype))

    def update(self, tuning: Array, kernel: Kernel, states: State, info: Info, phase: Phase) -> jax.Array:
        return next_log_step(tuning, states, info, target_acceptance(kernel), typical(states, phase), phase)

    def apply(self, tuning: Array, kernel: Kernel) -> Kernel:
        return kernel.replace(step_size=jnp.exp(tuning))


def target_acceptance(kernel: Kernel) -> float:
    """By default, near the optimum of MALA or of a random walk."""
    return getattr(kernel, "target_acceptance", 0.6 if kernel.uses_gradient else 0.3)


def next_log_step(
    log_step: Array, states: State, info: Info, target: Any, chains: Array, phase: Phase
) -> jax.Array:
    """One update from the moves of some `chains`.

    The log acceptance ratio is about normal, so the rate is 2 Phi(-s / 2) for its standard deviation s, and s
    grows as the square of the step. Solving that gives the fast, early updates. Noise biases them, so the
    later ones are Robbins and Monro's.
    """
    # No step is small enough to mend the rounding of a huge log density, far from the mass.
    rounding = jnp.minimum(2 * jnp.finfo(states.log_density.dtype).eps * abs(states.log_density), 80)
    rate = phase.mean(jnp.minimum(info.acceptance_rate * jnp.exp(rounding), 1), chains)
    count = phase.total(chains.sum(dtype=log_step.dtype))
    wanted, seen = ndtri(jnp.clip(jnp.stack([jnp.asarray(target, rate.dtype), rate]), 1e-4, 1 - 1e-4) / 2)
    search = jnp.clip(jnp.log(wanted / seen) / 2, -1.2, 0.7) * count / (count + 3)
    error = jnp.maximum(rate - target - DIVERGENCE_COST * phase.mean(info.diverging, chains), -0.7)
    gain = (
        jnp.interp(phase.progress, jnp.array([SEARCH_ENDS, 1]), jnp.array([1.2, 0.3])) * count / (count + 8)
    )
    change = jnp.where(phase.progress < SEARCH_ENDS, search, gain * error)
    return jnp.clip(log_step + change.astype(log_step.dtype), *LOG_STEP_RANGE)
