"""Many logistic regressions: `warmup` and `run` under vmap, and `sample_each`, beside BlackJAX.

Milliseconds for each fit to reach an ESS of 400 in every coordinate, in float32, warm-up included and
compilation apart. Sampling time is scaled to the median fit's ESS. `sample_each` is timed whole, with its
default float64, its checks and its overshoot. On a CPU, BlackJAX is fastest with one chain after another on
each core, and on an accelerator under vmap.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from timing import print_row, timed

import jaxmc
from jaxmc.base.limits import num_cores

WANTED_ESS = 400


def log_density(slopes, signed):
    return jax.nn.log_sigmoid(signed @ slopes).sum() - 0.5 * jnp.sum((slopes / 2.5) ** 2)


def data_sets(fits, rows, columns):
    """Correlated predictors on unequal scales, each row with the sign of its outcome."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(fits, rows, columns)) + rng.normal(size=(fits, rows, 1))
    x *= np.geomspace(0.3, 2, columns)
    chance = (x * rng.normal(0, 0.4, (fits, 1, columns))).sum(-1)
    return jnp.asarray(x * np.sign(chance - rng.logistic(size=chance.shape))[..., None], np.float32)


def ours(key, signed):
    starts = 0.3 * jax.random.normal(key, (8, signed.shape[1]))
    kernel, state = jaxmc.warmup(jaxmc.HMC(log_density, args=(signed,)), starts, key=key, num_steps=60)
    return jaxmc.run(kernel, state, key=key, num_steps=100).draws, 100 / 160


def theirs(over, key, signed):
    import blackjax  # It starts JAX's backend, after which the number of devices is fixed.

    def target(slopes):
        return log_density(slopes, signed)

    def chain(key):
        first, second = jax.random.split(key)
        adaptation = blackjax.window_adaptation(blackjax.nuts, target, is_mass_matrix_diagonal=False)
        (state, tuned), info = adaptation.run(first, jnp.zeros(signed.shape[1]), 200)

        def step(state, key):
            state, info = blackjax.nuts(target, **tuned).step(key, state)
            return state, (state.position, info.num_integration_steps)

        draws, steps = jax.lax.scan(step, state, jax.random.split(second, 300))[1]
        return draws, steps.sum() / (steps.sum() + info.info.num_integration_steps.sum())

    return over(chain)(jax.random.split(key, 2))


def looped(function):
    return lambda *rows: jax.lax.map(lambda row: function(*row), rows)


def measure(fit_all, signed):
    """Milliseconds for each fit, and the seconds of compilation."""
    keys = jax.random.split(jax.random.key(0), len(signed))
    (_, first), ((draws, share), second) = (timed(fit_all, keys, signed) for _ in range(2))
    draws, share = np.asarray(draws).reshape(-1, *draws.shape[-3:]), np.asarray(share).mean()
    ess = np.median([jaxmc.ess(each).min() for each in draws[:50]])
    return float(1e3 * second / len(signed) * (1 - share + share * WANTED_ESS / ess)), first - second


def each(signed):
    """Milliseconds for each fit, and the seconds of compilation."""
    options = {"args": [(own,) for own in np.asarray(signed)], "target_ess": WANTED_ESS, "progress": False}

    def fit_all():
        jaxmc.sample_each(log_density, np.zeros(signed.shape[-1]), key=jax.random.key(0), **options)

    (_, first), (_, second) = timed(fit_all), timed(fit_all)
    return 1e3 * second / len(signed), first - second


def table(shapes):
    over = looped if jax.default_backend() == "cpu" else jax.vmap
    spread = jax.pmap(over(lambda *fit: theirs(over, *fit)))

    def peer(*batch):
        return spread(*(each.reshape(jax.device_count(), -1, *each.shape[1:]) for each in batch))

    names = "BlackJAX", "Under `vmap`", "`sample_each`"
    columns = *(f"{name}, ms" for name in names), "Ratios", "Compilation of the three, s"
    print_row("Fits", "Rows", "Columns", *columns, header=True)
    for fits, *shape in shapes:
        signed = data_sets(fits - fits % jax.device_count(), *shape)
        times, compiling = zip(
            measure(peer, signed), measure(jax.jit(jax.vmap(ours)), signed), each(signed), strict=True
        )
        ratios = ", ".join(f"{times[0] / own:.1f}x" for own in times[1:])
        print_row(f"{len(signed):,}", *shape, *times, ratios, ", ".join(f"{s:.1f}" for s in compiling))


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    jax.config.update("jax_num_cpu_devices", num_cores())
    table([(1000, 100, 8), (700, 60, 11), (200, 400, 20)])


if __name__ == "__main__":
    main()
