"""The numbers that are sampled are the numbers that were given."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import jaxmc
from tests.support import assert_follows, assert_mean, assert_within, normal, sample

KEY = jax.random.key(0)
TIMES = 1.7e9 + 2 * np.arange(50.0)
HEIGHTS = 0.5 * (TIMES - TIMES[0]) + np.random.default_rng(0).normal(size=50)
SPREAD = np.sum((TIMES - TIMES[0]) ** 2)
SLOPE = stats.norm(HEIGHTS @ (TIMES - TIMES[0]) / SPREAD, SPREAD**-0.5)


def line(slope, times):
    return -0.5 * jnp.sum((HEIGHTS - slope * (times - times[0])) ** 2)


@pytest.mark.parametrize("held", [np.asarray, np.float32, jnp.asarray])
@pytest.mark.parametrize("in_args", [True, False])
def test_a_logistic_regression_written_with_probabilities(held, in_args):
    rng = np.random.default_rng(1)
    x = rng.normal(0, 3, 300).astype(np.float32).astype(float)
    y = (rng.random(300) < special.expit(2 * x)).astype(float)
    grid = np.linspace(0.5, 4, 2001)
    weights = special.softmax(special.log_expit(np.outer(grid, x * (2 * y - 1))).sum(1) - grid**2 / 200)
    mean, data = weights @ grid, (held(x), held(y))

    def log_density(b, x=data[0], y=data[1]):
        p = jax.nn.sigmoid(b.astype(x.dtype) * x)
        return jnp.sum(y * jnp.log(p) + (1 - y) * jnp.log(1 - p)) - b**2 / 200

    draws = sample(log_density, jnp.zeros(()), args=data if in_args else ()).draws
    assert_mean(draws, mean)
    assert_mean((draws - mean) ** 2, weights @ (grid - mean) ** 2)


def test_an_exponential_of_float32_data_does_not_overflow():
    x = jnp.array([89.0, 91.0])
    assert_follows(sample(lambda m: normal(m - jnp.log1p(jnp.exp(x)).mean()), 0.0).draws, stats.norm(90))


def numpyro_line(times):
    slope = numpyro.sample("slope", dist.Normal(0, 100))
    numpyro.sample("y", dist.Normal(slope * (jnp.asarray(times) - times[0])), obs=HEIGHTS)


def numpy_line(slope, times):
    np.testing.assert_array_equal(times, TIMES, strict=True)
    return -0.5 * np.sum((HEIGHTS - slope * (times - times[0])) ** 2)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: sample(line, 0.0, args=(TIMES,)).draws,
        lambda: sample(line, 0.0, args=(TIMES.astype(int),)).draws,
        lambda: sample(lambda slope: line(slope, jnp.asarray(TIMES)), 0.0).draws,
        lambda: sample(jaxmc.black_box(numpy_line), 0.0, args=(TIMES,)).draws,
        lambda: jaxmc.sample_each(line, 0.0, key=KEY, args=[(TIMES,)] * 2, progress=False)[1].draws,
        lambda: jaxmc.sample_numpyro(numpyro_line, TIMES, key=KEY, progress=False).draws["slope"],
        lambda: (
            jaxmc.evidence(jaxmc.Posterior(normal, line), jax.random.normal, key=KEY, args=(TIMES,)).draws
        ),
    ],
    ids=["args", "integers", "closure", "black box", "each", "numpyro", "evidence"],
)
def test_timestamps_give_least_squares(draw):
    assert_follows(draw(), SLOPE)


def test_timestamps_in_the_other_calls_that_are_steered_from_the_host():
    peak = jaxmc.find_modes(line, 0.0, key=KEY, args=(TIMES,), num_starts=64, num_particles=256).positions
    np.testing.assert_allclose(peak, [SLOPE.mean()], 1e-6)
    proposal = lambda key: 0.5 + 0.01 * jax.random.normal(key), lambda x: normal((x - 0.5) / 0.01)
    weighted = jaxmc.importance_sample(line, *proposal, key=KEY, args=(TIMES,))
    assert_within(weighted.mean(), SLOPE.mean())
    kernel = jaxmc.RandomWalk(line, 0.005, args=(TIMES,))
    assert_within(jaxmc.unbiased(lambda x: x, kernel, jnp.full(8, 0.5), key=KEY), SLOPE.mean())
    date = jaxmc.monte_carlo(lambda x: x, lambda key: 2458123.1 + 0.01 * jax.random.normal(key), key=KEY)
    assert_within(date, 2458123.1, 0)
    later = jaxmc.predict(lambda key, x, t: x + t[1], np.zeros((1, 1)), key=KEY, args=(TIMES,))
    assert float(later[0, 0]) == TIMES[1]


def test_sensitivity_and_run_go_on_in_float64():
    result = sample(lambda m, y: normal(m - y), 1.7e9, args=(np.array([1.7e9 + 1, 1.7e9 + 2]),))
    assert_within(result.sensitivity(0), np.full(2, 0.5))
    trace = jaxmc.run(result.kernel, result.state, key=KEY, num_steps=200)
    trace = jaxmc.run(result.kernel, trace.state, key=jax.random.key(1), num_steps=200)
    assert_follows(trace.draws, stats.norm(1.7e9 + 1.5, 0.5**0.5))


def test_a_result_still_serves_float32_code():
    data = np.ones(3)
    log_density = lambda x: normal(x - data)  # noqa: E731
    result = sample(log_density, jnp.zeros(3))
    assert not jax.enable_x64.value and jax.jit(log_density)(jnp.zeros(3)).dtype == np.float32
    draws = jax.jit(lambda key: jaxmc.run(result.kernel, result.state, key=key, num_steps=200).draws)(KEY)
    assert draws.dtype == np.float32
    assert_follows(draws, stats.norm(1))
    moved = jax.vmap(result.kernel)(result.state, jax.random.split(KEY, len(draws)))
    assert np.mean(moved.position != result.state.position.astype(np.float32)) > 0.5


@pytest.mark.parametrize(
    ("data", "mean"), [(np.array([3_000_000_000]), 3e9), (np.int32([100_000]), 1e5), (np.uint8([0]), 0)]
)
def test_integers_do_not_wrap(data, mean):
    draws = sample(lambda m, n: normal(m - (n - 1) * 100_000 / 1e5), mean, args=(data,)).draws
    assert_follows(draws, stats.norm(mean - 1))


@pytest.mark.parametrize("where", ["args", "closure", "positions"])
def test_float32_refuses_an_integer_that_it_would_wrap(where):
    big = np.array([3_000_000_000])
    kernel = {
        "args": jaxmc.RandomWalk(lambda m, n: normal(m - n), args=(big,)),
        "closure": jaxmc.RandomWalk(lambda m: normal(m - big)),
        "positions": jaxmc.MetropolisHastings(normal, lambda key, n: n, None),
    }[where]
    with pytest.raises(OverflowError, match="3000000000"):
        jaxmc.run(kernel, big if where == "positions" else np.zeros(2), key=KEY, num_steps=1)


@pytest.mark.parametrize(("size", "centre"), [(200_000, 0.0), (10, 1e9)])
def test_closed_over_data_are_whole_even_if_float32_code_has_seen_them(size, centre):
    y = centre + np.random.default_rng(0).normal(size=size)
    log_density = lambda m: -0.5 * jnp.sum((y - m) ** 2)  # noqa: E731
    jax.jit(log_density)(0.0)
    assert_follows(sample(log_density, centre).draws, stats.norm(y.mean(), size**-0.5))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int64])
def test_data_changed_in_place_are_read_again(wrap, dtype):
    y = np.zeros(4, dtype)
    log_density, with_args = wrap(lambda m: normal(m - y)), lambda m, y: normal(m - y)

    def run(kernel):
        return jaxmc.run(kernel, np.zeros(16), key=KEY, num_steps=300, burn_in=100).draws

    for mean in (0, 5):
        y[:] = mean
        assert_mean(run(jaxmc.MALA(log_density, 0.5)), mean)
        assert_mean(run(jaxmc.MALA(with_args, 0.5, args=(y,))), mean)
        assert_mean(sample(log_density, 0.0).draws, mean)
        assert_mean(sample(with_args, 0.0, args=(y,)).draws, mean)


def test_a_result_keeps_its_args_and_notices_a_change_in_a_closure():
    y, z = np.zeros(4), np.zeros(4)
    result = sample(lambda m, y: normal(m - y - z), 0.0, args=(y,))
    y += 5
    assert_mean(result.extend(100, progress=False).draws, 0)
    z += 5
    with pytest.raises(ValueError, match="not the model that was sampled"):
        result.sensitivity()


def test_starts_that_float32_cannot_hold():
    low, high = 2458123.4, 2458123.5
    dates = sample(lambda t: 0 * t, 2458123.45, constraints=jaxmc.interval(low, high)).draws
    assert_follows(dates, stats.uniform(low, high - low))
    large = sample(lambda x: 3 * jnp.log(x) - x / 1e43, 2.5e43, constraints=jaxmc.positive).draws
    assert_follows(large / 1e43, stats.gamma(4))


def test_float32_is_used_when_asked_for(float64):
    result = sample(lambda x, y: normal(x - y), np.zeros(3), args=(np.ones(3),), dtype=np.float32)
    assert result.draws.dtype == result.extend(8, progress=False).draws.dtype == np.float32
    assert_follows(result.draws, stats.norm(1))
    with pytest.raises(ValueError, match="dtype must be"):
        sample(normal, 0.0, dtype=np.float16)


def test_a_float32_recursion_is_sampled_in_float64():
    first = jnp.float32(-1e8)

    def log_density(x):
        return jax.lax.scan(lambda total, term: (total + term, None), first, -0.5 * x**2)[0]

    assert_follows(sample(log_density, np.zeros(2)).draws, stats.norm())


def test_a_function_that_only_runs_in_32_bits_keeps_its_arrays_and_says_what_it_loses():
    def log_density(slope):
        step = lambda total, term: (total + term, None)  # noqa: E731
        residuals = slope * (jnp.asarray(TIMES) - jnp.asarray(TIMES)[0]) - HEIGHTS
        return jax.lax.scan(step, np.float32(0), -0.5 * residuals**2)[0]

    with pytest.warns(UserWarning, match="single numbers written in it keep seven digits"):
        assert_follows(sample(log_density, 0.0).draws, SLOPE)


@pytest.mark.parametrize(
    "use",
    [
        jaxmc.mcse,
        lambda draws: jaxmc.ess(list(draws)),
        jaxmc.thin,
        lambda draws: jaxmc.resample(draws, key=KEY),
        lambda draws: sample(lambda m, y: normal(m - y), 0.0, args=(draws,)),
        lambda draws: sample(normal, draws),
    ],
)
def test_a_mask_is_never_dropped(use):
    draws = np.ma.masked_greater(np.random.default_rng(0).normal(size=(4, 100)), 2)
    with pytest.raises(ValueError, match="masked entries"):
        use(draws)


def product(x):
    return (jnp.ones((2, 2)) @ x) / 3


@pytest.mark.parametrize(
    ("kernel", "record"),
    [
        (jaxmc.RandomWalk(normal), product),
        (jaxmc.MetropolisHastings(normal, lambda key, x: product(x), lambda y, x: product(y).sum()), None),
        (jaxmc.Gibbs(normal, {"x": lambda key, position: product(position["x"])}), None),
        (jaxmc.BitFlip(normal, change=lambda x, site, value: product(x).sum()), None),
    ],
)
def test_matrix_products_in_any_users_function_have_full_precision(kernel, record):
    def run(starts):
        starts = {"x": starts} if isinstance(kernel, jaxmc.Gibbs) else starts
        return jaxmc.run(kernel, starts, key=KEY, num_steps=2, record=record)

    products = [x for x in jax.jit(run).lower(np.zeros((4, 2))).as_text().splitlines() if "dot_general" in x]
    assert products and all("HIGHEST" in line for line in products)


def test_a_transition_matrix_under_jit_in_a_64_bit_block():
    def matrix(weight):
        kernel = jaxmc.Categorical(lambda x, w: w * x, values=(0.1, 0.2), args=(weight,))
        return jaxmc.transition_matrix(kernel, np.array([0.1, 0.2])).matrix

    # After a product that JAX spreads over its threads, the rest of the program goes on in one of them.
    late = jax.jit(lambda a: (matrix(3 + 0 * jnp.sort(jnp.sin(a @ a).ravel())[0]), a @ a))
    with jax.enable_x64(True):
        for _ in range(8):
            found, _ = late(jnp.ones((700, 700)))
            np.testing.assert_allclose(found, [special.softmax([0.3, 0.6])] * 2, 1e-12)


@pytest.mark.parametrize("declared", [np.float32, None])
def test_a_callback_of_the_users_own_gets_and_gives_float64(declared, compilations):
    def on_host(x):
        return -0.5 * (np.asarray(x) - 1.7e9) ** 2 + 1e9

    def slope(x):
        return 1.7e9 - np.asarray(x)

    def through(function, x):
        return jax.pure_callback(
            function, jax.ShapeDtypeStruct((), declared or x.dtype), x, vmap_method="expand_dims"
        )

    log_density = jax.custom_jvp(lambda x: through(on_host, x))
    log_density.defjvp(
        lambda at, along: (log_density(*at), (through(slope, *at) * along[0]).astype(declared or float))
    )
    assert_follows(sample(log_density, 1.7e9).draws, stats.norm(1.7e9))
    compilations.clear()
    sample(log_density, 1.7e9)
    assert not compilations


@pytest.mark.filterwarnings("error")
def test_jax_arrays_stay_jax_arrays():
    def log_density(x, table):
        return normal(x - table.at[0].add(1)[jnp.int32(x > 99)])

    def model(table):
        numpyro.factor("fit", log_density(numpyro.sample("x", dist.Normal(0, 1e3)), table))

    table = jnp.array([2.0, 0.0])
    result = sample(log_density, 0.0, args=(table,))
    assert_within(result.sensitivity(0), np.array([1.0, 0]))
    assert_mean(jaxmc.sample_numpyro(model, table, key=KEY, progress=False).draws["x"], 3)
    draws = jax.jit(lambda: jaxmc.run(result.kernel, result.state, key=KEY, num_steps=100).draws)()
    assert_mean(draws, 3)
    assert jax.jit(result.kernel.init)(3.0).log_density == 0


def test_a_program_that_has_frozen_its_objects():
    program = "import gc, jaxmc; gc.freeze(); jaxmc.RandomWalk(lambda x: -x).init(1.0)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
