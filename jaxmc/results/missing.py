"""Test whether the draws cover the mass that warm-up found far from its own draws.

That mass is given as weighted points, called witnesses. Their weights in any region add up to a lower bound
on the region's mass.
"""

from typing import NamedTuple

import numpy as np
import scipy

from jaxmc.base.arrays import flatten_chains
from jaxmc.base.module import PyTree

UNLIKELY = 1e-3
"""A region is missed if its share of the draws is under half of its mass, with a p-value below this."""

MOST_NUMBERS = 2**23
"""Longer runs are thinned to about this many numbers."""


class Missing(NamedTuple):
    """A lower bound on a region's `mass`, its `share` of the draws, and the parameter that shows it best."""

    mass: float
    share: float
    parameter: int


def missing(witnesses: np.ndarray, weights: np.ndarray, values: PyTree, ess: float) -> Missing | None:
    """The worst region, among the tails of each parameter and of the distances from two centres.

    Args:
        witnesses: One flat row for each, in the form of a recorded draw.
        weights: One for each witness.
        values: The draws.
        ess: Their effective sample size.
    """
    draws = flatten_chains(values, 2)
    draws = draws[:, :: max(draws.size // MOST_NUMBERS, 1)].reshape(-1, draws.shape[-1]).astype(float)
    low, centre, high = np.quantile(draws, [0.05, 0.5, 0.95], 0)
    scale = np.where(high > low, high - low, 1)
    draws, witnesses = ((rows - centre) / scale for rows in (draws, witnesses))
    elsewhere = np.average(witnesses, 0, weights)

    def statistics(rows: np.ndarray) -> np.ndarray:
        columns = np.column_stack(
            [rows, abs(rows), *(np.linalg.norm(rows - x, axis=1) for x in (0, elsewhere))]
        )
        return np.hstack([columns, -columns])

    seen, wanted = statistics(draws), statistics(witnesses)
    edges = np.quantile(wanted, [0.05, 0.5], 0, weights=weights, method="inverted_cdf")
    # The witnesses are a sample too, so two standard errors come off their bound.
    inside = np.hstack([wanted >= edge[None] for edge in edges])
    masses = weights @ inside - 2 * np.sqrt(weights**2 @ inside)
    shares = np.concatenate([(seen >= edge[None]).mean(0) for edge in edges])
    p_values = np.where(shares < masses / 2, scipy.special.gammaincc(shares * ess + 1, masses * ess), 1)
    if not p_values[worst := p_values.argmin()] < UNLIKELY:
        return None
    return Missing(masses[worst], shares[worst], int(np.argmax(weights @ abs(np.nan_to_num(witnesses)))))
