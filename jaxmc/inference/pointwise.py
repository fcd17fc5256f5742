"""Evaluate a function at every draw, such as the log likelihood of each observation."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxmc.core.dependence import largest_array
from jaxmc.core.memory import check_fits
from jaxmc.core.module import PyTree

BLOCK_NUMBERS, MOST_ROWS = 2**22, 4096
"""About the most numbers in an array of a block, and its most draws. Neither depends on how many draws
there are, so a longer run compiles nothing."""

TOO_LARGE = "Pass log_likelihood=False to to_arviz, or keep fewer draws with thin=."


def at_each_draw(function: Callable[..., PyTree], draws: PyTree, args: Any, what: str, remedy: str) -> PyTree:
    """`function(draw, *args)`, as NumPy arrays shaped (chain, draw, ...), in the precision of `draws`."""
    leaves = jax.tree.leaves(draws)
    batch = leaves[0].shape[:2]
    total = math.prod(batch)
    rows = jax.tree.map(lambda leaf: leaf.reshape(total, *leaf.shape[2:]), draws)
    with (
        jax.enable_x64(jax.enable_x64.value or any(leaf.dtype == np.float64 for leaf in leaves)),
        jax.default_matmul_precision("highest"),
    ):
        first, args = jax.tree.map(lambda leaf: leaf[0], rows), jax.device_put(args)
        traced, one = jax.make_jaxpr(lambda args, draw: function(draw, *args), return_shape=True)(args, first)
        check_fits(what, 2 * total * sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(one)), remedy)
        size = int(
            np.clip(BLOCK_NUMBERS // largest_array(traced.jaxpr, len(jax.tree.leaves(args))), 1, MOST_ROWS)
        )
        values = jax.tree.map(lambda like: np.empty((total, *like.shape), like.dtype), one)
        for start in range(0, total, size):
            block = jax.tree.map(lambda x, at=start: x.take(np.arange(at, at + size), 0, mode="clip"), rows)
            for store, leaf in zip(
                *map(jax.tree.leaves, (values, _mapped(function, block, args))), strict=True
            ):
                store[start : start + size] = np.asarray(leaf)[: total - start]
    return jax.tree.map(lambda leaf: leaf.reshape(*batch, *leaf.shape[1:]), values)


_mapped = jax.jit(
    lambda function, block, args: jax.vmap(lambda draw: function(draw, *args))(block), static_argnums=0
)


def log_likelihood_at(function: Callable[..., PyTree], args: Any, draws: PyTree) -> PyTree:
    """The terms `function(draw, *args)` of each draw."""
    return at_each_draw(function, draws, args, "The pointwise log likelihood", TOO_LARGE)
