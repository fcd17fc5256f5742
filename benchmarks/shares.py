"""Split the time of `sample` into its parts, beside the limit of one gradient for each effective draw."""

import argparse
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import jax
import jax.numpy as jnp
from heat import WANTED_ESS
from targets import TARGETS
from timing import best_of, print_row, timed

import jaxmc
from jaxmc.base.host import outermost_jit
from jaxmc.sampling.engine import Engine
from jaxmc.sampling.stopping import Sampling

REPEATS = 100


def gradient_seconds(target, result):
    """Of one chain's gradient, when each core evaluates a batch of them in a compiled loop."""
    groups = result.state.position.reshape(len(result.words), -1, target.dim)
    gradient = jax.vmap(jax.grad(target.log_density))
    loop = outermost_jit(lambda n, x: jax.lax.fori_loop(0, n, lambda _, x: x + 1e-15 * gradient(x), x), 0)
    with ThreadPoolExecutor(len(groups)) as pool:
        seconds = best_of(
            4, lambda: list(pool.map(lambda x: jax.block_until_ready(loop(REPEATS, x)), groups))
        )
    return seconds / REPEATS / groups[..., 0].size


def staged(target, key):
    """A result, and the seconds of the whole call and of its stages."""
    spent = Counter()

    def clocked(owner, name):
        method = getattr(owner, name)

        def call(*args, **options):
            value, seconds = timed(lambda: [method(*args, **options)])
            spent[name] += seconds
            return value[0]

        return patch.object(owner, name, call)

    def run():
        init = jnp.zeros(target.dim)
        return [jaxmc.sample(target.log_density, init, key=key, target_ess=WANTED_ESS, progress=False)]

    with clocked(Sampling, "advance"), clocked(Engine, "draw"):
        (result,), spent["all"] = timed(run)
    return result, spent


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("posteriordb", type=Path, help="a clone of github.com/stan-dev/posteriordb")
parser.add_argument("--targets", nargs="+", choices=TARGETS, default=list(TARGETS))
options = parser.parse_args()
jax.config.update("jax_enable_x64", True)
parts = "Compilation", "Warm-up", "Gradients", "Overhead", "Diagnostics"
print_row("Target", *parts, "Limit", "Gradients for each effective draw", header=True)
for name in options.targets:
    target, key = TARGETS[name](options.posteriordb), jax.random.key(0)
    (_, cold), (result, warm) = staged(target, key), staged(target, key)
    each, count = gradient_seconds(target, result), int(result.info.num_evaluations.sum())
    gradients = min(each * count, warm["draw"])
    print_row(
        name,
        cold["all"] - warm["all"],
        warm["all"] - warm["advance"],
        gradients,
        warm["draw"] - gradients,
        warm["advance"] - warm["draw"],
        each * WANTED_ESS,
        count / WANTED_ESS,
    )
