"""Latent fields: finding them, the map's algebra, and draws against exact answers."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxmc
from jaxmc.geometry import field, hierarchy, skew
from jaxmc.geometry.hierarchy import from_draws
from jaxmc.kernels.field import Skew
from jaxmc.results.mixing import measure, screen
from jaxmc.sampling import recorder, refitting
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
    kernel = kernel.replace(hierarchy=kernel.hierarchy.replace(skew=Skew(*np.array([[-2], [0.3], [0.7]]))))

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


def crossed(rng):
    """Two log scales, two means, and 4 + 6 centred effects with one reading for each pair."""
    design = np.hstack([np.eye(4).repeat(6, 0), np.tile(np.eye(6), (4, 1))])
    terms = [np.c_[-np.ones(4), np.zeros(4), np.eye(4, 10)], np.c_[np.zeros(6), -np.ones(6), np.eye(10)[4:]]]
    data = scipy.linalg.block_diag(np.eye(2) / 25, design.T @ design)
    shift = np.r_[0, 0, rng.normal(size=24) @ design]

    def precision(logs):
        return data + sum(np.exp(-2 * log) * term.T @ term for log, term in zip(logs, terms, strict=True))

    def gradient(rows):
        logs, x = np.split(rows, [2], 1)
        squares = np.stack([((x @ term.T) ** 2).sum(1) for term in terms], 1)
        slopes = [shift - precision(each) @ row for each, row in zip(logs, x, strict=True)]
        return np.hstack([squares * np.exp(-2 * logs) - [4, 6] - logs, slopes])

    def given(logs, noise):
        root = np.linalg.cholesky(np.linalg.inv(precision(logs)))
        return np.c_[np.tile(logs, (len(noise), 1)), shift @ root @ root.T + noise @ root.T]

    return gradient, given


@pytest.mark.parametrize("logs", [(-1, -1), (-8, -1), (-1, -8), (-8, -8)])
def test_a_small_centred_model_is_whitened_down_the_neck_of_each_scale(logs):
    gradient, given = crossed(rng := np.random.default_rng(0))
    draws = np.vstack([given(rng.normal(-1, 0.6, 2), rng.normal(size=(1, 12))) for _ in range(64)])
    site = field.Site.at(gradient, draws, rng)
    fitted, standardised = field.fit(site, field.find(site))
    mean, *others = standardised(given(np.array(logs), np.eye(13, 12, -1)))[:, 2:]
    assert sorted(fitted.parents) == [0, 1] and abs(mean).max() < 0.5
    assert abs(np.log(scipy.linalg.svdvals(others - mean))).max() < np.log(1.5)


def test_an_independent_effect_is_narrowed_alone_though_it_is_tied_to_a_walk():
    steps, rng = np.diff(np.eye(150), axis=0), np.random.default_rng(0)
    fixed = np.kron(np.ones((2, 2)), np.eye(150)) + scipy.linalg.block_diag(
        0 * np.eye(150), 4 * steps.T @ steps
    )
    is_own = np.arange(300) < 150

    def gradient(rows):
        own = rows[:, 1:] * is_own * np.exp(-2 * rows[:, :1])
        return np.c_[np.vecdot(own, rows[:, 1:]) - 150, -own - rows[:, 1:] @ fixed]

    def root(log_sd):
        return np.linalg.cholesky(np.linalg.inv(fixed + np.diag(is_own * np.exp(-2 * log_sd))))

    draws = np.array([[log, *root(log) @ rng.normal(size=300)] for log in rng.normal(-1, 0.4, 32)])
    site = field.Site.at(gradient, draws, rng)
    standardised = field.fit(site, field.find(site))[1]
    mean, *others = standardised(np.c_[np.full(301, -6.0), np.vstack([np.zeros(300), root(-6).T])])[:, 1:]
    assert np.linalg.cond(others - mean) < 2


def test_a_skew_shortens_the_long_tail_of_a_log_scale_and_leaves_a_gaussian_alone():
    rng, none = np.random.default_rng(0), Skew(np.zeros(2), np.ones(2), np.zeros(2))
    scale, other = abs(rng.normal(size=2000)), rng.normal(size=2000)
    points = np.c_[np.log(scale), other]
    found = skew.fit(none, points, np.c_[1 - scale**2, -other])
    assert abs(scipy.stats.skew(found.inverse(points)[:, 0])) < 0.5 < -scipy.stats.skew(points[:, 0]) / 2
    assert found.bend[1] == 0
    np.testing.assert_allclose(found.at(found.inverse(points))[0], points, atol=1e-12)
    points = rng.normal(size=(200, 2))
    assert skew.fit(none, points, -points) is None


def test_a_scale_that_the_first_search_misses_is_found_by_another(monkeypatch):
    def log_density(x):
        return normal(x[:2]) + normal(x[2:].reshape(2, 6) * jnp.exp(-x[:2, None])) - 6 * x[:2].sum()

    searches = iter([lambda site: field.Structure(np.array([0])), field.find])
    monkeypatch.setattr(field, "find", lambda site: next(searches)(site))
    monkeypatch.setattr(refitting, "is_outgrown", lambda old, points: len(old.parents) == 1)
    monkeypatch.setattr(hierarchy, "from_derivatives", lambda *given: None)
    result = sample(log_density, np.zeros(14))
    assert sorted(result.kernel.hierarchy.parents) == [0, 1] and len(result.notes) == 1
    assert_mean(result.draws[..., :2] ** 2, 1)


def test_a_field_that_was_stored_without_a_skew_has_none(result, float64):
    old, point = copy.copy(result.kernel.hierarchy), jnp.linspace(-3, -2, SIZE + 1)
    straight = old.replace(skew=old.skew.replace(bend=0 * old.skew.bend))
    del vars(old)["skew"]
    forward = jax.jit(lambda each: each.forward(None, point)[0])
    np.testing.assert_allclose(forward(old), forward(straight))
