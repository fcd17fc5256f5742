"""Find the chains that are somewhere with negligible mass, and restart them."""

import math

import jax
import jax.numpy as jnp

from jaxmc.adapt.base import Phase, flat
from jaxmc.base.arguments import namespace
from jaxmc.base.module import Array
from jaxmc.core.state import State

NEGLIGIBLE = 15.0
"""A region whose log mass is this far below the best holds under a millionth of the mass."""

CHANCE = 6.0
"""Times the root of the dimension: the most that chance separates the log densities of two good chains."""


def shortfall(log_density: Array, gradients: Array | None, size: int) -> Array:
    """How far each chain trails the best in log density, or 0 if it may still be somewhere that matters.

    Height alone would condemn a wide, low mode. So a chain must also trail once the volume around it is
    counted, which small gradients show to be large. Without gradients, it may be 100 times as wide.

    Args:
        log_density: Of each chain.
        gradients: Shaped (chain, coordinate), or None.
        size: The number of coordinates.
    """
    xp, margin = namespace(log_density, gradients), NEGLIGIBLE + CHANCE * size**0.5
    best = log_density.argmax()
    gap = log_density[best] - log_density.astype(float)
    if gradients is None:
        return xp.where(gap > margin + size * math.log(100), gap, 0)
    steepness = xp.log(xp.clip(abs(gradients), 1e-30, 1e30)).sum(1, dtype=float)
    return xp.where(xp.minimum(gap, gap + steepness - steepness[best]) > margin, gap, 0)


def typical(states: State, phase: Phase) -> jax.Array:
    """The chains to learn from. The others are still on their way, and would mislead."""
    heights = states.log_density
    better = phase.mean(heights, finite := jnp.isfinite(heights))
    for _ in range(2):  # A few very low chains drag the mean down.
        better += phase.mean(heights - better, finite & (heights >= better))
    rounding = 8 * jnp.finfo(heights.dtype).eps * abs(better)
    return heights >= better - rounding - NEGLIGIBLE - CHANCE * flat(states.free).shape[1] ** 0.5


def restarted(states: State) -> State:
    """With each chain that has a `shortfall` replaced by one that has none, taking those in turn."""
    heights = jnp.nan_to_num(states.log_density, nan=-jnp.inf, neginf=-jnp.inf)
    lost = shortfall(heights, flat(states.gradient), flat(states.free).shape[1]) > 0
    (sound,) = jnp.nonzero(~lost, size=len(lost))
    source = jnp.where(lost, sound[jnp.cumsum(lost) % (~lost).sum()], jnp.arange(len(lost)))
    return jax.tree.map(lambda leaf: leaf[source], states)
