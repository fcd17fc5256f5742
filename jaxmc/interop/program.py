"""A traced function, separated from its data, so that new data do not compile it again."""

import functools
import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from jaxmc.base.arguments import raw
from jaxmc.base.jaxprs import Literal
from jaxmc.base.module import PyTree
from jaxmc.functions.dependence import all_equations, hoisted
from jaxmc.functions.user_code import call

type Named = dict[str, Any]

_FIXED_RULES = (
    *(str(Path(jax.__file__).parent / "_src" / each) for each in ("lax/other.py", "nn", "scipy/special.py")),
    str(Path(__file__).parent / "enumeration"),
)
"""Custom derivatives that are defined here read nothing but their arguments."""


class Needs(NamedTuple):
    """What an output is computed from: whether any data, and which entries of a dictionary position."""

    data: bool
    position: frozenset[str]


class Program:
    """`program(position, data)`. Programs with the same operations are equal, and so share JAX's caches."""

    def __init__(self, position: PyTree, jaxpr: Any, shapes: PyTree) -> None:
        self._jaxpr, self.shapes = jaxpr, shapes
        self.position = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), position)
        self._num_data = len(jaxpr.invars) - len(jax.tree.leaves(position))
        self._rules = self._derivative()  # Now, before any data that it reads can change.

    def __call__(self, position: PyTree, data: Sequence[Any]) -> PyTree:
        # `sample` widens the short integers and the floats among its args, and the operations are typed.
        pairs = zip(data, self._jaxpr.invars, strict=False)
        data = [x if x.dtype == var.aval.dtype else x.astype(var.aval.dtype) for x, var in pairs]
        outputs = jax.core.eval_jaxpr(self._jaxpr, (), *data, *jax.tree.leaves(position))
        return jax.tree.unflatten(jax.tree.structure(self.shapes), outputs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def needs(self) -> dict[str, Needs]:
        """What each entry of a dictionary of outputs needs."""
        names, num_data = sorted(self.shapes), self._num_data
        used = {name: dce_jaxpr(self._jaxpr, [name == other for other in names])[1] for name in names}
        return {
            name: Needs(
                any(flags[:num_data]), frozenset(itertools.compress(sorted(self.position), flags[num_data:]))
            )
            for name, flags in used.items()
        }

    @functools.cached_property
    def _identity(self) -> tuple[Any, ...]:
        signature = _types(self.position), jax.tree.structure(self.shapes)
        return *signature, *_description(self._jaxpr), *self._rules

    def _derivative(self) -> tuple[Any, ...]:
        """A custom derivative may hold data of its own, which show only once it is traced."""
        if getattr(self.shapes, "shape", None) == () and any(map(_may_hold_data, all_equations(self._jaxpr))):
            inputs = self._jaxpr.invars[: self._num_data]
            data = [jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in inputs]
            both = jax.value_and_grad(lambda *given: self(*given), allow_int=True)
            with suppress(NotImplementedError, TypeError, ValueError):  # Then no kernel differentiates it.
                return _description(jax.make_jaxpr(both)(self.position, data))
        return ()


class Bound:
    """A program with its data, as a function of the position. Two are equal if both of these are."""

    def __init__(self, program: Program, data: Sequence[Any]) -> None:
        self.program, self.data = program, data

    @classmethod
    def of(cls, function: Callable[[PyTree], PyTree], position: PyTree) -> Self:
        """Trace `function` afresh, and keep the operations that it needs, with a copy of what they read."""
        jaxpr, constants, shapes = hoisted(functools.partial(call, function), position)
        whole = cls._cut(jaxpr, [True] * len(jaxpr.outvars), constants, position, shapes)
        return cls(whole.program, [x if isinstance(x, jax.Array) else np.array(x) for x in whole.data])

    @classmethod
    def _cut(
        cls, jaxpr: Any, outputs: list[bool], data: Sequence[Any], position: PyTree, shapes: PyTree
    ) -> Self:
        keep = [False] * len(data) + [True] * len(jax.tree.leaves(position))
        jaxpr, used = dce_jaxpr(jaxpr, outputs, instantiate=keep)
        return cls(Program(position, jaxpr, shapes), list(itertools.compress(data, used)))

    def __call__(self, position: PyTree) -> PyTree:
        return self.program(position, self.data)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Bound) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def part(self, index: int) -> Self:
        """One of the outputs, with only the operations and the data that it needs."""
        program = self.program
        outputs = [k == index for k, part in enumerate(program.shapes) for _ in jax.tree.leaves(part)]
        return self._cut(program._jaxpr, outputs, self.data, program.position, program.shapes[index])

    @functools.cached_property
    def _identity(self) -> tuple[Any, ...]:
        return self.program, *map(digest, self.data)


def digest(array: Any) -> tuple[Any, ...]:
    """A fingerprint of an array: its shape, its dtype and a hash of its bytes."""
    array = np.asarray(raw(array))
    return array.shape, array.dtype, hashlib.sha256(array.tobytes()).digest()


def _may_hold_data(equation: Any) -> bool:
    """Whether it has a custom derivative, other than that of a special function."""
    if not equation.primitive.name.startswith("custom_"):
        return False
    source = getattr(getattr(equation.params.get("call_jaxpr"), "debug_info", None), "func_src_info", "")
    return not any(place in source for place in _FIXED_RULES)


def _types(position: PyTree) -> tuple[Any, tuple[Any, ...]]:
    leaves, structure = jax.tree.flatten(position)
    return structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)


def _description(jaxpr: Any) -> tuple[Any, ...]:
    return str(jaxpr), *_unprinted(jaxpr)


def _unprinted(jaxpr: Any) -> Iterator[Any]:
    """Whatever decides the values of a jaxpr but does not show in its text."""
    yield from map(digest, getattr(jaxpr, "consts", ()))
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    operands = [*jaxpr.outvars, *(var for equation in jaxpr.eqns for var in equation.invars)]
    yield from (digest(var.val) for var in operands if isinstance(var, Literal))
    for equation in jaxpr.eqns:
        if "callback" in equation.primitive.name:
            yield object()  # Python code that may hold data of its own, so this equals no other program.
        for value in equation.params.values():
            for inner in value if isinstance(value, tuple) else (value,):
                if hasattr(inner, "eqns"):
                    yield from _unprinted(inner)
