"""Name a cat from 26^k strings, given only a box that scores a name. Each letter that it likes adds 4.

Rejection needs about 18 times more tries for each further letter. Metropolis needs only a few more steps.
"""

import warnings

import jax
import jax.numpy as jnp
import numpy as np

import jaxmc

FAVOURITE = np.array([ord(letter) - ord("a") for letter in "marmalade"])
exact, key = np.exp(4) / (np.exp(4) + 25), jax.random.key(0)


def score(name):
    return 4.0 * jnp.sum(name == FAVOURITE[: len(name)])


print(f"letters  accepted by rejection  exactly   right letters by Metropolis (exactly {exact:.3f})")
for k in (1, 3, 9):
    with warnings.catch_warnings(action="ignore", category=jaxmc.SamplingWarning):  # It is meant to run out.
        tries = jaxmc.rejection_sample(
            score,
            lambda key, k=k: jax.random.randint(key, (k,), 0, 26),
            lambda name: 0.0,
            log_bound=4.0 * k,
            key=key,
            max_proposals=1_000_000,
        )
    walk = jaxmc.BitFlip(score, values=26)
    names = jaxmc.run(walk, np.zeros((2000, k), int), key=key, num_steps=3000, thin=3000).state.position
    right = np.asarray(names) == FAVOURITE[:k]
    found = jaxmc.Estimate(right.mean(), right.std() / right.size**0.5)
    print(f"{k:7}  {tries.acceptance_rate:21.1e}  {(1 / 26 / exact) ** k:7.1e}   {found.value:.3f}")

best = names[jax.vmap(score)(names).argmax()]
print("The cat is called", "".join(chr(ord("a") + letter) for letter in best.tolist()))
