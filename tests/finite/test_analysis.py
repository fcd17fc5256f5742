"""Each quantity against its definition, and the hard chains on which plain linear algebra fails."""

import itertools
import math

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st

import jaxmc
from jaxmc import AccuracyWarning, MarkovChain
from tests.finite.support import OZ, WEATHER, birth_death, close, random_matrix, ruin, scaled

seeds = st.integers(0, 10_000)


def test_the_striker():
    chain = MarkovChain([[0.7, 0.3], [0.4, 0.6]], ["goal", "blank"])
    close(chain.distribution("blank", 2), [0.52, 0.48])
    close(chain.distribution([0.5, 0.5], 2), [0.565, 0.435])


@given(seeds, st.integers(1, 9))
def test_structure_matches_brute_force(seed, size):
    possible = np.random.default_rng(seed).random((size, size)) < 0.2
    chain = MarkovChain.from_weights(possible, dead_ends="stay")
    steps = np.array([chain.power(t) > 0 for t in range(2 * size**2)])
    reach = steps.any(0)
    classes = sorted({tuple(np.flatnonzero(row).tolist()) for row in reach & reach.T})
    closed = [list(members) for members in classes if reach[members[0]].sum() == len(members)]
    periods = [math.gcd(*np.flatnonzero(steps[:, state, state])) for state in range(size)]
    assert chain.communicating_classes() == [list(members) for members in classes]
    assert chain.closed_classes() == closed
    assert sorted(chain.transient_classes() + closed) == chain.communicating_classes()
    assert chain.absorbing_states() == [members[0] for members in closed if len(members) == 1]
    assert [chain.period(state) for state in range(size)] == periods
    assert chain.period() == math.lcm(*(periods[members[0]] for members in closed))
    assert chain.is_ergodic() == steps[-1].all()
    close(chain.stationary_all() @ chain.matrix, chain.stationary_all())
    assert np.array_equal(chain.stationary_all() > 0, reach[[members[0] for members in closed]])
    # A target is reached for certain exactly if nothing on the way to it is cut off from it.
    times = chain.mean_first_passage()
    for target in range(size):
        close(times[:, target], chain.hitting_time(target))
        assert np.array_equal(chain.hitting_probability(target) > 0, reach[:, target])
        assert np.array_equal(chain.hitting_probability(target) > 1 - 1e-9, np.isfinite(times[:, target]))


def test_a_large_dense_pattern_keeps_its_rare_links():
    weights = np.kron([[0, 1], [1, 0]], np.ones((100, 100)))
    assert MarkovChain.from_weights(weights).period() == 2
    weights[150, 170] = 1e-30
    assert MarkovChain.from_weights(weights).is_ergodic()


@pytest.mark.parametrize("form", [np.array, sp.csr_array])
def test_the_drunkard_has_no_single_law(form):
    chain = MarkovChain(form(ruin(5).toarray()))
    with pytest.raises(ValueError, match=r"not unique.*stationary_all"):
        chain.stationary()
    with pytest.raises(ValueError, match="transient"):
        chain.reverse()
    close(chain.fundamental_matrix(), [[1.5, 1, 0.5], [1, 2, 1], [0.5, 1, 1.5]])
    close(chain.absorption_probabilities([4, 0]), [[0.25, 0.75], [0.5, 0.5], [0.75, 0.25]])
    close(chain.return_time(), [1, np.inf, np.inf, np.inf, 1])
    with pytest.raises(ValueError, match="never be reached"):
        chain.expected_visits(0)


def test_a_periodic_chain_has_a_law_and_never_mixes():
    chain = MarkovChain(np.roll(np.eye(3), 1, 1))
    close(chain.stationary(), np.full(3, 1 / 3))
    assert chain.spectral_gap() == 0 and chain.mixing_time() == chain.relaxation_time() == math.inf
    assert chain.mixing_time_bounds() == (math.inf, math.inf) and chain.lazy().mixing_time() == 2


@pytest.mark.parametrize(
    ("size", "link"), [*itertools.product([3, 150], [1e-12, 1e-20]), (3, 1e-200), (40, 1e-200)]
)
def test_weakly_joined_blocks(link, size):
    """Every state leaves its block at that block's rate, so the blocks form a two-state chain."""
    inside, across = random_matrix(size), np.full((size, size), link / size)
    chain = MarkovChain(np.block([[inside, across], [3 * across, inside]]))
    law = MarkovChain(inside).stationary()
    close(chain.stationary(), np.concatenate([0.75 * law, 0.25 * law]))
    close(chain.hitting_time(range(size, 2 * size))[:size], np.full(size, 1 / link))
    close(chain.spectral_gap(), 4 * link, 1e-6)
    close(chain.implied_timescales(1, lag=2), [0.5 / link], 1e-6)
    close(chain.eigenvectors(2).right[:, 1], np.repeat([-1 / 3, 1], size), 1e-6)
    close(float(chain.mixing_time()), math.log(3) / 4 / link, 1e-9)
    close(chain.kemeny(), 0.25 / link, 1e-8)
    close(chain.asymptotic_variance(np.repeat([0, 1], size)), 0.75 * 0.25 * 2 / (4 * link), 1e-8)
    close(chain.conductance(chain.bottleneck()), 3 * link)
    assert chain.mean_first_passage().min() == 0


def test_a_slow_pair_mixes_at_the_exact_step():
    chain = MarkovChain([[1 - 1e-12, 1e-12], [3e-12, 1 - 3e-12]])
    assert chain.mixing_time() == math.ceil(math.log(3) / -math.log1p(-4e-12)) == 274_653_072_167
    close(chain.distance(1e12), 0.75 * math.exp(-4))


@pytest.mark.parametrize("period", [2, 3])
def test_a_nearly_periodic_chain_has_its_tiny_gap(period):
    chain = MarkovChain(np.roll(np.eye(period), 1, 1) + 1e-18 * np.eye(period))
    close(chain.spectral_gap(), 1e-18 * (1 - math.cos(2 * math.pi / period)), 1e-6)


def test_timescales_far_apart_are_each_accurate():
    rates = np.array([1e-30, 1e-15, 0.1])
    close(MarkovChain(birth_death(rates, rates)).implied_timescales()[:2], [0.75e30, 1e15 / 1.5], 1e-6)


@pytest.mark.parametrize("order", ["falling", "rising", "shuffled"])
@pytest.mark.parametrize("form", [np.array, sp.csr_array])
def test_mass_that_spans_400_decades(order, form):
    index = {"falling": np.arange(400), "rising": np.arange(400)[::-1]}.get(
        order, np.random.default_rng(0).permutation(400)
    )
    chain = MarkovChain(
        form(birth_death(np.full(399, 0.05), np.full(399, 0.5)).toarray()[np.ix_(index, index)]), index
    )
    logs = np.log(0.9) - index * np.log(10)
    close(chain.stationary(log=True), logs, 0, 1e-10)
    close(chain.stationary(), np.exp(logs), atol=1e-305)
    close(chain.spectral_gap(), 0.55 - 2 * math.sqrt(0.025) * math.cos(math.pi / 400), 1e-9)
    close(chain.hitting_probability(399), np.ones(400))
    close(chain.reverse().power(1), chain.power(1))
    assert chain.is_reversible()
    # The way down to 350 is short, and the way up overflows.
    times = chain.hitting_time(350)
    assert np.array_equal(np.isinf(times), index < 350)
    close(times[index == 399], [sum((1 - 0.1**k) / 0.45 for k in range(1, 50))])
    close(chain.mean_first_passage()[:, chain.index(350)], times)


def test_wells_behind_a_barrier_beyond_float64():
    up = np.repeat([0.05, 0.5], 350)
    index = np.random.default_rng(0).permutation(701)
    law = MarkovChain(birth_death(up, up[::-1]).toarray()[np.ix_(index, index)]).stationary()
    close(law[np.argsort(index)][[0, -1]], [0.45, 0.45])


def test_a_long_one_way_climb_has_exact_log_masses():
    matrix = np.eye(300, k=1) * 0.01
    matrix[:, 0] = 1 - matrix.sum(1)
    index = np.random.default_rng(0).permutation(300)
    close(MarkovChain(matrix[np.ix_(index, index)]).stationary(log=True), np.log(0.99) + index * np.log(0.01))


def test_a_jordan_block_warns():
    streak = np.eye(13, k=1) / 2
    streak[:, 0], streak[-1, -1] = 0.5, 0.5
    chain = MarkovChain(streak).reverse().lazy()
    for call in chain.spectral_gap, chain.eigenvalues, chain.eigenvectors:
        with pytest.warns(AccuracyWarning, match="ill-conditioned"):
            call()


def test_transient_states_with_a_drift_have_exact_eigenvalues():
    values = MarkovChain(ruin(61, 0.2).toarray()).eigenvalues()
    close(np.sort(values)[:-2], np.sort(0.8 * np.cos(np.pi * np.arange(1, 60) / 60)), atol=1e-12)


@given(seeds, st.sampled_from([2, 5, 60]), st.booleans())
def test_the_spectrum_matches_its_definitions(seed, size, reversible):
    matrix = random_matrix(size, seed)
    chain = MarkovChain.from_weights(matrix + matrix.T * reversible)
    matrix, (values, right, left) = chain.matrix, chain.eigenvectors()
    close(np.sort(abs(chain.eigenvalues())), np.sort(abs(np.linalg.eigvals(matrix))), atol=1e-12)
    close(right * values @ left, matrix + 0 * values, atol=1e-10)
    close(left @ right, np.eye(size), atol=1e-10)
    close(left[0], chain.perron_frobenius().left)
    close(chain.implied_timescales(), -1 / np.log(abs(values[1:])), 1e-8)
    centres, radii = chain.gershgorin()
    assert (abs(values[:, None] - centres) <= radii + 1e-12).any(1).all()

    inside = np.arange(size) < max(size // 2, 1)
    block, (radius, survival, law) = matrix[np.ix_(inside, inside)], chain.perron_frobenius(inside)
    close([radius, chain.spectral_radius(inside)], [abs(np.linalg.eigvals(block)).max()] * 2)
    close(law[inside] @ block, radius * law[inside])
    close(block @ survival[inside], radius * survival[inside])


@given(seeds, st.integers(2, 7), st.sampled_from([0.2, 1]))
def test_mixing_matches_plain_stepping_and_its_bounds(seed, size, density):
    chain = MarkovChain(random_matrix(size, seed, density)).lazy(0.3)
    law, time = chain.stationary(), chain.mixing_time(0.01)
    distances = np.array(
        [jaxmc.total_variation(np.linalg.matrix_power(chain.matrix, t), law) for t in range(time + 1)]
    )
    assert distances[-2].max() > 0.01 >= distances[-1].max()
    assert chain.mixing_time(0.01, start=1) == np.argmax(distances[:, 1] <= 0.01)
    close(chain.distance_curve(time), distances.max(1))
    close(chain.distance_curve(time, 1, thin=2), distances[::2, 1], atol=1e-14)
    lower, upper = chain.mixing_time_bounds(0.01)
    assert lower <= time <= upper

    gap = 1 - np.sort(np.linalg.eigvals((chain.matrix + chain.reverse().matrix) / 2).real)[-2]
    lower, upper = chain.cheeger_bounds()
    assert lower <= gap <= upper + 1e-12
    flows = law[:, None] * chain.matrix
    close(chain.conductance([0]), flows[0, 1:].sum() / min(law[0], 1 - law[0]))


@given(seeds, st.integers(3, 7))
def test_averages_and_passages_match_plain_formulas(seed, size):
    chain, values = MarkovChain(random_matrix(size, seed)), np.random.default_rng(seed).normal(size=size)
    matrix, law = chain.matrix, chain.stationary()
    centred = values - law @ values
    covariances = [law @ (centred * (np.linalg.matrix_power(matrix, t) @ centred)) for t in range(150)]
    close(chain.asymptotic_variance(values), 2 * sum(covariances) - covariances[0])
    close(chain.fundamental_matrix(), np.linalg.inv(np.eye(size) - matrix + law), atol=1e-12)
    close(chain.entropy_rate(), -law @ (matrix * np.log(matrix)).sum(1))
    close(chain.expected_visits(0)[1:, 1:], np.linalg.inv(np.eye(size - 1) - matrix[1:, 1:]))
    forward, backward = chain.committor(0, 1), chain.committor(0, 1, forward=False)
    close(forward, [0, 1, *(matrix @ forward)[2:]])
    close(backward * law, [law[0], 0, *((law * backward) @ matrix)[2:]])


def test_entropy_counts_a_chance_that_rounds_to_one():
    close(MarkovChain([[1, 1e-20], [1e-20, 1]]).entropy_rate(), 1e-20 * (1 - np.log(1e-20)))


def test_path_likelihoods_add_up_to_one():
    chain = MarkovChain(OZ, WEATHER)
    paths = [list(path) for path in itertools.product(WEATHER, repeat=3)]
    close(sum(np.exp(chain.log_likelihood(path, start=[0.2, 0.3, 0.5])) for path in paths), 1.0)
    close(chain.log_likelihood([["rain", "nice"], ["snow"], ["nice", "snow", "snow"]]), np.log(1 / 16))
    assert chain.log_likelihood(["nice", "nice"]) == -np.inf


@pytest.mark.parametrize("form", [np.array, sp.csr_array])
def test_metropolis_balances_any_proposal(form):
    weights, proposal = np.array([1, 5, 0, 1e-30, 2, 3]), random_matrix(6, density=0.8)
    chain = MarkovChain.metropolis(weights, form(proposal))
    close(chain.stationary(), scaled(weights))
    close(chain.power(1)[1, 0], min(proposal[1, 0], proposal[0, 1] / 5))
    assert chain.is_reversible() and chain.balance_failures() == []
    close(MarkovChain.metropolis([0, -2000], np.ones((2, 2)) / 2, log=True).stationary(), [1, 0])


@pytest.mark.parametrize("form", [np.array, sp.csr_array])
def test_a_rare_loop_breaks_detailed_balance(form):
    weights = np.array([[1, 1, 1, 0], [1, 1, 1e-30, 1], [1, 2e-30, 1, 0], [0, 1, 0, 1]])
    chain = MarkovChain.from_weights(form(weights), "abcd")
    assert not chain.is_reversible()
    [(source, target, forward, backward)] = chain.balance_failures()
    assert (source, target) == ("c", "b")
    close([forward, backward], [2e-31, 1e-31])


def test_rounding_to_float32_does_not_break_detailed_balance():
    matrix = random_matrix(20)
    assert MarkovChain(scaled(matrix + matrix.T).astype(np.float32)).is_reversible()
    assert not MarkovChain.from_weights(matrix + matrix.T * (1 + 1e-7)).is_reversible()


def test_the_start_that_mixes_last_need_not_be_the_farthest_earlier():
    """Twenty steps down a line are far until the last. A state that is seldom left is nearer for longer."""
    matrix = np.eye(22, k=-1)
    matrix[0, 0], matrix[21, [0, 20, 21]] = 1, [0.05, 0, 0.95]
    chain = MarkovChain(matrix)
    for eps in 0.4, 0.36, 0.34, 0.25, 0.2, 0.19, 0.01:
        assert chain.mixing_time(eps) == max(20, math.ceil(math.log(eps) / math.log(0.95)))


@pytest.mark.parametrize("seed", range(4))
def test_the_classes_of_a_large_dense_pattern_are_those_of_its_sparse_form(seed):
    rng = np.random.default_rng(seed)
    block = rng.choice(8, 400, p=[0.45, 0.3, 0.2, 0.01, 0.01, 0.01, 0.01, 0.01])
    weights = 1.0 * (block == block[:, None])
    weights[*rng.integers(400, size=(2, 4))] = 1
    dense, sparse = (MarkovChain(form(scaled(weights))) for form in (np.asarray, sp.csr_array))
    assert dense.communicating_classes() == sparse.communicating_classes()
    assert dense.closed_classes() == sparse.closed_classes()
