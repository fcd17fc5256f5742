"""The Barker proposal (Livingstone and Zanella, 2022)."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jaxmc.base.module import PyTree
from jaxmc.core.metropolis import MetropolisKernel, Proposal
from jaxmc.core.noise import Noise, uniforms
from jaxmc.core.scaled import ScaledKernel, draw_normals
from jaxmc.core.state import State


class Barker(ScaledKernel, MetropolisKernel):
    """The Barker proposal: a random-walk step, in which the gradient chooses the sign of each coordinate.

    The gradient never sets the length, so a step size that is too large for some coordinates does less harm
    than in MALA.

    Example:
        >>> kernel = jaxmc.Barker(lambda x: -(x**4), step_size=1.0)
        >>> jaxmc.run(kernel, np.zeros(8), key=jax.random.key(0), num_steps=100).draws.shape
        (8, 100)

    References:
        Livingstone and Zanella (2022), The Barker proposal: combining robustness and efficiency in
            gradient-based MCMC.
    """

    uses_gradient: ClassVar[bool] = True
    target_acceptance: ClassVar[float] = 0.45

    def draw(self, key: jax.Array, state: State) -> Noise:
        first, second = jax.random.split(key)
        vector, (uniform,) = draw_normals(first, state, extra=1)
        return Noise(((vector, uniforms(second, vector.shape, vector.dtype)), uniform))

    def propose(self, state: State, noise: tuple[jax.Array, jax.Array], shared: PyTree) -> Proposal:
        def slope(state: State) -> jax.Array:
            return self.metric.transpose(ravel_pytree(state.gradient)[0])

        normal, coins = noise
        point, unravel = ravel_pytree(state.free)
        jump, here = jnp.asarray(self.step_size, point.dtype) * normal, slope(state)
        jump = jnp.where(coins < jax.nn.sigmoid(jump * here), jump, -jump)
        candidate = self.evaluate(unravel(point + self.metric.apply(jump)))
        # The log Hastings ratio, softplus(forward) - softplus(backward), with one logarithm a coordinate.
        forward, backward = -jump * here, jump * slope(candidate)
        ratio = (1 + jnp.exp(-abs(forward))) / (1 + jnp.exp(-abs(backward)))
        correction = jnp.sum(jnp.maximum(forward, 0) - jnp.maximum(backward, 0) + jnp.log(ratio))
        return Proposal(candidate, correction)
