"""Kernels that are made of other kernels."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

from jaxmc.base.module import PyTree
from jaxmc.core.kernel import Kernel, take_step
from jaxmc.core.noise import Noise
from jaxmc.core.state import Info, State, empty_info, typed
from jaxmc.core.target import Target


def no_density(position: PyTree, *args: Any) -> Any:
    """The log density that a part holds between moves, so that it keeps no second copy of the data."""
    raise TypeError("This kernel is a part of another. Give it a target with replace(log_density=...).")


def with_target[K: Kernel](kernel: K, target: Target | None) -> K:
    """`kernel` with the log density, args and constraints of `target`, or with none. Nothing is checked."""
    other, copied = target or Target(no_density), copy.copy(kernel)
    copied._set(log_density=other.log_density, args=other.args, constraints=other.constraints)
    return copied


def is_class(part: Any) -> bool:
    """Whether a part is given as a class, or a `functools.partial` of one."""
    return isinstance(getattr(part, "func", part), type)


class Report(NamedTuple):
    """The last move of one part. It holds the part's own memory, and is what the part is tuned from.

    Attributes:
        state: Where it ended.
        info: What happened.
        origin: The unconstrained position that it began at.
        slope: The gradient there, or None.
    """

    state: State
    info: Info
    origin: PyTree
    slope: PyTree

    @classmethod
    def at(cls, state: State) -> "Report":
        """Before any move."""
        return cls(state, empty_info(state), state.free, state.gradient)

    @classmethod
    def of(cls, part: Kernel, state: State, noise: Noise) -> "Report":
        """Make a move."""
        moved, info = take_step(part, state, noise)
        return cls(moved, typed(info, moved), state.free, state.gradient)


class Composite(Kernel):
    """A kernel with `parts`, each of which it gives a target whenever it moves."""

    @property
    def decides(self) -> bool | None:  # type: ignore[override]
        return any(part.decides for part in self.parts) or None

    @property
    def exact(self) -> bool:  # type: ignore[override]
        return all(part.exact for part in self.parts)

    @property
    def parts(self) -> Sequence[Kernel]:
        raise NotImplementedError

    def with_parts(self, parts: Sequence[Kernel]) -> Self:
        """The same kernel, with these parts."""
        raise NotImplementedError

    def block(self, index: int, position: PyTree) -> PyTree:
        """What a part moves, of a pytree like the position."""
        return position

    def sized(self, free: PyTree) -> Self:
        """With the defaults that suit a position of these shapes in unconstrained coordinates."""
        pairs = enumerate(self.parts)
        return self.with_parts(
            [part.sized(self.block(k, free)) if isinstance(part, Composite) else part for k, part in pairs]
        )

    def aimed(self, target: Target, adapt: Callable[[Any], Any] | None = None) -> Self:
        parts = [part.aimed(Target(no_density), adapt) for part in self.parts]
        return super().aimed(target).with_parts(parts)

    def adopt(self, name: str, parts: Sequence[Any]) -> tuple[Kernel, ...]:
        """Make kernels of `parts`, which may be classes. Take the args and constraints only they have."""
        kernels = []
        for part in parts:
            if is_class(part):
                part = part(self.log_density)
            if not isinstance(part, Kernel):
                raise TypeError(
                    f"{name} must hold kernels, such as jaxmc.HMC(log_density), but holds {part!r}."
                )
            if part.ensemble or type(part).prepare is not Kernel.prepare:
                raise TypeError(f"{type(part).__name__} cannot be a part of another kernel.")
            self._set(args=self.args or part.args)
            self._set(constraints=part.constraints if self.constraints is None else self.constraints)
            kernels.append(part.replace(log_density=no_density, args=(), constraints=None))
        if not kernels:
            raise ValueError(f"{name} must hold at least one kernel.")
        return tuple(kernels)
