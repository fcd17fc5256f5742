"""Train an energy-based model by maximum likelihood, with persistent chains that tune themselves.

All of training is one compiled program. The energy is a quartic with learned coefficients, so at the optimum
the model's first four moments are those of the data.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxmc

UPDATES, CHAINS = 1500, 512
rng = np.random.default_rng(0)
data = np.where(rng.random(2000) < 0.6, -0.8, 0.9) + 0.5 * rng.normal(size=2000)


def features(x):
    return jnp.stack([x, x**2, x**3, x**4])


def log_density(x, weights):
    return weights @ features(x)


optimiser = optax.adam(optax.cosine_decay_schedule(0.05, UPDATES))


@jax.jit
def train(key, weights):
    def kernel(weights):
        return jaxmc.Adaptive(jaxmc.MALA(log_density, args=(weights,)))

    def update(carry, key):
        weights, moments, chains = carry
        trace = jaxmc.run(kernel(weights), chains, key=key, num_steps=4, thin=4)

        def loss(weights):
            fit = jax.vmap(log_density, (0, None))(data, weights).mean()
            return jaxmc.log_normaliser(log_density, trace.draws, (weights,)) - fit

        change, moments = optimiser.update(jax.grad(loss)(weights), moments)
        return (optax.apply_updates(weights, change), moments, trace.state), None

    first, rest, last = jax.random.split(key, 3)
    chains = jax.vmap(kernel(weights).init)(jax.random.normal(first, (CHAINS,)))
    start = weights, optimiser.init(weights), chains
    (weights, _, chains), _ = jax.lax.scan(update, start, jax.random.split(rest, UPDATES))
    frozen = kernel(weights).tuned(chains)
    return weights, jaxmc.run(
        frozen, chains.position, key=last, num_steps=200, thin=200, average=features
    ).average


weights, found = train(jax.random.key(0), jnp.array([0.0, 0.0, 0.0, -1.0]))
exact = features(data).mean(1)
print("Coefficients:", weights)
print("The model's moments:", found.value, "+-", found.standard_error)
print("The data's:         ", exact)
