"""A finite chain's matrix as an image."""

import math
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, LogNorm, Normalize

from jaxmc.finite.chain import MarkovChain
from jaxmc.plot import canvas
from jaxmc.plot.finite import check_chain, dense_matrix, probability_label

MAX_STATES = 5000
"""Its dense matrix takes 200 MB."""

MAX_CELLS = 200
"""On each side. With more, a cell is under two pixels, and a thin diagonal can vanish."""

MAX_NAMED, MAX_NUMBERED = 30, 10
"""The most states whose labels, and whose probabilities, have room."""


def matrix(chain: MarkovChain, *, log: bool = False, ax: Any = None) -> Axes:
    """The transition matrix, with impossible moves in white. `log=True` tells small probabilities apart.

    Beyond 200 states, a cell shows the largest probability in its block.

    Example:
        >>> ax = jaxmc.plot.matrix(jaxmc.MarkovChain([[0.75, 0.25], [0.5, 0.5]], ["dry", "wet"]))
    """
    check_chain(chain, MAX_STATES, "Use plot.eigenvalues(chain, k=10).")
    size, block = chain.num_states, math.ceil(chain.num_states / MAX_CELLS)
    cells, firsts = dense_matrix(chain), np.arange(0, size, block)
    cells = np.ma.masked_equal(np.maximum.reduceat(np.maximum.reduceat(cells, firsts, 1), firsts, 0), 0)
    norm = LogNorm(min(cells.min(), cells.max() / 10), cells.max()) if log else Normalize(0, cells.max())
    # Without its palest shades, so that a rare move does not look impossible.
    colours = ListedColormap(matplotlib.colormaps["Blues"](np.linspace(0.15, 1, 256)))

    ax, far = canvas.single(ax), len(cells) * block - 0.5
    extent = -0.5, far, far, -0.5
    image = ax.imshow(cells, colours, norm, interpolation="nearest", origin="upper", extent=extent)
    label = "probability" if block == 1 else f"largest probability in a block of {block} by {block}"
    ax.figure.colorbar(image, ax=ax, shrink=0.8, label=label)
    ax.set(xlabel="to", ylabel="from", xlim=(-0.5, size - 0.5), ylim=(size - 0.5, -0.5))
    ticks = np.arange(size) if size <= MAX_NAMED else canvas.spaced(size, 9)
    names = [canvas.shortened(chain.states[tick], 18) for tick in ticks.tolist()]
    crowded = len(names) * (max(map(len, names)) + 1) > 48  # The letters that fit along the axis.
    text = {"fontsize": "small" if size > MAX_NUMBERED else "medium", **canvas.LITERAL}
    ax.set_xticks(ticks, names, rotation=90 * crowded, **text)
    ax.set_yticks(ticks, names, **text)
    for row, column in np.argwhere(~np.ma.getmaskarray(cells)) if size <= MAX_NUMBERED else ():
        probability = cells[row, column]
        ink, font = "white" if norm(probability) > 0.5 else canvas.INK, min(10, 66 / size)
        ax.text(
            column, row, probability_label(probability), ha="center", va="center", color=ink, fontsize=font
        )
    return ax
