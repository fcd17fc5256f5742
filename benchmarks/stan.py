"""Gradients and seconds that `sample_stan` takes to an ESS of 2,000, with warm-up and abandoned kernels.

Its means are compared with posteriordb's, or else with those of the native sampler that mixed best. A peer's
cost counts only if its chains agree. Their details go to stderr.
"""

import argparse
import json
import re
import subprocess
import sys
import time
import warnings
from operator import itemgetter
from pathlib import Path

import jax
import numpy as np
import stanli
from judging import arviz
from native import NATIVE, program
from timing import add_nutpie_option, print_row, python_for

import jaxmc
from jaxmc.interop import stan

WANTED_ESS = 2000

SAME_POSTERIOR = {"eight_schools-eight_schools_centered": "eight_schools-eight_schools_noncentered"}

POSTERIORS = [
    "GLMM_Poisson_data-GLMM_Poisson_model",
    "Mh_data-Mh_model",
    "arK-arK",
    "bball_drive_event_0-hmm_drive_0",
    "butterfly-multi_occupancy",
    "diamonds-diamonds",
    "eight_schools-eight_schools_centered",
    "gp_pois_regr-gp_pois_regr",
    "hudson_lynx_hare-lotka_volterra",
    "irt_2pl-irt_2pl",
    "loss_curves-losscurve_sislob",
    "mcycle_splines-accel_splines",
    "pilots-pilots",
    "radon_all-radon_variable_intercept_slope_centered",
    "radon_mn-radon_hierarchical_intercept_noncentered",
    "seeds_data-seeds_centered_model",
    "uk_drivers-state_space_stochastic_level_stochastic_seasonal",
]


def counted(evaluate):
    """Count the gradients, and stop a run once it has taken too many."""

    def wrapped(self, points):
        counts.append(len(points))
        if len(counts) % 1000 == 0 and sum(counts) > options.most:
            raise TimeoutError
        return evaluate(self, points)

    return wrapped


def native_heat(sampler, name):
    """What native.py prints, or None if it fails or runs out of time."""
    command = python_for(sampler, options), Path(__file__).with_name("native.py"), options.posteriordb
    try:
        done = subprocess.run(
            [*command, sampler, name, "0", str(WANTED_ESS)],
            capture_output=True,
            timeout=options.timeout,
            check=True,
        )
    except subprocess.SubprocessError as error:
        print(name, sampler, type(error).__name__, file=sys.stderr)
        return None
    row = json.loads(done.stdout.splitlines()[-1]) | {"sampler": sampler}
    print(name, {key: value for key, value in row.items() if key not in ("mean", "mcse")}, file=sys.stderr)
    return row


def reference_means(name):
    """Those of posteriordb, or None if it has none."""
    folder = options.posteriordb / "posterior_database/reference_posteriors/summary_statistics"
    path = folder / f"mean_value/mean_value/{SAME_POSTERIOR.get(name, name)}.json"
    if not path.exists():
        return None
    known = json.loads(path.read_text())
    names = [re.sub(r"[\[,]", ".", each).rstrip("]") for each in known["names"]]
    return {"sampler": "posteriordb", "names": names, "mean": known["mean_value"], "mcse": known["mcse_mean"]}


def agreement(result, names, other):
    """The largest difference of means in standard errors of both, and what they were compared with."""
    if result is None or other is None:
        return ""
    names = other.get("names", names)
    draws = np.empty((*result.log_density.shape, len(names)))
    for name, places in stan._places(names).items():
        draws[..., places] = result.draws[name]
    z = abs(draws.mean((0, 1)) - other["mean"]) / np.hypot(arviz.mcse(draws), other["mcse"])
    return f"{z.max():.1f} {other['sampler']}" + ", not converged" * (not other.get("right", True))


def lead(ours, peers, cost):
    """The least cost of the peers, and its ratio to ours. A run that failed costs 0, and has no lead."""
    best = min((row for row in peers if row[cost]), key=itemgetter(cost), default=None)
    if best is None:
        return "", ""
    digits = 0 if cost == "gradients" else 1
    return f"{best[cost]:,.{digits}f} {best['sampler']}", f"{best[cost] / ours:.1f}x" if ours else ""


counts = []
stan._Program.evaluate = counted(stan._Program.evaluate)
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("posteriordb", type=Path, help="a clone of github.com/stan-dev/posteriordb")
parser.add_argument("--only", nargs="+", default=POSTERIORS)
parser.add_argument("--most", type=float, default=3e6, help="the gradients at which a run is stopped")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--native", nargs="+", choices=NATIVE, default=[], help="samplers to run beside it")
parser.add_argument("--timeout", type=float, default=120, help="the seconds allowed to each of those")
add_nutpie_option(parser)
options = parser.parse_args()
warnings.simplefilter("ignore")
costs = "Gradients", "Best peer", "Lead", "Seconds", "Best peer", "Lead"
print_row("Posterior", "Coordinates", "Kernel", "Worst z", *costs, header=True)
for name in options.only:
    jax.clear_caches()
    counts.clear()
    (path, data), began = program(options.posteriordb, name), time.perf_counter()
    model = stanli.bridgestan_model(path, data=data)
    try:
        result = jaxmc.sample_stan(model, key=options.seed, target_ess=WANTED_ESS, progress=False)
        outcome = type(result.kernel).__name__ + ", not converged" * (not result.converged)
    except TimeoutError:
        result, outcome = None, "Stopped"
    seconds, names, passed = (
        time.perf_counter() - began,
        model.param_names(),
        bool(result and result.converged),
    )
    heats = [row for sampler in options.native if (row := native_heat(sampler, name))]
    peers = [row for row in heats if row["right"]]
    other = reference_means(name) or max(heats, key=itemgetter("ess"), default=None)
    print_row(
        Path(path).stem,
        model.param_unc_num(),
        outcome,
        agreement(result, names, other),
        f"{sum(counts):,}",
        *lead(passed * sum(counts), peers, "gradients"),
        seconds,
        *lead(passed * seconds, peers, "cold"),
    )
