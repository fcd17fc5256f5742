"""The random numbers of a step, drawn for all chains at once."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap

from jaxmc.core.module import PyTree, Scalar


class Noise(NamedTuple):
    """All the randomness of one step.

    Attributes:
        own: What each chain has for itself. Leaves have the state's chain axis.
        shared: What the chains have in common, such as a loop count.
    """

    own: PyTree
    shared: PyTree = None


def scramble(words: jax.Array) -> jax.Array:
    """Two words that look random, from the two words of a key. Neighbouring seeds end up far apart."""
    return jax.random.key_data(jax.random.fold_in(step_key(words, 0), 0))


def step_key(words: jax.Array, step: Scalar) -> jax.Array:
    """The key of one step, from two random words.

    It is a Philox key, which on a CPU compiles and runs faster than JAX's default. Philox gives independent
    streams for any distinct keys, so counting needs no hash.
    """
    counted = words + jnp.asarray(step).astype(jnp.uint32) * jnp.arange(2, dtype=jnp.uint32)
    # jax 0.10 cannot compile Philox for several devices. Threefry's distinct keys are independent too.
    partitioned = jax.__version_info__ < (0, 12) and jax.device_count() > 1
    return jax.random.wrap_key_data(counted, impl="threefry2x32" if partitioned else "philox4x32")


def chain_keys(key: jax.Array, batch: tuple[int, ...]) -> jax.Array:
    """A key for each chain, for users' code: some of `jax.random` accepts only Threefry keys."""
    return jax.random.wrap_key_data(jax.random.bits(key, (*batch, 2), jnp.uint32), impl="threefry2x32")


def uniforms(key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """Uniform numbers on a grid that is symmetric about 1/2 and holds neither 0 nor 1.

    A 0 would accept any proposal, and float32 yields one every eight million draws.
    """
    return _whole(lambda key: _on_grid(key, shape, dtype))(key)


def _whole(generate: Callable[[jax.Array], jax.Array]) -> Callable[[jax.Array], jax.Array]:
    """On a CPU, XLA copies a generator into everything that uses its numbers, and drops an optimization
    barrier before doing so. A branch that it cannot decide keeps the generator whole, under vmap too."""

    def once(key: jax.Array) -> jax.Array:
        word, like = jax.random.key_data(key).ravel()[0], jax.eval_shape(generate, key)
        return jax.lax.cond(
            word * (word + 1) % 2 == 0, lambda: generate(key), lambda: jnp.full(like.shape, word, like.dtype)
        )

    whole = custom_vmap(lambda key: jax.lax.platform_dependent(key, cpu=once, default=generate))
    whole.def_vmap(lambda size, batched, keys: (_whole(jax.vmap(generate))(keys), True))
    return whole


def counted_uniforms(words: jax.Array, count: Scalar, size: int, dtype: Any) -> jax.Array:
    """`uniforms` for one chain that keeps its own `count`, apart from the step numbers of `step_key`."""
    return _on_grid(step_key(words[::-1], count), (size,), dtype)


def _on_grid(key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    return jax.random.uniform(key, shape, dtype) + jnp.finfo(dtype).eps / 2


def to_normal(uniform: jax.Array) -> jax.Array:
    """Standard normal numbers from `uniforms`, so that one call of the generator serves a whole step."""
    return math.sqrt(2) * jax.lax.erf_inv(2 * uniform - 1)
