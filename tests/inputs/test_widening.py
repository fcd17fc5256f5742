"""A function that closes over float32 has the value and the gradient that it has with the same in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.ode import odeint

import jaxmc


@jax.custom_vjp
def reversed_only(x):
    return jnp.sin(x)


reversed_only.defvjp(lambda x: (jnp.sin(x), x), lambda x, slope: (jnp.cos(x) * slope,))


def narrowed(x, data):
    return x.astype(data.dtype) * data


FUNCTIONS = {
    "elementwise": lambda x, d: jax.nn.softplus(narrowed(x, d)) + jax.nn.relu(d) * jnp.log(jnp.exp(d)),
    "scatter": lambda x, d: jnp.zeros_like(d).at[jnp.array([0, 0, 2, 1])].add(narrowed(x, d)) ** 2,
    "scan": lambda x, d: lax.scan(lambda c, v: (jnp.tanh(c * x[0] + v), c), d[0], d)[1],
    "cond": lambda x, d: lax.cond(d[0] > 0, lambda: jnp.exp(narrowed(x, d)), lambda: d),
    "loop": lambda x, d: lax.fori_loop(0, 3, lambda k, c: jnp.sin(c * x[k]), d),
    "jit": lambda x, d: jax.jit(lambda y: jnp.cumsum(y * d))(narrowed(x, d)),
    "checkpoint": lambda x, d: jax.checkpoint(lambda y: jnp.sin(y * d))(narrowed(x, d)),
    "custom_vjp": lambda x, d: reversed_only(narrowed(x, d)),
    "sort": lambda x, d: jnp.sort(narrowed(x, d)) * lax.top_k(narrowed(x, d), 4)[0] * jnp.argmax(d),
    "solve": lambda x, d: jnp.linalg.solve(jnp.diag(2 + d**2) + jnp.outer(d, d), narrowed(x, d)),
    "cholesky": lambda x, d: jnp.linalg.cholesky(jnp.diag(1 + narrowed(x, d) ** 2) + jnp.outer(d, d)),
    "eigh": lambda x, d: jnp.linalg.eigvalsh(jnp.diag(narrowed(x, d)) + jnp.outer(d, d)) ** 2,
    "fft": lambda x, d: abs(jnp.fft.rfft(narrowed(x, d))),
    "convolve": lambda x, d: jnp.convolve(narrowed(x, d), d),
    "special": lambda x, d: jax.scipy.special.gammaln(3 + narrowed(x, d) ** 2),
    "strict": lambda x, d: lax.mul(narrowed(x, d), d),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_float32_in_a_closure_changes_nothing(name, float64, quick_compilation):
    points, data = np.random.default_rng(0).normal(size=(3, 4)), np.float32([0.3, -1.1, 0.7, 1.9])

    def state(data):
        kernel = jaxmc.MALA(lambda x: FUNCTIONS[name](x, data).sum())
        return jax.jit(jax.vmap(kernel.init))(points)[1:3]

    for found, expected in zip(state(jnp.asarray(data)), state(jnp.asarray(data, float)), strict=True):
        np.testing.assert_allclose(found, expected, 1e-12, 1e-14)


def test_an_ode_from_a_float32_start(float64):
    start, times = jnp.ones(2, np.float32), jnp.arange(3, dtype=np.float32)
    kernel = jaxmc.MALA(lambda rate: odeint(lambda y, t, r: -r * y, start, times, rate)[-1, 0])
    with pytest.warns(UserWarning, match="only runs with"):
        state = jax.jit(kernel.init)(0.5)
    np.testing.assert_allclose([state.log_density, state.gradient], [np.exp(-1), -2 * np.exp(-1)], 1e-6)
