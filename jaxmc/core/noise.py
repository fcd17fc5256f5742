"""The random numbers of a step, drawn for all chains at once."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxmc.core.module import PyTree


class Noise(NamedTuple):
    """All the randomness of one step.

    Attributes:
        own: What each chain has for itself. Leaves have the state's chain axis.
        shared: What the chains have in common, such as a loop count.
    """

    own: PyTree
    shared: PyTree = None


def stream(words: jax.Array) -> jax.Array:
    """A Philox key from two words. On a CPU, Philox compiles and runs faster than JAX's default."""
    return jax.random.wrap_key_data(words, impl="philox4x32")


def chain_keys(key: jax.Array, batch: tuple[int, ...]) -> jax.Array:
    """A key for each chain, for users' code: some of `jax.random` accepts only Threefry keys."""
    return jax.random.wrap_key_data(jax.random.bits(key, (*batch, 2), jnp.uint32), impl="threefry2x32")


def uniforms(key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """Uniform numbers on a grid that is symmetric about 1/2 and holds neither 0 nor 1.

    A 0 would accept any proposal, and float32 yields one every eight million draws.
    """
    return jax.random.uniform(key, shape, dtype) + jnp.finfo(dtype).eps / 2


def to_normal(uniform: jax.Array) -> jax.Array:
    """Standard normal numbers from `uniforms`, so that one call of the generator serves a whole step."""
    return math.sqrt(2) * jax.lax.erf_inv(2 * uniform - 1)
