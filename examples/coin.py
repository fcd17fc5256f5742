"""A Beta(2, 2) belief about a coin, updated by two rounds of tosses, with the evidence for each."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import betaln

import jaxmc


def log_likelihood(p, heads, tails):
    return heads * jnp.log(p) + tails * jnp.log1p(-p)


def draw_prior(key):
    return jax.random.beta(key, 2, 2)


posterior, unit = jaxmc.Posterior(lambda p: jnp.log(p * (1 - p)), log_likelihood), jaxmc.interval(0, 1)
first = jaxmc.evidence(posterior, draw_prior, key=jax.random.key(0), args=(7, 3), constraints=unit)
second = jaxmc.update(
    posterior, first.draws, key=jax.random.key(1), args=(7, 3), new_args=(81, 19), constraints=unit
)

found = jaxmc.Estimate(*np.array([first.log_evidence, second.log_evidence]).T)
exact = np.diff([betaln(2, 2), betaln(9, 5), betaln(83, 21)])
names, means = ["10 tosses", "90 more"], [9 / 14, 83 / 104]
for name, step, mean, truth in zip(names, [first, second], means, exact, strict=True):
    value, error = step.log_evidence
    print(f"After {name}: P(heads) {step.draws.mean():.3f}, exactly {mean:.3f}.", end=" ")
    print(f"Log evidence {value:.3f} +- {error:.3f}, exactly {truth:.3f}.")
