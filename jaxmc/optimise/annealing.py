"""Simulated annealing."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxmc.base import arguments
from jaxmc.base.module import PyTree
from jaxmc.core.blocks import count_blocks, in_blocks
from jaxmc.core.bridge import Times
from jaxmc.core.driver import fill
from jaxmc.core.kernel import Kernel
from jaxmc.core.noise import scramble
from jaxmc.core.run import start
from jaxmc.core.state import State, select
from jaxmc.core.target import Target

STAGES = 200
"""Temperatures on the way down. Each costs an evaluation, and offers each chain's position as its best."""

GAIN = 1.0
"""After each stage, a chain's log step size moves by this much times its error in acceptance rate."""


class Annealed(NamedTuple):
    """The best position found, with its log density, and the best of each chain."""

    position: PyTree
    log_density: jax.Array
    positions: PyTree
    log_densities: jax.Array


def anneal(
    kernel: Kernel,
    positions: PyTree,
    *,
    key: jax.Array,
    num_steps: int,
    hottest: float = 100.0,
    coldest: float = 0.01,
) -> Annealed:
    """Look for the highest point of the kernel's `log_density`, by sampling it ever colder. Works under jit.

    The temperature, which divides the log density, falls geometrically. `hottest` should be about the depth
    of the valleys between modes. Every other stage adapts the step size, for kernels that `sample` tunes.

    Args:
        kernel: The move.
        positions: The starts, with a leading chain axis.

    Example:
        >>> kernel = jaxmc.RandomWalk(lambda x: 10 * jnp.cos(6 * (x - 3)) - (x - 3) ** 2, step_size=1.0)
        >>> best = jaxmc.anneal(kernel, np.zeros(16), key=jax.random.key(0), num_steps=1000)
        >>> round(float(best.position), 1)
        3.0

    References:
        Kirkpatrick, Gelatt and Vecchi (1983), Optimization by simulated annealing.
    """
    hottest = arguments.real_array("hottest", hottest, 0, positive=True)
    coldest = arguments.real_array("coldest", coldest, 0, positive=True)
    powers = 1 / jnp.geomspace(hottest, coldest, min(arguments.count("num_steps", num_steps), STAGES))
    kernel, states, tried = start(kernel, positions, None)
    apart = tried.fixed_cost and not kernel.ensemble  # As in `run`.
    count = count_blocks(len(states.log_density)) if apart else 1
    common = kernel, arguments.key_words(key), powers
    return _highest(*in_blocks(_anneal, (num_steps, tried.version), common, states, count))


@jax.jit
def _highest(positions: PyTree, values: jax.Array) -> Annealed:
    position, value = jax.tree.map(lambda leaf: leaf[values.argmax()], (positions, values))
    return Annealed(position, value, positions, values)


def _anneal(
    fixed: tuple[int, bytes], common: Any, states: State, block: jax.Array
) -> tuple[PyTree, jax.Array]:
    """Each chain's best position, and its log density."""
    (num_steps, _), (kernel, words, powers) = fixed, common
    log_densities = jax.vmap(Target(kernel.log_density, args=kernel.args).free_log_density)
    length, spare = divmod(num_steps, len(powers))
    words = scramble(words, block)

    def better(best: Any, positions: PyTree, values: jax.Array) -> Any:
        return select(values > best[1], (positions, values.astype(best[1].dtype)), best)

    def stage(index: jax.Array, carry: Any) -> Any:
        states, offsets, best = carry
        power = powers[index]
        target = Target(Times(kernel.log_density, power), args=kernel.args, constraints=kernel.constraints)
        cooled = kernel.aimed(target, lambda change: Times(change, power))
        states = jax.vmap(cooled.evaluate)(states.free)._replace(memory=states.memory)
        if kernel.exact:  # That evaluation is enough to rank the positions.
            values = states.log_density - jax.vmap(target.constrain)(states.free)[1]
            best = better(best, states.position, values / power.astype(values.dtype))
        else:
            best = better(best, states.position, log_densities(states.position))
        counts = index * (length + 1), 1, length + (index < spare)
        # Adapted steps only polish a mode. So every other stage takes the kernel's own, which may leave it.
        adapting = (len(powers) - index) % 2 == 1
        states, _, adapted = fill(cooled, states, words, counts, offsets=adapting * offsets, gain=GAIN)
        return states, jnp.where(adapting, adapted, offsets), best

    offsets = jnp.zeros(len(states.log_density), jnp.float32)
    best = states.position, jnp.full_like(states.log_density, -jnp.inf)
    states, _, (positions, _) = jax.lax.fori_loop(0, len(powers), stage, (states, offsets, best))
    return better((positions, log_densities(positions)), states.position, log_densities(states.position))
