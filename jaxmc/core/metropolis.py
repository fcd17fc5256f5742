"""The Metropolis rule, and the kernels that are a proposal followed by it."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from jaxmc.base.module import PyTree, Scalar
from jaxmc.core.kernel import Kernel
from jaxmc.core.noise import Noise, uniforms
from jaxmc.core.state import Info, State, select

DIVERGENCE = 1000.0
"""An energy error that no stable integrator makes. Stan and its peers use the same figure."""

LEAST_LOG_RATE = -80.0
"""Below any uniform number, yet above underflow, so that a rate of exactly 0 means "outside the support"."""


class Proposal(NamedTuple):
    """A candidate state, with the terms of its acceptance ratio besides the log density.

    Attributes:
        state: The candidate.
        forward: Minus the log density of proposing it. For Hamiltonian moves, the first kinetic energy.
        backward: The same for the way back. For Hamiltonian moves, the last kinetic energy.
        num_evaluations: Evaluations of the log density that it took.
    """

    state: State
    forward: Scalar = 0.0
    backward: Scalar = 0.0
    num_evaluations: Scalar = 1


def metropolis(state: State, proposal: Proposal, uniform: jax.Array, hamiltonian: bool) -> tuple[State, Info]:
    """Accept `proposal` if `uniform` is below its acceptance ratio.

    A candidate whose log density is not finite, or whose ratio is NaN, is rejected.
    """
    candidate, forward, backward, num_evaluations = proposal
    correction = jnp.asarray(forward - backward, state.log_density.dtype)
    log_ratio = candidate.log_density - state.log_density + correction
    in_support = jnp.isfinite(candidate.log_density)
    rate = jnp.where(in_support & ~jnp.isnan(log_ratio), jnp.exp(jnp.clip(log_ratio, LEAST_LOG_RATE, 0)), 0)
    accepted = uniform < rate
    state = select(accepted, candidate, state)
    diverging, energy = jnp.asarray(False), -state.log_density
    if hamiltonian:
        # Leaving the support is an ordinary rejection, unless the momentum has blown up as well.
        diverging = ~(jnp.where(in_support, log_ratio, correction) > -DIVERGENCE)
        energy += jnp.where(accepted, backward, forward).astype(energy.dtype)
    return state, Info(rate, accepted, diverging, energy, jnp.asarray(num_evaluations, jnp.int32))


class MetropolisKernel(Kernel):
    """A kernel whose subclasses write `propose`.

    Their `draw` returns, as each chain's own noise, a pair: the proposal's noise and a uniform number.
    """

    decides: ClassVar[bool] = True
    hamiltonian: ClassVar[bool] = False

    def propose(self, state: State, noise: PyTree, shared: PyTree) -> Proposal:
        """Make a candidate for one chain. By default `noise` is a key."""
        raise NotImplementedError(f"{type(self).__name__} must define propose(state, noise, shared).")

    def draw(self, key: jax.Array, state: State) -> Noise:
        first, second = jax.random.split(key)
        uniform = uniforms(second, state.log_density.shape, state.log_density.dtype)
        return Noise((super().draw(first, state).own, uniform))

    def draw_words(self, key: jax.Array, state: State, *shape: int) -> Noise:
        """A `draw` for proposals that are made from words of random bits."""
        first, second = jax.random.split(key)
        words = jax.random.bits(first, (*state.log_density.shape, *shape), jnp.uint32)
        return Noise((words, uniforms(second, state.log_density.shape, state.log_density.dtype)))

    def move(self, state: State, noise: Noise) -> tuple[State, Info]:
        own, uniform = noise.own
        return metropolis(state, self.propose(state, own, noise.shared), uniform, self.hamiltonian)
