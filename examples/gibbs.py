"""A Gibbs sampler for three variables: n ~ Poisson(8) eggs, p ~ Beta(2, 3), and x ~ Binomial(n, p) hatch."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats

import jaxmc


def log_density(at):
    return (
        stats.poisson.logpmf(at["n"], 8)
        + stats.beta.logpdf(at["p"], 2, 3)
        + stats.binom.logpmf(at["x"], at["n"], at["p"])
    )


conditionals = {
    "x": lambda key, at: jax.random.binomial(key, at["n"], at["p"]).astype(jnp.int32),
    "p": lambda key, at: jax.random.beta(key, 2 + at["x"], 3 + at["n"] - at["x"]),
    "n": lambda key, at: at["x"] + jax.random.poisson(key, 8 * (1 - at["p"])),
}
kernel, init = jaxmc.Gibbs(log_density, conditionals), {"n": 4, "p": 0.5, "x": 2}
result = jaxmc.sample(log_density, init, key=jax.random.key(0), kernel=kernel, target_ess=4000)

draws = np.stack([result.draws[name] for name in "npx"], -1)
found, exact = jaxmc.Estimate(draws.mean((0, 1)), jaxmc.mcse(draws)), np.array([8, 0.4, 3.2])
for name, value, error, truth in zip("npx", *found, exact, strict=True):
    print(f"The mean of {name} is {value:.3f} +- {error:.3f}, and exactly {truth}.")
