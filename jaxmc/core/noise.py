"""The random numbers of a step, drawn for all chains at once.

The generators are jitted so that each of their long programs is traced only once.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.xla_metadata import xla_metadata_call

from jaxmc.base.arrays import sharded_axes
from jaxmc.base.module import PyTree, Scalar

_ROTATIONS = 13, 15, 26, 6, 17, 29, 16, 24
_PARITY = 0x1BD11BDA
"""The constants of Threefry-2x32 (Salmon et al., 2011)."""


class Noise(NamedTuple):
    """All the randomness of one step.

    Attributes:
        own: What each chain has for itself. Leaves have the state's chain axis.
        shared: What the chains have in common, such as a loop count.
    """

    own: PyTree
    shared: PyTree = None


def scramble(words: jax.Array, stream: Scalar = 0) -> jax.Array:
    """Two words that look random, from the two words of a key. Neighbouring seeds end up far apart."""
    return jax.random.key_data(jax.random.fold_in(step_key(words, 0), stream))


def for_each_shard(words: jax.Array, chains: jax.Array) -> jax.Array:
    """Under `shard_map`, other words on each device that has other `chains`, if all were given one key."""
    for axis in sorted(sharded_axes(chains) - sharded_axes(words), key=str):
        words = scramble(words, jax.lax.axis_index(axis))
    return words


def step_key(words: jax.Array, step: Scalar) -> jax.Array:
    """The key of one step, from two random words.

    It is a Philox key, which on a CPU compiles and runs faster than JAX's default. Philox gives independent
    streams for any distinct keys, so counting needs no hash.
    """
    counted = words + jnp.asarray(step).astype(jnp.uint32) * jnp.arange(2, dtype=jnp.uint32)
    return jax.random.wrap_key_data(counted, impl="philox4x32")


def chain_keys(key: jax.Array, batch: tuple[int, ...]) -> jax.Array:
    """A key for each chain, for users' code: some of `jax.random` accepts only Threefry keys."""
    return jax.random.wrap_key_data(jax.random.bits(key, (*batch, 2), jnp.uint32), impl="threefry2x32")


@partial(jax.jit, static_argnums=(1, 2))
def uniforms(key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """Uniform numbers on a grid that is symmetric about 1/2 and holds neither 0 nor 1.

    A 0 would accept any proposal, and float32 yields one every eight million draws.
    """

    def generate(key: jax.Array) -> jax.Array:
        first, second = threefry(jax.random.key_data(key), math.prod(shape))
        if (digits := jnp.finfo(dtype).nmant) < 32:
            return _fraction(first, digits, np.float32).astype(dtype)
        return (first.astype(dtype) + _fraction(second, digits - 32, dtype)) * 2.0**-32

    return _whole(generate)(key).reshape(shape)


@partial(jax.jit, static_argnums=(1, 2, 3, 4))
def normals(
    key: jax.Array, batch: tuple[int, ...], size: int, extra: int, dtype: Any
) -> tuple[jax.Array, jax.Array]:
    """Standard normal numbers shaped (*batch, size), and uniform ones shaped (extra, *batch).

    They are made as one flat array, which compiles one generator and fills the vector units at any size.
    """
    count = math.prod(batch)
    normal, uniform = _whole(lambda key: numbers(key, count * size, count * extra, dtype))(key)
    return normal.reshape(*batch, size), uniform.reshape(extra, *batch)


@partial(jax.jit, static_argnums=(1, 2, 3))
def numbers(key: jax.Array, num_normal: int, num_uniform: int, dtype: Any) -> tuple[jax.Array, jax.Array]:
    """A vector of standard normal numbers and one of uniform numbers. Each number takes 32 random bits."""
    real, digits = jnp.promote_types(dtype, jnp.float32), min(jnp.finfo(dtype).nmant, 31)
    middle = (num_normal + 1) // 2

    def generate(key: jax.Array) -> jax.Array:
        # On a CPU each loop has one output, so it yields both words only as one complex number.
        words = threefry(jax.random.key_data(key), middle + (num_uniform + 1) // 2)
        return jax.lax.complex(*(_fraction(word, digits, real) for word in words))

    pairs = _whole(generate)(key)
    # Box and Muller's transform, to seven digits. Its radius ends at 5.8, or for float64 at 6.7.
    radius = jnp.sqrt(-2 * jnp.log(pairs[:middle].real.astype(np.float32)))
    angle = math.pi * (2 * pairs[:middle].imag - 1).astype(np.float32)
    sine = jnp.sign(angle) * _sine(math.pi / 2 - abs(math.pi / 2 - abs(angle)))
    cosine = _sine(math.pi / 2 - abs(angle))
    normal = jnp.concatenate([radius.astype(real) * each.astype(real) for each in (sine, cosine)])
    uniform = jnp.concatenate([pairs[middle:].real, pairs[middle:].imag])
    return normal[:num_normal].astype(dtype), uniform[:num_uniform].astype(dtype)


@partial(jax.jit, static_argnums=1)
def threefry(words: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """JAX's default generator, unrolled. On a CPU, JAX's own is a loop that takes far longer."""
    keys = words[0], words[1], words[0] ^ words[1] ^ np.uint32(_PARITY)
    first, second = keys[0], jax.lax.iota(jnp.uint32, count) + keys[1]
    for done in range(1, 21):
        turn = np.uint32(_ROTATIONS[(done - 1) % 8])
        first = jax.lax.add(first, second)
        turned = jax.lax.shift_left(second, turn), jax.lax.shift_right_logical(second, np.uint32(32 - turn))
        second = jax.lax.bitwise_xor(first, jax.lax.bitwise_or(*turned))
        if done % 4 == 0:
            first, second = first + keys[done // 4 % 3], second + (keys[(done // 4 + 1) % 3] + done // 4)
    return first, second


def _fraction(bits: jax.Array, digits: int, dtype: Any) -> jax.Array:
    """The middle of one of 2**digits equal parts of the unit interval."""
    return ((bits >> (32 - digits)).astype(jnp.int32).astype(dtype) + 0.5) * 2.0**-digits


def _sine(angle: jax.Array) -> jax.Array:
    """Within pi / 2 of 0, by its series, to float32. A CPU takes `jnp.sin` of one number at a time."""
    total, square = jnp.ones_like(angle), angle * angle
    for power in range(11, 1, -2):
        total = 1 - total * (square * (1 / (power * (power - 1))))
    return angle * total


def _whole(generate: Callable[[jax.Array], PyTree]) -> Callable[[jax.Array], PyTree]:
    """On a CPU, XLA copies a generator into everything that uses its numbers, and drops an optimization
    barrier before doing so. A call that is not inlined keeps the generator whole."""
    return partial(
        jax.lax.platform_dependent, cpu=xla_metadata_call(generate, inlineable=False), default=generate
    )


def counted_key(words: jax.Array, count: Scalar) -> jax.Array:
    """The key of one chain that keeps its own `count`, apart from the step numbers of `step_key`."""
    return step_key(words[::-1], count)
