"""Hold the small arrays of all chains in one, so that a loop stores them with one operation.

XLA compiles a kernel for each array that a loop writes, and compilation is most of a small run.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc.base.module import Array, Module, PyTree, static

MOST_NUMBERS = 32
"""An array with more than this for each chain is copied faster alone."""


class Stacked(Module):
    """A pytree whose leaves have a chain axis. More leading axes may be added to all its arrays alike.

    Attributes:
        table: The small leaves, flattened side by side on the last axis.
        others: The other leaves.
        kinds: For each leaf in the table, one chain's shape and dtype. For the others, None.
    """

    table: Array
    others: list[Array]
    structure: Any = static()
    kinds: tuple[Any, ...] = static()

    def unstacked(self) -> PyTree:
        """The pytree, in the kind of array that this holds."""
        leaves, others, end = [], iter(self.others), 0
        for kind in self.kinds:
            if kind is None:
                leaves.append(next(others))
                continue
            columns = self.table[..., end : (end := end + math.prod(kind[0]))]
            leaves.append(columns.reshape(*columns.shape[:-1], *kind[0]).astype(kind[1]))
        return self.structure.unflatten(leaves)


def stacked(tree: PyTree, like: jax.Array) -> Stacked:
    """Stack the small leaves that the dtype of `like`, which has a float for each chain, holds exactly."""

    def fits(leaf: jax.Array) -> bool:
        is_narrower = leaf.dtype.itemsize < like.dtype.itemsize and getattr(leaf.dtype, "kind", "V") in "biuf"
        return 0 < leaf.size <= MOST_NUMBERS * like.size and (leaf.dtype == like.dtype or is_narrower)

    leaves, structure = jax.tree.flatten(tree)
    columns = [leaf.astype(like.dtype).reshape(len(like), -1) for leaf in leaves if fits(leaf)]
    kinds = tuple((leaf.shape[1:], leaf.dtype) if fits(leaf) else None for leaf in leaves)
    return Stacked(jnp.concatenate(columns, 1), [leaf for leaf in leaves if not fits(leaf)], structure, kinds)
