"""Time `sample` beside NumPyro's NUTS on a logistic regression with much data, on the default device.

Times are to a least bulk and tail ESS of 10,000 in float32, compilation included. NumPyro's sampling
time is scaled to that ESS.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer import MCMC, NUTS
from timing import print_row, timed

import jaxmc

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rows", type=int, default=50_000)
parser.add_argument("--columns", type=int, default=100)
parser.add_argument("--peer-chains", type=int, nargs="*", default=[4, 64])
options = parser.parse_args()

rng = np.random.default_rng(0)
features = rng.normal(size=(options.rows, options.columns)) + rng.normal(size=(options.rows, 1))
labels = rng.logistic(size=options.rows) < features @ rng.normal(size=options.columns) / options.columns**0.5
signed = jnp.asarray(np.where(labels[:, None], features, -features))


def log_density(slopes, signed):
    return (
        jnp.sum(jax.nn.log_sigmoid(jnp.matmul(signed, slopes, precision="highest"))) - 0.5 * slopes @ slopes
    )


def least_ess(draws):
    return min(jaxmc.ess(draws).min(), jaxmc.ess(draws, "tail").min())


def ours(seed):
    init, key = np.zeros(options.columns), jax.random.key(seed)
    return jaxmc.sample(
        log_density, init, key=key, args=(signed,), target_ess=10_000, progress=False, dtype=np.float32
    )


print(
    f"{jax.devices()[0].device_kind}, jax {jax.__version__}, {options.rows:,} rows, {options.columns} columns"
)
print_row("Sampler", "Chains", "Seconds", "Largest gap to jaxmc's means, in sd", header=True)
for seed, name in enumerate(["jaxmc", "jaxmc, second call"]):
    result, seconds = timed(ours, seed)
    print_row(name + ("" if result.converged else " (not converged)"), len(result.draws), seconds, "")
mean, sd = result.draws.mean((0, 1), dtype=float), result.draws.std((0, 1), dtype=float)

for chains in options.peer_chains:
    kernel = NUTS(potential_fn=lambda slopes: -log_density(slopes, signed), dense_mass=True)
    mcmc = MCMC(
        kernel,
        num_warmup=1000,
        num_samples=500,
        num_chains=chains,
        chain_method="vectorized",
        progress_bar=False,
    )
    starts = jnp.asarray(rng.uniform(-2, 2, (chains, options.columns)))

    def warm_up(mcmc=mcmc, starts=starts):
        mcmc.warmup(jax.random.key(0), init_params=starts)
        return mcmc.post_warmup_state

    def draw(mcmc=mcmc, starts=starts):
        mcmc.run(jax.random.key(1), init_params=starts)
        return mcmc.get_samples(group_by_chain=True)

    (_, warmup_s), (_, first_s), (draws, sampling_s) = timed(warm_up), timed(draw), timed(draw)
    seconds = warmup_s + max(first_s - sampling_s, 0) + sampling_s * 10_000 / least_ess(draws)
    print_row("NumPyro NUTS, dense", chains, seconds, float(np.max(np.abs(draws.mean((0, 1)) - mean) / sd)))
