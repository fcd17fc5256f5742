"""Targets with mass where chains seldom go. Each has a statistic, and a set whose probability is known."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp
from scipy import special, stats

import jaxmc


class Hard(NamedTuple):
    """`indicators(draws)` has the means `truth`. With no truth, the right verdict is `kind`."""

    log_density: Any
    init: Any
    indicators: Any = None
    truth: Any = None
    options: Any = None
    kind: str = ""


def mixture(weights, centres, widths, size, correlation=0.0):
    """Gaussians. The indicators are the chance of each, given a draw, and the squares of two coordinates."""
    weights = np.array(weights)
    centres, widths = (
        np.array([np.broadcast_to(row, size) for row in each], float) for each in (centres, widths)
    )
    whiten = np.linalg.inv(np.linalg.cholesky(correlation ** abs(np.subtract.outer(*[np.arange(size)] * 2))))

    def terms(x):
        z = (x[..., None, :] - centres) / widths @ whiten.T
        return np.log(weights) - np.log(widths).sum(1) - 0.5 * (z**2).sum(-1)

    def indicators(x):
        return np.concatenate([special.softmax(terms(x), -1), x[..., [0, -1]] ** 2], -1)

    truth = np.concatenate([weights, (weights @ (centres**2 + widths**2))[[0, -1]]])
    return Hard(lambda x: logsumexp(terms(x)), np.zeros(size), indicators, truth)


def student(freedom, size, joint=False):
    """The indicators are the outer 2% and 20% of the coordinates."""

    def log_density(x):
        if joint:
            return -(freedom + size) / 2 * jnp.log1p(x @ x / freedom)
        return -(freedom + 1) / 2 * jnp.log1p(x**2 / freedom).sum()

    edges = stats.t(freedom).isf([0.01, 0.1])
    return Hard(
        log_density, np.zeros(size), lambda x: (abs(x)[..., None] > edges).mean(2), np.array([0.02, 0.2])
    )


def shifted(distribution, log_density, size, weight, centre, width):
    """Two copies of a law that is not Gaussian. The indicators are the second copy and the first's tail."""

    def terms(x):
        other = log_density((x - centre) / width).sum(-1) - size * np.log(width)
        return jnp.stack([np.log1p(-weight) + log_density(x).sum(-1), np.log(weight) + other], -1)

    def indicators(x):
        chances = special.softmax(np.asarray(terms(x)), -1)
        return np.stack([chances[..., 1], chances[..., 0] * (x > distribution.isf(0.05)).mean(-1)], -1)

    return Hard(
        lambda x: logsumexp(terms(x)), np.zeros(size), indicators, np.array([weight, 0.05 * (1 - weight)])
    )


def slanting(freedom, size, widest=1.0):
    """One direction, along no axis, has a t tail, which with 0 degrees is improper. Others are Gaussian."""
    turn = np.linalg.qr(np.random.default_rng(size).normal(size=(size, size))).Q / np.geomspace(
        1, widest, size
    )

    def log_density(x):
        z = x @ turn
        return -(freedom + 1) / 2 * jnp.log1p(z[0] ** 2 / max(freedom, 1)) - 0.5 * z[1:] @ z[1:]

    if not freedom:
        return Hard(log_density, np.zeros(size), kind="improper")
    edges = stats.t(freedom).isf([0.01, 0.1])
    return Hard(log_density, np.zeros(size), lambda x: abs(x @ turn[:, :1]) > edges, np.array([0.02, 0.2]))


def axis(size, index, value, rest):
    return np.where(np.arange(size) == index, value, rest)


TARGETS = {
    "wide 5%": mixture([0.95, 0.05], [0, 0], [1, 30], 1),
    "wide 20%, 10-d": mixture([0.8, 0.2], [0, 0], [1, 5], 10),
    "narrow half, 10-d": mixture([0.5, 0.5], [0, 0], [1, 0.1], 10),
    "far 1%": mixture([0.99, 0.01], [0, 10], [1, 0.3], 1),
    "Cauchy": student(1, 1),
    "improper": Hard(lambda x: -0.5 * jnp.log1p(x**2), 0.0, kind="improper"),
    "frozen": Hard(
        lambda p: -0.5 * (p["x"] - 20 * p["z"]) ** 2,
        {"x": 0.0, "z": 0},
        options={"discrete": {"z": 2}},
        kind="frozen",
    ),
    "seam": Hard(
        lambda x: -30 * jnp.cos(x), 0.0, lambda x: x > 0, 0.5, {"constraints": jaxmc.interval(-np.pi, np.pi)}
    ),
    "wide 10%, 50-d": mixture([0.9, 0.1], [0, 0], [1, 3], 50),
    "three scales, 5-d": mixture([0.2, 0.6, 0.2], [0, 0, 0], [0.03, 1, 20], 5),
    "wide in one of 20": mixture([0.9, 0.1], [0, 0], [1, axis(20, 19, 40, 1)], 20),
    "wide, correlated, 8-d": mixture([0.85, 0.15], [3, 0], [1, 12], 8, 0.9),
    "far 30%, 30-d": mixture([0.7, 0.3], [0, axis(30, 0, 25, 0)], [1, 1], 30),
    "three modes, 2-d": mixture([0.6, 0.3, 0.1], [0, [12, -9], [-15, 2]], [1, 0.5, 2], 2),
    "narrow 5% nearby": mixture([0.95, 0.05], [0, 4], [1, 0.1], 1),
    "spike beside the centre, 2-d": mixture([0.8, 0.2], [0, 1], [1, 0.05], 2),
    "far 2% off the axes, 5-d": mixture([0.98, 0.02], [0, 6], [1, 0.5], 5),
    "improper scale": Hard(
        lambda p: (
            -jnp.log(p["sd"])
            - 0.5 * p["z"] @ p["z"]
            - 0.5 * jnp.sum((p["sd"] * p["z"] - np.arange(-4, 5)) ** 2)
        ),
        {"sd": 1.0, "z": np.zeros(9)},
        options={"constraints": {"sd": jaxmc.positive}},
        kind="improper",
    ),
    "skewed modes, 5-d": shifted(stats.loggamma(2), lambda x: 2 * x - jnp.exp(x), 5, 0.25, 14, 2),
    "t(4) modes, 3-d": shifted(stats.t(4), lambda x: -2.5 * jnp.log1p(x**2 / 4), 3, 0.3, 30, 0.5),
    "logistic scales, 10-d": shifted(
        stats.logistic(), lambda x: -2 * jnp.logaddexp(x / 2, -x / 2), 10, 0.15, 0, 8
    ),
    "Cauchy, 20-d": student(1, 20),
    "joint t(2), 10-d": student(2, 10, joint=True),
    "slanting Cauchy, 6-d": slanting(1, 6),
    "slanting t(2), 30-d": slanting(2, 30, widest=20),
    "slanting improper, 4-d": slanting(0, 4),
    "improper in one of 10": Hard(
        lambda x: -0.5 * x[1:] @ x[1:] + jnp.logaddexp(-0.5 * x[0] ** 2, -25), np.zeros(10), kind="improper"
    ),
}
