"""Finite chains that stand in for the autoregression y' = mu + rho y + sigma e, with e standard normal."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from jaxmc.base import arguments
from jaxmc.base.arguments import namespace
from jaxmc.base.arrays import constant
from jaxmc.base.module import Array
from jaxmc.finite.backend import defined, numerical
from jaxmc.finite.chain import MarkovChain
from jaxmc.finite.labels import Labels
from jaxmc.finite.sparse import check_dense


class Discretisation(NamedTuple):
    """A process on a grid.

    Attributes:
        values: The value of the process in each state, in rising order.
        chain: The `MarkovChain` of the states 0, 1, 2, ...
    """

    values: Array
    chain: MarkovChain


def tauchen(num_states: int, rho: Any, sigma: Any, mu: Any = 0.0, num_std: Any = 3.0) -> Discretisation:
    """An even grid and a chain on it for y' = mu + rho y + sigma e. Each step goes to the nearest point.

    The grid spans `num_std` stationary standard deviations on each side of the mean, mu / (1 - rho).
    Probabilities keep their relative accuracy in both tails. It works under jit, vmap and grad. See Tauchen
    (1986), "Finite state Markov-chain approximations to univariate and vector autoregressions".

    Example:
        >>> values, chain = jaxmc.tauchen(3, rho=0.6, sigma=0.8)
        >>> values.round(6).tolist()
        [-3.0, 0.0, 3.0]
    """
    num_std = arguments.real_array("num_std", num_std, 0, positive=True)
    rho, values = _grid(num_states, rho, sigma, mu, num_std)
    return _mirrored(values, _nearest(rho, num_std, size=num_states))


def rouwenhorst(num_states: int, rho: Any, sigma: Any, mu: Any = 0.0) -> Discretisation:
    """An even grid and a chain on it for y' = mu + rho y + sigma e, with its exact mean, variance and rho.

    Prefer it to `tauchen` when rho is near 1. It works under jit, vmap and grad. See Kopecky and Suen (2010),
    "Finite state Markov-chain approximations to highly persistent processes".

    Example:
        >>> values, chain = jaxmc.rouwenhorst(2, rho=0.5, sigma=1.0)
        >>> chain.matrix.tolist()
        [[0.75, 0.25], [0.25, 0.75]]
    """
    rho, values = _grid(num_states, rho, sigma, mu, (arguments.count("num_states", num_states, 2) - 1) ** 0.5)
    return _mirrored(values, _switches(rho, size=num_states))


def _grid(size: int, rho: Any, sigma: Any, mu: Any, num_std: Any) -> tuple[Array, Array]:
    """`rho`, and the values. Under a trace both are NaN if the process is not stationary."""
    check_dense("This grid", arguments.count("num_states", size, 2), 5)
    rho, mu = arguments.real_array("rho", rho, 0), arguments.real_array("mu", mu, 0)
    sigma = arguments.real_array("sigma", sigma, 0, positive=True)
    rho = rho * defined(
        (abs(constant(rho)) < 1) & (constant(sigma) > 0) & (constant(num_std) > 0),
        lambda: ValueError(
            f"rho must be between -1 and 1, and sigma and num_std positive, but rho is {rho}."
        ),
    )
    return rho, mu / (1 - rho) + num_std * sigma / ((1 - rho) * (1 + rho)) ** 0.5 * np.linspace(-1, 1, size)


def _mirrored(values: Array, upper: Array) -> Discretisation:
    """The process is symmetric about its mean, so the first half of the rows gives the rest."""
    xp, size = namespace(upper), len(values)
    upper = upper / upper.sum(1, keepdims=True)
    matrix = xp.concatenate([upper, upper[: size // 2][::-1, ::-1]])
    return Discretisation(
        values, MarkovChain._of(matrix, Labels(range(size)), float(np.finfo(matrix.dtype).eps))
    )


@numerical("size")
def _nearest(rho: Array, num_std: Array, size: int) -> Array:
    xp, points = namespace(rho, num_std), np.linspace(-1, 1, size)
    reach = num_std / ((1 - rho) * (1 + rho) * 2) ** 0.5
    edges = reach * (points[:-1] + points[1:]) / 2 - reach * rho * points[: (size + 1) // 2, None]
    above = edges > 0
    # Twice the nearer tail at each edge, with a sign. No difference is then between numbers near 1.
    sign = xp.where(above, 1.0, -1.0)
    tails = sign * (scipy.special if xp is np else jax.scipy.special).erfc(sign * edges)
    middle = xp.diff(xp.pad(above, ((0, 0), (1, 1)), constant_values=((False, False), (False, True))))
    return 2 * middle - xp.diff(xp.pad(tails, ((0, 0), (1, 1))))


@numerical("size")
def _switches(rho: Array, size: int) -> Array:
    """The state counts which of size - 1 switches are on. Each stays as it is with probability (1 + rho) /
    2."""
    keep, flip, half = (1 + rho) / 2, (1 - rho) / 2, (size + 1) // 2
    if namespace(rho) is np:
        flips = [np.ones(1)]
        for _ in range(size - 1):
            flips.append(np.convolve(flips[-1], [keep, flip]))
        rows = np.zeros((half, size))
        for on, row in enumerate(rows):
            row[:] = np.convolve(flips[on][::-1], flips[size - 1 - on])
        return rows

    def add_switch(switch: Any, rows: Array) -> Array:
        on = switch < jnp.arange(half)[:, None]
        return jnp.where(on, flip, keep) * rows + jnp.where(on, keep, flip) * jnp.roll(rows, 1, 1)

    return jax.lax.fori_loop(0, size - 1, add_switch, jnp.zeros((half, size), keep.dtype).at[:, 0].set(1))
