"""One model on many data sets, with the chunks of all the fits vmapped into one program."""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxmc.base.module import PyTree
from jaxmc.core.kernel import Kernel
from jaxmc.core.state import State
from jaxmc.sampling.chunk import Orders, Output, Program, chunk
from jaxmc.sampling.runner import Runner


class Batch(Runner):
    """Each fit has a thread, and waits in its call until all that are still running have made theirs.

    Args:
        width: The number of fits. Every call is padded to it, so that there is one compilation.
    """

    num_groups = 1

    def __init__(self, width: int) -> None:
        self._width, self._running, self._cancelled = width, width, False
        self._waiting: list[tuple[Any, PyTree, Future[Any]]] = []
        self._lock = threading.Lock()

    def __call__(
        self, kernel: Kernel, states: State, orders: Orders, program: Program
    ) -> tuple[State, Output]:
        if not orders.counts[1]:  # A call that only compiles comes from a spare thread.
            return states, Output(None, None, orders.offsets)  # type: ignore[arg-type]
        leaves, structure = jax.tree.flatten((kernel, states, orders))
        kind = (
            program,
            structure,
            tuple((np.shape(x), np.result_type(x)) for x in leaves),
        )
        future: Future[Any] = Future()
        self._change(lambda: self._waiting.append((kind, leaves, future)))
        return future.result()

    def place(self, args: PyTree) -> PyTree:
        return jax.device_get(args)

    def leave(self) -> None:
        """Say that a thread will make no more calls."""
        self._change(lambda: setattr(self, "_running", self._running - 1))

    def cancel(self) -> None:
        """Make every later call raise."""
        self._cancelled = True

    def _change(self, change: Callable[[], None]) -> None:
        with self._lock:
            change()
            if len(self._waiting) < self._running:
                return
            waiting, self._waiting = self._waiting, []
        # Fits that have escalated need programs of their own.
        for kind in {kind for kind, *_ in waiting}:
            rows, futures = zip(*(entry[1:] for entry in waiting if entry[0] == kind), strict=True)
            try:
                if self._cancelled:
                    raise CancelledError
                results = self._run(kind, rows)
            except BaseException as error:
                for future in futures:
                    future.set_exception(error)
            else:
                for row, future in enumerate(futures):
                    future.set_result(jax.tree.map(lambda leaf, row=row: leaf[row], results))

    def _run(self, kind: Any, rows: Any) -> PyTree:
        program, structure, _ = kind
        padded = [*rows, *[rows[0]] * (self._width - len(rows))]
        given = jax.tree.unflatten(structure, [np.stack(column) for column in zip(*padded, strict=True)])
        return jax.device_get(_chunks(*given, program))


@partial(jax.jit, static_argnums=3)
def _chunks(kernels: Kernel, states: State, orders: Orders, program: Program) -> Any:
    def one(given: Any) -> Any:
        return chunk(*given, program)

    # A CPU gains nothing from more lanes, and would make every fit wait for the longest trajectory.
    return jax.lax.platform_dependent(
        (kernels, states, orders), cpu=partial(jax.lax.map, one), default=jax.vmap(one)
    )
