"""Fit the coupling of an Ising ring by maximum likelihood, with chains that persist between updates."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.optimize import brentq

import jaxmc

SITES, STEPS = 40, 400
bonds = np.random.default_rng(0).choice([1, -1], (200, SITES), p=[0.75, 0.25])
data = bonds.cumprod(1)


def log_density(spins, coupling):
    return coupling * jnp.sum(spins * jnp.roll(spins, 1))


def loss(coupling, draws):
    fit = jax.vmap(log_density, (0, None))(data, coupling).mean()
    return jaxmc.log_normaliser(log_density, draws, (coupling,)) - fit


def step(carry, key):
    coupling, moments, spins = carry
    trace = jaxmc.run(jaxmc.Categorical(log_density, (-1, 1), args=(coupling,)), spins, key=key, num_steps=1)
    change, moments = optimiser.update(jax.grad(loss)(coupling, trace.draws), moments)
    return (optax.apply_updates(coupling, change), moments, trace.state.position), None


optimiser, coupling = optax.adam(optax.cosine_decay_schedule(0.03, STEPS)), jnp.zeros(())
start = coupling, optimiser.init(coupling), jnp.asarray(data)
(learned, _, _), _ = jax.lax.scan(step, start, jax.random.split(jax.random.key(0), STEPS))

# On a ring, the transfer matrix gives the mean bond in terms of t = tanh(coupling).
seen = np.mean(data * np.roll(data, 1, 1))
exact = np.arctanh(brentq(lambda t: (t + t ** (SITES - 1)) / (1 + t**SITES) - seen, 0, 0.99))
print(f"coupling {learned:.4f}, exactly {exact:.4f}")
