"""Evaluate a function in 64 bits throughout, whatever narrower arrays it closes over or makes."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.base.constants import fresh_constants
from jaxmc.base.jaxprs import Jaxpr
from jaxmc.base.module import PyTree
from jaxmc.functions.callbacks import by_words, passes_numbers
from jaxmc.functions.dependence import all_equations
from jaxmc.functions.rewriting import CUSTOM_DERIVATIVES, apply, interpret, map_params, retraced

FLOATS: dict[Any, Any] = {np.dtype("float32"): np.dtype(float), np.dtype("complex64"): np.dtype(complex)}
NUMBERS = FLOATS | {np.dtype("int32"): np.dtype("int64")}

_FIXED_TYPES = frozenset({"bitcast_convert_type", "ffi_call", "lu_pivots_to_permutation", "nextafter"})
"""Operations whose meaning depends on their types. So does that of any which holds Python code."""

_MIXED = (
    "This function only runs with JAX's 64-bit mode off, because a loop or a branch in it meets both 32-bit "
    "and 64-bit values. It is evaluated in float64 on your arrays as they are, but single numbers written in "
    "it keep seven digits. To keep them all, make its arrays with NumPy, or pass them in args. JAX said: "
)


def in_float64(function: Callable[[Sequence[Any]], PyTree], inputs: Sequence[Any]) -> PyTree:
    """`function(inputs)`, for a list of arrays, with float64 wherever it would have float32.

    A function written for JAX's default mode may not accept float64, as when a scan starts from a float32
    array. It is then traced with types that it accepts, and that trace is evaluated in float64.
    """
    types, errors = list(map(jax.typeof, inputs)), list[Exception]()
    narrowing = {wide: narrow for narrow, wide in NUMBERS.items()}
    weak = [each.update(weak_type=True) if each.dtype in narrowing else each for each in types]
    narrow = [each.update(dtype=narrowing.get(each.dtype, each.dtype)) for each in types]
    for x64, given in ((True, types), (True, weak), (False, narrow)):
        try:
            with jax.enable_x64(x64), fresh_constants() as conversions:
                jaxpr, rebuild = _traced(function, given)
                _try_mixed_derivatives(jaxpr)
        except (OverflowError, TypeError, ValueError) as error:
            errors.append(error)
            continue
        if not x64:
            warnings.warn(_MIXED + str(errors[0]).splitlines()[0], stacklevel=2)
        originals = {id(typed): array for array, typed in conversions.values()}
        widening = _Widening(FLOATS if x64 else NUMBERS, originals, x64)
        if x64 and not widening.changes(jaxpr):
            return rebuild(jax.core.eval_jaxpr(jaxpr, jaxpr.consts, *inputs))
        return rebuild(widening.evaluate(jaxpr, inputs))
    raise errors[0]


def _traced(function: Callable[[Sequence[Any]], PyTree], types: Sequence[Any]) -> tuple[Any, Any]:
    """A jaxpr for the arrays that `function` returns, and the way back from these to all it returns."""
    returned: list[Any] = []

    def arrays(inputs: Sequence[Any]) -> list[Any]:
        leaves, structure = jax.tree.flatten(function(inputs))
        returned[:] = structure, [None if isinstance(leaf, jax.Array) else leaf for leaf in leaves]
        return [leaf for leaf in leaves if isinstance(leaf, jax.Array)]

    def rebuild(outputs: Sequence[Any]) -> PyTree:
        (structure, leaves), rest = returned, iter(outputs)
        return structure.unflatten([next(rest) if leaf is None else leaf for leaf in leaves])

    return retraced(arrays, types), rebuild


def _try_mixed_derivatives(jaxpr: Any) -> None:
    """Raise if a custom derivative cannot take the mix of precisions that its function took, as in odeint."""
    for equation in all_equations(jaxpr):
        types = [var.aval for var in equation.invars]
        if (
            equation.primitive.name in CUSTOM_DERIVATIVES
            and len({types[k].dtype for k in _inexact(types)}) > 1
        ):
            with suppress(NotImplementedError):  # It has no derivative at any types.
                more = [var.aval for var in equation.outvars]
                _derivative(equation, _backward, [more[k] for k in _inexact(more)])


def _derivative(equation: Any, rule: Callable[..., Any], more: Sequence[Any]) -> Any:
    """The jaxpr of `rule(function, real operands, more)`. It takes all the operands, and then `more`."""
    types, outputs = ([var.aval for var in each] for each in (equation.invars, equation.outvars))
    real = _inexact(types, equation.params["num_consts"])

    def flat(inputs: list[Any]) -> Any:
        def function(*moved: Any) -> list[Any]:
            results = apply(equation, _replaced(inputs[: len(types)], real, moved))
            return [results[k] for k in _inexact(outputs)]

        return rule(function, [inputs[k] for k in real], inputs[len(types) :])

    return retraced(flat, [*types, *more])


def _forward(function: Callable[..., Any], primals: list[Any], tangents: list[Any]) -> Any:
    return jax.jvp(function, primals, tangents)[1]


def _backward(function: Callable[..., Any], primals: list[Any], cotangents: list[Any]) -> Any:
    return jax.vjp(function, *primals)[1](cotangents)


class _Widening(NamedTuple):
    """Replaces each of `dtypes` in a jaxpr that was traced in the mode `x64`.

    `originals` has the NumPy array that each constant was made from, by the constant's identity.
    """

    dtypes: Mapping[Any, Any]
    originals: Mapping[int, np.ndarray]
    x64: bool

    def changes(self, jaxpr: Any) -> bool:
        equations = list(all_equations(jaxpr))
        results = [*jaxpr.outvars, *(var for each in equations for var in each.outvars)]
        narrow = any(getattr(var.aval, "dtype", None) in self.dtypes for var in results)
        return narrow or any(map(passes_numbers, equations))

    def evaluate(self, jaxpr: Any, inputs: Sequence[Any]) -> list[Any]:
        return interpret(jaxpr, self._cast(inputs, jaxpr.in_avals), self._rule, self._constant)

    def _type(self, aval: Any) -> Any:
        dtype = getattr(aval, "dtype", None)
        return aval.update(dtype=self.dtypes[dtype]) if dtype in self.dtypes else aval

    def _cast(self, values: Sequence[Any], avals: Sequence[Any]) -> list[Any]:
        return _cast(values, list(map(self._type, avals)))

    def _constant(self, value: Any) -> Any:
        if (dtype := self.dtypes.get(getattr(value, "dtype", None))) is None:
            return value
        if isinstance(value, jax.core.Tracer):
            return value.astype(dtype)
        return np.array(self.originals.get(id(value), value), dtype)

    def _param(self, value: Any) -> Any:
        if isinstance(value, Jaxpr):
            types = list(map(self._type, value.in_avals))
            return retraced(lambda inputs: self.evaluate(value, inputs), types)
        return self.dtypes.get(value, value) if isinstance(value, np.dtype) else value

    def _rule(self, equation: Any, operands: list[Any]) -> Sequence[Any]:
        name, types = equation.primitive.name, [var.aval for var in equation.invars]
        if name in CUSTOM_DERIVATIVES:
            return self._with_derivative(equation)(*operands)
        if passes_numbers(equation):
            dtypes = [self._type(var.aval).dtype for var in equation.outvars]
            return by_words(equation, _cast(operands, types), dtypes)
        held = jax.tree.leaves(list(equation.params.values()))
        if name in _FIXED_TYPES or (name not in ("jit", "reduce", "remat2") and any(map(callable, held))):
            results = apply(equation, _cast(operands, types))
        else:
            operands[:1] = _cast(operands[:1], types[:1]) if name == "cond" else operands[:1]
            results = apply(equation, operands, **map_params(self._param, equation.params))
        return self._cast(results, [var.aval for var in equation.outvars])

    def _with_derivative(self, equation: Any) -> Callable[..., list[Any]]:
        """A function with a custom derivative, whose rule is traced at its own types and widened too."""
        types, outputs = ([var.aval for var in each] for each in (equation.invars, equation.outvars))
        real, smooth = _inexact(types, equation.params["num_consts"]), _inexact(outputs)

        def widened(rule: Callable[..., Any], values: Sequence[Any], more: Sequence[Any]) -> list[Any]:
            with jax.enable_x64(self.x64), fresh_constants():
                jaxpr = _derivative(equation, rule, more)
            return self.evaluate(jaxpr, values)

        def value(*inputs: Any) -> list[Any]:
            return self.evaluate(equation.params["call_jaxpr"], inputs)

        def forward(inputs: Any, tangents: Any) -> Any:
            given, more = [*inputs, *(tangents[k] for k in real)], [types[k] for k in real]
            slopes = widened(_forward, given, more)
            zeros = [np.zeros(each.shape, jax.dtypes.float0) for each in outputs]
            return value(*inputs), _replaced(zeros, smooth, slopes)

        def backward(inputs: Any, cotangents: Any) -> Any:
            given, more = [*inputs, *(cotangents[k] for k in smooth)], [outputs[k] for k in smooth]
            slopes = widened(_backward, given, more)
            return tuple(_replaced([None] * len(types), real, slopes))

        if equation.primitive.name == "custom_jvp_call":
            with_jvp = jax.custom_jvp(value)
            with_jvp.defjvp(forward)
            return with_jvp
        with_vjp = jax.custom_vjp(value)
        with_vjp.defvjp(lambda *inputs: (value(*inputs), inputs), backward)
        return with_vjp


def _inexact(types: Sequence[Any], first: int = 0) -> list[int]:
    return [k for k in range(first, len(types)) if jnp.issubdtype(types[k].dtype, jnp.inexact)]


def _cast(values: Sequence[Any], types: Sequence[Any]) -> list[Any]:
    def cast(value: Any, wanted: Any) -> Any:
        dtype: Any = getattr(wanted, "dtype", None)
        same = getattr(jax.typeof(value), "dtype", None) == dtype
        return value if same else jax.lax.convert_element_type(value, dtype)

    return list(map(cast, values, types))


def _replaced(values: Sequence[Any], places: Sequence[int], new: Sequence[Any]) -> list[Any]:
    changes = dict(zip(places, new, strict=True))
    return [changes.get(k, value) for k, value in enumerate(values)]
