"""Evaluate a jaxpr with some of its operations replaced."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxmc.base.jaxprs import Jaxpr, Literal, source_info_util

CUSTOM_DERIVATIVES = "custom_jvp_call", "custom_vjp_call"

type Rule = Callable[[Any, list[Any]], Sequence[Any]]
"""`rule(equation, operands)` returns the equation's results."""


def interpret(
    jaxpr: Any, inputs: Sequence[Any], rule: Rule, constant: Callable[[Any], Any] = lambda value: value
) -> list[Any]:
    """The outputs of a jaxpr, with each equation evaluated by `rule` and each `constant` converted."""
    given = [*map(constant, jaxpr.consts), *inputs]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

    def read(atom: Any) -> Any:
        return constant(atom.val) if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        with source_info_util.user_context(equation.source_info.traceback), equation.ctx.manager:
            results = rule(equation, list(map(read, equation.invars)))
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def apply(equation: Any, operands: Sequence[Any], **changes: Any) -> list[Any]:
    """The results of an equation's own operation, with some of its parameters changed."""
    primitive = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(equation.params | changes))
    return list(results) if primitive.multiple_results else [results]


def map_params(function: Callable[[Any], Any], params: Any) -> Any:
    """`function` of each parameter, and of each member of those that are sequences, such as branches."""
    if isinstance(params, dict):
        return {name: map_params(function, value) for name, value in params.items()}
    if isinstance(params, tuple) and (type(params) is tuple or any(isinstance(x, Jaxpr) for x in params)):
        members = [map_params(function, value) for value in params]
        return type(params)(*members) if hasattr(params, "_fields") else tuple(members)
    return function(params)


def retraced(evaluate: Callable[[list[Any]], Sequence[Any]], types: Sequence[Any]) -> Any:
    """The jaxpr of `evaluate(inputs)`, to take the place of a loop's body or the like."""
    return jax.make_jaxpr(lambda *inputs: list(evaluate(list(inputs))))(*types)
