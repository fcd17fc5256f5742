"""What the kernels that change a few entries of one array have in common."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from functools import partial
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.base import arguments
from jaxmc.base.module import Array, PyTree, static
from jaxmc.core.kernel import Kernel
from jaxmc.core.metropolis import Proposal, metropolis
from jaxmc.core.noise import Noise, step_key, uniforms
from jaxmc.core.state import Info, State, averaged, empty_info, merged, typed
from jaxmc.core.target import Target
from jaxmc.core.tracing import trial
from jaxmc.functions.user_code import call

CHECKED_STEPS = 16
"""The steps over which a user's `change` is compared with the log density before a run."""


class SiteKernel(Kernel):
    """A kernel on one array, whose entries are its sites, numbered in row-major order.

    Attributes:
        change: The change in log density that a move would make, computed without a full evaluation. Each
            kernel says what its arguments are. `run` and `sample` check it against `log_density` first.
        num_moves: Moves in one step.
    """

    _: KW_ONLY
    change: Callable[..., Any] | None = None
    num_moves: int | None = static(default=1)

    decides: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.refuse_constraints()
        if self.change is not None:
            arguments.function("change", self.change)
        if self.num_moves is not None:
            arguments.count("num_moves", self.num_moves)

    def update(self, state: State, sites: jax.Array, uniform: jax.Array) -> tuple[State, Info]:
        """Make one move, given two random uint32s from which to choose sites, and two uniform numbers."""
        raise NotImplementedError

    def draw(self, key: jax.Array, state: State) -> Noise:
        first, second = jax.random.split(key)
        num_moves = self.num_moves or one_array(self, state.position).size // state.log_density.size
        shape = *state.log_density.shape, num_moves, 2
        words = jax.random.bits(first, shape, jnp.uint32)
        return Noise((words, uniforms(second, shape, state.log_density.dtype)))

    def share(self, noise: Noise, index: Array) -> tuple[jax.Array, jax.Array]:
        """The random numbers for move `index` of a step. In a sweep, the first integer is the site itself."""
        words, numbers = (leaf[index] for leaf in noise.own)
        return words if self.num_moves else words.at[0].set(jnp.asarray(index, jnp.uint32)), numbers

    def move(self, state: State, noise: Noise) -> tuple[State, Info]:
        def once(index: Array, carry: tuple[State, Info]) -> tuple[State, Info]:
            state, info = self.update(carry[0], *self.share(noise, index))
            return state, merged(carry[1], typed(info, state))

        start, count = (state, empty_info(state)), len(noise.own[0])
        state, total = once(0, start) if count == 1 else jax.lax.fori_loop(0, count, once, start)
        return state, averaged(total, count)

    def gain(
        self, state: State, sites: jax.Array, values: jax.Array, move: tuple[Any, ...]
    ) -> tuple[Array, Array]:
        """The change in log density from putting `values` at `sites`, and the new log density.

        `move` holds the arguments that describe the same move to a user's `change`.
        """
        if self.change is None:
            after = self.free_log_density(put(state.position, sites, values))
            return after - state.log_density, after
        gain = jnp.asarray(call(self.change, state.position, *move, *self.args), state.log_density.dtype)
        if gain.shape:
            raise ValueError(f"change must return a scalar, but returned shape {gain.shape}.")
        return jnp.where(jnp.isnan(state.log_density), jnp.nan, gain), state.log_density + gain

    def attempt(
        self,
        state: State,
        sites: jax.Array,
        values: jax.Array,
        move: tuple[Any, ...],
        uniform: Array,
        correction: Array = 0.0,
    ) -> tuple[State, Info]:
        """The Metropolis test of a move, which touches only its own sites."""
        gain, after = self.gain(state, sites, values, move)
        old = at(state.position, sites)
        # Test the change against 0, since adding it to a large log density would round it.
        here, there = State((old, state.log_density), 0 * uniform), State((values, after), gain)
        proposal = Proposal(there, correction, num_evaluations=self.change is None)
        picked, info = metropolis(here, proposal, uniform, hamiltonian=False)
        kept, after = picked.position
        moved = State(put(state.position, sites, kept), after)
        return moved, info._replace(accepted=(kept != old).any(), energy=-after)

    def aimed(self, target: Target, adapt: Callable[[Any], Any] | None = None) -> Self:
        change = self.change if adapt is None or self.change is None else adapt(self.change)
        return super().aimed(target).replace(change=change)

    def real_leaves(self, position: PyTree) -> PyTree:
        one_array(self, position)
        return False

    def check(self, positions: PyTree) -> None:
        if self.change is None:
            return
        found = _changes(self, positions[0], trial(self, positions[0], None).version)
        if arguments.is_traced(found):
            return
        claimed, actual = jax.device_get(found)
        wrong = ~np.isclose(np.diff(claimed), np.diff(actual), 1e-3, 1e-5 * (1 + np.abs(actual[1:])))
        if np.isfinite(actual[0]) and wrong.any():
            raise ValueError(
                f"change disagrees with log_density: it gave {np.diff(claimed)[wrong][0]:.6g} for a step "
                f"that changed the log density by {np.diff(actual)[wrong][0]:.6g}."
            )


def one_array(kernel: Kernel, position: PyTree) -> Array:
    """Return `position`, or raise if it is not a single array."""
    if not jax.tree_util.treedef_is_leaf(jax.tree.structure(position)):
        raise TypeError(
            f"{type(kernel).__name__} moves one array, but the position is a {type(position).__name__}. "
            "Pass an array, or make this kernel a block of jaxmc.Gibbs."
        )
    return position


def choose(word: jax.Array, count: Any) -> jax.Array:
    """A uniform integer below `count`, from 32 random bits."""
    return jax.lax.rem(word, jnp.asarray(count, jnp.uint32)).astype(jnp.int32)


def at(array: jax.Array, sites: jax.Array) -> jax.Array:
    """The entries at `sites`."""
    return jnp.ravel(array)[sites]


def put(array: jax.Array, sites: jax.Array, values: jax.Array) -> jax.Array:
    """`array` with `values` at `sites`."""
    return jnp.ravel(array).at[sites].set(values).reshape(array.shape)


@partial(jax.jit, static_argnums=2)
def _changes(kernel: SiteKernel, position: jax.Array, version: bytes) -> tuple[jax.Array, jax.Array]:
    """The running and the true log density along a few steps."""

    def step(state: State, key: jax.Array) -> tuple[State, Any]:
        return kernel(state, key), (state.log_density, kernel.free_log_density(state.position))

    keys = jax.random.split(step_key(jnp.zeros(2, jnp.uint32), 0), CHECKED_STEPS)
    return jax.lax.scan(step, kernel.init(position), keys)[1]
