"""After warm-up, look from far away for a mode that no chain started near."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxmc.adapt.controller import Moments
from jaxmc.base.arguments import namespace
from jaxmc.base.arrays import flatten_chains, median
from jaxmc.base.module import Array
from jaxmc.core.kernel import Kernel
from jaxmc.core.state import State, select
from jaxmc.core.tracing import Trial
from jaxmc.kernels.hmc import HMC
from jaxmc.sampling.backend import Backend
from jaxmc.sampling.request import Request
from jaxmc.sampling.starts import is_valid

MOST_COORDINATES = 50
"""In more, a random point is hardly ever in another mode's basin."""

RADII = 4.0, 40.0
"""How far scouts start, in each coordinate: in standard deviations, or in units if those are larger."""

STEPS, LEAPS = 8, 2
"""The moves of a scout, and the leapfrog steps in each. A Gaussian mode takes about half of them to climb."""

FAR, LOWER = 7.0, 8.0
"""A find is this many standard deviations out, and no lower than this plus the usual spread."""

VALLEY = 2.0
"""The density halfway back from a find is lower by this much."""


def may_scout(request: Request, tried: Trial, size: int) -> bool:
    """Only with the default kernel and warm-up, and where absurd points cost no more than others."""
    defaults = request.automatic and request.num_warmup is None and isinstance(request.kernel, HMC)
    return defaults and tried.fixed_cost and size <= MOST_COORDINATES


def jumps(rng: np.random.Generator, num_chains: int, size: int) -> np.ndarray:
    """Where scouts start from the centre, in units of the spread. They go in pairs, on opposite sides."""
    if size > MOST_COORDINATES:
        return np.zeros(0)
    pairs = (num_chains + 1) // 2
    noise = rng.uniform(-0.5, 0.5, (pairs, size))
    radii = RADII[0] * (RADII[1] / RADII[0]) ** (np.arange(pairs) / max(pairs - 1, 1))
    offsets = radii[:, None] * (noise + np.copysign(0.5, noise))
    return np.stack([offsets, -offsets], 1).reshape(-1, size)[:num_chains]


def scout(
    backend: Backend,
    at: Callable[[Array], State],
    climb: Callable[[Kernel, State], State],
    home: State,
    moments: Moments,
    kernel: Kernel,
    jumps: Array,
    origin: Array,
) -> tuple[State, Any]:
    """The states, in which a scout that found another mode replaces a chain, and whether any did.

    Args:
        at: The states at flat offsets from `origin`.
        climb: Takes `STEPS` steps, in which each chain adapts its step size.
    """

    def states_at(offsets: Array) -> State:
        return at(offsets) if backend.compiles else jax.device_get(at(offsets))

    offsets, plain = backend.call(_departures, moments, kernel, jumps, origin)
    scouts = climb(plain, backend.call(_valid_or, states_at(offsets), home))
    found, any_found, halfway = backend.call(_finds, scouts, home, moments, origin)
    if not backend.compiles and not any_found:
        return home, any_found
    states, any_found = backend.call(_across_valleys, found, scouts, states_at(halfway), home)
    return states, backend.fetch(any_found)


def _departures(moments: Moments, kernel: Any, jumps: Array, origin: Array) -> tuple[Array, Kernel]:
    xp = namespace(moments)
    step = xp.minimum(kernel.step_size, 0.7)
    plain = kernel.replace(
        step_size=step, trajectory_length=LEAPS * step, frequency=0 * step, jitter=0 * step + 0.3
    )
    return (moments.mean - origin)[None] + jumps * xp.sqrt(xp.maximum(moments.variance, 1))[None], plain


def _valid_or(scouts: State, home: State) -> State:
    return select(is_valid(scouts), scouts, home, namespace(home))


def _finds(scouts: State, home: State, moments: Moments, origin: Array) -> tuple[Array, Array, Array]:
    points, centre = flatten_chains(scouts.free), moments.mean[None]
    found = scouts.log_density > median(home.log_density) - LOWER - 2 * points.shape[1] ** 0.5
    found &= ((points - centre) ** 2 > FAR**2 * moments.variance[None]).any(1)
    return found, found.any(), (points + centre) / 2 - origin[None]


def _across_valleys(found: Array, scouts: State, halfway: State, home: State) -> tuple[State, Array]:
    """A long tail is no mode: the way back from it climbs."""
    xp = namespace(found)
    found &= ~(halfway.log_density > scouts.log_density - VALLEY)
    found &= xp.cumsum(found) <= len(found) // 2
    return select(found, scouts, home, xp), found.any()
