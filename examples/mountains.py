"""Map a range of four peaks, and find the mass of each: by a tempered walker, and by climbing."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxmc

SUMMITS = np.array([[-7.0, 5], [8, 6], [6, -8], [-5, -6]])
WIDTHS, exact = np.array([1.2, 0.5, 0.9, 0.3]), np.array([0.4, 0.3, 0.2, 0.1])


def log_height(place):
    each = jax.scipy.stats.norm.logpdf(place, SUMMITS, WIDTHS[:, None]).sum(1)
    return jax.nn.logsumexp(each + jnp.log(exact))


walker = jaxmc.ParallelTempering(log_height, jaxmc.RandomWalk, num_temperatures=10)
result = jaxmc.sample(log_height, np.zeros(2), key=jax.random.key(0), kernel=walker, target_ess=4000)
near = np.linalg.norm(result.draws[:, :, None] - SUMMITS, axis=-1).argmin(-1)[..., None] == np.arange(4)
walked = jaxmc.Estimate(near.mean((0, 1)), jaxmc.mcse(near))

modes = jaxmc.find_modes(log_height, np.zeros(2), key=jax.random.key(1))
climbed = modes.masses

print("summit            walked  climbed  exact")
for summit, *masses in zip(modes.positions, walked.value, climbed.value, exact, strict=True):
    print(f"{summit[0]:6.2f} {summit[1]:6.2f}     " + "   ".join(f"{mass:.3f} " for mass in masses))
