"""Choose how long HMC integrates for."""

import numpy as np

from jaxmc.adapt.metric import Geometry, halves, principal_sd, root_mean_square

JITTER_RANGE = 0.2, 0.7
"""A little, so that no direction resonates, up to as much as still gives mostly useful lengths."""

SHORT_STEPS_RANGE = 0.02, 0.1
"""The chance of a short step: from what unsticks a chain in a tail to what costs a tenth of the moves."""


def widest(points: np.ndarray, geometry: Geometry) -> float:
    """The largest standard deviation of centred (draw, chain, coordinate), in the metric's units."""
    along = principal_sd(*halves(geometry.whiten(points)))
    marginal = root_mean_square(points) / geometry.marginal_sd()
    return float(np.fmax(np.fmax(along, marginal.max()), 1))


def trajectory_settings(width: float, shortening: float, longest: float, whitened: bool) -> dict[str, float]:
    """HMC's fields for a target whose standard deviations run from 1 to `width` in the metric's units.

    A quarter period, pi / 2 standard deviations, gives an independent draw of a Gaussian. A width that the
    metric could not remove means a curved target. Paths are then longer than straight lines, their length
    must vary more to suit every direction, and chains more often need a short step.

    Args:
        width: From `widest`.
        shortening: A factor on the length, where trajectories run into walls.
        longest: A cap on the length.
        whitened: Whether to count on the metric. If not, steps are plain leapfrog, whose error always
            favours a move towards the mass.
    """
    unevenness = 1 - 1 / width
    length = np.pi / 2 * width * (1 + unevenness**2)
    return {
        "trajectory_length": min(length * shortening, longest),
        "jitter": float(np.clip(unevenness if whitened else max(unevenness, 0.5), *JITTER_RANGE)),
        "short_steps": float(np.clip(SHORT_STEPS_RANGE[1] * unevenness, *SHORT_STEPS_RANGE)),
        "frequency": float(whitened),
    }
