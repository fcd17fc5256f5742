"""Where a chain is after some steps, and how fast it forgets its start."""

import math
from typing import Any, Unpack

import jax.numpy as jnp
import numpy as np

from jaxmc.base import arguments
from jaxmc.base.arguments import is_traced, namespace
from jaxmc.base.arrays import constant, either, log
from jaxmc.base.memory import check_fits
from jaxmc.base.module import Array
from jaxmc.finite import stochastic
from jaxmc.finite.backend import by_rows, defined, dot, fresh, numerical, put, repeat, when, while_any
from jaxmc.finite.base import Chain
from jaxmc.finite.encoding import GAP
from jaxmc.finite.equilibrium import stationary
from jaxmc.finite.labels import Labels, unmasked
from jaxmc.finite.sequences import Layout, observe
from jaxmc.finite.sparse import Sparse
from jaxmc.finite.stochastic import compose
from jaxmc.finite.structure import num_unit_eigenvalues

MOST_WORK = 1e13
"""The most multiplications that stepping a distribution may take: several hours."""

CALL = 20_000
"""The multiplications that take as long as one call of NumPy."""

LEAST_EPS = 1e-12
"""Distances are known to about 1e-16."""


def total_variation(first: Any, second: Any) -> Array:
    """Half the sum of the absolute differences between distributions on the last axis.

    Example:
        >>> float(jaxmc.total_variation([0.5, 0.5], [0.75, 0.25]))
        0.25
    """
    xp = namespace(first, second)
    first, second = (xp.asarray(p if is_traced(p) else fresh(unmasked(p)), float) for p in (first, second))
    if not first.ndim or first.shape[-1:] != second.shape[-1:]:
        raise ValueError(
            f"The distributions must be equally long, but have shapes {first.shape} and {second.shape}."
        )
    labels = Labels(range(first.shape[-1]))
    first, second = sorted((first, second), key=lambda p: -p.ndim)

    def exact(vectors: Array) -> Array:
        return stochastic.probabilities("Each distribution", vectors, labels)

    if first.ndim == second.ndim:
        return _distance(exact(first), exact(second))
    second = exact(second)
    return by_rows(lambda rows: _distance(exact(first[rows]), second), first, second)


def power(chain: Chain, num_steps: int) -> Array:
    """The dense matrix of transitions over `num_steps` steps."""
    digits, factor = _binary(num_steps)
    return chain._answer(_power(chain._dense("power", 4), digits), factor)


def distribution(chain: Chain, start: Any, num_steps: int) -> Array:
    """The distribution after `num_steps` steps from `start`: a state, or a vector or mapping of
    probabilities."""
    law = stochastic.distribution("start", start, chain._labels)
    rows, times = _stride(chain, law, num_steps, 1)
    return chain._answer(_advance(rows, law, times=times))


def log_likelihood(chain: Chain, paths: Any, *, start: Any = None, **layout: Unpack[Layout]) -> Array:
    """The log probability of a path of states, or the sum over several, in any form that `fit` takes.

    Successive states are one step of the chain apart, and pairs that touch a gap are left out. It is
    conditional on each first state, unless `start` gives their distribution.
    """
    if is_traced(paths):
        if layout:
            raise TypeError(f"Traced paths are read as they are, and take no {', '.join(layout)}.")
        block: Array = jnp.atleast_2d(chain.index(paths))
        first, origin, destination = (
            block[:, part].ravel() for part in (slice(1), slice(-1), slice(1, None))
        )
    else:
        seen = observe(paths, chain._labels, **layout)
        first, (origin, destination) = seen.codes[seen.firsts()], seen.pairs(1)
        if start is not None and (first == GAP).any():
            raise ValueError(
                "A path begins with a gap, so start does not give the probability of its first state."
            )
        first = first[first != GAP]
    xp = namespace(chain._rows, first)
    rows = xp.asarray(chain._dense("A traced path", 2)) if xp is not np else chain._rows
    total = log(rows[origin, destination]).sum()
    if start is not None:
        law = stochastic.distribution("start", start, chain._labels)
        total += log(namespace(law, first).asarray(law)[first]).sum()
    return chain._answer(total, defined((first >= 0).all() & (destination >= 0).all(), ValueError))


def distance(chain: Chain, num_steps: int, start: Any = None) -> Array:
    """The total variation from the stationary distribution after `num_steps` steps, from `start` or the
    worst."""
    laws = power(chain, num_steps) if start is None else distribution(chain, start, num_steps)
    return _distance(laws, stationary(chain)).max()


def distance_curve(chain: Chain, num_steps: int, start: Any = None, *, thin: int = 1) -> Array:
    """`distance` after 0, thin, 2 thin, ... steps, up to `num_steps`."""
    thin = arguments.count("thin", _whole(thin))
    count = _whole(num_steps) // thin
    check_fits("distance_curve", 8 * count, "Keep fewer points with thin=.")
    if start is None:
        rows = chain._dense("distance_curve", 4) if thin == 1 else power(chain, thin)
        times, laws = 1, np.eye(chain.num_states)
    else:
        laws = stochastic.distribution("start", start, chain._labels)
        rows, times = _stride(chain, laws, thin, count)
    return _curve(rows, laws, stationary(chain), times=times, count=count)


def mixing_time(chain: Chain, eps: float = 0.25, start: Any = None) -> Any:
    """The least number of steps after which `distance` is at most `eps`, times the chain's `lag`.

    It takes O(log t) matrix products. It is inf for a chain that is periodic or has several closed classes.
    """
    eps = arguments.fraction("eps", eps)
    factor = defined(eps >= LEAST_EPS, lambda: ValueError(f"eps must be at least {LEAST_EPS}, but is {eps}."))
    laws = None if start is None else stochastic.distribution("start", start, chain._labels)[None]
    mixes = num_unit_eigenvalues(chain) == 1
    if not is_traced(mixes) and not mixes:
        return chain._answer(math.inf) if is_traced(chain._rows) else math.inf
    matrix, law = chain._dense("mixing_time", 58), stationary(chain)
    eps = namespace(mixes, eps).where(mixes, eps, 2)
    found = _mixing_time(*(None if value is None else constant(value) for value in (matrix, law, laws, eps)))
    if is_traced(found):
        return chain._answer(jnp.where(mixes, found, jnp.inf), factor * chain.lag)
    return int(found) * chain.lag if math.isfinite(found) else math.inf


def _binary(num_steps: Any) -> tuple[Array, Array]:
    """Its binary digits, lowest first, and a factor from `defined`."""
    if not is_traced(num_steps):
        steps = _whole(num_steps)
        return np.array([steps >> bit & 1 for bit in range(max(steps.bit_length(), 1))], bool), 1.0
    if not jnp.issubdtype(num_steps.dtype, jnp.integer):
        raise TypeError(f"num_steps must be an integer, but has dtype {num_steps.dtype}.")
    bits = jnp.arange(jnp.iinfo(num_steps.dtype).bits, dtype=num_steps.dtype)
    return num_steps >> bits & 1 == 1, defined(num_steps >= 0, ValueError)


def _whole(num_steps: Any) -> int:
    """Slow chains take so many steps that users write them as floats, such as 1e12."""
    value = np.asarray(num_steps).tolist()
    return arguments.count(
        "num_steps", int(value) if isinstance(value, float) and value.is_integer() else value, 0
    )


@numerical()
def _power(matrix: Array, digits: Array) -> Array:
    xp = namespace(matrix, digits)

    def step(bit: Any, pair: tuple[Array, Array]) -> tuple[Array, Array]:
        total, square = pair
        more = (digits & (xp.arange(len(digits)) > bit)).any()
        return (
            when(digits[bit], lambda: xp.where(digits[bit], compose(total, square), total), lambda: total),
            when(more, lambda: compose(square, square), lambda: square),
        )

    return repeat(len(digits), step, (xp.eye(len(matrix), dtype=matrix.dtype), matrix))[0]


def _stride(chain: Chain, law: Array, num_steps: Any, count: int) -> tuple[Any, int]:
    """The cheaper way to take `num_steps` steps, `count` times: a matrix, and how often to apply it."""
    if is_traced(num_steps):
        return power(chain, num_steps), 1
    steps = _whole(num_steps)
    if squares(chain, steps * count, steps.bit_length()):
        return power(chain, steps), 1
    return chain._dense("A traced start", 2) if is_traced(law) else chain._rows, steps


def squares(chain: Chain, num_steps: int, num_products: int) -> bool:
    """Whether some products of dense matrices are cheaper than some steps of a distribution."""
    rows, size = chain._rows, chain.num_states
    entries = 4 * rows.entries.nnz if isinstance(rows, Sparse) else size**2
    stepping, squaring = num_steps * (entries + CALL), num_products * (size**3 / 8 + 3 * CALL)
    if min(stepping, squaring) > MOST_WORK:
        raise ValueError(
            f"{num_steps:,} steps of a chain of {size:,} states would take hours. "
            "For the limit, use stationary."
        )
    return squaring < stepping


@numerical("times")
def _advance(rows: Any, laws: Array, times: int) -> Array:
    laws = laws.astype(namespace(rows, laws).result_type(laws, getattr(rows, "dtype", float)))
    laws = repeat(times, lambda _, laws: dot(laws, rows), laws)
    return laws / laws.sum(-1, keepdims=True)


@numerical("times", "count")
def _curve(rows: Any, laws: Array, law: Array, times: int, count: int) -> Array:
    xp = namespace(rows, laws, law)

    def step(index: Any, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        laws = _advance(rows, carry[0], times=times)
        return laws, put(carry[1], index + 1, _distance(laws, law).max())

    laws = _advance(rows, laws, times=0)
    return repeat(count, step, (laws, xp.full(count + 1, _distance(laws, law).max())))[1]


def _distance(first: Array, second: Array) -> Array:
    if is_traced((first, second)) or first.ndim <= second.ndim:
        return abs(first - second).sum(-1) / 2

    def of(rows: slice) -> Array:
        gaps = first[rows] - second
        return np.einsum("...j->...", np.abs(gaps, out=gaps)) / 2

    return by_rows(of, first)


@numerical()
def _mixing_time(matrix: Array, law: Array, starts: Array, eps: Array) -> Array:
    """Square until the chain has mixed, then find the binary digits of the time from the highest down."""
    xp, limits = namespace(matrix, law, starts, eps), np.finfo(matrix.dtype)
    depth = limits.nmant + 1  # Lower digits would not fit in the answer.
    laws = xp.eye(len(law), dtype=matrix.dtype) if starts is None else starts.astype(matrix.dtype)

    def distant(laws: Array) -> Array:
        return _distance(laws, law) > eps + 4 * limits.eps  # An exact tie counts as mixed.

    def far(laws: Array) -> Array:
        if xp is np and len(laws) > 1 and far(laws[:1]):  # One row usually settles it.
            return np.True_
        return distant(laws).any()

    def unfinished(level: Any, square: Array) -> Array:
        return (level < limits.maxexp) & far(square if starts is None else dot(starts, square))

    def climb(carry: Any) -> Any:
        go, level, square, kept = carry
        kept = put(kept, xp.where(go, level % depth, depth), square)
        level, square = level + go, either(go, lambda: compose(square, square), lambda: square)
        return unfinished(level, square), level, square, kept

    kept: Any = [None] * depth if xp is np else xp.empty((depth + 1, *matrix.shape), matrix.dtype)
    _, top, _, kept = while_any(lambda carry: carry[0], climb, (unfinished(0, matrix), 0, matrix, kept))

    def last_far(laws: Array) -> Array:
        """The last time at which `laws` are far, or 0."""

        def descend(carry: Any) -> Any:
            level, time, laws = carry
            later = compose(laws, kept[level % depth])
            go = within(carry) & far(later)
            return (
                level - 1,
                time + xp.where(go, xp.ldexp(xp.ones_like(time), level), 0),
                either(go, lambda: later, lambda: laws),
            )

        def within(carry: Any) -> Array:
            return (carry[0] >= 0) & (carry[0] >= top - depth)

        return while_any(within, descend, (top - 1, xp.zeros((), matrix.dtype), laws))[1]

    if xp is np and starts is None and 0 < top < depth:
        # One start is followed with no product of matrices, and the worst so far nearly always stays so.
        order = _distance(kept[top - 1], law).argsort()
        time, late = int(last_far(laws[order[-1:]])) + 1, kept[top - 1][order]
        if time == 2**top:
            return time
        for level in reversed(range(top - 1)):
            if time >> level & 1:  # Once the nearest start has mixed, all that have are dropped.
                late = compose(late if far(late[:1]) else late[distant(late)], kept[level])
        late = late[distant(late)]
        return time + last_far(late) + 1 if len(late) else time
    return xp.where(top == limits.maxexp, np.inf, last_far(laws) + far(laws) + 0 * laws.sum())
