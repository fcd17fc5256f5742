"""Fit a `Skew` to draws of a field's parents and their gradients, by the Fisher divergence to a Gaussian."""

import itertools

import numpy as np

from jaxmc.kernels.field import Skew

LEAST_SKEWNESS = 0.2
"""A parent whose draws are less skewed is left as it is."""

BENDS, WIDTHS, OFFSETS = (0.3, 0.5, 0.7, 0.8, 0.9), (1, 1.5, 2, 3, 4, 6), (0, 0.3, 0.6, 1, 1.5)
"""The grid that is searched. Widths are in standard deviations, and the median's offsets in widths."""

LEAST_GAIN, LEAST_SHARE = 0.05, 0.25
"""The fall in divergence, and its share of one parent's, that repay tuning again."""


def fit(old: Skew, points: np.ndarray, gradients: np.ndarray) -> Skew | None:
    """From rows in the coordinates of `old`. None if that is about as good."""
    values, slope, log_slope_change = old.at(points)
    scores = (gradients - log_slope_change) / slope
    centred, new = values - values.mean(0), _table(old, points.shape[1])
    skewness, both = (centred**3).mean(0) / centred.std(0) ** 3, np.stack([points, gradients])
    for k in np.flatnonzero((abs(skewness) > LEAST_SKEWNESS) | (old.bend != 0)):
        grid = _grid(values[:, k], -np.sign(skewness[k]))
        inner = grid.inverse(values[:, [k]])
        _, slope, log_slope_change = grid.at(inner)
        tried = np.repeat(both[:, None], inner.shape[1], 1)
        tried[..., k] = inner.T, (scores[:, [k]] * slope + log_slope_change).T
        # A sharper bend would be stiff, where few draws could show it.
        divergences = np.where(grid.width >= 0.999 * inner.std(0), _divergence(*tried), np.inf)
        before, best = _divergence(*both), divergences.argmin()
        if before - divergences[best] > max(LEAST_GAIN, LEAST_SHARE * before / len(skewness)):
            new[:, k], both = _table(grid, len(divergences))[:, best], tried[:, best]
    return None if np.array_equal(new, _table(old, points.shape[1])) else Skew(*new)


def _table(skew: Skew, count: int) -> np.ndarray:
    return np.array([np.broadcast_to(each, count) for each in (skew.knee, skew.width, skew.bend)])


def _grid(values: np.ndarray, sign: float) -> Skew:
    bend, width, offset = np.array([(0, 1, 0), *itertools.product(BENDS, WIDTHS, OFFSETS)]).T
    width = width * values.std()
    return Skew(np.median(values) - sign * width * (offset - bend * np.hypot(offset, 1)), width, sign * bend)


def _divergence(points: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    """After the best linear map, for rows on the last axis but one."""
    x, g = (rows - rows.mean(-2, keepdims=True) for rows in (points, gradients))
    of_x, of_g = (np.linalg.qr(rows, "r") for rows in (x, g))
    return 2 * (np.linalg.svdvals(of_x @ of_g.mT).sum(-1) + (x * g).sum((-2, -1))) / x.shape[-2]
