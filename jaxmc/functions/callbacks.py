"""Calls from compiled code to Python that keep all 64 bits.

A callback may run on a thread of JAX's own, where 64-bit mode is off unless it is global, and JAX would
narrow its numbers. So they cross as raw words of at most 32 bits.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.functions.rewriting import apply


def words_like(like: Any) -> jax.ShapeDtypeStruct:
    """The shape of `as_words` of an array, with a new last axis for the words of each number."""
    word = np.dtype(np.uint8 if like.dtype.itemsize < 4 else np.uint32)
    return jax.ShapeDtypeStruct((*like.shape, like.dtype.itemsize // word.itemsize), word)


def as_words(array: Any) -> Any:
    """The bits of a JAX or a contiguous NumPy array."""
    array = _no_derivative(array) if isinstance(array, jax.core.Tracer) else array
    return array[..., None].view(words_like(array).dtype)


def from_words(words: Any, dtype: np.dtype) -> Any:
    """Undo `as_words`."""
    return words.view(dtype)[..., 0]


def read_on_host(words: Any, dtype: np.dtype) -> np.ndarray:
    """`from_words`, inside a callback."""
    return from_words(np.ascontiguousarray(words), dtype)


def write_on_host(array: Any, dtype: np.dtype) -> np.ndarray:
    """`as_words` of an array in `dtype`, inside a callback."""
    return as_words(np.asarray(array, dtype, order="C"))


def passes_numbers(equation: Any) -> bool:
    """Whether it is a callback with results, and what it takes or returns may be narrowed."""
    return equation.primitive.name in ("io_callback", "pure_callback") and any(
        var.aval.dtype.kind in "fc" or var.aval.dtype.itemsize == 8
        for var in (*equation.invars, *equation.outvars)
    )


def by_words(equation: Any, operands: Sequence[Any], dtypes: Sequence[np.dtype]) -> list[jax.Array]:
    """The results of a callback's equation, in `dtypes`."""
    callback = _Decoded(equation.params["callback"], tuple(map(jnp.result_type, operands)), tuple(dtypes))
    pairs = zip(equation.outvars, dtypes, strict=True)
    shapes = [words_like(var.aval.update(dtype=dtype)) for var, dtype in pairs]
    types = tuple(jax.core.ShapedArray(each.shape, each.dtype) for each in shapes)
    words = [as_words(jnp.asarray(each)) for each in operands]
    return list(map(from_words, apply(equation, words, callback=callback, result_avals=types), dtypes))


@dataclasses.dataclass(frozen=True)
class _Decoded:
    """A callback that takes and returns words. Those of one function are equal, so nothing recompiles."""

    callback: Callable[..., Sequence[Any]]
    given: tuple[np.dtype, ...]
    returned: tuple[np.dtype, ...]

    def __call__(self, *words: Any) -> list[np.ndarray]:
        with jax.enable_x64(True):
            results = self.callback(*map(jax.device_put, map(read_on_host, words, self.given)))
        return list(map(write_on_host, results, self.returned))


@jax.custom_jvp
def _no_derivative(leaf: jax.Array) -> jax.Array:
    """Bits would otherwise have a derivative of zero."""
    return leaf


@_no_derivative.defjvp
def _(primals: Any, tangents: Any) -> Any:
    raise NotImplementedError("A call to Python has no derivative.")
