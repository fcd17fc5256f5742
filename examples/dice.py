"""Plain Monte Carlo: the chance of each sum of two dice."""

import jax
import numpy as np

import jaxmc

sums = np.arange(2, 13)
found = jaxmc.monte_carlo(
    lambda dice: dice.sum() == sums, lambda key: jax.random.randint(key, (2,), 1, 7), key=jax.random.key(0)
)
exact = (6 - abs(sums - 7)) / 36

print("sum  estimate            exact")
for total, value, error, truth in zip(sums, *found, exact, strict=True):
    print(f"{total:3}  {value:.4f} +- {error:.4f}    {truth:.4f}")
