"""Eigenvalues, and what they say about how fast a chain mixes."""

import math
import warnings
from typing import Any, NamedTuple

import numpy as np

from jaxmc.base import arguments
from jaxmc.base.arguments import is_traced, namespace
from jaxmc.base.arrays import constant, log_sum
from jaxmc.base.host import serial_blas
from jaxmc.base.module import Array
from jaxmc.finite import eigen, sparse_eigen, sparse_gap
from jaxmc.finite.backend import AccuracyWarning, defined, dot, put, reciprocal
from jaxmc.finite.balance import potential, reverse
from jaxmc.finite.base import Chain
from jaxmc.finite.eigen import Shape, Spectrum
from jaxmc.finite.equilibrium import class_masses, stationary
from jaxmc.finite.sparse import Sparse
from jaxmc.finite.stochastic import compose
from jaxmc.finite.stopping import Stopping
from jaxmc.finite.structure import num_unit_eigenvalues

DENSE_STATES = 1500
"""Up to this size, a sparse chain's eigenvalues come from the dense solver, which cannot miss one.

Up to twice this size, they do if iteration leaves them in doubt.
"""

TOLERANCE = {8: 1e-6, 4: 1e-2}
"""The error allowed in an eigenvalue, relative to its distance from the unit circle, by bytes a float."""


class Eigenpairs(NamedTuple):
    """Eigenvalues, right eigenvectors as columns, and left eigenvectors as rows.

    Each right vector's largest entry is 1, and `left @ right` is the identity.
    """

    values: Array
    right: Array
    left: Array


class Discs(NamedTuple):
    """Gershgorin's discs, one for each state. Their union holds every eigenvalue."""

    centres: Array
    radii: Array


class Bounds(NamedTuple):
    """A range that holds a quantity."""

    lower: Array
    upper: Array


def eigenvalues(chain: Chain, k: int | None = None) -> Array:
    """The `k` eigenvalues of largest modulus, or all of them, in falling order of modulus.

    An ill-conditioned one gives an `AccuracyWarning`, or NaN under a trace.
    """
    return leading(chain, _count(chain, k)).values


def eigenvectors(chain: Chain, k: int | None = None) -> Eigenpairs:
    """`eigenvalues` with their vectors. With one stationary distribution, the first pair is all ones and that
    distribution."""
    found = leading(chain, _count(chain, k), vectors=True)
    xp, (law, _, unique) = namespace(found.values), class_masses(chain, exact_logs=False)
    first = unique & (np.arange(len(found.values)) == 0)
    right, left = xp.where(first, 1, found.right), xp.where(first[:, None], law, found.left)
    return Eigenpairs(found.values, right + 0 * found.gaps, left + 0 * found.gaps[:, None])


def perron_frobenius(chain: Chain, within: Any = None) -> Eigenpairs:
    """The largest eigenvalue and its positive vectors: 1, all ones, and the stationary distribution.

    For the chain confined to the states `within`, they are the long-run probability of surviving a step, each
    state's relative probability of surviving long, and the quasi-stationary distribution. `left` sums to 1,
    as does `left * right`.
    """
    if within is None:
        law = stationary(chain)
        return Eigenpairs(law.sum() ** 0, 1 + 0 * law, law)
    inside, found = _confined(chain, within, vectors=True)
    right, left = found.right[:-1, 1].real * inside, found.left[1, :-1].real * inside
    left = left / left.sum()
    return Eigenpairs(found.values[1].real, right / dot(left, right), left)


def spectral_radius(chain: Chain, within: Any = None) -> Array:
    """The largest modulus of an eigenvalue: 1, or less for the chain confined to the states `within`."""
    if within is None:
        return chain._answer(1.0)
    return 1 - _confined(chain, within, vectors=False)[1].gaps[1]


def gershgorin(chain: Chain) -> Discs:
    """Discs centred on the diagonal entries, with the rest of each row as radius."""
    rows = chain._rows
    if isinstance(rows, Sparse):
        return Discs(rows.diagonal(), 1 - rows.diagonal())
    xp, states = namespace(rows), np.arange(len(rows))
    if xp is np and rows.diagonal().max() <= 0.5:  # Then the subtraction loses no digit.
        return Discs(rows.diagonal(), 1 - rows.diagonal())
    return Discs(rows.diagonal(), xp.where(states[:, None] == states, 0, rows).sum(1))


def spectral_gap(chain: Chain) -> Array:
    """1 minus the second largest modulus of an eigenvalue. It keeps its relative accuracy however small."""
    num_unit = num_unit_eigenvalues(chain)
    if chain.num_states == 1 or (not is_traced(num_unit) and num_unit > 1):
        return chain._answer(float(chain.num_states == 1))
    gap = chain._once("gap", lambda: _short_gap(chain))
    return leading(chain, 2).gaps[1] if gap is None else np.float64(gap)


def relaxation_time(chain: Chain) -> Array:
    """`lag` / `spectral_gap`."""
    return chain.lag * reciprocal(spectral_gap(chain))


def implied_timescales(chain: Chain, k: int | None = None, *, lag: float | None = None) -> Array:
    """-lag / log |λ| for the `k` eigenvalues after the first, or for all. By default `lag` is the chain's."""
    count = _count(chain, None if k is None else arguments.count("k", k) + 1)
    lag = chain.lag if lag is None else arguments.real_array("lag", lag, 0, positive=True)
    return lag * _timescale(leading(chain, count).gaps[1:])


def mixing_time_bounds(chain: Chain, eps: float = 0.25) -> Bounds:
    """Bounds on `mixing_time` from the spectrum, for an irreducible chain. The upper one may be inf.

    The distance after t steps is at least |λ₂|^t / 2, and at most σ₂^t / (2 √ min π). σ₂ is |λ₂| for a
    reversible chain, and otherwise the square root of λ₂ of the chain followed by its reversal.
    """
    eps = arguments.fraction("eps", eps)
    factor = defined(eps > 0, lambda: ValueError("eps must be above 0."))
    lower = upper = _timescale(spectral_gap(chain))
    xp, logs = namespace(lower, eps), None if is_traced(chain._rows) else _balanced_logs(chain)
    if logs is None:
        backward, logs = reverse(chain), class_masses(chain, exact_logs=True).log_mass

        def singular_gap() -> Array:
            both = compose(chain._dense("mixing_time_bounds"), backward._dense("mixing_time_bounds"))
            return spectral_gap(chain._with(both))

        if is_traced(chain._rows) or not potential(chain)[1].all():
            upper = 2 * _timescale(chain._once("singular gap", singular_gap))
    least = logs.min()
    spans = xp.maximum(-xp.log(2 * eps), 0), xp.maximum(-xp.log(2 * eps) - least / 2, 0)
    with np.errstate(invalid="ignore"):
        lower, upper = (
            xp.where(time == np.inf, np.inf, time * span)
            for time, span in zip((lower, upper), spans, strict=True)
        )
    return Bounds(*(chain._answer(bound, factor * chain.lag) for bound in (lower, upper + 1)))


def leading(chain: Chain, count: int, vectors: bool = False) -> Spectrum:
    """The first `count` eigenvalues, with a warning or NaN for those that cannot be trusted."""

    def compute() -> Spectrum:
        if isinstance(chain._rows, Sparse) and chain.num_states > max(DENSE_STATES, 10 * count):
            with serial_blas():
                found = _sparse(chain, count)
            if chain.num_states > 2 * DENSE_STATES or (found.errors <= TOLERANCE[8]).all():
                return found
        matrix = chain._dense("This part of the spectrum", 16 if vectors else 8)
        logs, balanced = potential(chain)
        xp = namespace(logs, balanced)
        shape = Shape(
            chain._classes.label, xp.where(balanced, logs / 2, 0), balanced.all(), num_unit_eigenvalues(chain)
        )
        if is_traced(chain._graph):  # LAPACK may not end on NaN.
            matrix = xp.where(xp.isnan(matrix), 0, matrix)
        return eigen.spectrum(matrix, shape, count=count, vectors=vectors)

    found = chain._once(("spectrum", count, vectors), compute)
    factor = _trusted(constant(found.errors), "eigenvector" if vectors else "eigenvalue")
    return found._replace(values=chain._answer(found.values, factor), gaps=chain._answer(found.gaps, factor))


def _short_gap(chain: Chain) -> float | None:
    rows = chain._rows
    if not isinstance(rows, Sparse) or chain.num_states <= DENSE_STATES:
        return None
    if rows.leave is not None:
        return sparse_gap.of_teleports(rows)
    logs = _balanced_logs(chain)
    with serial_blas():
        return None if logs is None else sparse_gap.of_reversible(rows, logs)


def _balanced_logs(chain: Chain) -> np.ndarray | None:
    """The log stationary distribution of a chain that is irreducible and reversible, with no linear solve."""
    if (
        getattr(chain._rows, "leave", None) is not None
        or chain._classes.label.any()
        or not (found := potential(chain))[1].all()
    ):
        return None
    return found[0] - log_sum(found[0])


def _sparse(chain: Chain, count: int) -> Spectrum:
    rows, (label, closed, root) = chain._rows, chain._classes
    if (logs := _balanced_logs(chain)) is not None:
        found = sparse_eigen.reversible(rows, logs, count)
    else:
        mass, real = (
            class_masses(chain, exact_logs=False).mass,
            rows.leave is None and potential(chain)[1].all(),
        )
        ends = label[:, None] == np.sort(label[root])[:count]
        absorbed = np.ones(ends.shape) if root.sum() == 1 else Stopping(chain, closed).chances(ends)
        if ends.shape[1] == count:
            return Spectrum(np.ones(count), np.zeros(count), np.zeros(count), absorbed, ends.T * mass)
        found = sparse_eigen.general(rows, ends.T * mass, absorbed, count, real)
    unit = np.arange(count) < num_unit_eigenvalues(chain)
    return found._replace(
        gaps=np.where(unit, 0, found.gaps), errors=np.where(unit & (found.gaps < 1e-14), 0, found.errors)
    )


def _confined(chain: Chain, within: Any, vectors: bool) -> tuple[Array, Spectrum]:
    """The spectrum when leaving `within` leads to one more state, which absorbs."""
    inside, matrix = chain._labels.mask("within", within), chain._dense("within")
    xp = namespace(inside, matrix)
    factor = defined(inside.any(), lambda: ValueError("within must hold at least one state."))
    kept = xp.pad(xp.where(inside[:, None] & inside, matrix, 0), (0, 1))
    kept = put(kept, (slice(None), -1), xp.append(xp.where(inside, dot(matrix, ~inside), 1), 1))
    confined = Chain(kept * factor)
    if vectors:
        leaks = confined._classes.root.sum() == 1
        defined(
            leaks,
            lambda: ValueError("within holds a closed class, so nothing leaks from it. Use stationary."),
        )
        return inside * defined(leaks, ValueError), leading(confined, 2, vectors)
    return inside, leading(confined, 2)


def _trusted(errors: Array, what: str) -> Array:
    doubtful = ~(errors <= TOLERANCE[errors.dtype.itemsize])
    if is_traced(errors):
        return defined(~doubtful, ValueError)
    if doubtful.any():
        rank = int(doubtful.argmax())
        cause = (
            "is ill-conditioned, as in a Jordan block or a tight cluster: rounding errors alone move it"
            if math.isfinite(errors[rank])
            else "is an estimate: iteration cannot rule out a larger one"
        )
        warnings.warn(
            f"The {what} at index {rank} {cause}. mixing_time and distance do not depend on it.",
            AccuracyWarning,
            stacklevel=4,
        )
    return 1.0


def _count(chain: Chain, k: int | None) -> int:
    if k is not None and arguments.count("k", k) > chain.num_states:
        raise ValueError(f"k is too large: the chain has only {chain.num_states} eigenvalues.")
    return chain.num_states if k is None else k


def _timescale(gaps: Array) -> Array:
    xp, instant = namespace(gaps), gaps >= 1
    return xp.where(instant, 0, reciprocal(-xp.log1p(-xp.where(instant, 0.5, gaps))))[()]
