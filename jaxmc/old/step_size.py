"""Choose the step size: for a target acceptance rate, and small enough to be stable."""

from collections.abc import Sequence

import numpy as np
import scipy

LEAST_STEP, LARGEST_STEP = 1e-12, 2.2
"""In whitened coordinates. Plain leapfrog is unstable from 2, and no trajectory needs a longer step."""

STEEPNESS = 6
"""Where curvature varies, divergences grow as about this power of the step size."""


def step_size_factor(rate: float, target: float) -> float:
    """What to multiply the step size by, having seen the acceptance `rate`.

    The log acceptance ratio is about normal, so that the rate is 2 Phi(-s / 2) for its standard deviation
    s, and s grows as the square of a leapfrog step. For other kernels the same rule still converges.
    """
    wanted, seen = scipy.special.ndtri(np.clip([target, rate], 1e-6, 1 - 1e-6) / 2)
    return float(np.clip(np.sqrt(wanted / seen), 0.3, 2.0))


def stable_step(rounds: Sequence[tuple[float, np.ndarray]], share: float) -> float:
    """The step size at which `share` of the moves are expected to diverge, or infinity if none has.

    Where curvature varies, a step that suits most of the target is unstable in the rest. The mean
    acceptance rate hardly shows that, yet chains stick there and tails come out wrong.

    Args:
        rounds: Step sizes, each with which of its moves diverged, shaped (draw, chain).
        share: The share to extrapolate to.
    """
    if not rounds:
        return np.inf
    # A chain that diverges again and again has found one bad place, not many. So the count is inferred
    # from how many chains have met one, or from the median chain once most have.
    counts = sum(diverging.sum(0) for _, diverging in rounds)
    chains = np.size(counts)
    places = chains * max(-np.log1p(-np.count_nonzero(counts) / (chains + 0.5)), np.median(counts))
    exposure = sum(diverging.size * step_size**STEEPNESS for step_size, diverging in rounds)
    return float(share * exposure / places) ** (1 / STEEPNESS) if places else np.inf
