"""Gradients after a finite number of steps, against exact matrices and finite differences."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial

import jaxmc
from tests.support import SIGMAS, assert_within, normal

pytestmark = pytest.mark.usefixtures("quick_compilation")

KEY = jax.random.key(0)
TRIPLES = np.array(list(itertools.product(range(3), repeat=3)))


def log_density(position, p):
    x = ravel_pytree(position)[0]
    return p[0] * (x[0] == x[1]) + p[1] * x[2] * x[1] / 2 - 0.3 * x[0]


def f(position):
    x = ravel_pytree(position)[0]
    return (x[0] - x[1]) ** 2 + x[2]


def conditional(key, position, p):
    logits = jax.vmap(lambda a: log_density({**position, "a": a}, p))(jnp.arange(3))
    return jax.random.categorical(key, logits)


def independent(p):
    logits = jnp.array([0, p[2], 0.5])
    return jaxmc.MetropolisHastings(
        log_density,
        lambda key: jax.random.categorical(key, logits, shape=(3,)),
        lambda x: jax.nn.log_softmax(logits)[x],
        independent=True,
        args=(p,),
    )


FLIP = partial(jaxmc.BitFlip, values=3)
DISCRETE = {
    "flips": lambda p: FLIP(log_density, num_moves=2, args=(p,)),
    "informed": lambda p: jaxmc.Informed(log_density, 3, args=(p,)),
    "learned_proposal": independent,
    "mixture": lambda p: jaxmc.Mixture(log_density, [FLIP, jaxmc.Swap], jnp.array([1, p[2]]), args=(p,)),
    "gibbs": lambda p: jaxmc.Gibbs(
        log_density, {"a": conditional, "b": partial(jaxmc.Categorical, values=3)}, args=(p,)
    ),
}


def exact_after(kernel, space, num_steps, along=False):
    matrix, values = jaxmc.transition_matrix(kernel, space).matrix, jax.vmap(f)(space)
    laws = jax.lax.scan(lambda law, _: (law @ matrix, law), jnp.eye(len(matrix))[5], length=num_steps + 1)[1]
    if not along:
        return laws[-1] @ values
    return laws[:-1].mean(0) @ (matrix * (values[:, None] - values) ** 2).sum(1)


@pytest.mark.parametrize("name", DISCRETE)
def test_discrete_gradients_are_those_of_the_exact_matrix(name):
    # Flips are followed along a run that needs nested loops. The mixture tests them at a run's end.
    num_steps, along = (70, True) if name == "flips" else (4, False)
    space = {"a": TRIPLES[:, 0], "b": TRIPLES[:, 1:]} if name == "gibbs" else TRIPLES
    starts = jax.tree.map(lambda leaf: leaf[np.full(400_000 // num_steps, 5)], space)
    point = jnp.array([0.8, -0.5, 0.7])

    def estimate(p):
        g = (lambda x, y: (f(x) - f(y)) ** 2) if along else f
        return jaxmc.expectation_after(
            g, DISCRETE[name](p), starts, key=KEY, num_steps=num_steps, along=along, replicates=True
        )

    exact = jax.jit(jax.jacfwd(lambda p: exact_after(DISCRETE[name](p), space, num_steps, along)))(point)
    assert_within(jaxmc.Estimate.of(jax.jit(jax.jacfwd(estimate))(point)), exact)


def quartic(x, s):
    return -jnp.sum(x**4) / (4 * s**4)


CONTINUOUS = {
    "walk": jaxmc.RandomWalk,
    "langevin": jaxmc.MALA,
    "hamiltonian": partial(jaxmc.HMC, num_steps=2, jitter=0.3),
    "own_proposal": lambda density, step, args: jaxmc.MetropolisHastings(
        density, Partial(lambda h, key, x: x + h * jax.random.logistic(key, x.shape), step), None, args=args
    ),
}


@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous_gradients_match_finite_differences(name):
    def setting(p, count):
        return CONTINUOUS[name](quartic, p[1], args=(p[0],)), jnp.full((count, 2), p[2])

    def estimate(p, replicates):
        return jaxmc.expectation_after(
            normal, *setting(p, 100_000), key=KEY, num_steps=3, replicates=replicates
        )

    @jax.jit
    def ends(p):
        keys = jax.random.split(KEY, 400)
        draws = jax.vmap(lambda key: jaxmc.run(*setting(p, 1000), key=key, num_steps=3, thin=3).draws)(keys)
        return -0.5 * jnp.sum(draws**2, -1).mean((1, 2))

    point = jnp.array([1.0, 0.7, 1.2])
    value, error = jaxmc.Estimate.of(jax.jit(jax.jacfwd(partial(estimate, replicates=True)))(point))
    exact, noise = jaxmc.Estimate.of(
        np.stack([ends(point + h) - ends(point - h) for h in 0.02 * np.eye(3)], 1) / 0.04
    )
    assert_within(jaxmc.Estimate(value, np.hypot(error, noise)), exact)
    if name == "walk":
        in_reverse = jax.jit(jax.grad(partial(estimate, replicates=False)))(point)
        np.testing.assert_allclose(in_reverse, value, atol=1e-3)

        def held(p):
            return normal(jaxmc.run(*setting(p, 100), key=KEY, num_steps=3, pathwise=True).draws)

        assert jax.jit(jax.grad(held))(point)[0] == 0 and abs(exact[0]) > SIGMAS * noise[0]


def test_a_kernel_is_a_parameter_and_memory_hardly_grows_with_the_steps():
    def memory(num_steps):
        def mean(kernel):
            return jaxmc.expectation_after(normal, kernel, np.ones((64, 50)), key=KEY, num_steps=num_steps)

        program = jax.jit(jax.grad(mean)).lower(jaxmc.RandomWalk(normal, 0.3)).compile()
        return program.memory_analysis().temp_size_in_bytes

    assert memory(200_000) < 4 * memory(64)


def gamma(x, shape):
    return (shape - 1) * jnp.log(x) - x


def test_proposals_outside_the_support_spoil_nothing_unless_they_move():
    def mean(shape, step_size):
        kernel = jaxmc.RandomWalk(gamma, step_size, args=(shape,))
        return jaxmc.expectation_after(
            lambda x: x, kernel, np.full(20_000, 3.0), key=KEY, num_steps=60, replicates=True
        )

    assert_within(jaxmc.Estimate.of(jax.jit(jax.jacfwd(mean))(3.0, 3.0)), 1.0)
    with pytest.raises(ValueError, match="left the support"):
        jax.jvp(partial(mean, 3.0), (3.0,), (1.0,))


class Drift(jaxmc.Kernel):
    weight: float
    continuous = True

    def step(self, state, key):
        moved = self.evaluate(self.weight * state.free + jax.random.normal(key))
        return moved, jaxmc.Info(1.0, True, False, 0.0, 1)


class Undeclared(Drift):
    def step(self, state, key):
        moved, info = super().step(state, key)
        return jax.tree.map(partial(jnp.where, moved.log_density > state.log_density), moved, state), info


def test_a_users_kernel_is_differentiated_as_it_is_only_if_it_makes_no_decision():
    def ran(kind, weight):
        kernel = kind(jax.scipy.stats.expon.logpdf, weight)
        return jaxmc.run(kernel, np.ones(4), key=KEY, num_steps=1).draws.mean()

    def after(weight):
        return jaxmc.expectation_after(jnp.sum, Drift(normal, weight), np.ones(4), key=KEY, num_steps=1)

    def walked(p):
        chain = jaxmc.MarkovChain(jnp.array([[p, 1 - p], [0.5, 0.5]]))
        return jaxmc.run(chain, np.zeros(4, int), key=KEY, num_steps=2).draws.mean()

    assert jax.grad(partial(ran, Drift))(0.5) == 1
    assert jax.jit(jax.grad(after))(0.5) == 1
    with pytest.raises(TypeError, match=r"jaxmc.expectation\b.*expectation_after"):
        jax.eval_shape(jax.grad(partial(ran, Undeclared)), 0.5)
    with pytest.raises(TypeError, match="pathwise"):
        jax.eval_shape(jax.grad(walked), 0.5)


@pytest.mark.parametrize(
    ("make", "g", "derivative", "message"),
    [
        (jaxmc.NUTS, normal, jax.grad, "decisions of NUTS"),
        (Undeclared, normal, jax.grad, "decisions of Undeclared"),
        (jaxmc.Barker, normal, jax.grad, "Use MALA"),
        (jaxmc.HMC, normal, jax.grad, "Give HMC a num_steps"),
        (jaxmc.RandomWalk, lambda x: 1.0 * (x > 0), jax.grad, "miss a jump"),
        (jaxmc.RandomWalk, normal, jax.hessian, "Only the first"),
        (
            lambda density, p: jaxmc.MetropolisHastings(
                density, lambda key, x: x + jax.random.bernoulli(key, p), None
            ),
            normal,
            jax.grad,
            "needs its normalised log_proposal",
        ),
    ],
)
def test_what_would_be_biased_is_refused(make, g, derivative, message):
    def mean(p):
        return jaxmc.expectation_after(g, make(normal, p), np.ones(4), key=KEY, num_steps=2)

    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(derivative(mean), 0.5)
