"""Evaluate a function at every draw, such as the log likelihood of each observation."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxmc.base.host import in_threads
from jaxmc.base.limits import num_cores
from jaxmc.base.memory import check_fits, tree_bytes
from jaxmc.base.module import Module, PyTree
from jaxmc.functions.dependence import has_fixed_cost, largest_array
from jaxmc.functions.indexing import check_indices, has_indices
from jaxmc.functions.precision import precision_of
from jaxmc.functions.user_code import call

BLOCK_NUMBERS, MOST_ROWS = 2**20, 4096
"""Draws are evaluated in blocks, whose largest array has about this many numbers, and at most this many rows.
Neither depends on how many draws there are, so a longer run compiles nothing."""


def at_each_draw(
    function: Callable[..., PyTree], draws: PyTree, args: Any, what: str, remedy: str, check: bool = True
) -> PyTree:
    """`function(draw, *args)`, as NumPy arrays shaped (chain, draw, ...), in the precision of `draws`.

    Args:
        check: Whether to look for an index out of range.
    """
    batch = jax.tree.leaves(draws)[0].shape[:2]
    total = math.prod(batch)
    rows = jax.tree.map(lambda leaf: leaf.reshape(total, *leaf.shape[2:]), draws)
    with precision_of(draws):
        first, at_draw = jax.tree.map(lambda leaf: leaf[0], rows), jax.device_put(_AtDraw(function, args))
        traced, one = jax.make_jaxpr(lambda at, draw: at(draw), return_shape=True)(at_draw, first)
        check_fits(what, 2 * total * tree_bytes(one), remedy)
        if check and has_indices(traced.jaxpr):
            check_indices(at_draw, rows, None)
        largest = largest_array(traced.jaxpr, len(jax.tree.leaves(at_draw)))
        size = int(np.clip(BLOCK_NUMBERS // largest, 1, MOST_ROWS))
        values = jax.tree.map(lambda like: np.empty((total, *like.shape), like.dtype), one)

        def fill(start: int) -> None:
            block = jax.tree.map(lambda x: x.take(np.arange(start, start + size), 0, mode="clip"), rows)
            found = jax.tree.leaves(_mapped(at_draw, block))
            for store, leaf in zip(jax.tree.leaves(values), found, strict=True):
                store[start : start + size] = np.asarray(leaf)[: total - start]

        fill(0)  # It compiles. A function that calls Python may not be safe in threads.
        in_threads(fill, range(size, total, size), num_cores() if has_fixed_cost(traced.jaxpr) else 1)
    return jax.tree.map(lambda leaf: leaf.reshape(*batch, *leaf.shape[1:]), values)


def log_likelihood_at(function: Callable[..., PyTree], draws: PyTree, args: Any) -> PyTree:
    """The terms `function(draw, *args)` of each draw."""
    remedy = "Pass log_likelihood=False to to_arviz, or keep fewer draws with thin=."
    return at_each_draw(function, draws, args, "The pointwise log likelihood", remedy)


class _AtDraw(Module):
    function: Callable[..., PyTree]
    args: tuple[Any, ...]

    def __call__(self, draw: PyTree) -> PyTree:
        return call(self.function, draw, *self.args)


_mapped = jax.jit(lambda at_draw, block: jax.vmap(at_draw)(block))
