"""Learn a random walk's scales by maximising its mean squared jump, accept decisions included."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxmc

WIDTHS, STEPS = np.array([0.2, 5.0]), 400


def log_density(x):
    return -0.5 * jnp.sum((x / WIDTHS) ** 2)


def loss(log_scales, key):
    first, second = jax.random.split(key)
    kernel = jaxmc.RandomWalk(log_density, 1.0, metric=jaxmc.DiagonalMetric(jnp.exp(log_scales)))
    starts = WIDTHS[None] * jax.random.normal(first, (1024, 2))
    jumps = jaxmc.expectation_after(
        lambda x, y: (y - x) ** 2, kernel, starts, key=second, num_steps=1, along=True
    )
    return -jnp.log(jumps).sum()


def step(carry, key):
    log_scales, moments = carry
    change, moments = optimiser.update(jax.grad(loss)(log_scales, key), moments)
    return (optax.apply_updates(log_scales, change), moments), None


optimiser, log_scales = optax.adam(optax.cosine_decay_schedule(0.1, STEPS)), jnp.zeros(2)
start = log_scales, optimiser.init(log_scales)
(log_scales, _), _ = jax.lax.scan(step, start, jax.random.split(jax.random.key(0), STEPS))

# For a standard normal in the plane, the mean squared jump at scale s is 2 s^2 (1 - u (3 - u^2) / 2).
scales = np.linspace(1, 3, 2001)
u = scales / np.hypot(scales, 2)
learned, exact = np.exp(log_scales), WIDTHS * scales[np.argmax(scales**2 * (1 - u * (3 - u**2) / 2))]
print(f"scales {learned.round(3)}, exactly {exact.round(3)}")
