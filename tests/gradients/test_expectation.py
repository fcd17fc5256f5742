"""Derivatives of expectations and normalisers, against exact ones."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.scipy import stats as jstats
from scipy import special

import jaxmc
from tests.support import assert_within, normal, sample

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
NORMAL, UNIFORM = RNG.normal(size=(8, 4000)), RNG.random((8, 4000))
SLOPE = 4 * special.gamma(0.75) / special.gamma(0.25)


def quartic(x, s):
    return -(x**4) / (4 * s**4)


def square(x, *_):
    return x**2


@pytest.mark.parametrize("kind", [jaxmc.RandomWalk, jaxmc.MALA, None])
def test_the_quartic_slope_and_curvature(kind):
    draws = sample(quartic, 0.0, args=(1.0,), kernel=kind and kind(quartic), target_ess=400_000).draws

    def mean(s, replicates=False):
        return jaxmc.expectation(square, quartic, draws, args=(s,), replicates=replicates)

    assert jax.grad(mean)(1.0) == pytest.approx(1.352, rel=0.02)
    assert_within(jaxmc.Estimate.of(jax.jit(jax.jacfwd(jax.jacfwd(lambda s: mean(s, True))))(1.0)), SLOPE)


def test_modes_orders_pytrees_and_closures_agree_with_a_normal():
    def moments(p, replicates=False):
        def f(x):
            return {"square": x**2, "both": jnp.stack([x * p["sd"], x > 1])}

        return jaxmc.expectation(
            f, lambda x: normal((x - p["mean"]) / p["sd"]), 1 + 2 * NORMAL, replicates=replicates
        )

    point = {"mean": 1.0, "sd": 2.0}
    found = jaxmc.Estimate.of(jax.jit(jax.jacfwd(lambda p: moments(p, True)))(point))
    assert_within(
        found,
        {"square": {"mean": 2, "sd": 4}, "both": {"mean": np.array([2, 0.19947]), "sd": np.array([1, 0])}},
    )
    np.testing.assert_allclose(
        jax.tree.leaves(jax.jit(jax.jacrev(moments))(point)["both"]),
        jax.tree.leaves(found.value["both"]),
        atol=1e-4,
    )
    third = jax.jacfwd(
        jax.jacrev(
            jax.jacfwd(
                lambda m: jaxmc.expectation(
                    lambda x, m: x**3, lambda x, m: normal(x - m), NORMAL, (m,), replicates=True
                )
            )
        )
    )
    assert_within(jaxmc.Estimate.of(jax.jit(third)(0.0)), 6)


def test_an_ising_model_with_the_run_inside_the_derivative():
    def bonds(spins):
        return jnp.sum(spins * (jnp.roll(spins, 1, 0) + jnp.roll(spins, 1, 1)))

    def log_density(spins, coupling):
        return coupling * bonds(spins)

    def order(spins, *_):
        return jnp.abs(spins.mean())

    def estimated(coupling):
        kernel = jax.lax.stop_gradient(jaxmc.Categorical(log_density, (-1, 1), args=(coupling,)))
        draws = jaxmc.run(kernel, np.ones((256, 3, 3), int), key=KEY, burn_in=50, num_steps=2000).draws
        options = {"args": (coupling,), "replicates": True}
        return jaxmc.expectation(order, log_density, draws, **options), jaxmc.log_normaliser(
            log_density, draws, **options
        )

    def exact(coupling):
        space = np.array(list(itertools.product([-1, 1], repeat=9))).reshape(-1, 3, 3)
        heights = coupling * jax.vmap(bonds)(space)
        return jax.nn.softmax(heights) @ jax.vmap(order)(space), jax.nn.logsumexp(heights)

    def both_orders(function):
        return jax.jit(
            lambda coupling: (jax.jacfwd(function)(coupling), jax.jacfwd(jax.jacfwd(function))(coupling))
        )(0.3)

    assert_within(jaxmc.Estimate.of(both_orders(estimated)), both_orders(exact))


def test_a_bound_that_moves_is_followed_through_its_constraint():
    def means(edge):
        box = jaxmc.expectation(
            square, lambda x: 0.0, 2 * UNIFORM, constraints=jaxmc.interval(0, edge), replicates=True
        )
        tail = jaxmc.log_normaliser(
            lambda x: -x * x / 2, abs(NORMAL), constraints=jaxmc.interval(edge - 2, np.inf), replicates=True
        )
        return box, tail

    assert_within(jaxmc.Estimate.of(jax.jit(jax.jacfwd(means))(2.0)), (4 / 3, -np.sqrt(2 / np.pi)))


@pytest.mark.parametrize(
    ("f", "log_density", "draws", "point"),
    [
        (square, lambda x, s: jstats.uniform.logpdf(x, 0, s), 1e-6 * UNIFORM, 1e-6),
        (square, lambda x, s: jnp.where(x > s, -x, -jnp.inf), -np.log(UNIFORM), 0.0),
        (square, lambda x, s: -jnp.log(x - s) / 2 - x, 3.001 + NORMAL**2 / 2, 3.0),
        (square, lambda x, s: normal(x) + (x > s), NORMAL, 0.5),
        (lambda x, s: x > s, lambda x, s: normal(x), NORMAL, 3.0),
    ],
)
def test_a_jump_that_moves_is_refused(f, log_density, draws, point):
    with pytest.raises(ValueError, match="moves with a parameter"):
        jax.grad(lambda s: jaxmc.expectation(f, log_density, draws, (s,)))(point)


def test_it_is_refused_under_jit_too_but_only_for_the_parameter_that_moves_it():
    def mean(rate, edge):
        return jaxmc.expectation(square, lambda x: jnp.where(x > edge, -rate * x, -jnp.inf), -np.log(UNIFORM))

    assert jax.jit(jax.grad(mean))(1.0, 0.0) == pytest.approx(-4, rel=0.2)
    with pytest.raises(jax.errors.JaxRuntimeError, match="moves with a parameter"):
        jax.block_until_ready(jax.jit(jax.grad(mean, 1))(1.0, 0.0))


@pytest.mark.parametrize(
    ("log_density", "point"),
    [
        (lambda x, s: -optax.huber_loss(x - s), 0.3),
        (lambda x, s: jnp.log(jstats.norm.pdf(x + 100, s) + jstats.norm.pdf(x + 101, s)), 100.0),
        (lambda x, s: jnp.log(jnp.where(x > 0, s, 1 - s)) + normal(x), 0.5),
        (lambda x, s: jstats.norm.logcdf(s * x) + jstats.t.logpdf(x, 3, 0, s), 0.1),
    ],
)
def test_kinks_underflow_and_the_parameters_own_range_are_not_refused(log_density, point):
    slope = jax.grad(lambda s: jaxmc.log_normaliser(log_density, NORMAL, (s,)))(point)
    assert float(slope) == pytest.approx(
        float(jax.vmap(jax.grad(log_density, 1), (0, None))(NORMAL.ravel(), point).mean()), abs=1e-3
    )


def test_the_gradients_error_covers_for_correlated_draws():
    def slope(key):
        kernel = jaxmc.RandomWalk(quartic, 1.0, args=(1.0,))
        draws = jaxmc.run(kernel, np.zeros(4), key=key, burn_in=100, num_steps=8000).draws
        return jaxmc.Estimate.of(
            jax.jacfwd(lambda s: jaxmc.expectation(square, quartic, draws, (s,), replicates=True))(1.0)
        )

    low, high = jax.lax.map(slope, jax.random.split(KEY, 1500), batch_size=50).interval()
    assert 0.92 <= np.mean((low < SLOPE) & (high > SLOPE)) <= 0.98


def test_blocks_change_nothing(monkeypatch):
    def slope():
        return float(jax.jit(jax.grad(lambda s: jaxmc.expectation(square, quartic, NORMAL, (s,))))(1.0))

    whole = slope()
    monkeypatch.setattr("jaxmc.gradients.expectation.BLOCK_NUMBERS", 777)
    assert slope() == pytest.approx(whole, rel=1e-4)


@pytest.mark.parametrize(("draws", "message"), [(NORMAL[0], r"\(chain, draw"), (NORMAL, "not draws of it")])
def test_wrong_draws_are_named(draws, message):
    with pytest.raises(ValueError, match=message):
        jaxmc.expectation(square, jnp.log, draws)


def test_sensitivities_of_a_conjugate_mean():
    data, counts = np.array([1.0, 2.0, 6.0]), np.array([1, 1, 2])

    def log_prior(p, centre=0.0):
        return normal(p["mean"] - centre)

    posterior = jaxmc.Posterior(log_prior, lambda p, data, counts: -counts * (data - p["mean"]) ** 2 / 2)
    result = sample(posterior, {"mean": 0.0}, args=(data, counts), target_ess=20_000)
    assert_within(result.sensitivity(), {"mean": (counts / 5, None)})
    assert_within(
        result.sensitivity(0, of=lambda p: p["mean"] * jnp.arange(1, 3)), np.outer([1, 2], counts / 5)
    )
    assert_within(result.sensitivity("observations"), {"mean": counts * (data - 3) / 5})
    assert_within(result.sensitivity("prior"), {"mean": -3 / 5})
    assert_within(result.sensitivity(log_prior, at=0), {"mean": 1 / 5})
    for call, message in [
        ({"to": 1}, "no real number"),
        ({"to": "data"}, "to must be"),
        ({"at": 1}, "Pass at="),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            result.sensitivity(**call)
    with pytest.raises(ValueError, match="without record="):
        sample(normal, 0.0, record=jnp.sin).sensitivity()


def test_the_annealed_bound_is_below_the_evidence_and_learns_to_be_tight():
    def log_density(p, rate):
        return (
            2 * jnp.log(p["scale"])
            - rate * p["scale"]
            + normal(p["pair"] @ jnp.array([[2.0, 0], [-1.8, 1]]) - 1)
        )

    options = {"args": (2.0,), "constraints": {"scale": jaxmc.positive}}
    path = jaxmc.AnnealingPath.around(
        {"scale": 1.0, "pair": np.zeros(2)}, num_steps=24, constraints=options["constraints"]
    )
    optimiser, exact = optax.adam(optax.cosine_decay_schedule(0.05, 800)), np.log(2 / 2**3 * np.pi)

    def step(carry, key):
        slope = jax.grad(lambda path: -jaxmc.evidence_bound(log_density, path, key=key, **options))(carry[0])
        change, state = optimiser.update(slope, carry[1])
        return (optax.apply_updates(carry[0], change), state), None

    @jax.jit
    def judge(path):
        def bound(rate):
            return jaxmc.evidence_bound(
                log_density,
                path,
                key=KEY,
                num_particles=20_000,
                replicates=True,
                **options | {"args": (rate,)},
            )

        return jaxmc.Estimate.of(jax.jvp(bound, (2.0,), (1.0,)))

    (learned, _), _ = jax.lax.scan(step, (path, optimiser.init(path)), jax.random.split(KEY, 800))
    ((before, _), _), ((after, slope), (error, _)) = judge(path), judge(learned)
    assert before < exact - 1 and exact - 0.2 < after < exact + 3 * error
    assert slope == pytest.approx(-1.5, abs=0.05)
