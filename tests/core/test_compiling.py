import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxmc.core import compiling

pytestmark = pytest.mark.usefixtures("float64")


@pytest.mark.parametrize("name", ["log", "log1p"])
def test_logarithms_are_right_to_rounding_everywhere(name):
    rng = np.random.default_rng(0)
    sizes = np.exp(np.concatenate([rng.uniform(-700, 700, 5000), rng.uniform(-40, 2, 5000)]))
    values = np.concatenate([sizes, -sizes, 1 + sizes, 1 - sizes, [0, 1, -1, np.inf, -np.inf, np.nan]])
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(values)
    np.testing.assert_allclose(jax.jit(getattr(compiling, name))(values), expected, 1e-15)


def test_log1p_keeps_a_tiny_exponential():
    found = jax.jit(lambda x: compiling.log1p(jnp.exp(x)))(np.linspace(-60, 0, 600))
    np.testing.assert_allclose(found, np.log1p(np.exp(np.linspace(-60, 0, 600))), 2e-15)


@pytest.mark.parametrize(
    "step",
    [
        lambda x: jnp.tanh(x) + 0.1 * jax.nn.softplus(x[::-1]),
        lambda x: 0.5 * jnp.sin(x) + jnp.log(1 + x**2).mean() + jnp.where(x > 0, x[0], 0) / 4,
        lambda x: jnp.stack([jnp.cos(x[0]), jnp.sqrt(1 + x[1] ** 2) / 2]).repeat(len(x) // 2),
        jnp.zeros_like,
        lambda x: jnp.tanh(jnp.outer(x, x) @ jnp.sort(x)).at[0].add(1.0),
    ],
)
@pytest.mark.parametrize(("size", "length"), [(2, 20_000), (64, 9), (512, 3), (4, 0)])
def test_scans_and_their_gradients_are_unchanged(step, size, length):
    def total(x):
        last, path = jax.lax.scan(lambda x, _: (step(x), x.sum()), x, length=length)
        return last.sum() + path.sum()

    function, points = jax.vmap(jax.value_and_grad(total)), np.random.default_rng(0).normal(size=(16, size))
    for found, expected in zip(compiling.outermost_jit(function, 0)(points), function(points), strict=True):
        np.testing.assert_allclose(found, expected, 1e-8, 1e-10)
