"""A kernel that never stops tuning."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxmc.adapt.base import Phase
from jaxmc.adapt.controller import about_own_means, seen
from jaxmc.adapt.metric import UnfittedDiagonal
from jaxmc.adapt.parts import adapter_of
from jaxmc.base.arrays import when
from jaxmc.base.module import PyTree
from jaxmc.core.composite import no_density
from jaxmc.core.driver import advance, put_rows, room
from jaxmc.core.kernel import Kernel
from jaxmc.core.metrics import Metric
from jaxmc.core.per_chain import differs_by_chain
from jaxmc.core.state import Info, State, empty_info

WINDOW, HISTORY = 4, 16
"""The steps between updates, and the draws that each learns from."""

CLIMB = 24
"""For this many first steps, the chains are assumed not to have reached the typical set."""


class Adaptive(Kernel):
    """`Adaptive(kernel)` keeps tuning, for a target that drifts while a model trains. It is INEXACT.

    What it has learned is in the states' memory, so pass the `state` of one `run` to the next, with any new
    `args` or log density. Chains that step together share one tuning, and the more there are, the less it
    biases them. A metric that was not given is diagonal. For exact draws, freeze it with `tuned(state)`.

    Example:
        >>> kernel = jaxmc.Adaptive(jaxmc.RandomWalk(lambda x: -0.5 * x**2))
        >>> trace = jaxmc.run(kernel, np.zeros(16), key=jax.random.key(0), num_steps=100)
        >>> kernel.exact, kernel.tuned(trace.state).exact
        (False, True)

    References:
        Andrieu and Thoms (2008), A tutorial on adaptive MCMC.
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
                given.replace(log_density=no_density, args=(), constraints=None),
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

    @property
    def may_add_fields(self) -> bool:
        return self.kernel.may_add_fields

    def tuned(self, state: State) -> Kernel:
        """The plain kernel, as it is tuned in `state`."""
        tuning = state.memory[1]
        if jnp.ndim(state.log_density):
            tuning = jax.tree.map(lambda leaf: leaf[0], tuning)
        return adapter_of(self.kernel).apply(tuning, self.kernel.aimed(self))

    def evaluate(self, free: PyTree) -> State:
        state = self.kernel.aimed(self).evaluate(free)
        tuning = jax.tree.map(jnp.asarray, adapter_of(self.kernel).init(self.kernel, batch := _batch(state)))
        history = jax.tree.map(
            lambda leaf: leaf[:, 0], room(seen(self.kernel, batch, empty_info(batch)), HISTORY)
        )
        return state._replace(memory=(state.memory, tuning, jnp.int32(0), history))

    def step(self, state: State, key: jax.Array) -> tuple[State, Info]:
        """Move one chain, or all those on a leading axis."""
        if not jnp.ndim(state.log_density):
            return jax.tree.map(lambda leaf: leaf[0], self.step(_batch(state), key))
        kernel, (inner, copies, counts, history) = self.tuned(state), state.memory
        moved, info = advance(
            kernel, state._replace(memory=inner), jax.random.bits(key, (2,), jnp.uint32), 0, 1
        )
        history = put_rows(history, seen(kernel, moved, info), counts[0] % HISTORY, axis=1)
        counts = jnp.where(counts < CLIMB + 2 * HISTORY, counts, counts - HISTORY) + 1

        def updated() -> PyTree:
            count, everyone = counts[0], jnp.ones(len(counts), bool)
            age = jnp.where(count > CLIMB, jnp.minimum(count - CLIMB, HISTORY), WINDOW)
            # A drifting target may be much wider than the draws. `is_part` lets the metric exceed them.
            phase = Phase(WINDOW, age, age, everyone, count > CLIMB, True, is_part=True)
            window = jax.tree.map(lambda leaf: jnp.roll(leaf.swapaxes(0, 1), -count, 0), history)
            window = about_own_means(window) if differs_by_chain(self) else window
            tuning = adapter_of(self.kernel).update(
                jax.tree.map(lambda x: x[0], copies), kernel, window, phase
            )
            return jax.tree.map(lambda new, old: jnp.broadcast_to(new, old.shape), tuning, copies)

        copies = when(counts[0] % WINDOW == 0, updated, copies)
        return moved._replace(memory=(moved.memory, copies, counts, history)), info

    def real_leaves(self, position: PyTree) -> PyTree:
        return self.kernel.real_leaves(position)

    def displace(self, free: PyTree, offsets: PyTree) -> PyTree:
        return self.kernel.displace(free, offsets)

    def check(self, positions: PyTree) -> None:
        self.kernel.aimed(self).check(positions)


def _batch(state: State) -> State:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], state)
