"""The loop that steps many chains together."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc.core.kernel import Kernel
from jaxmc.core.module import PyTree, Scalar
from jaxmc.core.noise import Noise, step_key
from jaxmc.core.state import Info, State


def advance(
    kernel: Kernel,
    states: State,
    words: jax.Array,
    first: Scalar,
    num_steps: Scalar,
    step_factors: jax.Array | None = None,
) -> tuple[State, Info]:
    """Take `num_steps` steps with every chain, and merge their infos.

    Steps are numbered from `first`, and each one's noise depends only on `words` and its number. So how a
    run is thinned or cut into pieces does not change it. `step_factors` scales each chain's step size.
    """

    def move(state: State, noise: Noise, factor: Any) -> tuple[State, Info]:
        scaled: Any = kernel
        if factor is not None:
            scaled = scaled.replace(step_size=scaled.step_size * factor)
        state, info = scaled.move(state, noise)
        return state, jax.tree.map(lambda leaf, like: jnp.asarray(leaf, like.dtype), info, empty_info(state))

    def step(index: Scalar, carry: tuple[State, Info]) -> tuple[State, Info]:
        states, total = carry
        noise = kernel.draw(step_key(words, first + index), states)
        states, info = jax.vmap(move, (0, Noise(0, None), 0))(states, noise, step_factors)
        return states, Info(
            total.acceptance_rate + info.acceptance_rate,
            total.accepted | info.accepted,
            total.diverging | info.diverging,
            info.energy,
            total.num_evaluations + info.num_evaluations,
        )

    states, total = jax.lax.fori_loop(0, num_steps, step, (states, empty_info(states)))
    rate = total.acceptance_rate
    return states, total._replace(acceptance_rate=rate / jnp.asarray(num_steps, rate.dtype))


def empty_info(states: State) -> Info:
    """The info of no steps at all."""
    zero = jnp.zeros_like(states.log_density)
    return Info(zero, zero.astype(bool), zero.astype(bool), zero, zero.astype(jnp.int32))


def recorded(record: Callable[[PyTree], PyTree] | None, states: State) -> PyTree:
    """What is kept of each chain's position."""
    return states.position if record is None else jax.vmap(record)(states.position)
