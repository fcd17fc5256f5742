"""Conductance, and Cheeger's inequality."""

from typing import Any

import numpy as np

from jaxmc.base.arguments import is_traced, namespace
from jaxmc.base.arrays import constant, log, log_sum
from jaxmc.base.module import Array
from jaxmc.finite.backend import defined, dot
from jaxmc.finite.balance import reverse
from jaxmc.finite.base import Chain
from jaxmc.finite.equilibrium import stationary
from jaxmc.finite.spectrum import Bounds, leading


def conductance(chain: Chain, states: Any) -> Array:
    """The stationary flow out of a set of states, over the lesser of its mass and that of the rest."""
    inside, logs = chain._labels.mask("states", states), stationary(chain, log=True)
    xp = namespace(inside, logs)
    ours, theirs = (log_sum(xp.where(side, logs, -np.inf)) for side in (inside, ~inside))
    least = xp.minimum(ours, theirs)
    factor = defined(
        constant(least) > -np.inf, lambda: ValueError("The set and the rest must both have some mass.")
    )
    # Flows both ways are equal. From the lighter side, no weight exceeds 1.
    lighter = inside == (constant(ours) <= constant(theirs))
    rows = chain._dense("A traced set", 2) if is_traced(lighter) else chain._rows
    return dot(xp.exp(xp.where(lighter, logs - least, -np.inf)), dot(rows, ~lighter)) * factor


def bottleneck(chain: Chain) -> list[Any]:
    """A set of low conductance, of mass at most 1/2: the best cut along the slowest eigenvector."""
    chain._known_classes("bottleneck", "Use cheeger_bounds.")
    return chain._labels.listed(np.flatnonzero(_best_cut(chain)))


def cheeger_bounds(chain: Chain) -> Bounds:
    """Φ² / 2 and 2 Φ, where Φ is the conductance of `bottleneck`. The chain must be irreducible.

    They bound 1 - λ₂, where λ₂ is the second largest eigenvalue, with its sign, of the mean of the chain
    and its reversal. For a reversible chain that is lazy, 1 - λ₂ is `spectral_gap`.
    """
    least = conductance(chain, _best_cut(chain))
    return Bounds(least**2 / 2, 2 * least)


def _best_cut(chain: Chain) -> Array:
    if chain.num_states == 1:
        raise ValueError("A chain of one state has no bottleneck.")
    logs = constant(stationary(chain, log=True))
    xp, index = namespace(logs), np.arange(chain.num_states)
    # Lazy, so that the eigenvalue of second largest modulus is the second largest.
    both = constant(chain._dense("A bottleneck", 20) + reverse(chain)._dense("A bottleneck")) / 4
    both = both + xp.eye(len(index), dtype=both.dtype) / 2
    order = xp.argsort(leading(chain._with(both), 2, True).right[:, 1].real)
    logs, both = logs[order], both[order[:, None], order]
    before, after = xp.logaddexp.accumulate(logs)[:-1], xp.logaddexp.accumulate(logs[::-1])[::-1][1:]
    beyond = xp.cumsum(both[:, ::-1], 1)[:, ::-1][:, 1:]
    flows = log_sum(xp.where(index[:, None] <= index[:-1], logs[:, None] + log(beyond), -np.inf))
    cut = (flows - xp.minimum(before, after)).argmin()
    return (xp.argsort(order) <= cut) == (before[cut] <= after[cut])
