"""Find the chains that are somewhere with negligible mass."""

import numpy as np

NEGLIGIBLE = 15.0
"""A region whose log mass is this far below the best holds under a millionth of the mass."""

CHANCE = 6.0
"""Times the root of the dimension: the most that chance separates the log densities of two good chains."""


def shortfall(log_density: np.ndarray, gradients: np.ndarray | None, size: int) -> np.ndarray:
    """How far each chain trails the best in log density, or 0 if it may still be somewhere that matters.

    Height alone would condemn a wide, low peak. So a chain must also trail once the volume around it is
    counted, which small gradients show to be large. Without gradients, it may be 100 times as wide.

    Args:
        log_density: Of each chain.
        gradients: Shaped (chain, coordinate), or None.
        size: The number of coordinates.
    """
    margin = NEGLIGIBLE + CHANCE * np.sqrt(size)
    best = np.argmax(log_density)
    gap = log_density[best] - log_density.astype(float)
    if gradients is None:
        return np.where(gap > margin + size * np.log(100), gap, 0)
    steepness = np.log(np.clip(np.abs(gradients), 1e-30, 1e30)).sum(1, dtype=float)
    return np.where(np.minimum(gap, gap + steepness - steepness[best]) > margin, gap, 0)


def stuck(acceptance_rate: np.ndarray) -> np.ndarray:
    """The chains that accept far less often than the others. The argument is shaped (draw, chain)."""
    rate = acceptance_rate.mean(0)
    usual = np.median(rate)
    # At a low usual rate, a few draws often hold no acceptance by chance, so only near zero counts.
    return rate < max(usual - 0.65, 0.03 * usual)


def altitude(log_density: np.ndarray) -> np.ndarray:
    """How far each chain's best log density is above the usual one, in robust standard deviations."""
    usual = np.median(log_density)
    return (log_density.max(0) - usual) / max(1.5 * np.median(np.abs(log_density - usual)), 1)
