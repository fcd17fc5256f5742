"""Fit a `Flow` to draws and their gradients, with no further evaluation of the model.

Parents are added one at a time, for as long as they lower the Fisher divergence on chains that are held out.
"""

from typing import NamedTuple

import numpy as np
import scipy

from jaxmc.base.module import Array
from jaxmc.geometry.fisher import Divergence, Rows, Whitening, times, with_tangents
from jaxmc.kernels.flow import Flow

MOST_PARENTS, PARENT_SHARE = 6, 0.04
"""Each parent must remove this share of the divergence, and one coordinate's share besides."""

CANDIDATES, CANDIDATE_NUMBERS, FINALISTS = 5, 128, 2
"""So many coordinates get a glance as the next parent, and more in a small model. The best get a trial."""

FIRST_GAIN, FEW_DRAWS, LATER_GAIN = 4.0, 16, 1.3
"""A flow must divide the divergence by this much, and by twice that after so few draws of each chain. A poor
fit shortens trajectories and yet leaves long tails unmapped. One that replaces another need gain less."""

GLANCE_STEPS, TRIAL_STEPS, FINAL_STEPS = 5, 15, 60
"""The iterations of L-BFGS for those, and for the flow that is chosen."""

RIDGE, PRODUCT_RIDGE = 0.02, 0.3
"""Penalties on the mean squared weights, beside the log divergence. Products of parents extrapolate worst."""

MOST_DENSE, ROWS_EACH = 128, 4
"""The divergence allows for a dense metric up to so many coordinates, given so many rows for each."""

FIT_ROWS, FIT_NUMBERS = (512, 1024), 2**17
"""The range of the rows in a fit. Within it: 16 for each coordinate, or as many as hold so many numbers."""

END_ROWS = 8
"""It adds so many from each end of each parent's range."""


def fit(points: Array, gradients: Array, old: Flow | None = None) -> Flow | None:
    """From arrays shaped (draw, chain, coordinate). None unless it is far better than the coordinates given.

    Those are the `old` flow's, if there is one. The new one takes its place.
    """
    size = points.shape[-1]
    given = Rows(*(each.swapaxes(0, 1).reshape(-1, size).astype(float) for each in (points, gradients)))
    every = given if old is None else _unmapped(old, given)
    centre, scale = every.points.mean(0), every.points.std(0)
    if not (np.isfinite(every).all() and (scale > 0).all() and (every.gradients.std(0) > 0).all()):
        return None
    every = Rows((every.points - centre) / scale, every.gradients * scale)
    count = min(len(given.points), np.clip(min(16 * size, FIT_NUMBERS // size), *FIT_ROWS))
    chosen = np.arange(count) * len(given.points) // count
    dense = size <= min(MOST_DENSE, _fitted_rows(count) / ROWS_EACH)
    gain = LATER_GAIN if old else FIRST_GAIN * (1 + FEW_DRAWS / len(points))
    try:
        misfit, parents, weights = _search(every.at(chosen), dense)
        if not (parents and gain * misfit < _misfit(given.at(chosen), dense)):
            return None
        reach = np.sqrt(max(_misfit(every.at(chosen), dense) / misfit, FIRST_GAIN))
        ends = np.argsort(every.points[:, parents], 0)[np.r_[:END_ROWS, -END_ROWS:0]]
        weights = _minimised(
            Divergence(every.at(np.union1d(chosen, ends)), parents, dense), weights, FINAL_STEPS
        )
    except np.linalg.LinAlgError:  # The draws lie in a subspace, as those of stuck chains may.
        return None
    # The more nearly exact it is, the further it is trusted beyond the draws.
    limits = reach * np.quantile(every.points[:, parents], [0, 1], 0)
    return Flow(np.arange(size), centre, scale, np.array(parents), limits, np.hstack(list(weights)))


class _Scored(NamedTuple):
    misfit: float
    parents: list[int]
    weights: np.ndarray


def _search(rows: Rows, dense: bool) -> _Scored:
    """The best flow that a greedy search finds."""

    def scored(parents: list[int], weights: np.ndarray, steps: int = TRIAL_STEPS) -> _Scored:
        weights = _minimised(Divergence(some, parents, dense), weights, steps)
        misfit = _misfit(Divergence(rows, parents, dense).mapped(weights), dense)
        return _Scored(np.fmin(misfit, np.inf), parents, weights)

    size, some = rows.points.shape[1], rows.at(slice(_fitted_rows(len(rows.points))))
    best = _Scored(_misfit(rows, dense), [], np.zeros((2, 1, size)))
    for count in range(min(MOST_PARENTS, size - 1)):
        scores = _promise(Divergence(some, best.parents, dense), best.weights)
        wider = _widened(best.weights, count)
        candidates = np.argsort(-scores)[: min(max(CANDIDATES, CANDIDATE_NUMBERS // size), size - count)]
        glances = sorted(scored([*best.parents, int(k)], wider, GLANCE_STEPS) for k in candidates)
        trial = min(scored(each.parents, each.weights) for each in glances[:FINALISTS])
        if not trial.misfit < best.misfit * (1 - PARENT_SHARE - 1 / (size + 2)):
            break
        # Further iterations, so that the next parent gets no credit for them.
        best = scored(trial.parents, trial.weights)
    return best


def _fitted_rows(count: int) -> int:
    """Rows lie chain after chain, so those after this many are of other chains."""
    return 2 * count // 3


def _misfit(rows: Rows, dense: bool) -> float:
    """The divergence of the rows that are held out. A mean of squares would be that of the few worst."""
    cut = _fitted_rows(len(rows.points))
    residuals = Whitening.of(rows.at(slice(cut)), dense).residuals(rows.at(slice(cut, None)))
    return np.linalg.norm(residuals, axis=1).mean() ** 2


def _unmapped(flow: Flow, rows: Rows) -> Rows:
    """Rows in a flow's coordinates, carried to the plain ones."""
    values, (shifts, stretches) = rows.points[:, flow.parents], np.hsplit(flow.weights, 2)
    design, tangents = with_tangents(held := np.clip(values, *flow.limits))
    gradients = rows.gradients * np.exp(-design @ stretches)
    by_feature = gradients @ shifts.T + (rows.gradients * rows.points + 1) @ stretches.T
    gradients[:, flow.parents] -= np.matvec(tangents, by_feature) * (held == values)
    return Rows(flow.forward(None, rows.points)[0], gradients / flow.scale)


def _widened(weights: np.ndarray, count: int) -> np.ndarray:
    """The weights for `count` parents, with zeros for the features of one more."""
    wider = np.zeros((2, len(second := np.triu_indices(count + 2)[1]), weights.shape[-1]))
    wider[:, second <= count] = weights
    return wider


def _promise(divergence: Divergence, weights: np.ndarray) -> np.ndarray:
    """For each coordinate, a score test of the weights that it would bring as a parent."""
    values, pulls, factors = map(np.asarray, divergence.slopes(weights)[1])
    design, tangents = with_tangents(divergence.rows.points[..., None])
    squares = np.zeros((len(pulls.T), len(pulls.T)))
    for k in (1, 2):
        value, slope = design[..., k] - design[..., k].mean(0), tangents[..., 0, k] * pulls
        sums = value.T @ values + slope.T @ factors
        squares += np.nan_to_num(sums**2 / ((value**2).T @ values**2 + (slope**2).T @ factors**2)).sum(0)
    np.fill_diagonal(squares, 0)
    squares[:, divergence.parents] = 0
    scores = np.maximum(squares - np.median(squares), 0).sum(1)
    scores[divergence.parents] = -1
    return scores


def _minimised(divergence: Divergence, weights: np.ndarray, steps: int) -> np.ndarray:
    """By L-BFGS, in coordinates that whiten the features and the gradients."""
    size, design, tangents = weights.shape[-1], divergence.design, divergence.tangents
    is_child = ~np.isin(np.arange(size), divergence.parents)
    points, gradients = (each[:, is_child] for each in divergence.rows)
    by_feature = _inverse_root(np.vstack([design, *tangents.swapaxes(0, 1)]) / np.sqrt(len(design)), 1e-3).T
    gradients = (gradients - gradients.mean(0)) / np.sqrt(len(design))
    by_shift = _inverse_root(gradients, 1e-10) if divergence.dense else 1 / np.linalg.norm(gradients, axis=0)
    by_stretch = 1 / np.linalg.norm(gradients * points, axis=0)

    is_product = np.arange(len(by_feature)) > len(divergence.parents)
    ridge = np.where(is_product, PRODUCT_RIDGE, RIDGE)[:, None] / size

    def weights_at(flat: np.ndarray) -> np.ndarray:
        shifts, stretches = by_feature @ flat.reshape(2, len(by_feature), -1)
        moved = weights * is_child
        moved[..., is_child] += times(shifts, by_shift), stretches * by_stretch
        return moved

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        value, slope = divergence(moved := weights_at(flat))
        shifts, stretches = by_feature.T @ (slope / value + 2 * ridge * moved)[..., is_child]
        flat_slope = np.ravel([times(shifts, by_shift.T), stretches * by_stretch])
        return np.log(value) + np.vdot(moved, ridge * moved), flat_slope

    start, options = np.zeros(weights[..., is_child].size), {"maxiter": steps, "ftol": 1e-5}
    return weights_at(
        scipy.optimize.minimize(objective, start, jac=True, method="L-BFGS-B", options=options).x
    )


def _inverse_root(rows: np.ndarray, ridge: float) -> np.ndarray:
    return np.linalg.inv(np.linalg.cholesky(rows.T @ rows * (1 + ridge * np.eye(rows.shape[1]))))
