"""The one program that depends on the model: a few draws of a group of chains, for warm-up or for keeping."""

from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmc.adapt.warmup import explore
from jaxmc.base.module import Array
from jaxmc.core.driver import blank_info, put_rows, recorded, room
from jaxmc.core.kernel import Kernel
from jaxmc.core.stacking import Stacked, stacked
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
        thins: Whether a draw may take several steps. That is one more loop to compile.
    """

    record: Any
    version: bytes
    new: int
    capacity: int
    thins: bool = True


class Orders(NamedTuple):
    """What a chunk is to do. All of it is traced, so none of it recompiles.

    Attributes:
        words: Raw random key data, in a row for each group of chains.
        counts: The number of the first step, the number of draws, and the steps for each draw.
        offsets: Each chain's log step size, less the kernel's.
        gain: How fast the offsets adapt. With 0 the kernel is exact.
    """

    words: Array
    counts: Any
    offsets: Array
    gain: Array

    def counting(self, counts: tuple[Any, ...]) -> "Orders":
        """With these `counts`, in the dtype that was compiled for."""
        return self._replace(counts=tuple(np.array(counts).astype(np.int32)))


class Output(NamedTuple):
    """What a chunk did: the states and offsets at its end, and its last draws as a `window`.

    Leaves of `draws` are shaped (capacity, chain, ...), and have a row filled for each draw ordered. `chunk`
    itself returns both as `Stacked`.
    """

    states: State
    window: Any
    offsets: Array
    draws: Any

    def unstacked(self) -> "Output":
        """With a `Window` and `Draws`."""
        return self._replace(window=self.window.unstacked(), draws=self.draws.unstacked())


def capacity(numbers: int) -> int:
    """The most draws that a chunk holds, if one draw of its chains has so many numbers."""
    return int(np.clip(CHUNK_NUMBERS // max(numbers, 1), 8, 256))


@partial(jax.jit, static_argnums=0)
def chunk(program: Program, kernel: Kernel, states: State, orders: Orders) -> Output:
    """Carry out `orders`, for one group of chains."""

    def kept(states: State, info: Info) -> Stacked:
        return stacked(Draws(recorded(program.record, states), states.log_density, info), states.log_density)

    def write(store: Stacked, states: State, info: Info, row: jax.Array) -> Stacked:
        return put_rows(store, kept(states, info), row)

    store = room(kept(states, blank_info(kernel, states)), program.capacity)
    words, (first, num_draws, thin), offsets, gain = orders
    counts = first, num_draws, thin if program.thins else 1
    return Output(*explore(kernel, states, words[0], counts, program.new, offsets, gain, store, write))
