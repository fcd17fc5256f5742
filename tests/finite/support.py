"""Chains with known answers, and answers in exact arithmetic."""

from fractions import Fraction

import jax
import numpy as np
import scipy.sparse as sp

OZ = [[0.5, 0.25, 0.25], [0.5, 0.0, 0.5], [0.25, 0.25, 0.5]]
WEATHER = ["rain", "nice", "snow"]


def quick_jit(function):
    """jit for a large program that runs once on a small input. Optimising its machine code never pays."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})


def close(found, expected, rtol=1e-10, atol=0):
    assert np.shape(found) == np.shape(expected)
    np.testing.assert_allclose(found, expected, rtol=rtol, atol=atol, equal_nan=False)


def scaled(weights):
    return weights / weights.sum(-1, keepdims=True)


def random_matrix(size, seed=0, density=1.0, decades=0):
    """Irreducible and aperiodic, with entries spread over `decades`."""
    rng = np.random.default_rng(seed)
    kept = (rng.random((size, size)) < density) | np.roll(np.eye(size, dtype=bool), 1, 1)
    kept[0, 0] = True
    return scaled(kept * rng.uniform(0.1, 1, kept.shape) * 10 ** (-decades * rng.random(kept.shape)))


def birth_death(up, down):
    """A CSR array, from the chances of each possible step up and each possible step down."""
    stay = 1 - np.append(up, 0) - np.append(0, down)
    return sp.diags_array([down, stay, up], offsets=[-1, 0, 1], format="csr")


def ruin(size, up=0.5):
    return birth_death(np.append(0, np.full(size - 2, up)), np.append(np.full(size - 2, 1 - up), 0))


def exact_solve(matrix, free, right, transpose=False):
    """Solve (I - matrix) x = right among the `free` states in rationals, ignoring the diagonal."""
    entries = [[Fraction(value) * (i != j) for j, value in enumerate(row)] for i, row in enumerate(matrix)]
    table = np.array([[sum(entries[i]) * (i == j) - entries[i][j] for j in free] for i in free], object)
    table = np.column_stack([table.T if transpose else table, [Fraction(value) for value in right]])
    for k in range(len(free)):
        table[k] /= table[k, k]
        others = np.arange(len(free)) != k
        table[others] -= np.outer(table[others, k], table[k])
    return table[:, -1]


def exact_stationary(matrix):
    mass = [Fraction(1), *exact_solve(matrix, range(1, len(matrix)), matrix[0, 1:], transpose=True)]
    return np.array([float(value / sum(mass)) for value in mass])


def exact_times(matrix, target):
    free = [state for state in range(len(matrix)) if state != target]
    return np.insert(exact_solve(matrix, free, [1] * len(free)).astype(float), target, 0)
