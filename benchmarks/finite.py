"""Finite chains beside quantecon and deeptime: python benchmarks/finite.py

Every call starts from the bare matrix, so jaxmc's checks of its input are timed too.
"""

import subprocess
import sys

import jax
import numpy as np
import quantecon
from deeptime.markov.tools import analysis, estimation
from timing import best_of, print_row, timed

from jaxmc import MarkovChain

rng = np.random.default_rng(0)

FIRST_CALL = """
import time, jax, jaxmc
start = time.perf_counter()
chain = jaxmc.MarkovChain([[0.5, 0.25, 0.25], [0.5, 0.0, 0.5], [0.25, 0.25, 0.5]])
jax.block_until_ready({})
print(time.perf_counter() - start)
"""


def scaled(weights):
    return weights / weights.sum(-1, keepdims=True)


def random(*shape):
    return scaled(rng.random((*shape, shape[-1])))


def blocks(size):
    """Ten blocks joined at 1e-12, where LAPACK's pivots are wrong and jaxmc eliminates by itself."""
    block = np.arange(size) * 10 // size
    return scaled(random(size) * np.where(block[:, None] == block, 1, 1e-12))


def reversible(size):
    weights = rng.random((size, size))
    return scaled(weights + weights.T)


@jax.jit
@jax.vmap
def many_laws(matrix):
    return MarkovChain(matrix).stationary()


def simulation(num_chains, num_steps):
    return (
        lambda p: MarkovChain(p).simulate(
            0, key=jax.random.key(0), num_steps=num_steps, num_chains=num_chains
        ),
        lambda p: quantecon.MarkovChain(p).simulate_indices(num_steps, init=0, num_reps=num_chains),
    )


def fit_by_deeptime(path):
    return estimation.transition_matrix(
        estimation.count_matrix(path, 1, sparse_return=False), reversible=True
    )


def jobs():
    law = lambda p: MarkovChain(p).stationary(), quantecon.gth_solve
    yield "Stationary law, 2,000 states", random(2000), "quantecon", *law
    yield "The same, blocks joined at 1e-12", blocks(2000), "quantecon", *law
    yield "Stationary law, 200 states", random(200), "quantecon", *law
    yield (
        "Stationary law, 3 states",
        random(3),
        "quantecon",
        law[0],
        lambda p: quantecon.MarkovChain(p).stationary_distributions,
    )
    loop = lambda batch: [quantecon.gth_solve(p) for p in batch]  # noqa: E731
    yield "10,000 stationary laws, 10 states", random(10_000, 10), "quantecon", many_laws, loop
    yield "1,000 stationary laws, 50 states", random(1000, 50), "quantecon", many_laws, loop
    yield "4,096 paths of 1,000 steps, 100 states", random(100), "quantecon", *simulation(4096, 1000)
    yield "One path of 4,000,000 steps", random(100), "quantecon", *simulation(1, 4_000_000)
    for size in (2000, 200):
        one = lambda p: MarkovChain(p).hitting_time(0), lambda p: analysis.mfpt(p, 0)
        yield f"Hitting times of one state, {size:,} states", random(size), "deeptime", *one
    for size in (300, 30):
        every = (
            lambda p: MarkovChain(p).mean_first_passage(),
            lambda p: [analysis.mfpt(p, j) for j in range(len(p))],
        )
        yield f"All passage times, {size} states", random(size), "deeptime", *every
    between = lambda p: MarkovChain(p).committor([0], [1]), lambda p: analysis.committor(p, [0], [1])
    yield "Committor, 2,000 states", random(2000), "deeptime", *between
    values = lambda p: MarkovChain(p).eigenvalues()  # noqa: E731
    yield "Eigenvalues, 1,000 states", random(1000), "deeptime", values, analysis.eigenvalues
    yield "Eigenvalues, 200 states", random(200), "deeptime", values, analysis.eigenvalues
    yield "Eigenvalues, reversible, 1,000 states", reversible(1000), "deeptime", values, analysis.eigenvalues
    told = lambda p: analysis.eigenvalues(p, reversible=True)  # noqa: E731
    yield "The same, with deeptime told so", reversible(1000), "deeptime", values, told
    pairs = lambda p: MarkovChain(p).eigenvectors(), analysis.rdl_decomposition
    yield "Eigenvectors, 1,000 states", random(1000), "deeptime", *pairs
    path = np.asarray(
        MarkovChain(scaled(random(200) ** 30 + 1e-4)).simulate(0, key=jax.random.key(0), num_steps=10**6)
    )[0]
    yield (
        "Reversible fit, a million steps",
        path,
        "deeptime",
        lambda x: MarkovChain.fit(x, reversible=True),
        fit_by_deeptime,
    )


def main():
    print_row("Job", "Peer", "Its ms", "jaxmc, first call", "jaxmc", "Ratio", header=True)
    with jax.enable_x64(True):
        for name, data, peer, ours, theirs in jobs():
            if len(sys.argv) > 1 and sys.argv[1] not in name:
                continue
            first, repeats = timed(ours, data)[1], 3 if timed(theirs, data)[1] > 0.3 else 15
            slow, fast = best_of(repeats, theirs, data), best_of(repeats, ours, data)
            print_row(
                name,
                peer,
                *(f"{1e3 * t:,.{2 if t < 0.01 else 0}f}" for t in (slow, first, fast)),
                f"{slow / fast:.2f}x",
            )

    print()
    print_row("First call on 3 states, in a new process", "Seconds", header=True)
    for call in (
        "chain.stationary()",
        "chain.spectral_gap()",
        "chain.mixing_time()",
        "chain.mean_first_passage()",
        "chain.simulate(0, key=jax.random.key(0), num_steps=100)",
        "jax.jit(jaxmc.MarkovChain.stationary)(chain)",
    )[: 6 * (len(sys.argv) == 1)]:
        print_row(
            f"`{call}`", float(subprocess.check_output([sys.executable, "-c", FIRST_CALL.format(call)]))
        )


if __name__ == "__main__":
    main()
