"""A random walk among the neighbours that a user defines."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.base import arguments
from jaxmc.base.module import PyTree
from jaxmc.core.metropolis import MetropolisKernel, Proposal
from jaxmc.core.noise import Noise
from jaxmc.core.state import State, select
from jaxmc.functions.user_code import call
from jaxmc.kernels.discrete import choose


class Neighbours(MetropolisKernel):
    """Metropolis-Hastings on a graph: propose a neighbour, or the position itself, uniformly.

    The Hastings term corrects for unequal degrees and repeats. A neighbour that does not lead back is
    rejected.

    Attributes:
        neighbours: `neighbours(position)` returns the candidates, stacked on a leading axis, and a boolean
            vector that says which are valid. For positions 0 to n - 1, it may be a list of each one's
            neighbours.

    Example:
        >>> kernel = jaxmc.Neighbours(lambda node: 0.0, [[1, 2], [0], [0]])
        >>> jaxmc.transition_matrix(kernel, range(3)).stationary().round(3)
        array([0.333, 0.333, 0.333])
    """

    neighbours: Callable[[PyTree], tuple[PyTree, Any]]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.refuse_constraints()
        if not callable(self.neighbours):
            self._set(neighbours=jax.tree_util.Partial(_look_up, _table(self.neighbours)))

    def draw(self, key: jax.Array, state: State) -> Noise:
        return self.draw_words(key, state)

    def propose(self, state: State, noise: jax.Array, shared: PyTree) -> Proposal:
        here = state.position
        candidates, valid = self.around(here)
        rank = choose(noise, valid.sum() + 1)
        index = (jnp.cumsum(valid) <= rank).sum()
        there = arguments.like("Each of neighbours", here, jax.tree.map(lambda leaf: leaf[index], candidates))
        forward, backward = (
            _minus_log_proposal(there, candidates, valid),
            _minus_log_proposal(here, *self.around(there)),
        )
        moves = index < len(valid)
        candidate = self.evaluate(select(moves, there, here))
        return Proposal(candidate, jnp.where(moves, forward, -jnp.inf), backward)

    def around(self, position: PyTree) -> tuple[PyTree, jax.Array]:
        """What `neighbours` returns, checked."""
        found = call(self.neighbours, position)
        if not isinstance(found, tuple) or len(found) != 2 or np.ndim(found[1]) != 1:
            raise TypeError(
                "neighbours must return a pair: the stacked candidates, and a vector of booleans."
            )
        if any(leaf.shape[:1] != np.shape(found[1]) for leaf in jax.tree.leaves(found[0])):
            raise ValueError(
                f"neighbours returned {len(found[1])} booleans, so it must stack as many candidates."
            )
        return jax.tree.map(jnp.asarray, found[0]), jnp.asarray(found[1], bool)


def _minus_log_proposal(destination: PyTree, candidates: PyTree, valid: jax.Array) -> jax.Array:
    ways = valid
    for leaf, stacked in zip(jax.tree.leaves(destination), jax.tree.leaves(candidates), strict=True):
        ways &= (stacked == leaf[None]).reshape(len(valid), -1).all(1)
    return jnp.log((valid.sum() + 1) / ways.sum())


def _table(lists: Any) -> np.ndarray:
    table = np.full((len(lists), max(1, *(len(lists[k]) for k in range(len(lists))))), -1, np.int32)
    for state, row in enumerate(table):
        listed = np.array(list(lists[state]))
        if listed.size and (listed.dtype.kind not in "iu" or listed.min() < 0 or listed.max() >= len(table)):
            raise ValueError(
                f"The neighbours of {state} must be integers from 0 to {len(table) - 1}, but are {listed}."
            )
        row[: len(listed)] = listed
    return table


def _look_up(table: jax.Array, position: jax.Array) -> tuple[jax.Array, jax.Array]:
    row = jnp.asarray(table)[position]
    return row, (row >= 0) & (position >= 0) & (position < len(table))
