"""What every kernel must do. A new kernel needs one line in KERNELS."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from scipy import stats

import jaxmc
from jaxmc.core.run import start
from jaxmc.core.searching import SearchingKernel
from tests.support import SIGMAS

RHO, SHAPE, RATE = 0.6, 3.0, 2.0
POSITIVE = {"rate": jaxmc.positive}


def log_density(position, rate):
    """A correlated normal pair, and an independent Gamma(3, rate): skewed, with a wall."""
    (a, b), gamma = position["pair"], position["rate"]
    return -0.5 * (a**2 + (b - RHO * a) ** 2 / (1 - RHO**2)) + (SHAPE - 1) * jnp.log(gamma) - rate * gamma


def exact_draws(size, dtype=np.float32):
    rng = np.random.default_rng(0)
    pair = rng.multivariate_normal([0, 0], [[1, RHO], [RHO, 1]], size)
    return {"pair": pair.astype(dtype), "rate": rng.gamma(SHAPE, 1 / RATE, size).astype(dtype)}


STARTS, KEY = exact_draws(100_000), jax.random.key(1)


def drift(key, position):
    point, unravel = ravel_pytree(position)
    return unravel(0.5 * point + 0.3 + 0.7 * jax.random.normal(key, point.shape, point.dtype))


def log_drift(candidate, position):
    return -0.5 * ((ravel_pytree(candidate)[0] - 0.5 * ravel_pytree(position)[0] - 0.3) / 0.7) ** 2


def wide(key):
    first, second = jax.random.split(key)
    return {"pair": 1.5 * jax.random.normal(first, (2,)), "rate": 2 * jax.random.exponential(second)}


def log_wide(candidate):
    return -0.5 * jnp.sum((candidate["pair"] / 1.5) ** 2) - candidate["rate"] / 2


DIAGONAL = jaxmc.DiagonalMetric([1.0, 0.8, 0.5])
LOW_RANK = jaxmc.LowRankMetric([0.8, 0.7, 0.6], [[0.8], [0.6], [0.0]], [1.7])
DENSE = jaxmc.DenseMetric([[1.0, 0.1, 0.0], [0.6, 0.8, 0.0], [0.1, -0.2, 0.6]])

WALK, LANGEVIN = partial(jaxmc.RandomWalk, step_size=0.9), partial(jaxmc.MALA, step_size=0.9)


def draw_rate(key, position, rate):
    return jax.random.exponential(key, (int(SHAPE),), position["rate"].dtype).sum() / rate


def init(kernel, position):
    return jax.vmap(kernel.init)(position) if kernel.ensemble else kernel.init(position)


def take(tree, index):
    return jax.tree.map(lambda leaf: leaf[index], tree)


KERNELS = {
    "random_walk": partial(jaxmc.RandomWalk, step_size=0.8),
    "random_walk_uniform": partial(jaxmc.RandomWalk, step_size=1.5, noise="uniform", metric=DIAGONAL),
    "random_walk_own_noise": partial(jaxmc.RandomWalk, step_size=0.6, noise=jax.random.exponential),
    "random_walk_constrained": partial(jaxmc.RandomWalk, step_size=1.0, metric=DENSE, constraints=POSITIVE),
    "hastings": partial(jaxmc.MetropolisHastings, proposal=drift, log_proposal=log_drift),
    "independence": partial(jaxmc.MetropolisHastings, proposal=wide, log_proposal=log_wide, independent=True),
    "mala": partial(jaxmc.MALA, step_size=0.8),
    "mala_low_rank": partial(jaxmc.MALA, step_size=1.2, metric=LOW_RANK, constraints=POSITIVE),
    "hmc": partial(jaxmc.HMC, step_size=0.5, num_steps=3),
    "hmc_dense": partial(jaxmc.HMC, num_steps=2, step_size=0.9, jitter=0.5, metric=DENSE),
    "hmc_as_tuned": partial(
        jaxmc.HMC,
        step_size=1.1,
        trajectory_length=2.0,
        jitter=0.5,
        short_steps=0.3,
        frequency=1.0,
        metric=LOW_RANK,
        constraints=POSITIVE,
    ),
    "barker": partial(jaxmc.Barker, step_size=1.3, metric=DENSE, constraints=POSITIVE),
    "microcanonical": partial(jaxmc.Microcanonical, step_size=1.1, num_steps=2, metric=LOW_RANK),
    "nuts": partial(jaxmc.NUTS, step_size=0.4, max_depth=4, metric=DIAGONAL),
    "slice": partial(jaxmc.Slice, step_size=0.7, metric=DENSE),
    "elliptical": partial(jaxmc.EllipticalSlice, mean=[0.2, 0, 0.5], metric=DENSE, constraints=POSITIVE),
    "adaptive": partial(jaxmc.AdaptiveMetropolis, step_size=0.8),
    "stretch": partial(jaxmc.Stretch, constraints=POSITIVE),
    "cycle": partial(jaxmc.Cycle, kernels=[WALK, LANGEVIN], order="random", constraints=POSITIVE),
    "mixture": partial(
        jaxmc.Mixture, kernels=[LANGEVIN, partial(jaxmc.Cycle, kernels=[WALK])], weights=[1, 3]
    ),
    "gibbs": partial(jaxmc.Gibbs, blocks={("pair",): LANGEVIN, "rate": WALK}, constraints=POSITIVE),
    "gibbs_exact": partial(jaxmc.Gibbs, blocks={"pair": WALK, "rate": draw_rate}, order="random"),
    "tempering": partial(jaxmc.ParallelTempering, kernel=WALK, inverse_temperatures=[0, 0.4, 1], width=1.5),
}

BURN_IN = {jaxmc.AdaptiveMetropolis: 60, jaxmc.ParallelTempering: 40}
"""These keep more than a position, and an exact draw of that alone is not stationary for the rest."""


@pytest.fixture(params=KERNELS)
def kernel(request):
    kernel = KERNELS[request.param](log_density, args=(np.float32(RATE),))
    if not isinstance(kernel, (SearchingKernel, *BURN_IN)):  # Those take longer to run than to compile.
        request.getfixturevalue("quick_compilation")
    return kernel


def assert_still_exact(ends):
    """`ends` came from `STARTS`, in their order."""
    ends = jax.tree.map(lambda end, start: np.reshape(end, start.shape), ends, STARTS)
    assert np.mean(ends["rate"] != STARTS["rate"]) > 0.15, "the chains did not move"

    # Starts and ends have one law, so no feature changes on average. Pairing them sharpens the test.
    def features(position):
        a, b = np.asarray(position["pair"], float).T
        gamma = stats.gamma.cdf(position["rate"], SHAPE, scale=1 / RATE)
        u = np.stack([stats.norm.cdf(a), stats.norm.cdf((b - RHO * a) / np.sqrt(1 - RHO**2)), gamma])
        return np.concatenate([u, (u - 0.5) ** 2, u < 0.02, u > 0.98, (u - 0.5) * (np.roll(u, 1, 0) - 0.5)])

    change = features(ends) - features(STARTS)
    sigmas = np.abs(change.mean(1)) / (change.std(1) / np.sqrt(change.shape[1]))
    assert sigmas.max() < SIGMAS, f"exact draws became inexact by {sigmas.max():.1f} standard errors"


def assert_a_run_is_exact(kernel):
    burn_in = BURN_IN.get(type(kernel), 0)
    steps = 5 + burn_in
    state = jaxmc.run(kernel, STARTS, key=KEY, burn_in=burn_in, num_steps=steps, thin=steps).state
    _, fresh, _ = start(kernel, state.position, None)
    chex.assert_trees_all_close(state._replace(memory=fresh.memory), fresh, rtol=1e-3, atol=1e-4)
    assert_still_exact(state.position)


def test_a_run_keeps_exact_draws_exact_and_cached_values_fresh(kernel):
    assert_a_run_is_exact(kernel)


def test_one_program_steps_exactly_and_as_a_plain_call_does_for_any_data_and_step_size(kernel):
    chex.clear_trace_counter()

    @jax.jit
    @partial(jax.vmap, in_axes=(None, 0, 0))
    @chex.assert_max_traces(n=1)
    def program(kernel, position, keys):
        first = init(kernel, position)
        return first, jax.lax.scan(lambda state, key: (kernel(state, key), None), first, keys)[0]

    batch = (100, 1000) if kernel.ensemble else (100_000,)
    starts = jax.tree.map(lambda leaf: leaf.reshape(*batch, *leaf.shape[1:]), STARTS)
    keys = jax.random.split(KEY, (batch[0], 1))
    first, moved = jax.device_get(program(kernel, starts, keys))
    chex.assert_trees_all_equal_shapes_and_dtypes(starts, moved.position)
    assert moved.log_density.dtype == np.float32
    if type(kernel) not in BURN_IN:
        assert_still_exact(moved.position)

    row = np.nonzero(moved.position["rate"] != starts["rate"])[0][0]
    plain = kernel(jax.device_put(take(first, row)), keys[row, 0])
    chex.assert_trees_all_close(plain, take(moved, row), rtol=1e-3, atol=1e-4)

    changed = kernel.replace(args=(np.float32(0.01),))
    if hasattr(kernel, "step_size"):
        changed = changed.replace(step_size=jnp.float32(0.05))
    fresh, moved = jax.device_get(program(changed, starts, keys))
    expected, _ = program(changed, moved.position, keys)
    np.testing.assert_allclose(moved.log_density, expected.log_density, rtol=1e-4, atol=1e-4)
    assert np.all(fresh.log_density > first.log_density)


class NoHastingsTerm(jaxmc.MALA):
    def propose(self, state, noise, shared):
        return super().propose(state, noise, shared)._replace(forward=0.0, backward=0.0)


class WarmMomentum(jaxmc.HMC):
    def propose(self, state, noise, shared):
        return super().propose(state, (1.03 * noise[0], noise[1]), shared)


class NoJacobian(jaxmc.RandomWalk):
    def constrain(self, free):
        return super().constrain(free)[0], 0.0


class LastLeaf(jaxmc.NUTS):
    def proceed(self, search, uniforms):
        return super().proceed(search, uniforms.at[0].set(0))


class Frozen(jaxmc.Kernel):
    def step(self, state, key):
        return state, jaxmc.RandomWalk(self.log_density, args=self.args).step(state, key)[1]


@pytest.mark.parametrize(
    ("broken", "complaint"),
    [
        (partial(NoHastingsTerm, step_size=0.5), "inexact"),
        (partial(WarmMomentum, step_size=0.5, num_steps=3), "inexact"),
        (partial(NoJacobian, step_size=0.8, constraints=POSITIVE), "inexact"),
        (partial(jaxmc.MetropolisHastings, proposal=drift, log_proposal=None), "inexact"),
        (partial(LastLeaf, step_size=0.6, max_depth=3), "inexact"),
        (partial(jaxmc.Gibbs, blocks={"pair": WALK, "rate": lambda *a: 1.02 * draw_rate(*a)}), "inexact"),
        (Frozen, "did not move"),
    ],
)
def test_a_broken_kernel_fails(broken, complaint):
    with pytest.raises(AssertionError, match=complaint):
        assert_a_run_is_exact(broken(log_density, args=(RATE,)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_structure_and_dtype_are_stable(kernel, dtype):
    position = take(exact_draws(8, dtype), slice(None) if kernel.ensemble else 0)
    with jax.enable_x64(True), jax.numpy_rank_promotion("raise"):
        state = jax.eval_shape(partial(init, kernel), position)
        moved, info = jax.eval_shape(kernel.step, state, jax.random.key(0))
    chex.assert_trees_all_equal_shapes_and_dtypes(state, moved)
    chex.assert_trees_all_equal_shapes_and_dtypes(position, moved.position)
    assert moved.log_density.dtype == dtype
    assert all(jnp.shape(leaf) == moved.log_density.shape for leaf in info)
