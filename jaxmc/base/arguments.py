"""Users' arguments: what they hold, and checks that return them in the one form that jaxmc works with."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.base.constants import converted
from jaxmc.base.module import PyTree, Scalar

_ON_HOST = np.ndarray, np.generic, float, int


def is_traced(tree: PyTree) -> bool:
    """Whether any leaf has no value yet, because a JAX transformation is tracing it."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def namespace(*values: PyTree) -> Any:
    """jax.numpy if any value is traced, and otherwise NumPy, which needs no compilation."""
    for value in values:
        if not isinstance(value, _ON_HOST) and is_traced(value):
            return jnp
    return np


def tree_size(tree: PyTree) -> int:
    """How many numbers a pytree holds. Its leaves may be arrays, shapes or Python numbers."""
    return sum(int(np.size(leaf)) for leaf in jax.tree.leaves(tree))


def unmasked(name: str, value: Any) -> np.ndarray:
    """`numpy.asarray`, which would drop a mask."""
    if type(value) in (np.ndarray, np.float64):
        return np.asarray(value)
    parts = value if isinstance(value, list) else [value]
    if masked := sum(np.ma.count_masked(part) for part in parts if np.ma.isMaskedArray(part)):
        raise ValueError(
            f"{name} has {masked:,} masked entries, which would be read as numbers. "
            "Leave them out, or fill them in."
        )
    return np.asarray(value)


def count(name: str, value: Any, least: int = 1) -> int:
    """A whole number, at least `least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a Python integer, but is {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, but is {value}.")
    return int(value)


def real_array(name: str, value: Any, ndim: int, positive: bool = False) -> Any:
    """A finite array with `ndim` axes. Its type never depends on how it was written, so nothing retraces."""
    if np.ndim(value) != ndim:
        kind = ("a single number", "a vector", "a matrix")[ndim]
        raise ValueError(f"{name} must be {kind}, but has shape {np.shape(value)}.")
    if namespace(value) is jnp:
        return value
    array = np.array(unmasked(name, value), float)
    if not (np.isfinite(array) & (array > 0) if positive else np.isfinite(array)).all():
        raise ValueError(f"{name} must be finite{' and positive' if positive else ''}, but is {value}.")
    return array


def fraction(name: str, value: Scalar) -> Scalar:
    """A number from 0 to 1."""
    value = real_array(name, value, 0)
    if not is_traced(value) and not 0 <= value <= 1:
        raise ValueError(f"{name} must be between 0 and 1, but is {value}.")
    return value


def function(name: str, value: Any) -> None:
    """Anything callable."""
    if not callable(value):
        raise TypeError(f"{name} must be a function, but is of type {type(value).__name__}.")


def key_words(key: Any) -> Any:
    """Two uint32s from one random key, typed or raw, or from an integer seed: the end of the key's data."""
    if isinstance(key, int | np.integer) and not isinstance(key, bool) and 0 <= key < 2**64:
        return np.array(divmod(int(key), 2**32), np.uint32)
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    if dtype is not None and shape == () and jnp.issubdtype(dtype, jax.dtypes.prng_key):
        key = jax.random.key_data(key)
    elif dtype != np.uint32 or shape not in ((2,), (4,)):
        raise TypeError(
            f"key must be one key, such as jax.random.key(0), or a seed from 0 up, but is {key!r}. "
            "jaxmc gives each chain its own stream from it."
        )
    return key if key.shape == (2,) else key[-2:]


def as_key(key: Any) -> jax.Array:
    """One random key as it is, or that of a seed."""
    words = key_words(key)
    return jax.random.wrap_key_data(words, impl="threefry2x32") if isinstance(key, int | np.integer) else key


def is_key(array: Any) -> bool:
    """Whether it is an array of typed random keys, or the shape of one."""
    return isinstance(array, jax.Array | jax.ShapeDtypeStruct) and jnp.issubdtype(
        array.dtype, jax.dtypes.prng_key
    )


def raw(array: Any) -> Any:
    """A typed key as its uint32 data, and anything else as it is."""
    return jax.random.key_data(array) if is_key(array) else array


def arrays(name: str, tree: PyTree, floating: PyTree) -> PyTree:
    """A pytree of real arrays in JAX's current precision, with floats in the leaves flagged `floating`."""

    def convert(path: Any, leaf: Any, floating: bool) -> Any:
        where = name + jax.tree_util.keystr(path)
        if is_key(leaf):
            if floating:
                raise TypeError(
                    f"{where} is a random key, which this kernel cannot move. "
                    "For a log density that takes a key, use jaxmc.Noisy."
                )
            return leaf
        array = leaf if isinstance(leaf, jax.Array) else unmasked(where, leaf).copy()
        is_float = jnp.issubdtype(array.dtype, jnp.floating)
        if not (array.dtype.itemsize >= 4 if is_float else array.dtype.kind in "biu"):
            raise TypeError(
                f"{where} must hold real numbers (float32, float64 or integers), but has dtype {array.dtype}."
            )
        dtype = jax.dtypes.canonicalize_dtype(float if floating and not is_float else array.dtype)
        return array.astype(dtype) if getattr(array, "weak_type", False) else converted(where, array, dtype)

    tree = jax.tree.map_with_path(convert, tree, floating)
    if not tree_size(tree):
        raise ValueError(f"{name} holds no numbers, so there is nothing to sample.")
    return tree


def host_draws(draws: PyTree) -> PyTree:
    """`chains_of_draws`, for a function that only works in NumPy: traced draws are an error."""
    if is_traced(draws):
        raise TypeError("This function runs in NumPy: call it outside jit, vmap and grad.")
    return chains_of_draws(draws)


def chains_of_draws(draws: PyTree) -> PyTree:
    """Real arrays shaped (chain, draw, ...), NumPy's unless they are traced. A list of chains becomes one."""

    def is_list_of_chains(node: PyTree) -> bool:
        return isinstance(node, list) and all(np.ndim(leaf) < 2 for leaf in jax.tree.leaves(node))

    def convert(path: Any, leaf: Any) -> Any:
        name = f"draws{jax.tree_util.keystr(path)}"
        array = jnp.asarray(leaf) if is_traced(leaf) else unmasked(name, leaf)
        if array.ndim < 2:
            raise ValueError(
                f"{name} must be shaped (chain, draw, ...), but has shape {array.shape}. "
                f"For one chain, pass {name}[None]."
            )
        if array.dtype.kind in "cOSU":
            raise TypeError(f"{name} must hold real numbers, but has dtype {array.dtype}.")
        return array

    return jax.tree.map_with_path(convert, draws, is_leaf=is_list_of_chains)


def like(name: str, position: PyTree, candidate: PyTree) -> PyTree:
    """What a user's function returned in place of `position`, with the same dtypes."""
    expected, found = (jax.tree.map(jnp.shape, tree) for tree in (position, candidate))
    if expected != found:
        raise ValueError(f"{name} must return the position's shapes, {expected}, but returned {found}.")

    def cast(old: jax.Array, new: Any) -> jax.Array:
        if jnp.issubdtype(jnp.result_type(new), jnp.floating) and not jnp.issubdtype(old.dtype, jnp.floating):
            raise TypeError(f"{name} returned floats for a position of dtype {old.dtype}. Start from floats.")
        return jnp.asarray(new, old.dtype)

    return jax.tree.map(cast, position, candidate)


def generator(key: Any) -> np.random.Generator:
    """NumPy's generator, seeded by a key, for functions that run a Python loop."""
    if is_traced(key):
        raise TypeError("This function runs a loop in Python, so it cannot be traced by jit, vmap or grad.")
    return np.random.default_rng(np.asarray(key_words(key)))
