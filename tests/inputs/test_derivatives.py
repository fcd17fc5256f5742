"""Derivatives from draws that are few, or wrongly shaped."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmc
from tests.support import normal

KEY = jax.random.key(0)


def test_positions_with_no_draw_axis_are_refused():
    positions = np.random.default_rng(0).normal(size=(2000, 5))
    slope = jax.grad(lambda a, draws: jaxmc.log_normaliser(lambda x, a: a * normal(x), draws, (a,)))
    with pytest.raises(ValueError, match=r"pass draws\[:, None\]"):
        slope(1.0, positions)
    assert slope(1.0, positions[:, None]) == pytest.approx(-0.5 * np.sum(positions**2) / 2000, rel=1e-5)
    assert slope(1.0, positions[..., None]) == pytest.approx(-0.5 * np.mean(positions**2), rel=1e-5)


@pytest.mark.parametrize("shape", [(1, 4), (4, 1), (2, 2), "stuck chains"])
def test_derivatives_from_four_draws_are_unbiased(shape):
    """A fair coin with log odds `a` has variance 1/4. Every outcome of the draws is equally likely."""
    outcomes = np.array(list(itertools.product([0.0, 1.0], repeat=4)))
    outcomes = outcomes[..., None].repeat(6, 2) if shape == "stuck chains" else outcomes.reshape(-1, *shape)

    def slopes(draws):
        mean = jax.grad(lambda a: jaxmc.expectation(lambda x, a: x, jnp.multiply, draws, (a,)))
        return mean(0.0), jax.hessian(lambda a: jaxmc.log_normaliser(jnp.multiply, draws, (a,)))(0.0)

    np.testing.assert_allclose(np.mean(jax.jit(jax.vmap(slopes))(outcomes), 1), 0.25, 1e-5)


def test_one_draw_gives_no_derivative():
    with pytest.raises(TypeError, match="at least two draws"):
        jax.grad(lambda a: jaxmc.expectation(lambda x, a: x, jnp.multiply, np.ones((1, 1)), (a,)))(0.0)


def test_the_advice_works_for_a_parameter_in_a_closure():
    def mean(centre, stop):
        def density(centre):
            return lambda x: normal(x - centre)

        kernel = jax.lax.stop_gradient(jaxmc.MALA(density(stop(centre)), 1.0))
        draws = jaxmc.run(kernel, np.zeros(64), key=KEY, num_steps=400, burn_in=50).draws
        return jaxmc.expectation(lambda x: x, density(centre), draws)

    with pytest.raises(TypeError, match=r"stop_gradient: .* anything that log_density closes over"):
        jax.grad(mean)(0.0, lambda centre: centre)
    assert jax.grad(mean)(0.0, jax.lax.stop_gradient) == pytest.approx(1, abs=0.1)
