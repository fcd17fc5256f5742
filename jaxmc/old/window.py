"""What tuning sees of the chains."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxmc.base.module import PyTree
from jaxmc.core.composite import Report
from jaxmc.core.state import Info, State

LEAST_CHAINS = 32
"""Tuning never pools fewer chains than this, if there are as many."""


class Window(NamedTuple):
    """Some consecutive draws of warm-up.

    Attributes:
        points: Flat free positions of the `watched` chains, shaped (draw, chain, coordinate).
        gradients: Their gradients, or None.
        log_density: Of all chains, shaped (draw, chain).
        info: Leaves are shaped (draw, chain).
        offsets: Each chain's log step size at the end, less the kernel's.
        watched: The indices of the chains in `points`.
        memory: Their memories, shaped (draw, chain, ...), if the kernel has parts.
    """

    points: np.ndarray
    gradients: np.ndarray | None
    log_density: np.ndarray
    info: Info
    offsets: np.ndarray
    watched: np.ndarray
    memory: PyTree = None

    @classmethod
    def joined(cls, windows: Sequence["Window"]) -> "Window":
        """Consecutive windows as one, without their memories."""
        points, gradients, log_density, info = concatenate([window[:4] for window in windows], 0)
        return cls(points, gradients, log_density, info, windows[-1].offsets, windows[-1].watched)


def concatenate(trees: Sequence[PyTree], axis: int) -> PyTree:
    """Join pytrees of arrays, leaf by leaf."""
    return trees[0] if len(trees) == 1 else jax.tree.map(lambda *leaves: np.concatenate(leaves, axis), *trees)


def flatten_chains(tree: PyTree, axes: int = 1) -> np.ndarray:
    """A pytree with a chain axis as (chain, coordinate), or likewise with more leading `axes`."""
    return np.concatenate([np.reshape(leaf, (*leaf.shape[:axes], -1)) for leaf in jax.tree.leaves(tree)], -1)


def flat_gradients(states: State) -> np.ndarray | None:
    """The chains' gradients as (chain, coordinate), or None if the kernel uses none."""
    return None if states.gradient is None else flatten_chains(states.gradient)


def part_window(report: Report) -> Window:
    """What one part of a kernel did, from its reports shaped (draw, chain, ...).

    A part moves within a conditional or a single peak, which may be far narrower than the draws. So
    a part that has gradients is tuned from the changes over its own moves, which show that local shape.
    """
    state, info = report.state, report.info
    points, gradients = flatten_chains(state.free, 2), None
    if state.gradient is not None:
        points = (points - flatten_chains(report.origin, 2)) / np.sqrt(2)
        gradients = (flatten_chains(state.gradient, 2) - flatten_chains(report.slope, 2)) / np.sqrt(2)
    chains = np.arange(state.log_density.shape[1])
    return Window(points, gradients, state.log_density, info, 0 * chains, chains, state.memory)


def pool(
    windows: Sequence[Window], chains: np.ndarray, most_rows: int
) -> tuple[np.ndarray, np.ndarray | None]:
    """The points and gradients of the chains in a mask, in float64, less the mean of each coordinate.

    If there are many chains, only enough of them for about `most_rows` draws in all are used.
    """
    watched = chains[windows[0].watched]
    keep = np.flatnonzero(watched if watched.any() else ~watched)
    enough = max(most_rows // sum(len(window.points) for window in windows), LEAST_CHAINS)
    keep = keep[:: max(len(keep) // enough, 1)]

    def centred(*pieces: np.ndarray) -> np.ndarray:
        draws = np.concatenate([piece[:, keep] for piece in pieces], dtype=float)
        draws -= draws.mean((0, 1))
        return draws

    return jax.tree.map(centred, *((window.points, window.gradients) for window in windows))
