"""The loop that steps many chains together."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc.base.arrays import sharded_axes, varying_over
from jaxmc.base.module import PyTree, Scalar
from jaxmc.core.kernel import Kernel, draw_step, overrides_step, take_step
from jaxmc.core.noise import Noise, step_key
from jaxmc.core.per_chain import each_chain
from jaxmc.core.scaled import ScaledKernel
from jaxmc.core.searching import SearchingKernel
from jaxmc.core.state import Info, State, averaged, empty_info, merged, own_fields, select, typed
from jaxmc.functions.user_code import call, faithfully


def fill(
    kernel: Kernel,
    states: State,
    words: jax.Array,
    counts: Any,
    store: PyTree = None,
    write: Callable[[PyTree, State, Info, jax.Array], PyTree] = lambda store, *_: store,
    offsets: jax.Array | None = None,
    gain: Scalar = 0.0,
) -> tuple[State, PyTree, Any]:
    """Make draws with every chain, and return the states, `store` and `offsets` at the end.

    A step's noise depends only on `words` and its number, so how a run is thinned or cut does not change it.

    Args:
        counts: The number of the first step, the number of draws, and the steps for each draw.
        write: `write(store, states, info, row)` keeps a draw. `row` may differ between chains: see
            `put_rows`.
        offsets: Each chain's log step size, less the kernel's. After a draw it moves by `gain` times the
            error in the acceptance rate.
    """
    first, num_draws, thin = counts
    if isinstance(kernel, SearchingKernel) and not overrides_step(kernel):
        return _fill_unevenly(kernel, states, words, counts, store, write, offsets, gain)

    def draw(row: jax.Array, carry: Any) -> Any:
        states, store, offsets = carry
        states, info = advance(kernel, states, words, first + row * thin, thin, offsets)
        return states, write(store, states, info, row), _adapted(kernel, offsets, gain, info)

    return jax.lax.fori_loop(0, num_draws, draw, (states, store, offsets))


def advance(
    kernel: Kernel,
    states: State,
    words: jax.Array,
    first: Scalar,
    num_steps: Scalar,
    offsets: Any = None,
) -> tuple[State, Info]:
    """Take `num_steps` steps, numbered from `first`, with all chains in lockstep, and merge their infos."""

    def move(shared: PyTree, kernel: Kernel, state: State, own: PyTree, offset: Any) -> tuple[State, Info]:
        state, info = take_step(_scaled(kernel, offset), state, Noise(own, shared))
        return state, typed(info, state).with_fields(**jax.tree.map(jnp.asarray, own_fields(info)))

    def step(index: Scalar, carry: tuple[State, Info]) -> tuple[State, Info]:
        (states, total), key = carry, step_key(words, first + index)
        if kernel.ensemble:
            states, info = kernel.step(states, key)
        else:
            own, shared = draw_step(kernel, key, states)
            states, info = each_chain(partial(move, shared), kernel, states, own, offsets)
        return states, merged(total, info)

    states, total = jax.lax.fori_loop(0, num_steps, step, (states, blank_info(kernel, states)))
    return states, averaged(total, num_steps)


def blank_info(kernel: Kernel, states: State) -> Info:
    """The info of no steps, with room for the kernel's own fields."""
    if not kernel.may_add_fields:
        return empty_info(states)

    @faithfully()
    def fields(kernel: Kernel, states: State) -> PyTree:
        return own_fields(kernel.step(states, jax.random.key(0, impl="threefry2x32"))[1])

    shapes = jax.eval_shape(fields if kernel.ensemble else partial(each_chain, fields), kernel, states)
    zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
    return empty_info(states).with_fields(**varying_over(zeros, sharded_axes(states.log_density)))


def put_rows(store: PyTree, values: PyTree, row: jax.Array, axis: int = 0) -> PyTree:
    """Write (chain, ...) at a `row` of `axis`, 0 or 1. If each chain has its own row, -1 writes nothing."""

    def put(rows: jax.Array, value: jax.Array) -> jax.Array:
        if not jnp.ndim(row):
            return jax.lax.dynamic_update_index_in_dim(rows, value, row, axis)
        place = jnp.where(row < 0, rows.shape[axis], row), jnp.arange(len(row))
        return rows.at[place[::-1] if axis else place].set(value, mode="drop", unique_indices=True)

    return jax.tree.map(put, store, values)


def room(values: PyTree, num_rows: int, axis: int = 0) -> PyTree:
    """An empty store for `put_rows`."""
    return jax.tree.map(
        lambda leaf: jnp.expand_dims(jnp.zeros_like(leaf), axis).repeat(num_rows, axis), values
    )


def recorded(record: Callable[[PyTree], PyTree] | None, states: State) -> PyTree:
    """What is kept of each chain's position."""
    return states.position if record is None else jax.vmap(partial(call, record))(states.position)


def _fill_unevenly(
    kernel: SearchingKernel,
    states: State,
    words: Any,
    counts: Any,
    store: Any,
    write: Any,
    offsets: Any,
    gain: Any,
) -> tuple[State, PyTree, Any]:
    """Each pass is one evaluation for every chain, and those that have ended a step soon begin the next."""
    first, num_draws, thin = counts
    own, nothing = kernel.draw(step_key(words, 0), states).own, empty_info(states)

    def each(method: str, offsets: Any, *inputs: Any) -> Any:
        def one(kernel: Kernel, offset: Any, *given: Any) -> Any:
            return getattr(_scaled(kernel, offset), method)(*given)

        return each_chain(one, kernel, offsets, *inputs)

    def words_after(taken: jax.Array) -> jax.Array:
        return own.at[:, 1].add((first + taken).astype(jnp.uint32))

    def stretch(carry: Any) -> Any:
        taken, searches, numbers, total, (states, store, offsets) = carry
        active, now = taken < num_draws * thin, words_after(taken)
        searches = select(
            searches.done & active, each("start", offsets, states, numbers, searches.scratch), searches
        )

        def tick(carry: Any) -> Any:
            searches = each("tick", offsets, *carry[:2])
            idle = carry[2] + (searches.done & active).sum().astype(jnp.float32)
            return searches, each("next_numbers", offsets, searches, now), idle

        searches, *_ = jax.lax.while_loop(
            lambda carry: (carry[2] < kernel.patience * len(active)) & ~carry[0].done.all(),
            tick,
            (searches, each("next_numbers", offsets, searches, now), jnp.float32(0)),
        )
        ended = searches.done & active
        taken += ended
        states, total = select(
            ended, (each("finish", offsets, searches), merged(total, searches.info)), (states, total)
        )
        kept, info = ended & (taken % thin == 0), averaged(total, thin)
        store = write(store, states, info, jnp.where(kept, taken // thin - 1, -1))
        results = states, store, select(kept, _adapted(kernel, offsets, gain, info), offsets)
        numbers = each("first_numbers", None, states, words_after(taken))
        return taken, searches, numbers, select(kept, nothing, total), results

    taken = nothing.num_evaluations
    numbers = each("first_numbers", None, states, words_after(taken))
    searches = each("start", None, states, numbers)._replace(done=~nothing.accepted)
    start = taken, searches, numbers, nothing, (states, store, offsets)
    return jax.lax.while_loop(lambda carry: (carry[0] < num_draws * thin).any(), stretch, start)[-1]


def takes_offsets(kernel: Any) -> bool:
    """Whether each chain can adapt a step size of its own."""
    return isinstance(kernel, ScaledKernel) and kernel.exact


def _scaled(kernel: Any, offset: Any) -> Any:
    if offset is None or not takes_offsets(kernel):
        return kernel
    return kernel.replace(step_size=kernel.step_size * jnp.exp(offset))


def _adapted(kernel: Any, offsets: Any, gain: Scalar, info: Info) -> Any:
    if offsets is None or not takes_offsets(kernel):
        return offsets
    return offsets + jnp.asarray(gain, offsets.dtype) * (
        info.acceptance_rate.astype(offsets.dtype) - kernel.target_acceptance
    )
