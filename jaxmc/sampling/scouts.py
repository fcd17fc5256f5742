"""After warm-up, look from far away for a peak that no chain started near."""

from collections.abc import Callable

import jax
import numpy as np

from jaxmc.core.state import State
from jaxmc.kernels.hmc import HMC
from jaxmc.old.window import flatten_chains
from jaxmc.sampling.ensemble import Ensemble
from jaxmc.sampling.warmup import APPROACH_GAIN

MOST_COORDINATES = 50
"""In more, a random point is hardly ever in another peak's basin."""

RADII = 4.0, 40.0
"""How far scouts start, in each coordinate: in standard deviations, or in units if those are larger."""

STEPS, LEAPS = 8, 2
"""The moves of a scout, and the leapfrog steps in each. A Gaussian peak takes about half of them to climb."""

FAR, LOWER = 7.0, 8.0
"""A find is this many standard deviations out, and no lower than this plus the usual spread."""

VALLEY = 2.0
"""The density halfway back from a find is lower by this much."""


def scout(
    ensemble: Ensemble,
    kernel: HMC,
    spread: np.ndarray,
    at: Callable[[np.ndarray], State],
    rng: np.random.Generator,
) -> bool:
    """Say whether any scout found high ground. If so it replaces a chain. `at` evaluates flat free points."""
    home, count, size = ensemble.states, ensemble.num_chains, ensemble.layout.size
    centre = flatten_chains(home.free).mean(0, dtype=float)
    # In pairs, on opposite sides.
    radii = np.geomspace(*RADII, (count + 1) // 2)[:, None] * np.maximum(spread, 1)
    offsets = radii * rng.choice([-1, 1], radii.shape) * rng.uniform(0.5, 1, radii.shape)
    scouts = at(centre + np.stack([offsets, -offsets], 1).reshape(-1, size)[:count])
    valid = np.isfinite(scouts.log_density) & np.isfinite(flatten_chains(scouts.gradient)).all(1)
    ensemble.states = _chosen(valid, scouts, home)
    step = min(float(kernel.step_size), 0.7)
    plain = kernel.replace(step_size=step, trajectory_length=LEAPS * step, frequency=0.0, jitter=0.3)
    ensemble.explore(plain, STEPS, 1, np.zeros(count), APPROACH_GAIN)
    scouts = ensemble.states
    found = scouts.log_density > np.median(home.log_density) - LOWER - 2 * np.sqrt(size)
    found &= (abs(flatten_chains(scouts.free) - centre) > FAR * spread).any(1)
    if found.any():  # A long tail is no peak: the way back from it climbs.
        found &= ~(at((flatten_chains(scouts.free) + centre) / 2).log_density > scouts.log_density - VALLEY)
    found &= np.cumsum(found) <= count // 2
    ensemble.states = _chosen(found, scouts, home)
    return bool(found.any())


def _chosen(flags: np.ndarray, new: State, old: State) -> State:
    return jax.tree.map(lambda a, b: np.where(flags.reshape(-1, *[1] * (a.ndim - 1)), a, b), new, old)
