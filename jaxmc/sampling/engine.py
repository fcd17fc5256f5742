"""What stays fixed during a run, and the one pytree that changes."""

import time
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmc.adapt.base import Window
from jaxmc.adapt.controller import Warmup, draws_in_window, pooled
from jaxmc.base.arguments import tree_size
from jaxmc.base.host import CHUNK_SECONDS
from jaxmc.base.module import Array, Held, PyTree
from jaxmc.core.composite import with_target
from jaxmc.core.kernel import Kernel
from jaxmc.core.state import State
from jaxmc.core.tracing import Trial
from jaxmc.results.verdict import Draws, has_momentum
from jaxmc.sampling.backend import Backend
from jaxmc.sampling.chunk import Orders, Output, Program, capacity
from jaxmc.sampling.layout import Layout
from jaxmc.sampling.store import Store

CHUNKS_APART = 3
"""Groups of chains wait for each other after about this many chunks. That is the most that Ctrl-C loses."""

WARMING, SAMPLING, ENDED, ABANDONED = "warm-up", "sampling", "ended", "abandoned"


class Run(NamedTuple):
    """All the state of a run with one kernel, apart from its draws. A checkpoint holds it.

    Attributes:
        steps, evaluations: Those of each chain, and of all the chains, so far.
        num_warmup: The steps before the first kept draw.
        thin: Steps for each kept draw.
        done, first, wanted: The draws of each chain: kept so far, and due at the first and the next check.
        retries: How often divergences have cut the step size, and made the draws so far count as warm-up.
        examined: The signs of trouble that warm-up has already looked into, the last time at window `asked`.
        priced, flow_priced: The evaluations when a `Field`, and a `Flow`, was last sought for a costly run.
        audited: Whether a slow warm-up has had its early check against the density.
        hurried: Whether the time budget has cut warm-up short, or ruled out a better kernel.
        doubts, improper: What warm-up's draws were found to miss, as in `Evidence`.
        remedies: The fallbacks to try next.
        field, refits: The latest fit of the kernel's `Field`, if it has been fitted again, and their number.
    """

    states: State
    warmup: Warmup | None
    stage: str = WARMING
    steps: int = 0
    evaluations: int = 0
    num_warmup: int = 0
    thin: int = 1
    done: int = 0
    first: int = 0
    wanted: int = 0
    retries: int = 0
    examined: tuple[str, ...] = ()
    asked: int = 0
    priced: int = 0
    flow_priced: int = 0
    audited: bool = False
    hurried: bool = False
    doubts: tuple[Any, ...] = ()
    improper: str = ""
    remedies: tuple[dict[str, Any], ...] = ()
    field: Any = None
    refits: int = 0


class Engine:
    """Steps all the chains of one model.

    Attributes:
        target: The kernel as it was given, with its data on the devices.
        words: Raw random key data for each group of chains.
        like: After `compile`, an output of a chunk, for its shapes.
    """

    def __init__(
        self,
        backend: Backend,
        kernel: Kernel,
        layout: Layout,
        tried: Trial,
        record: Any,
        words: np.ndarray,
        new: int = 0,
    ) -> None:
        self.backend, self.layout, self.tried, self.words = backend, layout, tried, words
        self.target = kernel.replace(args=backend.place(Held(kernel.args)).value)
        rows = capacity(tree_size(tried.draw) * layout.num_chains // layout.num_groups)
        new = new or draws_in_window(layout.num_chains)
        # Trajectories are tuned to be long enough, so their draws are seldom thinned.
        self.program = Program(record, tried.version, new, rows, thins=not has_momentum(kernel))
        self._step_seconds, self._still = CHUNK_SECONDS, np.zeros(layout.num_chains, np.float32)

    def compile(self, moves: Kernel, states: State, thin: int) -> None:
        """For states with these shapes, the kernel `moves`, and so many steps for each kept draw."""
        orders = self._orders((0, 0, thin), None, 0.0)
        self.like = self.backend.compile(self.program, with_target(moves, self.target), states, orders)

    def explore(
        self,
        moves: Kernel,
        states: State,
        counts: tuple[int, int, int],
        offsets: Array = None,
        gain: float = 0.0,
    ) -> Output:
        """Make draws that are not kept. `counts` are the first step, the draws, and the steps for each."""
        began, orders = time.perf_counter(), self._orders(counts, offsets, gain)
        output = self.backend.explore(self.program, with_target(moves, self.target), states, orders)
        jax.block_until_ready(output.offsets)
        self._step_seconds = (time.perf_counter() - began) / (counts[1] * counts[2])
        return output

    def step(self, moves: Kernel, states: State) -> State:
        """The states after one step, which is no part of the run."""
        orders = self._orders((0, 1, 1), None, 0.0)
        return self.backend.explore(self.program, with_target(moves, self.target), states, orders).states

    def watch(self, moves: Kernel, run: Run, num_draws: int, thin: int) -> tuple[Run, Window]:
        """At least `num_draws` more draws of some chains, on the host."""
        windows, new = [], self.program.new
        for _ in range(0, num_draws, new):
            output = self.explore(moves, run.states, (run.steps, new, thin))
            window, evaluations = self.backend.fetch(self.backend.call(_some_chains, output.window))
            windows.append(window)
            run = run._replace(
                states=output.states,
                steps=run.steps + new * thin,
                evaluations=run.evaluations + int(evaluations),
            )
        return run, jax.tree.map(lambda *leaves: np.concatenate(leaves), *windows)

    def draw(self, moves: Kernel, run: Run, store: Store) -> Run:
        """Keep more of the draws that are wanted, for about a second."""
        affordable = CHUNK_SECONDS / (self.backend.agree(self._step_seconds) * run.thin)
        size = max(min(int(affordable), self.program.capacity), 1)
        count = max(min(int(CHUNKS_APART * affordable), run.wanted - run.done), 1)
        began, orders = time.perf_counter(), self._orders((run.steps, count, run.thin), None, 0.0)
        kernel = with_target(moves, self.target)
        states, evaluations = self.backend.draw(
            self.program, kernel, run.states, orders, store, run.done, size
        )
        self._step_seconds = (time.perf_counter() - began) / (count * run.thin)
        return run._replace(
            states=states,
            steps=run.steps + count * run.thin,
            evaluations=run.evaluations + evaluations,
            done=run.done + count,
        )

    def no_draws(self) -> Draws:
        """Arrays of length 0."""

        def empty(leaf: Any) -> np.ndarray:
            return np.empty((self.layout.num_chains, 0, *leaf.shape[2:]), leaf.dtype)

        return jax.tree.map(empty, self.like.draws)

    def _orders(self, counts: tuple[int, int, int], offsets: Array, gain: float) -> Orders:
        if counts[2] > 1:
            self.program = self.program._replace(thins=True)
        return Orders(self.words, (), self._still if offsets is None else offsets, np.float32(gain)).counting(
            counts
        )


def _some_chains(window: Window) -> tuple[Window, PyTree]:
    return pooled(window._replace(memory=None)), window.info.num_evaluations.sum(dtype=float)
