"""Where the engine runs. On a CPU, groups of chains share out the cores, and NumPy does the steering."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxmc.base.host import in_this_context, outermost_jit
from jaxmc.base.limits import num_cores
from jaxmc.base.module import PyTree
from jaxmc.core.kernel import Kernel
from jaxmc.core.state import State
from jaxmc.results.verdict import Draws
from jaxmc.sampling.chunk import Orders, Output, Program, chunk
from jaxmc.sampling.store import Store

THREADED_SECONDS = 2e-3
"""Shorter windows of warm-up lose more by waking threads than they gain. The draws are the same."""

_chunk = outermost_jit(chunk.__wrapped__, num_static=1)  # type: ignore[attr-defined]


class Backend:
    """One CPU device.

    Attributes:
        num_groups: The groups of chains that it needs, or None for any number.
        compiles: Whether `call` compiles, so that each new shape has a cost.
    """

    num_groups: int | None = None
    compiles = False

    def __init__(self) -> None:
        self._cores, self._closed, self._window_seconds = num_cores(), False, 0.0
        self._pool = ThreadPoolExecutor(max(self._cores, 2))

    def close(self) -> None:
        """Stop the threads once their chunks end."""
        self._closed = True
        self._pool.shutdown(cancel_futures=True)

    def call(self, function: Callable[..., PyTree], *inputs: PyTree) -> PyTree:
        """A pure function that does not depend on the model. On NumPy's arrays it needs no compilation."""
        return function(*inputs)

    def fetch(self, tree: PyTree) -> PyTree:
        """As NumPy's arrays."""
        return tree

    def place(self, args: PyTree) -> PyTree:
        """The data, where chunks need them."""
        return jax.device_put(args)

    def agree(self, value: float) -> Any:
        """The least, over all processes, of a number that came from a clock or a limit on memory."""
        return value

    def share(self, data: bytes) -> bytes:
        """The first process's."""
        return data

    def in_background(self, work: Callable[..., Any], *inputs: Any) -> Future[Any]:
        """Start work on another thread."""
        return self._pool.submit(in_this_context(partial(work, *inputs)))

    def store(self, known: Draws, spill: Path | None, capacity: int, expected: int) -> Store:
        """Room for draws that follow those `known`, of which each chain may make about `expected`."""
        return Store(known, spill)

    def compile(self, program: Program, kernel: Kernel, states: State, orders: Orders) -> Output:
        """Compile a chunk, with orders for no draws. Only the shapes of the output mean anything."""
        own = slice(len(states.log_density) // len(orders.words))
        return jax.device_get(self._group(program, kernel, _taken(states, own), orders, 0, own)).unstacked()

    def explore(self, program: Program, kernel: Kernel, states: State, orders: Orders) -> Output:
        """One chunk of all the chains, without its `draws`."""

        def start(group: int, own: slice) -> Any:
            return self._group(program, kernel, _taken(states, own), orders, group, own)[:3]

        def finish(group: int, own: slice) -> Any:
            return jax.block_until_ready(start(group, own))

        began, threads = time.perf_counter(), self._cores if self._window_seconds > THREADED_SECONDS else 1
        made = self._each_group(orders, finish if threads > 1 else start, threads)
        states, windows, offsets = zip(*jax.tree.map(np.asarray, made), strict=True)  # type: ignore[assignment]
        self._window_seconds = time.perf_counter() - began
        return Output(_joined(states, 0), _joined(windows, 1).unstacked(), np.concatenate(offsets), None)

    def draw(
        self,
        program: Program,
        kernel: Kernel,
        states: State,
        orders: Orders,
        store: Store,
        done: int,
        size: int,
    ) -> tuple[State, int]:
        """Add the draws ordered to the `done` in `store`, `size` at a time. Also return their evaluations."""

        def work(group: int, own: slice) -> tuple[State, int]:
            (first, count, thin), moved, evaluations = orders.counts, _taken(states, own), 0
            for made in range(0, count, size):
                counts = first + made * thin, min(size, count - made), thin
                moved, _, _, piece = self._group(program, kernel, moved, orders.counting(counts), group, own)
                evaluations += store.put(
                    jax.tree.map(np.asarray, piece).unstacked(), done + made, counts[1], own
                )
            return moved, evaluations

        ends, evaluations = zip(*self._each_group(orders, work, self._cores), strict=True)
        return _joined(ends, 0), sum(evaluations)

    def _group(
        self, program: Program, kernel: Kernel, states: State, orders: Orders, group: int, own: slice
    ) -> Output:
        if self._closed:
            raise InterruptedError
        orders = orders._replace(
            words=orders.words[group : group + 1], offsets=orders.offsets[own].astype(np.float32)
        )
        return _chunk(program, kernel, states, orders)

    def _each_group(self, orders: Orders, work: Callable[[int, slice], Any], threads: int) -> list[Any]:
        count = len(orders.words)
        size, threads = len(orders.offsets) // count, min(count, threads)

        def some(thread: int) -> list[Any]:
            groups = range(thread * count // threads, (thread + 1) * count // threads)
            return [work(group, slice(group * size, (group + 1) * size)) for group in groups]

        others = [self.in_background(some, thread) for thread in range(1, threads)]
        return [*some(0), *(each for future in others for each in future.result())]


def _taken(states: State, own: slice) -> State:
    return jax.tree.map(lambda leaf: leaf[own], states)


def _joined(trees: Any, axis: int) -> PyTree:
    return jax.tree.map(lambda *leaves: np.concatenate(leaves, axis), *trees)
