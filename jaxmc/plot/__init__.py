"""Pictures of draws, of finite chains and of kernels at work. Each plot takes `ax` and returns it."""

from jaxmc.base.optional import require

require("matplotlib", "jaxmc.plot")

# ruff: noqa: E402
from jaxmc.plot.animation import Animation, animate
from jaxmc.plot.chains import autocorrelation, rank, trace
from jaxmc.plot.distance import total_variation
from jaxmc.plot.joint import pairs, walk
from jaxmc.plot.marginals import histogram, prior_posterior
from jaxmc.plot.spectrum import eigenvalues
from jaxmc.plot.states import graph
from jaxmc.plot.transitions import matrix

__all__ = [
    "Animation",
    "animate",
    "autocorrelation",
    "eigenvalues",
    "graph",
    "histogram",
    "matrix",
    "pairs",
    "prior_posterior",
    "rank",
    "total_variation",
    "trace",
    "walk",
]
