"""`sample` with each family of kernels, against exact answers."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxmc
from tests.support import SIGMAS, assert_follows, assert_mean, normal, sample

KEY = jax.random.key(0)
SCALES = np.array([0.01, 1.0, 30.0])


def scaled(x):
    z = (x - 5) / SCALES
    return -0.5 * (z[0] ** 2 + (z[1] - 0.9 * z[0]) ** 2 / 0.19 + z[2] ** 2)


@pytest.mark.parametrize(
    "make",
    [
        jaxmc.NUTS,
        jaxmc.Microcanonical,
        jaxmc.Barker,
        jaxmc.Slice,
        jaxmc.AdaptiveMetropolis,
        jaxmc.Stretch,
        partial(jaxmc.Mixture, kernels=[jaxmc.MALA, jaxmc.RandomWalk]),
    ],
)
@pytest.mark.usefixtures("quick_compilation")
def test_each_kernel_is_tuned_to_a_badly_scaled_target(make):
    result = sample(scaled, np.zeros(3), kernel=make(scaled))
    assert_follows(result.draws, stats.norm(5, SCALES))


def test_nuts_draws_do_not_depend_on_how_a_run_is_cut():
    def draws(**options):
        return jaxmc.run(jaxmc.NUTS(normal, 0.3), np.zeros((7, 2)), key=KEY, **options)

    whole, thinned = draws(num_steps=12), draws(burn_in=3, num_steps=9, thin=3)
    np.testing.assert_allclose(thinned.draws, whole.draws[:, 5::3], atol=1e-4)
    assert np.array_equal(
        thinned.info.num_evaluations, whole.info.num_evaluations[:, 3:].reshape(7, 3, 3).sum(2)
    )
    assert 4 < whole.info.num_evaluations.mean() < 20


@pytest.mark.usefixtures("quick_compilation")
def test_gibbs_tunes_each_block_to_its_conditional():
    def log_density(position):
        narrow, wide, rate = position["narrow"], position["wide"], position["rate"]
        return normal((narrow - 3) * 1e3) + normal(wide / 100) + jnp.log(rate) - rate

    kernel = jaxmc.Gibbs(log_density, {"narrow": jaxmc.HMC, "wide": jaxmc.RandomWalk, "rate": jaxmc.NUTS})
    init = {"narrow": np.zeros(4), "wide": 0, "rate": 1}
    result = sample(log_density, init, kernel=kernel, constraints={"rate": jaxmc.positive})
    laws = {"narrow": stats.norm(3, 1e-3), "wide": stats.norm(0, 100), "rate": stats.gamma(2)}
    for name, law in laws.items():
        assert_follows(result.draws[name], law)
    tuned = result.kernel.blocks
    assert 50 < tuned["wide"].step_size * tuned["wide"].metric.factor.item() < 1000
    np.testing.assert_allclose(np.diag(tuned["narrow"].metric.factor), 1e-3, rtol=0.3)


def test_a_model_with_discrete_and_real_parameters():
    """Each entry of z is 0, 1 or 2 with odds 1 : 2 : 5, and x is normal about it."""
    odds = np.array([1, 2, 5]) / 8

    def log_density(position):
        return jnp.log(jnp.asarray(odds)[position["z"]]).sum() + normal(position["x"] - position["z"])

    result = sample(log_density, {"x": np.zeros(3, int), "z": np.zeros(3, int)}, discrete={"z": 3})
    assert result.draws["z"].dtype.kind == "i" and result.draws["x"].dtype.kind == "f"
    assert_mean(result.draws["z"][..., None] == np.arange(3), odds)
    assert_follows(result.draws["x"] - result.draws["z"], stats.norm())


@pytest.mark.parametrize("vectorized", [False, True])
def test_a_black_box_gets_the_gradient_free_route(vectorized):
    box = jaxmc.black_box(
        lambda x, shape: stats.gamma.logpdf(x, shape) if vectorized else (shape - 1) * np.log(x) - x,
        vectorized=vectorized,
    )
    result = sample(box, 1.0, args=(3.0,), constraints=jaxmc.positive)
    assert isinstance(result.kernel, jaxmc.RandomWalk)
    assert_follows(result.draws, stats.gamma(3))


def test_a_black_box_with_a_large_constant_moves_to_float64():
    result = sample(jaxmc.black_box(lambda x: -0.5 * x**2 - 1e8, vectorized=True), 0.0)
    assert_follows(result.draws, stats.norm())


def two_peaks(x, centre=0.0):
    return jnp.logaddexp(jnp.log(0.8) + normal(x - centre + 8), jnp.log(0.2) + normal(x - centre - 8))


def test_tempering_recovers_the_weights_of_distant_peaks_and_finds_one_far_from_the_start():
    tempered = partial(sample, two_peaks, np.zeros(10), kernel=jaxmc.ParallelTempering(two_peaks))
    result = tempered(args=(0.0,), target_ess=6000)
    heavy = result.draws[..., 0] < 0
    assert abs(heavy.mean() - 0.8) < 0.02
    assert_mean(heavy, 0.8)
    assert_follows(result.draws + np.where(heavy, 8, -8)[..., None], stats.norm())
    assert result.kernel.round_trips(result.state).min() > 10
    value, error = result.kernel.log_evidence(result.state)
    assert abs(value - 5 * np.log(2 * np.pi)) < SIGMAS * error < 0.5
    assert_mean(tempered(args=(8.0,)).draws[..., 0] < 8, 0.8)


def test_too_short_a_ladder_is_reported():
    with pytest.warns(jaxmc.SamplingWarning):
        kernel = jaxmc.ParallelTempering(two_peaks, num_temperatures=2)
        result = sample(two_peaks, np.zeros(10), kernel=kernel, num_warmup=200, num_draws=200)
    assert "tempering" in [problem.kind for problem in result.problems]


def test_sgld_is_close_and_says_that_it_is_inexact():
    data = np.random.default_rng(0).normal(2, 1, 10_000)
    posterior = jaxmc.Posterior(normal, lambda mean, data: -0.5 * (data - mean) ** 2)
    kernel = jaxmc.SGLD(posterior, 0.002, batch_size=200, args=(data,))
    ends = jaxmc.run(kernel, np.full(4000, 2.0), key=KEY, num_steps=300, thin=300).draws
    # The exact law of the scheme: an autoregression, whose noise includes that of the minibatch.
    decay, noise = 1 - 0.002**2 / 2 * 10_001, 0.002**2 + (0.002**2 / 2 * 10_000) ** 2 * data.var() / 200
    law = stats.norm(data.sum() / 10_001, np.sqrt(noise / (1 - decay**2)))
    assert_follows(np.reshape(ends, (4, -1)), law)
    with pytest.warns(jaxmc.SamplingWarning, match="SGLD is inexact"):
        assert not sample(posterior, 2.0, kernel=kernel).converged


@pytest.mark.parametrize("make", [jaxmc.NUTS, jaxmc.Slice, partial(jaxmc.Cycle, kernels=[jaxmc.MALA])])
def test_differentiating_through_decisions_is_refused(make):
    def mean(scale):
        kernel = make(lambda x, scale: normal(x / scale), args=(scale,))
        return jaxmc.run(kernel, np.ones(4), key=KEY, num_steps=2).draws.mean()

    with pytest.raises(TypeError, match="pathwise"):
        jax.eval_shape(jax.jacfwd(mean), 1.0)
