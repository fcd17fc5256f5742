"""Guess the inverse of a Stan program's constraints. Its own can cost ten gradients for each draw."""

from collections.abc import Callable

import numpy as np
import scipy

PROBES = np.array([-1.0, 0.0, 1.0, 2.0])
"""The unconstrained values from which the kind of each constraint and its bounds are told."""


def guess_inverse(constrain: Callable[[np.ndarray], np.ndarray], values: np.ndarray) -> np.ndarray:
    """The unconstrained rows for rows of `values`. They are right only if all bounds are fixed.

    Args:
        constrain: From unconstrained rows to rows of the same length.
    """
    seen, points = constrain(np.repeat(PROBES[:, None], values.shape[1], 1)), np.full(values.shape, np.nan)
    for forward, inverse in (
        (np.positive, np.positive),
        (np.exp, np.log),
        (scipy.special.expit, scipy.special.logit),
    ):
        shape = forward(PROBES)
        scale = (seen[2] - seen[1]) / (shape[2] - shape[1])
        offset = seen[1] - scale * shape[1]
        fits = np.isclose(seen, offset + scale * shape[:, None], rtol=1e-9, atol=1e-9 * abs(scale)).all(0)
        with np.errstate(all="ignore"):
            points[:, fits] = inverse((values[:, fits] - offset[fits]) / scale[fits])
    return points
