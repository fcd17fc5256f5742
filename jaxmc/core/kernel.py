"""The interface of every Markov kernel."""

from typing import ClassVar

import jax

from jaxmc.core import arguments
from jaxmc.core.module import PyTree
from jaxmc.core.noise import Noise, chain_keys
from jaxmc.core.state import Info, State
from jaxmc.core.target import Target


class Kernel(Target):
    """A random move that leaves its target invariant: `kernel(state, key) -> state`.

    A subclass writes `step`. To draw the random numbers of all chains at once, it writes `draw` and
    `move` as well.
    """

    uses_gradient: ClassVar[bool] = False
    continuous: ClassVar[bool] = False
    """Whether positions are real vectors, so that integers mean floats and starts can be dispersed."""

    def prepare(self, positions: PyTree) -> tuple["Kernel", PyTree]:
        """The kernel and starts that `run` uses: the place for work that is done once for all steps."""
        return self, positions

    def init(self, position: PyTree) -> State:
        """The state of one chain at `position`."""
        return self.evaluate(self.unconstrain(arguments.arrays("position", position, self.continuous)))

    def evaluate(self, free: PyTree) -> State:
        """The state of one chain at a point in free coordinates."""
        if self.uses_gradient:
            return self.state_at(free, *self.value_and_gradient(free))
        return self.state_at(free, self.free_log_density(free))

    def __call__(self, state: State, key: jax.Array) -> State:
        return self.step(state, key)[0]

    def step(self, state: State, key: jax.Array) -> tuple[State, Info]:
        """Move one chain once, and say what happened."""
        raise NotImplementedError(f"{type(self).__name__} must define step(state, key).")

    def draw(self, key: jax.Array, state: State) -> Noise:
        """Draw the randomness of one step. `state` may have a leading chain axis."""
        return Noise(chain_keys(key, state.log_density.shape))

    def move(self, state: State, noise: Noise) -> tuple[State, Info]:
        """Move one chain by noise from `draw`."""
        return self.step(state, noise.own)
