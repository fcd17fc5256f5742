"""A random walk on the integers that tunes itself."""

from dataclasses import KW_ONLY
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from jaxmc.adapt.base import Adapter
from jaxmc.base import arguments
from jaxmc.base.module import Array, PyTree, static
from jaxmc.core.noise import Noise, uniforms
from jaxmc.core.state import Info, State
from jaxmc.kernels.adaptive_metropolis import DECAY
from jaxmc.kernels.chromatic import Chromatic
from jaxmc.kernels.discrete import one_array

TARGET_ACCEPTANCE = 0.4
"""Near the optimum for a random walk in one dimension."""

WIDEST = 2.0**24
"""The longest jump. Single precision holds every integer up to it."""


class Reach(NamedTuple):
    """The log of each entry's longest jump, and the count of adaptation steps: -1 once frozen."""

    log_width: Array
    count: Array


class IntegerWalk(Chromatic):
    """Metropolis moves for an array of integers with no fixed bounds, such as counts or a population size.

    Each entry jumps up or down by a uniform whole number, and each chain learns how far (Roberts and
    Rosenthal, 2009, section 3). It stops learning after the `burn_in` of `run` or the warm-up of `sample`,
    and is then exact. Return -inf from `log_density` outside the support.

    Attributes:
        num_sweeps: Moves of each entry in one step.

    Example:
        >>> poisson = lambda n: jax.scipy.stats.poisson.logpmf(n, 400.0)
        >>> kernel = jaxmc.IntegerWalk(poisson)
        >>> result = jaxmc.sample(poisson, 300, key=jax.random.key(0), kernel=kernel, progress=False)
        >>> bool(abs(result.draws.mean() - 400) < 3)
        True
    """

    _: KW_ONLY
    num_sweeps: int = static(default=1)

    decides: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.refuse_constraints()
        arguments.count("num_sweeps", self.num_sweeps)

    def real_leaves(self, position: PyTree) -> PyTree:
        one_array(self, position)
        return False

    def evaluate(self, free: PyTree) -> State:
        if not jnp.issubdtype(free.dtype, jnp.signedinteger):
            raise TypeError(f"IntegerWalk moves signed integers, but the position has dtype {free.dtype}.")
        state = super().evaluate(free)
        return state._replace(memory=Reach(jnp.ones(free.shape, state.log_density.dtype), jnp.int32(0)))

    def displace(self, free: PyTree, offsets: PyTree) -> PyTree:
        spread = jnp.sqrt(1 + abs(free).astype(offsets.dtype))  # About a Poisson count's deviation.
        return free + jnp.round(offsets * spread).astype(free.dtype)

    def draw(self, key: jax.Array, state: State) -> Noise:
        chains = state.log_density.shape
        shape = *chains, self.num_sweeps, 2, *state.position.shape[len(chains) :]
        return Noise(uniforms(key, shape, state.log_density.dtype))

    def move(self, state: State, noise: Noise) -> tuple[State, Info]:
        start, (log_width, count) = state.position, state.memory

        def sweep(position: jax.Array, numbers: jax.Array) -> tuple[jax.Array, jax.Array]:
            signed = 2 * numbers[0] - 1
            jumps = (jnp.sign(signed) * jnp.ceil(abs(signed) * jnp.exp(log_width))).astype(start.dtype)

            def update(chosen: jax.Array, carry: Any) -> Any:
                here, rates = carry
                there = jnp.where(chosen, here + jumps, here)
                before, after = jax.vmap(self.local)(jnp.stack([here, there]))
                rate = jnp.nan_to_num(jnp.exp(jnp.minimum(after - before, 0))).astype(rates.dtype)
                return jnp.where(numbers[1] < rate, there, here), jnp.where(chosen, rate, rates)

            return self.sweep(start, update, (position, jnp.zeros_like(log_width)))

        position, rates = jax.lax.scan(sweep, start, noise.own)
        pace = jnp.where(count < 0, 0, 2 * (abs(count) + 1).astype(rates.dtype) ** -DECAY)
        log_width = jnp.clip(log_width + pace * (rates.mean(0) - TARGET_ACCEPTANCE), 0, jnp.log(WIDEST))
        moved = self.evaluate(position)._replace(memory=Reach(log_width, count + (count >= 0)))
        evaluations = 2 * self.num_sweeps * self.num_colours(start) + 1
        return moved, Info(rates.mean(), (position != start).any(), False, -moved.log_density, evaluations)

    def adapter(self) -> Adapter:
        return Adapter()  # It tunes itself.

    def end_warmup(self, state: State) -> State:
        return state._replace(memory=state.memory._replace(count=0 * state.memory.count - 1))
