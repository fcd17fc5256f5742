"""The kernel that runs is the kernel that was given, from the state that was given."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, struct
from scipy import special, stats

import jaxmc
from tests.support import SIGMAS, assert_follows, assert_mean, normal, sample

KEY = jax.random.key(0)


def in_pieces(kernel, starts, num_pieces, num_steps=1, compiled=False):
    def piece(state, key):
        return jaxmc.run(kernel, state, key=key, num_steps=num_steps).state

    first, *keys = jax.random.split(KEY, num_pieces)
    state = piece(starts, first)
    if compiled:
        return jax.lax.scan(lambda state, key: (piece(state, key), None), state, jnp.stack(keys))[0]
    for key in keys:
        state = piece(state, key)
    return state


def assert_independent_mean(values, expected):
    assert abs(np.mean(values) - expected) < SIGMAS * np.std(values) / len(values) ** 0.5


def test_a_position_that_has_rounded_onto_its_bound_goes_on():
    kernel = jaxmc.RandomWalk(lambda x: 3000 * x, 2.0, constraints=jaxmc.interval(0, 1))
    first = jaxmc.run(kernel, np.full(20_000, 0.999), key=KEY, num_steps=100).state
    assert np.max(first.position) == 1
    last = jaxmc.run(kernel, first, key=jax.random.key(1), num_steps=20).state
    assert_independent_mean(special.expit(-np.asarray(last.unconstrained, float)), 1 / 3000)


class Folded(jaxmc.Constraint):
    """Many to one: the sign of the free number is lost."""

    def constrain(self, free):
        return abs(free), 2 * jnp.sum(free < 0) * jnp.log(0.5) + 0 * free.sum()

    def unconstrain(self, value):
        return value


@pytest.mark.parametrize("compiled", [False, True])
def test_a_constraint_that_is_many_to_one_keeps_its_free_point(compiled):
    state = in_pieces(jaxmc.RandomWalk(normal, 1.0, constraints=Folded()), np.ones(4096), 60, 1, compiled)
    assert_independent_mean(state.unconstrained < 0, 0.2)
    assert_independent_mean(state.position, (2 / np.pi) ** 0.5)


class PseudoMarginal(jaxmc.Kernel):
    continuous = True

    def step(self, state, key):
        move, noise, test = jax.random.split(key, 3)
        there = self.evaluate(state.position + 2 * jax.random.normal(move))
        spread = jnp.minimum(abs(there.position), 1.5)
        estimate = there.log_density + spread * jax.random.normal(noise) - spread**2 / 2
        accepted = jnp.log(jax.random.uniform(test)) < estimate - state.log_density
        state = jax.tree.map(lambda *x: jnp.where(accepted, *x), there._replace(log_density=estimate), state)
        return state, jaxmc.Info(accepted, accepted, False, -state.log_density, 1)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_noisy_estimate_is_kept(compiled):
    state = in_pieces(PseudoMarginal(normal), np.zeros(4096), 150, 1, compiled)
    assert_independent_mean(state.position**2, 1)


class Mirrored(jaxmc.MALA):
    def step(self, state, key):
        moved, info = super().step(state, key)
        return self.evaluate(-moved.position), info


@pytest.mark.parametrize("kind", [jaxmc.MALA, Mirrored])
def test_a_state_never_brings_the_values_of_another_target(kind):
    def log_density(x, constant):
        return normal(x) + constant

    state = jaxmc.run(kind(log_density, 1.0, args=(100.0,)), np.zeros(64), key=KEY, num_steps=5).state
    trace = jaxmc.run(kind(log_density, 1.0, args=(0.0,)), state, key=KEY, num_steps=1)
    np.testing.assert_allclose(trace.state.log_density, -0.5 * trace.state.position**2, 1e-5)


def test_an_edited_position_or_a_new_bound_is_obeyed():
    def kernel(low):
        return jaxmc.RandomWalk(normal, 1e-6, constraints=jaxmc.interval(low, np.inf))

    state = jaxmc.run(kernel(0), np.ones(2), key=KEY, num_steps=1).state
    edited = state._replace(position=np.array([1.0, 3.0]))
    np.testing.assert_allclose(jaxmc.run(kernel(0), edited, key=KEY, num_steps=1).draws[:, 0], [1, 3], 1e-4)
    np.testing.assert_allclose(jaxmc.run(kernel(-5), state, key=KEY, num_steps=1).draws[:, 0], [1, 1], 1e-4)


def peaks(x):
    return normal(abs(x) - 20)


class MirroredNUTS(jaxmc.NUTS):
    def step(self, state, key):
        moved, info = super().step(state, key)
        return self.evaluate(-moved.position), info


@pytest.mark.parametrize(
    "kernel", [Mirrored(peaks, 1.0), MirroredNUTS(peaks, 1.0), jaxmc.Cycle(peaks, [Mirrored, jaxmc.HMC])]
)
def test_run_uses_the_step_of_a_subclass(kernel):
    draws = jaxmc.run(kernel, np.full(32, 20.0), key=KEY, num_steps=200).draws
    assert np.all(np.sign(draws) == np.tile([-1, 1], 100))
    assert_mean(abs(draws), 20)


def test_sample_uses_it_and_what_takes_moves_apart_refuses_it():
    draws = sample(peaks, 20.0, kernel=Mirrored(peaks)).draws
    assert_follows(abs(draws), stats.norm(20))
    assert abs(np.mean(draws > 0) - 0.5) < 0.02
    with pytest.raises(TypeError, match="Mirrored overrides step"):
        jaxmc.coupled(Mirrored(peaks))


class EquinoxEnergy(eqx.Module):
    network: eqx.nn.MLP
    dropout: eqx.nn.Dropout
    size: int

    def __init__(self, seed):
        self.network = eqx.nn.MLP(1, 2, 4, 1, key=jax.random.key(seed))
        self.dropout, self.size = eqx.nn.Dropout(inference=True), 1

    def centre(self):
        return 5 * self.dropout(self.network(jnp.ones(self.size)))

    def __call__(self, x):
        return normal(x - self.centre())


class FlaxEnergy(struct.PyTreeNode):
    network: linen.Module
    weights: dict

    @classmethod
    def of(cls, seed):
        return cls(network := linen.Dense(2), network.init(jax.random.key(seed), jnp.ones(1)))

    def centre(self):
        return 5 * self.network.apply(self.weights, jnp.ones(1))

    def __call__(self, x):
        return normal(x - self.centre())


def apply(x, module):
    return module(x)


@pytest.mark.parametrize("kind", [EquinoxEnergy, FlaxEnergy.of])
@pytest.mark.parametrize("in_args", [False, True])
def test_a_module_is_data(kind, in_args, compilations, tmp_path):
    modules = [kind(0), kind(1)]
    for module, centre in [(each, np.asarray(each.centre())) for each in modules]:
        compilations.clear()
        log_density, args = (apply, (module,)) if in_args else (module, ())
        kernel = jaxmc.MALA(log_density, 1.0, args=args)
        trace = jaxmc.run(kernel, np.zeros((16, 2)), key=KEY, num_steps=300, burn_in=100)
        result = sample(log_density, np.zeros(2), args=args)
        assert module is modules[0] or not compilations
        assert_mean(trace.draws, centre)
        assert_follows(result.draws, stats.norm(centre))
    result.save(tmp_path / "result.npz")
    loaded = jaxmc.load(tmp_path / "result.npz", log_density, args=args)
    assert_mean(loaded.extend(100, progress=False).draws, centre)
    resumable = sample(log_density, np.zeros(2), args=args, checkpoint=tmp_path / "run")
    np.testing.assert_array_equal(resumable.draws, result.draws)


def test_a_module_in_args_has_sensitivities_and_derivatives():
    module = EquinoxEnergy(0)
    result = sample(apply, np.zeros(2), args=(module,), target_ess=4000)
    value, error = result.sensitivity(0)
    assert np.all(abs(value.network.layers[1].bias - 5 * np.eye(2)) < SIGMAS * error.network.layers[1].bias)
    slopes = eqx.filter_grad(lambda m: jaxmc.expectation(lambda x: x[0], m, result.draws))(module)
    np.testing.assert_allclose(slopes.network.layers[1].bias, value.network.layers[1].bias[0], atol=0.1)


def spins(position):
    return jnp.sum(position["s"]) + normal(position["x"])


@pytest.mark.parametrize(
    ("kernel", "starts"),
    [
        (jaxmc.BitFlip(jnp.sum), np.array([[1, -1, 1]] * 4)),
        (jaxmc.Categorical(jnp.sum, change=lambda x, k, value: value - x[k]), np.array([[1, -1, 1]] * 4)),
        (
            jaxmc.Gibbs(spins, {"s": jaxmc.BitFlip, "x": jaxmc.MALA}),
            {"s": -np.ones((4, 3), int), "x": np.ones(4)},
        ),
    ],
)
def test_values_that_a_kernel_does_not_have_show_as_nan_under_jit(kernel, starts):
    state = jax.jit(lambda starts: jaxmc.run(kernel, starts, key=KEY, num_steps=20).state)(starts)
    assert np.isnan(state.log_density).all()
    jax.tree.map(np.testing.assert_array_equal, state.position, starts)


def test_an_exception_in_a_black_box_is_raised_as_itself():
    class SolverError(Exception):
        pass

    def fail(x):
        raise SolverError("stiff")

    box = jaxmc.black_box(fail)
    for call in (
        lambda: box(0.0),
        lambda: sample(box, 0.0),
        lambda: jaxmc.run(jaxmc.RandomWalk(box), np.zeros(2), key=KEY, num_steps=2),
        lambda: jaxmc.sample_each(lambda x, _: box(x), 0.0, key=KEY, args=[(1,), (2,)], progress=False),
        lambda: jaxmc.evidence(jaxmc.Posterior(normal, box), jax.random.normal, key=KEY),
        lambda: sample(jaxmc.black_box(lambda x: fail(x) if x > 2.5 else -(x**2) / 2), 0.0),
    ):
        with pytest.raises(SolverError, match="stiff"):
            call()


def test_a_kernel_and_a_constraint_of_ones_own_read_their_closures_afresh():
    shift, scale = np.zeros(1), np.ones(1)

    class Jump(jaxmc.Kernel):
        continuous = True

        def step(self, state, key):
            return self.evaluate(0 * state.free + shift), jaxmc.Info(1.0, True, False, 0.0, 1)

    class Scaled(jaxmc.Constraint):
        def constrain(self, free):
            return free * scale, 0 * free.sum()

        def unconstrain(self, value):
            return value / scale

    kernel = Jump(normal, constraints=Scaled())
    for shift[0], scale[0] in ((1, 1), (2, 1), (2, 3)):
        assert jaxmc.run(kernel, np.ones((2, 1)), key=KEY, num_steps=1).draws[0, 0, 0] == shift * scale


@pytest.mark.parametrize(
    ("setting", "value"), [("numpy_dtype_promotion", "strict"), ("default_prng_impl", "rbg")]
)
def test_global_settings_of_jax_are_no_obstacle(setting, value):
    before = getattr(jax, setting).value
    jax.config.update(f"jax_{setting}", value)
    try:
        key = jax.random.PRNGKey(0)
        kernel, state = jaxmc.warmup(jaxmc.NUTS(normal), np.zeros(8), key=key)
        draws = jaxmc.run(kernel, state, key=key, num_steps=300).draws
        result = jaxmc.sample(normal, 0.0, key=key, progress=False)
    finally:
        jax.config.update(f"jax_{setting}", before)
    assert_follows(draws, stats.norm())
    assert_follows(result.draws, stats.norm())
