"""Lagged pairs of coupled chains, run until they meet (Biswas, Jacob and Vanetti, arXiv 1905.09971)."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxmc.base import arguments
from jaxmc.base.host import CHUNK_SECONDS
from jaxmc.base.memory import check_fits, tree_bytes
from jaxmc.base.module import Array, PyTree
from jaxmc.core.blocks import count_blocks, in_blocks
from jaxmc.core.kernel import Kernel
from jaxmc.core.noise import step_key
from jaxmc.core.run import in_working_precision, start
from jaxmc.core.state import State, select
from jaxmc.functions.precision import working_in
from jaxmc.functions.user_code import call
from jaxmc.mixing.coupling import couplable, coupled_step, forgetful, have_met

LEAST_PAIRS = 1024
"""Enough to give a distance of 0.25 to about 0.015."""

COVERED = 0.99
"""The lag is chosen so that this share of pairs meet within one lag. Longer ones hardly tighten the bound."""


class Window(NamedTuple):
    """The `lag`, and the `first` and `last` step of the leading chain whose values are averaged."""

    lag: Any
    first: Any = 0
    last: Any = 0


class _Progress(NamedTuple):
    leader: State
    follower: State
    meeting: Array
    total: PyTree


class Pairs:
    """Independent pairs of chains, each of which starts at one of `starts`, chosen at random."""

    def __init__(
        self,
        kernel: Kernel,
        starts: PyTree,
        key: jax.Array,
        num_pairs: int | None,
        max_steps: int,
        dtype: DTypeLike,
        f: Any = None,
    ) -> None:
        self._rng, self._f, self._dtype = arguments.generator(key), f, dtype
        self.max_steps = arguments.count("max_steps", max_steps)
        with working_in(dtype):
            kernel, starts = in_working_precision(kernel, starts)
            self._kernel = jax.device_put(couplable(kernel))
            _, states, self._trial = start(kernel, starts, f)
        self._states = jax.device_get(forgetful(kernel, states))
        num_starts = len(states.log_density)
        num_pairs = max(num_starts, LEAST_PAIRS) if num_pairs is None else num_pairs
        self.count = arguments.count("num_pairs", num_pairs, 2)
        size = tree_bytes(self._states) // num_starts
        check_fits(f"{self.count:,} pairs", 8 * size * self.count, "Lower num_pairs.")

    def choose_lag(self) -> tuple[int, np.ndarray | None]:
        """A lag within which nearly all pairs meet, from trial runs, and None.

        If some pairs of a trial never met, that trial's lag and meeting times.
        """
        lag = 1
        while np.isfinite(times := self.run(Window(lag))[0]).all():
            needed = max(int(np.quantile(times - lag, COVERED, method="higher")), 1)
            if needed <= 1.5 * lag:
                return needed, None
            lag = needed
        return lag, times

    def run(self, window: Window) -> tuple[np.ndarray, PyTree]:
        """Each pair's meeting time, infinite past the lag plus `max_steps`, and its estimate of `f`."""
        rows = self._rng.integers(len(self._states.log_density), size=(2, self.count))
        words = self._rng.integers(2**32, size=(self.count, 2), dtype=np.uint32)
        leader, follower = (jax.tree.map(lambda leaf, own=own: leaf[own], self._states) for own in rows)

        def zeros(value: Any) -> np.ndarray:
            return np.zeros((self.count, *value.shape), self._dtype)

        f, version = self._f, self._trial.version
        total = None if f is None else jax.tree.map(zeros, self._trial.draw)
        progress = _Progress(leader, follower, np.full(self.count, -1, np.int32), total)
        num_blocks = count_blocks(self.count) if self._trial.fixed_cost else 1  # As in `run`.
        done, length, limit = 0, 16, max(window.lag + self.max_steps, window.last) + 1
        while done < limit and (done <= window.last or np.asarray(progress.meeting).min() < 0):
            began, stop = time.perf_counter(), min(done + length, limit)
            with working_in(self._dtype):
                common = self._kernel, window, done, stop
                progress = in_blocks(_advance, (f, version), common, (progress, words), num_blocks)
                progress.meeting.block_until_ready()
            done, length = stop, length * (2 if time.perf_counter() - began < CHUNK_SECONDS else 1)
        meeting = np.asarray(progress.meeting)
        return np.where(meeting < 0, np.inf, meeting), jax.device_get(progress.total)


def _advance(fixed: tuple[Any, bytes], common: Any, pairs: tuple[_Progress, Array], _: Array) -> _Progress:
    """Count a block's steps from `begin` up to `stop`, or until nothing is left to learn."""
    (f, _), (kernel, (lag, first, last), begin, stop), (progress, words) = fixed, common, pairs

    def step(time: Array, progress: _Progress, words: Array) -> _Progress:
        leader, follower, meeting, total = progress
        meeting = jnp.where((meeting < 0) & (time >= lag) & have_met(leader, follower), time, meeting)
        if f is not None:
            # Each averaged step is corrected by the differences at every later multiple of the lag.
            corrections = (time - first) // lag + (-jnp.maximum(lag, time - last)) // lag + 1
            corrections *= (meeting < 0) & (time >= first + lag)

            def add(total: Array, ours: Array, theirs: Array) -> Array:
                ours, theirs = jnp.asarray(ours, total.dtype), jnp.asarray(theirs, total.dtype)
                term = jnp.where((time >= first) & (time <= last), ours, 0)
                term += jnp.where(corrections > 0, corrections.astype(total.dtype) * (ours - theirs), 0)
                return total + term / jnp.asarray(last - first + 1, total.dtype)

            total = jax.tree.map(add, total, call(f, leader.position), call(f, follower.position))
        leader, moved = coupled_step(kernel, leader, follower, step_key(words, time))
        return _Progress(leader, select(time >= lag, moved, follower), meeting, total)

    def alone(time: Array, progress: _Progress, words: Array) -> _Progress:
        """A step of a pair that has met. Its follower is left behind, so the compiler drops that work."""
        moved = step(time, progress._replace(follower=progress.leader), words)
        return progress._replace(leader=moved.leader, total=moved.total)

    def steps(each: Callable[..., _Progress], needed: Callable[..., Array], carry: Any) -> Any:
        return jax.lax.while_loop(
            lambda carry: (carry[0] < stop) & needed(*carry),
            lambda carry: (carry[0] + 1, jax.vmap(each, (None, 0, 0))(*carry, words)),
            carry,
        )

    carry = steps(step, lambda _, progress: (progress.meeting < 0).any(), (jnp.int32(begin), progress))
    return (carry if f is None else steps(alone, lambda time, _: time <= last, carry))[1]
