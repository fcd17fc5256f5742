"""How tight the coupling bound is, and how often the unbiased intervals cover."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from timing import print_row, timed

import jaxmc

KEY, REPEATS = jax.random.key(0), 1000
BITS = np.array(list(itertools.product([0, 1], repeat=10)))
SPINS = np.array(list(itertools.product([-1, 1], repeat=9))).reshape(-1, 3, 3)


def ising(spins):
    return 0.25 * jnp.sum(spins * (jnp.roll(spins, 1, 0) + jnp.roll(spins, 1, 1)))


def normal(x):
    return -0.5 * jnp.sum(x**2)


print_row("Chain", "Exact mixing time", "Bound", "Ratio", "Seconds, first call", header=True)
for name, kernel, space in [
    (
        "Lazy cycle of 50",
        jaxmc.MarkovChain((np.roll(np.eye(50), 1, 0) + np.roll(np.eye(50), -1, 0)) / 2).lazy(),
        None,
    ),
    (
        "Lazy hypercube of 10 bits",
        jaxmc.MarkovChain((abs(BITS[:, None] - BITS).sum(-1) == 1) / 10).lazy(),
        None,
    ),
    ("`BitFlip` on 10 free bits", jaxmc.BitFlip(lambda x: 0.0), BITS),
    ("`BitFlip` on a 3 by 3 Ising model", jaxmc.BitFlip(ising, (-1, 1)), SPINS),
    ("`Categorical` on the same, by sweeps", jaxmc.Categorical(ising, (-1, 1)), SPINS),
]:
    chain, starts = (
        (kernel, np.zeros(1, int)) if space is None else (jaxmc.transition_matrix(kernel, space), space[:1])
    )
    steps, seconds = timed(
        lambda kernel, starts: jaxmc.mixing_time(kernel, starts, key=KEY).steps, kernel, starts
    )
    exact = np.argmax(chain.distance_curve(steps, chain.states[0]) <= 0.25)
    print_row(name, exact, steps, steps / exact, seconds)

print()
print_row("Kernel", f"Share of {REPEATS:,} intervals that cover", header=True)
for kernel in (jaxmc.RandomWalk(normal, 1.5), jaxmc.MALA(normal, 1.0), jaxmc.HMC(normal, 0.4, 3)):
    ends = [
        jaxmc.unbiased(normal, kernel, np.full((1, 2), 4.0), key=key, num_pairs=128).interval()
        for key in jax.random.split(KEY, REPEATS)
    ]
    print_row(f"`{type(kernel).__name__}`", np.mean([low < -1 < high for low, high in ends]))
