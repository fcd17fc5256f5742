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
    def ours(key):
        return jaxmc.run(kernel, starts, key=key, num_steps=num_steps, thin=num_steps).draws

    @jax.jit
    def theirs(key, starts):
        def step(states, key):
            return jax.vmap(algorithm.step)(jax.random.split(key, len(starts)), states)[0], None

        return jax.lax.scan(step, jax.vmap(algorithm.init)(starts), jax.random.split(key, num_steps))[
            0
        ].position

    key = jax.random.key(0)
    return best_of(4, ours, key), best_of(4, theirs, key, starts)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--chains", type=int, default=4096)
parser.add_argument("--steps", type=int, default=200)
options = parser.parse_args()
print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}, {options.chains:,} chains, ns a chain-step")
print_row("Kernel", "Dimensions", "jaxmc", "BlackJAX", "Ratio", header=True)
ratios = []
for size in (2, 20, 200):
    starts = jax.random.normal(jax.random.key(1), (options.chains, size))
    for name, (kernel, algorithm) in pairs(size).items():
        ours, theirs = (
            1e9 * s / options.chains / options.steps
            for s in seconds(kernel, algorithm, starts, options.steps)
        )
        ratios.append(theirs / ours)
        print_row(name, size, f"{ours:,.1f}", f"{theirs:,.1f}", f"{ratios[-1]:.1f}x")
print_row("**Geometric mean**", "", "", "", f"**{geometric_mean(ratios):.1f}x**")
