"""Plots with a curve for each chain: its draws, its ranks and its autocorrelation."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxmc.base import arguments
from jaxmc.diagnostics import estimators
from jaxmc.plot import canvas
from jaxmc.plot.parameters import MAX_PANELS, Choice, Parameters

BANDS = ((0.0, 1.0), (0.05, 0.95), (0.25, 0.75))
"""The quantiles that stand in for many curves. The outermost leaves no chain unseen."""

MAX_WINDOWS = 200
"""A band pools neighbouring draws into at most this many windows. More would look ragged."""

MAX_STROKES = 2000
"""A longer line keeps only its extremes in this many windows: a few for each pixel, so it looks the same."""

RANK_BINS, DRAWS_PER_BIN = 20, 10
"""The usual number of bins, and the draws that each needs to be more than noise."""

LEAST_LAGS, FADED = 20, 0.05
"""By default the lags run to twice where the mean autocorrelation falls to `FADED`, or to `LEAST_LAGS`."""


def trace(draws: Any, *, names: Choice = None, max_quantities: int = MAX_PANELS, ax: Any = None) -> Any:
    """Each parameter against the number of the draw. Many chains become bands, with an outlier on top.

    Args:
        draws: A `Result`, a `Trace`, or a pytree of arrays shaped (chain, draw, ...).
        names: Such as "sd", "beta[2]", "beta[:4]" or a list of these. By default all parameters.
        max_quantities: The most panels. Parameters beyond them are left out, with a warning.
        ax: An `Axes` for each parameter. By default a new figure, whose axes are returned as a vector.

    Example:
        >>> draws = {"beta": np.random.default_rng(0).normal(size=(4, 200, 2))}
        >>> axes = jaxmc.plot.trace(draws, names="beta[0]")
    """
    chosen = Parameters(draws).choose(names, max_quantities)
    ax, axes = canvas.panels(ax, list(chosen))
    for panel, values in zip(axes, chosen.values(), strict=True):
        _curves(panel, np.arange(values.shape[1]), values, linewidth=0.6)
        panel.set_xlabel("draw")
    return ax


def rank(draws: Any, *, names: Choice = None, max_quantities: int = MAX_PANELS, ax: Any = None) -> Any:
    """Each chain's histogram of its draws' ranks among all chains. Chains that agree are flat at 1.

    The arguments are those of `trace`.

    Example:
        >>> draws = {"beta": np.random.default_rng(0).normal(size=(4, 200, 2))}
        >>> axes = jaxmc.plot.rank(draws)

    References:
        Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021), Rank-normalization, folding, and localization:
            an improved R-hat for assessing convergence of MCMC, arXiv 1903.08008.
    """
    chosen = Parameters(draws).choose(names, max_quantities)
    num_chains, num_draws = next(iter(chosen.values())).shape
    if num_chains < 2:
        raise ValueError("A rank plot compares chains, so it needs two or more, but the draws have one.")
    num_bins = int(np.clip(num_draws // DRAWS_PER_BIN, 2, RANK_BINS))
    corners = np.linspace(0, 100, num_bins + 1).repeat(2)[1:-1]
    ax, axes = canvas.panels(ax, list(chosen))
    for panel, values in zip(axes, chosen.values(), strict=True):
        _curves(panel, corners, _rank_shares(values, num_bins).repeat(2, axis=1))
        panel.axhline(1, color=canvas.INK, linewidth=0.8, linestyle="--")
        panel.set(xlabel="rank among all chains (%)", ylabel="count / expected")
        panel.set_ylim(0, max(2, panel.get_ylim()[1]))
    return ax


def autocorrelation(
    draws: Any,
    *,
    max_lag: int | None = None,
    names: Choice = None,
    max_quantities: int = MAX_PANELS,
    ax: Any = None,
) -> Any:
    """Each chain's autocorrelation up to `max_lag`. A chain that never moves is drawn at 1.

    The other arguments are those of `trace`.

    Example:
        >>> draws = {"beta": np.random.default_rng(0).normal(size=(4, 200, 2))}
        >>> axes = jaxmc.plot.autocorrelation(draws, max_lag=20)
    """
    max_lag = None if max_lag is None else arguments.count("max_lag", max_lag)
    chosen = Parameters(draws).choose(names, max_quantities)
    ax, axes = canvas.panels(ax, list(chosen))
    for panel, values in zip(axes, chosen.values(), strict=True):
        curves = np.nan_to_num(estimators.autocorrelation(values, max_lag), nan=1)
        if max_lag is None:
            faded = int(np.append(abs(curves.mean(0)) < FADED, True).argmax())
            curves = curves[:, : max(2 * faded, LEAST_LAGS) + 1]
        _curves(panel, np.arange(curves.shape[1]), curves)
        panel.axhline(0, color=canvas.INK, linewidth=0.8, linestyle="--")
        panel.set(xlabel="lag", ylabel="autocorrelation")
    return ax


def _rank_shares(values: np.ndarray, num_bins: int) -> np.ndarray:
    """For each chain, its draws in each bin of ranks, over the mean of all chains."""
    # Ties fall at random. A shared rank would make a discrete parameter lumpy however well it mixes.
    shuffled = np.random.default_rng(0).permutation(values.size)
    chains = shuffled[np.argsort(values.ravel()[shuffled])] // values.shape[1]
    parts = np.array_split(chains, num_bins)
    counts = np.stack([np.bincount(part, minlength=len(values)) for part in parts], 1)
    return counts / counts.mean(0)


def _curves(ax: Axes, x: np.ndarray, curves: np.ndarray, linewidth: float = 1.2) -> None:
    """A line for each chain while colours last. Beyond that, bands, the first chain and the most atypical."""

    def line(curve: np.ndarray, colour: str, alpha: float, label: str) -> None:
        kept, marker = _outline(curve), "o" if len(x) == 1 else None
        ax.plot(x[kept], curve[kept], color=colour, alpha=alpha, label=label, lw=linewidth, marker=marker)

    if len(curves) <= len(canvas.COLOURS):
        for chain, curve in enumerate(curves):
            line(curve, canvas.COLOURS[chain], 0.8, f"{chain or 'chain 0'}")
    else:
        windows = np.array_split(np.arange(len(x)), min(len(x), MAX_WINDOWS))
        middles = [x[0], *(x[window].mean() for window in windows[1:-1]), x[-1]][: len(windows)]
        quantiles = np.stack([np.quantile(curves[:, window], BANDS) for window in windows], -1)
        for low, high in quantiles:
            band = ax.fill_between(middles, low, high, color=canvas.BLUE, alpha=0.2, linewidth=0)
        band.set_label(f"{len(curves):,} chains")
        atypical = 1 + np.square(curves[1:] - curves.mean(0)).sum(1).argmax()
        line(curves[0], canvas.INK, 0.7, "chain 0")
        line(curves[atypical], canvas.RED, 0.8, f"most atypical: {atypical}")
    ax.margins(x=0)
    ax.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    canvas.legend(ax)


def _outline(curve: np.ndarray) -> np.ndarray:
    """The indices of its ends, and of the lowest and highest points in each window."""
    width = -(-len(curve) // MAX_STROKES)
    windows = np.pad(curve, (0, -len(curve) % width), "edge").reshape(-1, width)
    firsts = width * np.arange(len(windows))
    return np.unique([0, len(curve) - 1, *(firsts + windows.argmin(1)), *(firsts + windows.argmax(1))])
