"""Every public feature beside a peer, or a limit where it has none: python benchmarks/features.py [name ...]

A name chooses the rows whose title, or whose group (finite, kinetics, continuous, traced, direct,
diagnostics, kernels, search, result, plot), contains it. All is in float64, and a finite chain is built from
its bare matrix in each call, so jaxmc's checks of its input count. Rows share one process, so a first call
compiles only what is new to it.
Peak memory is the rise in resident memory over the first call, which needs Linux.
"""

import ctypes
import functools
import itertools
import re
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import arviz as az
import blackjax
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import networkx as nx
import numpy as np
import pandas as pd
import quantecon as qe
import scipy
from arviz_stats.base import array_stats
from deeptime.markov import msm, pcca, reactive_flux
from deeptime.markov.tools import analysis, estimation
from numpyro.distributions import biject_to, constraints
from timing import best_of, print_row, timed

import jaxmc
from jaxmc import ContinuousChain, MarkovChain, plot

jax.config.update("jax_enable_x64", True)
plt.switch_backend("Agg")
KEY, CHAINS, STEPS, FOLDER = jax.random.key(0), 256, 100, tempfile.TemporaryDirectory()

ELSEWHERE = {
    "race.py": "sample",
    "many_fits.py": "warmup Adapter Phase",
    "calibration.py": "sample_each",
    "models.py": "sample_numpyro sample_pymc",
    "steps.py": "run RandomWalk MALA HMC",
    "kernels.py": "NUTS Microcanonical Barker Slice EllipticalSlice Stretch SGLD Gibbs Categorical BitFlip "
    "Posterior DiagonalMetric",
    "diagnostics.py": "ess rhat",
    "gradients.py": "expectation log_normaliser expectation_after evidence_bound AnnealingPath Estimate",
    "no work of their own": "AccuracyWarning SamplingWarning StorageError Constraint Kernel Info State Trace "
    "Result Result.converged Result.has_target Result.precision matrix states num_states lag "
    "left_out static",
}
"""The public names that have no row here. `main` refuses to run if any other has none."""

ROWS = []


def rows(group, *table):
    """Each row is (names, (input, *sizes), our call, peer, its call). An input's docstring is its label.

    The first name is the one that is timed, and the others share its code.
    """
    ROWS.extend((group, *row) for row in table)


def rng():
    return np.random.default_rng(0)


def scaled(weights):
    return weights / weights.sum(-1, keepdims=True)


def dense(size):
    """{:,} states"""
    return scaled(rng().random((size, size)))


def blocks(size):
    """{:,} states, in blocks joined at 1e-12"""
    block = np.arange(size) * 10 // size
    return scaled(dense(size) * np.where(block[:, None] == block, 1, 1e-12))


def reversible(size):
    """{:,} states, reversible"""
    return scaled(dense(size) + dense(size).T)


def absorbing(size):
    """{:,} states, two absorbing"""
    return np.vstack([np.eye(2, size), dense(size)[2:]])


def ring(size):
    """a lazy ring of {:,}"""
    return scaled(np.eye(size) + np.roll(np.eye(size), 1, 0) + np.roll(np.eye(size), -1, 0))


def batch(size):
    """{0[0]:,} chains of {0[1]} states"""
    return scaled(rng().random((*size, size[1])))


def edges(size):
    """{:,} edges"""
    return np.column_stack([np.arange(size) // 10, rng().integers(size // 10, size=size)])


def path(size):
    """{0[0]:,} steps on {0[1]} states"""
    chain = MarkovChain.from_weights(rng().random((size[1], size[1])) ** 30 + 1 / size[1] ** 2)
    return np.asarray(chain.simulate(0, key=KEY, num_steps=size[0]))[0]


def words(size):
    """{:,} labels"""
    return rng().choice(list("abc"), size).tolist()


def walks(size):
    """{0[0]:,} x {0[1]:,} steps on 100 states"""
    return dense(100), *size


def of(method, *args, **options):
    return lambda p: getattr(MarkovChain(p), method)(*args, **options)


def law(p):
    """The stationary law by one LU solve."""
    return np.linalg.solve(np.eye(len(p)) - p.T + 1, np.ones(len(p)))


def absorbed(p, right):
    return np.linalg.solve(np.eye(len(p) - 2) - p[2:, 2:], right)


def fundamental(p):
    return np.linalg.inv(np.eye(len(p)) - p + law(p))


def metropolis(p):
    accepted = np.minimum(p, p.T * p[0] / p[0][:, None])
    return accepted + np.diag(1 - accepted.sum(1))


def stepped(laws, p, steps):
    return itertools.accumulate([p] * steps, np.matmul, initial=laws)


def distances(p):
    limit = law(p)
    return [abs(laws - limit).sum(1).max() / 2 for laws in stepped(np.eye(len(p)), p, 20)]


def squarings(p):
    limit = law(p)
    while abs(p - limit).sum(1).max() > 0.5:
        p = p @ p


def counts(x, lag=1):
    return estimation.count_matrix(x, lag, sparse_return=False)


def chapman_kolmogorov(x):
    """The same 19 replicates, with no test made of them."""
    fitted = msm.MarkovStateModel(scaled(counts(x)))
    return [[counts(y, k) for k in range(1, 6)] for y in (fitted.simulate(len(x), 0) for _ in range(19))]


def adjacency(pairs):
    table = scipy.sparse.csr_array((np.ones(len(pairs)), pairs.T), (len(pairs) // 10,) * 2)
    return table / table.sum(1)[:, None]


def quantecon_paths(job):
    return qe.MarkovChain(job[0]).simulate_indices(job[2], init=0, num_reps=job[1])


ABC, BIG, MID = MarkovChain(dense(3), "abc"), (dense, 20, 2000), (dense, 20, 500)
PATHS, ENDS, SYMMETRIC = (path, (1000, 5), (10**6, 200)), (absorbing, 20, 1000), (reversible, 20, 1000)
# fmt: off
rows(
    "finite",
    ("MarkovChain, replace, from_weights", BIG, MarkovChain, "quantecon", qe.MarkovChain),
    ("from_graph", (edges, 200, 10**6), partial(MarkovChain.from_graph, sparse=True), "SciPy", adjacency),
    ("to_graph, to_edges", (dense, 20, 200), lambda p: len(MarkovChain(p).to_graph()),
     "networkx", lambda p: len(nx.DiGraph(p))),
    ("index, label", (words, 100, 10**5), lambda x: ABC.label(ABC.index(x)),
     "NumPy", lambda x: np.array(ABC.states)[np.searchsorted(ABC.states, x)]),
    ("closed_classes, communicating_classes, transient_classes, transient_states, absorbing_states", ENDS,
     of("closed_classes"), "quantecon", lambda p: qe.MarkovChain(p).recurrent_classes),
    ("period, is_irreducible, is_aperiodic, is_ergodic", (ring, 20, 2000), of("period"),
     "quantecon", lambda p: qe.MarkovChain(p).period),
    ("is_reversible", SYMMETRIC, of("is_reversible"), "deeptime", analysis.is_reversible),
    ("balance_failures", MID, of("balance_failures"),
     "NumPy", lambda p: np.argsort((flow := law(p)[:, None] * p).T - flow, None)[:100]),
    ("reverse", BIG, of("reverse"), "NumPy", lambda p: p.T * (mass := law(p)) / mass[:, None]),
    ("lazy", BIG, of("lazy"), "NumPy", lambda p: (p + np.eye(len(p))) / 2),
    ("metropolis", BIG, lambda p: MarkovChain.metropolis(p[0], p), "NumPy", metropolis),
    ("stationary, return_time", (dense, 20, 200, 2000), of("stationary"), "quantecon", qe.gth_solve),
    ("stationary", (blocks, 20, 1000), of("stationary"), "quantecon", qe.gth_solve),
    ("stationary_all", ENDS, of("stationary_all"),
     "quantecon", lambda p: qe.MarkovChain(p).stationary_distributions),
    ("entropy_rate", BIG, of("entropy_rate"), "SciPy", lambda p: law(p) @ scipy.special.entr(p).sum(1)),
    ("asymptotic_variance", BIG, lambda p: MarkovChain(p).asymptotic_variance(p[0]),
     "limit: two LU solves", lambda p: (law(p), law(p.T))),
    ("power, distance", MID, of("power", 1000), "NumPy", lambda p: np.linalg.matrix_power(p, 1000)),
    ("distribution", BIG, of("distribution", 0, 100), "NumPy", lambda p: list(stepped(p[0], p, 99))[-1]),
    ("distance_curve", MID, of("distance_curve", 20), "NumPy", distances),
    ("mixing_time", (ring, 20, 500), of("mixing_time"), "limit: squaring until mixed", squarings),
    ("total_variation", BIG, lambda p: jaxmc.total_variation(p, p[0]),
     "NumPy", lambda p: abs(p - p[0]).sum(1) / 2),
    ("eigenvalues, implied_timescales", (dense, 20, 200, 700), of("eigenvalues"),
     "deeptime", analysis.eigenvalues),
    ("eigenvalues", SYMMETRIC, of("eigenvalues"), "deeptime", partial(analysis.eigenvalues, reversible=True)),
    ("eigenvectors", MID, of("eigenvectors"), "deeptime", analysis.rdl_decomposition),
    ("spectral_gap, relaxation_time", MID, of("spectral_gap"),
     "deeptime", partial(analysis.eigenvalues, k=2)),
    ("perron_frobenius, spectral_radius", MID, lambda p: MarkovChain(p).perron_frobenius(range(1, len(p))),
     "SciPy", lambda p: scipy.linalg.eig(p[1:, 1:], left=True)),
    ("gershgorin", BIG, of("gershgorin"), "NumPy", lambda p: p.sum(1) - p.diagonal()),
    ("mixing_time_bounds", SYMMETRIC, of("mixing_time_bounds"), "limit: eigvalsh", np.linalg.eigvalsh),
    ("conductance", BIG, of("conductance", [0, 1]), "limit: one LU solve", law),
    ("cheeger_bounds, bottleneck", MID, of("cheeger_bounds"), "limit: eigh", np.linalg.eigh),
    ("hitting_time, absorption_time", (dense, 20, 200, 2000), of("hitting_time", 0),
     "deeptime", lambda p: analysis.mfpt(p, 0)),
    ("committor, hitting_probability", BIG, of("committor", [0], [1]),
     "deeptime", lambda p: analysis.committor(p, [0], [1])),
    ("absorption_probabilities", ENDS, of("absorption_probabilities"),
     "NumPy", lambda p: absorbed(p, p[2:, :2])),
    ("mean_first_passage", (dense, 20, 300), of("mean_first_passage"),
     "deeptime", lambda p: [analysis.mfpt(p, j) for j in range(len(p))]),
    ("fundamental_matrix, kemeny, expected_visits", (dense, 20, 1000), of("fundamental_matrix"),
     "NumPy", fundamental),
    ("simulate", (walks, (1, 1000), (4096, 1000), (1, 4 * 10**6)),
     lambda job: MarkovChain(job[0]).simulate(0, key=KEY, num_chains=job[1], num_steps=job[2]),
     "quantecon", quantecon_paths),
    ("run of a chain, prepare, init, evaluate, step", (walks, (1, 1000), (4096, 1000)),
     lambda job: jaxmc.run(MarkovChain(job[0]), np.zeros(job[1], int), key=KEY, num_steps=job[2]),
     "quantecon", quantecon_paths),
    ("log_likelihood", PATHS, lambda x: MarkovChain(dense(200)).log_likelihood(x),
     "NumPy", lambda x: np.log(dense(200)[x[:-1], x[1:]]).sum()),
    ("fit", PATHS, MarkovChain.fit, "deeptime", lambda x: estimation.transition_matrix(counts(x))),
    ("fit, if reversible", PATHS, partial(MarkovChain.fit, reversible=True),
     "deeptime", lambda x: estimation.transition_matrix(counts(x), reversible=True)),
    ("posterior", PATHS, partial(MarkovChain.posterior, key=KEY, num_draws=100, prior=1),
     "NumPy", lambda x: [rng().dirichlet(row + 1, 100) for row in counts(x)]),
    ("chapman_kolmogorov", (path, (1000, 5), (10**5, 20)),
     partial(jaxmc.chapman_kolmogorov, key=KEY, num_replicates=19), "deeptime", chapman_kolmogorov),
)
# fmt: on


def wells(size):
    """{:,} states, reversible, in four wells"""
    well = np.arange(size) * 4 // size
    return scaled((dense(size) + dense(size).T) * np.where(well[:, None] == well, 1, 0.01))


def stray(size):
    """{0[0]:,} steps on {0[1]} states in four wells, and a stray one"""
    return np.append(MarkovChain(wells(size[1])).simulate(0, key=KEY, num_steps=size[0]), size[1])


def long_table(size):
    """{:,} rows in long form"""
    states = rng().choice(list("abcde"), size)
    return pd.DataFrame({"id": np.arange(size) % (size // 10), "state": states})


def shifted_crosstab(table):
    return pd.crosstab(table.state, table.groupby("id").state.shift(-1), normalize="index")


def grid(size):
    """{:,} states"""
    return size


def lattice(size):
    """a lazy walk on {0[0]} ^ {0[1]} states"""
    line = scipy.sparse.diags_array([1.0, 1.0], offsets=[-1, 1], shape=(size[0], size[0]))
    return MarkovChain.from_weights(functools.reduce(scipy.sparse.kronsum, [line] * size[1])).lazy().matrix


def symmetric_gap(p, **options):
    return 1 - scipy.sparse.linalg.eigsh(p.sqrt().multiply(p.sqrt().T), 2, **options)[0].min()


def largest_set(x):
    return estimation.transition_matrix(estimation.largest_connected_submatrix(counts(x)), reversible=True)


# fmt: off
rows(
    "kinetics",
    ("fit of groups", (long_table, 1000, 10**6), lambda table: MarkovChain.fit(table.groupby("id").state),
     "pandas", shifted_crosstab),
    ("fit, of the largest set", (stray, (1000, 8), (10**6, 200)),
     partial(MarkovChain.fit, reversible=True, connected="largest"), "deeptime", largest_set),
    ("posterior, if reversible", (path, (1000, 5), (10**6, 100)),
     partial(MarkovChain.posterior, key=KEY, num_draws=100, reversible=True),
     "deeptime", lambda x: estimation.sample_tmatrix(counts(x), 100, reversible=True)),
    ("metastable_sets", (wells, 20, 1000), of("metastable_sets", 4), "deeptime", lambda p: pcca(p, 4)),
    ("reactive_flux", BIG, of("reactive_flux", 0, 1), "deeptime", lambda p: reactive_flux(p, [0], [1])),
    ("tauchen", (grid, 9, 2000), lambda n: jaxmc.tauchen(n, 0.9, 0.1),
     "quantecon", lambda n: qe.tauchen(n, 0.9, 0.1)),
    ("rouwenhorst", (grid, 9, 500), lambda n: jaxmc.rouwenhorst(n, 0.9, 0.1),
     "quantecon", lambda n: qe.rouwenhorst(n, 0.9, 0.1)),
    ("spectral_gap, if sparse", (lattice, (50, 3)), of("spectral_gap"), "SciPy's eigsh", symmetric_gap),
    ("spectral_gap, if sparse", (lattice, (400, 2)), of("spectral_gap"),
     "SciPy's eigsh, inverted", partial(symmetric_gap, sigma=1 + 1e-9)),
)
# fmt: on


def generator(size):
    """{:,} states"""
    return dense(size) - np.eye(size)


def network(size):
    """{:,} states, sparse"""
    return scipy.sparse.csr_array(adjacency(edges(10 * size)) - scipy.sparse.eye_array(size))


def events(size):
    """{:,} events on 100 states"""
    paths = ContinuousChain(generator(100)).simulate(0, key=KEY, num_jumps=size)
    return paths.states[0], paths.times[0]


def visits(size):
    """{0[0]:,} subjects seen 20 times, {0[1]} states"""
    times = rng().exponential(0.5, 20).cumsum()
    paths = ContinuousChain(generator(size[1])).simulate(0, key=KEY, duration=times[-1], num_chains=size[0])
    return paths.at(times), times


def in_time(method, *args, **options):
    return lambda q: getattr(ContinuousChain(q), method)(*args, **options)


def gillespie(q):
    exits = -q.diagonal()
    states = quantecon_paths((q / exits[:, None] + np.eye(len(q)), 4096, 1001))
    return states, (rng().standard_exponential(states.shape) / exits[states]).cumsum(1)


def jumps_over_waits(job):
    return counts(job[0]) / np.bincount(job[0][:-1], np.diff(job[1]))[:, None]


def by_expm(job):
    """L-BFGS on the same likelihood, with one exponential and one Frechet derivative for each interval."""
    (seen, times), size = job, job[0].max() + 1
    tables = [np.bincount(a * size + b, minlength=size**2) for a, b in itertools.pairwise(seen.T)]

    def loss(rates):
        q, value, slope = rates.reshape(size, size) * (1 - np.eye(size)), 0, 0
        q -= np.diag(q.sum(1))
        for table, span in zip(np.reshape(tables, (-1, size, size)), np.diff(times), strict=True):
            p = scipy.linalg.expm(q * span)
            value -= (table * np.log(p)).sum()
            slope -= span * scipy.linalg.expm_frechet(q.T * span, table / p, compute_expm=False)
        return value, (slope - slope.diagonal()[:, None]).ravel()

    options = {"jac": True, "method": "L-BFGS-B", "bounds": [(1e-9, None)] * size**2, "tol": 1e-14}
    return scipy.optimize.minimize(loss, np.full(size**2, 1 / size), **options).x


RATES = generator, 20, 2000
# fmt: off
rows(
    "continuous",
    ("ContinuousChain.stationary, ContinuousChain", RATES, in_time("stationary"), "quantecon", qe.gth_solve),
    ("ContinuousChain.hitting_time", RATES, in_time("hitting_time", 0),
     "limit: one LU solve", lambda q: np.linalg.solve(-q[1:, 1:], np.ones(len(q) - 1))),
    ("ContinuousChain.at(1)", (generator, 20, 1000), in_time("at", 1), "SciPy", scipy.linalg.expm),
    ("ContinuousChain.at(10,000)", (generator, 20, 1000), in_time("at", 1e4),
     "SciPy", lambda q: scipy.linalg.expm(1e4 * q)),
    ("ContinuousChain.distribution", (network, 100, 10**5), in_time("distribution", 0, 100),
     "SciPy", lambda q: scipy.sparse.linalg.expm_multiply(100 * q.T, np.eye(1, q.shape[0])[0])),
    ("ContinuousChain.simulate, 4,096 x 1,000 jumps", (generator, 100),
     in_time("simulate", 0, key=KEY, num_jumps=1000, num_chains=4096), "quantecon", gillespie),
    ("ContinuousChain.fit", (events, 1000, 10**6), lambda job: ContinuousChain.fit(*job),
     "limit: the bare counts and waits", jumps_over_waits),
    ("ContinuousChain.fit_panel", (visits, (100, 3), (10_000, 20)),
     lambda job: ContinuousChain.fit_panel(*job), "SciPy", by_expm),
)
# fmt: on


def slope(function):
    return jax.jit(jax.grad(lambda p: function(p).ravel()[-1]))


def entry(function):
    return jax.jit(lambda p: function(p).ravel()[-1])


GRAD, BATCHES = (dense, 5, 100, 500), (batch, (12_000, 9), (4000, 20), (1000, 50), (250, 100), (60, 200))
# fmt: off
rows(
    "traced",
    ("vmap of stationary", BATCHES, jax.jit(jax.vmap(of("stationary"))),
     "quantecon", lambda many: np.array([qe.gth_solve(p) for p in many])),
    ("vmap of hitting_time", (batch, (12_000, 9), (1000, 50)), jax.jit(jax.vmap(of("hitting_time", [0, 1]))),
     "NumPy", lambda p: np.linalg.solve(np.eye(p.shape[1] - 2) - p[:, 2:, 2:], np.ones(p.shape[1] - 2))),
    ("vmap of grad of stationary", (batch, (12_000, 9), (1000, 50)),
     jax.jit(jax.vmap(slope(of("stationary")))), "limit: its value", jax.jit(jax.vmap(of("stationary")))),
    ("grad of stationary", GRAD, slope(of("stationary")), "limit: its value", entry(of("stationary"))),
    ("grad of hitting_time", GRAD, slope(of("hitting_time", [0, 1])),
     "limit: its value", entry(of("hitting_time", [0, 1]))),
    ("grad of spectral_gap", (dense, 5, 100), slope(of("spectral_gap")),
     "JAX's eigvals", slope(lambda p: jnp.sort(abs(jnp.linalg.eigvals(p)))[-2])),
    ("jit of cheeger_bounds", (dense, 20), jax.jit(of("cheeger_bounds")),
     "limit: eigh", jax.jit(jnp.linalg.eigh)),
)
# fmt: on


def number(size):
    """{:,} draws"""
    return size


def values(size):
    """{:,} draws"""
    return rng().normal(size=size)


def draws(size):
    """{0[0]} x {0[1]:,} x {0[2]} draws"""
    return scipy.signal.lfilter([1], [1, -0.7], rng().normal(size=size), axis=1)


def normal(x):
    return -0.5 * (x**2).sum()


def noisy(key, x):
    return x + jax.random.normal(key, x.shape)


def log_ratios(count):
    x = rng().standard_cauchy(count)
    return x, np.log(np.pi * (1 + x**2)) - x**2 / 2


def rejection(count):
    x, logs = log_ratios(int(1.53 * count))
    return x[np.log(rng().random(len(x))) < logs - 1.34]


def arviz(function, **options):
    return lambda x: function(az.from_dict({"posterior": {"x": x}}), **options)


CAUCHY, COUNTS = (jax.random.cauchy, jax.scipy.stats.cauchy.logpdf), (number, 1000, 10**6)
VALUES, DRAWS = (values, 1000, 10**6), (draws, (4, 500, 2), (64, 500, 50))
# fmt: off
rows(
    "direct",
    ("monte_carlo", COUNTS, lambda n: jaxmc.monte_carlo(jnp.square, jax.random.normal, key=KEY, num_draws=n),
     "NumPy", lambda n: ((x := values(n) ** 2).mean(), x.std())),
    ("rejection_sample", COUNTS,
     lambda n: jaxmc.rejection_sample(normal, *CAUCHY, 1.34, key=KEY, num_draws=n), "NumPy", rejection),
    ("importance_sample", COUNTS, lambda n: jaxmc.importance_sample(normal, *CAUCHY, key=KEY, num_draws=n),
     "ArviZ", lambda n: array_stats.psislw(-log_ratios(n)[1])),
    ("pareto_smooth", VALUES, jaxmc.pareto_smooth, "ArviZ", array_stats.psislw),
    ("resample", VALUES, lambda x: jaxmc.resample(x, key=KEY, log_weights=x),
     "NumPy", lambda x: rng().choice(x, len(x), p=scaled(np.exp(x)))),
    ("resample, unweighted", VALUES, partial(jaxmc.resample, key=KEY),
     "NumPy", lambda x: rng().choice(x, len(x))),
    ("thin", DRAWS, jaxmc.thin, "ArviZ",
     lambda x: (arviz(az.ess)(x), arviz(az.ess, method="tail", prob=(0.05, 0.95))(x))),
    ("predict", DRAWS, partial(jaxmc.predict, noisy, key=KEY), "NumPy", lambda x: rng().normal(x)),
)
rows(
    "diagnostics",
    ("mcse", DRAWS, jaxmc.mcse, "ArviZ", arviz(az.mcse)),
    ("nested_rhat", DRAWS, lambda x: jaxmc.nested_rhat(x, np.arange(len(x)) // 2),
     "BlackJAX's plain R-hat", jax.jit(blackjax.diagnostics.potential_scale_reduction)),
    ("autocorrelation", DRAWS, jaxmc.autocorrelation, "ArviZ", partial(array_stats.autocorr, axis=1)),
    ("ebfmi", (draws, (4, 500, 1), (64, 20_000, 1)), lambda x: jaxmc.ebfmi(x[..., 0]),
     "ArviZ", lambda x: array_stats.bfmi(x[..., 0])),
)
# fmt: on


def starts(size):
    """{:,} dimensions"""
    return 0.1 * rng().normal(size=(CHAINS, size))


def spins(size):
    """{:,} sites"""
    return rng().integers(2, size=(CHAINS, size), dtype=np.int32)


def space(size):
    """{} bits"""
    return np.array(list(itertools.product([0, 1], repeat=size)))


def likelihood(x):
    """A logistic regression on 200 rows."""
    return jax.nn.log_sigmoid(rng().normal(size=(200, len(x))) / len(x) ** 0.5 @ x).sum()


POSTERIOR = jaxmc.Posterior(normal, likelihood)


def density(x):
    return normal(x) + likelihood(x)


def bare(times, function=density):
    """The peer and call for `times` evaluations at each start."""

    def evaluate(x):
        return jax.lax.map(lambda t: jax.vmap(function)(x + t), jnp.arange(times) / times)

    return f"limit: {times:,} bare evaluations a chain", jax.jit(evaluate)


def ran(kernel, steps=STEPS):
    return lambda x: jaxmc.run(kernel, x, key=KEY, num_steps=steps)


def scanned(init, step):
    def chain(x, key):
        return jax.lax.scan(lambda s, key: (step(key, s), s), init(x), jax.random.split(key, STEPS))[1]

    return jax.jit(lambda x: jax.tree.leaves(jax.vmap(chain)(x, jax.random.split(KEY, len(x))))[0])


def of_blackjax(algorithm):
    return scanned(algorithm.init, lambda key, state: algorithm.step(key, state)[0])


def flips(x):
    return jnp.where(np.eye(len(x), dtype=bool), 1 - x, x), jnp.ones(len(x), bool)


DENSITIES = jax.jit(jax.vmap(density))


def flip_matrix(x):
    logs, there = np.asarray(DENSITIES(x)), np.arange(len(x))[:, None] ^ 2 ** np.arange(x.shape[1])
    matrix = np.zeros((len(x), len(x)))
    np.put_along_axis(matrix, there, np.exp(np.minimum(logs[there] - logs[:, None], 0)) / (x.shape[1] + 1), 1)
    return matrix + np.diag(1 - matrix.sum(1))


def with_metric(metric):
    return lambda x: ran(jaxmc.HMC(normal, 0.3, 3, metric=metric(x.shape[1])))(x)


DENSE_HMC = jax.jit(lambda x: of_blackjax(blackjax.hmc(normal, 0.3, jnp.eye(x.shape[1]), 3))(x))


def host_density(x):
    return -0.5 * x @ x


def mapped(names, peer, width=lambda size: size):
    """A row for a constraint: values and gradients. `width` gives the number of free coordinates."""
    ours, theirs = getattr(jaxmc, names.split(",")[0]), biject_to(peer)
    ours = ours(0, 1) if names == "interval" else ours

    def points(size):
        """1,000 points of size {}"""
        return jnp.asarray(rng().normal(size=(1000, width(size))))

    def gradients(constrain):
        return jax.jit(jax.vmap(jax.value_and_grad(lambda free: sum(map(normal, constrain(free))))))

    both = gradients(lambda free: (value := theirs(free), theirs.log_abs_det_jacobian(free, value)))
    return names, (points, 3, 30), gradients(ours.constrain), "NumPyro", both


def triangle(size):
    return size * (size + 1) // 2


REAL, BITS, WALK = (starts, 5, 100), (spins, 5, 50), jaxmc.RandomWalk(density, 0.2)
MALA, MEET = partial(blackjax.mala, step_size=0.02), jaxmc.MALA(density, 0.2)
# fmt: off
rows(
    "kernels",
    ("AdaptiveMetropolis", REAL, ran(jaxmc.AdaptiveMetropolis(density)), *bare(STEPS)),
    ("ULA", REAL, ran(jaxmc.ULA(density)), *bare(STEPS)),
    ("Adaptive", REAL, ran(jaxmc.Adaptive(WALK)), *bare(STEPS)),
    ("MetropolisHastings", REAL, ran(jaxmc.MetropolisHastings(density, noisy, None)),
     "BlackJAX", of_blackjax(blackjax.rmh(density, noisy))),
    ("Cycle", REAL, ran(jaxmc.Cycle(density, [WALK, WALK])), *bare(2 * STEPS)),
    ("Mixture", REAL, ran(jaxmc.Mixture(density, [WALK, WALK])), *bare(STEPS)),
    ("ParallelTempering", REAL, ran(jaxmc.ParallelTempering(POSTERIOR, WALK, num_temperatures=4)),
     *bare(4 * STEPS)),
    ("Informed", (spins, 5, 20), ran(jaxmc.Informed(density), 10), "limit: every flip, twice a step",
     jax.jit(lambda x: bare(20 * x.shape[1])[1](x))),
    ("Swap", BITS, ran(jaxmc.Swap(density)), *bare(STEPS)),
    ("StringEdits", BITS, ran(jaxmc.StringEdits(density)), *bare(STEPS)),
    ("Neighbours", BITS, ran(jaxmc.Neighbours(density, flips)), *bare(STEPS)),
    ("DenseMetric", REAL, with_metric(lambda n: jaxmc.DenseMetric(np.eye(n))), "BlackJAX", DENSE_HMC),
    ("LowRankMetric", REAL, with_metric(lambda n: jaxmc.LowRankMetric(np.ones(n), np.eye(n, 2), np.ones(2))),
     "BlackJAX, dense", DENSE_HMC),
    ("from_blackjax", REAL, ran(jaxmc.from_blackjax(blackjax.mala, density, step_size=0.02)),
     "BlackJAX", of_blackjax(MALA(density))),
    ("black_box", REAL, ran(jaxmc.RandomWalk(jaxmc.black_box(host_density))),
     "limit: the bare calls", lambda x: sum(host_density(row) for _ in range(STEPS) for row in x)),
    mapped("positive", constraints.positive),
    mapped("interval", constraints.unit_interval),
    mapped("ordered, positive_ordered", constraints.ordered_vector),
    mapped("simplex", constraints.simplex),
    mapped("covariance_cholesky, covariance_matrix", constraints.lower_cholesky, triangle),
    mapped("correlation_cholesky, correlation_matrix", constraints.corr_cholesky, triangle),
)
# fmt: on


@jax.jit
def tempered(x):
    """BlackJAX's adaptive SMC: 1,024 particles, and five untuned moves of HMC at each temperature."""
    settings = {"step_size": 0.1, "inverse_mass_matrix": jnp.ones(x.shape[1]), "num_integration_steps": 5}
    smc = blackjax.adaptive_tempered_smc(
        *(normal, likelihood, blackjax.hmc.build_kernel(), blackjax.hmc.init),
        *(blackjax.smc.extend_params(settings), blackjax.smc.resampling.systematic, 0.7),
        num_mcmc_steps=5,
    )
    return jax.lax.while_loop(
        lambda pair: pair[1].tempering_param < 1,
        lambda pair: (jax.random.fold_in(pair[0], 0), smc.step(pair[0], pair[1])[0]),
        (KEY, smc.init(jax.random.normal(KEY, (1024, x.shape[1])))),
    )[1]


@functools.cache
def prior(size):
    return lambda key: jax.random.normal(key, (size,))


def peaks(x):
    return jnp.logaddexp(normal(x - 4), normal(x + 4))


DESCENT = jax.jit(jax.value_and_grad(lambda x: -peaks(x)))


def climbs(x):
    return [scipy.optimize.minimize(DESCENT, 100 * row, jac=True, method="L-BFGS-B").x for row in x]


def funnel(x):
    return normal(x[0] / 3) + normal(x[1:] * jnp.exp(-x[0] / 2)) - (len(x) - 1) * x[0] / 2


def sampled(log_density):
    return lambda x: jaxmc.sample(log_density, x[0], key=KEY, progress=False)


FEW = starts, 2, 20
# fmt: off
rows(
    "search",
    ("anneal", REAL, lambda x: jaxmc.anneal(WALK, x, key=KEY, num_steps=400), *bare(400)),
    ("evidence, update", FEW,
     lambda x: jaxmc.evidence(POSTERIOR, prior(x.shape[1]), key=KEY, num_particles=1024),
     "BlackJAX", tempered),
    ("find_modes", FEW, lambda x: jaxmc.find_modes(peaks, x[0], key=KEY, num_starts=len(x)),
     "SciPy, with no masses", climbs),
    ("sample of a funnel, StandardisedHMC", (starts, 10), sampled(funnel),
     "limit: sample, non-centred by hand", sampled(normal)),
    ("unbiased, mixing_time of a kernel, coupled", FEW,
     lambda x: jaxmc.unbiased(normal, MEET, x, key=KEY, burn_in=50, num_steps=250, num_pairs=len(x)),
     "limit: run of 300 steps", ran(MEET, 300)),
    ("check_invariance", FEW, lambda x: jaxmc.check_invariance(WALK, np.tile(x, (40, 1)), key=KEY),
     "limit: run of 8 steps", lambda x: ran(WALK, 8)(np.tile(x, (40, 1)))),
    ("transition_matrix", (space, 4, 11), partial(jaxmc.transition_matrix, jaxmc.BitFlip(density)),
     "NumPy", flip_matrix),
)
# fmt: on


def shifted(x, mean):
    return normal(x - mean)


@functools.cache
def result(size):
    """16 x {0[0]:,} x {0[1]} draws"""
    options = {"num_chains": 16, "num_draws": size[0], "progress": False}
    return jaxmc.sample(shifted, np.zeros(size[1]), key=KEY, args=(np.zeros(size[1]),), **options)


def stored(fit, file=Path(FOLDER.name, "fit.npz")):
    fit.save(file)
    return jaxmc.load(file)


def stored_by_numpy(fit, file=Path(FOLDER.name, "plain.npz")):
    np.savez(file, fit.draws, fit.log_density, *fit.info)
    return dict(np.load(file))


def covariance(x):
    x = x.reshape(-1, x.shape[-1])
    return (x - x.mean(0)).T @ x


FITS = result, (200, 2), (1000, 100)
# fmt: off
rows(
    "result",
    ("Result.summary", FITS, lambda r: str(r.summary(show=False)),
     "ArviZ", lambda r: arviz(az.summary)(r.draws)),
    ("Result.extend", FITS, lambda r: r.extend(500, progress=False), "limit: run, with no checks",
     lambda r: ran(r.kernel, 500)(r.state)),
    ("Result.sensitivity", FITS, jaxmc.Result.sensitivity,
     "limit: one covariance", lambda r: covariance(r.draws)),
    ("Result.save, load", FITS, stored, "NumPy", stored_by_numpy),
    ("Result.to_arviz", FITS, jaxmc.Result.to_arviz,
     "ArviZ", lambda r: az.from_dict({"posterior": {"x": r.draws}, "sample_stats": r.info._asdict()})),
)
# fmt: on


def drawn(*functions):
    """A call that makes a figure and renders it."""

    def draw(data):
        for function in functions:
            function(data)
        plt.gcf().canvas.draw()
        plt.close("all")

    return draw


def picture(names, inputs, ours, peer, *theirs):
    return names, inputs, drawn(ours), peer, drawn(*theirs)


def histograms(x):
    for ax, column in zip(plt.subplots(1, 2)[1], x.reshape(-1, 2).T, strict=True):
        ax.hist(column, 50)


def of_chain(function):
    return lambda p: function(MarkovChain(p))


def frames(count):
    """{} frames"""
    return count


def redrawn(count):
    canvas = plt.subplots()[0].canvas
    for _ in range(count):
        canvas.draw()


PAIRS = draws, (4, 200, 2), (16, 5000, 2)
# fmt: off
rows(
    "plot",
    picture("plot.trace", PAIRS, plot.trace, "ArviZ", arviz(az.plot_trace)),
    picture("plot.rank", (draws, (4, 200, 2), (4, 2000, 2)), plot.rank, "ArviZ", arviz(az.plot_rank)),
    picture("plot.autocorrelation", PAIRS, plot.autocorrelation,
            "ArviZ", arviz(az.plot_autocorr)),
    picture("plot.histogram, plot.prior_posterior", PAIRS, plot.histogram, "matplotlib", histograms),
    picture("plot.pairs", PAIRS, plot.pairs, "ArviZ", arviz(az.plot_pair)),
    picture("plot.walk", PAIRS, plot.walk, "matplotlib",
            lambda x: plt.hist2d(*x.reshape(-1, 2).T, 50), lambda x: plt.plot(*x[:3, :60].T)),
    picture("plot.graph", (ring, 5, 50), of_chain(plot.graph), "networkx", lambda p: nx.draw(nx.DiGraph(p))),
    picture("plot.matrix", BIG, of_chain(plot.matrix), "matplotlib", plt.imshow, lambda _: plt.colorbar()),
    picture("plot.eigenvalues", (dense, 20, 300), of_chain(plot.eigenvalues),
            "matplotlib", lambda p: plt.scatter((z := np.linalg.eigvals(p)).real, z.imag)),
    picture("plot.total_variation", (dense, 20, 300), of_chain(plot.total_variation),
            "matplotlib", lambda p: plt.semilogy(distances(p))),
    picture("plot.animate, plot.Animation", (frames, 5, 30),
            lambda n: plot.animate(WALK, np.zeros(2), key=KEY, num_steps=n).to_html(),
            "limit: empty axes redrawn", redrawn),
)
# fmt: on


def unmeasured():
    """The public names that neither have a row nor are in ELSEWHERE."""

    def members(cls):
        return {name for name in dir(cls) if not name.startswith("_")}

    methods = members(MarkovChain) - (members(jaxmc.Kernel) - set(vars(MarkovChain)))
    public = {*jaxmc.__all__, *methods, *(f"Result.{name}" for name in members(jaxmc.Result))}
    public |= {f"plot.{name}" for name in plot.__all__}
    return public - set(re.findall(r"[\w.]+", " ".join([*(row[1] for row in ROWS), *ELSEWHERE.values()])))


def first_call(function, data):
    """Its seconds, and the megabytes by which the resident memory rose at its peak."""

    def peak():
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1e3

    ctypes.CDLL(None).malloc_trim(0)  # Or memory that earlier rows freed would be used unseen.
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
    before = peak()
    return timed(function, data)[1], peak() - before


def repeated(function, data):
    """The least seconds of the calls that fit in a tenth of a second or so, and at least one."""
    seconds = timed(function, data)[1]
    repeats = min(max(int(0.1 / seconds), 4 * (seconds < 0.05)), 30)  # The allocator settles in a few calls.
    return min(seconds, best_of(repeats, function, data)) if repeats else seconds


def measure(names, make, size, ours, peer, theirs):
    data = make(size)
    (first, megabytes), fast = first_call(ours, data), repeated(ours, data)
    (peer_first, peer_megabytes), slow = first_call(theirs, data), repeated(theirs, data)
    times = [f"{1e3 * t:,.{2 if t < 0.01 else 0}f}" for t in (first, fast, peer_first, slow)]
    label, ratio = make.__doc__.format(size), f"{slow / fast:.3g}x"
    print_row(names, label, *times[:2], f"{megabytes:.0f}", peer, *times[2:], f"{peer_megabytes:.0f}", ratio)


def main(wanted):
    if missing := unmeasured():
        sys.exit(f"These public names need a row: {', '.join(sorted(missing))}")
    warnings.simplefilter("ignore")
    columns = "First, ms", "Repeat, ms", "Peak, MB"
    print_row("Feature", "Input", *columns, "Peer or limit", *columns, "Ratio", header=True)
    for group, names, (make, *sizes), *calls in ROWS:
        if any(word in f"{group} {names}" for word in wanted or [""]):
            for size in sizes:
                measure(names, make, size, *calls)


if __name__ == "__main__":
    main(sys.argv[1:])
