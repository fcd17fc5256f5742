"""The random numbers of a step, drawn for all chains at once."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap

from jaxmc.core.module import PyTree, Scalar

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
    return _whole(lambda key: numbers(key, 0, math.prod(shape), dtype))(key).reshape(shape)


def normals(
    key: jax.Array, batch: tuple[int, ...], size: int, extra: int, dtype: Any
) -> tuple[jax.Array, jax.Array]:
    """Standard normal numbers shaped (*batch, size), and `uniforms` shaped (extra, *batch).

    They are made as one flat array, which compiles one generator and fills the vector units at any size.
    """
    count = math.prod(batch)
    flat = _whole(lambda key: numbers(key, count * size, count * extra, dtype))(key)
    return flat[: count * size].reshape(*batch, size), flat[count * size :].reshape(extra, *batch)


def numbers(key: jax.Array, num_normal: int, num_uniform: int, dtype: Any) -> jax.Array:
    """A vector of standard normal numbers and then uniform ones. Each takes 64 random bits."""
    places = jax.lax.iota(jnp.uint32, num_normal + num_uniform)
    first, second = threefry(jax.random.key_data(key), places)
    real, digits = jnp.promote_types(dtype, jnp.float32), jnp.finfo(dtype).nmant
    if digits < 32:
        uniform = _fraction(first, digits, real)
    else:
        uniform = (first.astype(real) + _fraction(second, digits - 32, real)) * 2.0**-32
    if not num_normal:
        return uniform.astype(dtype)
    # Box and Muller's transform. Its radius ends at 6.7, beyond which lies 1e-11 of the mass.
    radius = jnp.sqrt(-2 * jnp.log(_fraction(first, 31, real)))
    normal = radius * _sine(math.pi * (_fraction(second, 31, real) - 0.5))
    return jnp.where(places < num_normal, normal, uniform).astype(dtype)


def threefry(words: jax.Array, counts: jax.Array) -> tuple[jax.Array, jax.Array]:
    """JAX's default generator, unrolled. On a CPU, JAX's own is a loop that takes far longer."""
    keys = words[0], words[1], words[0] ^ words[1] ^ np.uint32(_PARITY)
    first, second = keys[0], counts + keys[1]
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
    """Within pi / 2 of 0, by its series. A CPU takes `jnp.sin` of one number at a time."""
    total, square = jnp.ones_like(angle), angle * angle
    for power in range(21 if angle.dtype == np.float64 else 11, 1, -2):
        total = 1 - total * (square * (1 / (power * (power - 1))))
    return angle * total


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


def counted_key(words: jax.Array, count: Scalar) -> jax.Array:
    """The key of one chain that keeps its own `count`, apart from the step numbers of `step_key`."""
    return step_key(words[::-1], count)
