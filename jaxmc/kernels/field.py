"""A map from standard normal coordinates to a latent field, given the few parameters that govern it."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxmc.base.arguments import namespace
from jaxmc.base.module import Array, Module
from jaxmc.kernels.standardised import Hierarchy

MOST_LOGIT = 60.0
"""It keeps the ratio of two precisions within float32."""


class Sweep(NamedTuple):
    """A sparse triangular solve, as updates `y[rows] += weights * y[columns]`.

    Each array is shaped (pass, entry). The updates of one pass do not depend on each other.
    """

    rows: Array
    columns: Array
    weights: Array


class Basis(NamedTuple):
    """A square root of the field's covariance at its parents' usual values, from a sparse Cholesky factor.

    Attributes:
        stiff, shrink: Orthonormal directions that a dense term narrows, as a soft sum-to-zero constraint
            does, and the factor for each.
        deviation: The standard deviation of each coordinate, given those that are eliminated after it.
        tail, tail_root: The coordinates that are eliminated last, and the dense inverse of their factor.
        sweep: The solve with the rest of the factor.
    """

    stiff: Array
    shrink: Array
    deviation: Array
    tail: Array
    tail_root: Array
    sweep: Sweep


class Conditional(Module):
    """The mean and the standard deviation of each coordinate of the basis, as functions of the parents.

    The precision is a sum of two terms, each log-linear in the parents, as those of a prior and a likelihood
    are. The mean is a blend of linear functions by their shares. So a normal hierarchy comes out exact,
    whether it is written in centred form or not.

    Attributes:
        scales: The log standard deviation of the first term, and the log ratio of the second precision to the
            first. It is shaped (2, 1 + parent, coordinate), with the intercept first, for the first parents.
        means: Those with the weights 1 - w, sqrt(w (1 - w)) and w, for the second term's share w. Likewise.
    """

    scales: Array
    means: Array

    def at(self, design: Array) -> tuple[Array, Array, Array]:
        """The mean, the standard deviation and its log, for a 1 and the parents on the last axis."""
        xp = namespace(design, self)
        log_sd, logit = (design[..., : len(each)] @ each for each in self.scales)
        ratio = xp.exp(xp.clip(logit, -MOST_LOGIT, MOST_LOGIT) / 2)
        first, blend, second = (design @ each for each in self.means)
        share = 1 / (1 + ratio**2)
        log_sd = log_sd + xp.log(share) / 2
        return share * (first + ratio * (blend + ratio * second)), xp.exp(log_sd), log_sd


class Field(Hierarchy):
    """A fixed sparse basis, in which each coordinate's location and scale follow the parents.

    It holds only numbers, so it costs about as much as a product with the precision matrix, and it serves a
    log density that JAX cannot look into. Its arrays span all the coordinates, and leave the parents alone.

    Attributes:
        parents: Their indices. Those that set scales come first.
        origin, reach: The mean and the standard deviation of the parents' values that it was fitted at.
        ties: For a new fit, each coordinate's own index and those of its neighbours, padded with -1.
        order: For a new fit, the order of elimination.
    """

    parents: Array
    origin: Array
    reach: Array
    basis: Basis
    conditional: Conditional
    ties: Array
    order: Array

    def forward(self, log_density: Callable[[Array], Array], point: Array) -> tuple[Array, Array]:
        field = self._like(point)
        mean, sd, log_sd = field._moments(point)
        (stiff, shrink, deviation, tail, tail_root, sweep), white = field.basis, mean + sd * point
        solved = deviation * (white + stiff @ ((shrink - 1) * (white @ stiff)))
        if tail.size:
            solved = solved.at[tail].set(tail_root @ solved[tail], unique_indices=True, mode="clip")
        return field.centre + field.scale * (
            _solve(sweep, solved) if sweep.rows.size else solved
        ), log_sd.sum()

    def backward(self, log_density: Callable[[Array], Array], point: Array) -> Array:
        field = self._like(point)
        mean, sd, _ = field._moments(point)
        stiff, shrink, deviation, tail, tail_root, (rows, columns, weights) = field.basis
        solved = (point - field.centre) / field.scale
        white = solved.at[rows].add(-weights * solved[columns], mode="clip")
        if tail.size:
            white = white.at[tail].set(
                jax.scipy.linalg.solve_triangular(tail_root, solved[tail]), mode="clip"
            )
        white /= deviation
        return (white + stiff @ ((1 / shrink - 1) * (white @ stiff)) - mean) / sd

    def _like(self, point: Array) -> "Field":
        return jax.tree.map(lambda x: jnp.asarray(x, point.dtype if x.dtype.kind == "f" else x.dtype), self)

    def _moments(self, point: Array) -> tuple[Array, Array, Array]:
        change = (point[self.parents] - self.origin) / self.reach
        return self.conditional.at(jnp.concatenate([jnp.ones(1, point.dtype), change]))


def _swept(sweep: Sweep, values: Array, reverse: bool = False) -> Array:
    def update(values: Array, entries: Sweep) -> tuple[Array, None]:
        added = entries.weights * values.at[entries.columns].get(
            mode="promise_in_bounds", wrap_negative_indices=False
        )
        return values.at[entries.rows].add(added, mode="promise_in_bounds", wrap_negative_indices=False), None

    return jax.lax.scan(update, values, sweep, reverse=reverse)[0]


@jax.custom_vjp
def _solve(sweep: Sweep, values: Array) -> Array:
    """JAX's own derivative would copy all the values in each pass."""
    return _swept(sweep, values)


_solve.defvjp(
    lambda sweep, values: (_swept(sweep, values), sweep),
    lambda sweep, slope: (None, _swept(Sweep(sweep.columns, sweep.rows, sweep.weights), slope, reverse=True)),
)
