"""Fit how the location and the scale of each coordinate of a field follow its parents."""

from collections.abc import Callable

import numpy as np
import scipy

from jaxmc.kernels.field import MOST_LOGIT, Conditional

PAIRS, ROUNDS, CONJUGATE_STEPS = 3, 6, 3
"""Opposite pairs of probes, the most Newton steps, and the conjugate gradient steps in each."""

SETTLED, HALVINGS = 0.003, 6
"""The mean squared change at which Newton's method stops, and how often a step that overshoots is halved."""

DAMPED_STEPS = 10
"""Those of Levenberg and Marquardt's method, for the scales."""

NECK_FALL = 4.0
"""A coordinate whose log standard deviation varies by more than this is in a neck."""

NOISE_RIDGE = 3.0
"""The penalty on the means' bends, for each unit of their mean squared miss."""

BLOCK_NUMBERS = 2**21
"""Coordinates are fitted in blocks of about this many numbers."""


def gaussians(
    gradient: Callable[[np.ndarray], np.ndarray], signs: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean-field Gaussian approximation to each of `count` densities, from their gradients alone.

    Args:
        gradient: Of each density at its own row.
        signs: Random ones, shaped (pair, coordinate). All densities use the same, so their errors are smooth.

    Returns:
        The means and standard deviations, and how far each is to be trusted, shaped (density, coordinate).
    """
    mean, sd = np.zeros((count, signs.shape[1])), np.ones((count, signs.shape[1]))
    for _ in range(ROUNDS):
        slope, curvature = np.zeros(mean.shape), np.zeros(mean.shape)
        for sign in signs:
            above, below = gradient(mean + sd * sign), gradient(mean - sd * sign)
            slope += (above + below) / (2 * len(signs))
            curvature += (below - above) * sign / (2 * len(signs))
        curvature = np.where(signs[0] != 0, np.clip(np.nan_to_num(curvature * sd, nan=1.0), 0.1, 1e4), 1)
        sd = sd / np.sqrt(curvature)
        step = _newton_step(gradient, mean, sd, np.nan_to_num(slope * sd, posinf=0, neginf=0))
        mean, doubt = mean + sd * step, np.nan_to_num(step**2 + np.log(curvature) ** 2, nan=np.inf)
        if np.quantile(np.minimum(doubt.mean(1), 1), 0.9) < SETTLED:
            break
    trust = 1 / (1 + 4 * doubt + 4 * doubt.mean(1, keepdims=True)) ** 2
    return np.where(trust > 1e-12, mean, 0), np.where(trust > 1e-12, sd, 1), np.maximum(trust, 1e-100)


def _newton_step(
    gradient: Callable[[np.ndarray], np.ndarray], mean: np.ndarray, sd: np.ndarray, residual: np.ndarray
) -> np.ndarray:
    """In standard deviations, by conjugate gradients."""

    def dot(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.vecdot(first, second)[:, None]

    base, step, direction = gradient(mean), np.zeros(mean.shape), residual
    for _ in range(CONJUGATE_STEPS):
        norm, reach = dot(residual, residual), 0.3 / (abs(direction).max(1, keepdims=True) + 1e-30)
        product = np.nan_to_num(
            (base - gradient(mean + sd * direction * reach)) * sd / reach, posinf=0, neginf=0
        )
        # No direction is taken to be more than ten times as wide as the approximation says.
        length = norm / (np.maximum(dot(direction, product), 0.01 * dot(direction, direction)) + 1e-100)
        length *= dot(direction, product) > 0
        step, residual = step + length * direction, residual - length * product
        direction = residual + direction * dot(residual, residual) / (norm + 1e-100)
    # Where the likelihood steepens, as a Poisson's does, a long step can end far past the mode.
    climb = abs(dot(base * sd, step)) + dot(step, step)
    for _ in range(HALVINGS * (abs(step).max() > 1)):
        if not (past := ~(dot(gradient(mean + sd * step) * sd, step) > -climb)).any():
            break
        step = np.where(past, step / 2, step)
    return step


def regressed(
    design: np.ndarray, num_scales: int, mean: np.ndarray, sd: np.ndarray, trust: np.ndarray
) -> Conditional:
    """From `gaussians` at the rows of `design`: a 1, `num_scales` parents that set scales, and the rest."""
    step, parts = max(BLOCK_NUMBERS // (3 * design.size), 1), []
    for first in range(0, mean.shape[1], step):
        means, sds, weights = (each[:, first : first + step].T for each in (mean, sd, trust))
        scales = _scales(design[:, : 1 + num_scales], np.log(sds), weights)
        share = scipy.special.expit(
            np.clip(scales[1] @ design[:, : 1 + num_scales].T, -MOST_LOGIT, MOST_LOGIT)
        )
        parts.append((scales, _means(design, share, means, weights / sds**2)))
    return Conditional(*(np.concatenate(each, 1).swapaxes(1, 2).copy() for each in zip(*parts, strict=True)))


def _scales(design: np.ndarray, log_sd: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Shaped (2, coordinate, column). It starts from a bend in the parent along which each curves most."""
    size, width = len(log_sd), design.shape[1]
    bends = log_sd @ np.linalg.pinv(np.hstack([design, design[:, 1:] ** 2]))[width:].T
    logit = np.zeros((size, width))
    if width > 1:
        logit[np.arange(size), 1 + bends.argmin(1)] = 4 * np.sqrt(np.maximum(-bends.min(1), 1e-6))
        # Down a neck the second term must fade as the variance does, or its mean would never fade.
        slopes = log_sd @ np.linalg.pinv(design)[1:].T
        steepest = (falls := abs(slopes) * np.ptp(design[:, 1:], axis=0)).argmax(1)
        in_neck = falls.max(1) > NECK_FALL
        logit[in_neck] = np.c_[np.full(size, -2.0), 2 * slopes * np.eye(width - 1)[steepest]][in_neck]

    def misfit(both: np.ndarray) -> np.ndarray:
        return log_sd - both[:, :width] @ design.T + np.logaddexp(0, both[:, width:] @ design.T) / 2

    both = np.hstack([(log_sd + np.logaddexp(0, logit @ design.T) / 2) @ np.linalg.pinv(design).T, logit])
    errors, damping = misfit(both), np.full(size, 1e-3)
    for _ in range(DAMPED_STEPS):
        # A fit is done once it is within 0.1%: the errors of all the coordinates add up.
        losses = np.vecdot(weights, errors**2)
        if not (open_ := losses > 1e-6 * weights.sum(1)).any():
            break
        slope, trial = -scipy.special.expit(both[open_, width:] @ design.T) / 2, both.copy()
        trial[open_] += _least_squares(design, [1, slope], errors[open_], weights[open_], damping[open_])
        better = np.vecdot(weights, (new := misfit(trial)) ** 2) < losses
        both[better], errors[better] = trial[better], new[better]
        damping *= np.where(better, 0.2, 10)
    return np.stack([both[:, :width], both[:, width:]])


def _means(design: np.ndarray, share: np.ndarray, means: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Shaped (3, coordinate, column). What the data leave open stays near one linear function."""
    line = _least_squares(design, [np.ones(means.shape)], means, weights, 1e-9)
    blends, rest = np.stack([1 - share, np.sqrt(share * (1 - share)), share]), means - line @ design.T

    def fitted(is_used: list[bool], ridge: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
        terms, factors = np.zeros((3, *line.shape)), list(blends[is_used])
        terms[is_used] = np.split(_least_squares(design, factors, rest, weights, ridge), len(factors), 1)
        return terms, np.vecdot(weights, (rest - (terms @ design.T * blends).sum(0)) ** 2)

    # A blend that misses is noisy too, and its noise would grow beyond the rows.
    ridge = 1e-7 + NOISE_RIDGE * fitted([True] * 3, 1e-7)[1] / len(design)
    (three, with_three), (two, with_two) = (fitted([True, middle, True], ridge) for middle in (True, False))
    # The middle term does not fade in the neck of a centred hierarchy, so it must be plainly needed.
    is_needed = with_two > 5 * with_three + 0.01 * len(design)
    return np.where(is_needed[:, None], three, two) + np.stack([line, 0 * line, line])


def _least_squares(
    design: np.ndarray,
    factors: list[np.ndarray | int],
    values: np.ndarray,
    weights: np.ndarray,
    ridge: np.ndarray | float,
) -> np.ndarray:
    """A weighted ridge regression for each row of `values`, on `design` times each of the `factors`."""
    width, pairs = design.shape[1], (design[:, :, None] * design[:, None]).reshape(len(design), -1)
    weights = weights / (len(design) * np.median(weights, 1, keepdims=True))
    squares = np.block(
        [[(weights * a * b @ pairs).reshape(-1, width, width) for a in factors] for b in factors]
    )
    squares += np.multiply.outer(ridge + 1e-14 * weights.sum(1), np.eye(squares.shape[-1]))
    return np.linalg.solve(
        squares, np.hstack([weights * each * values @ design for each in factors])[..., None]
    )[..., 0]
