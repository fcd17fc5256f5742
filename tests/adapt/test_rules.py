import numpy as np
import pytest
from scipy import stats

import jaxmc
from jaxmc.adapt.stragglers import shortfall
from jaxmc.core.metrics import Metric
from jaxmc.old import hamiltonian, metric, step_size

RNG = np.random.default_rng(0)


def fitted(points, gradients):
    points, gradients = (x - x.mean((0, 1)) for x in (points, gradients))
    geometry = metric.fit_geometry(points, gradients, reach=1e6)
    return geometry, metric.as_metric(geometry, Metric()), points


def test_the_metric_is_exact_for_a_gaussian_from_few_draws_far_from_the_mode():
    factor = RNG.normal(size=(10, 10)) * np.geomspace(0.1, 10, 10)[:, None]
    points = 100 + RNG.uniform(size=(4, 16, 10))
    _, fit, _ = fitted(points, -points @ np.linalg.inv(factor @ factor.T))
    np.testing.assert_allclose(np.linalg.svd(np.linalg.solve(factor, fit.factor)).S, 1, rtol=1e-3)


def test_noise_in_high_dimension_earns_no_directions_and_no_width():
    points = RNG.logistic(size=(16, 16, 10_000))
    geometry, fit, centred = fitted(points, -np.tanh(points / 2))
    assert isinstance(fit, jaxmc.DiagonalMetric)
    assert hamiltonian.widest(centred, geometry) < 1.3


def test_one_wide_direction_in_high_dimension_gets_a_low_rank():
    unit = np.full(1000, 1000**-0.5)
    noise = RNG.normal(size=(16, 32, 1000))
    along = (noise @ unit)[..., None] * unit
    geometry, fit, _ = fitted(noise + 19 * along, -(noise - 0.95 * along))
    assert isinstance(fit, jaxmc.LowRankMetric)
    assert np.linalg.norm(geometry.whiten(20 * unit)) < 4


def test_the_step_size_rule_solves_its_model():
    def rate(step):
        return 2 * stats.norm.cdf(-(step**2) / 2)

    assert rate(0.9 * step_size.step_size_factor(rate(0.9), 0.8)) == pytest.approx(0.8)


def test_divergences_everywhere_cut_the_step_but_one_stuck_chain_hardly_does():
    none, one_chain = np.zeros((100, 32), bool), np.tile(np.arange(32) == 0, (100, 1))
    assert step_size.stable_step([(1.0, none)], 1e-3) == np.inf
    assert step_size.stable_step([(1.0, one_chain)], 1e-3) > 1
    assert step_size.stable_step([(1.0, RNG.random((100, 32)) < 0.064)], 1e-3) == pytest.approx(0.5, rel=0.1)


def observed(failed_share, diverged):
    """The limit on the step after a round at 0.5 in which so many of the moves fail."""
    rng, trajectories = np.random.default_rng(0), hamiltonian.Trajectories()
    failed = rng.random((64, 32)) < failed_share
    rates = np.where(failed, 1e-3, rng.uniform(0.8, 1, failed.shape))
    info = jaxmc.Info(rates, ~failed, failed & diverged, 0 * rates, 1)
    limit = trajectories.observe(jaxmc.HMC(np.sum, 0.5), info, np.ones(32, bool), 4)[2]
    return limit, trajectories.safe_step()


def test_a_few_hopeless_moves_cut_the_step_before_any_diverges():
    assert observed(0.03, False)[0] < 0.5 < observed(0, False)[0]


def test_a_round_that_is_unstable_everywhere_cuts_the_step_but_is_not_held_against_later_ones():
    limit, safe = observed(0.9, True)
    assert limit < 0.3 and safe > 1 > observed(0.05, True)[1]


def test_a_low_wide_peak_is_kept_and_a_low_narrow_one_is_not():
    # Three normal peaks in 50 dimensions. The second has the mass of the first; the third has next to none.
    size, scales, log_weights = 50, np.repeat([1.0, 100.0, 1.0], 8), np.repeat([0, 0, -200], 8)
    standard = RNG.normal(size=(24, size))
    heights = log_weights - size * np.log(scales) - 0.5 * np.sum(standard**2, 1)
    trailing = shortfall(heights, -standard / scales[:, None], size) > 0
    np.testing.assert_array_equal(trailing, log_weights < 0)
