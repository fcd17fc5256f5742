"""Fit a Gaussian to the mode around a point, and weigh it, from the log density and its gradient.

Each round draws from the Gaussian so far and matches the gradients there (Cai et al., 2024, arXiv
2402.14758). One round is exact for a Gaussian mode, however far away or narrow it is.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmc.base.arrays import log_sum
from jaxmc.kernels.jumping import Modes

MOST_COORDINATES, MOST_MODES = 256, 24
"""Each mode has a dense covariance, and costs a product with it in every gradient."""

ROUNDS, MOST_GROWTH = 8, 30.0
"""Those of one fit, and the most that a round changes a width by."""

FIRST_WIDTH = 0.1
"""A fit starts this narrow, as a share of the usual width, so that it sees one mode only."""

OUTLIERS = 0.15
"""The share of a round's draws, those that the Gaussian suits least, that are left out of its fit."""

SAME_MODE = 0.3
"""A fit is no new mode if those already known would claim this share of its draws."""


GAUSSIAN_MISFIT = 0.1
"""The usual error in the log density of a close fit, in one dimension."""


class Points(NamedTuple):
    """Flat, unconstrained positions in rows, with the log density and its gradient, if the kernel has one."""

    points: np.ndarray
    log_density: np.ndarray
    gradients: Any

    def take(self, rows: Any) -> "Points":
        return jax.tree.map(lambda leaf: leaf[rows], self)


type Evaluate = Callable[[np.ndarray], Points]


def matched(points: np.ndarray, gradients: np.ndarray, most: float = 1e6) -> tuple[np.ndarray, np.ndarray]:
    """The mean, and a root of the covariance, of least Fisher divergence. Rows should be about unit size."""
    x, g = (rows - rows.mean(0) for rows in (points, gradients))
    of_x, of_g = (np.linalg.qr(rows, "r") for rows in (x, g))
    _, singular, rotation = np.linalg.svd(of_g @ of_x.T)
    axes, widths, _ = np.linalg.svd(of_x.T @ rotation.T / np.sqrt(singular + 1e-300))
    root = axes * widths.clip(1 / most, most)
    return points.mean(0) + root @ (gradients.mean(0) @ root), root


def of_draws(draws: Points) -> Modes:
    """One Gaussian, for draws of one mode."""
    scale = draws.points.std(0)
    mean, root = matched(draws.points / scale, draws.gradients * scale)
    alone = Modes.single(mean * scale, _triangular(scale[:, None] * root))
    return alone.replace(log_masses=np.median(draws.log_density - alone.log_terms(draws.points), 1))


def is_close(modes: Modes, draws: Points) -> bool:
    """Whether the mixture gives the log density of these draws, as it could not for a funnel."""
    errors = draws.log_density - log_sum(modes.log_terms(draws.points))
    return bool(np.median(abs(errors - np.median(errors))) < GAUSSIAN_MISFIT * draws.points.shape[1] ** 0.25)


def with_modes_at(
    seeds: Sequence[tuple[np.ndarray, np.ndarray]],
    known: Modes | None,
    evaluate: Evaluate,
    rng: np.random.Generator,
    gaussian: bool = False,
) -> Modes | None:
    """`known`, followed by the new modes near `seeds`: pairs of a point and the usual widths there.

    With `gaussian`, the search ends at a mode that is not close to Gaussian, as part of a funnel is not.
    """
    heights = evaluate(np.stack([point for point, _ in seeds])).log_density
    for (point, widths), height in zip(seeds, heights, strict=True):
        if known is not None and (
            len(known.centres) >= MOST_MODES or log_sum(known.log_terms(point[None]))[0] > height - 1
        ):
            continue
        fit = _fitted(Modes.single(point, np.diag(FIRST_WIDTH * widths)), known, evaluate, rng)
        if gaussian and (fit is None or fit.misfit > GAUSSIAN_MISFIT * len(point) ** 0.25):
            break
        if fit is not None and fit.overlap < SAME_MODE:
            known = joined(known, fit.mode)
    return known


def spread(modes: Modes, evaluate: Evaluate, count: int, seed: Any) -> np.ndarray | None:
    """Starts for `count` chains, with every mode among them. None if too few draws are in the support."""
    shares, rng = (modes.shares() + 1 / len(modes.centres)) / 2, np.random.default_rng(seed)
    labels = np.searchsorted(shares.cumsum()[:-1], (np.arange(count) + 0.5) / count)
    z = rng.standard_normal((4, count, modes.centres.shape[1]))
    tried = evaluate(np.concatenate(modes.centres[labels] + np.matvec(modes.roots[labels], z)))
    fits = (
        tried.log_density.reshape(4, count) + (z**2).sum(2) / 2 + 0 * tried.gradients.sum(1).reshape(4, count)
    )
    fits = np.where(np.isfinite(fits), fits, -np.inf)
    valid = np.isfinite(fits.max(0))
    starts = tried.points.reshape(z.shape)[fits.argmax(0), np.arange(count)]
    return np.resize(starts[valid], starts.shape) if valid.any() else None


def joined(*parts: Modes | None) -> Modes | None:
    given = [part for part in parts if part is not None]
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *given) if given else None


def some(modes: Modes, chosen: Any) -> Modes:
    return jax.tree.map(lambda leaf: leaf[chosen], modes)


class _Fit(NamedTuple):
    mode: Modes
    overlap: float
    misfit: float


def _fitted(fit: Modes, others: Modes | None, evaluate: Evaluate, rng: np.random.Generator) -> _Fit | None:
    size, best, bound = fit.centres.shape[1], None, -np.inf
    for _ in range(ROUNDS):
        half = rng.standard_normal((max(2 * size, 16), size))
        z, centre, root = np.concatenate([half, -half]), fit.centres[0], fit.roots[0]
        cloud = evaluate(centre + z @ root.T)
        # With an exact fit, each of these is the log mass.
        weights = np.nan_to_num(cloud.log_density, nan=-np.inf, posinf=-np.inf, neginf=-np.inf)
        weights = weights + (z**2).sum(1) / 2 + fit.log_volumes()
        fit = fit.replace(log_masses=np.median(weights, keepdims=True))
        # The evidence lower bound, with a floor for draws outside the support.
        gain, bound = (elbo := np.maximum(weights, fit.log_masses - 20).mean()) - bound, elbo
        if not gain > 0:
            break
        rest = np.full(len(z), -np.inf) if others is None else log_sum(others.log_terms(cloud.points))
        explained, misfit = np.exp(rest - cloud.log_density), abs(weights - fit.log_masses)
        overlap = np.mean(1 / (1 + np.exp(fit.log_terms(cloud.points)[0] - rest)))
        best = _Fit(fit, float(overlap), float(np.median(misfit)))
        own = np.isfinite(weights + cloud.gradients.sum(1)) & ~(explained > max(np.median(explained), 0.01))
        if gain < 0.02 * size**0.5 or own.sum() < 1.3 * size + 2:
            break
        own &= misfit <= np.quantile(misfit[own], 1 - OUTLIERS)
        shift, change = matched(z[own], cloud.gradients[own] @ root, MOST_GROWTH)
        steps = np.linalg.norm(np.linalg.solve(change, shift)) / (MOST_GROWTH * size**0.5)
        fit = Modes.single(centre + root @ shift / max(steps, 1), _triangular(root @ change))
    return best


def _triangular(root: np.ndarray) -> np.ndarray:
    """The Cholesky factor of `root @ root.T`, without squaring its condition number."""
    upper = np.linalg.qr(root.T, "r")
    return upper.T * np.sign(np.diagonal(upper))[None]
