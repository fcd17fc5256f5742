"""Eigenvalues of a dense chain, with each one's distance from the unit circle accurate in itself.

A solver finds 1 - |λ| to about 1e-16, which says nothing of a gap of 1e-20. Powers of the matrix are exact
in every entry, and a gap g in P is a gap of about t g in P^t. So each gap is read from the first power in
which it is plain to see.
"""

import operator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.base.arguments import is_traced, namespace
from jaxmc.base.arrays import constant
from jaxmc.base.host import in_threads, serial_blas
from jaxmc.base.module import Array
from jaxmc.finite.backend import bounded_exp, dot, numerical, repeat, when, while_any
from jaxmc.finite.stochastic import compose

SCALE_RANGE = 0.6
"""Scales are square roots of ratios. They need half of the float's range, and products need the rest."""

THREADED_STATES = 48
"""From this size, the two solves of a matrix that is not symmetric are worth a thread each."""


class Shape(NamedTuple):
    """What is known of a matrix beforehand.

    Attributes:
        label: Each state's class. Only entries within a class affect eigenvalues.
        log_scale: Scaling rows by its exp, and columns by the inverse, makes each reversible class symmetric.
        symmetric: Whether every class is reversible.
        num_unit: How many eigenvalues have modulus 1.
    """

    label: Array
    log_scale: Array
    symmetric: Array
    num_unit: Array


class Spectrum(NamedTuple):
    """Eigenvalues by falling modulus.

    Attributes:
        values: The eigenvalues.
        gaps: 1 - |value|.
        errors: How far each moves when the entries are changed by a rounding error, relative to its gap.
        right: The right eigenvectors as columns, or None.
        left: The left eigenvectors as rows, with left @ right the identity, or None.
    """

    values: Array
    gaps: Array
    errors: Array
    right: Array = None
    left: Array = None


@numerical("count", "vectors")
def spectrum(matrix: Array, shape: Shape, count: int, vectors: bool) -> Spectrum:
    """The first `count` eigenvalues of a stochastic matrix, with their vectors on request."""
    solve = _differentiable if is_traced(matrix) else _refined
    found = solve(len(matrix) if vectors and is_traced(matrix) else count, vectors, matrix, shape)
    values, gaps, errors = (part[:count] for part in found[:3])
    if not vectors:
        return Spectrum(values, gaps, errors)
    xp, log_scale = namespace(matrix), shape.log_scale[:, None]
    right, left = found.right[:, :count], found.left[:count].T
    # Where an eigenvalue lacks a vector of its own, its left and right vectors are nearly orthogonal.
    condition = xp.linalg.norm(constant(right), axis=0) * xp.linalg.norm(constant(left), axis=0)
    errors = xp.maximum(errors, np.finfo(gaps.dtype).eps * (condition / 100) ** 2)
    # Undo the scaling such that each right vector's largest entry is 1, and nothing overflows on the way.
    sizes = xp.log(abs(constant(right))) - log_scale
    largest = (sizes >= sizes.max(0) - 1e-6).argmax(0)
    pivot, log_stretch = right[largest, np.arange(count)], shape.log_scale[largest] - log_scale
    right = right / pivot * bounded_exp(log_stretch, SCALE_RANGE)
    left = left * pivot * bounded_exp(-log_stretch, SCALE_RANGE)
    return Spectrum(values, gaps, errors, right, left.T)


def by_modulus(values: Array) -> Array:
    """The order of falling modulus. Ties go to the larger real part, and then the larger imaginary part."""
    nudge = 1e3 * np.finfo(values.dtype).eps
    return namespace(values).argsort(-(abs(values) + nudge * (values.real + values.imag / 64)))


def _refined(count: int, vectors: bool, matrix: Array, shape: Shape) -> Spectrum:
    xp, rank = namespace(matrix), np.arange(len(matrix))
    # 2^16 + 1 and 2^8 + 1 are prime, so that a power keeps the roots of unity apart.
    visible, squarings = (1e-6, 16) if matrix.dtype == np.float64 else (2e-3, 8)

    def hidden(carry: Any) -> Array:
        found, _, time = carry
        slow = (rank >= shape.num_unit) & (rank < count) & (found.gaps * time < visible)
        return slow & (time < float(np.finfo(matrix.dtype).max) / 2 ** (squarings + 1))

    def refine(carry: Any) -> Any:
        (found, power, time), slow = carry, hidden(carry)
        power = compose(repeat(squarings, lambda _, square: compose(square, square), power), power)
        time = time * (2**squarings + 1)
        later = _decomposed(power, shape, vectors)
        gaps = -xp.expm1(xp.log1p(-later.gaps) / time)
        found = found._replace(
            gaps=xp.where(slow, gaps, found.gaps), errors=xp.where(slow, later.errors, found.errors)
        )
        if vectors:
            slow |= (rank < shape.num_unit) & slow.any()
            found = found._replace(
                right=xp.where(slow, later.right, found.right),
                left=xp.where(slow[:, None], later.left, found.left),
            )
        return found, power, time

    start = _decomposed(matrix, shape, vectors), matrix, xp.ones((), matrix.dtype)
    found, _, time = while_any(lambda carry: hidden(carry).any(), refine, start)
    unit, values = rank < shape.num_unit, found.values
    gaps = xp.where(unit, 0, xp.maximum(found.gaps, 0))
    if vectors:  # A power may order the slow vectors differently, so their values are read off them.
        rayleigh = lambda: (dot(found.left, _scaled(matrix, shape)) * found.right.T).sum(1)  # noqa: E731
        values = xp.where(gaps < visible, when(time > 1, rayleigh, lambda: found.values), values)
    values = xp.where(gaps < visible, values / abs(values) * (1 - gaps), values)
    return found._replace(values=values, gaps=gaps, errors=xp.where(unit, 0, found.errors))


def _decomposed(matrix: Array, shape: Shape, vectors: bool) -> Spectrum:
    xp, scaled, several = namespace(matrix), _scaled(matrix, shape), shape.label.any()
    if not vectors:
        scaled = when(
            several, lambda: xp.where(shape.label[:, None] == shape.label, scaled, 0), lambda: scaled
        )

    def symmetric() -> Spectrum:
        mean = (scaled + scaled.T) / 2
        values, right = xp.linalg.eigh(mean) if vectors else (xp.linalg.eigvalsh(mean), mean)
        order, dtype = by_modulus(values), mean.dtype if xp is np else jnp.result_type(mean, 1j)
        found = Spectrum(values[order].astype(dtype), 1 - abs(values[order]), xp.zeros_like(values))
        return (
            found._replace(right=right[:, order].astype(dtype), left=right[:, order].T.astype(dtype))
            if vectors
            else found
        )

    return when(~shape.symmetric | (vectors & several), lambda: _general(scaled, vectors), symmetric)


def _general(matrix: Array, vectors: bool) -> Spectrum:
    """Solve twice: the transpose, reordered and jittered, gives left vectors and checks the values."""
    xp, eps, size = namespace(matrix), np.finfo(matrix.dtype).eps, len(matrix)
    jitter = (2 * eps * np.sin(np.arange(size) ** 2.0)).astype(matrix.dtype)
    both = matrix, (matrix + matrix * (jitter[:, None] + jitter[::-1])).T[::-1, ::-1]

    def solve(given: Array) -> tuple[Array, Array]:
        values, columns = xp.linalg.eig(given) if vectors else (_eigenvalues(given), given)
        order = by_modulus(values)
        return values[order], columns[:, order] if vectors else None

    if xp is not np:  # The cores share a batch, but would take two calls in turn.
        stacked = jax.vmap(solve)(jnp.stack(both))
        solutions = [jax.tree.map(operator.itemgetter(k), stacked) for k in range(2)]
    elif size >= THREADED_STATES:
        with serial_blas():
            solutions = in_threads(solve, both, 2)
    else:
        solutions = list(map(solve, both))
    (values, right), (others, left) = solutions
    gaps, moved = 1 - abs(values), abs(values - others)
    swapped = (moved > eps**0.75).any()
    moved = when(swapped, lambda: abs(values[:, None] - others).min(1), lambda: moved)
    found = Spectrum(values, gaps, moved / xp.maximum(gaps, eps))
    if not vectors:
        return found
    # A left vector is orthogonal to the right vectors of other eigenvalues. Among equal ones, it is made so.
    left, identity = left[::-1].T, np.eye(size, dtype=bool)
    near = identity | (abs(others[:, None] - values) <= xp.maximum(2 * moved, eps**0.5))
    left = when(
        near.sum() > size,
        lambda: xp.linalg.solve(xp.where(near, dot(left, right), 0) + eps**2 * identity, left),
        lambda: left / (left * right.T).sum(1, keepdims=True),
    )
    return found._replace(right=right, left=left)


def _eigenvalues(matrix: Array) -> Array:
    if is_traced(matrix) or not THREADED_STATES <= len(matrix) <= 500:
        return namespace(matrix).linalg.eigvals(matrix)
    # NumPy lets another thread run only while it finds over 500 eigenvalues. Those of zeros cost nothing.
    padded = np.zeros((500 // len(matrix) + 1, *matrix.shape))
    padded[0] = matrix
    return np.linalg.eigvals(padded)[0]


def _scaled(matrix: Array, shape: Shape) -> Array:
    def scale() -> Array:
        return matrix * bounded_exp(shape.log_scale[:, None] - shape.log_scale, SCALE_RANGE)

    return when(shape.log_scale.any(), scale, lambda: matrix)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _differentiable(count: int, vectors: bool, matrix: Array, shape: Shape) -> Spectrum:
    return _refined(count, vectors, matrix, shape)


@_differentiable.defjvp
def _(count: int, vectors: bool, primals: Any, tangents: Any) -> tuple[Spectrum, Spectrum]:
    """First-order perturbation. Equal eigenvalues share the mean of their derivatives."""
    (matrix, shape), eps = primals, np.finfo(primals[0].dtype).eps
    values, gaps, errors, right, left = full = _differentiable(count, True, matrix, shape)
    change = dot(left, dot(_scaled(tangents[0], shape), right))
    level = abs(gaps[:, None] - gaps) <= eps**0.5 * gaps
    slow = (gaps < 0.1) & (values.real > 0) & (values.imag == 0)
    apart = jnp.where(slow[:, None] & slow, gaps[:, None] - gaps, values - values[:, None])
    equal = level & (abs(apart) <= eps**0.5)
    d_values = dot(equal, change.diagonal()) / equal.sum(1).astype(gaps.dtype)
    direction = values.conj() / jnp.where(values == 0, 1, abs(values))
    d_gaps = jnp.where(gaps == 0, 0, -dot(level, (direction * d_values).real) / level.sum(1))
    d_found = Spectrum(d_values, d_gaps.astype(gaps.dtype), jnp.zeros_like(errors))
    if not vectors:
        return Spectrum(values, gaps, errors), d_found
    mixing = jnp.where(equal, 0, change / jnp.where(equal, 1, apart))
    return full, d_found._replace(right=dot(right, mixing), left=-dot(mixing, left))
