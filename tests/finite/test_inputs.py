"""The ways in and out, and what bad input is told."""

import pickle

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import jaxmc
from jaxmc import MarkovChain
from tests.finite.support import OZ, WEATHER, close, random_matrix

KEY = jax.random.key(0)
both_forms = pytest.mark.parametrize("form", [np.array, sp.csr_matrix])


@both_forms
@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        ([[1, 0, 0], [0.2, 0.3, 0.6], [0, 0, 1]], r"Row 1 .* sums to 1\.1,"),
        ([[0.9, 0.5], [0.1, 0.5]], r"columns do: use MarkovChain\(matrix.T\)"),
        ([[90, 10], [33.3, 66.7]], "percentages: use MarkovChain.from_weights"),
        ([[9, 1], [3, 4]], "counts: use MarkovChain.from_weights"),
        ([[0.5, 0.5], [0, 0]], "Row 1 .* dead end"),
        ([[0.5, 0.498], [0.5, 0.5]], "sums to 0.998"),
        ([[0.9995, 1e-12], [0.5, 0.5]], "sums to 0.9995"),
        ([[1.5, -0.5], [0.5, 0.5]], r"matrix\[0, 1\] is -0.5"),
        ([[0.5, 0.5], [np.nan, 1]], r"matrix\[1, 0\] is nan"),
        ([[0.5, 0.5], [np.inf, 1]], r"matrix\[1, 0\] is inf"),
        ([[0.5, 0.5]], r"square .* \(1, 2\)"),
    ],
)
def test_a_bad_matrix_is_told_its_fault(matrix, message, form):
    with pytest.raises(ValueError, match=message):
        MarkovChain(form(matrix))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: MarkovChain([[1], [0.5, 0.5]]), ValueError, "equal length"),
        (lambda: MarkovChain([["a"]]), TypeError, "real numbers"),
        (lambda: MarkovChain(np.eye(2) + 0j), TypeError, "real numbers"),
        (lambda: MarkovChain(np.ones((3, 1, 1))), ValueError, "jax.vmap"),
        (lambda: MarkovChain(OZ, "ab"), ValueError, "2 labels"),
        (lambda: MarkovChain(OZ, "aba"), ValueError, "'a' appears more than once"),
        (lambda: MarkovChain(OZ, {1, 2, 3}), TypeError, "is a set"),
        (lambda: MarkovChain(OZ, WEATHER).hitting_time("fog"), ValueError, "'fog' is not a state"),
        (lambda: MarkovChain(OZ).hitting_time(-1), ValueError, "-1 is not a state"),
        (lambda: MarkovChain(OZ).hitting_time([]), ValueError, "at least one state"),
        (lambda: MarkovChain(OZ, [5, 6, 7]).hitting_time(0), ValueError, "0 is not a state"),
        (lambda: MarkovChain(OZ).committor([0, 1], [1]), ValueError, "overlap"),
        (lambda: MarkovChain(OZ).distribution([0.5, 0.2, 0.2], 1), ValueError, "sums to 0.9"),
        (lambda: MarkovChain(OZ).distribution([0.5, 0.5], 1), ValueError, "each of 3 states"),
        (lambda: MarkovChain(OZ).distribution(0, -1), ValueError, "num_steps"),
        (lambda: MarkovChain(OZ).power(1.5), TypeError, "num_steps"),
        (lambda: MarkovChain(OZ).mixing_time(0), ValueError, "eps"),
        (lambda: MarkovChain(OZ).eigenvalues(4), ValueError, "only 3"),
        (lambda: MarkovChain(OZ).conductance([0, 1, 2]), ValueError, "some mass"),
        (lambda: MarkovChain(OZ).asymptotic_variance({0: 1}), ValueError, "no value for state 1"),
        (lambda: MarkovChain(OZ).simulate(3, key=KEY, num_steps=1), ValueError, "not a state"),
        (lambda: MarkovChain(OZ).simulate(0, key=KEY, num_steps=10**13), MemoryError, "GB"),
        (lambda: MarkovChain.from_graph([("a", "b")]), ValueError, "'b' is a dead end.*'stay'.*'teleport'"),
        (lambda: MarkovChain.from_graph([(0, 0, 2), (0, 0, -1)]), ValueError, r"edge \[0, 0\] is -1"),
        (lambda: MarkovChain.from_graph([(0, 1, 2, 3)]), ValueError, "An edge must be"),
        (lambda: MarkovChain.from_graph([]), ValueError, "no states"),
        (lambda: MarkovChain.from_graph(sp.eye_array(2)), TypeError, "from_weights"),
        (lambda: MarkovChain.from_weights(OZ, dead_ends="skip"), ValueError, "dead_ends must be"),
        (lambda: MarkovChain.from_weights(OZ, teleport=0), ValueError, "no effect"),
        (lambda: MarkovChain.metropolis([1, -1, 1], OZ), ValueError, "not negative"),
        (lambda: jaxmc.total_variation([1, 0], [1, 0, 0]), ValueError, "equally long"),
        (lambda: jaxmc.total_variation([3, 1], [1, 0]), ValueError, "sums to 4"),
        (lambda: jaxmc.sample(jnp.sum, 0, key=KEY, kernel=MarkovChain(OZ)), TypeError, "simulate"),
    ],
)
def test_bad_arguments_name_their_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


@both_forms
@pytest.mark.parametrize(
    "matrix",
    [
        np.full((10, 10), 0.1),
        np.full((3, 3), 0.333),
        np.full((3, 3), 0.333, np.float32),
        np.full((6, 6), 0.167),
        random_matrix(50).astype(np.float32),
        np.array([[0.9, 0.1, 1 - 0.9 - 0.1]] * 3),
    ],
)
def test_rounding_is_accepted_and_removed(matrix, form):
    chain = MarkovChain(form(matrix))
    close(chain.matrix.sum(1), np.ones(len(matrix)), 1e-15)
    assert chain.matrix.min() >= 0
    paths = chain.simulate(0, key=KEY, num_steps=100, num_chains=1000)
    assert set(np.unique(paths)) == set(np.flatnonzero(matrix[0] > 0))


def test_a_table_is_aligned_by_label():
    table = pd.DataFrame(OZ, WEATHER, WEATHER)
    chain = MarkovChain(table[["snow", "rain", "nice"]])
    assert chain.states == tuple(WEATHER)
    close(chain.matrix, OZ)
    close(MarkovChain(table, ["nice", "snow", "rain"]).stationary(), [0.2, 0.4, 0.4])
    close(MarkovChain(pd.DataFrame(OZ)[[2, 0, 1]], WEATHER).matrix, OZ)
    assert MarkovChain(pd.DataFrame(OZ, columns=WEATHER)).states == tuple(WEATHER)
    close(chain.distribution(pd.Series({"snow": 0.25, "rain": 0.75}), 0), [0.75, 0, 0.25])
    with pytest.raises(ValueError, match="'fog'"):
        MarkovChain(table.rename(columns={"snow": "fog"}))


@pytest.mark.parametrize("states", [WEATHER, [2, 0, 1], [(0, 0), (0, 1), (1, 0)], ["a", 1.5, (2,)]])
def test_labels_work_wherever_a_state_is_asked_for(states):
    plain, chain, (a, b, c) = MarkovChain(OZ), MarkovChain(OZ, states), states
    close(chain.hitting_time(a), plain.hitting_time(0))
    close(chain.hitting_time([a, c]), plain.hitting_time(np.array([True, False, True])))
    close(chain.committor(a, {c}), plain.committor(0, 2))
    close(chain.distribution(b, 2), plain.distribution(1, 2))
    close(chain.distribution({c: 0.5, b: 0.5}, 1), plain.distribution([0, 0.5, 0.5], 1))
    close(chain.log_likelihood([a, b, c]), np.log(0.25 * 0.5))
    close(chain.conductance(b), 1.0)
    assert chain.period(b) == 1 and chain.communicating_classes() == [states]
    path = chain.simulate(b, key=KEY, num_steps=9)
    assert np.array_equal(path, plain.simulate(1, key=KEY, num_steps=9))
    assert list(chain.label(path)[0]) == [states[index] for index in path[0].tolist()]


def test_a_chain_keeps_its_own_copy_and_survives_pickling():
    matrix = np.array(OZ)
    chain = MarkovChain(matrix, WEATHER)
    matrix[0] = 1, 0, 0
    chain.stationary()[0] = chain.eigenvalues()[0] = 9
    for copy in chain, pickle.loads(pickle.dumps(chain)):
        close(copy.stationary(), [0.4, 0.2, 0.4])
        close(copy.eigenvalues(), [1, 0.25, -0.25])
    assert "'snow'" in repr(chain) and chain.replace(states="abc").states == ("a", "b", "c")


@pytest.mark.parametrize("sparse", [False, True])
def test_edges_in_any_form_give_one_chain(sparse):
    edges = [(10, 20, 1.0), (20, 10, 1.0), (20, 30, 1.0), (20, 30, 2.0), (30, 10, 5.0)]
    graph = nx.MultiDiGraph()
    graph.add_weighted_edges_from(edges)
    for source in edges, iter(edges), np.array(edges), pd.DataFrame(edges), graph:
        chain = MarkovChain.from_graph(source, sparse=sparse)
        assert chain.states == (10, 20, 30) and sp.issparse(chain.matrix) == sparse
        assert chain.to_edges() == [(10, 20, 1), (20, 10, 0.25), (20, 30, 0.75), (30, 10, 1)]
    close(MarkovChain.from_graph(chain.to_graph()).matrix, chain.power(1))


def test_an_undirected_graph_is_walked_both_ways():
    graph = nx.karate_club_graph()
    degrees = np.array([degree for _, degree in graph.degree])
    close(MarkovChain.from_graph(graph, weight=None).stationary(), degrees / degrees.sum())


@pytest.mark.parametrize("sparse", [False, True])
def test_dead_ends_stay_or_teleport_as_in_pagerank(sparse):
    graph = nx.gnp_random_graph(60, 0.03, seed=1, directed=True)
    dead = [node for node, degree in graph.out_degree if degree == 0]
    assert MarkovChain.from_graph(graph, dead_ends="stay", sparse=sparse).absorbing_states() == dead != []
    for landing in None, {3: 0.25, 7: 0.75}:
        chain = MarkovChain.from_graph(
            graph, dead_ends="teleport", damping=0.85, teleport=landing, sparse=sparse
        )
        expected = nx.pagerank(graph, personalization=landing, tol=1e-15, max_iter=1000)
        close(chain.stationary(), list(expected.values()), atol=1e-12)
