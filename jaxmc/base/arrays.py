"""Control flow and small statistics that work on NumPy's arrays and on traced ones alike.

Code that is written with them runs under jit and vmap, and on the host without any compilation.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.base.arguments import is_key, is_traced, namespace
from jaxmc.base.module import Array, PyTree


def when(flag: Array, compute: Callable[[], PyTree], otherwise: PyTree) -> PyTree:
    """`compute()` if `flag`, and else `otherwise`, whose shapes it must have."""
    if not isinstance(flag, jax.core.Tracer):
        return compute() if flag else otherwise
    otherwise = varying_over(jax.tree.map(jnp.asarray, otherwise), sharded_axes(flag))
    return jax.lax.cond(flag, lambda: cast_like(otherwise, compute()), lambda: otherwise)


def either(flag: Array, first: Callable[[], PyTree], second: Callable[[], PyTree]) -> PyTree:
    """`first()` if `flag`, and else `second()`. Traced, it computes both, so it suits cheap work."""
    if not isinstance(flag, jax.core.Tracer):
        return first() if flag else second()
    return jax.tree.map(lambda a, b: jnp.where(flag, a, b), first(), second())


def cast_like(like: PyTree, tree: PyTree) -> PyTree:
    """`tree` as JAX arrays with the types of `like`."""
    return jax.tree.map(
        lambda old, new: varying_over(jnp.asarray(new, jnp.result_type(old)), sharded_axes(old)), like, tree
    )


def sharded_axes(array: Any) -> frozenset[Any]:
    """Under `shard_map`, the axes over which an array differs between devices."""
    return jax.typeof(array).manual_axis_type.varying


def varying_over(tree: PyTree, axes: frozenset[Any]) -> PyTree:
    """Under `shard_map`, marked as differing between the devices along these axes."""
    if not axes:
        return tree
    return jax.tree.map(lambda x: jax.lax.pcast(x, tuple(axes - sharded_axes(x)), to="varying"), tree)


def sharded_like(
    chains: Array, function: Callable[..., PyTree], by_chain: PyTree = True
) -> Callable[..., PyTree]:
    """`function`, for `chains` that may be sharded over explicit axes. Inside it, XLA chooses the shardings.

    Args:
        by_chain: For each part of the result, whether its first axis is the chains'. The rest is replicated.
    """
    if not any((sharding := jax.typeof(chains).sharding).spec):
        return function
    outputs = jax.tree.map(lambda own: sharding if own else sharding.update(spec=jax.P()), by_chain)
    return jax.sharding.auto_axes(function, out_sharding=outputs)


def over_rows(function: Callable[..., PyTree], *stacked: PyTree) -> PyTree:
    """`jax.vmap(function)(*stacked)`, by a loop if nothing is traced."""
    if namespace(stacked) is jnp:
        return jax.vmap(function)(*stacked)
    leaves, structure = jax.tree.flatten(stacked)
    results = [function(*jax.tree.unflatten(structure, row)) for row in zip(*leaves, strict=True)]
    return jax.tree.map(lambda *rows: np.stack(rows), *results)


def flatten_chains(tree: PyTree, axes: int = 1) -> Any:
    """A pytree with a chain axis as (chain, coordinate), or likewise with more leading `axes`. None stays."""
    leaves = [leaf.reshape(*leaf.shape[:axes], -1) for leaf in jax.tree.leaves(tree) if not is_key(leaf)]
    if not leaves:
        return None
    xp = namespace(leaves)
    return xp.asarray(leaves[0]) if len(leaves) == 1 else xp.concatenate(leaves, -1)


def constant(value: Array) -> Array:
    """`value` without its derivative. Under `jax.grad` alone, that is a known array."""
    if isinstance(value, jax.Array):
        value = jax.lax.stop_gradient(value)
    return value if is_traced(value) else np.asarray(value)


def log(value: Array) -> Array:
    """The logarithm, with no warning at 0 and a derivative of 0 there."""
    xp = namespace(value)
    return xp.where(value == 0, -np.inf, xp.log(xp.where(value == 0, 1, value)))


def log_sum(terms: Array) -> Array:
    """log(sum(exp(terms))) along the first axis, which is -inf with a derivative of 0 if every term is."""
    xp = namespace(terms)
    top = constant(terms).max(0, initial=-np.inf)
    top = xp.where(xp.isfinite(top), top, 0)
    return log(xp.exp(terms - top[None]).sum(0)) + top


def clip(value: Array, low: Array, high: Array) -> Array:
    """Several times faster than `numpy.clip` on a few numbers."""
    xp = namespace(value, low, high)
    return xp.minimum(xp.maximum(value, low), high)


def median(values: Array, among: Array | None = None) -> Array:
    """The middle value along the first axis, of all or of those `among` a mask. Of two, the upper."""
    xp = namespace(values, among)
    if among is None:
        return xp.sort(values, 0)[len(values) // 2]
    return xp.sort(xp.where(among, values, np.inf))[among.sum() // 2]


def share(values: Array, among: Array) -> Array:
    """The mean of the values `among` a mask that broadcasts to them, or 0 if there are none."""
    xp = namespace(values, among)
    count = among.sum() * (values.size // among.size)
    return xp.where(among, values, 0).sum(dtype=float) / xp.maximum(count, 1)


def root_mean_square(rows: Array) -> Array:
    """Of each column."""
    xp = namespace(rows)
    return xp.sqrt((np.einsum("ij,ij->j", rows, rows) if xp is np else (rows**2).sum(0)) / len(rows))
