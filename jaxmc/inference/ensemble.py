"""All the chains of a `sample` call, advanced chunk by chunk on all cores."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxmc.adapt.window import Window, concatenate
from jaxmc.core.kernel import Kernel
from jaxmc.core.module import PyTree
from jaxmc.core.state import State
from jaxmc.inference.chunk import WINDOW, Draws, Orders, Output, capacity, chunk, watched_slice
from jaxmc.inference.layout import Layout

CHUNK_SECONDS = 0.3
"""A chunk of sampling is cut to about this long, for progress and Ctrl-C. Cuts do not change the draws."""


class Ensemble:
    """The chains, in equal groups. Each group has its own thread and its own stream of noise.

    Attributes:
        num_steps: Steps that each chain has taken.
        num_evaluations: Evaluations of the log density, by all chains.
    """

    def __init__(
        self,
        layout: Layout,
        record: Callable[[PyTree], PyTree] | None,
        version: bytes,
        rng: np.random.Generator,
    ) -> None:
        self.layout, self.num_chains = layout, layout.num_chains
        self.num_steps = self.num_evaluations = 0
        self._static = record, version
        self._members = np.arange(layout.num_chains).reshape(layout.num_groups, -1)
        self._words = rng.integers(2**32, size=(layout.num_groups, 2), dtype=np.uint32)
        self._pool = ThreadPoolExecutor(layout.num_groups)
        self._groups: list[State] = []
        self._step_seconds = CHUNK_SECONDS
        self._closed = False

    def close(self) -> None:
        """Stop the threads once their chunks end."""
        self._closed = True
        self._pool.shutdown(cancel_futures=True)

    @property
    def states(self) -> State:
        """Every chain's state, on the host."""
        return jax.tree.map(np.asarray, concatenate(self._groups, axis=0))

    @states.setter
    def states(self, states: State) -> None:
        self._groups = [jax.tree.map(lambda leaf, own=own: leaf[own], states) for own in self._members]

    def compile_ahead(self, kernel: Kernel, like: State) -> Future[Any]:
        """Compile the chunk in the background, for states with the shapes of `like`."""
        self.states = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), like)
        return self._submit(partial(self._call, kernel, 0, (0, 0, 1)))

    def explore(self, kernel: Kernel, num_draws: int, thin: int, offsets: np.ndarray, gain: float) -> Window:
        """Take warm-up steps. Each chain's log step size has an offset, which it adapts with `gain`."""
        offsets = offsets.copy()

        def work(group: int) -> Any:
            pieces, own = [], self._members[group]
            for done in range(0, num_draws, WINDOW):
                size = min(WINDOW, num_draws - done)
                output = self._call(kernel, group, (done * thin, size, thin), offsets[own], gain)
                offsets[own] = output.offsets
                pieces.append(_filled((output.draws.log_density, output.draws.info, output.watched), size))
            return concatenate(pieces, axis=0)

        log_density, info, (points, gradients, memory) = concatenate(self._each_group(work), axis=1)
        self.num_steps += num_draws * thin
        self.num_evaluations += int(info.num_evaluations.sum())
        watched = self._members[:, watched_slice(self._members.shape[1])].ravel()
        return Window(points, gradients, log_density, info, offsets, watched, memory)

    def draw(self, kernel: Kernel, into: Draws, span: range, thin: int, report: Callable[[int], Any]) -> None:
        """Fill `span` of arrays shaped (chain, draw, ...) with a fixed kernel's draws.

        Groups do not wait for each other. `report` hears how many draws each chunk of the first one held.
        """
        most = capacity(self._groups[0])

        def work(group: int) -> None:
            done, own = span.start, self._members[group]
            while done < span.stop and not self._closed:
                size = max(min(int(CHUNK_SECONDS / (self._step_seconds * thin)), most, span.stop - done), 1)
                output = self._call(kernel, group, ((done - span.start) * thin, size, thin))
                new = _filled(output.draws, size)
                for store, leaf in zip(jax.tree.leaves(into), jax.tree.leaves(new), strict=True):
                    store[own[0] : own[-1] + 1, done : done + size] = leaf.swapaxes(0, 1)
                done += size
                if group == 0:
                    report(size)

        self._each_group(work)
        self.num_steps += len(span) * thin
        self.num_evaluations += int(into.info.num_evaluations[:, span.start : span.stop].sum())

    def _call(
        self, kernel: Kernel, group: int, counts: tuple[int, int, int], offsets: Any = 0.0, gain: float = 0.0
    ) -> Output:
        """Run one chunk. `counts` are the steps ahead of `num_steps`, the draws, and the steps for each."""
        ahead, num_draws, thin = counts
        orders = Orders(
            self._words[group],
            np.array([self.num_steps + ahead, num_draws, thin]).astype(np.int32),
            np.full(self._members.shape[1], offsets, np.float32),
            np.float32(gain),
        )
        began = time.perf_counter()
        self._groups[group], output = chunk(kernel, self._groups[group], orders, *self._static)
        output.offsets.block_until_ready()
        self._step_seconds = (time.perf_counter() - began) / max(num_draws * thin, 1)
        return output

    def _each_group(self, work: Callable[[int], Any]) -> list[Any]:
        others = [self._submit(partial(work, group)) for group in range(1, len(self._groups))]
        return [work(0), *(future.result() for future in others)]

    def _submit(self, work: Callable[[], Any]) -> Future[Any]:
        # These contexts belong to a thread, so the caller's are set again in the worker.
        x64, device = jax.enable_x64.value, jax.default_device.value
        precision = jax.default_matmul_precision.value

        def in_context() -> Any:
            with jax.enable_x64(x64), jax.default_device(device), jax.default_matmul_precision(precision):
                return work()

        return self._pool.submit(in_context)


def _filled(tree: PyTree, size: int) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[:size], jax.device_get(tree))
