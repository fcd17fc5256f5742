"""Comparisons whose tolerances come from Monte Carlo error."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxmc

SIGMAS = 4.5
"""A right answer misses by this many standard errors about once in 150,000 comparisons."""


def normal(x):
    return -0.5 * sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(x))


def sample(log_density, init, seed=0, **options):
    return jaxmc.sample(log_density, init, key=jax.random.key(seed), progress=False, **options)


def assert_mean(values, expected, what="mean"):
    """`values` are draws of chains, shaped (chain, draw, ...)."""
    values = np.asarray(values, float)
    sigmas = np.abs(values.mean((0, 1)) - expected) / jaxmc.mcse(values)
    assert np.all(sigmas < SIGMAS), f"{what} is off by {np.max(sigmas):.1f} standard errors"


def assert_follows(draws, distribution):
    """The mean, the variance and both 5% tails of each quantity match a SciPy distribution."""
    draws = np.asarray(draws, float)
    assert_mean(draws, distribution.mean())
    if np.isfinite(distribution.stats(moments="k")).all():  # Or the squares have no standard error.
        assert_mean((draws - distribution.mean()) ** 2, distribution.var(), "variance")
    assert_mean(draws < distribution.ppf(0.05), 0.05, "lower tail")
    assert_mean(draws > distribution.ppf(0.95), 0.05, "upper tail")


def assert_within(estimate, expected, slack=1e-5):
    """An `Estimate` of a pytree is within its standard errors, and those are small enough to mean it."""

    def compare(expected, value, error):
        assert np.all(abs(value - expected) < SIGMAS * error + slack), f"{value} +- {error} is not {expected}"
        assert np.max(error) < 0.15 * max(np.max(np.abs(expected)), 0.1), f"{error} is too large to test"

    jax.tree.map(compare, expected, *estimate)
