"""Gibbs sampling over named blocks of the position."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxmc.base import arguments
from jaxmc.base.module import Module, PyTree, Scalar, static
from jaxmc.core.composite import Report, is_class, no_density
from jaxmc.core.kernel import Kernel
from jaxmc.core.noise import Noise
from jaxmc.core.state import Info, State, typed
from jaxmc.core.target import Target
from jaxmc.functions.user_code import call
from jaxmc.kernels.compositions import InTurn


class Blocks(Module):
    """The blocks in order: for each, a name or a tuple of names, and its kernel."""

    names: tuple[Any, ...] = static()
    kernels: tuple[Kernel, ...]

    def __getitem__(self, name: Any) -> Kernel:
        return self.kernels[self.names.index(name)]


class Gibbs(InTurn):
    """Update each block of a dictionary position in turn, given the rest (Geman and Geman, 1984).

    Attributes:
        blocks: A mapping from a name, or a tuple of names, to its update. That is a kernel or a kernel class,
            which then targets the block's conditional. Or it is `draw(key, position, *args)`, which returns
            an exact draw of the block: its value, or a dictionary for a tuple of names.
        order: "fixed", or "random" for a new permutation in each step.

    Example:
        >>> log_density = lambda p: -0.5 * (p["a"] ** 2 + (p["b"] - p["a"]) ** 2)
        >>> draw_b = lambda key, p: p["a"] + jax.random.normal(key)
        >>> kernel = jaxmc.Gibbs(log_density, {"a": jaxmc.RandomWalk, "b": draw_b})
        >>> init = {"a": 0.0, "b": 0.0}
        >>> result = jaxmc.sample(log_density, init, key=jax.random.key(0), kernel=kernel, progress=False)
        >>> round(float(result.draws["b"].var()))
        2
    """

    blocks: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.blocks, Blocks):
            return
        if not isinstance(self.blocks, Mapping):
            raise TypeError(f"blocks must be a dictionary of updates, but is a {type(self.blocks).__name__}.")
        updates = []
        for name, update in self.blocks.items():
            own = getattr(update, "keywords", {}).get("constraints", getattr(update, "constraints", None))
            if own is not None:
                raise ValueError(f"Give constraints to Gibbs, and not to the kernel of block {name!r}.")
            is_draw = callable(update) and not isinstance(update, Kernel) and not is_class(update)
            updates.append(ExactDraw(no_density, update) if is_draw else update)
        self._set(blocks=Blocks(tuple(self.blocks), self.adopt("blocks", updates)))

    @property
    def parts(self) -> Sequence[Kernel]:
        return self.blocks.kernels

    def with_parts(self, parts: Sequence[Kernel]) -> Self:
        return self.replace(blocks=self.blocks.replace(kernels=tuple(parts)))

    def block(self, index: int, position: PyTree) -> PyTree:
        name = self.blocks.names[index]
        return {each: position[each] for each in name} if isinstance(name, tuple) else position[name]

    def for_part(self, index: int, state: State) -> Kernel:
        name, constraints, jacobian = self.blocks.names[index], None, None
        if self.constraints is not None:
            structure: Any = jax.tree.structure(state.position)
            listed = self.block(index, structure.unflatten(self.constraint_list(state.position)))
            constraints = listed if jax.tree.leaves(listed, _is_module) else None
            # With the other blocks' Jacobian, a part's log density is the whole one, and needs no conversion.
            own = Target(no_density, constraints=constraints).constrain(self.block(index, state.free))[1]
            jacobian = self.constrain(state.free)[1] - own
        conditional = Given(self.log_density, name, state.position, jacobian)
        target = Target(conditional, args=self.args, constraints=constraints)
        return self.parts[index].aimed(target, lambda function: Given(function, name, state.position))

    def enter(self, index: int, part: Kernel, state: State) -> State:
        free = None if part.constraints is None else self.block(index, state.free)
        return State(self.block(index, state.position), state.log_density, None, free)

    def leave(self, index: int, state: State, moved: State) -> State:
        name = self.blocks.names[index]
        free = None if self.constraints is None else _with(state.free, name, moved.free)
        return State(_with(state.position, name, moved.position), moved.log_density, None, free)

    def report(self, index: int, part: Kernel, start: State, noise: Noise) -> Report:
        following = self.parts[index + 1] if self.order == "fixed" and index + 1 < len(self.parts) else None
        if not (isinstance(part, ExactDraw) and isinstance(following, ExactDraw)):
            return super().report(index, part, start, noise)
        # An exact draw never reads the log density, so of consecutive ones only the last evaluates it.
        value = part.sample(start.position, noise.own)
        moved = part.state_at(part.unconstrain(value), start.log_density)._replace(position=value)
        return Report(moved, typed(Info(1.0, True, False, -moved.log_density, 0), moved), start.free, None)

    def real_leaves(self, position: PyTree) -> PyTree:
        named = {each for name in self.blocks.names for each in (name if isinstance(name, tuple) else [name])}
        rule = f"The position must be a dictionary whose entries are the blocks' {sorted(named)}"
        if not isinstance(position, dict):
            raise ValueError(f"{rule}, but is a {type(position).__name__}.")
        if set(position) != named:
            raise ValueError(f"{rule}, but has {sorted(position)}.")
        return self._blockwise(lambda part, block: part.real_leaves(block), position)

    def displace(self, free: PyTree, offsets: PyTree) -> PyTree:
        return self._blockwise(lambda part, *blocks: part.displace(*blocks), free, offsets)

    def check(self, positions: PyTree) -> None:
        first = jax.tree.map(lambda leaf: leaf[0], positions)
        state = self.state_at(self.unconstrain(first), jnp.zeros(()))
        for index in range(len(self.parts)):
            self.for_part(index, state).check(self.block(index, positions))

    def _blockwise(self, function: Callable[..., PyTree], *trees: PyTree) -> PyTree:
        result = trees[0]
        for index, (name, part) in enumerate(zip(self.blocks.names, self.parts, strict=True)):
            result = _with(result, name, function(part, *(self.block(index, tree) for tree in trees)))
        return result


class Given(Module):
    """A function of the whole position, as a function of one block, plus an optional constant."""

    function: Callable[..., Any]
    name: Any = static()
    position: PyTree
    constant: Scalar = None

    def __call__(self, block: PyTree, *more: Any) -> Any:
        value = self.function(_with(self.position, self.name, block), *more)
        return value if self.constant is None else value + self.constant


class ExactDraw(Kernel):
    """A block's exact conditional draw, as a kernel."""

    conditional: Callable[..., PyTree]

    def aimed(self, target: Target, adapt: Callable[[Any], Any] | None = None) -> Self:
        if adapt is not None and not isinstance(adapt(no_density), Given):
            raise ValueError(
                "An exact conditional draw is not exact at other temperatures. Give that block a kernel."
            )
        return super().aimed(target)

    def displace(self, free: PyTree, offsets: PyTree) -> PyTree:
        return jax.tree.map(
            lambda x, offset: x + offset.astype(x.dtype) if x.dtype.kind == "f" else x, free, offsets
        )

    def sample(self, position: PyTree, key: jax.Array) -> PyTree:
        """A draw of the block, which is now at `position`."""
        given: Any = self.log_density
        whole = position
        while isinstance(given, Given):
            whole, given = _with(given.position, given.name, whole), given.function
        return arguments.like("A conditional draw", position, call(self.conditional, key, whole, *self.args))

    def at(self, value: PyTree) -> State:
        """The state at a draw."""
        return self.evaluate(self.unconstrain(value))._replace(position=value)

    def step(self, state: State, key: jax.Array) -> tuple[State, Info]:
        moved = self.at(self.sample(state.position, key))
        # A draw outside the support shows a wrong conditional, or one that has underflowed.
        return moved, Info(1.0, True, ~jnp.isfinite(moved.log_density), -moved.log_density, 1)


def _with(position: PyTree, name: Any, block: PyTree) -> PyTree:
    return {**position, **(block if isinstance(name, tuple) else {name: block})}


def _is_module(node: Any) -> bool:
    return isinstance(node, Module)
