"""Simulation-based calibration over 1,000 data sets, as one compiled program.

Each fit draws a truth from the prior, simulates data from it, tunes its own kernel and samples. If all that
is right, the truth's rank among the draws is uniform (Talts et al., arXiv 1804.06788).
"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxmc

FITS, CHAINS = 1000, 8
design = np.random.default_rng(0).normal(size=(40, 3))


def log_density(slopes, outcomes):
    return jax.nn.log_sigmoid(jnp.where(outcomes, 1, -1) * (design @ slopes)).sum() - 0.5 * slopes @ slopes


def fit(key):
    prior, data, starts, tuning, sampling = jax.random.split(key, 5)
    truth = jax.random.normal(prior, (3,))
    kernel = jaxmc.HMC(log_density, args=(jax.random.bernoulli(data, jax.nn.sigmoid(design @ truth)),))
    kernel, state = jaxmc.warmup(kernel, jax.random.normal(starts, (CHAINS, 3)), key=tuning, num_steps=80)
    draws = jaxmc.run(kernel, state, key=sampling, num_steps=100).draws
    return (draws < truth).mean((0, 1)), jaxmc.rhat(draws, "split").max()


ranks, rhats = jax.jit(jax.vmap(fit))(jax.random.split(jax.random.key(0), FITS))
fifths = (ranks[..., None] >= np.arange(5) / 5) & (ranks[..., None] < np.append(np.arange(1, 5) / 5, 2))
found, exact = jaxmc.Estimate.of(fifths.mean(1)), 0.2
print("Share of truths in each fifth of their posterior:", found.value, "+-", found.standard_error.max())
print(f"It should be {exact}. The largest R-hat is {rhats.max():.3f}.")
