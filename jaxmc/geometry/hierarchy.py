"""Find which coordinates of a small model set the curvature of the others."""

from functools import partial
from typing import Any

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxmc.adapt.base import Window
from jaxmc.base.module import Array, PyTree
from jaxmc.core.target import Target
from jaxmc.kernels.standardised import Expanded, Regressed

MOST_COORDINATES, MOST_DENSE = 256, 100
"""Larger models get a `Field`. A dense map takes a whole Hessian for each gradient."""

POINTS, PROBES = 16, 8
"""The states at which third derivatives are probed, and the pairs of random directions at each."""

BENDS = 0.8
"""A coordinate sets others' curvature if a typical change in it changes the whitened Hessian by this much."""

CANDIDATES, MOST_ROUNDS = 2, 40
"""The coordinates, by each of two measures, that are tried as the next parent, and how often."""

MOST_REGRESSED = 4000
"""A fit from draws correlates every pair of coordinates."""

STEEP, MOST_PARENTS = 0.3, 16
"""A scale follows a parent if the log of its gradient correlates with it this much."""

SHARED = 0.45
"""A location's gradient opposes the signs of its children's with more than this correlation."""

TIED = 0.02
"""Two coordinates interact if their entry of the whitened Hessian is larger."""


def from_derivatives(target: Target, window: Window, like: PyTree, version: bytes) -> Expanded | None:
    """The coordinates that are nearly Gaussian given the rest. None if they are all or none."""
    points, gradients = _rows(window)
    size, rng, dtype = points.shape[1], np.random.default_rng(0), window.points.dtype
    if not 2 <= size <= MOST_COORDINATES:
        return None
    centre = np.median(points, 0)
    spread = 1.5 * np.median(abs(points - centre), 0)
    scale = np.fmin(1 / (1.5 * np.median(abs(gradients), 0)), spread)
    some = points[rng.integers(len(points), size=POINTS)].repeat(PROBES, 0)
    signs = rng.choice([-1, 1], (2, *some.shape))

    def probe(first: np.ndarray, second: np.ndarray, at: np.ndarray = some) -> Any:
        return jax.device_get(
            _probe(target, like, *(np.asarray(x, dtype) for x in (at, first, second)), version)
        )

    def slopes(latent: np.ndarray) -> np.ndarray:
        """How fast each latent coordinate changes the whitened Hessian of them all."""
        squares = probe(*(latent * scale * signs))[1].astype(float).reshape(-1, PROBES, size) ** 2
        return latent * np.nan_to_num(np.median(np.sqrt(squares.mean(1)), 0))

    # A parent and its children each bend the other. Fixing the parent is what straightens the most.
    latent = np.ones(size, bool)
    now = slopes(latent)
    for _ in range(MOST_ROUNDS):
        if not (bends := spread * now).max() > BENDS:
            break
        singles = {*np.argsort(-bends)[:CANDIDATES], *np.argsort(-scale * now)[:CANDIDATES]}
        choices = [*(np.arange(size) == k for k in singles if latent[k]), bends > 0.7 * bends.max()]
        later = [slopes(latent & ~choice) for choice in choices]
        gains = [
            np.sum((scale * now) ** 2 - (scale * new) ** 2) / choice.sum() ** 0.8
            for choice, new in zip(choices, later, strict=True)
        ]
        latent, now = latent & ~choices[np.argmax(gains)], later[np.argmax(gains)]
    if latent.all() or not latent.any() or not (scale > 0).all():
        return None

    places, rows = np.flatnonzero(latent), []
    for first in range(0, len(places), len(some)):
        directions = (np.arange(size) == np.resize(places[first:], len(some))[:, None]) * scale
        rows.append(probe(directions, directions, np.tile(some[0], (len(some), 1)))[0][:, places])
    hessian = np.concatenate(rows)[: len(places)] * scale[places]
    apart = _independent(abs(hessian) > TIED * np.sqrt(abs(np.outer(*[hessian.diagonal()] * 2))))
    dense = bool(apart.mean() < 0.7 and len(places) <= MOST_DENSE)
    places = places if dense else places[apart]
    if not (hessian.diagonal() < 0).all():
        return None
    return Expanded(places.astype(np.int32), centre[places].astype(float), scale[places].astype(float), dense)


def from_draws(window: Window) -> Regressed | None:
    """The coordinates whose gradients grow and shrink with some others. None if there are none."""
    points, gradients = _rows(window)
    if not 2 <= points.shape[1] <= MOST_REGRESSED:
        return None
    sizes = np.log(abs(gradients) + 1e-30)
    standard, sizes = _standard(points), np.maximum(sizes, np.quantile(sizes, 0.02, axis=0))
    ties = np.nan_to_num(standard.T @ _standard(sizes) / len(points)) * (1 - np.eye(points.shape[1]))
    # Among many pairs, and from few draws, some correlate by chance.
    steep = max(STEEP, 3 * np.sqrt(np.log(points.shape[1]) / len(points)))
    parents: list[Any] = []
    children = np.zeros(len(ties), bool)
    while len(parents) < MOST_PARENTS and (strengths := np.where(abs(ties) > steep, ties**2, 0)).any():
        parents.append(parent := np.argmax(strengths.sum(1)))
        children |= strengths[parent] > 0
        ties[:, children], ties[children], ties[parent], ties[:, parent] = 0, 0, 0, 0
    if not parents:
        return None

    def fitted(columns: Any, values: np.ndarray, weights: Any = 1.0) -> np.ndarray:
        design = np.column_stack([np.ones(len(points)), points[:, columns] - points[:, columns].mean(0)])
        return np.linalg.lstsq(design * weights, values * weights)[0]

    stretches = -fitted(parents, sizes[:, children])
    narrowness = np.exp(-(points[:, parents] - points[:, parents].mean(0)) @ stretches[1:])
    # A shared location's gradient is minus the sum of its children's, so it looks like one of them.
    latent, signs = np.flatnonzero(children), _standard(np.sign(gradients[:, children]))
    rest = signs.sum(1, keepdims=True) - signs
    own = ~(np.mean(signs * _standard(rest), 0) < -SHARED)
    own = own if own.mean() > 0.5 else np.ones_like(own)
    # The narrowest draws place a line best, and its error there sets how deep a neck can be entered.
    pairs = zip(latent[own], narrowness.T[own], strict=True)
    lines = np.stack([fitted(latent[~own], points[:, [k]], weights[:, None])[:, 0] for k, weights in pairs])
    others, scale = np.append(parents, latent[~own]).astype(np.int32), np.exp(stretches[0, own])
    shifts = np.pad(lines[:, 1:] / scale[:, None], ((0, 0), (len(parents), 0)))
    slopes = np.pad(stretches[1:, own].T, ((0, 0), (0, len(others) - len(parents))))
    return Regressed(
        latent[own].astype(np.int32), lines[:, 0], scale, others, points[:, others].mean(0), shifts, slopes
    )


def _rows(window: Window) -> tuple[np.ndarray, np.ndarray]:
    points, gradients = (
        np.reshape(x, (-1, x.shape[-1])) for x in np.array([window.points, window.gradients])
    )
    stride = max(len(points) // 4096, 1)
    return points[::stride].astype(float), gradients[::stride].astype(float)


def _standard(rows: np.ndarray) -> np.ndarray:
    return (rows - rows.mean(0)) / rows.std(0)


def _independent(tied: np.ndarray) -> np.ndarray:
    """Coordinates of which no two are tied, found by dropping the most tied."""
    kept, degrees = np.ones(len(tied), bool), tied.sum(1) - tied.diagonal()
    while (degrees * kept).max() > 0:
        worst = np.argmax(degrees * kept)
        kept[worst], degrees = False, degrees - tied[:, worst]
    return kept


@partial(jax.jit, static_argnums=5)
def _probe(target: Target, like: PyTree, points: Array, first: Array, second: Array, version: bytes) -> Any:
    """At each point: the Hessian times `first`, and the gradient of `second` times that."""
    unravel = ravel_pytree(like)[1]
    gradient = jax.grad(lambda point: target.free_log_density(unravel(point)))

    def one(point: Array, first: Array, second: Array) -> Any:
        product, pull = jax.vjp(lambda point: jax.jvp(gradient, (point,), (first,))[1], point)
        return product, pull(second)[0]

    return jax.lax.map(lambda given: one(*given), (points, first, second))
