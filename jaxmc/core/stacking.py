"""Hold the scalars of all chains in one array, so that a loop stores them with one operation.

XLA compiles a kernel for each array that a loop writes, and compilation is most of a small run.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxmc.base.module import Array, Module, PyTree, static


class Stacked(Module):
    """A pytree whose leaves have a chain axis. More leading axes may be added to all its arrays alike.

    Attributes:
        table: A column, on the last axis, for each leaf that has one number for each chain.
        others: The other leaves.
        dtypes: For each leaf, its dtype if it is a column, and else None.
    """

    table: Array
    others: list[Array]
    structure: Any = static()
    dtypes: tuple[Any, ...] = static()

    def unstacked(self) -> PyTree:
        """The pytree, in the kind of array that this holds."""
        columns, others = iter(range(self.table.shape[-1])), iter(self.others)
        return self.structure.unflatten(
            next(others) if dtype is None else self.table[..., next(columns)].astype(dtype)
            for dtype in self.dtypes
        )


def stacked(tree: PyTree, like: jax.Array) -> Stacked:
    """Stack the leaves that have the shape of `like`, and that its floating-point dtype holds exactly."""

    def fits(leaf: jax.Array) -> bool:
        is_narrower = leaf.dtype.itemsize < like.dtype.itemsize and getattr(leaf.dtype, "kind", "V") in "biuf"
        return leaf.shape == like.shape and (leaf.dtype == like.dtype or is_narrower)

    leaves, structure = jax.tree.flatten(tree)
    table = jnp.stack([leaf.astype(like.dtype) for leaf in leaves if fits(leaf)], -1)
    dtypes = tuple(leaf.dtype if fits(leaf) else None for leaf in leaves)
    return Stacked(table, [leaf for leaf in leaves if not fits(leaf)], structure, dtypes)
