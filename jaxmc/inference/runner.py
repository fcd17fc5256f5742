"""Where chunks run."""

from typing import Any

import jax

from jaxmc.core.host import WIDE_VECTORS
from jaxmc.core.kernel import Kernel
from jaxmc.core.module import PyTree
from jaxmc.core.state import State
from jaxmc.inference.chunk import Orders, Output, Program, chunk

_wide_chunk = jax.jit(chunk, static_argnums=3, compiler_options=WIDE_VECTORS)


class Runner:
    """On the default device, with a thread for each group of chains.

    Attributes:
        num_groups: The groups that one call takes, or None to call each of any number from its own thread.
    """

    num_groups: int | None = None

    def __call__(
        self, kernel: Kernel, states: State, orders: Orders, program: Program
    ) -> tuple[State, Output]:
        return _wide_chunk(kernel, states, orders, program)

    def place(self, args: PyTree) -> PyTree:
        """The data, where chunks need them."""
        return jax.device_put(args)

    def agree(self, value: float) -> Any:
        """The least, over all processes, of a number that came from a clock or a file."""
        return value
