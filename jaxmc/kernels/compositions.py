"""Cycles and mixtures of kernels that share one target."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY
from functools import partial, reduce
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.adapt.base import Adapter
from jaxmc.adapt.parts import EachPart
from jaxmc.base import arguments
from jaxmc.base.module import PyTree, static
from jaxmc.core.composite import Composite, Report
from jaxmc.core.kernel import Kernel, draw_step
from jaxmc.core.noise import Noise
from jaxmc.core.state import Info, State, averaged, empty_info, merged, select


class Sequential(Composite):
    """Parts that move one after another. Subclasses say in which order, and what each one sees."""

    def sequence(self, key: jax.Array) -> jax.Array | None:
        """The parts to move in one step, for all chains. None means each in turn."""
        raise NotImplementedError

    def for_part(self, index: int, state: State) -> Kernel:
        """A part, with its target."""
        return self.parts[index].aimed(self)

    def enter(self, index: int, part: Kernel, state: State) -> State:
        """The state that a part sees, without its gradient or memory."""
        return state._replace(memory=None)

    def leave(self, index: int, state: State, moved: State) -> State:
        """The whole state, after a part has moved."""
        return moved._replace(gradient=None, memory=state.memory)

    def evaluate(self, free: PyTree) -> State:
        state = super().evaluate(free)
        parts = [self.for_part(index, state) for index in range(len(self.parts))]
        entered = (part.evaluate(self.enter(index, part, state).free) for index, part in enumerate(parts))
        reports = tuple(map(Report.at, entered))
        refused = jnp.isnan(jnp.array([report.state.log_density for report in reports])).any()
        return state._replace(log_density=jnp.where(refused, jnp.nan, state.log_density), memory=reports)

    def draw(self, key: jax.Array, state: State) -> Noise:
        choice, *keys = jax.random.split(key, len(self.parts) + 1)
        parts = zip(self.parts, keys, state.memory, strict=True)
        own, shared = zip(*(draw_step(part, key, report.state) for part, key, report in parts), strict=True)
        return Noise(own, (shared, self.sequence(choice)))

    def move(self, state: State, noise: Noise) -> tuple[State, Info]:
        shared, order = noise.shared
        moves = [partial(self._move_part, k, Noise(own, shared[k])) for k, own in enumerate(noise.own)]
        moved, total = in_order(order, moves, (state, empty_info(state)))
        # NaN marks a start that one part has refused. Keep it, or another part's move would hide the error.
        kept = select(jnp.isnan(state.log_density), state._replace(memory=None), moved._replace(memory=None))
        state = kept._replace(memory=moved.memory)
        info = averaged(total, len(moves if order is None else order))
        return state, info._replace(energy=-state.log_density)

    def real_leaves(self, position: PyTree) -> PyTree:
        return jax.tree.map(lambda *flags: any(flags), *(part.real_leaves(position) for part in self.parts))

    def displace(self, free: PyTree, offsets: PyTree) -> PyTree:
        return max(self.parts, key=lambda part: part.continuous).displace(free, offsets)

    def check(self, positions: PyTree) -> None:
        for part in self.parts:
            part.aimed(self).check(positions)

    def adapter(self) -> Adapter:
        return EachPart()

    def end_warmup(self, state: State) -> State:
        pairs = zip(self.parts, state.memory, strict=True)
        reports = tuple(old._replace(state=part.end_warmup(old.state)) for part, old in pairs)
        return state._replace(memory=reports)

    def open(self, index: int, state: State) -> tuple[Kernel, State]:
        """A part, with its target, and the state that it moves from."""
        part = self.for_part(index, state)
        start = self.enter(index, part, state)
        # Other moves have made its last gradient stale.
        return part, part.evaluate(start.free) if part.uses_gradient else start

    def close(self, index: int, part: Kernel, state: State, moved: State) -> State:
        """The whole state, once the part from `open` has moved."""
        if _needs_fresh_density(part):
            moved = moved._replace(log_density=part.free_log_density(moved.free))
        return self.leave(index, state, moved)

    def report(self, index: int, part: Kernel, start: State, noise: Noise) -> Report:
        """Move the part from `open`."""
        return Report.of(part, start, noise)

    def _move_part(self, index: int, noise: Noise, carry: tuple[State, Info]) -> tuple[State, Info]:
        state, total = carry
        part, start = self.open(index, state)
        reports = state.memory
        report = self.report(index, part, start._replace(memory=reports[index].state.memory), noise)
        reports = *reports[:index], report, *reports[index + 1 :]
        state = self.close(index, part, state, report.state)._replace(memory=reports)
        count = report.info.num_evaluations + part.uses_gradient + _needs_fresh_density(part)
        return state, merged(total, report.info._replace(num_evaluations=count))


class InTurn(Sequential):
    """Every part moves once in a step.

    Attributes:
        order: "fixed", or "random" for a new permutation in each step.
    """

    _: KW_ONLY
    order: Literal["fixed", "random"] = static(default="fixed")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.order not in ("fixed", "random"):
            raise ValueError(f"order must be 'fixed' or 'random', but is {self.order!r}.")

    def sequence(self, key: jax.Array) -> jax.Array | None:
        return None if self.order == "fixed" else jax.random.permutation(key, len(self.parts))


def in_order(order: jax.Array | None, moves: Sequence[Callable[[Any], Any]], carry: Any) -> Any:
    """Pass `carry` through the `moves` that a `sequence` names."""
    if order is None:
        return reduce(lambda carry, move: move(carry), moves, carry)
    return jax.lax.fori_loop(0, len(order), lambda k, carry: jax.lax.switch(order[k], moves, carry), carry)


def _needs_fresh_density(part: Kernel) -> bool:
    """Whether its states hold a running sum or an estimate, so the next part needs a fresh log density."""
    return getattr(part, "change", None) is not None or not part.exact


class _Listed(Sequential):
    kernels: Sequence[Any]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.kernels, Sequence):
            raise TypeError(
                f"kernels must be a list of kernels, but is of type {type(self.kernels).__name__}."
            )
        self._set(kernels=self.adopt("kernels", self.kernels))

    @property
    def parts(self) -> Sequence[Kernel]:
        return self.kernels

    def with_parts(self, parts: Sequence[Kernel]) -> Self:
        return self.replace(kernels=parts)


class Cycle(_Listed, InTurn):
    """Move by each of `kernels`, in a "fixed" or a "random" `order`. Each targets `log_density`.

    Example:
        >>> kernel = jaxmc.Cycle(lambda x: -0.5 * x**2, [jaxmc.RandomWalk, jaxmc.MALA])
        >>> jaxmc.run(kernel, np.zeros(8), key=jax.random.key(0), num_steps=100).draws.shape
        (8, 100)

    References:
        Tierney (1994), Markov chains for exploring posterior distributions.
    """


class Mixture(_Listed):
    """Move by one of `kernels`, chosen in proportion to `weights`. Each targets `log_density`.

    Chains that step together share the choice, so that only the chosen kernel is computed.

    Example:
        >>> def log_density(x):
        ...     return -0.5 * x**2
        >>> short, long = jaxmc.RandomWalk(log_density, 1.0), jaxmc.RandomWalk(log_density, 30.0)
        >>> kernel = jaxmc.Mixture(log_density, [short, long], weights=[0.9, 0.1])
        >>> jaxmc.run(kernel, np.zeros(8), key=jax.random.key(0), num_steps=100).draws.shape
        (8, 100)

    References:
        Tierney (1994), Markov chains for exploring posterior distributions.
    """

    weights: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        weights = np.ones(len(self.parts)) if self.weights is None else self.weights
        self._set(weights=arguments.real_array("weights", weights, 1, positive=True))
        if len(self.weights) != len(self.parts):
            raise ValueError(f"There are {len(self.parts)} kernels, but {len(self.weights)} weights.")

    def sequence(self, key: jax.Array) -> jax.Array | None:
        # A copy, since JAX would remember the precision in which it first saw the array.
        return jax.random.categorical(key, jnp.log(self.weights.copy()), shape=(1,))
