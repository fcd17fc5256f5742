"""The Ising model on a 4 by 4 torus, at O(1) a flip, against a sum over all 65,536 states."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxmc

SIDE, COUPLING = 4, 0.35


def log_density(spins):
    return COUPLING * jnp.sum(spins * (jnp.roll(spins, 1, 0) + jnp.roll(spins, 1, 1)))


def change(spins, site, value):
    row, column = divmod(site, SIDE)
    around = spins[(row + jnp.array([1, -1, 0, 0])) % SIDE, (column + jnp.array([0, 0, 1, -1])) % SIDE]
    return COUPLING * (value - spins[row, column]) * around.sum()


def observe(spins):
    return jnp.array([-log_density(spins) / COUPLING / spins.size, jnp.abs(spins.mean())])


kernel = jaxmc.BitFlip(log_density, values=(-1, 1), change=change)
starts, key = np.ones((256, SIDE, SIDE), int), jax.random.key(0)
draws = jaxmc.run(kernel, starts, key=key, burn_in=2000, num_steps=16_000, thin=16, record=observe).draws
found = jaxmc.Estimate(draws.mean((0, 1)), jaxmc.mcse(draws))

states = 1 - 2 * (np.arange(2 ** (SIDE**2))[:, None] >> np.arange(SIDE**2) & 1).reshape(-1, SIDE, SIDE)
exact = np.average(jax.vmap(observe)(states), 0, np.exp(np.asarray(jax.vmap(log_density)(states), float)))
for name, value, error, truth in zip(["energy a spin", "|magnetisation|"], *found, exact, strict=True):
    print(f"{name:16} {value:.4f} +- {error:.4f}, exactly {truth:.4f}")
