"""Estimates among the chains in detailed balance: the maximum of the likelihood, and the posterior.

Both rest on one number for each state, its level u. Given counts c, the rows of the best chain are in
proportion to (c_ij + c_ji) sigmoid(u_i - u_j), where u maximises a concave function: the Bradley-Terry
likelihood of c_ij wins for i over j. Under the prior 1 / x_ij on the symmetric flows (Trendelkamp-Schroer,
Wu, Paul and Noé, 2015), that function is also the log posterior density of u. Given u, each c_ij + c_ji is
then replaced by an independent gamma variate of that shape.
"""

import math
from typing import Any

import numpy as np
import scipy

from jaxmc.base.arrays import log
from jaxmc.base.host import serial_blas
from jaxmc.finite.labels import Labels
from jaxmc.finite.sparse import origins, with_data

FACTORED_STATES = 300
"""Up to this size, a step of the fit is found sooner by dense factors than by iteration."""

NUM_CHAINS, WARMUP, THIN = 8, 16, 2
"""The levels are drawn by Hamiltonian Monte Carlo. Each trajectory all but forgets its start."""

LEAST_ACCEPTANCE, MOST_LEAPFROGS = 0.85, 200
"""Warm-up adds leapfrog steps until this share of trajectories is accepted."""


def best_flows(counts: Any, labels: Labels) -> Any:
    """A CSR array whose rows, scaled, are the reversible maximum likelihood chain."""
    both, level = counts + counts.T, _best_levels(counts, labels)
    return with_data(both, both.data * scipy.special.expit(level[origins(both)] - level[both.indices]))


def fill_draws(draws: np.ndarray, counts: Any, labels: Labels, rng: np.random.Generator) -> None:
    """Put a posterior draw in each of `draws`. Rows with no counts are left as they are."""
    both = counts + counts.T
    origin, destination = origins(both), both.indices
    loop, (low, high) = origin == destination, np.sort([origin, destination], 0).astype(np.int64)
    pair = np.unique(low * len(labels) + high, return_inverse=True)[1]  # Both directions share a variate.
    # On the diagonal the shape is c_ii and not twice that, and the log 2 below undoes its sigmoid of 1/2.
    shapes = (both.data / (1 + loop))[origin <= destination]
    firsts = both.indptr[:-1][np.diff(both.indptr) > 0]
    degree = np.diff(firsts, append=both.nnz)
    for draw, level in zip(draws, _drawn_levels(counts, labels, len(draws), rng), strict=True):
        logs = log_gamma(shapes, shapes.shape, rng)[pair] + math.log(2) * loop
        apart = level[origin] - level[destination]
        logs += np.minimum(apart, 0) - np.log1p(np.exp(-abs(apart)))
        weights = np.exp(logs - np.repeat(np.maximum.reduceat(logs, firsts), degree))
        draw[origin, destination] = weights / np.repeat(np.add.reduceat(weights, firsts), degree)


def log_gamma(shapes: np.ndarray, size: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """The logs of gamma variates. Gamma(a) is Gamma(a + 1) U^(1 / a), so a small shape cannot underflow."""
    if shapes.min() >= 1:
        return log(rng.standard_gamma(shapes, size))
    return log(rng.standard_gamma(shapes + 1, size)) - rng.standard_exponential(size) / shapes


def _drawn_levels(counts: Any, labels: Labels, num_draws: int, rng: np.random.Generator) -> np.ndarray:
    best, pairs = _best_levels(counts, labels), scipy.sparse.triu(counts + counts.T, 1).tocoo()
    if not pairs.nnz:
        return np.zeros((num_draws, len(best)))
    games, rows = pairs.data[:, None], np.arange(pairs.nnz)
    signs = np.repeat([1.0, -1.0], pairs.nnz)
    difference = scipy.sparse.csr_array(
        (signs, (np.tile(rows, 2), np.concatenate(pairs.coords))), (pairs.nnz, len(best))
    )
    centre = (difference @ best)[:, None]
    wins, losses = games * scipy.special.expit(centre), games * scipy.special.expit(-centre)
    # For one pair alone, this is the exact precision of its difference. With many counts it is the curvature.
    precision = 1 / (scipy.special.polygamma(1, wins) + scipy.special.polygamma(1, losses))
    free = np.ones(
        len(best), bool
    )  # Adding a constant within a class changes nothing, so one level is fixed.
    free[np.unique(scipy.sparse.csgraph.connected_components(pairs)[1], return_index=True)[1]] = False
    moving = difference[:, free]
    root = scipy.linalg.cholesky((moving.T @ (moving * precision)).toarray())
    whiten = scipy.linalg.lapack.dtrtri(root)[0]

    def force(point: np.ndarray) -> np.ndarray:
        return whiten.T @ (
            moving.T @ (wins - games * scipy.special.expit(centre + moving @ (whiten @ point)))
        )

    def energy(point: np.ndarray, momentum: Any) -> np.ndarray:
        apart = centre + moving @ (whiten @ point)
        softplus = np.maximum(apart, 0) + np.log1p(np.exp(-abs(apart)))
        return (games * softplus - wins * apart).sum(0) + (momentum**2).sum(0) / 2

    point, leapfrogs, kept = np.zeros((free.sum(), NUM_CHAINS)), 3, []
    pull = force(point)
    for turn in range(WARMUP + THIN * -(-num_draws // NUM_CHAINS)):
        # A quarter of the period of a standard normal, give or take, leads to an independent point.
        step, momentum = (
            rng.uniform(0.8, 1.2, NUM_CHAINS) * np.pi / 2 / leapfrogs,
            rng.normal(size=point.shape),
        )
        before, moved, pulled = energy(point, momentum), point, pull
        for _ in range(leapfrogs):
            momentum = momentum + step / 2 * pulled
            moved = moved + step * momentum
            pulled = force(moved)
            momentum = momentum + step / 2 * pulled
        chance = np.exp(np.minimum(before - energy(moved, momentum), 0))
        accepted = rng.random(NUM_CHAINS) < chance
        point, pull = np.where(accepted, moved, point), np.where(accepted, pulled, pull)
        if turn < WARMUP and chance.mean() < LEAST_ACCEPTANCE:
            leapfrogs = min(leapfrogs + 1 if chance.mean() > 0.5 else 2 * leapfrogs, MOST_LEAPFROGS)
        if turn >= WARMUP and (turn - WARMUP) % THIN == THIN - 1:
            kept.append((whiten @ point).T)
    levels = np.tile(best, (num_draws, 1))
    levels[:, free] += np.concatenate(kept)[:num_draws]
    return levels


def _best_levels(counts: Any, labels: Labels) -> np.ndarray:
    """Newton's method takes a few steps, where the usual fixed point needs thousands."""
    num_classes, label = scipy.sparse.csgraph.connected_components(counts, connection="strong")
    if num_classes > 1 and (one_way := label[origins(counts)] != label[counts.indices]).any():
        here, there = labels.listed([origins(counts)[one_way][0], counts.indices[one_way][0]])
        raise ValueError(
            f"The data lead from {here!r} to {there!r} and never back, so no reversible chain fits best. "
            "Keep the largest communicating class with connected='largest', or give a prior above 0."
        )
    both, size = counts + counts.T, len(labels)
    origin, destination = origins(both).astype(np.intp), both.indices.astype(np.intp)
    moves = both.data * (origin != destination)
    left = np.bincount(origins(counts), counts.data * (origins(counts) != counts.indices), size)

    def excess(level: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        share = scipy.special.expit(level[origin] - level[destination])
        gradient = np.bincount(origin, moves * share, size) - left
        return share, gradient, float(np.linalg.norm(gradient / np.sqrt(left + (left == 0))))

    level, curvature = np.zeros(size), both.copy()
    share, gradient, norm = excess(level)
    for _ in range(200):
        if (abs(gradient) <= 1e-13 * left).all():
            break
        curvature.data = moves * share * (1 - share)
        step = _newton_step(curvature, curvature @ np.full(size, 1 + 1e-12) + (left == 0), gradient)
        for scale in 0.5 ** np.arange(30):
            if (tried := excess(level - scale * step))[2] < norm:
                level, (share, gradient, norm) = level - scale * step, tried
                break
        else:
            break  # Rounding has the last word.
    if not (abs(gradient) <= 1e-9 * left).all():
        raise ArithmeticError("The reversible fit did not converge. Give a prior above 0.")
    return level


def _newton_step(curvature: Any, diagonal: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    if len(diagonal) <= FACTORED_STATES:
        with serial_blas():
            return np.linalg.solve(np.diag(diagonal) - curvature.toarray(), gradient)
    hessian = scipy.sparse.diags_array(diagonal) - curvature
    return scipy.sparse.linalg.cg(hessian, gradient, rtol=1e-6, M=scipy.sparse.diags_array(1 / diagonal))[0]
