"""Seconds to an ESS of 1,000 in every coordinate of a large model, with compilation, beside NumPyro's NUTS.

Each run has its own process. NUTS takes 500 + 500 steps of 4 chains, and its sampling time is scaled to that
ESS. No reference is needed to see a wrong answer: each g = d log p / dx has mean 0, and each (x - mean) g has
mean -1. Stein is the worst miss in standard errors, and is under 5.5 for a right answer.
"""

import argparse
import json
import subprocess
import sys

import jax
import numpy as np
from jax.flatten_util import ravel_pytree
from large_models import MODELS
from timing import print_row, timed

import jaxmc

WANTED_ESS, MOST_SECONDS = 1000, 120


def with_nuts(log_density, init, key):
    from numpyro.infer import MCMC, NUTS

    kernel = NUTS(potential_fn=lambda p: -log_density(p))
    mcmc = MCMC(kernel, num_warmup=500, num_samples=500, num_chains=4, progress_bar=False)
    starts = jax.tree.map(lambda x: jax.random.uniform(key, (4, *np.shape(x)), minval=-1, maxval=1), init)
    mcmc.run(key, init_params=starts)
    return mcmc.get_samples(True), True


def with_jaxmc(log_density, init, key):
    result = jaxmc.sample(log_density, init, key=key, progress=False, max_seconds=MOST_SECONDS)
    return result.draws, result.converged


def heat(sampler, name, size, seed):
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_num_cpu_devices", 4 if sampler == "nuts" else 1)
    log_density, init = MODELS[name](np.random.default_rng(int(seed)), float(size))
    run = with_nuts if sampler == "nuts" else with_jaxmc
    (draws, converged), seconds = timed(run, log_density, init, jax.random.key(int(seed)))
    x = np.concatenate([np.reshape(leaf, (*leaf.shape[:2], -1)) for leaf in jax.tree.leaves(draws)], -1)
    ess, unravel = min(jaxmc.ess(x).min(), jaxmc.ess(x, "tail").min()), ravel_pytree(init)[1]
    x = x[:, :: max(1, x[..., 0].size // 4000)]
    gradient = jax.jit(jax.vmap(jax.grad(lambda flat: log_density(unravel(flat)))))
    g = np.stack([gradient(chain) for chain in x])
    zero = np.concatenate([g, (x - x.mean((0, 1))) * g + 1], -1)
    errors = np.maximum(jaxmc.mcse(zero), zero.std((0, 1)) / np.sqrt(x[..., 0].size))
    seconds *= (1 + WANTED_ESS / ess) / 2 if sampler == "nuts" else max(1, WANTED_ESS / ess)
    return x.shape[-1], converged, float(np.max(abs(zero.mean((0, 1))) / errors)), float(ess), float(seconds)


def in_a_process(*given):
    command = [sys.executable, __file__, "--heat", *map(str, given)]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
parser.add_argument("--size", type=float, default=1)
parser.add_argument("--seeds", type=int, default=3)
parser.add_argument("--no-nuts", action="store_true")
parser.add_argument("--heat", nargs=4, help=argparse.SUPPRESS)
options = parser.parse_args()
if options.heat:
    print(json.dumps(heat(*options.heat)))
    sys.exit()
columns = (
    "Coordinates",
    "Converged",
    "Stein",
    "jaxmc, s",
    "Its slowest seed, s",
    "NUTS, s",
    "Its ESS",
    "Ratio",
)
print_row("Model", *columns, header=True)
for name in options.models:
    ours = [in_a_process("jaxmc", name, options.size, seed) for seed in range(options.seeds)]
    sizes, converged, stein, _, seconds = zip(*ours, strict=True)
    mean, peer = float(np.exp(np.mean(np.log(seconds)))), ["", "", ""]
    if not options.no_nuts:
        *_, ess, theirs = in_a_process("nuts", name, options.size, 0)
        peer = [theirs, round(ess), f"{theirs / mean:.1f}x"]
    print_row(name, sizes[0], f"{sum(converged)}/{len(ours)}", max(stein), mean, max(seconds), *peer)
