"""Empirical Bayes: fit a prior's centre and spread by the gradient of the log evidence."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.scipy.stats import norm

import jaxmc

STEPS = 400
scores = np.random.default_rng(0).normal(2, np.hypot(1.5, 1), size=50)


def log_density(skills, prior):
    return jnp.sum(norm.logpdf(skills, prior[0], jnp.exp(prior[1])) + norm.logpdf(scores, skills))


def step(carry, key):
    prior, moments, skills = carry
    kernel = jaxmc.HMC(log_density, 0.3, 4, args=(prior,))
    trace = jaxmc.run(kernel, skills, key=key, num_steps=4)
    slope = jax.grad(lambda prior: -jaxmc.log_normaliser(log_density, trace.draws, (prior,)))(prior)
    change, moments = optimiser.update(slope, moments)
    return (optax.apply_updates(prior, change), moments, trace.state.position), None


optimiser, prior = optax.adam(optax.cosine_decay_schedule(0.1, STEPS)), jnp.zeros(2)
start = prior, optimiser.init(prior), jnp.zeros((32, len(scores)))
(prior, _, _), _ = jax.lax.scan(step, start, jax.random.split(jax.random.key(0), STEPS))

learned, exact = np.array([prior[0], np.exp(prior[1])]), np.array([scores.mean(), np.sqrt(scores.var() - 1)])
print(f"centre and spread {learned.round(3)}, exactly {exact.round(3)}")
