"""`jit` for jaxmc's own outermost programs, with what makes them fast on a CPU."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata

from jaxmc.core.dependence import all_equations
from jaxmc.core.host import on_cpu

MANY_LOGS = 512
"""Fewer logarithms than this at once do not repay the compilation of a series."""

SMALL_ARRAY = 1024
"""A loop over larger arrays gains nothing by being one kernel, and XLA may need a library to sum them."""

LONG_SCAN = 8
"""XLA may remove a loop of very few turns, and cannot make one kernel of what is left."""

_TYPES = "bool", "int32", "int64", "float32", "float64"
_PLAIN = frozenset(
    """abs add add_any and broadcast_in_dim concatenate convert_element_type copy cos custom_jvp_call div eq
    exp expm1 ge gt integer_pow is_finite jit le log log1p logistic lt max min mul ne neg not or pad pow
    reduce_max reduce_sum reshape rsqrt select_n sign sin slice split sqrt square squeeze stack stop_gradient
    sub tanh transpose unstack
    """.split()  # noqa: SIM905
)
"""The types and operations that XLA is known to compile into one kernel."""


def outermost_jit(function: Callable[..., Any], num_static: int) -> Callable[..., Any]:
    """`jax.jit`, with the first arguments static. What it returns cannot be called under a transformation.

    It uses the whole width of the vector unit. It also mends two things that are slow on a CPU in
    jaxlib 0.10: float64 logarithms are taken one at a time, and each operation of a scan is a call.
    """

    @functools.wraps(function)
    def mended(*given: Any) -> Any:
        if jax.__version_info__ >= (0, 11) or not on_cpu():
            return function(*given)
        fixed, rest = given[:num_static], given[num_static:]
        traced, shapes = jax.make_jaxpr(functools.partial(function, *fixed), return_shape=True)(*rest)
        results = jax.core.eval_jaxpr(_mended(traced).jaxpr, traced.consts, *jax.tree.leaves(rest))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return jax.jit(
        mended, static_argnums=range(num_static), compiler_options={"xla_cpu_prefer_vector_width": 512}
    )


def _mended(traced: Any) -> Any:
    def mend(equation: Any) -> Any:
        name, inputs = equation.primitive.name, [each.aval for each in equation.invars]
        if name in ("log", "log1p") and inputs[0].dtype == np.float64 and inputs[0].size >= MANY_LOGS:
            return calling(equation, log if name == "log" else log1p)
        if name == "scan" and _is_small(equation):
            return calling(equation, lambda *given: _as_one_kernel(equation, *given))
        params = jax.tree.map(lambda x: _mended(x) if isinstance(x, type(traced)) else x, equation.params)
        return equation.replace(params=params)

    def calling(equation: Any, function: Callable[..., Any]) -> Any:
        (call,) = jax.make_jaxpr(jax.jit(function))(*(each.aval for each in equation.invars)).eqns
        return equation.replace(primitive=call.primitive, params=call.params)

    return traced.replace(jaxpr=traced.jaxpr.replace(eqns=list(map(mend, traced.jaxpr.eqns))))


def _is_small(scan: Any) -> bool:
    def within(equation: Any, most: float) -> bool:
        arrays = (var.aval for var in (*equation.invars, *equation.outvars))
        return all(0 < each.size <= most and each.dtype.name in _TYPES for each in arrays)

    body = all_equations(scan.params["jaxpr"].jaxpr)
    return (
        scan.params["length"] >= LONG_SCAN * max(scan.params["unroll"] or math.inf, 1)
        and all(each.primitive.name in _PLAIN and within(each, SMALL_ARRAY) for each in body)
        and within(scan, math.inf)
    )


def _as_one_kernel(equation: Any, *inputs: jax.Array) -> list[jax.Array]:
    """XLA aborts on such a kernel if it has an unread input. So each is read, and barriers keep it so."""

    @jax.jit
    def call(*inputs: jax.Array) -> Any:
        read = sum(each[(0,) * each.ndim].astype(np.float32) for each in inputs)
        return read, equation.primitive.bind(*inputs, **equation.params)

    keep = jax.lax.optimization_barrier
    return keep(set_xla_metadata(call(*keep(inputs)), xla_cpu_small_call="true", inlineable="false"))[1]


def log(value: jax.Array) -> jax.Array:
    """Of float64, to rounding. With value = 2**power * rest, log(rest) = 2 atanh((rest - 1) / (rest + 1))."""
    bits = jax.lax.bitcast_convert_type(value, np.int64)
    power = (bits - np.sqrt(0.5).view(np.int64)) >> 52
    rest = jax.lax.bitcast_convert_type(bits - (power << 52), np.float64)
    ratio, series = (rest - 1) / (rest + 1), jnp.zeros((), np.float64)
    for odd in range(19, 0, -2):
        series = series * (ratio * ratio) + 2 / odd
    found = power.astype(np.int32).astype(np.float64) * math.log(2) + ratio * series
    return jnp.where(
        value > 0, jnp.where(value < np.inf, found, value), jnp.where(value == 0, -np.inf, np.nan)
    )


def log1p(value: jax.Array) -> jax.Array:
    """Of float64. What rounding takes from 1 + value is added back, to first order."""
    total = 1 + value
    regular = (total > 0) & (total < np.inf)
    # The `where` also keeps XLA from simplifying (1 + value) - 1 to value.
    lost = value - (jnp.where(regular, total, 1) - 1)
    return log(total) + jnp.where(regular, lost / total, 0)
