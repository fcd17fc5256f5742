"""A test that a kernel leaves its target invariant."""

from dataclasses import dataclass

import jax
import numpy as np
import scipy
from jax.typing import DTypeLike

from jaxmc.base import arguments
from jaxmc.base.arrays import flatten_chains
from jaxmc.base.module import PyTree
from jaxmc.core.kernel import Kernel, is_users
from jaxmc.core.run import in_working_precision, run, start
from jaxmc.core.state import State
from jaxmc.diagnostics.names import Names
from jaxmc.functions.precision import working_in

FALSE_ALARM = 1e-4
"""At most this share of right kernels fail."""

CUTS = np.array([0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99])
"""The quantiles across which chains must flow equally both ways."""

MOST_COORDINATES, PROJECTIONS = 256, 8
"""Some coordinates are tested, with products and sums, which show a wrong correlation."""

LEAST_MOVED = 100
"""With fewer chains that moved, the test could not fail."""


@dataclass(frozen=True)
class Invariance:
    """What `check_invariance` found. It is true if the kernel passed.

    Attributes:
        problem: What is wrong, or None.
        p_value: The probability of so uneven a flow from a right kernel, allowing for the number of
            comparisons.
        moved: The share of chains that moved.
    """

    problem: str | None
    p_value: float
    moved: float

    def __bool__(self) -> bool:
        return self.problem is None


def check_invariance(
    kernel: Kernel, positions: PyTree, *, key: jax.Array, num_steps: int = 8, dtype: DTypeLike = np.float64
) -> Invariance:
    """Test `kernel` from independent, exact draws of its target, stacked on a leading axis.

    A right kernel, however slow, carries as many chains across any boundary as it carries back. 100,000
    draws show an error of about a percent. This does not show that the kernel can reach every state.

    Args:
        positions: The draws. For a kernel with auxiliary state, such as the direction of a lifted walk, a
            `State` whose `memory` holds exact draws of that too.
        dtype: As for `sample`.

    Example:
        >>> kernel = jaxmc.RandomWalk(lambda x: -0.5 * x**2, 1.0)
        >>> draws = np.random.default_rng(0).normal(size=1001)
        >>> bool(jaxmc.check_invariance(kernel, draws, key=jax.random.key(0)))
        True
    """
    rng, num_steps = arguments.generator(key), arguments.count("num_steps", num_steps)
    with working_in(dtype):
        kernel, positions = in_working_precision(kernel, positions)
        before = jax.device_get(start(kernel, positions, None)[1])
        after = jax.device_get(run(kernel, positions, key=key, num_steps=num_steps, thin=num_steps).state)
        in_support = np.isfinite(after.log_density).all()
        fresh = np.asarray(start(kernel, after.position, None)[1].log_density if in_support else np.nan)
    points = np.stack([flatten_chains(state.position) for state in (before, after)]).astype(float)
    moved = (points[0] != points[1]).any(1)

    features = _features(points, Names.of_chains(before.position), rng)
    # Rounded, so that rounding in a running sum does not look like a flow between equal values.
    features["the log density"] = np.stack([before.log_density, fresh + 0 * before.log_density]).round(3)
    flows = {name: _most_uneven(values) for name, values in features.items()}
    worst = min(flows, key=flows.__getitem__)
    chance, cut, up, down = flows[worst]
    p_value, problem = min(chance * len(flows) * len(CUTS), 1.0), None
    if not in_support:
        problem = "Some chains left the support."
    elif kernel.exact and not np.allclose(after.log_density, fresh, 1e-3, 1e-2):
        problem = "A state's log_density is not that of its position. Make states with evaluate."
    elif p_value < FALSE_ALARM:
        problem = f"For {worst}, {up:,} chains rose past {cut:.4g} and {down:,} fell back. "
        problem += _likely_cause(kernel, before, after)
    elif moved.sum() < LEAST_MOVED:
        problem = f"Only {moved.sum()} chains moved, too few to test. Use more draws or steps."
    return Invariance(problem, p_value, float(moved.mean()))


def _likely_cause(kernel: Kernel, before: State, after: State) -> str:
    """A lifted kernel is invariant only jointly with its auxiliary state, such as a direction."""

    def starts_fixed(old: np.ndarray, new: np.ndarray) -> bool:
        return bool(((old == old[:1]).all(0) & (new != old).any(0)).any())

    def any_fixed(part: str) -> bool:
        old, new = (flatten_chains(getattr(state, part)) for state in (before, after))
        return old is not None and starts_fixed(old, new)

    if is_users(kernel) and any_fixed("memory"):
        return (
            "Every chain starts with the same state.memory, but such extra state must start stationary too. "
            "In place of positions, pass jax.vmap(kernel.init)(positions)._replace(memory=exact draws of it)."
        )
    if any_fixed("position"):
        return (
            "A coordinate starts at the same value in every chain. Extra state in the position, such as a "
            "direction, must start stationary too."
        )
    return "Check the Hastings ratio, and that the draws are exact."


def _features(points: np.ndarray, names: Names, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Numbers to compare, by name, for points shaped (before and after, chain, coordinate)."""
    size, centred = points.shape[-1], points - points.mean((0, 1))
    chosen = rng.permutation(size)[:MOST_COORDINATES]
    features = {names[k]: points[..., k] for k in chosen}
    for j, k in zip(chosen, np.roll(chosen, 1), strict=True):
        features[f"{names[j]} times {names[k]}"] = centred[..., j] * centred[..., k]
    if size > 1:
        sums = (points / np.maximum(points.std((0, 1)), 1e-300)) @ rng.normal(size=(size, PROJECTIONS))
        features |= {f"a sum of coordinates ({k + 1})": sums[..., k] for k in range(PROJECTIONS)}
    return features


def _most_uneven(values: np.ndarray) -> tuple[float, float, int, int]:
    """The least p-value of a sign test over the cuts, with its cut and its two counts."""
    values = np.ascontiguousarray(values)
    ordered = np.sort(values, None)  # Several times faster than `numpy.quantile`.
    if np.isnan(ordered[-1]):
        return 1.0, np.nan, 0, 0
    cuts = ordered[(CUTS * (len(ordered) - 1)).astype(int)]
    before, after = values[:, None] > cuts[:, None]
    up, down = (
        np.array([np.count_nonzero(row) for row in side]) for side in (after > before, before > after)
    )
    chances = np.where(up + down > 0, 2 * scipy.special.bdtr(np.minimum(up, down), up + down, 0.5), 1)
    return min(zip(chances.tolist(), cuts.tolist(), up.tolist(), down.tolist(), strict=True))
