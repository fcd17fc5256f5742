"""The leapfrog integrator."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jaxmc.base.module import Scalar
from jaxmc.core.metropolis import Proposal
from jaxmc.core.scaled import ScaledKernel
from jaxmc.core.state import State


def integrate(
    kernel: ScaledKernel,
    state: State,
    momentum: Any,
    kick: Scalar,
    drift: Scalar,
    num_steps: Scalar,
    push: Callable[[Any, jax.Array], Any] = jnp.add,
    velocity: Callable[[Any], jax.Array] = lambda momentum: momentum,
) -> tuple[State, Any]:
    """Repeat kick, drift, kick from `state`. `momentum` is in the metric's whitened coordinates.

    The map is reversible and keeps volume for any sizes `kick` and `drift`. The usual ones, for a step h,
    are h / 2 and h. Dynamics other than Newton's give their own `push` by an impulse, and `velocity`.
    """
    metric = kernel.metric
    point, unravel = ravel_pytree(state.free)
    kick, drift = jnp.asarray(kick, point.dtype), jnp.asarray(drift, point.dtype)

    def advance(index: Scalar, carry: Any) -> Any:
        point, momentum, _, gradient = carry
        # The kick that ends one step and the kick that begins the next are one.
        momentum = push(momentum, jnp.where(index == 0, kick, 2 * kick) * metric.transpose(gradient))
        point += drift * metric.apply(velocity(momentum))
        log_density, gradient = kernel.value_and_gradient(unravel(point))
        return point, momentum, log_density, ravel_pytree(gradient)[0]

    start = point, momentum, state.log_density, ravel_pytree(state.gradient)[0]
    point, momentum, log_density, gradient = jax.lax.fori_loop(0, num_steps, advance, start)
    candidate = kernel.state_at(unravel(point), log_density, unravel(gradient))
    return candidate, push(momentum, kick * metric.transpose(gradient))


def leapfrog(
    kernel: ScaledKernel, state: State, momentum: jax.Array, kick: Scalar, drift: Scalar, num_steps: Scalar
) -> Proposal:
    """`integrate`, as a proposal."""
    candidate, last = integrate(kernel, state, momentum, kick, drift, num_steps)
    return Proposal(candidate, jnp.sum(momentum**2) / 2, jnp.sum(last**2) / 2, num_steps)
