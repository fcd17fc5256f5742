"""What derivatives cost, and the variance of the finite-step gradient beside a score estimator's."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from timing import best_of, print_row, timed

import jaxmc

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
SIZE, CHAINS = 1000, 16_384


def normal(x, scales):
    return -0.5 * jnp.sum((x / scales) ** 2)


def network(x, weights):
    first, second = weights[:900].reshape(9, 100), weights[900:]
    return jnp.tanh(x @ first) @ second - 0.5 * jnp.sum(x**2)


def mixture(x, centres):
    return jax.nn.logsumexp(-0.5 * jnp.sum((x - centres.reshape(100, 10)) ** 2, 1))


def spread(x, *_):
    return jnp.mean(x**2)


def costs():
    print_row(
        "Call, with 1,000 parameters",
        "Value, ms",
        "Value and gradient, ms",
        "Ratio",
        "First call, s",
        header=True,
    )
    ones, small = jnp.ones(SIZE), jnp.asarray(RNG.normal(0, 0.1, SIZE), jnp.float32)

    def mean_of(log_density):
        return lambda theta, draws: jaxmc.expectation(spread, log_density, draws, (theta,))

    def after(kind, theta, starts):
        return jaxmc.expectation_after(spread, kind(normal, args=(theta,)), starts, key=KEY, num_steps=50)

    def bound(theta, _):
        path = jaxmc.AnnealingPath.around(np.zeros(SIZE))
        return jaxmc.evidence_bound(normal, path, key=KEY, args=(theta,), num_particles=256)

    for name, function, theta, shape in [
        ("`expectation`, normal", mean_of(normal), ones, (16, 1000, SIZE)),
        ("`expectation`, neural energy", mean_of(network), small, (16, 1000, 9)),
        ("`expectation`, mixture", mean_of(mixture), small, (16, 1000, 10)),
        (
            "`expectation_after`, 50 random-walk steps",
            partial(after, partial(jaxmc.RandomWalk, step_size=0.07)),
            ones,
            (128, SIZE),
        ),
        (
            "`expectation_after`, 50 MALA steps",
            partial(after, partial(jaxmc.MALA, step_size=0.5)),
            ones,
            (128, SIZE),
        ),
        ("`evidence_bound`, 16 steps", bound, ones, (1,)),
    ]:
        data, both = jax.random.normal(KEY, shape), jax.jit(jax.value_and_grad(function))
        first = timed(both, theta, data)[1]
        value, slope = best_of(8, jax.jit(function), theta, data), best_of(8, both, theta, data)
        print_row(name, 1e3 * value, 1e3 * slope, slope / value, first)


def scored(f, kernel, starts, num_steps):
    """Each chain's value, with the score of its accept decisions about the mean of all chains as baseline."""

    def chain(position, key):
        def step(state, key):
            state, info = kernel.step(state, key)
            chance = jnp.where(info.accepted, info.acceptance_rate, 1 - info.acceptance_rate)
            return state, jnp.log(chance)

        state, logs = jax.lax.scan(step, kernel.init(position), jax.random.split(key, num_steps))
        return f(state.position), logs.sum()

    values, logs = jax.vmap(chain)(starts, jax.random.split(KEY, len(starts)))
    values += stop_gradient(values - values.mean()) * (logs - stop_gradient(logs))
    return values.reshape(32, -1).mean(1)


def variances():
    print_row(
        "Kernel and parameter",
        "Steps",
        "Score: variance",
        "ms",
        "Coupled: variance",
        "ms",
        "Gain for equal time",
        header=True,
    )

    def quartic(x, s):
        return -jnp.sum(x**4) / (4 * s**4)

    def ring(spins, coupling):
        return coupling * jnp.sum(spins * jnp.roll(spins, 1))

    cases = [
        (
            "Random walk, quartic's scale",
            lambda s: jaxmc.RandomWalk(quartic, 1.5, args=(s,)),
            spread,
            np.ones(1),
            1.0,
        ),
        (
            "Random walk, its step size",
            lambda h: jaxmc.RandomWalk(quartic, h, args=(1.0,)),
            spread,
            np.ones(1),
            1.5,
        ),
        (
            "MALA, scale in 10 dimensions",
            lambda s: jaxmc.MALA(normal, 1.0, args=(s,)),
            spread,
            np.ones(10),
            1.0,
        ),
        (
            "Bit flips, coupling of 16 spins",
            lambda c: jaxmc.BitFlip(ring, (-1, 1), args=(c,)),
            lambda x: ring(x, 1 / 16),
            np.ones(16, int),
            0.4,
        ),
    ]
    for name, make, f, start, theta in cases:
        starts = np.tile(start, (CHAINS, 1))
        for num_steps in (5, 50, 500):
            row = []
            for estimator in (scored, partial(jaxmc.expectation_after, key=KEY, replicates=True)):
                slopes = jax.jit(
                    jax.jacfwd(
                        lambda t, e=estimator, n=num_steps, f=f, m=make, s=starts: e(f, m(t), s, num_steps=n)
                    )
                )
                row += [
                    CHAINS * float(jaxmc.Estimate.of(slopes(theta)).standard_error) ** 2,
                    1e3 * best_of(2, slopes, theta),
                ]
            print_row(name, num_steps, *row, row[0] * row[1] / (row[2] * row[3]))


if __name__ == "__main__":
    costs()
    print()
    variances()
