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
from jax.custom_derivatives import SymbolicZero
from jax.experimental.buffer_callback import buffer_callback

from jaxmc.base import arguments
from jaxmc.base.host import on_cpu
from jaxmc.base.module import PyTree
from jaxmc.functions.callbacks import as_words, from_words, read_on_host, words_like

_raised: deque[BaseException] = deque(maxlen=64)
"""The latest exceptions from black boxes, on any thread."""


def black_box(
    function: Callable[..., Any], *, gradient: bool = False, vectorized: bool = False
) -> Callable[..., jax.Array]:
    """Wrap a plain Python or NumPy `function(position, *args)` as a log density.

    It is called on the host with NumPy arrays, floats as float64, and possibly from several threads. It must
    depend only on its arguments.

    Args:
        gradient: The function returns `(value, gradient)`, and the gradient is a pytree like the position.
        vectorized: The function takes many positions at once, on a leading axis, which its results have too.
    """
    arguments.function("function", function)

    def shapes(position: PyTree) -> PyTree:
        value = jax.ShapeDtypeStruct((), jnp.result_type(jnp.float32, *jax.tree.leaves(position)))
        like = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, value.dtype), position)
        return (value, like) if gradient else value

    evaluate = on_host(function, shapes, vectorized)
    if not gradient:
        return evaluate

    @jax.custom_jvp
    def differentiable(position: PyTree, args: Any) -> jax.Array:
        return evaluate(position, *args)[0]

    @functools.partial(differentiable.defjvp, symbolic_zeros=True)
    def _(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        if not all(isinstance(leaf, SymbolicZero) for leaf in jax.tree.leaves(tangents[1])):
            raise NotImplementedError("A black box has a derivative in its position, and none in its args.")
        value, slope = evaluate(primals[0], *primals[1])
        pairs = zip(jax.tree.leaves(slope), jax.tree.leaves(tangents[0]), strict=True)
        return value, sum(
            ((a * b).sum() for a, b in pairs if not isinstance(b, SymbolicZero)), jnp.zeros_like(value)
        )

    def log_density(position: PyTree, *args: Any) -> jax.Array:
        return differentiable(position, args)

    return log_density


def on_host(
    function: Callable[..., PyTree], shapes: Callable[[PyTree], PyTree], vectorized: bool
) -> Callable[..., PyTree]:
    """`function(position, *args)` as a JAX function, whose results have the `shapes(position)`."""

    @functools.cache  # One callback for each layout, so that a second run finds its compiled program.
    def callback(structure: Any, dtypes: tuple[np.dtype, ...], layout: Any, results: tuple[Any, ...]) -> Any:
        def fill(stores: list[Any], marker: Any, *words: Any) -> None:
            position, args = structure.unflatten(list(map(_decoded, words, dtypes)))
            try:
                values = _mapped(function, vectorized, position, args, marker.ndim, layout, results)
            except BaseException as error:
                _raised.append(error)
                raise RuntimeError(f"{_label(error)} {error!r}") from error
            for store, value, like in zip(stores, values, results, strict=True):
                from_words(np.asarray(store), like.dtype)[...] = value

        def returning(marker: Any, *words: Any) -> list[np.ndarray]:
            batch = np.broadcast_shapes(*(each.shape[: marker.ndim] for each in words))
            stores = [np.empty((*batch, *each.shape), each.dtype) for each in map(words_like, results)]
            fill(stores, marker, *words)
            return stores

        return lambda _, *given: fill(*given), returning

    def evaluate(position: PyTree, *args: Any) -> PyTree:
        position, args = jax.tree.map(jnp.asarray, (position, args))
        (leaves, structure), (results, layout) = map(jax.tree.flatten, ((position, args), shapes(position)))
        in_place, returning = callback(
            structure, tuple(leaf.dtype for leaf in leaves), layout, tuple(results)
        )
        outputs, words = list(map(words_like, results)), [np.False_, *map(as_words, leaves)]
        with own_exceptions():
            if on_cpu():  # It sees XLA's own memory, and so takes 5 microseconds in place of 130.
                found = buffer_callback(in_place, outputs, vmap_method="expand_dims")(*words)
            else:
                found = jax.pure_callback(returning, outputs, *words, vmap_method="expand_dims")
        return jax.tree.unflatten(
            layout, [from_words(x, like.dtype) for x, like in zip(found, results, strict=True)]
        )

    return evaluate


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
    function: Callable[..., Any],
    vectorized: bool,
    position: PyTree,
    args: Any,
    axes: int,
    layout: Any,
    results: Any,
) -> list[np.ndarray]:
    """The results' leaves. Each vmap has added a leading axis, of length 1 where an input does not vary."""
    batch = tuple(
        map(max, zip(*(leaf.shape[:axes] for leaf in jax.tree.leaves((position, args))), strict=True))
    )
    size = math.prod(batch)

    def rows(leaf: np.ndarray) -> np.ndarray:
        whole = (
            leaf if leaf.shape[:axes] == batch else np.broadcast_to(leaf, batch + leaf.shape[axes:]).copy()
        )
        return whole.reshape(size, *leaf.shape[axes:])

    def parts(returned: Any) -> Any:
        if layout.num_nodes > 1 and not (isinstance(returned, tuple | list) and len(returned) == 2):
            raise ValueError(
                f"With gradient=True, a black box must return (value, gradient), and not {returned!r}."
            )
        return layout.flatten_up_to(tuple(returned) if layout.num_nodes > 1 else returned)

    position = jax.tree.map(rows, position)
    if vectorized and all(leaf.shape[:axes] == (1,) * axes for leaf in jax.tree.leaves(args)):
        found = parts(function(position, *jax.tree.map(lambda leaf: leaf[(0,) * axes], args)))
    else:
        position = jax.tree.map(lambda leaf: leaf[:, None], position) if vectorized else position
        leaves, structure = jax.tree.flatten((position, *jax.tree.map(rows, args)))
        # Each result is copied at once, since a function may use one array for all of them.
        each = [
            list(map(np.array, parts(function(*jax.tree.unflatten(structure, row)))))
            for row in zip(*leaves, strict=True)
        ]
        found = [np.concatenate(x) if vectorized and x[0].ndim else x for x in zip(*each, strict=True)]
    found = list(map(np.asarray, found))
    for values, like in zip(found, results, strict=True):
        fits = values.shape == (size, *like.shape) or (not like.shape and values.size == size)
        if not fits or values.dtype.kind not in "biuf":
            wanted = f"a gradient of shape {like.shape}" if like.shape else "one number"
            raise ValueError(
                f"A black box must return {wanted} for each position, but for {size} returned {values.shape}."
            )
    return [values.reshape(*batch, *like.shape) for values, like in zip(found, results, strict=True)]


def _decoded(words: Any, dtype: np.dtype) -> np.ndarray:
    """A copy, which the function may keep or change."""
    return read_on_host(words, dtype).astype(float if dtype.kind == "f" else dtype)
