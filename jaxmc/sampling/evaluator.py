"""The states of a run's model at any points, through programs that are compiled already."""

from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxmc.base.arrays import flatten_chains
from jaxmc.base.module import PyTree
from jaxmc.core.kernel import Kernel
from jaxmc.core.state import State
from jaxmc.core.target import Target
from jaxmc.geometry.mixture import Points
from jaxmc.kernels.hmc import HMC
from jaxmc.kernels.standardised import StandardisedHMC
from jaxmc.sampling.engine import Engine
from jaxmc.sampling.starts import blank_states, evaluate, free_shapes, zeros


class Evaluator:
    """Points are flat, in the coordinates that `kernel` moves in.

    Attributes:
        evaluations: The points that it has been called on.
    """

    def __init__(self, engine: Engine, kernel: Kernel, init: PyTree) -> None:
        self.kernel, self._init, self.evaluations = kernel, init, 0
        self.num_chains = engine.layout.num_chains
        self._shape, self._version = (engine.layout.num_chains, engine.layout.size), engine.tried.version

    def __call__(self, points: np.ndarray) -> Points:
        count, self.evaluations = self.num_chains, self.evaluations + len(points)
        # All are started before any is read, so that they overlap with Python's own work.
        made = [self._start(self._padded(points[k : k + count])) for k in range(0, len(points), count)]
        made = jax.tree.map(np.asarray, [(each.log_density, each.gradient) for each in made])
        heights, gradients = jax.tree.map(
            lambda *parts: np.concatenate(parts, dtype=float)[: len(points)], *made
        )
        return Points(points, heights, flatten_chains(gradients))

    def states(self, points: np.ndarray) -> State:
        """For each chain, on the host."""
        return jax.device_get(self._start(self._padded(points)))

    def _padded(self, points: np.ndarray) -> np.ndarray:
        return np.asarray(points if points.shape == self._shape else np.resize(points, self._shape), float)

    def _start(self, points: np.ndarray) -> State:
        return evaluate(self.kernel, self._init, points - self._origin, self._version)[0]

    @cached_property
    def _origin(self) -> np.ndarray:
        free = evaluate(self.kernel, self._init, np.zeros(self._shape), self._version)[1][0]
        return flatten_chains(jax.device_get(free), 0)[None]


class MappedEvaluator(Evaluator):
    """For a `StandardisedHMC` whose chains were carried over. Its programs hold no inverse of the map."""

    kernel: Any

    def __init__(self, engine: Engine, kernel: Kernel, init: PyTree) -> None:
        super().__init__(engine, kernel, init)
        self._engine = engine
        plain = HMC(kernel.log_density, args=kernel.args, constraints=kernel.constraints)
        blank = blank_states(plain, init, engine.layout, self._version)
        self.blank, self._like = blank._replace(unconstrained=blank.free), zeros(free_shapes(plain, init))

    def unstandardised(self, points: np.ndarray) -> np.ndarray:
        """A point for each chain, in the coordinates of plain HMC."""
        return np.asarray(
            _unstandardised(self.kernel, self._like, self._padded(points), self._version), float
        )

    def _start(self, points: np.ndarray) -> State:
        leaves, structure = jax.tree.flatten(self.blank.free)
        columns = np.split(points, np.cumsum([leaf[0].size for leaf in leaves])[:-1], 1)
        free = jax.tree.unflatten(
            structure,
            [x.reshape(leaf.shape).astype(leaf.dtype) for x, leaf in zip(columns, leaves, strict=True)],
        )
        if type(self.kernel) is not StandardisedHMC:
            return _at_each(self.kernel, free, self._version)
        # One step of no length, from a state of no mass, is an evaluation that needs no program of its own.
        void = self.blank._replace(unconstrained=free, log_density=self.blank.log_density - np.inf)
        return self._engine.backend.fetch(self._engine.step(self._standing, void))

    @cached_property
    def _standing(self) -> Kernel:
        adapter = self.kernel.adapter()
        with np.errstate(all="ignore"):
            tuned = adapter.apply(adapter.init(self.kernel, self.blank), self.kernel)
        tiny = np.float64(1e-30)
        return tuned.replace(step_size=tiny, trajectory_length=tiny / 2, short_steps=0 * tuned.short_steps)


def plain_shapes(kernel: Kernel, init: PyTree) -> PyTree:
    """The shapes of an unconstrained position, which no map changes."""
    return free_shapes(Target(kernel.log_density, constraints=kernel.constraints), init)


@partial(jax.jit, static_argnums=2)
def _at_each(kernel: Kernel, free: PyTree, version: bytes) -> State:
    return jax.vmap(kernel.evaluate)(free)


@partial(jax.jit, static_argnums=3)
def _unstandardised(kernel: StandardisedHMC, like: PyTree, points: Any, version: bytes) -> jax.Array:
    unravel = ravel_pytree(like)[1]
    return jax.vmap(lambda point: ravel_pytree(kernel.unstandardised(unravel(point))[0])[0])(points)
