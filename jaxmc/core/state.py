"""What a kernel carries from step to step, and what it reports about a step."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxmc.base.module import Array, PyTree


class State(NamedTuple):
    """Where a chain is, with the values that the next step would otherwise compute again.

    Attributes:
        position: The point, on the user's scale.
        log_density: The log density there, plus the log Jacobian of any constraints.
        gradient: Its gradient in the free position, or None if the kernel uses none.
        unconstrained: The point on the real line, or None if there are no constraints.
        memory: What else the kernel keeps, such as tempering's hotter replicas. Usually None.
    """

    position: PyTree
    log_density: Array
    gradient: PyTree = None
    unconstrained: PyTree = None
    memory: PyTree = None

    @property
    def free(self) -> PyTree:
        """The point in the coordinates that kernels move in."""
        return self.position if self.unconstrained is None else self.unconstrained


class Info(NamedTuple):
    """What happened in a step. Under thinning it covers all the steps since the last kept draw.

    Attributes:
        acceptance_rate: The probability of accepting the proposal (the mean, under thinning).
        accepted: Whether the chain moved.
        diverging: Whether the integrator blew up.
        energy: Minus the log density of the new state, plus its kinetic energy where there is one.
        num_evaluations: How often the log density was evaluated.
    """

    acceptance_rate: Array
    accepted: Array
    diverging: Array
    energy: Array
    num_evaluations: Array


def empty_info(states: State) -> Info:
    """The info of no steps at all."""
    zero = jnp.zeros_like(states.log_density)
    return Info(zero, zero.astype(bool), zero.astype(bool), zero, zero.astype(jnp.int32))


def typed(info: Info, state: State) -> Info:
    """`info` as arrays of the usual types, however a kernel wrote it."""
    return jax.tree.map(lambda leaf, like: jnp.asarray(leaf, like.dtype), info, empty_info(state))


def merged(total: Info, info: Info) -> Info:
    """Add a step to a total. Acceptance rates are summed, until `averaged`."""
    return Info(
        total.acceptance_rate + info.acceptance_rate,
        total.accepted | info.accepted,
        total.diverging | info.diverging,
        info.energy,
        total.num_evaluations + info.num_evaluations,
    )


def averaged(total: Info, num_steps: Array) -> Info:
    """The info of `num_steps` merged steps."""
    rate = total.acceptance_rate
    return total._replace(acceptance_rate=rate / jnp.asarray(num_steps, rate.dtype))


def select(flag: Array, new: PyTree, old: PyTree) -> PyTree:
    """`new` where `flag`, which may have a chain axis, and `old` elsewhere. Shared leaves are not copied."""

    def choose(new: Array, old: Array) -> Array:
        if new is old:
            return old
        return jnp.where(jnp.expand_dims(flag, range(jnp.ndim(flag), jnp.ndim(old))), new, old)

    return jax.tree.map(choose, new, old)
