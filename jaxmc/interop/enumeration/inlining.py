"""Inline the calls and loops that discrete variables pass through, so that each entry's inputs are known."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters.partial_eval import dce_jaxpr

from jaxmc.functions.dependence import hoisted
from jaxmc.functions.rewriting import CUSTOM_DERIVATIVES, apply, interpret

_CALLS = "jit", "closed_call", "remat2", *CUSTOM_DERIVATIVES


def inlined(jaxpr: Any, inputs: Sequence[Any], marked: Sequence[bool], loops: bool = True) -> list[Any]:
    """The outputs of a jaxpr, with the calls and scans that a `marked` input reaches inlined."""
    reached = {id(var) for var, flag in zip(jaxpr.invars, marked, strict=True) if flag}
    columns: dict[int, list[tuple[Any, bool]]] = {}  # Of stacked indices: each, and whether it is marked.

    def rule(equation: Any, operands: list[Any]) -> Sequence[Any]:
        name, params = equation.primitive.name, equation.params
        flags = [id(var) in reached for var in equation.invars]
        if any(flags):
            reached.update(map(id, equation.outvars))
        if any(flags) and name in _CALLS:
            return inlined(params.get("call_jaxpr") or params["jaxpr"], operands, flags, loops)
        if any(flags) and name == "scan" and loops and params["length"]:
            mapped, constants, _ = hoisted(partial(_mapped, params), operands)
            return inlined(mapped, [*constants, *operands], [False] * len(constants) + flags, loops=False)
        if (
            any(flags)
            and name == "dot_general"
            and [var.aval.ndim for var in equation.invars] == [1, 1]
            and not equation.outvars[0].aval.ndim
        ):
            return [jnp.sum(operands[0] * operands[1], dtype=equation.outvars[0].aval.dtype)]
        if name == "concatenate" and equation.outvars[0].aval.shape[params["dimension"] :] == (len(flags),):
            columns[id(equation.outvars[0])] = list(zip(operands, flags, strict=True))
        if name == "gather" and all(flags) and id(equation.invars[1]) in columns:
            return _in_two_steps(equation, operands[0], operands[1], columns[id(equation.invars[1])])
        return apply(equation, operands)

    return interpret(jaxpr, inputs, rule)


def _in_two_steps(equation: Any, operand: Any, indices: Any, columns: list[tuple[Any, bool]]) -> list[Any]:
    """A lookup such as `rows[arange(n), z]`: first by the unmarked indices, which only moves entries."""
    numbers, sizes = equation.params["dimension_numbers"], equation.params["slice_sizes"]
    axes, batch = numbers.start_index_map, tuple(range(indices.ndim - 1))
    first = [k for k, axis in enumerate(axes) if not columns[k][1] and axis in numbers.collapsed_slice_dims]
    if not first:
        return apply(equation, [operand, indices])
    gone = {*(axes[k] for k in first), *numbers.operand_batching_dims}
    rest = {axis: len(batch) + k for k, axis in enumerate(sorted(set(range(operand.ndim)) - gone))}
    second = [k for k in range(len(axes)) if k not in first]
    options = {"mode": equation.params["mode"], "fill_value": equation.params["fill_value"]}
    rows = jax.lax.gather(
        operand,
        jnp.concatenate([columns[k][0] for k in first], -1),
        numbers._replace(
            offset_dims=tuple(rest.values()),
            collapsed_slice_dims=tuple(sorted(axes[k] for k in first)),
            start_index_map=tuple(axes[k] for k in first),
        ),
        [1 if axis in gone else length for axis, length in enumerate(operand.shape)],
        **options,
    )
    collapsed = tuple(rest[axis] for axis in numbers.collapsed_slice_dims if axis in rest)
    within = jax.lax.GatherDimensionNumbers(
        numbers.offset_dims, collapsed, tuple(rest[axes[k]] for k in second), batch, batch
    )
    return [
        jax.lax.gather(
            rows,
            jnp.concatenate([columns[k][0] for k in second], -1),
            within,
            [1] * len(batch) + [sizes[k] for k in rest],
            **options,
        )
    ]


def _mapped(params: Any, operands: list[Any]) -> list[Any]:
    """A scan as a map over its steps. A carry that only hands on the last step's value needs no loop."""
    body, length, (num_fixed, num_carried, _) = (
        params["jaxpr"],
        params["length"],
        map(len, params["ft_in"].unpack()),
    )
    carries, sliced = range(num_fixed, num_fixed + num_carried), range(num_fixed + num_carried, len(operands))
    operands = [jnp.asarray(x, var.aval.dtype) for x, var in zip(operands, body.invars, strict=True)]

    def in_order(steps: jax.Array) -> jax.Array:
        return steps[::-1] if params["reverse"] else steps

    @cache
    def part(*wanted: int) -> tuple[Callable[[dict[int, Any]], list[Any]], list[int]]:
        """The next values of some carries, from inputs keyed by their places, and the places that vary."""
        cut, used = dce_jaxpr(body, [k + num_fixed in wanted for k in range(len(body.outvars))])
        places = [k for k, flag in enumerate(used) if flag]
        return (
            lambda given: interpret(cut, [given.get(k, operands[k]) for k in places], apply),
            [k for k in places if k >= num_fixed],
        )

    def ancestors(carry: int) -> list[int]:
        found: set[int] = set()
        while more := {k for each in (carry, *found) for k in part(each)[1] if k in carries} - found:
            found |= more
        return sorted(found)

    @cache
    def history(place: int) -> jax.Array:
        """An input of the body, at each step."""
        if place in sliced:
            return in_order(operands[place])
        if place not in (group := ancestors(place)):
            step, needed = part(place)
            (after,) = jax.vmap(step, axis_size=length)({k: history(k) for k in needed})
            return jnp.concatenate([operands[place][None], after[:-1]])
        step, needed = part(*group)

        def advance(carried: dict[int, Any], row: dict[int, Any]) -> tuple[dict[int, Any], Any]:
            return dict(zip(group, step(carried | row), strict=True)), carried[place]

        rows = {k: history(k) for k in needed if k in sliced}
        return jax.lax.scan(advance, {k: operands[k] for k in group}, rows, length=length)[1]

    outputs = jax.vmap(lambda row: interpret(body, [*operands[:num_fixed], *row], apply), axis_size=length)(
        [history(k) for k in (*carries, *sliced)]
    )
    return [each[-1] for each in outputs[:num_carried]] + list(map(in_order, outputs[num_carried:]))
