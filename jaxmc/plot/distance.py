"""The total variation from the target, step by step."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxmc.base import arguments
from jaxmc.finite.chain import MarkovChain
from jaxmc.mixing.bounds import CAUTION, MixingBound
from jaxmc.plot import canvas
from jaxmc.plot.finite import check_chain

MAX_STATES, MAX_POINTS = 1024, 100
"""From the worst start each point is a product of dense matrices, whose cost is cubic."""

LEAST_STEPS, MIXING_TIMES = 10, 3
"""By default the curve runs for three mixing times, by when it is nearly flat, and for at least ten steps."""

SIZE = 6.4, 4.0


def total_variation(
    chain: MarkovChain | MixingBound,
    *,
    eps: float | None = None,
    start: Any = None,
    num_steps: int | None = None,
    ax: Any = None,
) -> Axes:
    """The distance from the stationary distribution after each step, with its bounds and the mixing time.

    Args:
        chain: A `MarkovChain`, or the bound that `jaxmc.mixing_time` returns for a kernel.
        eps: The distance that defines the mixing time. By default 0.25, or that of the bound.
        start: A state or a distribution of the chain. By default the worst state at each step.
        num_steps: How far to go. With `start`, it allows a chain of any size, but for over 1,024 states
            only the curve is drawn.

    Example:
        >>> ax = jaxmc.plot.total_variation(jaxmc.MarkovChain([[0.75, 0.25], [0.5, 0.5]]), eps=0.01)
    """
    num_steps = None if num_steps is None else arguments.count("num_steps", num_steps)
    eps = float(arguments.fraction("eps", getattr(chain, "eps", 0.25) if eps is None else eps))
    if isinstance(chain, MixingBound):
        if start is not None:
            raise ValueError("A MixingBound is for the starts that it was made from, so it takes no start.")
        ax = _estimated(chain, eps, num_steps, ax)
    else:
        ax = _exact(chain, eps, start, num_steps, ax)
    ax.axhline(eps, color=canvas.GREY, linewidth=0.8, linestyle=":")
    ax.set(xlabel="steps", ylabel="total variation", ylim=(0, 1.03))
    ax.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    ax.spines[["top", "right"]].set_visible(False)
    canvas.legend(ax, ncols=2)
    return ax


def _exact(chain: MarkovChain, eps: float, start: Any, num_steps: int | None, ax: Any) -> Axes:
    most = MAX_STATES if start is None or num_steps is None else math.inf
    check_chain(chain, most, "For the curve from one start, pass start= and num_steps=.")
    small = chain.num_states <= MAX_STATES
    chain = chain if chain.lag == 1 else chain.replace(lag=1)  # The axis counts steps.
    time: Any = chain.mixing_time(eps, start) if small else None
    if num_steps is None:
        num_steps = max(MIXING_TIMES * (chain.period() if time == math.inf else time), LEAST_STEPS)
    thin = -(-num_steps // MAX_POINTS)
    distances = chain.distance_curve(num_steps, start, thin=thin)
    steps = float(thin) * np.arange(len(distances))
    bounds = _bounds(chain, steps) if small and chain.is_ergodic() else {}

    ax, label = canvas.single(ax, SIZE), "from the worst start" if start is None else "from the given start"
    ax.plot(steps, distances, ".-" if len(steps) <= 40 else "-", color=canvas.BLUE, zorder=3, label=label)
    if time is not None:
        _mark(ax, time, f"mixing time to {eps:g}: {'never' if time == math.inf else _count(time)}")
    for side, colour in [("upper", canvas.ORANGE), ("lower", canvas.GREEN)]:
        # Some starts mix sooner than the slowest eigenvalue says.
        if side in bounds and (start is None or side == "upper"):
            ax.plot(steps, bounds[side], "--", color=colour, label=f"spectral {side} bound")
    ax.set_xlim(0, steps[-1])
    return ax


def _bounds(chain: MarkovChain, steps: np.ndarray) -> dict[str, np.ndarray]:
    """`mixing_time_bounds`, inverted. Each is linear in log eps, so two values of eps fix it."""
    halves, quarters = (chain.mixing_time_bounds(eps)._asdict() for eps in (0.5, 0.25))
    return {
        side: np.exp2(np.minimum(-1 - (steps - halves[side]) / (quarters[side] - halves[side]), 0))
        for side in halves
        if halves[side] < quarters[side] < math.inf
    }


def _estimated(bound: MixingBound, eps: float, num_steps: int | None, ax: Any) -> Axes:
    value, error = bound.distance
    time, pairs = bound.burn_in(eps), len(bound.meeting_times)
    ax, steps = canvas.single(ax, SIZE), np.arange(len(value))
    if bound.num_unmet:
        ax.axhline(1, color=canvas.RED, label=f"no bound: {bound.num_unmet:,} of {pairs:,} pairs never met")
    else:
        low, high = np.clip([value - CAUTION * error, value + CAUTION * error], 0, 1)
        ax.plot(steps, value, color=canvas.BLUE, label=f"upper bound, from {pairs:,} pairs")
        label = f"{CAUTION:g} standard errors"
        ax.fill_between(steps, low, high, color=canvas.BLUE, alpha=0.25, lw=0, label=label)
        _mark(ax, time, f"mixing time to {eps:g}: at most {_count(time)}")
    ax.set_xlim(0, num_steps or max(min(MIXING_TIMES * time, steps[-1]), LEAST_STEPS))
    return ax


def _mark(ax: Axes, time: float, label: str) -> None:
    """A line at the mixing time. An infinite one is only in the legend."""
    ax.axvline(float(time) if time < math.inf else math.nan, color=canvas.RED, linewidth=1, label=label)


def _count(steps: float) -> str:
    return f"{steps:,}" if steps < 1e9 else f"{steps:.3g}"
