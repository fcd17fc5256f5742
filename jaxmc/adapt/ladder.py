"""Tune each rung of parallel tempering, and space the ladder so that all neighbours swap equally often.

See Syed et al. (arXiv 1905.02939).
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmc.adapt.base import Adapter, Phase, Window
from jaxmc.adapt.parts import CALM_PARTS, adapter_of, update_part
from jaxmc.base.arguments import namespace
from jaxmc.base.arrays import over_rows, when
from jaxmc.base.module import Array, PyTree
from jaxmc.core.kernel import Kernel
from jaxmc.core.state import State

RUNG_STEPS = 8.0
"""The most leapfrog steps on a rung, on average. Every rung waits for the slowest."""

COVER = 3.0
"""The Gaussian at the hot end is at least this many times as wide as the draws."""

UNEVENNESS = 0.15
"""The ladder has settled once no pair's rejection rate is further than this from their mean."""


class Ladder(NamedTuple):
    """The inverse temperatures, and the Gaussian that they start from.

    It is `ready` once it is even and each replica has, on average, made a round trip.
    """

    powers: Array
    centre: Array
    width: Array
    ready: Array = np.False_


class EachRung(Adapter):
    """The tuning is that of the rungs on a leading axis, whether each has settled, and the `Ladder`."""

    def init(self, kernel: Any, states: State) -> PyTree:
        xp, size = namespace(states), sum(leaf[0].size for leaf in jax.tree.leaves(states.free))
        firsts = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), states.memory.reports.state)
        rungs = over_rows(adapter_of(kernel.parts[0]).init, _stacked(kernel, xp), firsts)
        gaussian = [xp.asarray(x, float) for x in (kernel.centre, kernel.base_width)]
        gaussian = [x if x.ndim == 2 else xp.broadcast_to(x, (size,)) for x in gaussian]
        return rungs, np.zeros(len(kernel.parts), bool), Ladder(xp.asarray(kernel.ladder, float), *gaussian)

    def update(self, tuning: PyTree, kernel: Any, window: Window, phase: Phase) -> PyTree:
        xp, (rungs, _, ladder) = namespace(window.points), tuning
        # The rungs must keep one kind of metric.
        short = phase._replace(most_steps=min(phase.most_steps, RUNG_STEPS), may_grow=False)
        reports = jax.tree.map(lambda leaf: xp.moveaxis(leaf, 2, 0), window.memory.reports)
        rungs, calm = over_rows(partial(update_part, phase=short), rungs, _stacked(kernel, xp), reports)
        return (
            rungs,
            calm,
            when(phase.arrived & phase.refit, lambda: _respaced(ladder, window, phase), ladder),
        )

    def apply(self, tuning: PyTree, kernel: Any) -> Kernel:
        return _assembled(adapter_of(kernel.parts[0]).apply, tuning, kernel)

    def finish(self, tuning: PyTree, kernel: Any, caution: float = 1.0) -> Kernel:
        return _assembled(partial(adapter_of(kernel.parts[0]).finish, caution=caution), tuning, kernel)

    def is_settled(self, tuning: PyTree) -> Array:
        return (tuning[1].mean() >= CALM_PARTS) & tuning[2].ready


def _stacked(kernel: Any, xp: Any) -> Kernel:
    return jax.tree.map(lambda *leaves: xp.stack(leaves), *kernel.parts)


def _assembled(apply: Callable[[PyTree, Kernel], Kernel], tuning: PyTree, kernel: Any) -> Kernel:
    rungs, calm, (powers, centre, width, _) = tuning
    leaves, structure = jax.tree.flatten(
        over_rows(lambda _, *own: apply(*own), calm, rungs, _stacked(kernel, namespace(calm)))
    )
    parts = [jax.tree.unflatten(structure, [leaf[k] for leaf in leaves]) for k in range(len(powers))]
    return kernel.replace(kernel=parts, inverse_temperatures=powers, centre=centre, width=width)


def _respaced(ladder: Ladder, window: Window, phase: Phase) -> Ladder:
    xp, (powers, centre, width, _) = namespace(window.points), ladder
    rejections = window.memory.rejections[-max(phase.new, 8) :].mean((0, 1), dtype=float)
    barrier = xp.pad(xp.cumsum(rejections + 0.01), (1, 0))
    wanted = xp.linspace(0, barrier[-1], len(barrier))
    # Later updates only average out noise, so they move less far.
    places = barrier + (wanted - barrier) * xp.where(phase.age < 32, 1, 0.5)
    # In logs, since rungs span decades. Zero stands in for a rung far below the first.
    logs = xp.log(xp.maximum(powers, powers[1] * xp.maximum(1 - rejections[0], 1e-3) ** 2 / 2))
    spaced = xp.concatenate([powers[:1], xp.exp(xp.interp(places, barrier, logs))[1:-1], powers[-1:]])
    powers = xp.where((xp.diff(spaced) > 1e-30).all(), spaced, powers)

    ready = abs(rejections - rejections.mean()).max() < UNEVENNESS
    ready &= window.memory.round_trips[-1].mean() >= len(powers)
    if centre.ndim == 2 or width.ndim == 2:  # A mixture is the choice of whoever found the modes.
        return Ladder(powers, centre, width, ready)
    points = window.points[-2 * phase.new :]
    mean, spread = points.mean((0, 1), dtype=float), points.std((0, 1), dtype=float)
    uncovered = xp.isfinite(spread) & ((abs(mean - centre) > 2 * width) | (spread > width))
    width = xp.where(uncovered, xp.maximum(COVER * spread, width), width)
    return Ladder(powers, xp.where(uncovered, mean, centre), width, ready & ~uncovered.any())
