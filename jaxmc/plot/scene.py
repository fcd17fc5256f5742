"""The picture of a run at one step: the density, the latest move, and the histograms so far."""

from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.lines import Line2D

from jaxmc.plot import bins, canvas
from jaxmc.plot.density import Grid
from jaxmc.plot.recording import Steps

TRAIL = 12
"""Steps of the path that stay in view: enough to see its direction."""

MAX_DOTS = 1500
"""The most earlier draws that are shown. More would hide the density."""

BINS = 36
"""The most bins: each is ten pixels wide."""

HEADROOM = 4
"""Bars are seen whole up to this many times the density's maximum. Beyond that, the curve would be flat."""


class Scene:
    """Draws what never changes on `axes`, which are the main, top and right ones, and owns the rest."""

    def __init__(
        self,
        axes: np.ndarray,
        steps: Steps,
        columns: dict[str, np.ndarray],
        grid: Grid,
        spans: list[bins.Span],
    ) -> None:
        main, top, right = axes
        self._steps, self._columns = steps, [values[:, 1:] for values in columns.values()]
        self._points = np.stack(list(columns.values()), -1).astype(float)
        # Dots are picked once for the whole run, so that none flickers.
        total, num_chains = self._columns[0].size, len(self._points)
        picked = np.sort(np.random.default_rng(0).choice(total, min(total, MAX_DOTS), replace=False))
        self._dot_steps = picked // num_chains + 1
        self._dots = self._points[picked % num_chains, self._dot_steps]

        grid.shade(main)
        main.set(xlim=spans[0], ylim=spans[1])
        self._edges, self._bars = [], []
        for axis, (name, side) in enumerate(zip(columns, (top, right), strict=True)):
            along, across = ("x", "y") if axis == 0 else ("y", "x")
            edges = bins.edges(self._columns[axis], most=BINS)
            points, density = grid.marginal(axis)
            tallest = np.clip(bins.heights(self._columns[axis], edges).max() / density.max(), 1, HEADROOM)
            orientation = "vertical" if axis == 0 else "horizontal"
            style = {"orientation": orientation, "fill": True, "color": canvas.BLUE, "alpha": 0.5}
            bars = side.stairs(0 * edges[1:], edges, **style)
            side.plot(*(points, density)[:: 1 if axis == 0 else -1], color=canvas.INK, linewidth=1)
            side.set(**{f"{along}lim": spans[axis], f"{across}lim": (0, 1.1 * tallest * density.max())})
            side.set_axis_off()
            getattr(main, f"set_{along}label")(canvas.shortened(name), **canvas.LITERAL)
            self._edges.append(edges)
            self._bars.append(bars)

        def line(name: str, style: str, colour: str, **options: Any) -> Line2D:
            return main.plot([], [], style, color=colour, gid=name, **options)[0]

        dot = np.clip(120 / len(picked) ** 0.5, 3, 7)
        self._earlier = line("draws", ".", canvas.BLUE, markersize=dot, markeredgewidth=0, alpha=0.6)
        self._trail = line("trail", "-", canvas.INK, linewidth=0.8, alpha=0.6)
        self._tried = line("tried", "o", canvas.ORANGE, markersize=4, markeredgewidth=0)
        self._taken = line("accepted", "o-", canvas.GREEN, linewidth=2, markersize=8, markevery=[-1])
        self._refused = line("rejected", "X-", canvas.RED, linewidth=1.5, markersize=9, markevery=[-1])
        self._origin = line("origin", "o", canvas.INK, markersize=5)
        self._caption = top.text(0, 1, "", transform=top.transAxes, va="bottom", fontsize="small")
        main.legend(
            [Line2D([], [], color=x.get_color(), marker=x.get_marker(), ls="") for x in self._keyed],
            ["accepted", "rejected", "evaluated"],
            loc="lower left",
            bbox_to_anchor=(1, 1),
            frameon=False,
            fontsize="x-small",
            handletextpad=0,
            borderpad=0,
        )

    @property
    def _keyed(self) -> list[Line2D]:
        return [self._taken, self._refused, self._tried]

    @property
    def moving(self) -> list[Artist]:
        """What `show` changes, from back to front."""
        return [*self._bars, self._earlier, self._trail, *self._keyed, self._origin, self._caption]

    def show(self, step: int) -> None:
        """Set the picture to a step, counted from 1."""
        path, tried, accepted = self._points[0], self._steps.tried[step - 1], self._steps.accepted[:step]
        if self._steps.proposes:
            move, tried = np.vstack([path[step - 1], tried]), tried[:-1]
        else:
            move = path[step - 1 : step + 1]
        self._earlier.set_data(self._dots[self._dot_steps <= step].T)
        self._trail.set_data(path[max(step - TRAIL, 0) : step].T)
        self._tried.set_data(tried.T)
        self._origin.set_data(move[:1].T)
        for line, shown in [(self._taken, accepted[-1]), (self._refused, not accepted[-1])]:
            line.set(data=move.T, visible=bool(shown))
        # Bars are shares of the whole run, so they grow up to the density.
        for bars, values, edges in zip(self._bars, self._columns, self._edges, strict=True):
            bars.set_data(bins.heights(values[:, :step], edges) * step / values.shape[1])
        num_draws = step * len(self._points)
        self._caption.set_text(f"step {step:,}, {accepted.mean():.0%} accepted, {num_draws:,} draws")
