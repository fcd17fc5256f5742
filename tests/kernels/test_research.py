"""What research code needs: noisy log densities, args by chain, fields of one's own, and all rungs' draws."""

import pickle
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


def estimate(x, key, centre):
    """Unbiased for a normal density, with noise that grows along x: its log is not unbiased."""
    sd = 0.7 + 0.5 * jnp.tanh(x - centre)
    return normal(x - centre) + sd * jax.random.normal(key) - sd**2 / 2


@pytest.mark.parametrize("kind", [jaxmc.HMC, jaxmc.RandomWalk, jaxmc.Slice])
def test_a_noisy_estimate_is_sampled_exactly(kind):
    kernel, state = jaxmc.warmup(jaxmc.Noisy(estimate, kind, args=(3.0,)), np.zeros(64), key=KEY)
    assert_follows(jaxmc.run(kernel, state, key=KEY, num_steps=1000).draws, stats.norm(3))


def test_taking_every_new_key_would_be_seen_as_wrong():
    kernel = jaxmc.Noisy(estimate, jaxmc.ULA(normal, 0.2), args=(3.0,))
    with pytest.raises(AssertionError, match="standard errors"):
        assert_mean(jaxmc.run(kernel, np.full(64, 3.0), key=KEY, num_steps=4000, burn_in=500).draws, 3)


def test_a_noisy_result_is_checked_saved_and_extended(tmp_path):
    result = sample(estimate, 0.0, args=(3.0,), kernel=jaxmc.Noisy(estimate), target_ess=4000)
    assert_follows(result.draws, stats.norm(3))
    result.save(tmp_path / "fit")
    longer = jaxmc.load(tmp_path / "fit", estimate, args=(3.0,)).extend(10, progress=False)
    np.testing.assert_array_equal(longer.draws, result.extend(10, progress=False).draws)
    with pytest.raises(ValueError, match="not the model"):
        jaxmc.load(tmp_path / "fit", estimate, args=(4.0,))


def test_minibatches_give_the_law_of_stochastic_gradient_langevin():
    data = np.random.default_rng(0).normal(2, 1, 1000)

    def minibatch(mean, key, data):
        return 10 * normal(jax.random.choice(key, data, (100,)) - mean)

    kernel = jaxmc.Noisy(minibatch, jaxmc.ULA(normal, 0.01), args=(data,))
    ends = jaxmc.run(kernel, np.full(4000, 2.0), key=KEY, num_steps=150, thin=150).draws
    decay, noise = 1 - 0.01**2 / 2 * 1000, 0.01**2 + (0.01**2 / 2 * 1000) ** 2 * data.var() / 100
    assert_follows(np.reshape(ends, (4, -1)), stats.norm(data.mean(), np.sqrt(noise / (1 - decay**2))))


def test_a_position_may_hold_a_typed_key():
    def log_density(p):
        return estimate(p["x"], p["key"], 3.0)

    def propose(key, p):
        move, fresh = jax.random.split(key)
        return {"x": p["x"] + 2 * jax.random.normal(move), "key": fresh}

    kernel, starts = (
        jaxmc.MetropolisHastings(log_density, propose, None),
        {"x": np.zeros(64), "key": jax.random.split(KEY, 64)},
    )
    state = jaxmc.run(kernel, starts, key=KEY, num_steps=100).state
    assert_follows(jaxmc.run(kernel, state, key=jax.random.key(1), num_steps=1000).draws["x"], stats.norm(3))
    with pytest.raises(TypeError, match=r"jaxmc\.Noisy"):
        sample(log_density, {"x": 0.0, "key": KEY}, kernel=kernel)


def shifted(x, centre, scale):
    return normal((x - centre) / scale)


CENTRES, SCALE = 1000.0 * np.arange(32)[:, None], np.array([0.1, 10])


@pytest.mark.parametrize("kind", [jaxmc.HMC, jaxmc.NUTS, lambda *a, **k: jaxmc.Adaptive(jaxmc.MALA(*a, **k))])
def test_each_chain_follows_its_own_args(kind, float64):
    kernel, state = jaxmc.warmup(
        kind(shifted, args=(jaxmc.PerChain(CENTRES), SCALE)), CENTRES + np.ones(2), key=KEY
    )
    errors = jaxmc.run(kernel, state, key=KEY, num_steps=300).draws - CENTRES[:, None]
    assert_follows(errors, stats.norm(0, SCALE))
    assert jaxmc.ess(errors).min() > 1500


def test_args_by_chain_are_checked():
    run = partial(jaxmc.run, positions=np.zeros((100, 3)), key=KEY, num_steps=1)
    with pytest.raises(ValueError, match="each of the 100 chains"):
        run(jaxmc.MALA(shifted, args=(jaxmc.PerChain(CENTRES), 1.0)))
    with pytest.raises(IndexError, match="Index 3"):
        run(jaxmc.MALA(lambda x, k: -(x[k] ** 2), args=(jaxmc.PerChain(3 * (np.arange(100) == 77)),)))
    with pytest.raises(TypeError, match="sample_each"):
        sample(shifted, 0.0, args=(jaxmc.PerChain(CENTRES), 1.0))


class Measured(jaxmc.MALA):
    def step(self, state, key):
        moved, info = super().step(state, key)
        return moved, info.with_fields(jump=moved.position - state.position, label=7)


def test_a_kernels_own_fields_reach_the_trace_and_the_result(tmp_path):
    trace = jaxmc.run(Measured(normal, 1.0), np.zeros((4, 2)), key=KEY, num_steps=20)
    np.testing.assert_allclose(trace.info.jump.cumsum(1), trace.draws, atol=1e-5)
    thinned = jaxmc.run(Measured(normal, 1.0), np.zeros((4, 2)), key=KEY, num_steps=20, thin=5, average=abs)
    np.testing.assert_allclose(thinned.info.jump, trace.info.jump[:, 4::5], atol=1e-5)
    result = sample(normal, np.zeros(2), kernel=Measured(normal), thin=1)
    result.save(tmp_path / "fit")
    for each in (
        result.extend(5, progress=False),
        jaxmc.load(tmp_path / "fit"),
        pickle.loads(pickle.dumps(result)),
    ):
        np.testing.assert_allclose(each.info.jump[:, 1:], np.diff(each.draws, axis=1), atol=1e-12)
        assert np.all(each.info.label == 7)


def test_every_rung_of_tempering_follows_its_own_target():
    posterior, ladder = jaxmc.Posterior(lambda x: -x, lambda x: -9 * x), np.array([0, 0.3, 1])
    kernel = jaxmc.ParallelTempering(
        posterior,
        jaxmc.MALA(normal, 1.0),
        inverse_temperatures=ladder,
        keep_rungs=True,
        constraints=jaxmc.positive,
    )
    trace = jaxmc.run(kernel, np.ones(32), key=KEY, num_steps=1000, burn_in=200)
    assert_follows(trace.info.rungs, stats.expon(scale=1 / (1 + 9 * ladder)))
    np.testing.assert_allclose(trace.info.rungs[..., -1], trace.draws, 1e-5)


def test_the_pure_layer_works_on_the_users_mesh():
    program = """
import jax, jaxmc, numpy as np
jax.config.update("jax_num_cpu_devices", 2)
key, kernel = jax.random.key(0), jaxmc.HMC(lambda x: -0.5 * (x**2).sum() / 9)
plain = jaxmc.sample(kernel.log_density, np.zeros(2), key=key, progress=False)
jax.set_mesh(jax.make_mesh((2,), ("chains",)))
meshed = jaxmc.sample(kernel.log_density, np.zeros(2), key=key, progress=False)
assert np.array_equal(meshed.draws, plain.draws)
def fit(starts):
    return jaxmc.run(*jaxmc.warmup(kernel, starts, key=key), key=key, num_steps=200, average=abs).draws
for starts in (np.zeros((16, 2)), jax.device_put(np.zeros((16, 2)), jax.P("chains"))):
    for draws in (fit(starts), jax.jit(fit)(starts)):
        assert abs(np.asarray(draws).std() - 3) < 0.2 and jaxmc.ess(draws).min() > 1000
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
