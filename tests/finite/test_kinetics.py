"""Markov state models, and discretised autoregressions."""

import doctest
import importlib
import itertools

import jax
import numpy as np
import pytest
import scipy
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import jaxmc
from jaxmc import ContinuousChain, MarkovChain
from tests.finite.support import OZ, birth_death, close, quick_jit, random_matrix, ruin, scaled

KEY = jax.random.key(0)


def wells(size, count, link, seed=0, symmetric=True):
    block, weights = np.arange(size) * count // size, random_matrix(size, seed)
    weights = (weights + weights.T * symmetric) * np.where(block == block[:, None], 1, link)
    return scaled(weights), block


@given(st.integers(4, 40), st.integers(0, 1000), st.sampled_from([0.1, 1]))
def test_reactive_flux_matches_its_definition(size, seed, density):
    matrix, between = random_matrix(size, seed, density), slice(2, -1)
    law = MarkovChain(matrix).stationary()
    forward, backward = np.eye(size)[-1], 1.0 * (np.arange(size) < 2)
    for chances, rows in (forward, matrix), (backward, matrix.T * law / law[:, None]):
        chances[between] = np.linalg.solve(np.eye(size - 3) - rows[between, between], rows[between] @ chances)
    gross = (law * backward)[:, None] * matrix * forward * (1 - np.eye(size))
    rate = gross[:, -1].sum() / (law @ backward)
    expected = forward, backward, gross, np.maximum(gross - gross.T, 0), gross[:, -1].sum(), rate, 5 / rate
    for form in np.array, sp.csr_array:
        flux = MarkovChain(form(matrix), lag=5).reactive_flux([0, 1], size - 1)
        assert sp.issparse(flux.net_flux) == (form is sp.csr_array)
        for found, value in zip(flux, expected, strict=True):
            close(found.toarray() if sp.issparse(found) else found, value, 1e-9, 1e-13)


@pytest.mark.parametrize("ratio", [0.1, 1e-6])
def test_the_time_over_a_barrier_is_the_hitting_time(ratio):
    chain = MarkovChain(birth_death(np.full(39, 0.5 * ratio), np.full(39, 0.5)).toarray())
    close(chain.reactive_flux(0, 39).mean_time, chain.hitting_time(39)[0])
    continuous = ContinuousChain.from_rates(7 * chain.matrix)
    close(continuous.reactive_flux(0, 39).rate_constant, 7 / chain.hitting_time(39)[0])


def test_the_rate_has_a_derivative(float64):
    def rate(power):
        return MarkovChain.from_weights(random_matrix(4) ** power).reactive_flux(0, 3).rate

    close(quick_jit(jax.grad(rate))(1.0), (rate(1 + 1e-5) - rate(1 - 1e-5)) / 2e-5, 1e-6)


@pytest.mark.parametrize("form", [np.array, sp.csr_array])
@pytest.mark.parametrize(("link", "symmetric"), [(1e-3, True), (1e-3, False), (1e-20, True)])
@pytest.mark.parametrize("count", [2, 4])
def test_metastable_sets_find_the_wells(count, link, symmetric, form):
    matrix, block = wells(22, count, link, symmetric=symmetric)
    chain = MarkovChain(form(matrix))
    found = chain.metastable_sets(count)
    assert found.sets == [np.flatnonzero(block == each).tolist() for each in range(count)]
    close(found.memberships, np.eye(count)[block], 0, 10 * link + 1e-8)
    close(found.memberships.min(0), np.zeros(count), 0, 1e-12)
    close(matrix @ found.memberships, found.memberships @ found.coarse_matrix, 0, 1e-8)
    close(found.weights, chain.stationary() @ found.memberships)


def test_the_rates_among_sets_keep_their_digits_and_their_direction():
    rates = np.kron(np.eye(3), 1e6 * np.ones((2, 2)))
    rates[[1, 3, 5], [2, 4, 0]] = 2e-3
    cycle = np.roll(np.eye(3), 1, 1) - np.eye(3)
    close(ContinuousChain.from_rates(rates).metastable_sets(3).coarse_matrix, 1e-3 * cycle, 0, 1e-8)
    rates[[1, 3, 5], [2, 4, 0]] = 2e-12
    close(
        ContinuousChain.from_rates(rates + rates.T).metastable_sets(3).coarse_matrix,
        1e-12 * (cycle + cycle.T),
        1e-6,
    )


def test_two_sets_are_the_second_eigenvector_scaled():
    matrix = wells(9, 2, 0.2)[0]
    values, vectors = np.linalg.eig(matrix)
    second = vectors[:, np.argsort(values.real)[-2]].real
    second *= np.sign(second[0])
    close(
        MarkovChain(matrix).metastable_sets(2).memberships[:, 0],
        (second - second.min()) / np.ptp(second),
        0,
        1e-10,
    )


@pytest.mark.parametrize("seed", range(3))
def test_three_sets_are_the_crispest_triangle_around_the_states(seed):
    chain = MarkovChain(wells(12, 3, 0.1, seed)[0])
    points, law = chain.eigenvectors(3).right, chain.stationary()
    sides = -scipy.spatial.ConvexHull(points[:, 1:]).equations[:, [2, 0, 1]]
    best = 0
    for three in map(np.array, itertools.combinations(sides, 3)):
        if ((scales := np.linalg.solve(three.T, [1, 0, 0])) > 0).all():
            memberships = points @ three.T * scales
            best = max(best, (law @ memberships**2 / (law @ memberships)).mean())
    close(chain.metastable_sets(3).crispness, best, 1e-8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MarkovChain(ruin(4)).metastable_sets(2), "irreducible"),
        (lambda: MarkovChain(ruin(4)).reactive_flux(0, 3), "irreducible"),
        (lambda: MarkovChain(OZ).reactive_flux([0, 1], 1), "overlap"),
        (lambda: MarkovChain(OZ).metastable_sets(4), "only 3"),
        (lambda: MarkovChain.from_weights(np.eye(3) + 1).metastable_sets(2), "equal or conjugate"),
        (lambda: MarkovChain(np.roll(np.eye(3), 1, 1)).metastable_sets(2), "equal or conjugate"),
        (lambda: MarkovChain(OZ, lag=0), "lag must be"),
        (lambda: jaxmc.tauchen(5, 1.0, 1.0), "rho must be"),
        (lambda: jaxmc.rouwenhorst(5, 0.5, -1), "sigma must be"),
        (lambda: jaxmc.rouwenhorst(1, 0.5, 1), "at least 2"),
    ],
)
def test_bad_arguments_name_their_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("scale", [0.3, 1, 1000])
def test_on_a_tree_the_reversible_posterior_is_dirichlet(scale):
    """Every chain on a line is reversible, and the two priors are then the same."""
    counts = scale * np.array([[3.0, 1, 0], [2, 4, 5], [0, 1, 2]])
    chains = MarkovChain.posterior([0, 0], range(3), key=KEY, prior=counts, reversible=True, num_draws=4000)
    counts[0, 0] += 1
    for row, column in (0, 1), (1, 0), (1, 1), (2, 1):
        law = stats.beta(counts[row, column], counts[row].sum() - counts[row, column])
        assert stats.kstest(chains.matrix[:, row, column], law.cdf).pvalue > 1e-4


def test_on_a_loop_the_reversible_posterior_matches_importance_sampling():
    counts, rng = np.array([[1.0, 4, 1], [1, 2, 3], [3, 1, 0]]), np.random.default_rng(0)
    prior = counts - np.diag([1, 0, 0])
    draws = MarkovChain.posterior(
        [0, 0], range(3), key=KEY, prior=prior, reversible=True, num_draws=8000
    ).matrix
    close(draws[:, 0, 1] * draws[:, 1, 2] * draws[:, 2, 0], draws[:, 1, 0] * draws[:, 2, 1] * draws[:, 0, 2])
    # Independent exponential flows have density exp(-sum), and the prior is 1 / flow for each.
    flows = np.triu(rng.exponential(size=(300_000, 3, 3))) * (counts > 0)
    flows[:, 2, 2] = 0
    both = flows + np.triu(flows, 1).mT
    shares = flows[:, np.triu(counts) > 0] / flows.sum((1, 2))[:, None]
    weights = (scaled(both) ** counts).prod((1, 2)) / shares.prod(1)
    close(draws.mean(0), np.average(scaled(both), 0, weights), 0, 0.01)


@pytest.mark.parametrize(("size", "rho"), [(2, 0.3), (7, -0.6), (40, 0.99)])
def test_rouwenhorst_has_the_moments_of_the_process(size, rho):
    values, chain = jaxmc.rouwenhorst(size, rho, 0.2, mu=1.5)
    close(chain.stationary(), stats.binom(size - 1, 0.5).pmf(np.arange(size)))
    close(chain.matrix @ values, 1.5 + rho * values)
    close((chain.matrix * (values - (1.5 + rho * values)[:, None]) ** 2).sum(1), np.full(size, 0.04))


@pytest.mark.parametrize(("size", "rho"), [(2, 0.3), (7, -0.6), (20, 0.98)])
def test_tauchen_is_accurate_in_both_tails(size, rho):
    values, chain = jaxmc.tauchen(size, rho, 0.2, mu=1.5)
    close(values[[0, -1]], 1.5 / (1 - rho) + np.array([-0.6, 0.6]) / (1 - rho**2) ** 0.5)
    edges, step = (
        np.r_[-np.inf, (values[1:] + values[:-1]) / 2, np.inf],
        stats.norm(1.5 + rho * values[:, None], 0.2),
    )
    close(
        chain.matrix,
        np.where(step.cdf(edges[1:]) < 0.5, np.diff(step.cdf(edges)), -np.diff(step.sf(edges))),
        1e-9,
    )


@pytest.mark.parametrize("method", [jaxmc.tauchen, jaxmc.rouwenhorst])
def test_discretisations_have_batches_and_derivatives(method, float64):
    def matrix(rho):
        return method(5, rho, 0.5).chain.matrix

    values, slopes = quick_jit(jax.vmap(lambda rho: (matrix(rho), jax.jacrev(matrix)(rho))))(
        np.array([0.7, 1.5])
    )
    close(values[0], matrix(0.7))
    close(slopes[0], (matrix(0.7 + 1e-6) - matrix(0.7 - 1e-6)) / 2e-6, 1e-6, 1e-9)
    assert np.isnan(values[1]).all()


@pytest.mark.parametrize("name", ["autoregression", "continuous", "fitting", "flux", "metastable"])
def test_the_examples_in_docstrings(name):
    module = importlib.import_module(f"jaxmc.finite.{name}")
    failed, attempted = doctest.testmod(module, extraglobs={"jax": jax, "jaxmc": jaxmc})
    assert attempted and not failed
