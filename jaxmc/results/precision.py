"""Notice when floating point cannot resolve a target."""

import jax
import numpy as np

from jaxmc.base.arrays import flatten_chains
from jaxmc.core.kernel import Kernel
from jaxmc.core.state import Info, State

RESOLUTION = 0.01
"""The most rounding allowed in the log density."""

LOST_SHARE = 0.002
"""The share of moves that may end where a constrained value has rounded onto its bound."""

_constrain = jax.jit(lambda kernel, free: jax.lax.map(kernel.constrain, free))
_unconstrain = jax.jit(lambda kernel, positions: jax.lax.map(kernel.unconstrain, positions))


def log_density_is_coarse(log_density: np.ndarray) -> bool:
    """Whether rounding is a visible part of the log acceptance ratio, even at the highest of these values."""
    return bool(np.finfo(log_density.dtype).eps * np.abs(log_density.max()) > RESOLUTION)


def rounds_onto_bounds(kernel: Kernel, states: State, info: Info) -> bool:
    """Whether mass is lost because constrained values round onto their bounds, as for Gamma(0.01).

    The sign is that moves keep leaving the support, and that the constraints stop being invertible a
    little further out than the chains have got.
    """
    if kernel.constraints is None or np.mean(info.acceptance_rate == 0) <= LOST_SHARE:
        return False
    further = jax.tree.map(lambda leaf: leaf + 2 * (leaf - leaf.mean(0)), states.free)
    # Two programs, since within one XLA would cancel the log against the exponential.
    values, _ = _constrain(kernel, further)
    return not np.isfinite(flatten_chains(_unconstrain(kernel, values))).all()
