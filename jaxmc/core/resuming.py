"""Go on from the states of an earlier run, whose target may have changed since."""

import jax
import jax.numpy as jnp

from jaxmc.base.arguments import raw
from jaxmc.base.module import PyTree
from jaxmc.core.kernel import Kernel, is_users
from jaxmc.core.noise import chain_keys, step_key
from jaxmc.core.per_chain import each_chain
from jaxmc.core.state import State, select
from jaxmc.functions.user_code import faithfully

HANDICAP = 30.0
"""A trial step starts this far below the true log density, so that nearly any proposal is accepted."""


def resumed(kernel: Kernel, old: State, positions: PyTree) -> State:
    """The states at `positions`, with all of `old` that cannot be computed again from them.

    That is the kernel's memory, the unconstrained point, which a position may have rounded or lost, and a log
    density that is a random estimate. Other cached values are computed again, so they are never stale.
    """
    states = each_chain(type(kernel).init, kernel, positions)
    if old.unconstrained is not None and _layout(old.unconstrained) == _layout(states.unconstrained):
        same = each_chain(
            lambda own, free, x: _close(own.constrain(free)[0], x), kernel, old.unconstrained, positions
        )
        free = select(same, old.unconstrained, states.unconstrained)
        states = each_chain(type(kernel).evaluate, kernel, free)._replace(memory=states.memory)
    if _layout(old.memory) == _layout(states.memory):
        states = states._replace(memory=old.memory)
    cached = old.log_density, old.gradient
    if is_users(kernel) and _layout(cached) == _layout(fresh := (states.log_density, states.gradient)):
        log_density, gradient = select(_keeps_an_estimate(kernel, states), cached, fresh)
        states = states._replace(log_density=log_density, gradient=gradient)
    return states


@faithfully()
def _keeps_an_estimate(kernel: Kernel, states: State) -> jax.Array:
    """Whether a step leaves a log density that is not that of its position, as pseudo-marginal moves do."""
    key = step_key(jnp.zeros(2, jnp.uint32), 0)
    lowered = states._replace(log_density=states.log_density - HANDICAP)
    if kernel.ensemble:
        after, _ = kernel.step(lowered, key)
    else:
        after, _ = each_chain(type(kernel).step, kernel, lowered, chain_keys(key, states.log_density.shape))
    exact = each_chain(type(kernel).evaluate, kernel, after.free).log_density
    rounding = 64 * jnp.finfo(exact.dtype).eps * (HANDICAP + abs(exact))
    # A rejection, or a running sum of exact changes, leaves the handicap in place.
    error = jnp.minimum(abs(after.log_density - exact), abs(after.log_density + HANDICAP - exact))
    return (error > rounding).any()


def _close(first: PyTree, second: PyTree) -> jax.Array:
    def close(x: jax.Array, y: jax.Array) -> jax.Array:
        x, y = raw(x), raw(y)
        return jnp.allclose(x, y, 64 * jnp.finfo(jnp.result_type(y, jnp.float32)).eps, 0)

    return jnp.array(jax.tree.leaves(jax.tree.map(close, first, second))).all()


def _layout(tree: PyTree) -> tuple[object, ...]:
    return jax.tree.structure(tree), *((leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(tree))
