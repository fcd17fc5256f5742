"""Simulation-based calibration of `sample` on a centred hierarchy, and the speed of `sample_each`.

Truths are drawn from the prior, so their ranks among the posterior draws must be uniform.
"""

import argparse
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from scipy import stats
from timing import print_row, timed

import jaxmc

GROUPS = 8
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--fits", type=int, default=256)
fits, rng = parser.parse_args().fits, np.random.default_rng(0)
warnings.simplefilter("ignore", jaxmc.SamplingWarning)


def hierarchy(p, data):
    prior = norm.logpdf(p["mean"]) + norm.logpdf(p["log_spread"])
    return prior + jnp.sum(
        norm.logpdf(p["levels"], p["mean"], jnp.exp(p["log_spread"])) + norm.logpdf(data, p["levels"])
    )


def rates(x, counts):
    return jnp.sum((3 + counts) * x - 2 * jnp.exp(x))


def batched(log_density, init, data):
    return jaxmc.sample_each(
        log_density, init, key=jax.random.key(0), args=[(y,) for y in data], progress=False
    )


def looped(log_density, init, data):
    return [
        jaxmc.sample(log_density, init, key=jax.random.key(k), args=(y,), progress=False)
        for k, y in enumerate(data)
    ]


mean, log_spread = rng.normal(size=(2, fits))
levels = rng.normal(mean[:, None], np.exp(log_spread)[:, None], (fits, GROUPS))
results, seconds = timed(
    looped, hierarchy, {"mean": 0, "log_spread": 0, "levels": np.zeros(GROUPS)}, rng.normal(levels)
)
print(
    f"{sum(r.converged for r in results)} of {fits} converged, {sum(bool(r.notes) for r in results)} "
    f"escalated, {seconds:.0f} s"
)
print_row("Quantity", "p-value of uniform ranks", "Share in the central 90%", header=True)
for name, truths in {"mean": mean, "log_spread": log_spread, "levels": levels[:, 0]}.items():
    ranks = np.array(
        [
            np.mean(np.atleast_3d(r.draws[name])[..., 0] < truth)
            for r, truth in zip(results, truths, strict=True)
        ]
    )
    print_row(name, stats.kstest(ranks, "uniform").pvalue, np.mean(abs(ranks - 0.5) < 0.45))

print()
print_row(
    "Eight Poisson rates", "First call, s", "Second call, s", "Coverage of mean ± 1.96 mcse", header=True
)
counts = rng.poisson(rng.gamma(3, size=(fits, GROUPS)))
for name, way in {"`sample` in a loop": looped, "`sample_each`": batched}.items():
    (_, first), (results, second) = (timed(way, rates, np.zeros(GROUPS), counts) for _ in range(2))
    sigmas = [
        (np.exp(r.draws).mean((0, 1)) - (3 + y) / 2) / jaxmc.mcse(np.exp(r.draws))
        for r, y in zip(results, counts, strict=True)
    ]
    print_row(name, first, second, np.mean(np.abs(sigmas) < 1.96))
