"""`warmup`: a scan of a kernel's step and its adapter's."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.adapt.base import Adapter, Phase
from jaxmc.adapt.parts import adapter_of
from jaxmc.adapt.step_size import target_acceptance
from jaxmc.adapt.stragglers import restarted, typical
from jaxmc.base import arguments
from jaxmc.base.module import Array, PyTree
from jaxmc.base.refusal import undifferentiable
from jaxmc.core.composite import unaimed
from jaxmc.core.driver import advance
from jaxmc.core.kernel import Kernel
from jaxmc.core.noise import for_each_shard, scramble, sharded_axes
from jaxmc.core.run import makes_decisions, start
from jaxmc.core.state import State
from jaxmc.functions.precision import entry
from jaxmc.functions.user_code import faithfully

LAST_REFIT, GROWTH, MOST_WINDOWS = 0.85, 1.3, 12
"""Windows that each grow by this factor fill this share of warm-up. The rest tunes to the last metric."""

RESTART_FROM = 0.3
"""Chains have this share of warm-up to find a mode of their own, before any that trail are restarted."""

STEPS_RANGE = 1.3, 512
"""The limit on evaluations in a move grows over warm-up. Long trajectories are wasted on a poor metric."""

_NO_DERIVATIVE = (
    "warmup has no derivative. Give it only parameters that have been through jax.lax.stop_gradient, and put "
    "the others back with kernel.replace(args=...)."
)


def warmup(
    kernel: Kernel, positions: PyTree, *, key: jax.Array, num_steps: int = 200, axis_name: Any = None
) -> tuple[Kernel, State]:
    """Tune `kernel` from all chains together. Return it, and states for `run`. Works under jit and vmap.

    The step size, the metric, HMC's trajectories, the parts of a composition and the ladder of tempering are
    tuned. A chain that is left where there is no mass is restarted from another. Nothing is checked, so use
    `rhat` on the draws that follow.

    Args:
        positions: The starts, with a leading chain axis on every leaf, or the `state` of an earlier run.
        num_steps: The steps of each chain.
        axis_name: Under `shard_map`, the axis that the chains are spread over. All shards get one kernel.
    """
    words, num_steps = arguments.key_words(key), arguments.count("num_steps", num_steps)
    with entry():
        moves, states, tried = start(kernel, positions, None)
        adapter = adapter_of(moves)
        if kernel.adapter() is None and type(adapter) is not Adapter and not makes_decisions(moves, states):
            adapter = Adapter()
        moves, states = (
            undifferentiable(_NO_DERIVATIVE, (moves, states))
            if arguments.is_traced((moves, states))
            else (moves, states)
        )
        tuned, states = _warmup(adapter, moves, states, words, num_steps, axis_name, tried.version)
        if not tried.fixed_cost:
            jax.block_until_ready(states)  # So that an exception in a black box is raised here.
    if type(adapter) is Adapter:
        return kernel, states
    return tuned.replace(
        log_density=kernel.log_density, args=kernel.args, constraints=kernel.constraints
    ), states


def most_steps(progress: Array) -> Array:
    """The limit on the mean number of evaluations in a move."""
    return STEPS_RANGE[0] * (STEPS_RANGE[1] / STEPS_RANGE[0]) ** (progress**2)


def _schedule(num_steps: int, axis_name: Any) -> Phase:
    lengths = GROWTH ** np.arange(np.clip(num_steps // 8, 1, MOST_WINDOWS))
    ends = np.round(np.cumsum(lengths) / lengths.sum() * LAST_REFIT * num_steps)
    done = np.arange(1, num_steps + 1)
    progress = (done / num_steps).astype(np.float32)
    return Phase(progress, np.isin(done, ends), most_steps(progress), axis_name)


@partial(jax.jit, static_argnums=(4, 5, 6))
@faithfully()
def _warmup(
    adapter: Adapter,
    kernel: Kernel,
    states: State,
    words: jax.Array,
    num_steps: int,
    axis_name: Any,
    version: bytes,
) -> tuple[Kernel, State]:
    phases = _schedule(num_steps, axis_name)
    # A stream apart from those of `run`, which may be given the same key.
    words = scramble(for_each_shard(words, states.log_density), 2**31 - 1)

    apart = sharded_axes(states.log_density) - set(jax.tree.leaves(axis_name))

    def own(tuning: PyTree) -> PyTree:
        """Under shard_map, what is learned differs along the axes over which it is not pooled."""
        return jax.tree.map(lambda x: jax.lax.pcast(x, tuple(apart - sharded_axes(x)), to="varying"), tuning)

    def step(carry: Any, given: tuple[Array, Phase]) -> Any:
        (states, tuning, offsets), (index, phase) = carry, given
        tuned = adapter.apply(tuning, kernel)
        states, info = advance(tuned, states, words, index, 1, offsets)
        # A chain that trails the others is somewhere else, so it adapts a step size of its own.
        change = (info.acceptance_rate - min(target_acceptance(kernel), 0.7)).astype(offsets.dtype)
        offsets = jnp.where(typical(states, phase), 0, jnp.clip(offsets + 1.5 * change, -30, 10))
        tuning = own(adapter.update(tuning, tuned, states, info, phase))
        if tuning is not None:
            states = jax.lax.cond(
                phase.refit & (phase.progress > RESTART_FROM), restarted, lambda x: x, states
            )
        return (states, tuning, offsets), None

    tuning = own(adapter.init(kernel, states, jax.tree.map(lambda leaf: leaf[0], phases)))
    first = states, tuning, jnp.zeros_like(states.log_density)
    (states, tuning, _), _ = jax.lax.scan(step, first, (np.arange(num_steps), phases))
    tuned = adapter.apply(tuning, kernel)
    return tuned.replace(args=(), constraints=None, log_density=unaimed), tuned.end_warmup(states)
