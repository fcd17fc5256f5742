"""The one program that depends on the model: a few draws of a group of chains, for warm-up or for keeping."""

from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmc.adapt.base import Window
from jaxmc.adapt.warmup import explore
from jaxmc.base.module import Array
from jaxmc.core.driver import blank_info, put_rows, recorded, room
from jaxmc.core.kernel import Kernel
from jaxmc.core.state import Info, State
from jaxmc.results.verdict import Draws

CHUNK_NUMBERS = 2**17
"""A chunk of sampling holds about this many numbers: enough to hide the cost of a call."""


class Program(NamedTuple):
    """What a chunk is compiled for, besides shapes.

    Attributes:
        version: From `trial`. It only keys the cache.
        new: The draws in a window of warm-up.
        capacity: The most draws that a chunk keeps.
    """

    record: Any
    version: bytes
    new: int
    capacity: int


class Orders(NamedTuple):
    """What a chunk is to do. All of it is traced, so none of it recompiles.

    Attributes:
        words: The source of noise, in a row for each group of chains.
        counts: The number of the first step, the number of draws, and the steps for each draw.
        offsets: Each chain's log step size, less the kernel's.
        gain: How fast the offsets adapt. With 0 the kernel is exact.
    """

    words: Array
    counts: Array
    offsets: Array
    gain: Array


class Output(NamedTuple):
    """What a chunk did: the states and offsets at its end, and its last draws as a `window`.

    Leaves of `draws` are shaped (capacity, chain, ...), and have a row filled for each draw ordered.
    """

    states: State
    window: Window
    offsets: Array
    draws: Any


def capacity(numbers: int) -> int:
    """The most draws that a chunk holds, if one draw of its chains has so many numbers."""
    return int(np.clip(CHUNK_NUMBERS // max(numbers, 1), 8, 256))


@partial(jax.jit, static_argnums=0)
def chunk(program: Program, kernel: Kernel, states: State, orders: Orders) -> Output:
    """Carry out `orders`, for one group of chains."""

    def kept(states: State, info: Info) -> Draws:
        return Draws(recorded(program.record, states), states.log_density, info)

    def write(store: Draws, states: State, info: Info, row: jax.Array) -> Draws:
        return put_rows(store, kept(states, info), row)

    store = room(kept(states, blank_info(kernel, states)), program.capacity)
    words, counts, offsets, gain = orders
    return Output(*explore(kernel, states, words[0], counts, program.new, offsets, gain, store, write))
