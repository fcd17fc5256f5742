import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxmc
from jaxmc.interop.blackjax import from_blackjax
from tests.support import assert_follows, normal, sample

KEY = jax.random.key(0)


def gamma(x, shape):
    return jnp.sum((shape - 1) * jnp.log(x) - x)


def test_sample_uses_it_with_args_and_constraints():
    kernel = from_blackjax(
        blackjax.hmc, gamma, step_size=0.4, inverse_mass_matrix=np.ones(1), num_integration_steps=3
    )
    result = sample(gamma, 1.0, args=(3.0,), constraints=jaxmc.positive, kernel=kernel, target_ess=4000)
    assert_follows(result.draws, stats.gamma(3))
    assert (
        np.all(result.info.num_evaluations == 4 * result.thin)
        and 0.8 < result.info.acceptance_rate.mean() < 1
    )


def test_momentum_lasts_between_steps():
    kernel = from_blackjax(
        blackjax.ghmc, normal, step_size=0.1, momentum_inverse_scale=1.0, alpha=0.01, delta=0.1
    )
    starts = np.random.default_rng(0).normal(size=(2000, 1))
    draws = jaxmc.run(kernel, starts, key=KEY, num_steps=31).draws
    # Half a period. With a new momentum in each step the correlation would be 0.85.
    assert np.corrcoef(starts[:, 0], draws[:, -1, 0])[0, 1] < -0.7
    assert_follows(draws[None, :, -1], stats.norm())


def test_it_composes_and_a_new_step_size_compiles_nothing(compilations):
    starts = np.random.default_rng(0).normal(size=(20_000, 1))
    for step_size in (0.3, 0.6):
        compilations.clear()
        parts = [from_blackjax(blackjax.mala, normal, step_size=step_size), jaxmc.RandomWalk(normal, 2.0)]
        trace = jaxmc.run(jaxmc.Cycle(normal, parts), starts, key=KEY, num_steps=5)
    assert not compilations
    assert_follows(np.asarray(trace.draws)[None, :, -1], stats.norm())


def test_an_algorithm_with_no_test_must_be_declared_inexact():
    def step(**options):
        kernel = from_blackjax(blackjax.mclmc, normal, L=1.0, step_size=0.1, **options)
        jax.eval_shape(lambda x: kernel(kernel.init(x), KEY), np.ones(2))
        return kernel

    assert not step(exact=False).exact
    with pytest.raises(TypeError, match="exact=False"):
        step()


def test_mistakes_are_explained():
    with pytest.raises(TypeError, match="already bound"):
        from_blackjax(blackjax.mala(normal, 0.1), normal)
    with pytest.raises(TypeError, match="step_size"):
        from_blackjax(blackjax.mala, normal)
    with pytest.raises(TypeError, match="whole log density"):
        from_blackjax(blackjax.elliptical_slice, normal, mean=np.zeros(2), cov=np.eye(2))
    latent = from_blackjax(blackjax.mgrad_gaussian, normal, covariance=np.eye(2))
    with pytest.raises(TypeError, match="MarginalState"):
        latent.init(np.ones(2))
