import jax.numpy as jnp
import numpy as np
from scipy import stats

import jaxmc
from tests.support import assert_follows, normal, sample


def test_tempered_posteriors_are_right_and_share_one_compilation(compilations):
    data = np.array([1.0, 2.5, 0.5, 2.0])
    posterior = jaxmc.Posterior(normal, lambda mean, data: -0.5 * (data - mean) ** 2)
    for power in (1, 0.25, 0):
        compilations.clear()
        draws = sample(posterior.replace(inverse_temperature=power), 0.0, args=(data,)).draws
        precision = 1 + power * len(data)
        assert_follows(draws, stats.norm(power * data.sum() / precision, precision**-0.5))
        assert power == 1 or not compilations


def test_the_prior_ignores_impossible_data():
    assert jaxmc.Posterior(normal, lambda x: -jnp.inf, inverse_temperature=0)(2.0) == -2
