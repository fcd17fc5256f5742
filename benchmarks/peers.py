"""The peers' set-ups. Each returns draws, their gradient count, and compile, warm-up and sampling seconds."""

import time

import jax
import numpy as np
from timing import timed

WARMUP, PILOT = 1000, 1000


def two_phases(warm_up, draw, keys, start, stage=jax.jit):
    """Run a JAX peer; return draws and its compile, warm-up and sampling seconds."""
    first, second = keys
    warm_up, compile_a = timed(lambda: stage(warm_up).lower(first, start).compile())
    tuned, warmup_s = timed(warm_up, first, start)
    draw, compile_b = timed(lambda: stage(draw).lower(second, tuned).compile())
    (draws, gradients), sampling_s = timed(draw, second, tuned)
    return draws, int(gradients.sum()), compile_a + compile_b, warmup_s, sampling_s


def starts(key, chains, dim):
    return jax.random.uniform(jax.random.fold_in(key, 1), (chains, dim), minval=-2, maxval=2)


def numpyro_nuts(target, key, dense=False):
    """Four chains, two at a time on two host devices, with one compilation for both phases."""
    from numpyro.infer.hmc import hmc

    init, step = hmc(lambda x: -target.log_density(x), algo="NUTS")

    def pilot(state):
        def body(s, _):
            s = step(s)
            return s, (s.z, s.num_steps)

        return jax.lax.scan(body, state, length=PILOT)

    def first_state(k, x):
        return init(x, WARMUP, dense_mass=dense, trajectory_length=None, rng_key=k)

    pairs = jax.random.split(key, (2, 2)), starts(key, 4, target.dim).reshape(2, 2, -1)
    state, init_s = timed(jax.pmap(lambda k, x: jax.lax.map(lambda a: first_state(*a), (k, x))), *pairs)
    run, compile_s = timed(lambda: jax.pmap(lambda s: jax.lax.map(pilot, s)).lower(state).compile())
    (state, _), warmup_s = timed(run, state)
    (_, (draws, steps)), sampling_s = timed(run, state)
    return draws.reshape(4, PILOT, -1), int(steps.sum()), init_s + compile_s, warmup_s, sampling_s


def numpyro_dense(target, key):
    return numpyro_nuts(target, key, dense=True)


def blackjax_fisher(target, key):
    """NUTS with the low-rank Fisher warm-up: two chains, one on each host device."""
    import blackjax

    adaptation = blackjax.window_adaptation_low_rank(
        blackjax.nuts, target.log_density, max_rank=min(target.dim, 100)
    )

    def draw(k, tuned):
        step = blackjax.nuts(target.log_density, **tuned.parameters).step

        def body(s, k):
            s, info = step(k, s)
            return s, (s.position, info.num_integration_steps)

        # The warm-up hands back a fitted centre, not a draw, so the first steps are dropped.
        draws, steps = jax.lax.scan(body, tuned.state, jax.random.split(k, 2 * PILOT))[1]
        return draws[100:], steps

    def warm_up(k, x):
        return adaptation.run(k, x, WARMUP)[0]

    keys = jax.random.split(key, (2, 2))
    return two_phases(warm_up, draw, keys, starts(key, 2, target.dim), jax.pmap)


def blackjax_chees(target, key, chains=64, num_warmup=WARMUP, num_draws=300):
    import blackjax
    import optax
    from blackjax.adaptation.base import get_filter_adapt_info_fn

    adaptation = blackjax.chees_adaptation(
        target.log_density, chains, mass_matrix_estimation="diagonal",
        adaptation_info_fn=get_filter_adapt_info_fn(),
    )  # fmt: skip
    functions = {}

    def warm_up(k, x):
        (state, tuned), _ = adaptation.run(k, x, 0.1, optax.adam(0.25, b1=0, b2=0.95), num_warmup)
        functions.update({n: v for n, v in tuned.items() if callable(v)})
        return state, {n: v for n, v in tuned.items() if not callable(v)}

    def draw(k, tuned):
        step = jax.vmap(blackjax.dynamic_hmc(target.log_density, **tuned[1], **functions).step)

        def body(s, k):
            s, info = step(jax.random.split(k, chains), s)
            return s, (s.position, info.num_integration_steps)

        draws, steps = jax.lax.scan(body, tuned[0], jax.random.split(k, num_draws))[1]
        return draws.swapaxes(0, 1), steps

    return two_phases(warm_up, draw, jax.random.split(key), starts(key, chains, target.dim))


def nutpie_low_rank(target, key):
    """nutpie on the same JAX function. Its warm-up share is taken from its gradient counts."""
    import nutpie
    from nutpie.compiled_pyfunc import from_pyfunc

    compiled = jax.jit(jax.value_and_grad(target.log_density))
    _, compile_s = timed(compiled, np.zeros(target.dim))

    def value_and_grad(x):
        value, grad = compiled(x)
        return float(value), np.asarray(grad)

    model = from_pyfunc(
        target.dim, lambda: value_and_grad, lambda *_: lambda x: {"x": np.array(x)},
        [np.dtype(float)], [(target.dim,)], ["x"],
    )  # fmt: skip
    seed = int(jax.random.randint(key, (), 1, 2**30))
    start = time.perf_counter()
    trace = nutpie.sample(
        model, chains=4, draws=PILOT, seed=seed, progress_bar=False,
        adaptation="low_rank", mass_matrix_eigval_cutoff=2.0,
    )  # fmt: skip
    seconds = time.perf_counter() - start
    kept, spent = int(trace.sample_stats.n_steps.sum()), int(trace.warmup_sample_stats.n_steps.sum())
    share = kept / (kept + spent)
    return trace.posterior.x.values, kept, compile_s, seconds * (1 - share), seconds * share


PEERS = {
    f.__name__: f for f in (numpyro_dense, numpyro_nuts, blackjax_fisher, blackjax_chees, nutpie_low_rank)
}


ON_TWO_DEVICES = ("numpyro_nuts", "numpyro_dense", "blackjax_fisher")
