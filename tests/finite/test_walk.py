"""Simulation, and a chain as a kernel."""

import jax
import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import jaxmc
from jaxmc import MarkovChain
from jaxmc.finite.walk import _slots
from tests.finite.support import OZ, WEATHER, close, random_matrix, scaled

KEY, MATRIX = jax.random.key(0), random_matrix(6, density=0.5)
CHAINS = {
    "dense": MarkovChain(MATRIX),
    "sparse": MarkovChain(sp.csr_array(MATRIX)),
    "teleporting": MarkovChain.from_weights(sp.csr_array(MATRIX), damping=0.7, teleport={1: 0.2, 4: 0.8}),
}


def assert_follows(paths, matrix):
    """Given the last two states, the next is drawn from the last one's row."""
    paths, size = np.asarray(paths), len(matrix)
    counts = np.zeros((size,) * 3)
    np.add.at(counts, (paths[:, :-2], paths[:, 1:-1], paths[:, 2:]), 1)
    expected = counts.sum(-1, keepdims=True) * matrix
    assert not counts[expected == 0].any(), "an impossible step"
    statistic = ((counts - expected)[expected > 0] ** 2 / expected[expected > 0]).sum()
    assert stats.chi2.sf(statistic, (expected > 0).sum() - expected.any(-1).sum()) > 1e-5, "the wrong chances"


def by_steps(chain):
    def path(keys):
        return jax.lax.scan(lambda state, key: (chain(state, key), state.position), chain.init(0), keys)[1]

    return jax.vmap(path)(jax.random.split(KEY, (1000, 200)))


WAYS = {
    "many": lambda chain: chain.simulate(0, key=KEY, num_steps=200, num_chains=1000),
    "one": lambda chain: chain.simulate(0, key=KEY, num_steps=200_000),
    "run": lambda chain: jaxmc.run(chain, np.zeros(1000, int), key=KEY, num_steps=200).draws,
    "steps": by_steps,
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", CHAINS)
def test_paths_follow_the_matrix(name, way):
    paths = WAYS[way](CHAINS[name])
    assert paths.size == 200_000
    assert_follows(paths, CHAINS[name].power(1))


def test_a_slightly_wrong_chain_fails():
    with pytest.raises(AssertionError, match="wrong chances"):
        assert_follows(WAYS["many"](MarkovChain.from_weights(MATRIX**1.05)), MATRIX)


def test_the_first_column_is_one_step_from_the_start():
    first = MarkovChain(OZ).simulate([0.1, 0.9, 0], key=KEY, num_steps=1, num_chains=50_000)
    assert stats.chisquare(np.bincount(first[:, 0]), 50_000 * np.array([0.5, 0.025, 0.475])).pvalue > 1e-5


def test_a_traced_chain_draws_the_same_paths():
    chains = jax.tree.map(lambda *rows: np.stack(rows), MarkovChain(OZ), MarkovChain(OZ).lazy())
    for way in WAYS["many"], WAYS["run"]:
        assert np.array_equal(jax.jit(jax.vmap(way))(chains)[0], way(MarkovChain(OZ)))


def test_run_takes_labels_and_resumes():
    chain = MarkovChain(np.roll(np.eye(3), 1, 1), WEATHER)
    trace = jaxmc.run(chain, ["snow", "rain"], key=KEY, num_steps=2)
    assert chain.label(trace.draws).tolist() == [["rain", "nice"], ["nice", "snow"]]
    assert jaxmc.run(chain, trace.state, key=KEY, num_steps=1).draws.tolist() == [[2], [0]]
    assert chain(chain.init("nice"), KEY).position == 2
    with pytest.raises(ValueError, match="3 is not a state"):
        jaxmc.run(chain, np.array([0, 3]), key=KEY, num_steps=1)


@given(st.integers(0, 1000), st.integers(1, 40), st.sampled_from([0, 1, 30]))
def test_alias_tables_hold_each_chance_to_32_bits(seed, size, power):
    rng = np.random.default_rng(seed)
    matrix = scaled(rng.random((size, size)) ** power * (rng.random((size, size)) < 0.7) + np.eye(size))
    slots = _slots(np.arange(size + 1) * size, np.arange(size**2), matrix.ravel()).astype(np.int64)
    held = np.bincount(slots[:, 1], slots[:, 0], size**2) + np.bincount(
        slots[:, 2], 2**32 - slots[:, 0], size**2
    )
    close(held / size / 2**32, matrix.ravel(), 0, 2**-32)
    assert not held[matrix.ravel() == 0].any()
