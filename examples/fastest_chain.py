"""Design the fastest-mixing symmetric chain on a graph, by climbing its spectral gap.

On a path the answer is known: move each way with chance one half, and wait only at the ends.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxmc

SIZE, STEPS = 8, 600
edges = np.arange(SIZE - 1), np.arange(1, SIZE)


def chain(logits):
    """Each state shares itself out among its edges and waiting. An edge gets the lesser of its two shares."""
    allowed = jnp.eye(SIZE, dtype=bool).at[edges].set(True)
    shares = jax.nn.softmax(logits, where=allowed | allowed.T)
    moves = jnp.minimum(shares, shares.T) * (1 - jnp.eye(SIZE))
    return jaxmc.MarkovChain(moves + jnp.diag(1 - moves.sum(1)))


def step(carry, _):
    logits, moments = carry
    slope = jax.grad(lambda logits: -chain(logits).spectral_gap())(logits)
    change, moments = optimiser.update(slope, moments)
    return (optax.apply_updates(logits, change), moments), None


optimiser = optax.adam(optax.cosine_decay_schedule(0.3, STEPS), b2=0.9)
first = jax.random.normal(jax.random.key(0), (SIZE, SIZE))
(logits, _), _ = jax.lax.scan(step, (first, optimiser.init(first)), length=STEPS)

learned, exact = chain(logits).spectral_gap(), 1 - np.cos(np.pi / SIZE)
print(f"gap {chain(first).spectral_gap():.4f} at first, then {learned:.4f}; at best {exact:.4f}")
