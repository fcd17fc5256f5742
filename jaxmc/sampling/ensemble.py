"""All the chains of a `sample` call, advanced chunk by chunk on all cores."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxmc.base.host import CHUNK_SECONDS, in_this_context
from jaxmc.base.module import PyTree
from jaxmc.core.composite import Composite
from jaxmc.core.kernel import Kernel
from jaxmc.core.state import Info, State
from jaxmc.old.window import Window, concatenate
from jaxmc.sampling.chunk import WINDOW, Draws, Orders, Output, Program, capacity, watched_slice
from jaxmc.sampling.layout import Layout
from jaxmc.sampling.runner import Runner
from jaxmc.storage.journal import Journal

CHUNKS_APART = 3
"""Groups wait for each other after about this many chunks. That is the most that Ctrl-C loses."""


class Ensemble:
    """The chains, in equal groups, each with its own stream of noise. A lane is the groups of one thread.

    Attributes:
        words: Each group's source of noise.
        num_steps: Steps that each chain has taken.
        num_evaluations: Evaluations of the log density, by all chains.
    """

    def __init__(
        self,
        layout: Layout,
        record: Callable[[PyTree], PyTree] | None,
        version: bytes,
        rng: np.random.Generator,
        runner: Runner | None = None,
        journal: Journal | None = None,
    ) -> None:
        self.layout, self.num_chains = layout, layout.num_chains
        self.runner, self.journal = runner or Runner(), journal or Journal()
        self.words = rng.integers(2**32, size=(layout.num_groups, 2), dtype=np.uint32)
        self.num_steps = self.num_evaluations = 0
        self._program = Program(record, version)
        num_lanes = 1 if self.runner.num_groups else layout.num_groups
        self._members = np.arange(layout.num_chains).reshape(num_lanes, -1)
        self._pool = ThreadPoolExecutor(num_lanes)
        self._lanes: list[State] = []
        self._step_seconds = CHUNK_SECONDS
        self._closed = False

    def close(self) -> None:
        """Stop the threads once their chunks end."""
        self._closed = True
        self._pool.shutdown(cancel_futures=True)

    @property
    def states(self) -> State:
        """Every chain's state, on the host."""
        return _joined(self._lanes)

    @states.setter
    def states(self, states: State) -> None:
        self._lanes = [jax.tree.map(lambda leaf, own=own: leaf[own], states) for own in self._members]

    def compile_ahead(self, kernel: Kernel, like: State) -> Future[Any]:
        """Compile the chunk in the background, for states with the shapes of `like`."""
        self.states = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), like)
        return self._pool.submit(in_this_context(partial(self._call, kernel, 0, self._lanes[0], (0, 0, 1))))

    def explore(self, kernel: Kernel, num_draws: int, thin: int, offsets: np.ndarray, gain: float) -> Window:
        """Take warm-up steps. Each chain's log step size has an offset, which it adapts with `gain`."""

        def work(lane: int) -> Any:
            pieces, states, own = [], self._lanes[lane], offsets[self._members[lane]]
            for done in range(0, num_draws, WINDOW):
                size = min(WINDOW, num_draws - done)
                states, output = self._call(kernel, lane, states, (done * thin, size, thin), own, gain)
                own = np.asarray(output.offsets)
                pieces.append(_filled((output.draws.log_density, output.draws.info, output.watched), size))
            return concatenate(pieces, axis=0), own, states

        def live() -> Any:
            seen, own, states = zip(*self._each_lane(work), strict=True)
            return concatenate(seen, axis=1), np.concatenate(own, dtype=float), _joined(states)

        like = self._lanes[0]
        seen = 0, None if like.gradient is None else 0, like.memory if isinstance(kernel, Composite) else None
        (log_density, info, (points, gradients, memory)), ends, self.states = self.journal.step(
            self._request(kernel, num_draws, thin), ((0, Info(0, 0, 0, 0, 0), seen), 0, like), live
        )
        self.num_steps += num_draws * thin
        self.num_evaluations += int(info.num_evaluations.sum())
        groups = self._members.reshape(self.layout.num_groups, -1)
        watched = groups[:, watched_slice(groups.shape[1])].ravel()
        return Window(points, gradients, log_density, info, ends, watched, memory)

    def draw(self, kernel: Kernel, into: Draws, span: range, thin: int) -> int:
        """Fill the first part of `span`, in arrays shaped (chain, draw, ...), and return its length.

        That takes about a second. If it is interrupted, the ensemble is left as it was.
        """
        most = capacity(self._lanes[0], self.layout.num_groups // len(self._lanes))

        def part(count: int) -> Draws:
            return jax.tree.map(lambda leaf: leaf[:, span.start : span.start + count], into)

        def live() -> Any:
            affordable = CHUNK_SECONDS / (self.runner.agree(self._step_seconds) * thin)
            size = max(min(int(affordable), most), 1)
            count = max(min(int(CHUNKS_APART * affordable), len(span)), 1)

            def work(lane: int) -> State:
                states, own = self._lanes[lane], self._members[lane]
                for done in range(0, count, size):
                    length = min(size, count - done)
                    states, output = self._call(kernel, lane, states, (done * thin, length, thin))
                    for store, leaf in zip(
                        stores, jax.tree.leaves(_filled(output.draws, length)), strict=True
                    ):
                        store[own[0] : own[-1] + 1, done : done + length] = leaf.swapaxes(0, 1)
                return states

            stores = jax.tree.leaves(made := part(count))
            return made, _joined(self._each_lane(work))

        made, states = self.journal.step(self._request(kernel, 0, thin), (into, self._lanes[0]), live)
        count = made.log_density.shape[1]
        if not np.may_share_memory(made.log_density, into.log_density):
            jax.tree.map(np.copyto, part(count), made)
        self.states, self.num_steps = states, self.num_steps + count * thin
        self.num_evaluations += int(made.info.num_evaluations.sum())
        return count

    def _request(self, kernel: Kernel, num_draws: int, thin: int) -> np.ndarray:
        """Numbers that tell one chunk's orders from another's. Only a checkpoint needs them."""
        if type(self.journal) is Journal:
            return np.zeros(0)
        settings = [
            np.abs(np.asarray(leaf, float)).sum() for leaf in jax.tree.leaves(kernel.replace(args=()))
        ]
        return np.hstack(
            [self.num_steps, num_draws, thin, settings, *(lane.log_density for lane in self._lanes)]
        )

    def _call(
        self,
        kernel: Kernel,
        lane: int,
        states: State,
        counts: tuple[int, int, int],
        offsets: Any = 0.0,
        gain: float = 0.0,
    ) -> tuple[State, Output]:
        """Run one chunk. `counts` are the steps ahead of `num_steps`, the draws, and the steps for each."""
        if self._closed:
            raise InterruptedError
        ahead, num_draws, thin = counts
        orders = Orders(
            self.words.reshape(len(self._members), -1, 2)[lane],
            np.array([self.num_steps + ahead, num_draws, thin]).astype(np.int32),
            np.full(self._members.shape[1], offsets, np.float32),
            np.float32(gain),
        )
        began = time.perf_counter()
        states, output = self.runner(kernel, states, orders, self._program)
        jax.block_until_ready(output.offsets)
        self._step_seconds = (time.perf_counter() - began) / max(num_draws * thin, 1)
        return states, output

    def _each_lane(self, work: Callable[[int], Any]) -> list[Any]:
        others = [
            self._pool.submit(in_this_context(partial(work, lane))) for lane in range(1, len(self._lanes))
        ]
        return [work(0), *(future.result() for future in others)]


def _joined(lanes: Any) -> State:
    return jax.tree.map(np.asarray, concatenate(lanes, axis=0))


def _filled(tree: PyTree, size: int) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[:size], jax.device_get(tree))
