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

HEAVY_DOUBLINGS, FLAT_DOUBLINGS = 15, 36
"""Those of the distance, in the units of the best metric, that show a tail to be heavy, and to have no end.
A vague prior may end a plateau long after the first."""

SLACK = 8.0
"""The log density may fall this far below that of the lightest heavy tail, before the crest is reached."""


def follow(draws: Points, evaluate: Evaluate, flat_power: float) -> tuple[Ridge, bool] | None:
    """A heavy tail's line, and whether the mass beyond a distance never falls as fast as this power of it."""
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
    across, directions = root[:, :-1], np.array([root[:, -1], -root[:, -1]])
    heights: list[np.ndarray] = []
    ridge: Ridge | None = None
    for distance in 2.0 ** np.arange(1, FLAT_DOUBLINGS + 1):
        found = evaluate(centre + distance * directions)
        heights.append(found.log_density - np.median(draws.log_density))
        if not (heavy := heights[-1] > -SLACK - (HEAVY_POWER + 1) * np.log(distance)).any():
            return None if ridge is None else (ridge, False)
        directions += np.where(heavy[:, None], found.gradients @ across @ across.T / distance, 0)
        side = np.nanargmax(heights[-1])
        if len(heights) == HEAVY_DOUBLINGS:
            shares = abs(step := directions[side] * (1, -1)[side]) / np.linalg.norm(root, axis=1)
            ridge = Ridge(np.flatnonzero(shares > 0.3 * shares.max()), centre, step, dual)
        if ridge and not (heights[-4][side] - heights[-1][side]) / np.log(2**3) - 1 < flat_power:
            return ridge, False
    return None if ridge is None else (ridge, True)
