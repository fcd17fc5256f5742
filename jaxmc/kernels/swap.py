"""Swaps, for permutations and other arrangements."""

import jax
import jax.numpy as jnp

from jaxmc.base.module import PyTree
from jaxmc.core.state import Info, State
from jaxmc.kernels.discrete import SiteKernel, at, choose


class Swap(SiteKernel):
    """Metropolis moves that exchange two entries. The draws are permutations of the start.

    The two may be the same entry, so the chain is never periodic.
    `change(position, first, second, *args)` may give the change in log density from exchanging two sites.

    Example:
        >>> kernel = jaxmc.Swap(lambda order: -1.0 * abs(jnp.diff(order)).sum())
        >>> trace = jaxmc.run(kernel, np.array([[2, 0, 3, 1]]), key=jax.random.key(0), num_steps=100)
        >>> sorted(trace.draws[0, -1].tolist())
        [0, 1, 2, 3]
    """

    def update(self, state: State, sites: jax.Array, uniform: jax.Array) -> tuple[State, Info]:
        pair = choose(sites, jnp.full(2, state.position.size))
        rest = jnp.where(pair[0] == pair[1], -jnp.inf, 0)
        return self.attempt(state, pair, at(state.position, pair[::-1]), (pair[0], pair[1]), uniform[0], rest)

    def displace(self, free: PyTree, offsets: PyTree) -> PyTree:
        return at(free, jnp.argsort(jnp.arange(free.size) + free.size * offsets.ravel())).reshape(free.shape)
