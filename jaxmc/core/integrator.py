"""The leapfrog integrator, as a proposal."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jaxmc.core.metropolis import Proposal, ScaledKernel
from jaxmc.core.module import Scalar
from jaxmc.core.state import State


def leapfrog(
    kernel: ScaledKernel, state: State, momentum: jax.Array, kick: Scalar, drift: Scalar, num_steps: Scalar
) -> Proposal:
    """Repeat kick, drift, kick from `state`. `momentum` is in the metric's whitened coordinates.

    The map is reversible and keeps volume for any sizes `kick` and `drift`. The usual ones, for a step h,
    are h / 2 and h.
    """
    metric = kernel.metric
    point, unravel = ravel_pytree(state.free)
    kick, drift = jnp.asarray(kick, point.dtype), jnp.asarray(drift, point.dtype)

    def advance(index: Scalar, carry: Any) -> Any:
        point, momentum, _, gradient = carry
        # The kick that ends one step and the kick that begins the next are one.
        momentum += jnp.where(index == 0, kick, 2 * kick) * metric.transpose(gradient)
        point += drift * metric.apply(momentum)
        log_density, gradient = kernel.value_and_gradient(unravel(point))
        return point, momentum, log_density, ravel_pytree(gradient)[0]

    start = point, momentum, state.log_density, ravel_pytree(state.gradient)[0]
    point, last, log_density, gradient = jax.lax.fori_loop(0, num_steps, advance, start)
    last += kick * metric.transpose(gradient)
    candidate = kernel.state_at(unravel(point), log_density, unravel(gradient))
    return Proposal(candidate, jnp.sum(momentum**2) / 2, jnp.sum(last**2) / 2, num_steps)
