"""The exponential of a generator, with no subtraction.

With Q = rate (P - I), exp(Q t) is the mean of P^k over a Poisson number k of steps, whose mean is rate t.
"""

import math
from typing import Any

import jax
import numpy as np
import scipy

from jaxmc.base.arguments import namespace
from jaxmc.base.arrays import constant
from jaxmc.base.module import Array
from jaxmc.finite.backend import defined, dot, numerical, repeat, when
from jaxmc.finite.stochastic import compose

STRIDE = 4
DEGREE, REACH = STRIDE**2, 0.75
"""A series of this degree takes six products, and is exact to rounding up to this mean number of steps."""

USUAL_SQUARINGS, MOST_SQUARINGS = 8, 128
"""A traced time has a fixed number of squarings to skip. Those after the usual ones are skipped at once."""

MIXED = 1e-14
"""Once the rows agree to this share in every entry, more time changes nothing."""

TAIL = 1e-18
"""The Poisson probability that a sum over steps leaves out."""


@numerical()
def exponential(matrix: Array, steps: Array) -> Array:
    """The transitions over a Poisson number of `steps` on average, by scaling and squaring."""
    xp = namespace(matrix, steps)
    squarings = xp.maximum(xp.frexp(constant(steps) / REACH)[1], 0)
    # The series is a polynomial in P^4, whose coefficients are polynomials in P (Paterson and Stockmeyer).
    powers = [
        xp.eye(len(matrix), dtype=matrix.dtype),
        matrix * (steps * xp.ldexp(xp.ones((), matrix.dtype), -squarings)),
    ]
    for _ in range(STRIDE - 1):
        powers.append(dot(powers[-1], powers[1]))
    total = powers[-1] / float(math.factorial(DEGREE))
    for first in range(DEGREE - STRIDE, -1, -STRIDE):
        total = sum((power / float(math.factorial(first + k)) for k, power in enumerate(powers[:-1])), total)
        total = dot(total, powers[-1]) if first else total / total.sum(1, keepdims=True)

    def squared(first: int, count: int, total: Array) -> Array:
        def step(k: Any, total: Array) -> Array:
            go = first + k < squarings
            return when(go, lambda: xp.where(go, compose(total, total), total), lambda: total)

        return repeat(count, step, total)

    if xp is np:
        for _ in range(squarings):
            if all((np.ptp(rows, 0) <= MIXED * total[0]).all() for rows in (total[:2], total)):
                break
            total = compose(total, total)
        return total
    total = squared(0, USUAL_SQUARINGS, total)
    rest = jax.checkpoint(lambda total: squared(USUAL_SQUARINGS, MOST_SQUARINGS - USUAL_SQUARINGS, total))
    total = when(squarings > USUAL_SQUARINGS, lambda: rest(total), lambda: total)
    return total * defined(squarings <= MOST_SQUARINGS, ValueError)


def num_terms(steps: float) -> int:
    """How many steps a Poisson number with this mean may take, by Bernstein's inequality."""
    spare = -math.log(TAIL)
    return math.ceil(steps + spare / 3 + math.sqrt(spare**2 / 9 + 2 * spare * steps))


def stepped(rows: Any, law: np.ndarray, steps: float) -> np.ndarray:
    """`law` after a Poisson number of `steps` on average, taken one at a time."""
    counts, mode = np.arange(1, num_terms(steps) + 1), int(steps)
    # Ratios from the mode outwards, since exp(-steps) may underflow.
    weights = np.concatenate(
        [np.cumprod(counts[:mode][::-1] / steps)[::-1], [1], np.cumprod(steps / counts[mode:])]
    )
    weights = weights[: np.flatnonzero(weights > TAIL)[-1] + 1]
    backward, total = rows.T, np.zeros_like(law)
    for weight in weights:
        if weight > TAIL:
            total = scipy.linalg.blas.daxpy(law, total, a=weight)
        law = backward @ law
    return total / total.sum()
