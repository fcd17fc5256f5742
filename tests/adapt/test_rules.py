"""Each rule of tuning on made-up draws, on NumPy's arrays and traced."""

import jax
import numpy as np
import pytest
from scipy import stats

import jaxmc
from jaxmc.adapt import metric, step_size
from jaxmc.adapt.hamiltonian import Trajectories
from jaxmc.adapt.stragglers import shortfall
from jaxmc.core.metrics import Metric


@pytest.fixture(params=["NumPy", "jit"])
def staged(request, float64):
    return jax.jit if request.param == "jit" else lambda function: function


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def fitted(points, gradients, staged):
    points, gradients = (x - x.mean(0) for x in (points, gradients))
    refit = staged(lambda old, x, g: metric.refit(old, x, g, len(x), 1e6, True))
    geometry = jax.device_get(refit(metric.first_geometry(Metric(), points, gradients), points, gradients))
    return jax.device_get(refit(metric.with_room(geometry), points, gradients)), points


def test_the_metric_is_exact_for_a_gaussian_from_few_draws_far_from_the_mode(staged, rng):
    factor = rng.normal(size=(10, 10)) * np.geomspace(0.1, 10, 10)[:, None]
    points = 100 + rng.uniform(size=(64, 10))
    geometry, _ = fitted(points, -points @ np.linalg.inv(factor @ factor.T), staged)
    np.testing.assert_allclose(
        np.linalg.svd(np.linalg.solve(factor, geometry.metric().factor)).S, 1, rtol=1e-3
    )


def test_noise_in_high_dimension_earns_no_directions_and_no_width(staged, rng):
    points = rng.logistic(size=(256, 10_000))
    geometry, centred = fitted(points, -np.tanh(points / 2), staged)
    assert isinstance(geometry.metric(), jaxmc.DiagonalMetric)
    assert metric.widest(centred, geometry) < 1.3


def test_one_wide_direction_in_high_dimension_gets_a_low_rank(staged, rng):
    unit, noise = np.full(1000, 1000**-0.5), rng.normal(size=(512, 1000))
    along = (noise @ unit)[..., None] * unit
    geometry, _ = fitted(noise + 19 * along, -(noise - 0.95 * along), staged)
    assert isinstance(geometry.metric(), jaxmc.LowRankMetric)
    assert np.linalg.norm(geometry.whiten(20 * unit[None])) < 4


def test_pooling_takes_only_the_chosen_chains_and_recent_draws(staged):
    draws = 100.0 * np.arange(6)[None, :, None] + np.arange(8)[:, None, None]
    phase = jaxmc.Phase(4, 4, 4, np.arange(6) % 3 == 1, True, True)
    rows = staged(lambda draws, length: phase._replace(length=length).pool(draws, 48))(draws, np.int32(4))
    assert set(np.ravel(rows + 255.5).round(6).tolist()) == {104, 105, 106, 107, 404, 405, 406, 407}


def test_the_step_size_rule_solves_its_model(staged):
    def rate(step):
        return 2 * stats.norm.cdf(-(step**2) / 2)

    assert rate(0.9 * staged(step_size.step_size_factor)(rate(0.9), 0.8)) == pytest.approx(0.8)


def test_divergences_everywhere_cut_the_step_but_one_stuck_chain_hardly_does(rng):
    def stable(diverging):
        tally = step_size.Tally()
        for age in range(4, len(diverging) + 1, 4):
            tally = tally.added(diverging[:age], 1.0, 1e9, jaxmc.Phase(4, age, age, None, True, True))
        return tally.step_for(1e-3)

    assert stable(np.zeros((100, 32), bool)) == np.inf
    assert stable(np.tile(np.arange(32) == 0, (100, 1))) > 1
    assert stable(rng.random((100, 32)) < 0.064) == pytest.approx(0.5, rel=0.12)


def observed(failed_share, diverged):
    """The next step size and the one for kept draws, after moves at 0.5 of which so many fail."""
    rng, adapter, kernel = np.random.default_rng(0), Trajectories(), jaxmc.HMC(np.sum, 0.5)
    failed, points = rng.random((16, 128)) < failed_share, rng.normal(size=(16, 128, 2))
    rates = np.where(failed, 1e-3, rng.uniform(0.9, 1, failed.shape))
    window = jaxmc.Window(
        points, -points, 0 * rates, jaxmc.Info(rates, ~failed, failed & diverged, 0 * rates, 1)
    )
    tuning = adapter.init(kernel, jaxmc.State(points[0], rates[0], -points[0]))
    tuning = adapter.update(
        tuning, kernel, window, jaxmc.Phase(16, 16, 16, np.ones(128, bool), np.True_, True)
    )
    return tuning.step.size, tuning.step.divergences.step_for(1e-3)


def test_a_few_hopeless_moves_cut_the_step_before_any_diverges():
    assert observed(0.03, False)[0] < 0.5 < observed(0, False)[0]


def test_a_window_that_is_unstable_everywhere_cuts_the_step_but_is_not_held_against_later_ones():
    step, safe = observed(0.9, True)
    assert step < 0.3 and safe > 1 > observed(0.05, True)[1]


def test_a_low_wide_mode_is_kept_and_a_low_narrow_one_is_not(staged, rng):
    # Three normal modes in 50 dimensions. The second has the mass of the first; the third has next to none.
    size, scales, log_weights = 50, np.repeat([1.0, 100.0, 1.0], 8), np.repeat([0, 0, -200], 8)
    standard = rng.normal(size=(24, size))
    heights = log_weights - size * np.log(scales) - 0.5 * np.sum(standard**2, 1)
    trailing = staged(lambda *given: shortfall(*given, size))(heights, -standard / scales[:, None]) > 0
    np.testing.assert_array_equal(trailing, log_weights < 0)
