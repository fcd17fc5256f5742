"""Peak memory of `sample` as the draws, the chains and the dimension grow. Each run has its own process."""

import resource
import subprocess
import sys
import warnings

import jax
import numpy as np
from timing import print_row, timed

import jaxmc


def measure(dimension, num_chains, num_draws):
    def log_density(x):
        return -0.5 * ((x / scales) ** 2).sum()

    scales, options = (
        np.geomspace(0.1, 10, dimension),
        {"num_chains": num_chains or None, "num_draws": num_draws or None},
    )
    result, seconds = timed(
        lambda: jaxmc.sample(
            log_density, np.zeros(dimension), key=jax.random.key(0), progress=False, **options
        )
    )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print_row(
        f"{dimension:,}",
        *result.draws.shape[:2],
        result.draws.nbytes / 1e9,
        peak / 1e9,
        seconds,
        result.converged,
    )


if len(sys.argv) > 1:
    warnings.simplefilter("ignore", jaxmc.SamplingWarning)
    measure(*map(int, sys.argv[1:]))
else:
    print_row("Dimension", "Chains", "Draws", "Draws, GB", "Peak, GB", "Seconds", "Converged", header=True)
    for sizes in [(1000, 16, 500), (1000, 16, 5000), (1000, 160, 500), (10_000, 16, 500), (100_000, 0, 0)]:
        subprocess.run([sys.executable, __file__, *map(str, sizes)], check=True)
