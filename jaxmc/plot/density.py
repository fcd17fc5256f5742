"""A log density of one or two numbers, tabulated on a grid."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.axes import Axes

from jaxmc.base.arguments import tree_size
from jaxmc.base.module import PyTree
from jaxmc.core.target import Target
from jaxmc.functions.precision import precision_of
from jaxmc.plot.bins import Span
from jaxmc.sampling.result import Result

POINTS = {1: 512, 2: 160}
"""Grid points on each axis, by dimension: one for every few pixels."""

BATCH = 256
"""Points evaluated at once, so that a likelihood of many observations fits in memory."""

MASSES, SHADES = (0.995, 0.95, 0.8, 0.5), ("#eef4fa", "#d9e7f4", "#bcd5eb", "#98bfe0")
"""The mass inside each contour, and its colour: pale, so that a path shows on top."""

FAINT, GROWTH, MAX_GROWTHS = 0.02, 0.25, 12
"""A view grows by a quarter while the density at its edge is over 2% of the maximum, up to 12 times."""


class Grid(NamedTuple):
    """The points on each axis, and the share of the grid's mass at each crossing."""

    points: list[np.ndarray]
    mass: np.ndarray

    def marginal(self, axis: int) -> tuple[np.ndarray, np.ndarray]:
        """Points, and a density at them that integrates to 1."""
        points = self.points[axis]
        mass = np.moveaxis(self.mass, axis, 0).reshape(len(points), -1).sum(1)
        return points, mass / (points[1] - points[0] if len(points) > 1 else 1)

    def shade(self, ax: Axes) -> None:
        """Fill the smallest regions that hold each of `MASSES`."""
        if any(points.dtype.kind == "i" for points in self.points):
            ax.pcolormesh(*self.points, self.mass.T, cmap="Blues", vmin=0, vmax=2 * self.mass.max())
            return
        falling = np.sort(self.mass, None)[::-1]
        levels, first = np.unique(falling[np.searchsorted(falling.cumsum(), MASSES)], return_index=True)
        # Just under each level, so that a flat density lies inside its contour.
        levels = np.append(levels * (1 - 1e-9), 2 * falling[0])
        ax.contourf(*self.points, self.mass.T, levels, colors=[SHADES[index] for index in first])


class Density:
    """A user's log density, or a kernel's, as a function of the scalars in one position of `draws`."""

    def __init__(self, log_density: Any, args: tuple[Any, ...], draws: PyTree) -> None:
        self._knows_support = isinstance(log_density, Target)
        given = log_density if self._knows_support else Target(log_density)
        self._target = Target(given.log_density, args=args or given.args, constraints=given.constraints)
        self._like = jax.tree.map(lambda leaf: np.zeros(leaf.shape[2:], leaf.dtype), draws)
        leaves = jax.tree.leaves(self._like)
        self._whole = [leaf.dtype.kind in "biu" for leaf in leaves for _ in range(leaf.size)]
        if len(self._whole) not in POINTS:
            raise ValueError(
                f"A log density can be drawn for one or two parameters, but the draws have "
                f"{len(self._whole):,}. Leave it out, or give histogram a dictionary of marginal ones."
            )
        self._compiled: Callable[..., Any] = jax.jit(
            lambda target, rows: jax.lax.map(lambda row: _supported(target, row), rows, batch_size=BATCH)
        )

    def on(self, limits: list[Span]) -> Grid:
        """The density at the middles of equal cells within `limits`, or at the integers."""
        count = POINTS[len(limits)]
        points = [_points(*ends, count, whole) for ends, whole in zip(limits, self._whole, strict=True)]
        columns = np.stack(np.meshgrid(*points, indexing="ij"), -1)
        logs = self._evaluate(columns.reshape(-1, len(points))).reshape(columns.shape[:-1])
        if not (finite := np.isfinite(logs)).any():
            raise ValueError(f"log_density is not finite anywhere in the range shown, {limits}.")
        mass = np.exp(np.where(finite, logs, -np.inf) - logs[finite].max())
        return Grid(points, mass / mass.sum())

    def widened(self, limits: list[Span]) -> list[Span]:
        """Limits that do not cut through the density, so that a view shows what the chains have missed."""
        # A bare function may be meaningless beyond constraints that only its kernel knows.
        for _ in range(MAX_GROWTHS if self._knows_support and not any(self._whole) else 0):
            mass = self.on(limits).mass
            rims = [[mass.take(end, axis).max() for end in (0, -1)] for axis in range(mass.ndim)]
            if not (cut := np.array(rims) > FAINT * mass.max()).any():
                break
            limits = list(map(tuple, (limits + GROWTH * np.diff(limits) * cut * [-1, 1]).tolist()))
        return limits

    def _evaluate(self, rows: np.ndarray) -> np.ndarray:
        leaves, structure = jax.tree.flatten(self._like)
        parts = np.split(rows, np.cumsum([leaf.size for leaf in leaves])[:-1], axis=1)
        pairs = zip(parts, leaves, strict=True)
        parts = [part.reshape(len(rows), *leaf.shape).astype(leaf.dtype) for part, leaf in pairs]
        try:
            with precision_of(self._like):
                return np.asarray(self._compiled(self._target, jax.tree.unflatten(structure, parts)), float)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):  # It cannot be traced, as in scipy.stats.
            function, args = self._target.log_density, self._target.args
            with np.errstate(all="ignore"):
                positions = (jax.tree.unflatten(structure, row) for row in zip(*parts, strict=True))
                values = [function(position, *args) for position in positions]
        if np.size(values) != len(rows):
            raise ValueError(f"log_density must return a scalar, but returned shape {np.shape(values[0])}.")
        return np.asarray(values, float)


def own_target(source: Any) -> Target | None:
    """The kernel of a result, if its draws are real positions that have a density to draw."""
    if not isinstance(source, Result) or not source.has_target:
        return None
    state = source.state
    total = tree_size(state.position)
    real = jax.tree.all(source.kernel.real_leaves(state.position)) and tree_size(state.free) == total
    return source.kernel if real and total // len(state.log_density) in POINTS else None


def _supported(target: Target, position: PyTree) -> jax.Array:
    """The log density on the user's scale, with no Jacobian, and -inf outside the constraints."""
    free = target.unconstrain(position)
    if tree_size(free) < tree_size(position):
        raise ValueError("A constraint ties these parameters together, so they have no density to draw.")
    inside = jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(free)]).all()
    return jnp.where(inside, target.replace(constraints=None).free_log_density(position), -jnp.inf)


def _points(low: float, high: float, count: int, whole: bool) -> np.ndarray:
    if whole:
        first, last = int(np.ceil(low)), int(np.floor(high))
        return np.arange(first, max(first, last) + 1, max(last - first, 0) // count + 1)
    return low + (np.arange(count) + 0.5) * (high - low) / count
