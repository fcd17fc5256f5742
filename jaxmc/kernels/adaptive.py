"""A kernel that never stops tuning."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxmc.adapt.base import Phase
from jaxmc.adapt.metric import UnfittedDiagonal
from jaxmc.adapt.parts import adapter_of
from jaxmc.adapt.warmup import most_steps
from jaxmc.base.module import Array, PyTree
from jaxmc.core.composite import unaimed
from jaxmc.core.driver import advance
from jaxmc.core.kernel import Kernel
from jaxmc.core.metrics import Metric
from jaxmc.core.state import Info, State

RAMP, LAST_PROGRESS = 150, 0.7
"""Tuning goes as in a warm-up of this many steps, and then stays at this point of it, where it can follow."""

FIRST_WINDOW, WINDOW = 5, 25
"""The steps between refits of the metric: at first, and from 50 steps on."""


class Adaptive(Kernel):
    """`Adaptive(kernel)` goes on tuning, for a target that drifts while a model trains. It is INEXACT.

    What it has learned is in the states' memory, so pass the `state` of one `run` to the next, with any new
    `args` or log density. Chains that step together share one tuning, and the more there are, the less it
    biases them. A metric that was not given is diagonal. For exact draws, freeze it with `tuned(state)`.
    """

    kernel: Any = None

    exact: ClassVar[bool] = False
    ensemble: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.kernel is None:
            given = self.log_density
            if not isinstance(given, Kernel):
                raise TypeError(
                    f"Adaptive takes a kernel, such as jaxmc.MALA(log_density), but got {given!r}."
                )
            kernel = jax.tree.map(
                lambda node: UnfittedDiagonal() if type(node) is Metric else node,
                given.replace(log_density=unaimed, args=(), constraints=None),
                is_leaf=lambda node: isinstance(node, Metric),
            )
            self._set(kernel=kernel, log_density=given.log_density, args=self.args or given.args)
            self._set(constraints=given.constraints if self.constraints is None else self.constraints)
        super().__post_init__()

    @property
    def parts(self) -> tuple[Kernel]:
        return (self.kernel,)

    @property
    def decides(self) -> bool | None:  # type: ignore[override]
        return self.kernel.decides

    def tuned(self, state: State) -> Kernel:
        """The plain kernel, as it is tuned in `state`."""
        tuning = state.memory[1]
        if jnp.ndim(state.log_density):
            tuning = jax.tree.map(lambda leaf: leaf[0], tuning)
        return adapter_of(self.kernel).apply(tuning, self.kernel.aimed(self))

    def evaluate(self, free: PyTree) -> State:
        state, count = self.kernel.aimed(self).evaluate(free), jnp.int32(0)
        tuning = adapter_of(self.kernel).init(self.kernel, _batch(state), _phase(count))
        return state._replace(memory=(state.memory, tuning, count))

    def step(self, state: State, key: jax.Array) -> tuple[State, Info]:
        """Move one chain, or all those on a leading axis."""
        if not jnp.ndim(state.log_density):
            return jax.tree.map(lambda leaf: leaf[0], self.step(_batch(state), key))
        kernel, (tuning, count) = self.tuned(state), jax.tree.map(lambda leaf: leaf[0], state.memory[1:])
        words = jax.random.bits(key, (2,), jnp.uint32)
        moved, info = advance(kernel, state._replace(memory=state.memory[0]), words, 0, 1)
        count = jnp.where(count < RAMP + WINDOW, count, RAMP) + 1
        shared = adapter_of(self.kernel).update(tuning, kernel, moved, info, _phase(count)), count
        copies = jax.tree.map(lambda new, old: jnp.broadcast_to(new, old.shape), shared, state.memory[1:])
        return moved._replace(memory=(moved.memory, *copies)), info

    def real_leaves(self, position: PyTree) -> PyTree:
        return self.kernel.real_leaves(position)

    def displace(self, free: PyTree, offsets: PyTree) -> PyTree:
        return self.kernel.displace(free, offsets)

    def check(self, positions: PyTree) -> None:
        self.kernel.aimed(self).check(positions)


def _phase(count: Array) -> Phase:
    progress = jnp.minimum(count.astype(jnp.float32) / RAMP, LAST_PROGRESS)
    return Phase(
        progress, count % jnp.where(count < 2 * WINDOW, FIRST_WINDOW, WINDOW) == 0, most_steps(progress)
    )


def _batch(state: State) -> State:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], state)
