"""A map from standard normal coordinates to a latent field, given the few parameters that govern it."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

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
        tail, tail_root: The coordinates that are eliminated last, and the dense inverse of their factor. A
            dense basis has only these.
        sweep: The solve with the rest of the factor.
    """

    stiff: Array
    shrink: Array
    deviation: Array
    tail: Array
    tail_root: Array
    sweep: Sweep


class Skew(Module):
    """A hyperbola for each parent, whose slope goes from 1 + `bend` to 1 - `bend` over about `width`.

    An uncertain log scale has a long tail on one side, which trajectories that suit its bulk cross slowly.
    """

    knee: Array
    width: Array
    bend: Array

    def at(self, inner: Array) -> tuple[Array, Array, Array]:
        """The parents' values, their slopes, and the derivatives of the slopes' logs."""
        offset = inner - self.knee
        root = namespace(inner, self).hypot(offset, self.width)
        slope = 1 - self.bend * offset / root
        return inner - self.bend * root, slope, -self.bend * (self.width / root) ** 2 / (root * slope)

    def inverse(self, values: Array) -> Array:
        """Undo `at`."""
        offset, rest = values - self.knee, 1 - self.bend**2
        root = namespace(values, self).hypot(offset, rest**0.5 * self.width)
        return self.knee + (offset + self.bend * root) / rest


NO_SKEW = Skew(np.float64(0), np.float64(1), np.float64(0))
"""That of a field that was stored without one."""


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
    """A fixed basis, in which each coordinate's location and scale follow the parents.

    It holds only numbers, so it costs about as much as a product with the precision matrix, and it serves a
    log density that JAX cannot look into. Its arrays span all the coordinates, and skip the parents.

    Attributes:
        parents: Their indices. Those that set scales come first.
        origin, reach: The mean and the standard deviation of the parents' values that it was fitted at.
        ties: For a new fit, each coordinate's own index and those of its neighbours, padded with -1.
        order: For a new fit, the order of elimination. Both are None if the basis is dense.
        skew: What gives the parents' values.
    """

    parents: Array
    origin: Array
    reach: Array
    basis: Basis
    conditional: Conditional
    ties: Array | None
    order: Array | None
    skew: Skew = NO_SKEW

    def forward(self, log_density: Callable[[Array], Array], point: Array) -> tuple[Array, Array]:
        field = self._like(point)
        values, slope, _ = field.skew.at(point[self.parents])
        point = point.at[self.parents].set(values, unique_indices=True, mode="clip")
        mean, sd, log_sd = field._moments(values)
        (stiff, shrink, deviation, tail, tail_root, sweep), white = field.basis, mean + sd * point
        solved = deviation * (white + stiff @ ((shrink - 1) * (white @ stiff)))
        if tail.size:
            solved = solved.at[tail].set(tail_root @ solved[tail], unique_indices=True, mode="clip")
        solved = _solve(sweep, solved) if sweep.rows.size else solved
        return field.centre + field.scale * solved, log_sd.sum() + jnp.log(slope).sum()

    def backward(self, log_density: Callable[[Array], Array], point: Array) -> Array:
        field = self._like(point)
        mean, sd, _ = field._moments(values := point[self.parents])
        stiff, shrink, deviation, tail, tail_root, (rows, columns, weights) = field.basis
        solved = (point - field.centre) / field.scale
        white = solved.at[rows].add(-weights * solved[columns], mode="clip")
        if tail.size:
            white = white.at[tail].set(jnp.linalg.solve(tail_root, solved[tail]), mode="clip")
        white /= deviation
        standard = (white + stiff @ ((1 / shrink - 1) * (white @ stiff)) - mean) / sd
        return standard.at[self.parents].set(field.skew.inverse(values))

    def _like(self, point: Array) -> "Field":
        return jax.tree.map(lambda x: jnp.asarray(x, point.dtype if x.dtype.kind == "f" else x.dtype), self)

    def _moments(self, values: Array) -> tuple[Array, Array, Array]:
        change = (values - self.origin) / self.reach
        return self.conditional.at(jnp.concatenate([jnp.ones(1, values.dtype), change]))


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
