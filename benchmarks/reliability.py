"""With default settings and many seeds: is `converged` ever wrong, and do the standard errors cover?

A run is wrong if any reported mean is off by more than 4.5 standard errors of a run with an ESS of 1,000.
"""

import argparse
import warnings
import zlib

import jax
import numpy as np
from hazards import HAZARDS
from targets import TARGETS
from timing import print_row, timed

import jaxmc

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("posteriordb", nargs="?", help="a clone of it. Without one, only the hazards are run")
parser.add_argument("--seeds", type=int, default=20)
parser.add_argument("--only", nargs="+", help="names of targets")
options = parser.parse_args()
warnings.simplefilter("ignore")


def sweep(name, target, report, reference_ess):
    converged, wrong, covered, seconds, kernels = 0, 0, [], [], set()
    for seed in range(options.seeds):
        result, took = timed(
            lambda key: jaxmc.sample(target.log_density, np.zeros(target.dim), key=key, progress=False),
            jax.random.key(zlib.crc32(name.encode()) + seed),
        )
        values = np.asarray(report(result.draws.astype(float)), float)
        errors, noise = abs(values.mean((0, 1)) - target.mean), target.sd / np.sqrt(reference_ess)
        converged += result.converged
        wrong += result.converged and not (errors < 4.5 * np.hypot(target.sd / np.sqrt(1000), noise)).all()
        covered.append(np.mean(errors < 1.96 * np.hypot(jaxmc.mcse(values), noise)))
        seconds.append(took)
        kernels.add(type(result.kernel).__name__)
    print_row(name, converged, wrong, np.mean(covered), np.median(seconds), ", ".join(sorted(kernels)))
    return converged, wrong, np.mean(covered)


print_row(
    "Target",
    f"Converged, of {options.seeds}",
    "Wrong and converged",
    "Coverage",
    "Median, s",
    "Kernel",
    header=True,
)
rows = [
    sweep(name, each, each.report, np.inf)
    for name, each in HAZARDS.items()
    if name in (options.only or HAZARDS)
]
with jax.enable_x64(True):
    for name in TARGETS if options.posteriordb else ():
        if name in (options.only or TARGETS):
            target, exact = TARGETS[name](options.posteriordb), name in ("rotated_gaussian", "wide_logistic")
            rows.append(
                sweep(name, target, jax.jit(jax.vmap(jax.vmap(target.report))), np.inf if exact else 10_000)
            )
converged, wrong, coverage = zip(*rows, strict=True)
print_row(
    "**All**", f"{sum(converged)} of {len(rows) * options.seeds}", sum(wrong), np.mean(coverage), "", ""
)
