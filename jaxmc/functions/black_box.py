"""A log density that JAX cannot trace."""

import functools
import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.base import arguments
from jaxmc.base.module import PyTree
from jaxmc.functions.callbacks import as_words, from_words, read_on_host, words_like, write_on_host

_raised: deque[BaseException] = deque(maxlen=64)
"""The latest exceptions from black boxes, on any thread."""


def black_box(function: Callable[..., Any], *, vectorized: bool = False) -> Callable[..., jax.Array]:
    """Wrap a plain Python or NumPy `function(position, *args)` as a log density with no gradient.

    It is called on the host with NumPy arrays, floats as float64, and possibly from several threads. It must
    depend only on its arguments.

    Args:
        vectorized: The function takes many positions at once, on a leading axis, and returns a vector.
    """
    arguments.function("function", function)

    @functools.cache  # One callback for each layout, so that a second run finds its compiled program.
    def callback(structure: Any, dtypes: tuple[np.dtype, ...]) -> Callable[..., np.ndarray]:
        def on_host(marker: Any, *words: Any) -> np.ndarray:
            position, args = structure.unflatten(list(map(_decoded, words, dtypes[1:])))
            try:
                values = _mapped(function, vectorized, position, args, marker.ndim)
            except BaseException as error:
                _raised.append(error)
                raise RuntimeError(f"{_label(error)} {error!r}") from error
            return write_on_host(values, dtypes[0])

        return on_host

    def log_density(position: PyTree, *args: Any) -> jax.Array:
        leaves, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, (position, args)))
        dtype = jnp.result_type(jnp.float32, *jax.tree.leaves(position))
        on_host = callback(structure, (dtype, *(leaf.dtype for leaf in leaves)))
        shape = words_like(jax.ShapeDtypeStruct((), dtype))
        words = [as_words(leaf) for leaf in leaves]
        with own_exceptions():
            return from_words(
                jax.pure_callback(on_host, shape, False, *words, vmap_method="expand_dims"), dtype
            )

    return log_density


@contextmanager
def own_exceptions() -> Iterator[None]:
    """Raise an exception from a black box as itself. JAX passes on only its text."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as wrapped:
        for error in list(_raised):
            if _label(error) in str(wrapped):
                raise error from error.__cause__
        raise


def _label(error: BaseException) -> str:
    return f"The black box raised (at {id(error):#x}):"


def _mapped(
    function: Callable[..., Any], vectorized: bool, position: PyTree, args: Any, axes: int
) -> np.ndarray:
    """Each vmap has added a leading axis to everything, of length 1 where it does not vary."""
    batch = np.broadcast_shapes(*(leaf.shape[:axes] for leaf in jax.tree.leaves((position, args))))
    size = math.prod(batch)

    def rows(leaf: np.ndarray) -> np.ndarray:
        return np.broadcast_to(leaf, batch + leaf.shape[axes:]).reshape(size, *leaf.shape[axes:])

    position = jax.tree.map(lambda leaf: rows(leaf).copy(), position)
    if vectorized and all(leaf.shape[:axes] == (1,) * axes for leaf in jax.tree.leaves(args)):
        values = function(position, *jax.tree.map(lambda leaf: leaf[(0,) * axes], args))
    else:
        position = jax.tree.map(lambda leaf: leaf[:, None], position) if vectorized else position
        leaves, structure = jax.tree.flatten((position, *jax.tree.map(rows, args)))
        values = [function(*jax.tree.unflatten(structure, row)) for row in zip(*leaves, strict=True)]
    values = np.asarray(values)
    if values.size != size or values.dtype.kind not in "biuf":
        raise ValueError(
            f"A black box must return one number for each position, but for {size} returned {values.shape}."
        )
    return values.reshape(batch)


def _decoded(words: Any, dtype: np.dtype) -> np.ndarray:
    array = read_on_host(words, dtype)
    return array.astype(float) if dtype.kind == "f" else array
