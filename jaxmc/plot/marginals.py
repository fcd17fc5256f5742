"""Histograms of single parameters, against their density or their prior."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxmc.plot import bins, canvas
from jaxmc.plot.density import Density, own_target
from jaxmc.plot.parameters import MAX_PANELS, Choice, Parameters

PRIOR_REACH = 3
"""A vague prior is cropped at this many widths of the posterior on each side, to keep that visible."""


def histogram(
    draws: Any,
    log_density: Any = None,
    *,
    args: tuple[Any, ...] = (),
    limits: Any = None,
    names: Choice = None,
    max_quantities: int = MAX_PANELS,
    ax: Any = None,
) -> Any:
    """Each parameter's histogram over all chains, under its density if that is known.

    Args:
        log_density: For a position of one or two numbers, `log_density(position, *args)` or a kernel. By
            default that of a `Result`. Or a dictionary from names to marginal log densities. No density needs
            its constant: each curve is scaled to the mass of the bars under it.
        limits: The range (low, high) to show, or one for each parameter.

    The other arguments are those of `trace`.

    Example:
        >>> draws = {"beta": np.random.default_rng(0).normal(size=(4, 200, 2))}
        >>> axes = jaxmc.plot.histogram(draws, {"beta": lambda x: -0.5 * x**2})
    """
    parameters = Parameters(draws)
    chosen = parameters.choose(names, max_quantities)
    spans = [None] * len(chosen) if limits is None else bins.checked(limits, len(chosen))
    edges = {name: bins.edges(chosen[name], span) for name, span in zip(chosen, spans, strict=True)}
    log_density = own_target(draws) if log_density is None else log_density
    curves = _densities(parameters, log_density, args, edges, widen=limits is None)
    ax, axes = canvas.panels(ax, list(chosen))
    for panel, (name, values) in zip(axes, chosen.items(), strict=True):
        mass = _bars(panel, values, edges[name], canvas.BLUE, f"{values.size:,} draws")
        if outside := round((1 - mass) * values.size):
            panel.patches[-1].set_label(f"{values.size:,} draws ({outside:,} outside)")
        if name in curves:
            points, density = curves[name]
            style = "o" if values.dtype.kind == "i" else "-"
            panel.plot(points, mass * density, style, color=canvas.INK, markersize=3, label="density")
        canvas.legend(panel)
    return ax


def prior_posterior(
    prior: Any, posterior: Any, *, names: Choice = None, max_quantities: int = MAX_PANELS, ax: Any = None
) -> Any:
    """Each parameter's histogram before and after the data, from draws of the prior and of the posterior.

    The other arguments are those of `trace`.

    Example:
        >>> prior = np.random.default_rng(0).normal(size=(4, 200))
        >>> axes = jaxmc.plot.prior_posterior(prior, 1 + prior / 3)
    """
    after, parameters = Parameters(posterior).choose(names, max_quantities), Parameters(prior)
    try:
        before = {name: parameters.choose(name, 1)[name] for name in after}
    except (KeyError, ValueError) as error:
        raise ValueError(
            f"prior must have draws of each parameter of posterior. In prior: {error}"
        ) from error
    ax, axes = canvas.panels(ax, list(after))
    for panel, name in zip(axes, after, strict=True):
        wide, narrow = bins.edges(before[name]), bins.edges(after[name])
        _bars(panel, before[name], wide, canvas.ORANGE, f"prior, sd {before[name].std():.3g}")
        _bars(panel, after[name], narrow, canvas.BLUE, f"posterior, sd {after[name].std():.3g}")
        low, high = narrow[[0, -1]] + PRIOR_REACH * np.ptp(narrow) * np.array([-1, 1])
        lower, upper = np.quantile(before[name], [0.25, 0.75])
        if lower < high and low < upper:  # Otherwise the two conflict, and that must be seen in full.
            panel.set_xlim(np.clip(panel.get_xlim(), low, high))
        panel.set_ylim(bottom=-0.02 * panel.get_ylim()[1])  # A flat prior would hide behind the axis.
        canvas.legend(panel)
    return ax


def _bars(ax: Axes, values: np.ndarray, edges: np.ndarray, colour: str, label: str) -> float:
    """Draw a histogram, and return the share of the draws that it shows."""
    heights = bins.heights(values, edges)
    ax.stairs(heights, edges, fill=True, facecolor=(colour, 0.4), edgecolor=colour, linewidth=1, label=label)
    ax.set_ylabel("density")
    ax.xaxis.set_major_locator(MaxNLocator(5, integer=values.dtype.kind == "i", min_n_ticks=1))
    return float(heights @ np.diff(edges))


def _densities(
    parameters: Parameters, log_density: Any, args: tuple[Any, ...], edges: dict[str, np.ndarray], widen: bool
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """The points and the density at them, for each parameter shown whose density is known."""
    if log_density is None:
        return {}
    spans, curves = {name: (ends[0], ends[-1]) for name, ends in edges.items()}, {}
    if isinstance(log_density, Mapping):
        for group, function in log_density.items():
            members = set(parameters.indices(group).tolist())
            for name in (name for name in spans if parameters.indices(name)[0] in members):
                density = Density(function, args, parameters.choose(name)[name])
                curves[name] = density.on([spans[name]]).marginal(0)
        return curves
    density, every = Density(log_density, args, parameters.draws), parameters.choose(None)
    whole = density.widened([tuple(bins.edges(values)[[0, -1]]) for values in every.values()])
    for axis, name in enumerate(every):
        if name in spans:  # The other parameter is summed over all its range, whatever is shown of it.
            shown = whole[axis] if widen else spans[name]
            curves[name] = density.on([*whole[:axis], shown, *whole[axis + 1 :]]).marginal(axis)
    return curves
