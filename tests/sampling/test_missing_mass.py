"""The check of the draws against the density, and the kernels that reach what it finds."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats as jstats
from scipy import stats

import jaxmc
from benchmarks.hard_targets import TARGETS
from jaxmc.geometry import mixture
from jaxmc.geometry.audit import Audit
from jaxmc.kernels import jumping
from jaxmc.kernels.ridge import Ridge
from jaxmc.kernels.standardised import Tails
from jaxmc.sampling import request
from tests.support import assert_follows, assert_mean, normal, sample

PROPER = "wide 5%", "wide 20%, 10-d", "narrow half, 10-d", "far 1%", "Cauchy", "seam", "three scales, 5-d"


def kinds_of(log_density, init, **options):
    with pytest.warns(jaxmc.SamplingWarning):
        result = sample(log_density, init, **options)
    return result, [problem.kind for problem in result.problems]


@pytest.mark.parametrize(
    "name",
    [
        *PROPER,
        "skewed modes, 5-d",
        "spike beside the centre, 2-d",
        "slanting Cauchy, 6-d",
        "slanting t(2), 30-d",
    ],
)
def test_mass_that_the_first_chains_miss_is_reached(name):
    target = TARGETS[name]
    for seed in range(2):
        result = sample(target.log_density, target.init, seed, target_ess=4000, **(target.options or {}))
        assert_mean(target.indicators(result.draws), target.truth)


@pytest.mark.parametrize("name", ["improper", "improper in one of 10", "frozen"])
def test_what_has_no_answer_is_named(name):
    target = TARGETS[name]
    result, kinds = kinds_of(target.log_density, target.init, **(target.options or {}))
    assert kinds[0] == target.kind
    assert {"improper": "along x.", "frozen": "z never moved"}.get(name, "along x[0].") in result.problems[0]
    with pytest.warns(jaxmc.SamplingWarning):
        assert result.extend(50, progress=False).problems[0].kind == target.kind


def test_an_improper_tail_along_no_axis_is_named():
    result, kinds = kinds_of(
        lambda x: normal(x[0] - 2 * x[1]) + normal(x[2]) - jnp.log1p(x[:2].sum() ** 2) / 2, np.zeros(3)
    )
    assert kinds[0] == "improper" and "along x[0], x[1]." in result.problems[0]


def test_a_slanting_plateau_of_no_mass_that_a_vague_prior_ends_is_proper():
    def log_density(x):
        along = x[0] + x[1]
        return normal(x[0] - x[1]) + jnp.logaddexp(jstats.t.logpdf(along, 5), -30) + normal(along / 1e6)

    assert sample(log_density, np.zeros(2)).converged


def test_a_ridge_has_its_inverse_and_its_jacobian():
    centre, step, dual, point = np.random.default_rng(0).normal(size=(4, 5))
    ridge = Ridge(np.arange(5), centre, step / (step @ dual), dual)
    moved, log_jacobian = ridge.forward(None, point)
    np.testing.assert_allclose(ridge.backward(None, moved), point)
    with jax.enable_x64():
        slopes = jax.jacobian(lambda x: ridge.forward(None, x)[0])(point)
    assert np.linalg.slogdet(slopes)[1] == pytest.approx(log_jacobian - np.log(2))


def test_a_flat_prior_on_a_log_scale_is_improper_and_a_wide_box_is_not():
    target = TARGETS["improper scale"]
    result, kinds = kinds_of(target.log_density, target.init, **target.options)
    assert kinds[0] == "improper" and "along sd." in result.problems[0]
    assert sample(lambda x: jnp.where((x > 0) & (x < 360), 0, -jnp.inf), 180.0).converged


def test_a_discrete_parameter_may_stay_where_all_the_mass_is():
    data = np.repeat([-10.0, 10.0], 5)

    def log_density(p):
        return normal(p["shift"]) + normal(data - p["shift"] - 20 * (p["z"] - 0.5))

    result = sample(log_density, {"shift": 0.0, "z": np.zeros(10, int)}, discrete={"z": 2})
    assert np.all(result.draws["z"] == (data > 0))


def test_a_spike_that_holds_a_chain_does_not_hide_the_slab():
    def log_density(p):
        return jax.scipy.stats.norm.logpdf(p["x"], 0, jnp.where(p["z"], 1e-9, 1.0))

    assert "frozen" in kinds_of(log_density, {"x": 0.5, "z": 0}, discrete={"z": 2})[1]


@pytest.mark.parametrize("kernel", [jaxmc.HMC, jaxmc.RandomWalk])
def test_a_users_kernel_is_kept_and_what_it_misses_is_reported(kernel, tmp_path):
    target = TARGETS["wide 20%, 10-d"]
    result, kinds = kinds_of(target.log_density, target.init, seed=1, kernel=kernel)
    assert type(result.kernel) is kernel and kinds == ["missing"]
    result.save(tmp_path / "fit.npz")
    with pytest.warns(jaxmc.SamplingWarning):
        longer = jaxmc.load(tmp_path / "fit.npz", target.log_density).extend(20, progress=False)
    assert "of the mass lies" in longer.problems[-1]


def test_a_black_box_is_checked_too_and_may_refuse_absurd_points():
    def log_density(x):
        if np.abs(x).max() > 1e6:
            raise ValueError("out of range")
        terms = np.log([0.95, 0.05 / 30]) - 0.5 * (x[..., None] / [1, 30]) ** 2
        total = np.logaddexp.reduce(terms, -1)
        return total, -x * (np.exp(terms - total[..., None]) / [1, 900]).sum(-1)

    result = sample(jaxmc.black_box(log_density, gradient=True, vectorized=True), 0.0, target_ess=3000)
    assert_mean(abs(result.draws) > 10, 0.1 * stats.norm.sf(1 / 3))


def test_a_batch_hands_over_the_fits_with_far_mass():
    def log_density(x, weight):
        return jnp.logaddexp(normal(x), jnp.log(weight / 30) + normal(x / 30))

    weights = np.where(np.arange(32) % 16, 0.0, 0.25)
    results = jaxmc.sample_each(
        log_density, 0.0, key=jax.random.key(0), args=[(w,) for w in weights], progress=False
    )
    assert [bool(result.notes) for result in results] == list(weights > 0)
    assert_mean(abs(results[0].draws) > 10, 0.4 * stats.norm.sf(1 / 3))


@pytest.mark.parametrize("law", [stats.norm(), stats.loggamma(0.5), stats.t(3), stats.cauchy()])
def test_witnesses_bound_the_mass_from_below(law):
    def evaluate(points):
        with np.errstate(all="ignore"):
            return mixture.Points(points, law.logpdf(points).sum(1), None)

    claimed, true = [], []
    for rng in map(np.random.default_rng, range(40)):
        with np.errstate(all="ignore"):
            found = Audit(evaluate(law.rvs((400, 1), rng)), evaluate, None, rng).findings(256, 1e3, [], None)
        assert not found.improper.size
        for points, weights in found.witnesses:
            claimed.append(weights.sum())
            true.append(law.sf(abs(points).min()) + law.cdf(-abs(points).min()))
    assert sum(claimed) <= sum(true)
    assert {"norm": sum(claimed) < 40 * 1e-3, "cauchy": len(claimed) >= 40}.get(law.dist.name, True)


def test_rounding_noise_far_out_is_no_mass():
    def log_density(x):
        return jnp.where(x > 20, 30 * jnp.sin(1e9 * x) - x / 100, normal(x))

    assert_follows(sample(log_density, 0.0).draws, stats.norm())


def test_jumps_are_exact_with_a_poor_fit_and_not_without_their_correction(monkeypatch, float64):
    target = TARGETS["three modes, 2-d"]
    fits = [([1.0, 0], 1.5, 0.0), ([12.0, -8.5], 0.4, 1.0), ([-14.0, 3], 1.5, -1.0)]
    modes = mixture.joined(*(jumping.Modes.single(np.array(c), s * np.eye(2), m) for c, s, m in fits))

    def draws():
        kernel = jumping.JumpingHMC(lambda x: target.log_density(x), 0.5, modes=modes, hierarchy=Tails.none())
        return np.asarray(jaxmc.run(kernel, np.zeros((64, 2)), key=jax.random.key(0), num_steps=900).draws)[
            :, 100:
        ]

    assert_mean(target.indicators(draws()), target.truth)
    metropolis = jumping.metropolis
    monkeypatch.setattr(
        jumping,
        "metropolis",
        lambda s, p, *a, **k: metropolis(s, p._replace(forward=0.0, backward=0.0), *a, **k),
    )
    with pytest.raises(AssertionError):
        assert_mean(target.indicators(draws()), target.truth)


def test_jumps_are_exact_where_the_fitted_modes_overlap(float64):
    modes = mixture.joined(
        *(jumping.Modes.single(np.array([c]), s * np.eye(1)) for c, s in ((-1.0, 0.4), (0.5, 2)))
    )
    kernel = jumping.JumpingHMC(normal, 0.3, modes=modes, hierarchy=Tails.none())
    trace = jaxmc.run(kernel, np.zeros(64), key=0, num_steps=500, burn_in=50)
    assert_follows(trace.draws, stats.norm())
    np.testing.assert_allclose(trace.state.log_density, -0.5 * trace.state.position**2, atol=1e-9)


def test_each_chain_may_have_its_own_start():
    starts, still = {"x": np.arange(1.0, 9)}, jaxmc.RandomWalk(normal, 1e-9)
    options = {"constraints": jaxmc.positive, "num_warmup": 0, "num_draws": 4, "kernel": still}
    result, _ = kinds_of(normal, {"x": 1.0}, starts=starts, **options)
    np.testing.assert_allclose(result.draws["x"][:, 0], starts["x"], 1e-6)
    with pytest.raises(ValueError, match=r"starts\[0\]\['x'\] must be greater than 0"):
        sample(normal, {"x": 1.0}, starts={"x": -starts["x"]}, **options)
    with pytest.raises(ValueError, match="leading axis of chains"):
        sample(normal, {"x": 1.0}, starts=starts, num_chains=4)
    assert_follows(sample(normal, 0.0, starts=np.arange(12)).draws, stats.norm())


def test_a_fallback_is_announced_when_it_begins(capsys):
    jaxmc.sample(TARGETS["far 1%"].log_density, np.zeros(1), key=jax.random.key(0))
    log = capsys.readouterr().err
    assert "\r" not in log and log.index("compiling. Jumps weighed 2 modes") < log.index("sampling")


@pytest.mark.parametrize("readings", [8, 60, 400])
def test_a_run_that_time_cuts_short_blames_only_the_time(readings, monkeypatch):
    def funnel(x):
        return normal(x[0] / 3) + normal(x[1:] * jnp.exp(-x[0] / 2)) - 4.5 * x[0]

    # The clock gains a second each time that the budget is looked at, and there is none for a new kernel.
    clock = iter(range(10**6))
    monkeypatch.setattr(request.Resources, "share_spent", lambda self: next(clock) / readings)
    monkeypatch.setattr(request.Resources, "can_afford", lambda self, seconds: False)
    result, kinds = kinds_of(funnel, np.zeros(10), max_seconds=readings)
    assert kinds == ["time"] and type(result.kernel) is jaxmc.HMC
