"""jit, vmap and grad."""

from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmc
from jaxmc import MarkovChain
from jaxmc.base.arguments import namespace
from jaxmc.finite import sweep
from tests.finite.support import (
    OZ,
    birth_death,
    close,
    exact_solve,
    quick_jit,
    random_matrix,
    ruin,
    scaled,
)

VALUES = np.array([0.3, -1.0, 2.0, 0.5, 1.2])
# Quantities that need the same law share a chain, which then compiles it once.
QUANTITIES = {
    "law": lambda c: (
        (c.stationary(), c.return_time(), c.distance(2), c.distance_curve(4, 1), c.eigenvectors(3)),
        (c.kemeny(), c.fundamental_matrix(), c.asymptotic_variance(VALUES)),
    ),
    "log law": lambda c: (c.stationary(log=True), c.reverse().matrix, c.conductance([0, 3])),
    "evolution": lambda c: (
        c.power(5),
        c.distribution(0, 3),
        c.distribution(0, 1000),
        c.lazy().log_likelihood([0, 1, 1, 2]),
    ),
    "passage": lambda c: (
        c.hitting_time([1, 2]),
        c.committor(0, 4),
        c.mean_first_passage(),
        c.expected_visits(1),
    ),
    "eigenvalues": lambda c: (c.spectral_gap(), c.eigenvalues(), c.implied_timescales(2), *c.gershgorin()),
    "confined": lambda c: c.perron_frobenius([0, 1, 2]),
}


def flat(function):
    def flattened(matrix):
        xp = namespace(matrix)
        parts = xp.concatenate([xp.ravel(part) for part in jax.tree.leaves(function(MarkovChain(matrix)))])
        return xp.concatenate([parts.real, parts.imag])

    return flattened


def one_sided_difference(function, matrix, direction, h=1e-6):
    at = [np.asarray(function(matrix + k * h * direction)) for k in range(3)]
    return (-3 * at[0] + 4 * at[1] - at[2]) / (2 * h)


def assert_derivatives(function, matrices, direction=None):
    """Reverse mode under jit and vmap, towards a matrix with no zeros, against finite differences."""
    function = flat(function)
    both = jax.jacrev(lambda matrix: (function(matrix),) * 2, has_aux=True)
    jacobians, values = map(np.asarray, quick_jit(jax.vmap(both))(np.array(matrices)))
    for matrix, value, jacobian in zip(matrices, values, jacobians, strict=True):
        towards = random_matrix(len(matrix), seed=9) - matrix if direction is None else direction
        close(value, function(matrix), 1e-9, 1e-12)
        close(np.tensordot(jacobian, towards), one_sided_difference(function, matrix, towards), 1e-5, 1e-6)


@pytest.mark.parametrize("name", QUANTITIES)
def test_values_and_derivatives_at_zero_entries(name, float64):
    line = birth_death([0.3, 0.1, 0.4, 0.2], [0.5, 0.25, 0.15, 0.35]).toarray()
    assert_derivatives(QUANTITIES[name], [random_matrix(5, 1, density=0.5), line])


def test_derivatives_of_a_chain_large_enough_to_be_blocked(float64):
    assert_derivatives(
        lambda c: (c.stationary()[:3], c.hitting_time(7)[:3]), [random_matrix(70, density=0.1)]
    )


def test_derivatives_of_a_chain_with_transient_states(float64):
    matrix = np.array([[0.5, 0.5, 0, 0], [0.25, 0.75, 0, 0], [0.1, 0, 0.6, 0.3], [0, 0.5, 0.3, 0.2]])
    assert_derivatives(lambda c: (c.stationary(), c.spectral_gap(), c.hitting_time(0)), [matrix])


def test_derivatives_at_repeated_eigenvalues(float64):
    ring = (np.roll(np.eye(6), 1, 1) + np.roll(np.eye(6), -1, 1)) / 2
    assert_derivatives(
        lambda c: (c.spectral_gap(), c.eigenvalues()), [0.7 * np.eye(6) + 0.3 * ring], ring - np.eye(6)
    )
    # A simple second eigenvalue, above a Jordan block.
    up = np.array([0.1, 0.5, 0.5, 0.5, 0.5])
    line, change = birth_death(up, 0 * up).toarray(), birth_death(up * 0 + 0.1, 0 * up).toarray() - np.eye(6)
    assert_derivatives(MarkovChain.spectral_gap, [line], change)


def test_second_derivatives_of_slow_chains(float64):
    def logs(log_rate):
        rate = jnp.exp(log_rate)
        chain = MarkovChain(jnp.array([[1 - rate, rate], [1e-15, 1 - 1e-15]]))
        return jnp.log(jnp.array([chain.spectral_gap(), chain.stationary()[0]]))

    close(quick_jit(jax.jacfwd(logs))(np.log(3e-15)), [0.75, -0.75], 1e-6)
    close(quick_jit(jax.hessian(logs))(np.log(3e-15)), [0.1875, -0.1875], 1e-6)


def test_grad_alone_knows_the_structure():
    def win(p, **options):
        inner = jnp.eye(5, k=1) * p + jnp.eye(5, k=-1) * (1 - p)
        return MarkovChain(inner.at[::4].set(jnp.eye(5)[::4])).absorption_probabilities(**options)[1, 1]

    close(jax.grad(win)(0.5), 2.0, 1e-5)
    close(quick_jit(jax.grad(lambda p: win(p, absorbing=[0, 4])))(0.5), 2.0, 1e-5)
    with pytest.raises(TypeError, match="absorbing="):
        jax.jit(win)(0.5)


def test_weights_and_damping_are_differentiable(float64):
    def masses(theta):
        walk = MarkovChain.from_graph(
            [(0, 1), (0, 2), (1, 0)], weight=theta, dead_ends="teleport", damping=theta[0]
        )
        tilted = MarkovChain.metropolis(theta, OZ)
        return jnp.append(walk.stationary(), jnp.array([tilted.entropy_rate(), *tilted.cheeger_bounds()]))

    theta, direction = np.array([0.83, 0.31, 0.57]), np.array([0.2, -0.7, 0.4])
    jacobian = quick_jit(jax.jacrev(masses))(theta)
    close(jacobian @ direction, one_sided_difference(masses, theta, direction), 1e-6)


def test_undefined_answers_are_nan():
    def answers(matrix):
        chain = MarkovChain(matrix)
        unique = chain.stationary(), chain.kemeny(), chain.reverse().matrix, chain.distance(1)
        always = (
            chain.spectral_gap(),
            chain.mixing_time(),
            chain.hitting_time(0),
            chain.power(0),
            chain.period(),
        )
        path = chain.simulate(1, key=jax.random.key(0), num_steps=3)
        return unique, always, path, jax.grad(lambda matrix: MarkovChain(matrix).stationary()[0])(matrix)

    negative = np.array([[1.5, -0.5, 0], *OZ[1:]])
    batch = np.array(
        [OZ, np.full((3, 3), 0.333), ruin(3).toarray(), 1.1 * np.array(OZ), negative], np.float32
    )
    unique, always, paths, gradient = jax.device_get(quick_jit(jax.vmap(answers))(batch))
    assert all(np.isfinite(value[:2]).all() and np.isnan(value[2:]).all() for value in unique)
    assert all(not np.isnan(value[:3]).any() and np.isnan(value[3:]).all() for value in always)
    assert (paths[:3] >= 0).all() and (paths[3:] == -1).all()
    assert np.isfinite(gradient[:2]).all() and np.isnan(gradient[2:]).any((1, 2)).all()


def test_states_and_steps_can_be_traced():
    chain = MarkovChain(OZ, [30, 10, 20])

    def answers(state, steps):
        path = jnp.array([30, state])
        return (
            chain.hitting_time(state),
            chain.distribution(state, steps),
            chain.log_likelihood(path),
            chain.mixing_time(0.01, state),
        )

    found = jax.device_get(quick_jit(jax.vmap(answers))(np.array([10, 20, 0]), np.array([0, 5, 1])))
    for index, steps in enumerate([0, 5]):
        for traced, known in zip(found, answers(10 + 10 * index, steps), strict=True):
            close(traced[index], known, 1e-5)
    assert all(np.isnan(value[2]).all() for value in found)


def test_hard_chains_in_float32():
    falling = birth_death(np.full(59, 0.05), np.full(59, 0.5)).toarray()
    logs = jax.jit(jax.vmap(lambda matrix: MarkovChain(matrix).stationary(log=True)))(
        np.array([falling, falling[::-1, ::-1]])
    )
    close(np.array([logs[0], logs[1, ::-1]]), [np.log(0.9) - np.arange(60) * np.log(10)] * 2, 1e-5, 1e-4)
    slow = jax.jit(jax.value_and_grad(lambda rate: MarkovChain([[1, rate], [3e-25, 1]]).stationary()[1]))(
        1e-25
    )
    close(slow, [0.25, 3 / 16 * 1e25], 1e-5)
    close(jax.jit(MarkovChain.spectral_gap)(MarkovChain([[1, 1e-25], [3e-25, 1]])), 4e-25, 1e-3)


def test_a_large_batch_is_solved_in_pieces_and_in_every_component():
    batch = scaled(np.random.default_rng(0).random((1001, 20, 20)))
    batch[:50] = [random_matrix(20, seed, density=0.2, decades=4) for seed in range(50)]
    batch[-1] = scaled(batch[-1] * (np.arange(20) < 19))  # A transient state, which its piece must notice.
    laws = jax.vmap(lambda matrix: MarkovChain(matrix).stationary())(batch)
    close(jaxmc.total_variation(laws, laws[::-1])[500], 0.0)
    close(np.asarray(laws), [MarkovChain(matrix).stationary() for matrix in batch], 1e-5)


def test_a_traced_chain_solves_once_and_keeps_nothing_from_an_inner_scope():
    def laws(matrix):
        chain = MarkovChain(matrix)
        inner = jax.lax.map(lambda _: chain.is_irreducible(), jnp.arange(2))
        return inner, chain.is_irreducible(), chain.is_irreducible()

    with jax.checking_leaks():
        assert str(jax.make_jaxpr(laws)(np.array(OZ))).count("pure_callback") == 2


def test_a_chain_is_a_pytree_and_new_entries_do_not_recompile(compilations):
    lazy = jax.jit(MarkovChain.lazy)
    lazy(MarkovChain(random_matrix(3), "abc"))
    compilations.clear()
    close(lazy(MarkovChain(OZ, "abc")).hitting_time("b"), [8, 0, 8])
    assert not compilations


@pytest.mark.parametrize("size", [3, 9, 30, 90])
def test_a_batch_of_any_size_and_structure_agrees_with_the_host(size, float64):
    batch = np.array([random_matrix(size, seed, 0.5, 40 * (seed % 2)) for seed in range(200)])
    batch[100:] = scaled((batch[100:] + np.eye(size)[0]) * (np.arange(size) < size - 1))  # Transient states.
    batch[100:195] = scaled(batch[100] * np.random.default_rng(0).random((95, size, size)))
    laws = quick_jit(jax.vmap(jax.vmap(lambda p: MarkovChain(p).stationary())))(
        batch.reshape(2, 100, size, size)
    )
    close(np.reshape(laws, (200, size)), [MarkovChain(matrix).stationary() for matrix in batch])
    times = quick_jit(jax.vmap(lambda p: MarkovChain(p).hitting_time(1)))(batch)
    close(times, [MarkovChain(matrix).hitting_time(1) for matrix in batch])


@pytest.mark.parametrize("size", [20, 140])
def test_stiff_passage_times_alone_and_in_a_batch(size, float64):
    block = np.arange(size) % 3
    matrix = scaled(random_matrix(size) * np.where(block == block[:, None], 1, 1e-20))
    times = MarkovChain(matrix).hitting_time(0)
    close(quick_jit(lambda p: MarkovChain(p).hitting_time(0))(matrix), times)
    close(quick_jit(jax.vmap(lambda p: MarkovChain(p).hitting_time(0)))(matrix[None])[0], times)


@pytest.mark.parametrize("batched", [False, True])
def test_derivatives_of_stiff_chains_match_rational_arithmetic(batched, float64):
    """Each state in a well sees times of 1e20, and the derivatives rest on their differences of about 1."""
    block, rng = np.arange(7) % 3, np.random.default_rng(0)
    rates = random_matrix(7) * np.where(block == block[:, None], 1, 1e-20) * (1 - np.eye(7))
    direction, step = rng.integers(-3, 4, (7, 7)), Fraction(1, 10**30)

    def exact(amount):
        moved = [
            [Fraction(r) * (1 + amount * int(d)) for r, d in zip(*pair, strict=True)]
            for pair in zip(rates, direction, strict=True)
        ]
        mass = exact_solve(moved, range(1, 7), moved[0][1:], transpose=True)
        law = mass[0] / (1 + sum(mass))
        chance = exact_solve(moved, range(2, 7), [row[1] for row in moved[2:]])[0]
        return np.array([law, law, exact_solve(moved, range(1, 7), [1] * 6)[0], chance])

    def logs(amount):
        moved = rates * jnp.exp(amount * direction)
        chain = MarkovChain(moved + jnp.diag(1 - moved.sum(1)))
        plain = jnp.log(
            jnp.array([chain.stationary()[1], chain.hitting_time(0)[1], chain.committor(0, 1)[2]])
        )
        return jnp.append(chain.stationary(log=True)[1], plain)

    slopes = jax.jacrev(logs)
    found = quick_jit(jax.vmap(slopes))(np.zeros(1))[0] if batched else quick_jit(slopes)(0.0)
    close(found, ((exact(step) / exact(0) - 1) / step).astype(float), 1e-9)


def test_the_derivative_of_masses_beyond_the_range_of_floats(float64):
    def last(up):
        moves = up * jnp.eye(120, k=1) + 0.5 * jnp.eye(120, k=-1)
        chain = MarkovChain(moves + jnp.diag(1 - moves.sum(1)))
        return jnp.array([chain.stationary(log=True)[-1], chain.stationary()[0]])

    # The masses are (1 - 2 up) (2 up)^k.
    close(quick_jit(jax.jacrev(last))(1e-4), [119 / 1e-4 - 2 / (1 - 2e-4), -2], 1e-9)


def test_second_derivatives_match_differences_of_the_first(float64):
    def total(matrix):
        chain = MarkovChain(matrix)
        return chain.stationary()[0] * chain.hitting_time(1)[2]

    matrix, slope = random_matrix(18), quick_jit(jax.grad(total))
    towards = random_matrix(18, 1) - matrix
    curvature = quick_jit(lambda p: jax.jvp(jax.grad(total), (p,), (towards,))[1])(matrix)
    close(curvature, one_sided_difference(slope, matrix, towards), 1e-5, 1e-7)


@pytest.mark.parametrize(("size", "count"), [(6, 301), (26, 3)])
def test_derivatives_of_a_batch_match_the_fundamental_matrix(size, count, float64):
    """The last state is light, and the rows' totals are off by as much as a chain allows."""
    rng = np.random.default_rng(0)
    rows = scaled(rng.random((count, size, size)) * np.append(np.ones(size - 1), 1e-12))
    totals, weights = 1 + 9e-6 * rng.random((count, size, 1)), rng.normal(size=size)
    direction = rng.normal(size=(size, size))

    def slopes(matrix):
        forward = jax.jvp(lambda p: MarkovChain(p).stationary(), (matrix,), (direction,))[1]
        return forward, jax.grad(lambda p: MarkovChain(p).stationary() @ weights)(matrix)

    forward, backward = map(np.asarray, quick_jit(jax.vmap(slopes))(rows * totals))
    laws = np.array([MarkovChain(matrix).stationary() for matrix in rows])[:, None]
    fundamental = np.linalg.inv(np.eye(size) - rows + laws)
    change = (direction - rows * direction.sum(1, keepdims=True)) / totals
    close(forward, (laws @ change @ fundamental)[:, 0], 1e-9, 1e-13)
    ahead = (fundamental @ weights)[..., None]
    close(backward, laws.mT * (ahead.mT - rows @ ahead) / totals, 1e-9)


def test_a_sweep_counts_the_jumps_to_a_heavy_state(float64):
    line = birth_death(np.full(6, 0.005), np.full(6, 0.5)).toarray()
    batch = np.array([line, line[::-1, ::-1]])
    mass, sound, root, most = quick_jit(sweep.rooted_laws)(batch, np.ones((2, 7)))
    close(mass, [MarkovChain(matrix).stationary() for matrix in batch])
    assert sound.all() and root.argmax(1).tolist() == [0, 6]
    close(most, [MarkovChain.from_weights(line * (1 - np.eye(7))).hitting_time(0).max()] * 2)
