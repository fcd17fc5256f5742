"""Chains from data."""

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import jaxmc
from jaxmc import MarkovChain
from tests.finite.support import OZ, close, random_matrix, scaled

KEY = jax.random.key(0)


def test_transitions_are_counted_within_sequences():
    data = [list("abba"), list("b"), [], list("baa")]
    for sequences in data, [np.array(each, str) for each in data], [pd.Series(each) for each in data]:
        chain = MarkovChain.fit(sequences)
        assert chain.states == ("a", "b")
        close(chain.matrix, [[1 / 2, 1 / 2], [2 / 3, 1 / 3]])
    close(MarkovChain.fit("abba", "ba").matrix, [[0.5, 0.5], [1, 0]])
    close(MarkovChain.fit(data, lag=2).matrix, [[0, 1], [1, 0]])
    close(MarkovChain.fit(np.array([[7, 3, 3], [3, 7, 7]]), prior=1).matrix, np.full((2, 2), 0.5))


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ("aab", {}, "'b' is a dead end.*dead_ends='stay'"),
        ("aab", {"reversible": True}, "'b' is a dead end"),
        ("aba", {"states": "abc"}, "'c' is a dead end"),
        ("abca", {"states": "ab"}, "'c' is not a state"),
        ("aabb", {"reversible": True}, "from 'a' to 'b' and never back"),
        ([1.0, np.nan, 1.0], {}, "touches a gap"),
        ([None, None], {}, "no observations"),
        ([[], []], {}, "no observations"),
        ("aba", {"lag": 3}, "longer than the lag"),
        ("aba", {"prior": -1}, "prior"),
        ([["a", "b"], "a"], {}, "only sequences"),
    ],
)
def test_bad_data_are_told_their_fault(data, options, message):
    with pytest.raises(ValueError, match=message):
        MarkovChain.fit(data, **options)


@given(st.integers(0, 1000), st.integers(2, 8), st.sampled_from([0, 3, 7]))
def test_the_reversible_fit_meets_the_conditions_for_a_maximum(seed, size, decades):
    counts = 1e6 * random_matrix(size, seed, 0.4, decades)
    chain = MarkovChain.fit([0, 0], range(size), prior=counts, reversible=True)
    counts[0, 0] += 1
    flows, totals = chain.stationary()[:, None] * chain.matrix, counts.sum(1) / chain.stationary()
    close(flows, (counts + counts.T) / (totals[:, None] + totals), 1e-8)
    assert chain.is_reversible()


def test_a_large_reversible_fit_keeps_flows_that_already_balance():
    counts = random_matrix(301, density=0.05)
    expected = MarkovChain.from_weights(counts + counts.T).matrix
    prior = np.arange(1, 302)[:, None] * expected
    chain = MarkovChain.fit([0, 0], range(301), prior=1e15 * prior, reversible=True)
    close(chain.matrix, expected, 1e-8)


def test_tiny_counts_still_give_rows_that_sum_to_one():
    draws = MarkovChain.posterior("aa", "ab", key=KEY, num_draws=4000, prior=[[0, 0], [1e-4, 3e-4]]).matrix
    close(draws.sum(-1), np.ones((4000, 2)))
    assert stats.binomtest(int((draws[:, 1, 0] > 0.5).sum()), 4000, 0.25).pvalue > 1e-5


def test_posterior_rows_are_dirichlet():
    chains = MarkovChain.posterior("aaabbacab", key=KEY, num_draws=20_000, prior=np.diag([0, 0, 0.01]))
    for (row, column), beta in {
        (0, 0): stats.beta(2, 3),
        (0, 2): stats.beta(1, 4),
        (2, 2): stats.beta(0.01, 1),
    }.items():
        assert stats.kstest(chains.matrix[:, row, column], beta.cdf).pvalue > 1e-5
    assert not chains.matrix[:, 1, 2].any()
    with pytest.raises(ValueError, match="batch of 20,000 chains"):
        chains.stationary()


def test_credible_intervals_cover():
    paths = np.asarray(MarkovChain(OZ).simulate(0, key=KEY, num_steps=1000, num_chains=200))
    times = jax.jit(jax.vmap(lambda chain: chain.hitting_time(1)[0]))
    draws = [
        times(MarkovChain.posterior(path, key=jax.random.key(k), num_draws=300))
        for k, path in enumerate(paths)
    ]
    low, high = np.quantile(np.array(draws), [0.1, 0.9], axis=1)
    assert stats.binomtest(int(((low < 4) & (high > 4)).sum()), 200, 0.8).pvalue > 1e-4


def test_chapman_kolmogorov_is_calibrated_and_sees_hidden_memory():
    def check(chain, seed, lump):
        paths = np.asarray(chain.simulate(0, key=jax.random.key(seed), num_steps=400, num_chains=3)) // lump
        sequences = [paths[0], paths[1, :50], paths[2, :333]]
        return jaxmc.chapman_kolmogorov(
            sequences, key=jax.random.key(100 + seed), multiples=(2, 3), num_replicates=19
        )

    p_values = np.array([check(MarkovChain(OZ), seed, 1).p_value for seed in range(40)])
    assert stats.binomtest(int((p_values <= 0.5).sum()), 40).pvalue > 1e-4
    hidden = check(MarkovChain(scaled(np.roll(np.eye(4), 1, 1) + 0.1)), 0, 2)
    assert hidden.p_value == 1 / 20 and hidden.distances[0] > 0.1
    close(hidden.observed.sum(-1), hidden.predicted.sum(-1))
