"""One body of code, two ways to run it.

Known values are computed by NumPy, in float64 and with no compilation. Values that a JAX transformation is
tracing are computed by the same code in jax.numpy, in their own precision.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.base.arguments import is_traced, namespace
from jaxmc.base.arrays import constant
from jaxmc.base.host import in_threads, on_cpu, serial_blas
from jaxmc.base.limits import num_cores
from jaxmc.base.module import Array, PyTree
from jaxmc.functions.callbacks import as_words, from_words, read_on_host, words_like, write_on_host

BLOCK_ENTRIES, LEAST_BLOCKS = 2**16, 8
"""So many entries of a matrix stay in a core's cache, and so many such blocks are worth a thread."""


class AccuracyWarning(RuntimeWarning):
    """A result is less accurate than jaxmc promises, and no method at hand does better.

    Example:
        >>> import warnings
        >>> with warnings.catch_warnings(action="error", category=jaxmc.AccuracyWarning):
        ...     float(jaxmc.MarkovChain([[0.75, 0.25], [0.25, 0.75]]).spectral_gap().round(9))
        0.5
    """


def numerical(*static: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Compile a function when its arguments are traced. On the host, let it meet infinities in silence."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        compiled = jax.jit(function, static_argnames=static)

        @functools.wraps(function)
        def run(*args: Any, **options: Any) -> Any:
            if is_traced((args, options)):
                return compiled(*fresh(args), **options)
            with np.errstate(all="ignore"):
                return function(*args, **options)

        return run

    return decorate


def fresh(tree: PyTree) -> PyTree:
    """New views of the NumPy arrays. JAX converts an array object once, and keeps that in any precision."""
    return jax.tree.map(lambda leaf: leaf[...] if isinstance(leaf, np.ndarray) else leaf, tree)


def dot(left: Any, right: Any) -> Array:
    """left @ right, in full precision. By default a GPU rounds the factors to 10 bits."""
    return jnp.matmul(left, right, precision="highest") if is_traced((left, right)) else left @ right


def by_rows(function: Callable[[slice], Array], matrix: Array, *others: PyTree) -> Array:
    """`function(rows)` for all rows of `matrix`. On the host, a block at a time saves passes over memory."""
    if is_traced((matrix, others)) or matrix.ndim < 2 or matrix.size <= 2 * BLOCK_ENTRIES:
        return function(slice(None))
    first = function(slice(1))
    result = np.empty((len(matrix), *first.shape[1:]), first.dtype)
    each_block(lambda rows: np.copyto(result[rows], function(rows)), matrix)
    return result


def each_block[T](function: Callable[[slice], T], matrix: np.ndarray) -> list[T]:
    """`function(rows)` for each block of rows. The cores share them if there are many."""
    step = max(BLOCK_ENTRIES * len(matrix) // matrix.size, 1)
    blocks = [slice(start, start + step) for start in range(0, len(matrix), step)]
    cores = min(num_cores(), len(blocks) // LEAST_BLOCKS) if len(blocks) >= 2 * LEAST_BLOCKS else 1
    size = -(-len(blocks) // cores)

    @np.errstate(all="ignore")
    def some(first: int) -> list[T]:
        return list(map(function, blocks[first : first + size]))

    return [each for part in in_threads(some, range(0, len(blocks), size), cores) for each in part]


def put(array: Array, index: Any, value: Array) -> Array:
    """`array` with `array[index] = value`. On the host it is changed in place."""
    if is_traced((array, index, value)):
        return jnp.asarray(array).at[index].set(value)
    array[index] = value
    return array


def repeat(times: int, body: Callable[[Any, Any], Any], carry: PyTree) -> PyTree:
    """`carry = body(index, carry)` for each index below `times`."""
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(carry)):
        return jax.lax.fori_loop(0, times, body, carry)
    for index in range(times):
        carry = body(index, carry)
    return carry


def while_any(test: Callable[[Any], Array], body: Callable[[Any], Any], carry: PyTree) -> PyTree:
    """`carry = body(carry)` while `test(carry)`. Under vmap, members that are done go on with the rest."""
    if is_traced(carry):
        return jax.lax.while_loop(lambda carry: _anywhere(test(carry)), body, carry)
    while test(carry):
        carry = body(carry)
    return carry


def when(flag: Array, general: Callable[[], Any], special: Callable[[], Any]) -> PyTree:
    """`general()` if any `flag` is set, else `special()`. Under vmap, the whole batch goes one way."""
    if is_traced(flag):
        return jax.lax.cond(_anywhere(flag), general, special)
    return general() if np.any(flag) else special()


def checked(quick: Callable[..., tuple[Any, Array]], careful: Callable[..., Any], *args: PyTree) -> PyTree:
    """The value of `quick(*args)` if the flag that it returns vouches for it, else `careful(*args)`."""

    def choose(*args: PyTree) -> PyTree:
        value, sound = quick(*args)
        return when(~sound, lambda: seldom(careful, value, *args), lambda: value)

    def differentiate(primals: Any, tangents: Any) -> Any:
        # A discarded attempt must stay out of the derivative, where its infinities would become NaN.
        _, sound = quick(*jax.lax.stop_gradient(primals))
        return jax.jvp(lambda *a: when(~sound, lambda: careful(*a), lambda: quick(*a)[0]), primals, tangents)

    if not is_traced([constant(arg) for arg in args]):  # Then only the one that is needed gets compiled.
        return choose(*args)
    chosen = jax.custom_jvp(choose)
    chosen.defjvp(differentiate)
    return chosen(*args)


def all_batched(size: int, batched: Any, parts: Any) -> list[jax.Array]:
    """The arguments of a rule for vmap, each with the batch on its first axis."""
    return [
        part if flag else jnp.broadcast_to(part, (size, *part.shape))
        for part, flag in zip(parts, batched, strict=True)
    ]


def on_host(function: Callable[..., PyTree], like: PyTree, *args: Array) -> PyTree:
    """`function(*args)` in NumPy, from traced code. Under vmap it gets the batch on leading axes."""
    dtypes, wanted = [arg.dtype for arg in args], jax.tree.map(lambda leaf: leaf.dtype, like)

    def callback(*given: Any) -> PyTree:
        return jax.tree.map(write_on_host, function(*map(read_on_host, given, dtypes)), wanted)

    shapes = jax.tree.map(words_like, like)
    found = jax.pure_callback(
        callback, shapes, *(as_words(jnp.asarray(x)) for x in args), vmap_method="broadcast_all"
    )
    return jax.tree.map(from_words, found, wanted)


def seldom(function: Callable[..., PyTree], like: PyTree, *args: Array) -> PyTree:
    """`function(*args)`, shaped `like`, in a branch that only hard chains take.

    For one chain on a CPU it runs in NumPy, so that easy chains do not wait for it to compile. For a batch, a
    derivative or another device it is compiled.
    """
    if not (is_traced(args) and on_cpu()):
        return function(*args)

    def in_float64(*arrays: np.ndarray) -> PyTree:
        with np.errstate(all="ignore"), serial_blas():
            return function(
                *(array.astype(float if array.dtype.kind == "f" else array.dtype) for array in arrays)
            )

    like = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), like)
    alone = jax.custom_batching.custom_vmap(functools.partial(on_host, in_float64, like))

    @alone.def_vmap
    def _(size: int, batched: Any, *args: Array) -> tuple[PyTree, PyTree]:
        axes = [0 if flag else None for flag in batched]
        return jax.vmap(function, axes)(*args), jax.tree.map(lambda _: True, like)

    differentiable = jax.custom_jvp(lambda *args: alone(*args))
    differentiable.defjvp(lambda primals, tangents: jax.jvp(function, primals, tangents))
    return differentiable(*map(jnp.asarray, args))


def defined(condition: Array, error: Callable[[], Exception]) -> Array:
    """Raise unless `condition` holds. Under a trace, return a factor for the answer instead: 1 or NaN."""
    if is_traced(condition):
        return jnp.where(condition, 1.0, jnp.nan)
    if not np.all(condition):
        raise error()
    return 1.0


def divide(top: Array, bottom: Array) -> Array:
    """`top / bottom`, whose derivative does not overflow on the square of a tiny `bottom`."""
    return _quotient(1.0 * top, bottom) if is_traced(bottom) else top / bottom


def reciprocal(value: Array) -> Array:
    """1 / value, which is inf with a derivative of 0 at 0."""
    xp = namespace(value)
    with np.errstate(over="ignore"):
        return xp.where(value == 0, np.inf, divide(1, xp.where(value == 0, 1, value)))[()]


def largest_log(dtype: Any) -> float:
    """The log of a number that is safely below overflow."""
    return math.log(np.finfo(dtype).max) - 1


def bounded_exp(logs: Array, share: float = 1.0) -> Array:
    """exp, held to a `share` of the float's range, for a factor that is larger only where it meets a 0."""
    xp = namespace(logs)
    return xp.exp(xp.minimum(logs, share * largest_log(logs.dtype)))


@jax.custom_jvp
def _quotient(top: Array, bottom: Array) -> Array:
    return top / bottom


@_quotient.defjvp
def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
    quotient = _quotient(*primals)
    return quotient, (tangents[0] - quotient * tangents[1]) / primals[1]


@jax.custom_batching.custom_vmap
def _anywhere(flags: jax.Array) -> jax.Array:
    return flags.any()


@_anywhere.def_vmap
def _(size: int, batched: Any, flags: jax.Array) -> tuple[jax.Array, bool]:
    return _anywhere(flags), False
