"""The one compiled program behind `sample`: a few draws of a group of chains, for warm-up or for keeping."""

from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxmc.base.arguments import tree_size
from jaxmc.base.module import PyTree
from jaxmc.core.composite import Composite
from jaxmc.core.driver import fill, put_rows, recorded, room
from jaxmc.core.kernel import Kernel
from jaxmc.core.state import Info, State, empty_info

WINDOW = 8
"""The most draws in a chunk of warm-up."""

WATCHED = 128
"""About the most chains of a group whose positions and gradients are fetched for tuning."""

CHUNK_NUMBERS = 2**17
"""A chunk of sampling holds about this many numbers: enough to hide the cost of a call."""


class Draws(NamedTuple):
    """What is kept of each draw."""

    values: PyTree
    log_density: Any
    info: Info


class Program(NamedTuple):
    """What a chunk is compiled for, besides shapes. `version` is from `trial`, and only keys the cache."""

    record: Any
    version: bytes


class Orders(NamedTuple):
    """What a chunk is to do. All of it is traced, so none of it recompiles.

    Attributes:
        words: The group's source of noise, as one row.
        counts: The number of the first step, the number of draws, and the steps for each draw.
        offsets: Each chain's log step size, less the kernel's.
        gain: How fast the offsets adapt. With 0 the kernel is exact.
    """

    words: Any
    counts: Any
    offsets: Any
    gain: Any


class Output(NamedTuple):
    """What a chunk did. Only the first rows, one for each draw ordered, are filled.

    Attributes:
        draws: Leaves are shaped (`capacity`, chain, ...).
        watched: The flat free positions and the gradients, or None, shaped (`WINDOW`, chain, coordinate).
            Then the memory of a kernel that has parts, or None.
        offsets: Their values at the end.
    """

    draws: Draws
    watched: Any
    offsets: Any


def watched_slice(num_chains: int) -> slice:
    """The chains of a group that tuning sees, spread over its superchains."""
    return slice(None, None, max(num_chains // WATCHED, 1))


def capacity(states: State, num_groups: int = 1) -> int:
    """The most draws that a chunk holds of each group of these chains."""
    numbers = tree_size(states.position) // num_groups
    return int(np.clip(CHUNK_NUMBERS // numbers, WINDOW, 256))


@partial(jax.jit, static_argnums=3)
def chunk(kernel: Kernel, states: State, orders: Orders, program: Program) -> tuple[State, Output]:
    """Carry out `orders`."""
    some = watched_slice(len(states.log_density))

    def observe(states: State, info: Info) -> tuple[Draws, Any]:
        flatten = jax.vmap(lambda tree: ravel_pytree(tree)[0])
        watched = (
            *(x if x is None else flatten(x) for x in (states.free, states.gradient)),
            states.memory if isinstance(kernel, Composite) else None,
        )
        draws = Draws(recorded(program.record, states), states.log_density, info)
        return draws, jax.tree.map(lambda x: x[some], watched)

    def write(store: Any, states: State, info: Info, row: jax.Array) -> Any:
        draws, watched = observe(states, info)
        return put_rows(store[0], draws, row), put_rows(store[1], watched, row[some] if row.ndim else row)

    draws, watched = observe(states, empty_info(states))
    store = room(draws, capacity(states)), room(watched, WINDOW)
    states, (draws, watched), offsets = fill(
        kernel, states, orders.words[0], orders.counts, store, write, orders.offsets, orders.gain
    )
    return states, Output(draws, watched, offsets)
