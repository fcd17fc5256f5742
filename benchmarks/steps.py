"""Time `run` beside the same algorithm in BlackJAX under vmap and scan, on the default device.

The target is a standard normal in float32, so the time is nearly all the sampler's own.
"""

import argparse
from statistics import geometric_mean

import blackjax
import jax
import jax.numpy as jnp
from timing import best_of, print_row

import jaxmc


def log_density(x):
    return -0.5 * jnp.sum(x**2)


def pairs(size):
    walk, langevin, leap = 2 / size**0.5, 1.2 / size ** (1 / 6), 1 / size**0.25
    return {
        "RandomWalk": (jaxmc.RandomWalk(log_density, walk), blackjax.normal_random_walk(log_density, walk)),
        "MALA": (jaxmc.MALA(log_density, langevin), blackjax.mala(log_density, langevin**2 / 2)),
        "HMC, 10 steps": (
            jaxmc.HMC(log_density, leap, 10),
            blackjax.hmc(log_density, leap, jnp.ones(size), 10),
        ),
    }


def seconds(kernel, algorithm, starts, num_steps):
    """Of `run`, of `run` under the caller's jit, and of BlackJAX."""

    def ours(key, starts):
        return jaxmc.run(kernel, starts, key=key, num_steps=num_steps, thin=num_steps).draws

    @jax.jit
    def theirs(key, starts):
        def step(states, key):
            return jax.vmap(algorithm.step)(jax.random.split(key, len(starts)), states)[0], None

        keys = jax.random.split(key, num_steps)
        return jax.lax.scan(step, jax.vmap(algorithm.init)(starts), keys)[0].position

    return [best_of(4, each, jax.random.key(0), starts) for each in (ours, jax.jit(ours), theirs)]


def table(num_chains, num_steps, sizes=(2, 20, 200)):
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}, {num_chains:,} chains, ns a chain-step")
    print_row(
        "Kernel", "Dimensions", "`run`", "Under `jit`", "BlackJAX", "Ratio", "Ratio under `jit`", header=True
    )
    ratios = []
    for size in sizes:
        starts = jax.random.normal(jax.random.key(1), (num_chains, size))
        for name, (kernel, algorithm) in pairs(size).items():
            times = [1e9 * s / num_chains / num_steps for s in seconds(kernel, algorithm, starts, num_steps)]
            ratios.append([times[2] / own for own in times[:2]])
            print_row(
                name, size, *(f"{each:,.1f}" for each in times), *(f"{each:.1f}x" for each in ratios[-1])
            )
    means = (f"**{geometric_mean(column):.1f}x**" for column in zip(*ratios, strict=True))
    print_row("**Geometric mean**", "", "", "", "", *means)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chains", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    table(options.chains, options.steps)
