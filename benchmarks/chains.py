"""jaxmc beside NumPyro and BlackJAX with many chains, on whatever device is present.

Each sampler warms up and keeps the same number of draws of every chain, on a logistic regression in float32.
The figure is the least bulk ESS for each second, with warm-up, and with and without compilation.
"""

import argparse

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpyro.infer.hmc import hmc
from timing import print_row, timed

import jaxmc

ROWS, COLUMNS, WARMUP, DRAWS = 200, 10, 150, 50
rng = np.random.default_rng(0)
features = rng.normal(size=(ROWS, COLUMNS)) + rng.normal(size=(ROWS, 1))
SIGNED = jnp.asarray(
    features * np.sign(features @ rng.normal(0, 0.3, COLUMNS) + rng.logistic(size=ROWS))[:, None]
)


def log_density(slopes):
    return (
        jnp.sum(jax.nn.log_sigmoid(jnp.matmul(SIGNED, slopes, precision="highest"))) - 0.5 * slopes @ slopes
    )


def ours(key, starts):
    return jaxmc.sample(
        log_density,
        starts[0],
        key=key,
        num_chains=len(starts),
        num_draws=DRAWS,
        progress=False,
        dtype=np.float32,
    ).draws


@jax.jit
def numpyro_nuts(key, starts):
    init, step = hmc(lambda x: -log_density(x), algo="NUTS")

    def chain(key, start):
        state = init(start, WARMUP, rng_key=key)
        return jax.lax.scan(lambda s, _: ((s := step(s)), s.z), state, length=WARMUP + DRAWS)[1][WARMUP:]

    return jax.vmap(chain)(jax.random.split(key, len(starts)), starts)


@jax.jit
def blackjax_chees(key, starts):
    first, second = jax.random.split(key)
    keep_nothing = blackjax.adaptation.base.get_filter_adapt_info_fn()
    adaptation = blackjax.chees_adaptation(
        log_density, len(starts), mass_matrix_estimation="diagonal", adaptation_info_fn=keep_nothing
    )
    (states, settings), _ = adaptation.run(first, starts, 0.1, optax.adam(0.25, b1=0, b2=0.95), WARMUP)
    step = jax.vmap(blackjax.dynamic_hmc(log_density, **settings).step)
    keys = jax.random.split(second, (DRAWS, len(starts)))
    return jax.lax.scan(lambda s, key: ((s := step(key, s)[0]), s.position), states, keys)[1].swapaxes(0, 1)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--chains", type=int, nargs="+", default=[256, 1024, 4096, 16_384, 65_536])
print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}, ESS for each second")
print_row(
    "Chains",
    *(f"{name}, {kind}" for name in ("jaxmc", "NumPyro NUTS", "BlackJAX ChEES") for kind in ("cold", "warm")),
    header=True,
)
for count in parser.parse_args().chains:
    starts = rng.uniform(-2, 2, (count, COLUMNS)).astype(np.float32)
    heats = [
        timed(sampler, jax.random.key(seed), starts)
        for sampler in (ours, numpyro_nuts, blackjax_chees)
        for seed in (0, 1)
    ]
    print_row(f"{count:,}", *(f"{jaxmc.ess(draws).min() / seconds:,.0f}" for draws, seconds in heats))
