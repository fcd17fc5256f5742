"""Find the chains that do not move."""

import numpy as np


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
