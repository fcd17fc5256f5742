"""Kernels whose steps take a varying number of evaluations, written so that chains need not wait."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from jaxmc.core.kernel import Kernel
from jaxmc.core.module import Array, PyTree
from jaxmc.core.noise import Noise, counted_uniforms
from jaxmc.core.state import Info, State, empty_info, select, typed


class Search(NamedTuple):
    """A step under way.

    Attributes:
        state: Its result, once it is `done`.
        info: What has happened so far.
        done: Whether it has ended.
        scratch: The kernel's own working values.
    """

    state: State
    info: Info
    done: Array
    scratch: PyTree


class SearchingKernel(Kernel):
    """A kernel whose subclasses write a step as `begin`, and then `proceed`, one evaluation at a time.

    `run` and `sample` give each chain its own place in that sequence. Under a plain vmap of `step`, every
    chain waits for the longest search.
    """

    continuous: ClassVar[bool] = True
    decides: ClassVar[bool] = True

    def begin(self, state: State, vector: jax.Array, uniforms: jax.Array, old: PyTree) -> PyTree:
        """The scratch for a new step, given one uniform number for each coordinate and three more.

        Leaves of the `old` scratch, which is None at first, may be returned as they are, at no cost.
        """
        raise NotImplementedError

    def proceed(self, search: Search, uniforms: jax.Array) -> Search:
        """Evaluate the log density once, given three uniform numbers. `info.num_evaluations` counts this one."""
        raise NotImplementedError

    def idle(self, state: State) -> Search:
        """A search that has ended at `state`."""
        size, dtype = _size_and_dtype(state)
        scratch = self.begin(state, jnp.full(size, 0.25, dtype), jnp.full(3, 0.25, dtype), None)
        return Search(state, empty_info(state), jnp.asarray(True), scratch)

    def numbers(self, search: Search, words: jax.Array) -> jax.Array:
        """The uniform numbers of the next `tick`, from the two words of its step."""
        size, dtype = _size_and_dtype(search.state)
        return counted_uniforms(
            words, jnp.where(search.done, 0, search.info.num_evaluations), size + 6, dtype
        )

    def tick(self, search: Search, numbers: jax.Array) -> Search:
        """Go on with a search, or begin the next if it is done."""
        state, info, done, scratch = search
        fresh = empty_info(state), self.begin(state, numbers[6:], numbers[3:6], scratch)
        info, scratch = select(done, fresh, (info, scratch))
        info = info._replace(num_evaluations=info.num_evaluations + 1)
        search = self.proceed(Search(state, info, done, scratch), numbers[:3])
        return search._replace(info=typed(search.info, state))

    def draw(self, key: jax.Array, state: State) -> Noise:
        return Noise(jax.random.bits(key, (*state.log_density.shape, 2), jnp.uint32))

    def move(self, state: State, noise: Noise) -> tuple[State, Info]:
        def tick(carry: Any) -> Any:
            search = self.tick(*carry[:2])
            return search, self.numbers(search, noise.own), ~search.done

        # The numbers are carried, since XLA would otherwise generate them again for each use.
        idle = self.idle(state)
        return jax.lax.while_loop(lambda carry: carry[2], tick, (idle, self.numbers(idle, noise.own), True))[
            0
        ][:2]

    def step(self, state: State, key: jax.Array) -> tuple[State, Info]:
        return self.move(state, self.draw(key, state))


def _size_and_dtype(state: State) -> tuple[int, Any]:
    leaves = jax.tree.leaves(state.free)
    return sum(leaf.size for leaf in leaves), jnp.result_type(*leaves)
