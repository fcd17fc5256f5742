"""Kernels for an array whose entries each take one of a few values."""

import numbers
from dataclasses import KW_ONLY
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.base import arguments
from jaxmc.base.module import Array, PyTree, static
from jaxmc.core.state import Info, State
from jaxmc.kernels.discrete import SiteKernel, at, choose, put

MOST_VALUES = 100_000
"""A move evaluates the log density at every value, so their number is limited."""


class _Valued(SiteKernel):
    """`values` lists what an entry may be, or is their number k, for 0 to k - 1."""

    values: Any = static(default=2)

    def __post_init__(self) -> None:
        super().__post_init__()
        values: Any = self.values
        if isinstance(values, numbers.Number):
            values = range(arguments.count("values", values, 2))
        if not hasattr(values, "__len__") or not 2 <= len(values) <= MOST_VALUES:
            raise ValueError(
                f"values must list 2 to {MOST_VALUES:,} numbers, but is {self.values!r}. "
                "For more, use jaxmc.Neighbours."
            )
        listed = np.asarray(values)
        if listed.ndim != 1 or listed.dtype.kind not in "biuf" or len(set(listed.tolist())) < len(listed):
            raise ValueError(f"values must be distinct numbers, but is {self.values!r}.")
        self._set(values=tuple(listed.tolist()))

    def evaluate(self, free: PyTree) -> State:
        """Under jit, `check` cannot refuse a position with other values, so its log density is NaN."""
        state, known = super().evaluate(free), jnp.isin(free, self.options(free)).all()
        return state._replace(log_density=jnp.where(known, state.log_density, jnp.nan))

    def options(self, position: Array) -> np.ndarray:
        """The values, with the position's dtype."""
        options = np.asarray(self.values).astype(position.dtype)
        if not np.allclose(options, self.values) or len(np.unique(options)) < len(options):
            raise TypeError(f"A position of dtype {position.dtype} cannot hold the values {self.values[:8]}.")
        return options

    def other(self, position: Array, site: Array, shift: Array) -> jax.Array:
        """The value `shift` places after the one at `site`, going round."""
        options = jnp.asarray(self.options(position))
        return options[(self.ranks(position, at(position, site)) + shift) % len(options)]

    def ranks(self, position: Array, entries: Array) -> jax.Array:
        """Where each of some `entries` stands among the values."""
        options = jax.lax.expand_dims(self.options(position), range(entries.ndim))
        return (options == entries[..., None]).argmax(-1)

    def gains(self, state: State, sites: Array, values: Array) -> tuple[jax.Array, jax.Array]:
        """`gain` for each of several moves, with -inf for one that leaves the support."""
        gains, after = jax.vmap(self.gain, (None, 0, 0, 0))(state, sites, values, (sites, values))
        return jnp.where(jnp.isfinite(gains), gains, -jnp.inf), after

    def displace(self, free: PyTree, offsets: PyTree) -> PyTree:
        shifts = jnp.round(offsets.ravel() * len(self.values) / 4).astype(jnp.int32)
        moved = jax.vmap(self.other, (None, 0, 0))(free, jnp.arange(free.size), shifts).reshape(free.shape)
        return jnp.where(shifts.reshape(free.shape) == 0, free, moved)

    def check(self, positions: PyTree) -> None:
        given = np.asarray(positions)
        if (stray := given[~np.isin(given, self.options(given))]).size:
            raise ValueError(
                f"The position holds {stray[0]}, which is not among the values {self.values[:8]}. "
                "Set values=."
            )
        super().check(positions)


class Menu(NamedTuple):
    """Moves that each put one of `values` at one of `sites`, with the log density that they lead to."""

    sites: Array
    values: Array
    log_density: Array
    log_weights: Array


class Weighing(_Valued):
    """A kernel that lists its possible moves in a `Menu`, and draws one in proportion to its weight."""

    def menu(self, state: State, word: Array) -> Menu:
        """The possible moves. `word` is a random uint32, from which a site may be chosen."""
        raise NotImplementedError

    def take(self, state: State, menu: Menu, choice: Array, uniform: Array) -> tuple[State, Info]:
        """Make the move numbered `choice`. `uniform` is for a Metropolis test, if there is one."""
        raise NotImplementedError

    def update(self, state: State, sites: Array, uniform: Array) -> tuple[State, Info]:
        menu = self.menu(state, sites[0])
        return self.take(state, menu, draw_index(menu.log_weights, uniform[1]), uniform[0])


class Categorical(Weighing):
    """Gibbs sampling by enumeration: draw each entry from its exact conditional over `values`.

    A step sweeps all sites in order, unless `num_moves` asks for that many at random.
    `change(position, site, value, *args)` may give the change in log density from setting one entry.

    Example:
        >>> kernel = jaxmc.Categorical(lambda z: jnp.log(jnp.array([0.2, 0.3, 0.5]))[z], 3)
        >>> trace = jaxmc.run(kernel, jnp.zeros(16, int), key=jax.random.key(0), num_steps=1000)
        >>> round(float((trace.draws == 2).mean()), 1)
        0.5

    References:
        Geman and Geman (1984), Stochastic relaxation, Gibbs distributions, and the Bayesian restoration of
            images.
    """

    _: KW_ONLY
    num_moves: int | None = static(default=None)

    def menu(self, state: State, word: Array) -> Menu:
        site, count = choose(word, state.position.size), len(self.values)
        values = jax.vmap(self.other, (None, None, 0))(state.position, site, jnp.arange(1, count))
        gains, after = self.gains(state, jnp.full(count - 1, site), values)
        return Menu(
            jnp.full(count, site),
            jnp.append(at(state.position, site), values),
            jnp.append(state.log_density, after),
            jnp.pad(gains, (1, 0)),
        )

    def take(self, state: State, menu: Menu, choice: Array, uniform: Array) -> tuple[State, Info]:
        after, evaluations = menu.log_density[choice], (len(self.values) - 1) * (self.change is None)
        moved = State(put(state.position, menu.sites[0], menu.values[choice]), after)
        return moved, Info(1.0, choice != 0, False, -after, evaluations)


class BitFlip(_Valued):
    """Single-site Metropolis: propose another value for a random entry. For spins, pass `values=(-1, 1)`.

    One proposal in (size + 1) changes nothing, so the chain is never periodic.
    `change(position, site, value, *args)` may give the change in log density from setting one entry.
    The method is that of Metropolis et al. (1953).

    Example:
        >>> kernel = jaxmc.BitFlip(lambda spins: 0.55 * spins[0] * spins[1], values=(-1, 1))
        >>> trace = jaxmc.run(kernel, jnp.ones((64, 2), int), key=jax.random.key(0), num_steps=1000)
        >>> round(float(trace.draws.prod(-1).mean()), 1)  # tanh(0.55)
        0.5
    """

    def update(self, state: State, sites: Array, uniform: Array) -> tuple[State, Info]:
        size = state.position.size
        site, shift = choose(sites[0], size), 1 + choose(sites[1], len(self.values) - 1)
        value, rest = self.other(state.position, site, shift), self.rests(size, uniform)
        return self.attempt(state, site, value, (site, value), uniform[0], jnp.where(rest, -jnp.inf, 0))

    def rests(self, size: int, uniform: Array) -> Array:
        """Whether the proposal is to change nothing."""
        return uniform[1] < 1 / (size + 1)


class Informed(Weighing):
    """Locally balanced Metropolis-Hastings: favour the changes of one entry that raise the density.

    A move costs two evaluations for each possible change, and pays where most changes would be rejected.
    `change(position, site, value, *args)` may give the change in log density from setting one entry.

    Example:
        >>> kernel = jaxmc.Informed(lambda bits: -2.2 * bits.sum())
        >>> trace = jaxmc.run(kernel, jnp.zeros((16, 10), int), key=jax.random.key(0), num_steps=1000)
        >>> round(float(trace.draws.mean()), 1)
        0.1

    References:
        Zanella (2020), Informed proposals for local MCMC in discrete spaces, arXiv 1711.07424.
    """

    def menu(self, state: State, word: Array = None) -> Menu:
        others = len(self.values) - 1
        sites, shifts = np.divmod(np.arange(state.position.size * others), others)
        values = jax.vmap(self.other, (None, 0, 0))(state.position, sites, shifts + 1)
        gains, after = self.gains(state, sites, values)
        # Barker's weights. Staying put is the last choice, so the chain is never periodic.
        return Menu(
            jnp.append(sites, 0),
            jnp.append(values, state.position.ravel()[0]),
            jnp.append(after, state.log_density),
            jax.nn.log_sigmoid(jnp.pad(gains, (0, 1))),
        )

    def take(self, state: State, menu: Menu, choice: Array, uniform: Array) -> tuple[State, Info]:
        site, value, after, _ = (leaf[choice] for leaf in menu)
        count = len(menu.sites) - 1
        back = self.menu(State(put(state.position, site, value), after)).log_weights
        correction = jax.nn.logsumexp(menu.log_weights) - jax.nn.logsumexp(back) - (after - state.log_density)
        correction = jnp.where(choice < count, correction, -jnp.inf)
        state, info = self.attempt(state, site, value, (site, value), uniform, correction)
        return state, info._replace(num_evaluations=(2 * count + 1) * (self.change is None))


def draw_index(log_weights: Array, uniform: Array) -> jax.Array:
    """Draw an index in proportion to the weights, by inverting their cumulative sum at `uniform`."""
    totals = jnp.cumsum(jnp.exp(log_weights - log_weights.max()))
    return (totals < uniform * totals[-1]).sum()
