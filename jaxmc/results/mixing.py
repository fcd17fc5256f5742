"""Measure how well the chains have mixed, and rank-normalise only where the verdict may depend on it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy

from jaxmc.base.arguments import is_traced, namespace, tree_size
from jaxmc.base.module import PyTree
from jaxmc.diagnostics import series
from jaxmc.diagnostics.series import TAILS, Series, Statistic

NUM_STARTS = 32
"""The most distinct starts. More chains than this share them, which is what nested R-hat needs."""

RHAT_LIMIT = 1.01
"""The limit of Vehtari et al. (2021)."""

FEW_PARAMETERS = 16
"""For more parameters than this, the limit allows for the largest R-hat that chance would give."""

CLEAR_ESS_PER_CHAIN = 300
"""R-hat squared is about 1 + 2 / (ESS per chain), so with this much it is far inside its limit."""

CLEAR_MARGIN = 1.15
"""Ranking is skipped if the bulk ESS, as predicted from the median's ESS, is this many times the target."""


class Screen(NamedTuple):
    """For each parameter: `series.varies`, and the ESS of its tails and of its median. None needs a sort."""

    varies: np.ndarray
    tail: np.ndarray
    median: np.ndarray


class Mixing(NamedTuple):
    """For each parameter: its least ESS, its R-hat, and how many times too short the run is for R-hat.

    A parameter that is the same in every draw, such as the diagonal of a correlation matrix, has infinite
    ESS. One with a draw that is not finite has NaN. R-hat is 1 where it was not needed.
    """

    ess: np.ndarray
    rhat: np.ndarray
    shortfall: np.ndarray


def tabulate(draws: PyTree, statistics: Sequence[Statistic], only: np.ndarray | None = None) -> np.ndarray:
    """The statistics of each scalar in a pytree of draws, or of those in a mask, one to a column."""
    leaves = [leaf.reshape(*leaf.shape[:2], -1) for leaf in jax.tree.leaves(draws) if leaf.size]
    if is_traced(leaves):
        dtype = jax.numpy.result_type(np.float32, *leaves)
        joined: Any = jax.numpy.concatenate(leaves, -1, dtype=dtype)
        return series.compute(joined, statistics)
    if len(leaves) > 1 and tree_size(leaves) <= 5 * series.BLOCK_SIZE:
        leaves = [np.concatenate(leaves, -1)]  # Many small leaves then cost one call.
    ends = np.cumsum([leaf.shape[-1] for leaf in leaves])
    masks = np.split(np.ones(ends[-1], bool) if only is None else only, ends[:-1])
    pairs = zip(leaves, masks, strict=True)
    return np.hstack([series.compute(leaf, statistics, mask) for leaf, mask in pairs if mask.any()])


def screen(draws: PyTree) -> Screen:
    """The cheap statistics, from which the next round is sized."""
    varies, low, high, median = tabulate(
        draws, [series.varies, lambda block: block.ess_quantiles(*TAILS, 0.5)]
    )
    xp = namespace(varies)
    return Screen(varies, xp.where(varies == 0, np.inf, xp.minimum(low, high) * varies), median)


def measure(draws: PyTree, screened: Screen, num_starts: int, least_ess: float, num_fits: int = 1) -> Mixing:
    """Add bulk ESS and R-hat to `screened`. In NumPy, skip the parameters that clearly pass."""
    xp, (num_chains, length) = namespace(draws), jax.tree.leaves(draws)[0].shape[:2]
    groups = np.arange(num_chains).reshape(num_starts, -1)
    statistics = [Series.ess_bulk, Series.rhat_rank, lambda block: _nested_rhat(block, groups)]
    # Normal scores of a Gaussian correlate up to pi / 2 times as much as their signs, and a slow tail's more.
    time = num_chains * length / screened.median
    bulk = num_chains * length / xp.maximum(time, 1 + 2.5 * (time - 1))
    clear = (bulk >= CLEAR_MARGIN * least_ess) & (
        xp.minimum(screened.tail, bulk) >= CLEAR_ESS_PER_CHAIN * num_chains
    )
    table, ranked = xp.stack([bulk, xp.ones_like(bulk), xp.ones_like(bulk)]), screened.varies == 1
    if xp is not np:
        table = xp.where(ranked[None], tabulate(draws, statistics), table)
    elif (ranked := ranked & ~clear).any():
        table[:, ranked] = tabulate(draws, statistics, ranked)
    bulk, rhat, nested = table
    # R-hat squared exceeds 1 by about the autocorrelation time over the length of a half chain. Many
    # short chains get that allowance, for a time of 10. Nested R-hat holds them to the usual limit.
    allowed = (RHAT_LIMIT**2 - 1) * _multiplicity_factor(len(bulk) // num_fits, 2 * num_chains - 1)
    shortfall = xp.maximum(
        (rhat**2 - 1) / (allowed if num_chains <= NUM_STARTS else max(allowed, 20 / length)),
        (nested**2 - 1) / (allowed + 2 / (groups.shape[1] * length)),
    )
    return Mixing(xp.where(screened.varies == 0, np.inf, xp.minimum(screened.tail, bulk)), rhat, shortfall)


def _multiplicity_factor(count: int, freedom: int) -> float:
    """The factor on the limit of R-hat squared less 1 that allows for taking the largest of `count`.

    The variance between half chains is about chi-squared, with `freedom` degrees of freedom.
    """
    if count <= FEW_PARAMETERS:
        return 1.0
    largest, usual = scipy.special.chdtri(freedom, [0.5 * FEW_PARAMETERS / count, 0.5])
    return float(largest / usual)


def _nested_rhat(block: Series, groups: np.ndarray) -> np.ndarray:
    if groups.shape[1] == 1:
        return np.ones(len(block.values))
    both = block.scores, block.folded_scores
    return namespace(block.values).fmax(
        *(series.nested_rhat(z.reshape(len(z), groups.size, -1), groups) for z in both)
    )
