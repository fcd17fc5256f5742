"""Where chunks run."""

from functools import partial
from typing import Any

import jax

from jaxmc.base.host import outermost_jit
from jaxmc.base.module import PyTree
from jaxmc.core.kernel import Kernel
from jaxmc.core.state import State
from jaxmc.sampling.chunk import Orders, Output, Program, chunk


@partial(outermost_jit, num_static=1)
def _chunk(program: Program, kernel: Kernel, states: State, orders: Orders) -> tuple[State, Output]:
    return chunk(kernel, states, orders, program)


class Runner:
    """On the default device, with a thread for each group of chains.

    Attributes:
        num_groups: The groups that one call takes, or None to call each of any number from its own thread.
    """

    num_groups: int | None = None

    def __call__(
        self, kernel: Kernel, states: State, orders: Orders, program: Program
    ) -> tuple[State, Output]:
        return _chunk(program, kernel, states, orders)

    def place(self, args: PyTree) -> PyTree:
        """The data, where chunks need them."""
        return jax.device_put(args)

    def agree(self, value: float) -> Any:
        """The least, over all processes, of a number that came from a clock, a file or a limit on memory."""
        return value
