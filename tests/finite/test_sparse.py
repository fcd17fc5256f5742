"""Sparse chains too large for the dense route, on each kind of graph."""

import math
import tracemalloc

import jax
import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st

from jaxmc import MarkovChain
from tests.finite.support import birth_death, close, random_matrix, ruin

SIZE = 1600


def random_graph(size, degree, seed=0):
    rng, rows = np.random.default_rng(seed), np.repeat(np.arange(size), degree)
    ring = sp.eye_array(size, k=1) + sp.eye_array(size, k=1 - size)
    return ring + sp.csr_array(
        (rng.random(len(rows)), (rows, rng.integers(size, size=len(rows)))), (size, size)
    )


def grid(side, axes=2):
    line = table = sp.eye_array(side, k=1) + sp.eye_array(side, k=-1)
    for _ in range(axes - 1):
        table = sp.kronsum(table, line, "csr")
    return table


def joined(link):
    first, second = random_graph(SIZE // 2, 6), random_graph(SIZE // 2, 6, seed=1)
    bridge = sp.csr_array(([link], ([5], [9])), first.shape)
    return sp.block_array([[first, bridge], [3 * bridge.T, second]])


def landscape(side, depth):
    """Metropolis on a grid with several wells of unequal depth, and its log weights."""
    x, y = np.divmod(np.arange(side**2), side) / np.float64(side)
    logs = depth * (np.cos(13 * x) * np.cos(11 * y) + 0.1 * x)
    return MarkovChain.metropolis(logs, MarkovChain.from_weights(grid(side)).lazy(), log=True), logs


CHAINS = {
    "expander": lambda: MarkovChain.from_weights(random_graph(SIZE, 6)),
    "joined": lambda: MarkovChain.from_weights(joined(1e-14)),
    "grid": lambda: MarkovChain.from_weights(grid(40)),
    "wells": lambda: landscape(40, 20)[0],
    "band": lambda: MarkovChain.from_weights(
        sp.diags_array([1.0, 2, 1, 3], offsets=[-3, -1, 1, 2], shape=(SIZE, SIZE))
    ),
    "pagerank": lambda: MarkovChain.from_weights(
        sp.triu(random_graph(SIZE, 6), 2), dead_ends="teleport", damping=0.85
    ),
}


@pytest.mark.parametrize("name", CHAINS)
def test_sparse_and_dense_agree_in_every_component(name):
    chain = CHAINS[name]()
    dense, values = MarkovChain(chain.power(1)), np.sin(np.arange(SIZE) / 500)
    close(chain.stationary(), dense.stationary())
    close(chain.hitting_time([3, 700]), dense.hitting_time([3, 700]))
    close(chain.committor(3, SIZE - 9), dense.committor(3, SIZE - 9))
    close(chain.distribution(3, 20), dense.distribution(3, 20))
    close(chain.entropy_rate(), dense.entropy_rate())
    close(chain.conductance(range(800)), dense.conductance(range(800)))
    close(chain.asymptotic_variance(values), dense.asymptotic_variance(values), 1e-7)
    close(chain.reverse().lazy().power(1), dense.reverse().lazy().matrix, 1e-9)
    assert chain.period() == dense.period() and chain.is_reversible() == dense.is_reversible()


@pytest.mark.parametrize("name", ["expander", "grid", "wells", "pagerank"])
def test_leading_eigenpairs_agree_with_dense(name):
    chain = CHAINS[name]()
    dense, (values, right, left) = MarkovChain(chain.power(1)), chain.eigenvectors(3)
    close(chain.implied_timescales(2), dense.implied_timescales(2), 1e-6)
    close(left @ right, np.eye(3), atol=1e-6)
    close(left @ dense.matrix @ right, np.diag(values), atol=1e-6)


def test_gaps_of_long_rings_and_lines():
    size = 30_000
    step, angle = sp.eye_array(size, k=1) + sp.eye_array(size, k=1 - size), 2 * math.pi / size
    close(MarkovChain.from_weights(step + step.T).lazy().spectral_gap(), math.sin(angle / 2) ** 2, 1e-8)
    close(MarkovChain(step).lazy().spectral_gap(), 2 * math.sin(angle / 4) ** 2, 1e-6)
    queue = MarkovChain(birth_death(np.full(size - 1, 0.05), np.full(size - 1, 0.5)))
    close(queue.spectral_gap(), 0.55 - 2 * math.sqrt(0.025) * math.cos(angle / 2), 1e-8)
    close(
        MarkovChain(ruin(size)).lazy().implied_timescales(2)[1],
        -1 / math.log1p(-(math.sin(math.pi / (size - 1) / 2) ** 2)),
        1e-6,
    )


def test_a_long_line_needs_memory_in_proportion():
    size = 200_000
    tracemalloc.start()
    queue = MarkovChain(birth_death(np.full(size - 1, 0.05), np.full(size - 1, 0.5)))
    close(queue.stationary(log=True), np.log(0.9) - np.arange(size) * np.log(10), 1e-12, 1e-10)
    gambler, purse = MarkovChain(ruin(size)), np.arange(1, size - 1)
    close(gambler.absorption_time(), purse * (size - 1.0 - purse))
    close(gambler.absorption_probabilities()[:, 1], purse / (size - 1))
    close(gambler.distribution(5, 2)[3:8], [0.25, 0, 0.5, 0, 0.25])
    assert gambler.stationary_all().shape == (2, size) and gambler.period(1) == 2
    assert set(np.diff(gambler.simulate(999, key=jax.random.key(0), num_steps=99)[0])) == {-1, 1}
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1000 * size
    for call in (
        queue.mean_first_passage,
        queue.mixing_time,
        queue.eigenvalues,
        queue.kemeny,
        queue.cheeger_bounds,
    ):
        with pytest.raises(MemoryError, match="dense 200,000 by 200,000"):
            call()
    with pytest.raises(ValueError, match="hours"):
        queue.distribution(0, 10**12)


def test_deep_wells_on_a_grid_get_their_weights():
    chain, logs = landscape(90, 100)
    close(chain.stationary(log=True), logs - np.logaddexp.reduce(logs), 0, 1e-9)


def test_the_tiny_gap_between_wells_does_not_depend_on_the_labels():
    chain, order = landscape(60, 35)[0], np.random.default_rng(0).permutation(3600)
    assert 0 < chain.spectral_gap() < 1e-16
    close(MarkovChain(chain.matrix[order][:, order]).spectral_gap(), chain.spectral_gap(), 1e-6)


def test_the_tiny_gap_among_three_expanders():
    """They are equally heavy, and joined in a row by links of 1 and 2: the Laplacian has 3 - √3."""
    block, bridge = random_graph(1100, 4), sp.csr_array(([1e-15], ([5], [9])), (1100, 1100))
    half = sp.block_array([[block, bridge, None], [None, block, 2 * bridge], [None, None, block]])
    close(
        MarkovChain.from_weights(half + half.T).spectral_gap(), 1e-15 * (3 - 3**0.5) / 2 / block.sum(), 1e-6
    )


def test_a_cube_is_solved_by_iteration():
    weights = grid(25, axes=3)
    close(MarkovChain.from_weights(weights).stationary(), weights.sum(1) / weights.sum())


def test_an_answer_beyond_float64_is_refused_not_guessed():
    chain, _ = landscape(90, 1500)
    with pytest.raises(ArithmeticError, match="dense matrix"):
        chain.stationary()


def test_many_closed_classes_stay_sparse():
    block = random_matrix(2)
    laws = MarkovChain(sp.block_diag([sp.csr_array(block)] * 1001)).stationary_all()
    assert laws.shape == (1001, 2002)
    close(laws.data, np.tile(MarkovChain(block).stationary(), 1001))


@given(
    st.integers(0, 10_000),
    st.integers(1, 12),
    st.sampled_from([0.8, 1]),
    st.sampled_from(["stay", "teleport"]),
)
def test_small_reducible_graphs_agree_with_dense(seed, size, damping, dead_ends):
    rng = np.random.default_rng(seed)
    weights = rng.random((size, size)) * (rng.random((size, size)) < 0.15)
    landing = None if (damping, dead_ends) == (1, "stay") else rng.multinomial(2, np.ones(size) / size) / 2
    options = {"dead_ends": dead_ends, "damping": damping, "teleport": landing}
    chain, dense = (MarkovChain.from_weights(form(weights), **options) for form in (sp.csr_array, np.array))
    assert chain.communicating_classes() == dense.communicating_classes()
    assert [chain.period(state) for state in range(size)] == [dense.period(state) for state in range(size)]
    for name in (
        "stationary_all",
        "absorption_probabilities",
        "absorption_time",
        "return_time",
        "spectral_gap",
    ):
        close(getattr(chain, name)(), getattr(dense, name)())
    close(chain.hitting_time(0), dense.hitting_time(0))
    close(chain.hitting_probability(0), dense.hitting_probability(0))


@pytest.mark.parametrize("stay", [0.001, 0.05])
def test_the_gap_of_a_torus_comes_from_either_end_of_the_spectrum(stay):
    side = 25
    ring = sp.eye_array(side, k=1) + sp.eye_array(side, k=1 - side)
    line = ring + ring.T
    chain = MarkovChain.from_weights(sp.kronsum(sp.kronsum(line, line), line)).lazy(stay)
    top, bottom = (2 + math.cos(2 * math.pi / side)) / 3, -math.cos(math.pi / side)
    close(chain.spectral_gap(), 1 - max(abs(stay + (1 - stay) * end) for end in (top, bottom)), 1e-9)


@pytest.mark.parametrize("trap", [np.eye(2), np.eye(2)[::-1], np.ones((2, 2))])
def test_the_gap_of_pagerank_is_the_chance_of_a_teleport_if_the_links_do_not_mix(trap):
    links = sp.block_diag([sp.triu(random_graph(SIZE, 6), 2), trap])
    chain = MarkovChain.from_weights(links, dead_ends="teleport", damping=0.85)
    close(chain.spectral_gap(), 1 - np.sort(abs(np.linalg.eigvals(chain.power(1))))[-2], 1e-9)


def test_the_gap_of_a_plane_torus_comes_from_the_inverse():
    ring = sp.eye_array(120, k=1) + sp.eye_array(120, k=-119)
    chain = MarkovChain.from_weights(sp.kronsum(ring + ring.T, ring + ring.T)).lazy()
    close(chain.spectral_gap(), math.sin(math.pi / 120) ** 2 / 2, 1e-9)
