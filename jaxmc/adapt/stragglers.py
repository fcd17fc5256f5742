"""Find the chains that are somewhere with negligible mass, or cannot move."""

import math

from jaxmc.base.arguments import namespace
from jaxmc.base.arrays import clip, median
from jaxmc.base.module import Array

NEGLIGIBLE = 15.0
"""A region whose log mass is this far below the best holds under a millionth of the mass."""

CHANCE = 6.0
"""Times the root of the dimension: the most that chance separates the log densities of two good chains."""


TELLING_MOVES = 15
"""Once most chains have made this many moves, a chain with a tenth as many is stuck."""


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
    steep = steepness(gradients)
    return xp.where(xp.minimum(gap, gap + steep - steep[best]) > margin, gap, 0)


def steepness(gradients: Array) -> Array:
    """Roughly minus the log volume of the mode around each chain, from its row of gradients."""
    return namespace(gradients).log(clip(abs(gradients), 1e-30, 1e30)).sum(1, dtype=float)


def is_stuck(rates: Array, num_draws: int) -> Array:
    """Which chains, along the first axis, accept far less often than the others over so many draws."""
    usual = median(rates)[None]
    # Over few moves a chain often accepts little by chance, so then only a rate near zero counts.
    least = namespace(rates).where(usual * num_draws >= TELLING_MOVES, 0.1, 0.03) * usual
    return (rates < usual - 0.65) | (rates < least)


def standard_height(log_density: Array) -> Array:
    """How far each chain's best log density is above the usual one, in robust standard deviations."""
    usual = median(log_density.ravel())
    spread = 1.5 * median(abs(log_density.ravel() - usual))
    return (log_density.max(0) - usual) / namespace(spread).maximum(spread, 1)


def is_rising(gain: Array) -> Array:
    """Whether the chains' gains in log density are more than noise, and more than 64 chains could miss."""
    noise = gain.std() if len(gain) >= 8 else namespace(gain).minimum(gain.std() + 1, 3)
    return gain.mean() > 2.5 * noise / min(len(gain), 64) ** 0.5


def sources(lost: Array, donors: Array) -> Array:
    """The chain that each one continues: itself or, if it is `lost`, the next of the `donors`."""
    xp, count = namespace(lost), donors.sum()
    turn = xp.argsort(~donors, stable=True)[xp.cumsum(lost) % xp.maximum(count, 1)]
    return xp.where(lost & (count > 0), turn, xp.arange(len(lost)))
