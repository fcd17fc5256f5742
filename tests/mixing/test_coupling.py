"""Couplings keep each chain's law, meet, and bound exact distances."""

import itertools
import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import jaxmc
from jaxmc.mixing import transport
from jaxmc.mixing.bounds import MixingBound
from tests.kernels.test_discrete import BY_MATRIX, COUPLING, KERNELS, TRIPLES, codes, log_density
from tests.support import SIGMAS, assert_within, normal

KEY = jax.random.key(0)
SPINS = np.array(list(itertools.product([-1, 1], repeat=9))).reshape(-1, 3, 3)
BITS = np.array(list(itertools.product([0, 1], repeat=8)))


def ising(spins):
    return 0.25 * jnp.sum(spins * (jnp.roll(spins, 1, 0) + jnp.roll(spins, 1, 1)))


def moved(kernel, first, second, count=40_000):
    """Where many copies of one pair are after one coupled step."""
    step = jaxmc.coupled(kernel)
    both = jax.jit(jax.vmap(lambda key: step(kernel.init(first), kernel.init(second), key)))
    return [state.position for state in both(jax.random.split(KEY, count))]


def independent(density, **options):
    logits = jnp.array([0.0, 1, -1])
    return jaxmc.MetropolisHastings(
        density,
        lambda key, x: jax.random.categorical(key, logits * x[:, None]),
        lambda y, x: jax.nn.log_softmax(logits * x[:, None])[jnp.arange(3), y],
        **options,
    )


def exact_gibbs(density, **options):
    def draw(key, position, coupling):
        logits = jax.vmap(lambda a: density({**position, "a": a}, coupling))(jnp.arange(3))
        return jax.random.categorical(key, logits)

    return jaxmc.Gibbs(density, {"a": draw, "b": partial(jaxmc.BitFlip, values=3)}, order="random", **options)


DISCRETE = {
    **{name: KERNELS[name] for name in BY_MATRIX},
    "proposal": (independent, TRIPLES),
    "exact_gibbs": (exact_gibbs, KERNELS["gibbs"][1]),
}


@pytest.mark.parametrize("name", DISCRETE)
@pytest.mark.usefixtures("quick_compilation")
def test_the_exact_matrix_has_the_target_as_its_law_and_both_coupled_chains_follow_it(name):
    make, space = DISCRETE[name]
    kernel = make(log_density, args=(COUPLING,))
    heights = np.asarray(jax.vmap(kernel.free_log_density)(space), float)
    chain, possible = jaxmc.transition_matrix(kernel, space), np.flatnonzero(np.isfinite(heights))
    np.testing.assert_allclose(chain.stationary(), jax.nn.softmax(heights[possible]), 1e-4)
    assert chain.is_reversible() == (name not in ("categorical", "spins"))
    rows = [1, len(possible) - 2]
    ends = moved(kernel, *(jax.tree.map(lambda leaf, k=k: leaf[possible[k]], space) for k in rows))
    for row, positions in zip(chain.matrix[rows], ends, strict=True):
        counts = (codes(positions)[:, None] == codes(space)[possible]).sum(0)
        assert counts[row > 0].sum() == 40_000
        assert stats.chisquare(counts[row > 0], 40_000 * row[row > 0]).pvalue > 1e-5


def correlated(p):
    return normal(p["x"]) + normal((p["y"] - 0.8 * p["x"]) / 0.6)


def given_other(name):
    return lambda key, p: 0.8 * p[name] + 0.6 * jax.random.normal(key)


METRIC = jaxmc.DenseMetric([[1.0, 0], [0.5, 0.8]])
CONTINUOUS = {
    "walk": jaxmc.RandomWalk(correlated, 1.0, metric=METRIC),
    "uniform_walk": jaxmc.RandomWalk(correlated, 1.5, noise="uniform"),
    "langevin": jaxmc.MALA(correlated, 0.8, metric=METRIC),
    "hamiltonian": jaxmc.HMC(correlated, 0.4, jitter=0.5, metric=METRIC),
    "exact_gibbs": jaxmc.Gibbs(correlated, {"x": given_other("y"), "y": given_other("x")}),
    "gibbs": jaxmc.Gibbs(correlated, {"x": given_other("y"), "y": jaxmc.MALA(correlated, 0.7)}),
}


@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous_chains_meet_and_remove_the_bias_of_a_far_start(name):
    def f(p):
        return jnp.array([p["x"], p["x"] * p["y"], p["y"] > 1.645])

    starts = {"x": np.array([2.0, 1.5]), "y": np.array([1.0, 2.5])}
    found = jaxmc.unbiased(f, CONTINUOUS[name], starts, key=KEY, burn_in=4, num_steps=8, num_pairs=60_000)
    assert_within(found, np.array([0, 0.8, 0.05]))
    if name == "walk":
        many = jax.tree.map(lambda x: x.repeat(999), starts)
        plain = jaxmc.run(CONTINUOUS[name], many, key=KEY, burn_in=3, num_steps=8)
        assert plain.draws["x"].mean() > 10 * SIGMAS * found.standard_error[0]


def cycle(size):
    return jaxmc.MarkovChain((np.roll(np.eye(size), 1, 0) + np.roll(np.eye(size), -1, 0)) / 2).lazy()


KNOWN = {
    "cycle": (cycle(24), None),
    "hypercube": (jaxmc.MarkovChain((abs(BITS[:, None] - BITS).sum(-1) == 1) / 8).lazy(), None),
    "dense": (
        jaxmc.MarkovChain(0.8 * np.eye(40) + 0.2 * np.random.default_rng(0).dirichlet(np.ones(40), 40)),
        None,
    ),
    "flips": (jaxmc.BitFlip(lambda x: 0.0), BITS),
    "ising_gibbs": (jaxmc.Categorical(ising, (-1, 1), num_moves=1), SPINS),
    "ising_metropolis": (jaxmc.BitFlip(ising, (-1, 1)), SPINS),
}


@pytest.mark.parametrize("name", KNOWN)
def test_the_bound_is_above_the_exact_curve_and_within_three_times_its_mixing_time(name):
    kernel, space = KNOWN[name]
    chain = kernel if space is None else jaxmc.transition_matrix(kernel, space)
    start = np.zeros(1, int) if space is None else space[:1]
    bound = jaxmc.mixing_time(kernel, start, key=KEY, num_pairs=4096)
    value, error = bound.distance
    curve = chain.distance_curve(len(value) - 1, start=chain.states[0])
    exact = np.argmax(curve <= 0.25)
    assert np.all(value + SIGMAS * np.maximum(error, 1 / 4096) >= curve)
    assert exact <= bound.steps <= 3 * exact and bound.burn_in() > bound.steps


def test_intervals_cover_as_often_as_they_say():
    kernel, starts, covered = jaxmc.RandomWalk(normal, 2.0), np.array([4.0]), []
    for key in jax.random.split(KEY, 300):
        low, high = jaxmc.unbiased(jnp.square, kernel, starts, key=key, burn_in=20, num_pairs=128).interval()
        covered.append(low < 1 < high)
    assert 0.92 <= np.mean(covered) <= 0.98


def test_pairs_that_never_meet_are_reported():
    kernel = jaxmc.RandomWalk(lambda x: normal(abs(x) - 20), 1.0)
    with pytest.warns(jaxmc.SamplingWarning, match="of 1,024 pairs had not met"):
        bound = jaxmc.mixing_time(kernel, np.array([-20.0, 20]), key=KEY, max_steps=200)
    assert 400 < bound.num_unmet < 624 and len(bound.meeting_times) == 1024
    assert bound.steps == math.inf and bound.distance.value.min() == 1 and "NO BOUND" in repr(bound)
    with pytest.raises(RuntimeError, match="had not met"):
        jaxmc.unbiased(jnp.sign, kernel, np.array([-20.0, 20]), key=KEY, max_steps=200)


@given(st.lists(st.integers(0, 40), min_size=2, max_size=20), st.integers(1, 12))
def test_the_curve_is_the_mean_number_of_lags_still_to_wait(waits, lag):
    value, error = MixingBound(np.array(waits, float) + lag, lag, 0.25).distance
    terms = np.maximum(np.ceil((np.array(waits)[:, None] - np.arange(len(value))) / lag), 0)
    np.testing.assert_allclose((value, error), (np.minimum(terms.mean(0), 1), stats.sem(terms)), atol=1e-6)


@given(st.integers(0, 2**32))
def test_a_transport_keeps_the_second_law(seed):
    rng = np.random.default_rng(seed)
    first, second = rng.dirichlet(np.ones(5), 2)
    plans = _plans(first, second, rng.integers(5, size=(5, 5)), np.arange(5))
    np.testing.assert_allclose(first @ np.array(plans), [second] * 2, atol=1e-5)


@jax.jit
@partial(jax.vmap, in_axes=(None, None, None, 0))
def _plans(first, second, distances, outcome):
    return transport.maximal(first, second, outcome), transport.nearest(first, second, distances, 2, outcome)


@pytest.mark.parametrize(
    ("kernel", "options", "message"),
    [
        (jaxmc.ParallelTempering(normal), {}, "ParallelTempering cannot be coupled"),
        (jaxmc.AdaptiveMetropolis(normal), {}, "have a memory"),
        (jaxmc.RandomWalk(normal), {"eps": 1e-5}, "raise num_pairs"),
        (normal, {}, "must be a kernel"),
    ],
)
def test_misuse_names_its_cause(kernel, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxmc.mixing_time(kernel, np.zeros(4), key=KEY, **options)
