"""The mean of a function over every step of a run, with its error, from sums of fixed size."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.base.estimate import Estimate
from jaxmc.base.module import Array, PyTree
from jaxmc.functions.user_code import call

LEAST_REPLICATES = 32
"""Fewer chains than this are each cut into batches, whose means then give the error."""


def num_batches(num_chains: int, num_steps: int) -> int:
    """For each chain."""
    return min(-(-LEAST_REPLICATES // num_chains), num_steps)


class Sums(NamedTuple):
    """Each chain's sums over batches of steps, shaped (chain, batch, ...), about its first value.

    `lost` is what rounding has dropped from `totals` (Kahan), which in float32 would soon be all of a term.
    """

    origin: PyTree
    totals: PyTree
    lost: PyTree

    @classmethod
    def empty(cls, f: Callable[[PyTree], PyTree], positions: PyTree, count: int) -> "Sums":
        origin = jax.tree.map(partial(jnp.nan_to_num, posinf=0, neginf=0), _values(f, positions))
        zeros = jax.tree.map(lambda leaf: jnp.zeros_like(leaf)[:, None].repeat(count, 1), origin)
        return cls(origin, zeros, zeros)

    def added(self, f: Callable[[PyTree], PyTree], positions: PyTree, step: Array, num_steps: int) -> "Sums":
        """With the values at `positions`. `step` may differ between chains, and -1 adds nothing."""

        def add(origin: Array, total: Array, lost: Array, value: Array) -> tuple[Array, Array]:
            ends = _edges(total.shape[1], num_steps)[None]
            now = jnp.reshape(step, (-1, 1))
            inside = jnp.expand_dims((ends[:, :-1] <= now) & (now < ends[:, 1:]), range(2, total.ndim))
            term = jnp.where(inside, (value - origin)[:, None], 0) + lost
            return total + term, term - (total + term - total)

        pairs = jax.tree.map(add, *self, _values(f, positions))
        return Sums(
            self.origin,
            *jax.tree.transpose(jax.tree.structure(self.origin), jax.tree.structure((0, 0)), pairs),
        )

    def estimate(self, num_steps: int) -> Estimate:
        """The mean over all steps and chains. Its error is NaN after one step of one chain."""

        def moments(origin: Array, total: Array) -> tuple[Array, Array]:
            lengths = np.diff(_edges(total.shape[1], num_steps)).astype(total.dtype)
            lengths = lengths.reshape(1, -1, *[1] * (total.ndim - 2))
            total = total + lengths * (origin - origin[:1])[:, None]
            mean, count = total.sum((0, 1)) / float(len(total) * num_steps), len(total) * total.shape[1]
            shares = (total - lengths * mean[None, None]) / float(len(total) * num_steps)
            return origin[0] + mean, jnp.sqrt((shares**2).sum((0, 1)) * count / (count - 1))

        pairs = jax.tree.map(moments, self.origin, self.totals)
        return Estimate(
            *jax.tree.transpose(jax.tree.structure(self.origin), jax.tree.structure((0, 0)), pairs)
        )


def _edges(count: int, num_steps: int) -> np.ndarray:
    return np.arange(count + 1) * num_steps // count


def _values(f: Callable[[PyTree], PyTree], positions: PyTree) -> PyTree:
    values = jax.vmap(partial(call, f))(positions)
    return jax.tree.map(lambda leaf: leaf.astype(leaf.dtype if leaf.dtype.kind in "fc" else float), values)
