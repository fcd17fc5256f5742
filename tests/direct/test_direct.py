"""Monte Carlo without chains."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal, stats

import jaxmc
from tests.support import SIGMAS, assert_follows, normal

KEY = jax.random.key(0)
CAUCHY = jax.random.cauchy, jax.scipy.stats.cauchy.logpdf


def test_a_mean_comes_with_its_central_limit_error():
    value, error = jaxmc.monte_carlo(
        lambda z: {"tail": z > 1, "powers": z ** np.arange(1, 3)},
        jax.random.normal,
        key=KEY,
        num_draws=300_001,
    )
    tail = stats.norm.sf(1)
    np.testing.assert_allclose(
        [error["tail"], *error["powers"]], np.sqrt(np.array([tail - tail**2, 1, 2]) / 300_001), 0.02
    )
    assert (
        abs(value["tail"] - tail) < SIGMAS * error["tail"]
        and (abs(value["powers"] - [0, 1]) < SIGMAS * error["powers"]).all()
    )
    with pytest.warns(jaxmc.SamplingWarning, match="heavy a tail"):
        jaxmc.monte_carlo(jnp.abs, jax.random.cauchy, key=KEY)
    with pytest.raises(ValueError, match="NaN or infinite"):
        jaxmc.monte_carlo(jnp.log, jax.random.normal, key=KEY)


def test_the_same_work_compiles_once_and_is_never_stale(compilations):
    def mean(f):
        return jaxmc.monte_carlo(f, lambda key: jnp.ones(2), key=KEY, num_draws=2).value

    def shifted(shift):
        return np.asarray(jaxmc.predict(lambda key, x: x + shift, np.zeros((1, 1, 2)), key=KEY))[0, 0]

    for value in 1.0, 2.0:
        table = np.full(2, value, np.float32)
        compilations.clear()
        assert (mean(lambda x, table=table: x * table) == value).all()
        assert (shifted(table) == value).all()
        assert value == 1 or not compilations
        for hidden in (
            lambda x, value=value: x * value,
            jax.jit(lambda x, table=table: x * table),
            lambda x, table=table: jax.pure_callback(lambda _: table, x, x, vmap_method="sequential"),
        ):
            assert (mean(hidden) == value).all()


def test_rejection_is_exact_and_knows_its_rate():
    bound = np.log(2 * np.pi) - 0.5
    draws, rate, tried = jaxmc.rejection_sample(normal, *CAUCHY, bound, key=KEY, num_draws=100_000)
    assert_follows(draws.reshape(4, -1), stats.norm())
    assert (
        stats.binomtest(100_000, tried, np.sqrt(2 * np.pi) / np.exp(bound)).pvalue > 1e-5
        and rate == 100_000 / tried
    )
    with pytest.raises(ValueError, match="envelope is violated"):
        jaxmc.rejection_sample(normal, *CAUCHY, bound - 0.01, key=KEY)
    with pytest.warns(jaxmc.SamplingWarning, match="Only .* of 1,000"):
        few = jaxmc.rejection_sample(normal, *CAUCHY, 7, key=KEY, max_proposals=20_000)
    assert 0 < len(few.draws) < 200 and few.num_proposals == 20_000


def test_importance_sampling_and_its_diagnostic():
    found = jaxmc.importance_sample(lambda x: 2 * jnp.log(x) - x, *CAUCHY, key=KEY, num_draws=50_000)
    for (value, error), truth in [
        (found.mean(), 3),
        (found.mean(jnp.log), 0.92278),
        (found.log_evidence, np.log(2)),
    ]:
        assert abs(value - truth) < SIGMAS * error < 0.1
    assert found.pareto_k < 0.5 and 1000 < found.ess < 50_000
    with pytest.warns(jaxmc.SamplingWarning, match="Pareto k"):
        jaxmc.importance_sample(lambda x: normal(x / 10), jax.random.normal, normal, key=KEY)


@pytest.mark.parametrize("shape", [0.2, 0.6, 1.1])
def test_smoothing_finds_the_shape_of_a_tail(shape):
    logs = np.log(stats.genpareto.rvs(shape, size=100_000, random_state=0))
    smoothed, found = jaxmc.pareto_smooth(logs)
    assert abs(found - shape) < SIGMAS * (1 + shape) / 949**0.5
    assert np.isclose(np.exp(smoothed).sum(), 1) and (np.diff(smoothed[np.argsort(logs)]) >= 0).all()


def test_degenerate_weights():
    assert jaxmc.pareto_smooth(np.zeros(1000))[1] == -np.inf
    assert jaxmc.pareto_smooth(np.where(np.arange(1000) < 2, 0, -np.inf))[1] == np.inf


@given(st.lists(st.floats(0, 1), min_size=1, max_size=20), st.integers(1, 100))
def test_systematic_resampling_is_within_one_of_each_share(weights, count):
    weights = np.array([*weights, 1])
    with np.errstate(divide="ignore"):
        rows = jaxmc.resample(
            np.arange(len(weights)),
            key=KEY,
            num_draws=count,
            log_weights=np.log(weights),
            method="systematic",
        )
    assert (abs(np.bincount(rows, minlength=len(weights)) - count * weights / weights.sum()) <= 1).all()


def test_resampling_keeps_rows_together():
    found = jaxmc.resample(
        {"a": np.arange(3), "b": -np.arange(3)}, key=KEY, num_draws=9000, log_weights=np.log([1, 2, 3])
    )
    assert (found["a"] == -found["b"]).all() and stats.chisquare(
        np.bincount(found["a"]), [1500, 3000, 4500]
    ).pvalue > 1e-5


def test_thinning_follows_the_slowest_quantity():
    noise = np.random.default_rng(0).normal(size=(8, 20_000))
    kept = jaxmc.thin({"slow": signal.lfilter([1], [1, -0.9], noise), "fast": noise, "fixed": 0 * noise})
    assert 20_000 / 23 < kept["fast"].shape[1] < 20_000 / 16  # The autocorrelation time is 19.
    assert jaxmc.thin(noise).shape == noise.shape


def test_each_predictive_draw_has_its_own_position_and_noise():
    means = np.random.default_rng(0).normal(size=(7, 999))
    found = jaxmc.predict(
        lambda key, mean, sd: mean + sd * jax.random.normal(key, (2,)), means, key=KEY, args=(0.5,)
    )
    assert_follows(found - means[..., None], stats.norm(0, 0.5))
