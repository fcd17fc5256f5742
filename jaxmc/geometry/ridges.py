"""Follow the least Gaussian direction of the draws outwards, to find a heavy tail that lies along no axis.

A straight guess would soon leave the tail, so at each distance a Newton step returns to its crest.
"""

import numpy as np

from jaxmc.geometry.fisher import Rows, Whitening
from jaxmc.geometry.mixture import Evaluate, Points
from jaxmc.geometry.stretching import HEAVY_POWER
from jaxmc.kernels.ridge import Ridge

ROWS_EACH = 4
"""The draws that it takes, for each coordinate, to tell directions apart."""

LEAST_MISFIT = 0.05
"""The Fisher divergence from a Gaussian that the direction must have. A t with 6 degrees has 0.16."""

DISTANCES = 2.0 ** np.arange(1, 16)
"""In the units of the best metric. Each step to the crest must undo more error than the next adds."""

SLACK = 8.0
"""The log density may fall this far below that of the lightest heavy tail, before the crest is reached."""


def follow(draws: Points, evaluate: Evaluate) -> tuple[Ridge, float] | None:
    """A heavy tail's line, and the power of the distance as which the mass beyond it falls."""
    count, size = draws.points.shape
    if draws.gradients is None or not 2 <= size <= count / ROWS_EACH:
        return None
    try:
        whitening = Whitening.of(rows := Rows(draws.points, draws.gradients), dense=True)
        misfits, vectors = np.linalg.eigh(np.cov(whitening.residuals(rows).T))
    except np.linalg.LinAlgError:
        return None
    if not misfits[-1] > LEAST_MISFIT:
        return None
    root, dual = whitening.root @ vectors, whitening.inverse @ vectors[:, -1]
    centre = draws.points.mean(0) + root[:, -1] * (np.median(along := draws.points @ dual) - along.mean())
    across, directions, heights = root[:, :-1], np.array([root[:, -1], -root[:, -1]]), []
    for distance in DISTANCES:
        found = evaluate(centre + distance * directions)
        heights.append(found.log_density - np.median(draws.log_density))
        if not (heavy := heights[-1] > -SLACK - (HEAVY_POWER + 1) * np.log(distance)).any():
            return None
        directions += np.where(heavy[:, None], found.gradients @ across @ across.T / distance, 0)
    side = np.nanargmax(heights[-1])
    power = (heights[-4][side] - heights[-1][side]) / np.log(DISTANCES[-1] / DISTANCES[-4]) - 1
    step = directions[side] * (1, -1)[side]
    shares = abs(step) / np.linalg.norm(root, axis=1)
    return Ridge(np.flatnonzero(shares > 0.3 * shares.max()), centre, step, dual), float(power)
