"""Every GPU figure of the docs, beside NumPyro and BlackJAX, in under 8 minutes.

The first table gives seconds to a least bulk and tail ESS of 10,000 on logistic regressions, with warm-up.
jaxmc is timed whole. A peer runs in float32, and its sampling time is scaled to that ESS. LAPS makes one draw
of each chain, which counts as independent, and compiles at every call.
"""

import argparse
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import many_fits
import numpy as np
import steps
from blackjax.adaptation.laps import laps
from numpyro.infer.hmc import hmc
from peers import blackjax_chees, starts, two_phases
from timing import print_row, timed

import jaxmc

WANTED_ESS, WARMUP, DRAWS = 10_000, 300, 100


def log_density(slopes, signed):
    return (
        jnp.sum(jax.nn.log_sigmoid(jnp.matmul(signed, slopes, precision="highest"))) - 0.5 * slopes @ slopes
    )


def regression(rows, columns):
    """Correlated predictors, each row with the sign of its outcome."""
    rng = np.random.default_rng(0)
    features = rng.normal(size=(rows, columns)) + rng.normal(size=(rows, 1))
    labels = rng.logistic(size=rows) < features @ rng.normal(size=columns) / columns**0.5
    return np.where(labels[:, None], features, -features).astype(np.float32)


def numpyro_dense(target, key, chains):
    init, step = hmc(lambda x: -target.log_density(x), algo="NUTS")

    def advance(states, length):
        return jax.lax.scan(
            lambda s, _: ((s := jax.vmap(step)(s)), (s.z, s.num_steps)), states, length=length
        )

    def warm_up(key, x):
        first = jax.vmap(lambda k, x: init(x, WARMUP, dense_mass=True, trajectory_length=None, rng_key=k))
        return advance(first(jax.random.split(key, chains), x), WARMUP)[0]

    def draw(_, states):
        draws, gradients = advance(states, DRAWS)[1]
        return draws.swapaxes(0, 1), gradients

    return two_phases(warm_up, draw, jax.random.split(key), starts(key, chains, target.dim))


def blackjax_laps(target, key, chains):
    def first(key):
        return jax.random.uniform(key, (target.dim,), minval=-2, maxval=2)

    mesh = jax.sharding.Mesh(jax.devices()[:1], "chains")
    return laps(target.log_density, first, target.dim, 500, 300, chains, mesh, key, diagnostics=False)[
        -1
    ].position


def race(rows, columns, peer_chains, laps_chains):
    signed, key = regression(rows, columns), jax.random.key(0)
    on_device = jnp.asarray(signed)
    target = SimpleNamespace(dim=columns, log_density=lambda slopes: log_density(slopes, on_device))

    def show(name, draws, cold, warm):
        gap = np.abs(np.mean(draws, (0, 1), float) - mean) / sd
        print_row(f"{rows:,} x {columns}", name, f"{len(draws):,}", float(cold), warm, float(gap.max()))

    for dtype in (np.float64, np.float32):

        def ours(key, dtype=dtype):
            options = {"args": (signed,), "target_ess": WANTED_ESS, "progress": False, "dtype": dtype}
            return jaxmc.sample(log_density, np.zeros(columns), key=key, **options)

        (result, cold), (_, warm) = timed(ours, key), timed(ours, jax.random.key(1))
        if dtype is np.float64:
            mean, sd = result.draws.mean((0, 1)), result.draws.std((0, 1))
        show(
            f"jaxmc, {dtype.__name__}" + " (not converged)" * (not result.converged), result.draws, cold, warm
        )
    for name, (draws, _, compiling, warming, sampling) in (
        ("NumPyro NUTS, dense", numpyro_dense(target, key, peer_chains)),
        ("BlackJAX ChEES", blackjax_chees(target, key, peer_chains, WARMUP, DRAWS)),
    ):
        draws = np.asarray(draws)
        warm = warming + sampling * WANTED_ESS / min(jaxmc.ess(draws).min(), jaxmc.ess(draws, "tail").min())
        show(name, draws, compiling + warm, float(warm))
    ends, seconds = timed(blackjax_laps, target, key, laps_chains)
    show("BlackJAX LAPS", np.asarray(ends)[:, None], seconds, "")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=["race", "steps", "fits"], default=["race", "steps", "fits"]
    )
    parser.add_argument("--small", action="store_true", help="tiny sizes, to try the script on a CPU")
    options = parser.parse_args()
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}")
    if "race" in options.only:
        print_row(
            "Data", "Sampler", "Chains", "Cold, s", "Warm, s", "Largest gap to jaxmc's means, sd", header=True
        )
        for sizes in (
            [(50, 3, 8, 64)] if options.small else [(1000, 25, 256, 10_240), (50_000, 100, 64, 10_240)]
        ):
            race(*sizes)
    if "steps" in options.only:
        steps.table(*((64, 10, [2]) if options.small else (4096, 1000)))
    if "fits" in options.only:
        many_fits.table([(32, 20, 2) if options.small else (4096, 100, 8)])
