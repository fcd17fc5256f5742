"""The share of a density's mass that lies at each of its modes."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.base.arrays import log
from jaxmc.base.estimate import Estimate
from jaxmc.base.module import Module
from jaxmc.core.bridge import between
from jaxmc.core.target import Target
from jaxmc.direct.pareto import tail_shape
from jaxmc.smc.tempering import ISLANDS, log_mean, temper

DEGREES = 8.0
"""Each mode is first approximated by a Student t with tails this heavy."""

LEAST_EFFICIENCY, HEAVY_TAIL = 0.2, 0.3
"""Importance sampling alone weighs the modes if its effective sample size is at least this share of the
draws, and its weights' Pareto shape is below this. At 0.5, tails like those of a t with 3 degrees of freedom
can pass, and bias the evidence."""


ROUNDS, LEAST_WIDENING, MOST_WIDENING = 4, 1.1, 2.0
"""Otherwise each part of the mixture is widened towards the weighted spread of its draws, up to this often.
The curvature at a mode can understate its width several times over, as at a kink."""


class Masses(NamedTuple):
    """Each mode's share of the mass in independent replicates, the evidence, and whether to trust them."""

    shares: np.ndarray
    log_evidence: Estimate
    mixed: bool = True


class _Mixture(Module):
    """A t at each mode: inverse factors, their log determinants, log weights and likely log masses."""

    centres: Any
    inverses: Any
    log_scales: Any
    log_weights: Any
    log_masses: Any

    @classmethod
    def of(cls, centres: np.ndarray, factors: np.ndarray, volumes: np.ndarray) -> "_Mixture":
        shares = np.exp(volumes - np.logaddexp.reduce(volumes))
        # Half of the draws are shared equally, in case a light-looking mode is heavy.
        logs = np.log((shares + 1 / len(shares)) / 2), np.log(shares + 1e-30)
        return cls(centres, np.linalg.inv(factors), -np.linalg.slogdet(factors)[1], *logs)

    def __call__(self, point: jax.Array) -> jax.Array:
        return jax.nn.logsumexp(self._each(point)[0] + jnp.asarray(self.log_weights, point.dtype))

    def nearest(self, point: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The mode that best explains a point, and the squared Mahalanobis distance from it."""
        logs, squares = self._each(point)
        return (index := (logs + self.log_masses).argmax()), squares[index]

    def draw(self, factors: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
        which = rng.choice(len(factors), count, p=np.exp(self.log_weights) / np.exp(self.log_weights).sum())
        noise = rng.normal(size=(count, factors.shape[1]))
        noise /= np.sqrt(rng.chisquare(DEGREES, (count, 1)) / DEGREES)
        for k, factor in enumerate(factors):
            noise[which == k] = self.centres[k] + noise[which == k] @ factor.T
        return noise.astype(self.centres.dtype)

    def _each(self, point: jax.Array) -> tuple[jax.Array, jax.Array]:
        own = jax.tree.map(lambda leaf: jnp.asarray(leaf, point.dtype), self)
        whitened = jnp.einsum("kij,kj->ki", own.inverses, point - own.centres, precision="highest")
        size, power, squares = len(point), (DEGREES + len(point)) / 2, (whitened**2).sum(1)
        constant = math.lgamma(power) - math.lgamma(DEGREES / 2) - size / 2 * math.log(DEGREES * math.pi)
        return constant + own.log_scales - power * jnp.log1p(squares / DEGREES), squares


class _Weighted(NamedTuple):
    """For each draw of a proposal: its log weight, and the results of `_Mixture.nearest`."""

    logs: np.ndarray
    nearest: np.ndarray
    squares: np.ndarray

    @property
    def weights(self) -> np.ndarray:
        return np.exp(self.logs - self.logs.max())

    @property
    def ess(self) -> float:
        return self.weights.sum() ** 2 / (self.weights**2).sum()

    def is_reliable(self) -> bool:
        return self.ess >= LEAST_EFFICIENCY * len(self.logs) and tail_shape(self.weights) < HEAVY_TAIL

    def mean_squares(self, num_modes: int) -> np.ndarray:
        """Under the target, for each mode."""
        totals = np.bincount(self.nearest, self.weights, num_modes)
        return np.bincount(self.nearest, self.weights * self.squares, num_modes) / np.maximum(totals, 1e-300)

    def masses(self, num_modes: int) -> Masses:
        nearest, weights = self.nearest.reshape(ISLANDS, -1), self.weights.reshape(ISLANDS, -1)
        masses = np.stack([np.bincount(k, w, num_modes) for k, w in zip(nearest, weights, strict=True)])
        totals, shares = masses.sum(1), masses.sum(0) / masses.sum()
        # The delta method for a ratio: these replicates have the right mean and spread.
        replicates = shares + (masses - totals[:, None] * shares) / totals.mean()
        return Masses(replicates, log_mean(log(weights.mean(1)) + self.logs.max()))


def masses_of(
    flat: Callable[[jax.Array], jax.Array],
    centres: np.ndarray,
    factors: np.ndarray,
    volumes: np.ndarray,
    num_particles: int,
    rng: np.random.Generator,
    version: bytes,
) -> Masses:
    """Weigh the modes of a log density of one vector: by importance sampling, or else by tempering.

    Args:
        centres, factors, volumes: Each mode, a square root of its covariance, and a guess at its log mass.
    """
    proposal = fitted = _Mixture.of(centres, factors, volumes)
    (num_modes, size), widths = centres.shape, np.ones(len(centres))

    def draw() -> np.ndarray:
        return proposal.draw(factors * widths[:, None, None], num_particles, rng)

    def weighted() -> _Weighted:
        return _Weighted(*jax.device_get(_weighted(flat, proposal, fitted, draw(), version)))

    for _ in range(ROUNDS):
        if not np.isfinite((found := weighted()).logs).any():
            break
        while found.is_reliable() and found.ess < num_particles / 2:
            found = _Weighted(*map(np.append, found, weighted()))
        if found.is_reliable():
            return found.masses(num_modes)
        ratios = np.sqrt(found.mean_squares(num_modes) / size) / widths
        if not (ratios > LEAST_WIDENING).any():
            break
        widths *= np.clip(ratios, 1, MOST_WIDENING)
        proposal = _Mixture.of(centres, factors * widths[:, None, None], volumes + size * np.log(widths))
    particles, mixed = temper(between(proposal, Target(flat)), draw(), None, rng)
    nearest = np.asarray(_nearest(fitted, particles.draws.astype(centres.dtype)))
    shares = np.stack([(nearest == k).mean(1) for k in range(num_modes)], 1)
    return Masses(shares, particles.log_evidence, mixed)


@partial(jax.jit, static_argnums=4)
def _weighted(flat: Any, proposal: _Mixture, fitted: _Mixture, draws: jax.Array, version: bytes) -> Any:
    return jax.vmap(lambda point: (flat(point) - proposal(point), *fitted.nearest(point)))(draws)


@jax.jit
def _nearest(mixture: _Mixture, draws: jax.Array) -> jax.Array:
    return jax.vmap(jax.vmap(mixture.nearest))(draws)[0]
