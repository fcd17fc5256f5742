"""Bayesian logistic regression on simulated data."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxmc

rng = np.random.default_rng(1)
features = rng.normal(size=(500, 3))
true_slopes, true_intercept = np.array([1.5, -0.8, 0.0]), 0.5
labels = rng.logistic(size=500) < features @ true_slopes + true_intercept


def log_density(position, features, labels):
    logits = features @ position["slopes"] + position["intercept"]
    log_prior = -0.5 * (jnp.sum(position["slopes"] ** 2) + position["intercept"] ** 2) / 2.5**2
    return log_prior + jnp.sum(jax.nn.log_sigmoid(jnp.where(labels, logits, -logits)))


init = {"intercept": 0.0, "slopes": np.zeros(3)}
result = jaxmc.sample(log_density, init, key=jax.random.key(0), args=(features, labels))
result.summary()
print(f"\nThe data came from intercept {true_intercept} and slopes {true_slopes}.")
