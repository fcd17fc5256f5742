"""HMC with jumps between modes (Pompe, Holmes and Łatuszyński, 2020, arXiv 1812.02609)."""

from dataclasses import KW_ONLY
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxmc.adapt.base import Adapter, Phase, Window
from jaxmc.adapt.hamiltonian import Paths, Trajectories
from jaxmc.base.arguments import namespace
from jaxmc.base.arrays import log_sum
from jaxmc.base.module import Array, Module, PyTree
from jaxmc.core.metrics import DenseMetric, Metric
from jaxmc.core.metropolis import Proposal, metropolis
from jaxmc.core.noise import Noise, uniforms
from jaxmc.core.state import Info, State
from jaxmc.kernels.categorical import draw_index
from jaxmc.kernels.standardised import StandardisedHMC

EVEN_SHARE = 0.2
"""This share of the jumps goes to any mode alike, in case a fitted mass is far too low."""


class Modes(Module):
    """A mixture of Gaussians that approximates the density of the flat, unconstrained position.

    Attributes:
        centres: Shaped (mode, coordinate).
        roots, inverses: The lower Cholesky factors of the covariances, and their inverses.
        log_masses: On the scale of the log density, less the constant of a standard normal.
    """

    centres: Array
    roots: Array
    inverses: Array
    log_masses: Array

    @classmethod
    def single(cls, centre: np.ndarray, root: np.ndarray, log_mass: float = 0.0) -> Self:
        return cls(centre[None], root[None], np.linalg.inv(root)[None], np.array([log_mass]))

    def log_volumes(self) -> Array:
        xp = namespace(self.roots)
        return xp.log(xp.diagonal(self.roots, axis1=1, axis2=2)).sum(1)

    def shares(self) -> Array:
        """Of the whole mass."""
        xp = namespace(self.log_masses)
        return xp.exp(self.log_masses - log_sum(self.log_masses))

    def whitened(self, points: Array) -> Array:
        """Points shaped (point, coordinate) in each mode's own units, shaped (mode, point, coordinate)."""
        return (points[None] - self.centres[:, None]) @ self.inverses.mT

    def log_terms(self, points: Array) -> Array:
        """The log density that each mode gives each point."""
        return (self.log_masses - self.log_volumes())[:, None] - (self.whitened(points) ** 2).sum(-1) / 2

    def log_chance(self, points: Array, labels: Array) -> tuple[Array, Array]:
        """The log probability that each point belongs to the mode in `labels`, and its gradient."""
        xp, terms, rows = namespace(points, labels, self), self.log_terms(points), np.arange(len(points))
        chances, slopes = terms - log_sum(terms)[None], -self.whitened(points) @ self.inverses
        return chances[labels, rows], slopes[labels, rows] - (xp.exp(chances)[..., None] * slopes).sum(0)


class JumpingHMC(StandardisedHMC):
    """Draw the mode that a chain belongs to, move by HMC in that mode's units, and offer a jump to another.

    A jump keeps the position in those units, so modes of any width and distance exchange chains. Both moves
    are exact whatever the `modes`, which `sample` fits.

    Attributes:
        label: During a trajectory, the mode that it is confined to.
    """

    _: KW_ONLY
    modes: Modes
    label: Any = None

    def free_log_density(self, free: PyTree) -> jax.Array:
        value = super().free_log_density(free)
        return value if self.label is None else value + self._membership(free, self.label)[0]

    def draw(self, key: jax.Array, state: State) -> Noise:
        first, second = jax.random.split(key)
        own, shared = super().draw(first, state)
        return Noise((own, uniforms(second, (*state.log_density.shape, 3), state.log_density.dtype)), shared)

    def move(self, state: State, noise: Noise) -> tuple[State, Info]:
        (own, coins), (point, unravel) = noise.own, ravel_pytree(state.free)
        modes = self._modes(point)
        label = draw_index(modes.log_terms(point[None])[:, 0], coins[0])
        within = self.replace(label=label, metric=_Within(DenseMetric(modes.roots[label]), self.metric))
        moved, info = StandardisedHMC.move(within, self._tilted(state, label, 1), Noise(own, noise.shared))
        state, volumes = self._tilted(moved, label, -1), modes.log_volumes()

        chances = (1 - EVEN_SHARE) * modes.shares() + EVEN_SHARE / len(volumes)
        other = draw_index(jnp.log(chances), coins[1])
        standard = modes.whitened(ravel_pytree(state.free)[0][None])[label, 0]
        landing = self.evaluate(unravel(modes.centres[other] + modes.roots[other] @ standard))
        there, here = (
            self._membership(end.free, k)[0] + volumes[k] - jnp.log(chances[k])
            for end, k in ((landing, other), (state, label))
        )
        state, _ = metropolis(state, Proposal(landing, there, here), coins[2], hamiltonian=False)
        # On one level for all modes, so that E-BFMI judges the moves within them.
        energy = info.energy + (modes.log_masses - volumes)[label]
        return state, info._replace(energy=energy, num_evaluations=info.num_evaluations + 1)

    def adapter(self) -> Adapter:
        return _InOwnUnits(self.hierarchy.most_steps)

    def _modes(self, point: jax.Array) -> Modes:
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, point.dtype), self.modes)

    def _membership(self, free: PyTree, label: Array) -> tuple[jax.Array, PyTree]:
        point, unravel = ravel_pytree(free)
        value, slope = self._modes(point).log_chance(point[None], label[None])
        return value[0], unravel(slope[0])

    def _tilted(self, state: State, label: Array, sign: int) -> State:
        value, slope = self._membership(state.free, label)
        gradient = jax.tree.map(lambda own, more: own + sign * more, state.gradient, slope)
        return state._replace(log_density=state.log_density + sign * value, gradient=gradient)


class _Within(Metric):
    """The tuned metric, in one mode's units."""

    mode: Metric
    tuned: Metric

    def apply(self, vector: jax.Array) -> jax.Array:
        return self.mode.apply(self.tuned.apply(vector))

    def transpose(self, vector: jax.Array) -> jax.Array:
        return self.tuned.transpose(self.mode.transpose(vector))


class _InOwnUnits(Trajectories):
    """Tunes one step and one metric from the draws of all modes, each in its own mode's units."""

    def init(self, kernel: Any, states: State) -> Paths:
        paths = super().init(kernel, states)
        geometry = paths.shape.geometry._replace(scale=np.ones(len(paths.shape.geometry.scale)))
        return paths._replace(shape=paths.shape._replace(geometry=geometry))

    def update(self, tuning: Paths, kernel: Any, window: Window, phase: Phase) -> Paths:
        assert window.gradients is not None
        modes, shape = kernel.modes, window.points.shape
        points = window.points.reshape(-1, shape[-1])
        own = (labels := modes.log_terms(points).argmax(0)), np.arange(len(points))
        slopes = window.gradients.reshape(points.shape) + modes.log_chance(points, labels)[1]
        window = window._replace(
            points=modes.whitened(points)[own].reshape(shape),
            gradients=(slopes[None] @ modes.roots)[own].reshape(shape),
        )
        return super().update(tuning, kernel, window, phase)
