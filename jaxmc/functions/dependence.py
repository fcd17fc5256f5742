"""What the operations of a traced function depend on."""

import functools
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

from jaxmc.base.arguments import is_traced, raw
from jaxmc.base.module import PyTree

STEPPED = frozenset({"lt", "le", "gt", "ge", "argmax", "argmin", "sign", "floor", "ceil", "round"})
"""The operations whose result jumps as a real input moves. Autodiff sees no slope in them."""


def equations(jaxpr: Any, marks: Sequence[int]) -> Iterator[tuple[Any, int]]:
    """Each operation, inner ones too, with the union of the bit marks of the inputs that reach it."""
    # Operands line up with the last inputs of a called function or a branch.
    known = {id(var): mark for var, mark in zip(jaxpr.invars[::-1], marks[::-1], strict=False)}
    for equation in jaxpr.eqns:
        operands = [known.get(id(var), 0) for var in equation.invars]
        if mark := functools.reduce(operator.or_, operands, 0):
            known.update(dict.fromkeys(map(id, equation.outvars), mark))
            yield equation, mark
            if equation.primitive.name in ("scan", "while"):  # Any input may reach a loop's carry.
                operands = [mark] * len(operands)
            for inner in jaxprs_in_params(equation.params):
                yield from equations(inner, operands)


def joins(jaxpr: Any, marks: Sequence[int], names: Collection[str]) -> bool:
    """Whether the outputs need an operation on reals, among `names`, that every kind of mark reaches."""
    every = functools.reduce(operator.or_, marks, 0)
    needed, _ = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    return any(
        mark == every and equation.primitive.name in names and equation.invars[0].aval.dtype.kind == "f"
        for equation, mark in equations(needed, marks)
    )


def hoisted(function: Callable[..., PyTree], *examples: PyTree) -> tuple[Any, list[Any], PyTree]:
    """A jaxpr whose first inputs are all that `function` closes over, their values, and its output shapes."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*examples)
    flat = jax.make_jaxpr(lambda *given: jax.core.eval_jaxpr(traced.jaxpr, given[0], *given[1]))
    return flat(traced.consts, jax.tree.leaves(examples)).jaxpr, list(traced.consts), shapes


def chooses(function: Callable[[PyTree, jax.Array], PyTree], position: PyTree) -> bool:
    """Whether `function(position, key)` is a random choice that is no smooth function of its noise."""
    jaxpr, _, shapes = hoisted(function, position, jax.random.key(0, impl="threefry2x32"))
    discrete = any(leaf.dtype.kind != "f" for leaf in jax.tree.leaves(shapes))
    return discrete or joins(jaxpr, [1] * (len(jaxpr.invars) - 1) + [2], STEPPED)


def all_equations(jaxpr: Any) -> Iterator[Any]:
    """Each operation, inner ones too, whatever it depends on."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from all_equations(inner)


def held_numbers(jaxpr: Any) -> Iterator[bytes]:
    """What the text of a jaxpr may leave out: exact literals, and the arrays of inner functions."""
    for equation in all_equations(jaxpr):
        values = [operand.val for operand in equation.invars if isinstance(operand, Literal)]
        values += [
            each for inner in jax.tree.leaves(equation.params) for each in getattr(inner, "consts", ())
        ]
        yield from (np.asarray(raw(value)).tobytes() for value in values if not is_traced(value))


def has_fixed_cost(jaxpr: Any) -> bool:
    """Whether it is free of loops of unknown length, and of calls to Python."""
    names = {each.primitive.name for each in all_equations(jaxpr)}
    return not any(name == "while" or name.endswith("callback") for name in names)


def largest_array(jaxpr: Any, num_fixed: int) -> int:
    """The size of the largest result that depends on the inputs after the first `num_fixed`."""
    marks = [int(index >= num_fixed) for index in range(len(jaxpr.invars))]
    sizes = (getattr(var.aval, "size", 1) for each, _ in equations(jaxpr, marks) for var in each.outvars)
    return max(1, max(sizes, default=1))
