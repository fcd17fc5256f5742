"""A finite chain in the form that can be coupled."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from jaxmc.base.memory import check_fits
from jaxmc.base.module import Array, PyTree
from jaxmc.core.kernel import Kernel
from jaxmc.core.noise import Noise, uniforms
from jaxmc.core.state import Info, State, empty_info
from jaxmc.finite.base import Chain
from jaxmc.finite.walk import state_at
from jaxmc.kernels.categorical import draw_index
from jaxmc.mixing.transport import MOST_PAIRED

MOST_MEASURED = 4096
"""The most states for which all distances are tabulated."""


class Rows(Kernel):
    """Each state's possible `outcomes`, ascending and padded, with their `chances`.

    Attributes:
        distances: The fewest moves between two states, in either direction. None if they would not help.
    """

    outcomes: Array
    chances: Array
    distances: Array

    @classmethod
    def of(cls, chain: Chain) -> "Rows":
        """Tabulate a chain."""
        matrix = chain._transitions()
        size, degrees = chain.num_states, np.diff(matrix.indptr)
        check_fits("A coupling", 24 * size * int(degrees.max()), "It pads every row to the longest.")
        used = np.arange(degrees.max()) < degrees[:, None]
        outcomes, chances = np.full(used.shape, size, np.int32), np.zeros(used.shape)
        outcomes[used], chances[used] = matrix.indices, matrix.data
        distances = None
        if size <= MOST_MEASURED and degrees.max() <= MOST_PAIRED:
            hops = scipy.sparse.csgraph.shortest_path(matrix, directed=False, unweighted=True)
            distances = np.minimum(hops, size).astype(np.int16)
        return cls(jnp.zeros_like, *jax.device_put((outcomes, chances, distances)))

    def evaluate(self, free: PyTree) -> State:
        return state_at(free, len(self.outcomes))

    def draw(self, key: jax.Array, state: State) -> Noise:
        """For one chain. The noise is the place of the outcome in its row."""
        return Noise(draw_index(jnp.log(self.chances[state.position]), uniforms(key, (), self.chances.dtype)))

    def move(self, state: State, noise: Noise) -> tuple[State, Info]:
        return self.evaluate(self.outcomes[state.position, noise.own]), empty_info(state)
