"""`warmup`: a loop of windows of draws, each followed by the controller's review."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc.adapt import controller
from jaxmc.adapt.base import Adapter
from jaxmc.adapt.controller import Schedule
from jaxmc.adapt.parts import adapter_of
from jaxmc.base import arguments
from jaxmc.base.arrays import cast_like, sharded_axes, sharded_like, varying_over
from jaxmc.base.module import Array, PyTree
from jaxmc.base.refusal import undifferentiable
from jaxmc.core.composite import with_target
from jaxmc.core.driver import fill, put_rows, room
from jaxmc.core.kernel import Kernel
from jaxmc.core.noise import for_each_shard, scramble
from jaxmc.core.per_chain import differs_by_chain
from jaxmc.core.run import start
from jaxmc.core.stacking import Stacked, stacked
from jaxmc.core.state import Info, State, empty_info
from jaxmc.functions.precision import entry
from jaxmc.functions.user_code import faithfully

_NO_DERIVATIVE = (
    "warmup has no derivative. Give it only parameters that have been through jax.lax.stop_gradient, and put "
    "the others back with kernel.replace(args=...)."
)


def warmup(
    kernel: Kernel, positions: PyTree, *, key: jax.Array, num_steps: int = 200, axis_name: Any = None
) -> tuple[Kernel, State]:
    """Tune `kernel` from all chains together. Return it, and states for `run`. Works under jit and vmap.

    The step size, the metric, HMC's trajectories, the parts of a composition and the ladder of tempering are
    tuned, as by `sample`. A chain that is left where there is no mass is restarted from another. Nothing is
    checked, so use `rhat` on the draws that follow.

    Args:
        positions: The starts, with a leading chain axis on every leaf, or the `state` of an earlier run.
        num_steps: The steps of each chain.
        axis_name: Under `shard_map`, the axis that the chains are spread over. All shards get one kernel.

    Example:
        >>> kernel = jaxmc.MALA(lambda x: -0.5 * (x / 100) ** 2)
        >>> kernel, state = jaxmc.warmup(kernel, np.zeros(16), key=jax.random.key(0))
        >>> draws = jaxmc.run(kernel, state, key=jax.random.key(1), num_steps=500).draws
        >>> round(float(draws.std()), -2)
        100.0
    """
    words, num_steps = arguments.key_words(key), arguments.count("num_steps", num_steps)
    with entry():
        moves, states, tried = start(kernel, positions, None)
        adapter = adapter_of(moves, states)
        if arguments.is_traced((moves, states)):
            moves, states = undifferentiable(_NO_DERIVATIVE, (moves, states))
        tune = partial(_warmup, num_steps, axis_name, tried.version)
        tuned, states = sharded_like(states.log_density, tune, (False, True))(adapter, moves, states, words)
        if not tried.fixed_cost:
            jax.block_until_ready(states)  # So that an exception in a black box is raised here.
    return kernel if tuned is None else with_target(tuned, kernel), states


def explore(
    kernel: Kernel,
    states: State,
    words: Array,
    counts: Any,
    new: int,
    offsets: Array,
    gain: Array,
    store: PyTree = None,
    write: Callable[[PyTree, State, Info, Array], PyTree] = lambda store, *_: store,
) -> tuple[State, Stacked, Array, PyTree]:
    """`fill`, which also returns the last `new` draws as a stacked `Window`."""

    def seen(states: State, info: Info) -> Stacked:
        return stacked(controller.seen(kernel, states, info), states.log_density)

    def write_both(both: PyTree, states: State, info: Info, row: Array) -> PyTree:
        place = jnp.maximum(row + new - counts[1], 0)
        place = jnp.where(row < 0, -1, place) if jnp.ndim(row) else place
        return put_rows(both[0], seen(states, info), place), write(both[1], states, info, row)

    both = room(seen(states, empty_info(states)), new), store
    states, (window, store), offsets = fill(kernel, states, words, counts, both, write_both, offsets, gain)
    return states, window, offsets, store


@partial(jax.jit, static_argnums=(0, 1, 2))
@faithfully()
def _warmup(
    num_steps: int,
    axis_name: Any,
    version: bytes,
    adapter: Adapter,
    kernel: Kernel,
    states: State,
    words: Array,
) -> tuple[Kernel | None, State]:
    # A stream apart from those of `run`, which may be given the same key.
    words, count = scramble(for_each_shard(words, states.log_density), 2**31 - 1), len(states.log_density)
    if type(adapter) is Adapter or num_steps < controller.draws_in_window(count, 0):
        return None, kernel.end_warmup(fill(kernel, states, words, (0, 1, num_steps))[0])
    apart = sharded_axes(states.log_density) - set(jax.tree.leaves(axis_name))

    def gathered(tree: PyTree, axis: int = 0) -> PyTree:
        if axis_name is None:
            return tree
        return jax.lax.all_gather(tree, axis_name, axis=axis, tiled=True, to="invarying")

    def own(tree: PyTree) -> PyTree:
        if axis_name is None:
            return tree
        first = count * jax.lax.axis_index(axis_name)
        return jax.tree.map(lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, first, count), tree)

    everyone = gathered(states)
    new, like = (
        controller.draws_in_window(len(everyone.log_density), num_steps),
        room(controller.seen(kernel, everyone, empty_info(everyone)), 1),
    )
    # Under vmap, fits stay in step unless they thin. Moves with gradients seldom need to.
    options = {
        "may_thin": not kernel.uses_gradient,
        "may_grow": False,
        "num_steps": num_steps,
        "one_target": not differs_by_chain(kernel),
    }
    schedule = Schedule.of(
        adapter, like, len(everyone.log_density), new, min(num_steps // 2, controller.MOST_HISTORY), **options
    )

    def advance(carry: Any) -> Any:
        steps, states, learned = carry
        tuned, (num_draws, thin) = (
            adapter.apply(learned.tuning, kernel),
            controller.next_counts(schedule, learned.course, steps),
        )
        offsets, gain = own(learned.records.offsets), learned.course.gain
        states, window, offsets, _ = explore(
            tuned, states, words, (steps, num_draws, thin), new, offsets, gain
        )
        steps += num_draws * thin
        given = gathered(states), gathered(window.unstacked(), 1), gathered(offsets)
        learned, states = controller.review(schedule, learned, tuned, *given, steps)
        return cast_like(carry, (steps, own(states), learned))

    # Under shard_map, what is learned differs along the axes over which it is not pooled.
    first = jnp.int32(0), states, jax.tree.map(jnp.asarray, controller.begin(schedule, kernel, everyone))
    _, states, learned = jax.lax.while_loop(
        lambda carry: carry[0] < num_steps, advance, varying_over(first, apart)
    )
    tuned = adapter.finish(learned.tuning, kernel)
    return with_target(tuned, None), tuned.end_warmup(states)
