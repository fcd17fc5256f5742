"""Flows that are fitted from draws and gradients: the algebra, the fit, and draws against exact answers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxmc
from jaxmc.geometry import flow
from jaxmc.geometry.fisher import Divergence, Rows
from jaxmc.kernels.flow import Flow
from jaxmc.kernels.standardised import StandardisedHMC
from jaxmc.sampling import costs, recorder
from tests.storage.test_storage import assert_same
from tests.support import assert_follows, normal, sample

SLOPES = np.linspace(-1, 1, 6)


def whitened(x):
    """Two parents bend and stretch six more coordinates."""
    first, second = x[..., :1], x[..., 1:2]
    children = (x[..., 2:] - first**2 - SLOPES * second) * jnp.exp(1.5 - 0.5 * second - 0.4 * SLOPES * first)
    return jnp.concatenate([x[..., :2], children], -1)


def bent(x):
    return normal(whitened(x)) - 3 * x[1]


def exact_draws(rng, shape):
    z = rng.normal(size=(*shape, 8))
    first, second = z[..., :1], z[..., 1:2]
    z[..., 2:] = first**2 + SLOPES * second + z[..., 2:] * np.exp(0.5 * second + 0.4 * SLOPES * first - 1.5)
    return z


def gradients_of(log_density, points):
    with jax.enable_x64():
        return np.asarray(jnp.vectorize(jax.grad(log_density), signature="(n)->(n)")(points))


def divergence(points, gradients):
    return Divergence(Rows(points.reshape(-1, 8), gradients.reshape(-1, 8)), [], True)(np.zeros((2, 1, 8)))[0]


def any_flow(rng):
    is_child = ~np.isin(np.arange(8), parents := rng.choice(8, 2, replace=False))
    weights = 0.2 * rng.normal(size=(6, 16)) * np.tile(is_child, 2)
    limits = np.array([[-1.0, -2.0], [2.0, 1.0]])
    return Flow(np.arange(8), rng.normal(size=8), rng.uniform(0.5, 2, 8), parents, limits, weights)


@pytest.fixture
def flows_only(monkeypatch):
    monkeypatch.setattr(costs, "FIELD_SECONDS", np.inf)
    monkeypatch.setattr(costs, "NUMBER_SECONDS", 1e-6)


@settings(max_examples=5, deadline=None, derandomize=True)
@given(st.integers(0, 2**32 - 1))
def test_a_flow_has_its_inverse_its_jacobian_and_its_chain_rule(seed):
    rng = np.random.default_rng(seed)
    mapping, points = any_flow(rng), 1.5 * rng.normal(size=(20, 8))
    plain, log_jacobians = mapping.forward(None, points)
    np.testing.assert_allclose(mapping.backward(None, plain), points, atol=1e-10)
    with jax.enable_x64():
        jacobians = jax.vmap(jax.jacobian(lambda z: mapping.forward(None, z)[0]))(points)
    expected = np.linalg.slogdet(jacobians)[1] - np.log(mapping.scale).sum()
    np.testing.assert_allclose(log_jacobians, expected, atol=1e-10)
    mapped = gradients_of(StandardisedHMC(normal, hierarchy=mapping).free_log_density, points)
    np.testing.assert_allclose(flow._unmapped(mapping, Rows(points, mapped)), (plain, -plain), atol=1e-9)


@pytest.mark.parametrize("dense", [False, True])
def test_the_divergence_has_its_gradient(dense):
    rng = np.random.default_rng(0)
    loss = Divergence(Rows(*rng.normal(size=(2, 50, 5))), [3, 1], dense)
    weights, direction = 0.1 * rng.normal(size=(2, 2, 6, 5)) * [1, 0, 1, 0, 1]
    ahead, behind = (loss(weights + step * direction)[0] for step in (1e-6, -1e-6))
    assert np.vdot(loss(weights)[1], direction) == pytest.approx((ahead - behind) / 2e-6, 1e-5)


def test_the_divergence_of_a_gaussian_is_zero_from_any_points():
    rng = np.random.default_rng(0)
    points, root = 5 + rng.exponential(size=(40, 4)), rng.normal(size=(4, 4))
    assert Divergence(Rows(points, -points @ root @ root.T), [0], True)(np.zeros((2, 3, 4)))[0] < 1e-6


@pytest.mark.parametrize("seed", range(3))
def test_a_fit_finds_the_parents_and_leaves_new_draws_nearly_gaussian(seed):
    rng = np.random.default_rng(seed)
    points, later = exact_draws(rng, (2, 32, 32))
    found = flow.fit(points, gradients_of(bent, points))
    assert sorted(found.parents) == [0, 1]
    mapped = found.backward(None, later)
    gradients = gradients_of(StandardisedHMC(bent, hierarchy=found).free_log_density, mapped)
    assert divergence(mapped, gradients) < 0.01 * divergence(later, gradients_of(bent, later))


def test_no_flow_is_fitted_where_no_coordinate_governs_others_or_chains_are_stuck():
    points = np.random.default_rng(0).logistic(size=(32, 32, 6))
    assert flow.fit(points, -np.tanh(points / 2)) is None
    stuck = np.tile(points[:1, :2], (32, 16, 1))
    with np.errstate(all="ignore"):
        assert flow.fit(stuck, -stuck) is None


@pytest.mark.parametrize("seed", range(2))
def test_a_costly_run_is_carried_into_a_flow_and_is_exact(flows_only, seed):
    result = sample(bent, np.zeros(8), seed, target_ess=4000)
    assert result.converged and isinstance(result.kernel.hierarchy, Flow) and len(result.notes) == 1
    assert result.info.num_evaluations.sum() < 25 * 4000
    assert_follows(whitened(result.draws), scipy.stats.norm())


def test_those_draws_are_wrong_without_the_jacobian(flows_only, monkeypatch):
    forward = Flow.forward
    monkeypatch.setattr(Flow, "forward", lambda *given: (forward(*given)[0], 0.0))
    result = sample(lambda x: bent(x) + 1, np.zeros(8), target_ess=4000)
    with pytest.raises(AssertionError, match="standard errors"):
        assert_follows(whitened(result.draws), scipy.stats.norm())


def test_a_cheap_run_fits_no_flow(monkeypatch):
    monkeypatch.delattr(flow, "fit")
    assert sample(normal, np.zeros(8), target_ess=10_000).converged


def test_a_run_in_a_flow_is_stored_resumed_and_extended(flows_only, tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "SAVE_SECONDS", 0)
    whole = sample(bent, np.zeros(8), target_ess=4000, checkpoint=tmp_path / "run")
    assert_same(sample(bent, np.zeros(8), target_ess=4000, checkpoint=tmp_path / "run"), whole)
    whole.save(tmp_path / "result")
    longer = jaxmc.load(tmp_path / "result", bent).extend(num_draws=10, progress=False)
    np.testing.assert_array_equal(longer.draws, whole.extend(num_draws=10, progress=False).draws)
