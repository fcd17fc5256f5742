"""A finite chain as circles and arrows."""

import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.patches import Circle, FancyArrowPatch
from matplotlib.path import Path

from jaxmc.finite.chain import MarkovChain
from jaxmc.plot import canvas
from jaxmc.plot.finite import check_chain, dense_matrix, probability_label
from jaxmc.plot.layout import layout

MAX_STATES, MAX_ARROWS = 200, 800
"""Beyond these a graph is unreadable."""

MAX_NAMED, MAX_NUMBERED = 64, 30
"""The most states, and the most arrows, whose labels have room."""

BEND = 0.3
"""Radians by which arrows in opposite directions leave the line between their states."""


def graph(chain: MarkovChain, *, positions: Any = None, ax: Any = None) -> Axes:
    """The states, with an arrow for each transition that is as heavy as its probability.

    Each closed class has a colour, and transient states are grey.

    Args:
        positions: An (x, y) for each state, as an array or a dictionary by label. By default a layout.

    Example:
        >>> ax = jaxmc.plot.graph(jaxmc.MarkovChain([[0.75, 0.25], [0.5, 0.5]], ["dry", "wet"]))
    """
    check_chain(chain, MAX_STATES, "Use plot.matrix or plot.eigenvalues.")
    matrix = dense_matrix(chain)
    possible = np.argwhere(matrix > 0)
    arrows = possible[np.argsort(-matrix[*possible.T], kind="stable")[:MAX_ARROWS]]
    linked = np.zeros(matrix.shape, bool)
    linked[*arrows.T] = True
    # Points are complex numbers from here on, so that turning is multiplying.
    points = (layout(linked) if positions is None else _given(chain, positions)) @ np.array([1, 1j])
    extent = max(np.ptp(points.real), np.ptp(points.imag)) or 1.0
    gaps = abs(points[:, None] - points) + np.diag(np.full(len(points), extent))
    numbered = len(arrows) <= MAX_NUMBERED
    radius = min((0.22 if numbered else 0.3) * np.quantile(gaps.min(1), 0.25), 0.13 * extent)

    ax = canvas.single(ax, (6.0, 5.6))
    low, high = complex(points.real.min(), points.imag.min()), complex(points.real.max(), points.imag.max())
    margin = radius * (3.2 if matrix.diagonal().any() else 1.5)
    ax.set(xlim=(low.real - margin, high.real + margin), ylim=(low.imag - margin, high.imag + margin))
    ax.set_aspect("equal")
    ax.set_axis_off()
    # The radius in typographic points, which sizes text and arrowheads to the user's axes.
    box = ax.get_position(original=True).transformed(ax.figure.transSubfigure)
    scale = 72 / ax.figure.dpi * min(box.width / np.ptp(ax.get_xlim()), box.height / np.ptp(ax.get_ylim()))
    _circles(ax, chain, points, radius, radius * scale)
    for source, target in arrows[::-1]:
        if source == target:
            curve, along = _loop(points, source, linked, radius), 0.5
        else:
            curve = _arc(points[source], points[target], radius, BEND * linked[target, source])
            along = 0.42  # Short of the middle, where the diagonals of a ring cross.
        _arrow(ax, curve, matrix[source, target], radius * scale, along if numbered else None)
    if len(arrows) < len(possible):
        ax.set_title(f"The likeliest {len(arrows):,} of {len(possible):,} transitions", fontsize="medium")
    return ax


def _given(chain: MarkovChain, positions: Any) -> np.ndarray:
    if isinstance(positions, Mapping):
        if missing := [state for state in chain.states if state not in positions]:
            raise ValueError(f"positions has no point for the state {missing[0]!r}.")
        positions = [positions[state] for state in chain.states]
    points = np.asarray(positions, float)
    is_sound = points.shape == (chain.num_states, 2) and np.isfinite(points).all()
    if not is_sound or not scipy.spatial.distance.pdist(points).all():
        raise ValueError(
            f"positions must give a distinct, finite (x, y) to each of {chain.num_states} states, "
            f"and has shape {points.shape}."
        )
    return points


def _circles(ax: Axes, chain: MarkovChain, points: np.ndarray, radius: float, size: float) -> None:
    colours = {
        state: canvas.COLOURS[index % len(canvas.COLOURS)]
        for index, members in enumerate(chain.closed_classes())
        for state in members
    }
    for state, point in zip(chain.states, points, strict=True):
        colour, centre = colours.get(state, canvas.GREY), (point.real, point.imag)
        tint = 0.75 + 0.25 * np.array(to_rgb(colour))  # Opaque, to cover the arrows that pass behind.
        ax.add_patch(Circle(centre, radius, facecolor=tuple(tint), edgecolor=colour, zorder=2))
        if len(points) <= MAX_NAMED:
            lines = textwrap.wrap(canvas.shortened(state, 24), 9, break_long_words=False) or [""]
            font = np.clip(3 * size / max(2.5, *map(len, lines)), 6, 12)  # A letter is about 0.6 of it wide.
            name = "\n".join(lines)
            ax.text(*centre, name, ha="center", va="center", fontsize=font, zorder=4, **canvas.LITERAL)


def _arc(start: complex, end: complex, radius: float, bend: float) -> np.ndarray:
    """The four control points of a curve from rim to rim."""
    direction, turn, third = (end - start) / abs(end - start), np.exp(1j * bend), abs(end - start) / 3
    out, back = direction * turn, -direction / turn
    reach = max(third + radius / 3, 1.01 * radius)
    return np.array([start + radius * out, start + reach * out, end + reach * back, end + radius * back])


def _loop(points: np.ndarray, state: int, linked: np.ndarray, radius: float) -> np.ndarray:
    """The same for a return to `state`, in the widest gap between its other arrows."""
    others = (linked[state] | linked[:, state]) & (np.arange(len(points)) != state)
    angles = np.sort(np.angle(points[others] - points[state])) if others.any() else np.array([-np.pi / 2])
    gaps = np.diff(angles, append=angles[0] + 2 * np.pi)
    middle = (angles + gaps / 2)[gaps.argmax()]
    reaches, turns = np.array([1, 2.8, 2.8, 1]), np.array([0.4, 0.55, -0.55, -0.4])
    return points[state] + radius * reaches * np.exp(1j * (middle + turns))


def _arrow(ax: Axes, curve: np.ndarray, probability: float, size: float, along: float | None) -> None:
    """Draw an arrow, with its probability a share `along` of the way, or else shaded by it."""
    weight = min(size / 15, 1)
    path = Path(np.stack([curve.real, curve.imag], 1), [Path.MOVETO, *[Path.CURVE4] * 3])
    arrow = FancyArrowPatch(
        path=path,
        arrowstyle="-|>",
        mutation_scale=4 + 10 * weight,
        linewidth=0.4 + (0.3 + 2 * probability) * weight,
        color=canvas.INK,
        alpha=0.2 + 0.7 * probability**0.5 if along is None else 1,
    )
    ax.add_artist(arrow)  # Unlike add_patch, it does not measure the curve to rescale the axes.
    if along is not None:
        place = curve @ (np.array([1, 3, 3, 1]) * along ** np.arange(4) * (1 - along) ** np.arange(3, -1, -1))
        box = {"boxstyle": "round,pad=0.12", "facecolor": "white", "linewidth": 0}
        font = 6 + 3.5 * weight
        ax.text(
            place.real,
            place.imag,
            probability_label(probability),
            ha="center",
            va="center",
            size=font,
            bbox=box,
        )
