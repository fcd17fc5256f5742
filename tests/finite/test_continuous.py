"""Chains in continuous time, against SciPy, closed forms and exact arithmetic."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from jaxmc import ContinuousChain, MarkovChain
from tests.finite.support import close, exact_stationary, exact_times, quick_jit, random_matrix

KEY = jax.random.key(0)
ILLNESS = np.array([[-0.5, 0.4, 0.1], [0.3, -0.9, 0.6], [0, 0, 0]])
both_forms = pytest.mark.parametrize("form", [np.array, sp.csr_array])


def generator(size, seed=0, density=1.0, decades=0):
    """Irreducible, with rates spread over `decades`, of which a third are above 1."""
    rates = (random_matrix(size, seed, density) > 0) * ~np.eye(size, dtype=bool)
    rng = np.random.default_rng(seed)
    rates = rates * rng.uniform(0.5, 1, rates.shape) * 10 ** (decades * (1 / 3 - rng.random(rates.shape)))
    return rates - np.diag(rates.sum(1))


@given(st.integers(2, 12), st.integers(0, 1000), st.sampled_from([0.1, 0.4, 1]))
def test_stiff_generators_match_rational_arithmetic(size, seed, density):
    matrix = generator(size, seed, density, decades=18)
    law, times = exact_stationary(matrix), exact_times(matrix, seed % size)
    for chain in ContinuousChain(matrix), ContinuousChain(sp.csr_array(matrix)):
        close(chain.stationary(), law)
        close(chain.hitting_time(seed % size), times)
        close(chain.mean_first_passage()[:, seed % size], times)
        close(chain.occupation_times(seed % size).sum(1), times)
        close(chain.return_time(), -1 / law / matrix.diagonal())
        close(chain.reverse().stationary(), law)
        close(chain.at(1e40).matrix, np.tile(law, (size, 1)))


@both_forms
@pytest.mark.parametrize("time", [0, 1e-3, 0.7, 40])
def test_evolution_matches_the_matrix_exponential(time, form):
    matrix = generator(150, density=0.02, decades=2)
    chain, expected = ContinuousChain(form(matrix)), scipy.linalg.expm(matrix * time)
    close(chain.at(time).matrix, expected, 1e-9, 1e-15)
    close(chain.distribution(3, time), expected[3], 1e-9, 1e-15)


def test_a_slow_leak_beside_fast_rates_keeps_its_digits():
    chain = ContinuousChain.from_rates({"a": {"b": 1e6}, "b": {"a": 1e6, "out": 2e-12}})
    close(chain.distribution("a", 1e3)[2], -np.expm1(-1e-9), 1e-9)
    close(chain.distribution("a", 1e12)[2], -np.expm1(-1))


def test_a_long_sparse_line_counts_poisson_arrivals():
    chain = ContinuousChain.from_rates(2 * sp.eye_array(100_000, k=1))
    close(chain.distribution(0, 400)[:2000], stats.poisson(800).pmf(np.arange(2000)), 1e-9, 1e-17)
    close(chain.absorption_time(), np.arange(99_999, 0, -1) / 2)
    with pytest.raises(MemoryError, match="dense"):
        chain.at(1)


@both_forms
def test_absorption_and_the_jump_chain(form):
    chain = ContinuousChain(form(ILLNESS), ["well", "ill", "dead"])
    assert chain.absorbing_states() == ["dead"] and not chain.is_irreducible() and "'ill'" in repr(chain)
    assert "-0.9" in chain._repr_html_()
    close(chain.absorption_time(), np.linalg.solve(-ILLNESS[:2, :2], [1, 1]))
    close(chain.hitting_probability("ill"), [0.8, 1, 0])
    close(chain.jump_chain().power(1), [[0, 0.8, 0.2], [1 / 3, 0, 2 / 3], [0, 0, 1]])
    close(sp.csr_array(chain.replace(states="xyz").generator).toarray(), ILLNESS)
    close(ContinuousChain(form(np.zeros((2, 2)))).at(3).matrix, np.eye(2))


@both_forms
@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        (ILLNESS.T, "columns do"),
        ([[0.5, 0.5], [0.1, 0.9]], "use MarkovChain"),
        ([[0, 2], [3, 0]], "Row 0 .* sums to 2.*from_rates"),
        ([[1, -1], [2, -2]], r"generator\[0, 1\] is -1"),
        ([[np.nan, 1], [2, -2]], "sums to nan"),
        ([[-1, 1]], "square"),
    ],
)
def test_a_bad_generator_is_told_its_fault(matrix, message, form):
    with pytest.raises(ValueError, match=message):
        ContinuousChain(form(matrix))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda c: c.at(-1), ValueError, "not negative"),
        (lambda c: c.simulate(0, key=KEY), TypeError, "either duration or num_jumps"),
        (lambda c: c.simulate(3, key=KEY, num_jumps=1), ValueError, "3 is not a state"),
        (lambda c: c.simulate(0, key=KEY, duration=1e15), MemoryError, "duration"),
        (lambda c: c.simulate(0, key=KEY, duration=1).at(2), ValueError, "from 0 to 1"),
        (lambda c: c.fit("aba"), TypeError, "times="),
        (lambda c: c.fit("aba", [0, 1]), ValueError, "a time for each"),
        (lambda c: c.fit("aba", [0, 2, 1]), ValueError, "1 follows 2"),
        (lambda c: c.fit("aba", [0, 1, 1]), ValueError, "'b' is always left"),
        (lambda c: c.fit("ab", pd.date_range("2024", periods=2)), ValueError, "unit"),
        (lambda c: c.fit_panel("aba", [0, 1, 1]), ValueError, "same time"),
        (lambda c: c.fit_panel("aaba", range(4), allowed=[("a", "b")]), ValueError, "from 'b' to 'a'"),
        (lambda c: c.fit_panel("ababaababb", range(10)), ValueError, "no limit"),
    ],
)
def test_bad_arguments_name_their_cause(call, error, message):
    with pytest.raises(error, match=message):
        call(ContinuousChain(generator(3)))


def test_batches_and_derivatives(float64):
    def answers(matrix, time):
        chain = ContinuousChain(matrix)
        return jnp.concatenate([chain.stationary(), chain.hitting_time(0), chain.distribution(1, time)])

    batch, times = (
        np.array([generator(4), generator(4, 1, decades=3), np.ones((4, 4))]),
        np.array([0.3, 500, 1]),
    )
    towards = generator(4, 2)
    both = jax.jacrev(lambda *given: (answers(*given),) * 2, (0, 1), has_aux=True)
    (slopes, speeds), values = jax.device_get(quick_jit(jax.vmap(both))(batch, times))
    assert np.isnan(values[2]).all()
    for matrix, time, value, slope, speed in zip(batch[:2], times, values, slopes, speeds, strict=False):
        close(value, answers(matrix, time))
        after, before = (answers(matrix + step * towards, time) for step in (1e-6, -1e-6))
        close(np.tensordot(slope, towards), (after - before) / 2e-6, 1e-5, 1e-8)
        close(speed[8:], value[8:] @ matrix, 1e-8, 1e-12)


@pytest.mark.parametrize("traced", [False, True])
def test_paths_have_the_law_of_the_chain(traced):
    chain, start = ContinuousChain(ILLNESS), [0.7, 0.3, 0]
    if traced:
        seen = quick_jit(lambda c: c.simulate(start, key=KEY, num_jumps=30, num_chains=5000).at([0, 1.5]))(
            chain
        )
    else:
        seen = chain.simulate(start, key=KEY, duration=2, num_chains=5000).at([0, 1.5])
    assert stats.binomtest(int((seen[:, 0] == 0).sum()), 5000, 0.7).pvalue > 1e-4
    assert stats.chisquare(np.bincount(seen[:, 1]), 5000 * chain.distribution(start, 1.5)).pvalue > 1e-4


def test_a_fit_from_events_recovers_the_rates():
    matrix = generator(3)
    paths = ContinuousChain(matrix).simulate(0, key=KEY, duration=1000, num_chains=40)
    assert (paths.times[:, -1] == 1000).all() and paths.times.dtype == np.float64
    close(ContinuousChain.fit(paths.states, paths.times).generator, matrix, 0.05)
    ended = ContinuousChain(ILLNESS).simulate(0, key=KEY, num_jumps=20, num_chains=20_000)
    close(ContinuousChain.fit(ended.states, ended.times).generator, ILLNESS, 0.08)


def test_events_in_any_form():
    days, expected = np.array([0, 1, 1.5, 4.5, 0, 2]), [[-0.25, 0.25], [0.4, -0.4]]
    table = pd.DataFrame(
        {"id": list("ppppqq"), "t": pd.Timestamp("2024") + pd.to_timedelta(days, "D"), "s": list("abaabb")}
    )
    close(ContinuousChain.fit(table[::-1], state="s", subject="id", time="t", unit="D").generator, expected)
    close(ContinuousChain.fit({1: "abaa", 2: "bb"}, {2: days[4:], 1: days[:4]}).generator, expected)
    nanoseconds = [2**62 + (2 * part).astype(int) for part in (days[:4], days[4:])]
    close(2 * ContinuousChain.fit([list("abaa"), list("bb")], nanoseconds).generator, expected)


def test_a_regular_panel_gives_the_logarithm_of_the_discrete_fit():
    seen = (
        ContinuousChain(generator(3)).simulate(0, key=KEY, duration=50, num_chains=100).at(np.arange(100) / 2)
    )
    expected = 2 * scipy.linalg.logm(MarkovChain.fit(seen).matrix)
    close(ContinuousChain.fit_panel(seen, np.arange(100) / 2).generator, expected, 1e-8)


def test_an_irregular_panel_with_gaps_reaches_the_maximum():
    """The true generator has no basis of eigenvectors."""
    rng, line = np.random.default_rng(0), [(0, 1), (1, 2)]
    times = np.cumsum(rng.exponential(0.6, 6))
    seen = (
        ContinuousChain.from_rates(np.eye(3, k=1)).simulate(0, key=KEY, duration=20, num_chains=60).at(times)
    )
    seen[rng.random(seen.shape) < 0.2] = -1
    found = ContinuousChain.fit_panel(seen, times, allowed=line, missing=-1).generator

    def log_likelihood(matrix):
        kept = [(row[row >= 0], times[row >= 0]) for row in seen]
        return sum(
            np.log(scipy.linalg.expm(matrix * span)[here, there])
            for row, when in kept
            for here, there, span in zip(row, row[1:], np.diff(when), strict=False)
        )

    assert np.count_nonzero(found) == 4
    for row in np.eye(3)[:2, :, None]:
        assert (
            abs(log_likelihood(found * (1 + 1e-5 * row)) - log_likelihood(found * (1 - 1e-5 * row))) < 1e-10
        )
