"""Time each kernel beside a peer's version of it: python benchmarks/kernels.py [name]

Both sides run the same number of chains and steps on the same target in float32, and keep every draw. JAX
peers run under vmap and scan. Times are nanoseconds for each chain and step, after compilation.
"""

import sys
from functools import partial

import blackjax
import emcee
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from blackjax.mcmc.integrators import isokinetic_velocity_verlet
from blackjax.mcmc.slice import stepping_out
from numpyro import infer
from timing import best_of, print_row

import jaxmc

CHAINS, STEPS, KEY = 1024, 50, jax.random.key(0)


def ours(kernel, starts):
    return lambda: jaxmc.run(kernel, starts, key=KEY, num_steps=STEPS).draws


def scanned(init, step, starts, position=lambda state: state.position):
    @jax.jit
    def run(key, starts):
        def advance(states, key):
            states = jax.vmap(step)(jax.random.split(key, CHAINS), states)
            return states, position(states)

        return jax.lax.scan(advance, jax.vmap(init)(starts), jax.random.split(key, STEPS))[1]

    return lambda: run(KEY, starts)


def of_blackjax(algorithm, starts):
    return scanned(algorithm.init, lambda key, state: algorithm.step(key, state)[0], starts)


def of_numpyro(kernel, starts):
    def init(start):
        return kernel.init(KEY, 0, start, (), {})

    def step(key, state):
        return kernel.sample(state._replace(rng_key=key), (), {})

    return scanned(init, step, starts, lambda state: state.z)


def of_emcee(scales, starts):
    def run():
        sampler = emcee.EnsembleSampler(
            CHAINS, len(scales), lambda x: -0.5 * ((x / scales) ** 2).sum(1), vectorize=True
        )
        return sampler.run_mcmc(np.asarray(starts, float), STEPS, skip_initial_state_check=True).coords

    return run


def continuous(size):
    scales = np.geomspace(1, 5, size).astype(np.float32)
    starts, ones = scales * jax.random.normal(KEY, (CHAINS, size)), jnp.ones(size)

    def log_density(x):
        return -0.5 * jnp.sum((x / scales) ** 2)

    step = 1.2 / size**0.25
    nuts = ours(jaxmc.NUTS(log_density, step), starts)
    yield "NUTS", "BlackJAX", nuts, of_blackjax(blackjax.nuts(log_density, step, ones), starts)
    fixed = {
        "potential_fn": lambda x: -log_density(x),
        "step_size": step,
        "adapt_step_size": False,
        "adapt_mass_matrix": False,
    }
    yield "NUTS", "NumPyro", nuts, of_numpyro(infer.NUTS(**fixed), starts)
    peer = blackjax.adjusted_mclmc(
        log_density, step * size**0.5, num_integration_steps=10, integrator=isokinetic_velocity_verlet
    )
    yield (
        "Microcanonical",
        "BlackJAX",
        ours(jaxmc.Microcanonical(log_density, step, 10), starts),
        of_blackjax(peer, starts),
    )
    yield (
        "Barker",
        "BlackJAX",
        ours(jaxmc.Barker(log_density, step), starts),
        of_blackjax(blackjax.barker(log_density, step), starts),
    )
    peer = blackjax.slice_sampling(log_density, width=2.2, interval=stepping_out, max_expansions=32)
    yield "Slice", "BlackJAX", ours(jaxmc.Slice(log_density, 2.2), starts), of_blackjax(peer, starts)
    kernel = jaxmc.EllipticalSlice(log_density, metric=jaxmc.DiagonalMetric(1.5 * scales))
    peer = blackjax.elliptical_slice(
        lambda x: log_density(x) * (1 - 1 / 1.5**2), mean=0 * ones, cov=jnp.square(1.5 * scales)
    )
    yield "EllipticalSlice", "BlackJAX", ours(kernel, starts), of_blackjax(peer, starts)
    stretch = ours(jaxmc.Stretch(log_density), starts)
    yield "Stretch", "emcee", stretch, of_emcee(scales, starts)

    rows = jax.random.normal(KEY, (10_000, size))
    posterior = jaxmc.Posterior(log_density, lambda x, rows: jax.nn.log_sigmoid(rows @ x))
    peer = blackjax.sgld(
        blackjax.sgmcmc.gradients.grad_estimator(log_density, posterior.log_likelihood, len(rows))
    )

    def langevin(key, x):
        first, second = jax.random.split(key)
        return peer.step(first, x, rows[jax.random.randint(second, (32,), 0, len(rows))], 0.001**2 / 2)

    kernel = jaxmc.SGLD(posterior, 0.001, batch_size=32, args=(rows,))
    yield "SGLD", "BlackJAX", ours(kernel, starts), scanned(peer.init, langevin, starts, lambda x: x)


def discrete(size):
    """A normal about each of `size` categories.

    A step is a sweep of the categories and one move of the rest.
    """
    logits = jnp.log(jnp.array([1.0, 2, 5]) / 8)

    def model():
        z = numpyro.sample("z", dist.Categorical(logits=logits).expand([size]))
        numpyro.sample("x", dist.Normal(z, 1))

    def log_density(at):
        return logits[at["z"]].sum() - 0.5 * jnp.sum((at["x"] - at["z"]) ** 2)

    starts = {"x": jnp.zeros((CHAINS, size)), "z": jnp.zeros((CHAINS, size), int)}
    hmc = infer.HMC(
        model,
        step_size=0.3,
        num_steps=5,
        trajectory_length=None,
        adapt_step_size=False,
        adapt_mass_matrix=False,
    )
    for name, options in {"Categorical": {}, "BitFlip": {"random_walk": True, "modified": True}}.items():
        blocks = {
            "z": partial(getattr(jaxmc, name), values=3, num_moves=None),
            "x": jaxmc.HMC(log_density, 0.3, 5),
        }
        peer = infer.DiscreteHMCGibbs(hmc, **options)
        state = peer.init(KEY, 0, None, (), {})
        theirs = scanned(
            lambda _, state=state: state,
            lambda key, state, peer=peer: peer.sample(state._replace(rng_key=key), (), {}),
            starts,
            lambda state: state.z,
        )
        yield f"Gibbs of {name} and HMC", "NumPyro", ours(jaxmc.Gibbs(log_density, blocks), starts), theirs


def flips():
    """With `change`, the cost of a flip should not grow with the number of spins."""

    def change(spins, site, value):
        return 0.3 * (value - spins[site]) * (spins[site - 1] + spins[(site + 1) % len(spins)])

    print_row("Spins on a ring", "ns a flip, with `change`", "Without", header=True)
    for size in (100, 10_000):
        cells = []
        for given, steps in (change, 200_000), (None, 2000):
            kernel = jaxmc.BitFlip(lambda s: 0.3 * jnp.sum(s * jnp.roll(s, 1)), values=(-1, 1), change=given)
            run = partial(
                jaxmc.run, kernel, np.ones((64, size), np.int8), key=KEY, num_steps=steps, thin=steps
            )
            cells.append(f"{1e9 * best_of(2, run) / 64 / steps:,.0f}")
        print_row(f"{size:,}", *cells)


wanted = "".join(sys.argv[1:])
print_row("Kernel", "Dimensions", "Peer", "jaxmc", "The peer", "Ratio", header=True)
for size in (10, 100):
    for name, peer, *calls in (*continuous(size), *discrete(size)):
        if wanted in name:
            fast, slow = (1e9 * best_of(4, call) / CHAINS / STEPS for call in calls)
            print_row(name, size, peer, f"{fast:,.0f}", f"{slow:,.0f}", f"{slow / fast:.1f}x")
if wanted in "flips":
    print()
    flips()
