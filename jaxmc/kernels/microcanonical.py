"""Microcanonical HMC with a Metropolis test (Robnik, Cohn-Gordon and Seljak, arXiv 2503.01707)."""

import math

import jax
import jax.numpy as jnp

from jaxmc.base.module import PyTree
from jaxmc.core.integrator import integrate
from jaxmc.core.metropolis import Proposal
from jaxmc.core.state import State
from jaxmc.kernels.hmc import HMC


class Microcanonical(HMC):
    """Microcanonical HMC, with a Metropolis test. Its speed is constant, however large the gradient.

    Its fields are HMC's, and `frequency` has no effect. The speed is the root of the dimension, as is typical
    of HMC, so step sizes and trajectory lengths mean the same.

    Example:
        >>> kernel = jaxmc.Microcanonical(lambda x: -0.5 * x @ x, step_size=0.5, num_steps=4)
        >>> jaxmc.run(kernel, np.zeros((8, 3)), key=jax.random.key(0), num_steps=100).draws.shape
        (8, 100, 3)

    References:
        Robnik, Cohn-Gordon and Seljak (2025), Metropolis adjusted microcanonical Hamiltonian Monte Carlo,
            arXiv 2503.01707.
    """

    def propose(self, state: State, noise: tuple[jax.Array, jax.Array], shared: PyTree) -> Proposal:
        normal, factor = noise
        size, step = len(normal), self._like(factor, self.step_size) * factor
        if size == 1:
            return super().propose(state, noise, shared)  # On a line there is no direction to turn.
        speed = math.sqrt(size)

        def push(momentum: tuple[jax.Array, jax.Array], impulse: jax.Array) -> tuple[jax.Array, jax.Array]:
            """The exact change of direction under a constant force, and the change in kinetic energy."""
            direction, work = momentum
            norm = jnp.sqrt(impulse @ impulse + jnp.finfo(impulse.dtype).tiny)
            along, turn = impulse @ direction / norm, norm * speed / (size - 1)
            decay = jnp.exp(-turn)
            turned = (
                impulse * ((1 - decay) * (1 + decay + along * (1 - decay)) / norm) + 2 * decay * direction
            )
            stretch = jnp.log1p((1 - along) * jnp.expm1(-2 * turn) / 2)
            return turned / jnp.sqrt(turned @ turned), work + (size - 1) * (turn + stretch)

        start, num_steps = (normal / jnp.sqrt(normal @ normal), 0 * step), self.num_steps or shared
        candidate, (_, work) = integrate(
            self, state, start, step / 2, step * speed, num_steps, push, lambda pair: pair[0]
        )
        return Proposal(candidate, 0.0, work, num_steps)
