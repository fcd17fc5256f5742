"""Latent fields: finding them, the map's algebra, and draws against exact answers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxmc
from jaxmc.geometry import field
from jaxmc.geometry.hierarchy import from_draws
from jaxmc.results.mixing import measure, screen
from jaxmc.sampling import recorder
from tests.storage.test_storage import assert_same, interrupt_at
from tests.support import assert_mean, normal, sample

SIZE = 400
READINGS = np.random.default_rng(0).normal(size=(2, SIZE)).T @ np.diag([0.1, 1])
READINGS = np.cumsum(READINGS[:, 0]) + READINGS[:, 1]


def walk(p):
    """A random walk from 0, seen through noise."""
    steps = jnp.diff(p["level"], prepend=0.0) * jnp.exp(-p["log_sd"])
    return normal(p["log_sd"] + 1) + normal(steps) - SIZE * p["log_sd"] + normal(READINGS - p["level"])


START = {"level": np.zeros(SIZE), "log_sd": 0.0}


def assert_exact(result):
    """By quadrature over the scale, given which the levels are Gaussian."""
    values, vectors = np.linalg.eigh(np.minimum.outer(*[np.arange(1, SIZE + 1)] * 2))
    logs, data = np.linspace(-4, -1, 601), READINGS @ vectors
    prior = np.exp(2 * logs)[:, None] * values
    weights = scipy.special.softmax(
        -0.5 * ((logs + 1) ** 2 + (data**2 / (1 + prior) + np.log1p(prior)).sum(1))
    )
    means, variances = prior / (1 + prior) * data @ vectors.T, prior / (1 + prior) @ vectors.T**2
    log_sd, level, mean = result.draws["log_sd"], result.draws["level"][..., ::40], weights @ means[:, ::40]
    assert result.converged
    assert_mean(log_sd, weights @ logs)
    assert_mean((log_sd - weights @ logs) ** 2, weights @ (logs - weights @ logs) ** 2)
    for edge in logs[np.searchsorted(np.cumsum(weights), [0.05, 0.95])] + 0.0025:
        assert_mean(log_sd < edge, weights[logs < edge].sum())
    assert_mean(level, mean)
    assert_mean((level - mean) ** 2, weights @ (variances[:, ::40] + (means[:, ::40] - mean) ** 2))


@pytest.fixture(scope="module")
def result():
    return sample(walk, START, target_ess=3000)


def test_a_centred_random_walk_is_exact_and_cheap(result):
    assert_exact(result)
    assert "varies with log_sd" in result.notes[0] and result.num_evaluations < 30 * 3000


def test_a_map_without_its_jacobian_fails_that(monkeypatch):
    def forward(*given):
        point, log_jacobian = right(*given)
        return point, 0.995 * log_jacobian

    right = field.Field.forward
    monkeypatch.setattr(field.Field, "forward", forward)
    with pytest.raises(AssertionError, match="standard errors"):
        assert_exact(sample(lambda p: walk(p), START, target_ess=3000))


def test_a_mapped_result_is_saved_and_extended(result, tmp_path):
    result.save(tmp_path / "fit")
    loaded = jaxmc.load(tmp_path / "fit", walk)
    assert_same(loaded.extend(20, progress=False), result.extend(20, progress=False))


def test_a_run_resumes_between_fits_of_its_map(result, tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "SAVE_SECONDS", 0)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at(patch, 18)
        sample(walk, START, target_ess=3000, checkpoint=tmp_path / "run")
    assert_same(sample(walk, START, target_ess=3000, checkpoint=tmp_path / "run"), result)


def precision(kind, rng):
    """Of 144 coordinates, in a random order."""
    identity, steps = np.eye(144), np.diff(np.eye(12), axis=0)
    links = {
        "chain": np.diff(identity, axis=0),
        "band": np.diff(identity, 2, axis=0),
        "tree": identity[1:] - identity[np.arange(143) // 3],
        "blocks": identity[::2] - identity[1::2],
    }.get(kind, np.vstack([np.kron(np.eye(12), steps), np.kron(steps, np.eye(12))]))
    order = rng.permutation(144)
    whole = 30 * links.T @ links + np.diag(rng.uniform(0.5, 2, 144)) + 5 * (kind == "sum to zero")
    return whole[order][:, order]


@pytest.mark.parametrize("kind", ["chain", "band", "tree", "blocks", "grid", "sum to zero"])
@settings(max_examples=3)
@given(seed=st.integers(0, 1000))
def test_a_sparse_gaussian_is_whitened_from_its_gradients_alone(kind, seed):
    matrix = precision(kind, rng := np.random.default_rng(seed))
    root, mean = np.linalg.cholesky(np.linalg.inv(matrix)), rng.normal(size=144)
    site = field.Site.at(lambda x: (mean - x) @ matrix, mean + rng.normal(size=(64, 144)) @ root.T, rng)
    _, standardised = field.fit(site, field.find(site))
    mapped = standardised(mean + root.T) - standardised(mean[None])
    # The scale of a coordinate that was taken for a parent is left to the metric.
    before, after = (np.linalg.cond(x / np.linalg.norm(x, axis=0)) for x in (root.T, mapped))
    assert after < 2 and before > 6


def test_independent_coordinates_have_no_field():
    rng = np.random.default_rng(0)
    assert field.find(field.Site.at(lambda x: -x, rng.normal(size=(64, 300)), rng)) is None


def test_the_map_has_its_inverse_its_jacobian_and_its_derivative(result, float64):
    kernel, points = result.kernel, np.random.default_rng(0).normal(-2, 0.3, size=(2, SIZE + 1))

    @jax.jit
    def errors(point):
        slopes, log_jacobian = jax.jacrev(lambda x: kernel.hierarchy.forward(None, x), has_aux=True)(point)
        ahead, behind = (kernel.hierarchy.forward(None, point + shift)[0] for shift in (1e-6, -1e-6))
        back = kernel.hierarchy.backward(None, kernel.hierarchy.forward(None, point)[0])
        return (
            back - point,
            (ahead - behind) / 2e-6 - slopes.sum(1),
            jnp.linalg.slogdet(slopes)[1] - log_jacobian,
        )

    back, slope, excess = zip(*map(errors, points), strict=True)
    np.testing.assert_allclose([back, slope], 0, atol=1e-6)
    np.testing.assert_allclose(*excess, atol=1e-6)


def test_many_quantities_pass_by_chance_and_one_bad_chain_does_not():
    draws = scipy.signal.lfilter([1], [1, -0.5], np.random.default_rng(0).normal(size=(8, 450, 1000)), axis=1)
    assert jaxmc.rhat(draws).max() > 1.01 and measure(draws, screen(draws), 8, 400).shortfall.max() < 1
    draws[3, :, 7] += 0.8 * draws.std()
    assert np.flatnonzero(measure(draws, screen(draws), 8, 400).shortfall > 1).tolist() == [7]


def test_chance_correlations_among_many_coordinates_are_no_hierarchy():
    points = np.random.default_rng(0).logistic(size=(24, 8, 1000))
    assert from_draws(jaxmc.Window(points, -np.tanh(points / 2), None, None)) is None
