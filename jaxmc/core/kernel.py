"""The interface of every Markov kernel."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax

from jaxmc.base import arguments
from jaxmc.base.module import PyTree
from jaxmc.core.noise import Noise, chain_keys
from jaxmc.core.state import Info, State
from jaxmc.core.target import Target
from jaxmc.functions.user_code import faithfully


class Kernel(Target):
    """A random move that leaves its target invariant: `kernel(state, key) -> state`.

    A subclass writes `step`. To draw the random numbers of all chains at once, it writes `draw` and
    `move` instead.

    Example:
        >>> class Mirror(jaxmc.Kernel):
        ...     def step(self, state, key):
        ...         state = self.evaluate(-state.free)
        ...         return state, jaxmc.Info(1.0, True, False, -state.log_density, 1)
        >>> kernel = Mirror(lambda x: -0.5 * x**2)
        >>> float(kernel(kernel.init(2.0), jax.random.key(0)).position)
        -2.0
    """

    uses_gradient: ClassVar[bool] = False
    continuous: ClassVar[bool] = False
    """Whether positions are real vectors, so that integers mean floats and starts can be dispersed."""

    decides: ClassVar[bool | None] = None
    """Whether a step makes a decision, such as accepting, whose dependence on parameters autodiff misses.
    With None, that is read from the step's operations."""
    exact: ClassVar[bool] = True
    """Whether the target is left exactly invariant."""
    ensemble: ClassVar[bool] = False
    """Whether the chains move by looking at each other, so that `step` takes all their states at once."""

    @faithfully()
    def init(self, position: PyTree) -> State:
        """The state of one chain at `position`."""
        return self.evaluate(self.unconstrain(self.as_arrays("position", position)))

    def evaluate(self, free: PyTree) -> State:
        """The state of one chain at a point in unconstrained coordinates."""
        if self.uses_gradient:
            return self.state_at(free, *self.value_and_gradient(free))
        return self.state_at(free, self.free_log_density(free))

    @faithfully()
    def __call__(self, state: State, key: jax.Array) -> State:
        return self.step(state, key)[0]

    def step(self, state: State, key: jax.Array) -> tuple[State, Info]:
        """Move one chain once, and say what happened."""
        if type(self).move is Kernel.move:
            raise NotImplementedError(f"{type(self).__name__} must define step(state, key).")
        return self.move(state, self.draw(key, state))

    def draw(self, key: jax.Array, state: State) -> Noise:
        """Draw the randomness of one step. `state` may have a leading chain axis."""
        return Noise(chain_keys(key, state.log_density.shape))

    def move(self, state: State, noise: Noise) -> tuple[State, Info]:
        """Move one chain by noise from `draw`."""
        return self.step(state, noise.own)

    # The rest have defaults that suit most kernels.

    @property
    def may_add_fields(self) -> bool:
        """Whether a step's info may have fields of its own. Finding them takes one more trace."""
        return is_users(self)

    def real_leaves(self, position: PyTree) -> PyTree:
        """For each leaf of a position, whether it is a real vector."""
        return jax.tree.map(lambda _: self.continuous, position)

    def as_arrays(self, name: str, position: PyTree) -> PyTree:
        """A user's position, with integers made floats in its real leaves."""
        return arguments.arrays(name, position, self.real_leaves(position))

    def displace(self, free: PyTree, offsets: PyTree) -> PyTree:
        """Another start, given offsets shaped like `free`, mostly within 2. Small ones change little."""
        if not self.continuous:
            return free  # A nearby number may not be a state.
        return jax.tree.map(lambda leaf, offset: leaf + offset.astype(leaf.dtype), free, offsets)

    def prepare(self, positions: PyTree) -> tuple["Kernel", PyTree]:
        """The kernel and starts that `run` uses: the place for work that is done once for all steps."""
        return self, positions

    def check(self, positions: PyTree) -> None:
        """Raise if the kernel cannot work from these starts, which are known and have a chain axis."""

    def adapter(self) -> Any:
        """The `Adapter` that `warmup` tunes it with. With None, its `step_size` and `metric` are tuned."""

    def end_warmup(self, state: State) -> State:
        """Stop adapting, and forget statistics gathered so far. `state` may have a chain axis."""
        return state

    def aimed(self, target: Target, adapt: Callable[[Any], Any] | None = None) -> Self:
        """A copy with `target`'s log density, args and constraints.

        `adapt` converts a user's function for a change in log density.
        """
        return self.replace(log_density=target.log_density, args=target.args, constraints=target.constraints)


def is_users(kernel: Kernel) -> bool:
    """Whether it, or a part of it, is of a class from outside jaxmc."""
    return not type(kernel).__module__.startswith("jaxmc.") or any(
        map(is_users, getattr(kernel, "parts", ()))
    )


def overrides_step(kernel: Kernel) -> bool:
    """Whether it has a `step` of its own on top of a `move`, so that `move` alone is not the kernel."""
    return type(kernel).step is not Kernel.step and type(kernel).move is not Kernel.move


@faithfully()
def draw_step(kernel: Kernel, key: jax.Array, state: State) -> Noise:
    """The noise for `take_step`."""
    return (Kernel if overrides_step(kernel) else type(kernel)).draw(kernel, key, state)


@faithfully()
def take_step(kernel: Kernel, state: State, noise: Noise) -> tuple[State, Info]:
    """The kernel's `step`, by way of `move` where the two are the same."""
    return kernel.step(state, noise.own) if overrides_step(kernel) else kernel.move(state, noise)
