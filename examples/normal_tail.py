"""P(Z < 0.5) for a standard normal: by independent draws, and by a walk that only knows the density."""

import jax
import numpy as np
from scipy import stats

import jaxmc

direct = jaxmc.monte_carlo(lambda z: z < 0.5, jax.random.normal, key=jax.random.key(0))

walk = jaxmc.RandomWalk(lambda z: -(z**2) / 2, step_size=0.5, noise="uniform")
below = jaxmc.run(walk, np.zeros(1000), key=jax.random.key(1), burn_in=500, num_steps=2000).draws < 0.5
walked = jaxmc.Estimate(below.mean(), jaxmc.mcse(below))
exact = stats.norm.cdf(0.5)

print(f"direct draws  {direct.value:.4f} +- {direct.standard_error:.4f}")
print(f"random walk   {walked.value:.4f} +- {walked.standard_error:.4f}")
print(f"exact         {exact:.4f}")
