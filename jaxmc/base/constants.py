"""The NumPy arrays that a traced function closes over, read as they are now.

JAX converts such an array once, and finds that copy again by the array's identity for as long as any trace
holds it. So a later trace can get values from before a change in place, or float32 values in 64-bit mode, and
a float64 trace can break the user's own float32 code. Inside `fresh_constants`, that cache is not used.
"""

import functools
import gc
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np
from jax.interpreters.xla import canonicalize_dtype_handlers

type Conversions = dict[int, tuple[np.ndarray, np.ndarray]]
"""By the identity of each array that was read: the array, and what JAX got for it."""

_CONVERSIONS: ContextVar[Conversions | None] = ContextVar("conversions", default=None)


@contextmanager
def fresh_constants() -> Iterator[Conversions]:
    """A context, for this thread only, in which JAX reads NumPy arrays afresh and wraps no integer."""
    _intercept()
    conversions: Conversions = {}
    token = _CONVERSIONS.set(conversions)
    try:
        yield conversions
    finally:
        _CONVERSIONS.reset(token)


def converted(name: str, array: Any, dtype: Any) -> Any:
    """`array` in `dtype`, with no copy if it already is. An integer that does not fit is an error."""
    if array.dtype.kind in "iu" and np.dtype(dtype).kind in "iu" and not np.can_cast(array.dtype, dtype):
        limits, known = np.iinfo(dtype), array.size and not isinstance(array, jax.core.Tracer)
        for value in (np.min(np.asarray(array)), np.max(np.asarray(array))) if known else ():
            if not limits.min <= int(value) <= limits.max:
                raise OverflowError(
                    f"{name} holds {value}, which {limits.dtype} cannot. "
                    "Work in 64 bits, inside `with jax.enable_x64(True):` or with dtype=numpy.float64."
                )
    return array if array.dtype == dtype else array.astype(dtype)


@functools.cache
def _intercept() -> None:
    """Step in front of JAX's cache, which goes on serving all code outside `fresh_constants`."""
    probe = np.zeros(1)
    typed = canonicalize_dtype_handlers[np.ndarray](probe)
    # JAX has no name for the cache. It is what holds the weak reference to an array that it has seen.
    if not (holders := _jax_holders(probe)):  # The program has called gc.freeze, which hides it.
        gc.unfreeze()
        holders = _jax_holders(probe)
        gc.freeze()
    (cached,) = holders
    left_to_jax = np.ma.MaskedArray, type(typed)

    def convert(array: np.ndarray) -> np.ndarray:
        conversions = _CONVERSIONS.get()
        if conversions is None or isinstance(array, left_to_jax):
            return cached(array)
        if id(array) not in conversions:
            dtype = jax.dtypes.canonicalize_dtype(array.dtype)
            conversions[id(array)] = array, cached(converted("A NumPy array", array, dtype).view())
        return conversions[id(array)][1]

    canonicalize_dtype_handlers[np.ndarray] = convert


def _jax_holders(array: np.ndarray) -> list[Any]:
    holders = gc.get_referrers(*weakref.getweakrefs(array))
    return [each for each in holders if type(each).__module__.startswith("jaxlib")]
