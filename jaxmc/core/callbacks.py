"""Calls from compiled code to Python that keep all 64 bits.

A callback may run on a thread of JAX's own, where 64-bit mode is off unless it is global, and JAX would
narrow its numbers. So they cross as bytes.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.rewriting import apply


def as_bytes(array: jax.Array) -> jax.Array:
    """With a new last axis for the bytes of each number."""
    return jnp.asarray(array)[..., None].view(jnp.uint8)


def from_bytes(words: Any, dtype: np.dtype) -> np.ndarray:
    """Undo `as_bytes`, on the host."""
    return np.ascontiguousarray(words).view(dtype)[..., 0]


def passes_numbers(equation: Any) -> bool:
    """Whether it is a callback with results, and what it takes or returns may be narrowed."""
    return equation.primitive.name in ("io_callback", "pure_callback") and any(
        var.aval.dtype.kind in "fc" or var.aval.dtype.itemsize == 8
        for var in (*equation.invars, *equation.outvars)
    )


def by_bytes(equation: Any, operands: Sequence[Any], dtypes: Sequence[np.dtype]) -> list[jax.Array]:
    """The results of a callback's equation, in `dtypes`."""
    callback = _Decoded(equation.params["callback"], tuple(map(jnp.result_type, operands)), tuple(dtypes))
    shapes = [(*var.aval.shape, dtype.itemsize) for var, dtype in zip(equation.outvars, dtypes, strict=True)]
    types = tuple(jax.core.ShapedArray(shape, np.dtype(np.uint8)) for shape in shapes)
    results = apply(equation, list(map(as_bytes, operands)), callback=callback, result_avals=types)
    return [words.view(dtype)[..., 0] for words, dtype in zip(results, dtypes, strict=True)]


@dataclasses.dataclass(frozen=True)
class _Decoded:
    """A callback that takes and returns bytes. Those of one function are equal, so nothing recompiles."""

    callback: Callable[..., Sequence[Any]]
    given: tuple[np.dtype, ...]
    returned: tuple[np.dtype, ...]

    def __call__(self, *words: Any) -> list[np.ndarray]:
        with jax.enable_x64(True):
            results = self.callback(*map(jax.device_put, map(from_bytes, words, self.given)))
        pairs = zip(results, self.returned, strict=True)
        return [np.ascontiguousarray(np.asarray(x, dtype)[..., None]).view(np.uint8) for x, dtype in pairs]
