"""Averages that come with independent replicates, for the standard error of any of their derivatives."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.base.module import Array, PyTree

NUM_REPLICATES = 32
"""They give a standard error to 13%. More would cut a few chains into pieces too short to be independent."""


def groups(size: int) -> np.ndarray:
    """The replicate of each of `size` rows. Neighbouring rows, which may be correlated, share one."""
    return np.arange(size) * min(NUM_REPLICATES, size) // size


def spread(estimate: Array, influences: Array) -> jax.Array:
    """Replicates whose mean is `estimate`, given each row's share of its error. Those add up to zero."""
    labels = groups(len(influences))
    count = int(labels[-1]) + 1
    return estimate[None] + count * jax.ops.segment_sum(influences, labels, count, indices_are_sorted=True)


def averaged(values: Array, replicates: bool) -> jax.Array:
    """The mean of rows, or its replicates."""
    mean = values.mean(0)
    return spread(mean, (values - mean[None]) / len(values)) if replicates else mean


def as_floats(tree: PyTree) -> PyTree:
    """What a user's function returned, with booleans and integers as floats."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf, jnp.float32)), tree)


def along_rows(weights: Array, values: Array) -> jax.Array:
    """A number for each row, shaped to multiply `values`."""
    return jnp.expand_dims(weights, range(weights.ndim, values.ndim)).astype(values.dtype)
