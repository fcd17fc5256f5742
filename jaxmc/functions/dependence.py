"""What the operations of a traced function depend on."""

import functools
import hashlib
import math
import operator
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from jaxmc.base.arguments import is_traced, raw
from jaxmc.base.jaxprs import Literal, jaxprs_in_params
from jaxmc.base.module import PyTree

_ADDRESS = re.compile(" at 0x[0-9a-f]+")

STEPPED = frozenset({"lt", "le", "gt", "ge", "argmax", "argmin", "sign", "floor", "ceil", "round"})
"""The operations whose result jumps as a real input moves. Autodiff sees no slope in them."""

_FREE = {"broadcast_in_dim", "convert_element_type", "reshape", "slice", "squeeze", "dynamic_slice"}
_TRANSCENDENTAL = {"exp", "expm1", "log", "log1p", "logistic", "tanh", "pow", "erf", "lgamma", "sin", "cos"}
_FACTORISATIONS = {"cholesky", "triangular_solve", "lu", "eigh", "qr", "svd"}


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
    """Each operation, inner ones too, whatever it depends on. A function that is called twice counts once."""
    pending, visited = [jaxpr], set()
    while pending:
        for equation in pending.pop().eqns:
            yield equation
            for inner in jaxprs_in_params(equation.params) if equation.params else ():
                if id(inner) not in visited:
                    visited.add(id(inner))
                    pending.append(inner)


def fingerprint(jaxpr: Any) -> tuple[bytes, str]:
    """A digest of what a jaxpr computes that is the same in every process, and the addresses that it holds.

    Those are of Python objects, such as callbacks. The arrays that inner functions close over count too.
    """
    digest, addresses, known = hashlib.sha256(), list[str](), dict[int, int]()

    def add(jaxpr: Any) -> int:
        places = {id(var): k for k, var in enumerate((*jaxpr.constvars, *jaxpr.invars))}

        def operand(var: Any) -> Any:
            if not isinstance(var, Literal):
                return places[id(var)]
            return None if is_traced(var.val) else (np.asarray(raw(var.val)).tobytes(), str(var.aval))

        steps: list[Any] = [str(var.aval) for var in (*jaxpr.constvars, *jaxpr.invars)]
        for equation in jaxpr.eqns:
            name, settings = equation.primitive.name, equation.params.items()
            # The rules of a custom derivative are made anew at each trace.
            is_call = name == "jit" or (
                name.startswith("custom_") and name.endswith("_call") and "vmap" not in name
            )
            steps.append(
                (name, *map(operand, equation.invars), *(setting(value, is_call) for _, value in settings))
            )
            for var in equation.outvars:
                places[id(var)] = len(steps), len(places)  # type: ignore[assignment]
        text = repr([*steps, *map(operand, jaxpr.outvars)])
        addresses.extend(_ADDRESS.findall(text))
        digest.update(_ADDRESS.sub("", text).encode())
        return len(known)

    def setting(value: Any, is_call: bool) -> Any:
        if hasattr(value, "eqns"):
            if id(value) not in known:
                add_arrays(digest, getattr(value, "consts", ()))
                known[id(value)] = add(getattr(value, "jaxpr", value))
            return "function", known[id(value)]
        if isinstance(value, tuple | list):
            return [setting(each, is_call) for each in value if not is_call]
        return getattr(getattr(value, "debug_info", None), "func_name", None) if is_call else value

    add(jaxpr)
    return digest.digest(), "".join(addresses)


def add_arrays(digest: Any, arrays: Sequence[Any]) -> None:
    """Add the bytes of those that have values."""
    for array in arrays:
        if not is_traced(array):
            digest.update(np.ravel(raw(array)).view(np.uint8).data)


def has_fixed_cost(jaxpr: Any) -> bool:
    """Whether it is free of loops of unknown length, and of calls to Python."""
    names = {each.primitive.name for each in all_equations(jaxpr)}
    return not any(name == "while" or name.endswith("callback") for name in names)


def largest_array(jaxpr: Any, num_fixed: int) -> int:
    """The size of the largest result that depends on the inputs after the first `num_fixed`."""
    marks = [int(index >= num_fixed) for index in range(len(jaxpr.invars))]
    sizes = (getattr(var.aval, "size", 1) for each, _ in equations(jaxpr, marks) for var in each.outvars)
    return max(1, max(sizes, default=1))


def work(jaxpr: Any) -> float:
    """A rough count of the cheap operations on one number that it is worth, with each `while` run once."""
    total = 0.0
    for equation in jaxpr.eqns:
        name, inner = equation.primitive.name, sum(map(work, jaxprs_in_params(equation.params)))
        size = max((getattr(var.aval, "size", 1) for var in (*equation.invars, *equation.outvars)), default=1)
        if inner:
            total += inner * equation.params.get("length", 1)
        elif name == "dot_general":
            summed = [equation.invars[0].aval.shape[k] for k in equation.params["dimension_numbers"][0][0]]
            total += equation.outvars[0].aval.size * math.prod(summed) / 8
        elif name in _FACTORISATIONS:
            total += 5000 + size**1.5
        else:
            total += size * (8 if name in _TRANSCENDENTAL else name not in _FREE)
    return total
