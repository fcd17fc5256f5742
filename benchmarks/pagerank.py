"""Sparse chains of a million states, each in a new process: python benchmarks/pagerank.py [chain [call]]

Peak memory is the whole process's, with Python, JAX and the input.
"""

import resource
import subprocess
import sys

import jax
import numpy as np
import scipy.sparse as sp
from timing import print_row, timed

from jaxmc import MarkovChain

SIZE = 10**6


def line(size):
    return sp.eye_array(size, k=1) + sp.eye_array(size, k=-1)


def pagerank():
    edges = np.random.default_rng(0).integers(SIZE, size=(10 * SIZE, 2))
    return lambda: MarkovChain.from_graph(edges, dead_ends="teleport", damping=0.85)


def from_weights(weights):
    return lambda: MarkovChain.from_weights(weights).lazy()


CHAINS = {
    "pagerank": pagerank,
    "queue": lambda: from_weights(line(SIZE) + 0.1 * sp.eye_array(SIZE, k=-1)),
    "grid": lambda: from_weights(sp.kronsum(line(1000), line(1000))),
}
CALLS = {
    "period": lambda chain: chain.period(),
    "stationary": lambda chain: chain.stationary(),
    "hitting_time": lambda chain: chain.hitting_time(0),
    "distribution": lambda chain: chain.distribution(0, 100),
    "simulate": lambda chain: chain.simulate(0, key=jax.random.key(0), num_steps=1000, num_chains=4096),
    "spectral_gap": lambda chain: chain.spectral_gap(),
}

if len(sys.argv) == 3:
    build = CHAINS[sys.argv[1]]()
    _, seconds = timed(lambda: CALLS[sys.argv[2]](build()))
    print(f"{seconds:.1f} s, {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB")
else:
    print_row("Chain", *(f"`{call}`" for call in CALLS), header=True)
    for name in sys.argv[1:] or CHAINS:
        runs = (
            subprocess.run([sys.executable, __file__, name, call], capture_output=True, text=True)
            for call in CALLS
        )
        print_row(name, *(run.stdout.strip() or run.stderr.splitlines()[-1].split(":")[0] for run in runs))
