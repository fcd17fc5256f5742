"""`warmup` and `Adaptive`: what they tune is right and efficient, under every transformation."""

import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxmc
from tests.support import assert_follows, assert_mean, normal, sample

KEY = jax.random.key(0)
SCALES, CENTRE = np.array([0.01, 1.0, 30.0]), np.array([1.0, -5.0, 50.0])
MIXING = np.linalg.inv(np.linalg.cholesky(0.1 * np.eye(3) + 0.9))


def skewed_scales(x):
    """Normal, with correlations of 0.9."""
    return normal(MIXING @ ((x - CENTRE) / SCALES))


def starts(*shape):
    return np.random.default_rng(0).uniform(-2, 2, shape)


def tuned_draws(kernel, positions, num_warmup=200, num_steps=500):
    kernel, state = jaxmc.warmup(kernel, positions, key=KEY, num_steps=num_warmup)
    return kernel, jaxmc.run(kernel, state, key=KEY, num_steps=num_steps)


@pytest.mark.parametrize(
    ("kind", "num_warmup", "efficiency"),
    [
        (jaxmc.HMC, 200, 0.6),
        (partial(jaxmc.HMC, num_steps=3), 200, 0.2),
        (jaxmc.NUTS, 200, 0.4),
        (jaxmc.Microcanonical, 200, 0.2),
        (jaxmc.MALA, 200, 0.2),
        (jaxmc.Barker, 300, 0.1),
        (jaxmc.Slice, 1000, 0.1),
        (jaxmc.RandomWalk, 2000, 0.05),
        (partial(jaxmc.Cycle, kernels=[jaxmc.MALA, jaxmc.HMC]), 200, 0.6),
        (partial(jaxmc.Mixture, kernels=[jaxmc.MALA, jaxmc.HMC]), 400, 0.3),
    ],
)
def test_every_kernel_is_tuned_from_far_away(kind, num_warmup, efficiency):
    _, trace = tuned_draws(kind(skewed_scales), starts(16, 3), num_warmup)
    assert_follows(trace.draws, stats.norm(CENTRE, SCALES))
    assert jaxmc.ess(trace.draws).min() > efficiency * 16 * 500


@pytest.mark.parametrize("shape", [(1, 5), (4, 1), (8, 400), (2048, 3)])
def test_any_number_of_chains_and_coordinates(shape):
    scales = np.geomspace(1e-4, 1e4, shape[1])
    kernel, trace = tuned_draws(
        jaxmc.HMC(lambda x: normal(x / scales)), starts(*shape), 200, 8000 // shape[0] + 10
    )
    assert_follows(
        trace.draws[..., :: max(shape[1] // 5, 1)] / scales[:: max(shape[1] // 5, 1)], stats.norm()
    )
    assert trace.info.num_evaluations.mean() < 2.5
    assert isinstance(kernel.metric, jaxmc.DenseMetric) == (shape[1] <= 256)


def test_a_mode_so_far_away_that_float32_rounds_the_log_density():
    def fit(key):
        kernel, state = jaxmc.warmup(jaxmc.HMC(lambda x: normal(x - 1e4)), starts(4, 3), key=key)
        return jaxmc.run(kernel, state, key=key, num_steps=200).draws

    assert_follows(np.concatenate(jax.vmap(fit)(jax.random.split(KEY, 16))), stats.norm(1e4))


def test_constraints_walls_and_tails():
    _, trace = tuned_draws(jaxmc.HMC(lambda x: jnp.log(x) - x, constraints=jaxmc.positive), np.ones(16))
    assert_follows(trace.draws, stats.gamma(2))
    _, trace = tuned_draws(jaxmc.HMC(lambda x: jnp.where(abs(x) < 1, 0, -jnp.inf).sum()), np.zeros((16, 2)))
    assert_follows(trace.draws, stats.uniform(-1, 2))
    assert jaxmc.ess(trace.draws).min() > 200


def test_a_chain_in_a_mode_without_mass_is_restarted_and_one_in_a_wide_low_mode_is_not():
    def with_trap(x, log_weight, width):
        return jnp.logaddexp(normal(x), log_weight + normal((x - 30 * width) / width) - 20 * jnp.log(width))

    for log_weight, width, kept in ((-200.0, 1.0, 0), (0.0, 30.0, 1)):
        positions = starts(8, 20)
        positions[0] += 30 * width
        _, state = jaxmc.warmup(jaxmc.HMC(with_trap, args=(log_weight, width)), positions, key=KEY)
        assert np.sum(state.position[:, 0] > 15 * width) == kept


def test_gibbs_blocks_are_tuned_apart():
    def log_density(p):
        return normal(p["narrow"] / 0.01) + normal(p["wide"] / 100) + jnp.log(3) * p["flag"]

    blocks = {"narrow": jaxmc.MALA, "wide": jaxmc.RandomWalk, "flag": jaxmc.BitFlip}
    positions = {"narrow": starts(16, 2), "wide": starts(16), "flag": np.zeros(16, int)}
    _, trace = tuned_draws(jaxmc.Gibbs(log_density, blocks), positions)
    assert_follows(trace.draws["narrow"], stats.norm(0, 0.01))
    assert_follows(trace.draws["wide"], stats.norm(0, 100))
    assert_mean(trace.draws["flag"], 0.75)
    assert min(map(np.min, jaxmc.ess(trace.draws).values())) > 800


def test_tempering_gets_an_even_ladder_and_weighs_modes():
    def log_density(x):
        return jnp.logaddexp(normal(x - 10), jnp.log(3) + normal(x + 10))

    kernel = jaxmc.ParallelTempering(
        log_density, jaxmc.MALA, inverse_temperatures=np.linspace(0, 1, 10), width=30
    )
    _, trace = tuned_draws(kernel, np.full((32, 2), 10.0), 300)
    assert_mean(trace.draws[..., 0] > 0, 0.25)
    assert np.ptp(trace.state.memory.rejections.mean(0)) < 0.4 and jaxmc.ess(trace.draws).min() > 500


class Walk(jaxmc.Kernel):
    step_size: float = 1e-3
    name: str = "mine"
    repeats: int = jaxmc.static(default=1)

    continuous = True

    def step(self, state, key):
        move, test = jax.random.split(key)
        noise = jax.random.normal(move, (self.repeats, *state.free.shape)).sum(0)
        there = self.evaluate(state.free + self.step_size * noise)
        rate = jnp.exp(jnp.minimum(there.log_density - state.log_density, 0))
        accepted = jax.random.uniform(test) < rate
        state = jax.tree.map(partial(jnp.where, accepted), there, state)
        return state, jaxmc.Info(rate, accepted, False, -state.log_density, 1)


class Spread(jaxmc.Adapter):
    def init(self, kernel, states):
        return np.float64(1)

    def update(self, tuning, kernel, window, phase):
        return (phase.pool(window.points, 1000) ** 2).mean()

    def apply(self, tuning, kernel):
        return kernel.replace(step_size=2.4 * tuning**0.5)


class SpreadWalk(Walk):
    def adapter(self):
        return Spread()


def test_a_kernel_of_ones_own_is_tuned_by_its_step_size_or_its_adapter():
    _, trace = tuned_draws(Walk(lambda x: normal(x / 50)), starts(64))
    assert trace.info.acceptance_rate.mean() == pytest.approx(0.3, abs=0.04)
    assert_follows(trace.draws, stats.norm(0, 50))
    assert tuned_draws(SpreadWalk(lambda x: normal(x / 5)), starts(256))[0].step_size == pytest.approx(
        12, 0.1
    )


@pytest.mark.parametrize(
    ("kernel", "positions"),
    [
        (jaxmc.ULA(normal, 0.3), starts(4, 2)),
        (jaxmc.Stretch(normal), starts(8, 2)),
        (jaxmc.EllipticalSlice(normal), starts(4, 2)),
        (jaxmc.AdaptiveMetropolis(normal), starts(4, 2)),
        (jaxmc.MarkovChain([[0.5, 0.5], [0.1, 0.9]]), np.zeros(4, int)),
    ],
)
def test_a_kernel_with_nothing_to_tune_is_only_stepped(kernel, positions):
    tuned, state = jaxmc.warmup(kernel, positions, key=KEY, num_steps=20)
    assert tuned is kernel and np.any(state.position != positions.astype(state.position.dtype))


def test_sample_leaves_an_inexact_kernel_as_it_is():
    with pytest.warns(jaxmc.SamplingWarning, match="inexact"):
        assert sample(normal, 0.0, kernel=jaxmc.ULA(normal, 0.8)).kernel.step_size == 0.8


def test_the_bias_of_unadjusted_langevin_is_the_known_one():
    draws = jaxmc.run(jaxmc.ULA(normal, 1.0), starts(64), key=KEY, num_steps=500, burn_in=50).draws
    assert_follows(draws, stats.norm(0, (1 - 1 / 4) ** -0.5))


def fit(key, scale):
    kernel = jaxmc.HMC(lambda x, scale: normal(x / scale), args=(scale,))
    kernel, state = jaxmc.warmup(kernel, starts(8, 3), key=key, num_steps=60)
    trace = jaxmc.run(kernel, state, key=key, num_steps=100, average=jnp.square)
    return trace.average, [measure(trace.draws) for measure in (jaxmc.ess, jaxmc.rhat, jaxmc.mcse)]


def test_many_fits_each_get_their_own_tuning():
    scales = np.geomspace(1e-3, 1e3, 100)
    (value, error), (ess, rhat, _) = jax.jit(jax.vmap(fit))(jax.random.split(KEY, 100), scales)
    assert ess.min() > 300 and rhat.max() < 1.03
    assert 0.91 < np.mean(abs(value - scales[:, None] ** 2) < 2.04 * error) < 0.99


def test_all_of_it_lowers_for_a_gpu_with_no_call_to_the_host():
    def everything(key, scale):
        adaptive = jaxmc.Adaptive(jaxmc.MALA(normal))
        return fit(key, scale), jaxmc.run(adaptive, starts(8, 3), key=key, num_steps=5).draws

    text = jax.export.export(jax.jit(everything), platforms=["cuda"])(KEY, 1.0).mlir_module()
    assert "cusolver" in text and "callback" not in text


def test_sharded_chains_share_one_tuning():
    program = """
import jax, jaxmc, numpy as np
jax.config.update("jax_num_cpu_devices", 2)
mesh, P = jax.make_mesh((2,), ("chains",), (jax.sharding.AxisType.Auto,)), jax.P
def tune(starts, axis_name):
    kernel = jaxmc.HMC(lambda x: -0.5 * ((x / np.array([0.1, 10])) ** 2).sum())
    kernel, state = jaxmc.warmup(kernel, starts, key=jax.random.key(0), axis_name=axis_name)
    draws = jaxmc.run(kernel, state, key=jax.random.key(0), num_steps=9).draws
    return (kernel.metric.factor**2).sum(1)[None], draws[:, -1]
for name, spec in (("chains", P()), (None, P("chains"))):
    specs = {"in_specs": P("chains"), "out_specs": (spec, P("chains"))}
    spread = jax.shard_map(lambda x: tune(x, name), mesh=mesh, **specs)
    variances, ends = map(np.asarray, jax.jit(spread)(np.ones((16, 2))))
    np.testing.assert_allclose(variances, [[0.01, 100]] * len(variances), 0.05)
    assert abs(ends[:8, 0] - ends[8:, 0]).mean() > 0.03
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def test_new_data_compile_nothing_and_a_derivative_is_refused(compilations):
    def tune(centre):
        return jaxmc.warmup(jaxmc.MALA(shifted, args=(centre,)), starts(8, 2), key=KEY, num_steps=50)[1]

    tune(0.0)
    compilations.clear()
    assert np.all(np.asarray(tune(20.0).position) > 15) and not compilations
    with pytest.raises(TypeError, match="stop_gradient"):
        jax.grad(lambda centre: tune(centre).position.sum())(0.0)


def shifted(x, centre, scale=1.0):
    return normal((x - centre) / scale)


@pytest.mark.parametrize("kind", [jaxmc.MALA, jaxmc.HMC, jaxmc.RandomWalk])
def test_an_adaptive_kernel_follows_a_target_that_shrinks(kind):
    kernel = jaxmc.Adaptive(kind(shifted, args=(0.0, np.ones(2))))

    def update(state, given):
        key, scale = given
        trace = jaxmc.run(kernel.replace(args=(0.0, scale)), state, key=key, num_steps=5)
        return trace.state, trace.info.acceptance_rate.mean()

    scales = np.geomspace([1, 1], [1e-3, 1], 300)
    start = jax.vmap(kernel.init)(starts(128, 2))
    state, rates = jax.lax.scan(update, start, (jax.random.split(KEY, 300), scales))
    assert rates[50:].mean() > kind.target_acceptance - 0.1
    last = kernel.replace(args=(0.0, scales[-1]))
    for moves, positions in ((last, state), (last.tuned(state), state.position)):
        draws = jaxmc.run(moves, positions, key=KEY, num_steps=100).draws
        assert_follows(draws, stats.norm(0, scales[-1]))
        assert jaxmc.ess(draws).min() > 800


def test_an_adaptive_kernel_also_moves_one_chain():
    kernel = jaxmc.Adaptive(jaxmc.MALA(lambda x: normal(x / 100)))

    def step(state, key):
        return (state := kernel(state, key)), state.position

    _, draws = jax.lax.scan(step, kernel.init(jnp.zeros(2)), jax.random.split(KEY, 3000))
    np.testing.assert_allclose(draws[500:].std(0), 100, 0.15)
