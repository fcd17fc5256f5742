"""The best position that `anneal` reports."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxmc


def test_the_best_is_the_mode_on_the_users_scale():
    """With the Jacobian, the mode at a temperature of 1 would be 3."""

    def gamma(x):
        return 2 * jnp.log(x) - x

    def search(key):
        kernel = jaxmc.RandomWalk(gamma, 1.0, constraints=jaxmc.positive)
        return jaxmc.anneal(kernel, np.full(128, 3.0), key=key, num_steps=400, hottest=2, coldest=1)

    best = jax.jit(search)(jax.random.key(0))
    np.testing.assert_allclose(best.position, 2, atol=0.005)
    np.testing.assert_allclose(np.median(best.positions), 2, atol=0.01)
    np.testing.assert_allclose(best.log_densities, gamma(best.positions), atol=1e-6)
    assert (best.positions[:64] != best.positions[64:]).all()  # Each block of chains has its own noise.
