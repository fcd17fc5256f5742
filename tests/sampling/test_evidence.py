"""The evidence, updates, peaks and annealing, against exact answers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxmc
from tests.support import SIGMAS, assert_follows, normal, sample

KEY = jax.random.key(0)
REGRESSION = jaxmc.Posterior(normal, lambda slopes, x, y: jax.scipy.stats.norm.logpdf(y, x @ slopes))


def regression(size, rows=60):
    rng = np.random.default_rng(size)
    x = rng.normal(size=(rows, size))
    y = x @ rng.normal(size=size) + rng.normal(size=rows)
    return x, y


def exact(x, y):
    covariance = np.linalg.inv(np.eye(x.shape[1]) + x.T @ x)
    evidence = stats.multivariate_normal(cov=np.eye(len(y)) + x @ x.T).logpdf(y)
    return evidence, stats.norm(covariance @ x.T @ y, np.sqrt(np.diag(covariance)))


@pytest.mark.parametrize("size", [1, 10, 50])
def test_the_evidence_of_a_regression(size):
    data = regression(size)
    found = jaxmc.evidence(REGRESSION, lambda key: jax.random.normal(key, (size,)), key=KEY, args=data)
    (value, error), (truth, law) = found.log_evidence, exact(*data)
    assert abs(value - truth) < 3 * error < 0.6
    assert_follows(found.draws, law)


def test_the_error_of_the_evidence_is_calibrated():
    posterior = jaxmc.Posterior(lambda p: 0.0, lambda p: 60 * jnp.log(p) + 5 * jnp.log1p(-p))
    options = {"constraints": jaxmc.interval(0, 1), "num_particles": 1024}
    keys = map(jax.random.key, range(30))
    runs = [jaxmc.evidence(posterior, jax.random.uniform, key=key, **options) for key in keys]
    values, errors = np.array([run.log_evidence for run in runs]).T
    scores = (values - special.betaln(61, 6)) / errors
    assert abs(scores.mean()) < SIGMAS / 30**0.5 and 1e-4 < stats.chi2.sf((scores**2).sum(), 30) < 1 - 1e-4


def test_the_evidence_from_a_tempering_run():
    data = regression(5)
    # The error comes from the spread between chains. From 16, three of it would be a bound on Student's t.
    kernel = jaxmc.ParallelTempering(REGRESSION)
    result = sample(REGRESSION, np.zeros(5), args=data, kernel=kernel, num_chains=64)
    value, error = result.kernel.log_evidence(result.state)
    assert abs(value - exact(*data)[0]) < 3 * error < 0.5


def test_an_update_gives_the_new_posterior_and_the_predictive_evidence():
    x, y = regression(3)
    covariance = np.linalg.inv(np.eye(3) + x[:10].T @ x[:10])
    mean = covariance @ x[:10].T @ y[:10]
    draws = np.random.default_rng(0).multivariate_normal(mean, covariance, (16, 256)).astype(np.float32)
    found = jaxmc.update(REGRESSION, draws, key=KEY, args=(x[:10], y[:10]), new_args=(x, y))
    assert_follows(found.draws, exact(x, y)[1])
    value, error = found.log_evidence
    assert abs(value - exact(x, y)[0] + exact(x[:10], y[:10])[0]) < SIGMAS * error


def test_a_run_that_cannot_be_trusted_warns_at_the_callers_line(monkeypatch):
    monkeypatch.setattr("jaxmc.smc.tempering.MOST_UNEVEN", 0)
    with pytest.warns(jaxmc.SamplingWarning, match="did not mix") as caught:
        jaxmc.evidence(REGRESSION, lambda key: jax.random.normal(key, (1,)), key=KEY, args=regression(1))
    assert caught[0].filename == __file__


def test_a_hopeless_start_is_refused():
    with pytest.raises(ValueError, match="zero or NaN at 4,096 of 4,096"):
        jaxmc.evidence(
            REGRESSION, lambda key: jax.random.normal(key, (1,)), key=KEY, args=(np.ones((1, 1)), np.nan)
        )
    with pytest.raises(ValueError, match="The draws must be"):
        jaxmc.evidence(
            jaxmc.Posterior(normal, normal), jax.random.normal, key=KEY, constraints=jaxmc.positive
        )


def test_peaks_are_found_and_weighed():
    """A narrow peak, a wide one, and a kinked one whose Hessian says nothing."""

    def log_density(x):
        narrow = jax.scipy.stats.norm.logpdf(x, -6, 0.3).sum()
        wide = jax.scipy.stats.norm.logpdf(x, jnp.array([9.0, -9, 0]), 1.5).sum()
        kinked = jax.scipy.stats.laplace.logpdf(x, 7, 0.5).sum()
        return jax.nn.logsumexp(jnp.array([narrow, wide, kinked]) + jnp.log(jnp.array([0.1, 0.6, 0.3])))

    modes = jaxmc.find_modes(log_density, np.zeros(3), key=KEY)
    np.testing.assert_allclose(modes.positions, [[9, -9, 0], [7, 7, 7], [-6, -6, -6]], atol=0.02)
    assert (abs(modes.masses.value - [0.6, 0.3, 0.1]) < SIGMAS * modes.masses.standard_error).all()
    assert abs(modes.log_evidence.value) < SIGMAS * modes.log_evidence.standard_error < 0.2


def test_one_curved_peak_is_one_peak_on_the_users_scale():
    def log_density(position):
        x, y = position["banana"]
        return normal(x - 1) + normal(3 * (y - x**2)) + 2 * jnp.log(position["rate"]) - position["rate"]

    init, constraints = {"banana": np.zeros(2), "rate": 1}, {"rate": jaxmc.positive}
    modes = jaxmc.find_modes(log_density, init, key=KEY, constraints=constraints, num_particles=1024)
    found = np.append(modes.positions["banana"], modes.positions["rate"])
    np.testing.assert_allclose(found, [1, 1, 2], atol=0.02)
    with pytest.raises(ValueError, match="improper"):
        jaxmc.find_modes(lambda x: normal(x[0]), np.zeros(2), key=KEY, num_starts=64)


def test_annealing_finds_the_highest_of_many_peaks():
    def rugged(x):
        return jnp.sum(10 * jnp.cos(2 * jnp.pi * x) - x**2)

    best = jaxmc.anneal(jaxmc.RandomWalk(rugged, 1.0), np.full((64, 3), 4.0), key=KEY, num_steps=4001)
    np.testing.assert_allclose(best.position, 0, atol=0.01)
    np.testing.assert_allclose(best.log_densities, jax.vmap(rugged)(best.positions), rtol=1e-5)
