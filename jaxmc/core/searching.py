"""Kernels whose steps take a varying number of evaluations, written so that chains need not wait."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from jaxmc.base.arguments import tree_size
from jaxmc.base.module import Array, PyTree
from jaxmc.core.kernel import Kernel
from jaxmc.core.noise import Noise, counted_key, numbers
from jaxmc.core.state import Info, State, empty_info, select, typed


class Search(NamedTuple):
    """A step under way.

    Attributes:
        state: Where it began, or its result so far.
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
    patience: ClassVar[float] = 0.5
    """Starting steps has a cost, so it waits until idle chains have wasted this many batch evaluations."""

    def begin(self, state: State, normal: jax.Array, uniforms: jax.Array, old: PyTree) -> PyTree:
        """The scratch for a new step, given a normal number for each coordinate and three uniform ones.

        Leaves of the `old` scratch, which is None at first, may be returned as they are, at no cost.
        """
        raise NotImplementedError

    def proceed(self, search: Search, uniforms: jax.Array) -> Search:
        """Evaluate the log density once, given three uniform numbers.

        `info.num_evaluations` counts this one.
        """
        raise NotImplementedError

    def finish(self, search: Search) -> State:
        """The result of a search that is done."""
        return search.state

    def start(self, state: State, first: tuple[jax.Array, jax.Array], old: PyTree = None) -> Search:
        """A new step, from `first_numbers`."""
        return Search(state, empty_info(state), jnp.asarray(False), self.begin(state, *first, old))

    def first_numbers(self, state: State, words: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The normal and uniform numbers that begin the step with these two words."""
        dtype = jnp.result_type(*jax.tree.leaves(state.free))
        return numbers(counted_key(words, 0), tree_size(state.free), 3, dtype)

    def next_numbers(self, search: Search, words: jax.Array) -> jax.Array:
        """The uniform numbers of its next evaluation."""
        dtype = jnp.result_type(*jax.tree.leaves(search.state.free))
        return numbers(counted_key(words, search.info.num_evaluations + 1), 0, 3, dtype)[1]

    def tick(self, search: Search, uniforms: jax.Array) -> Search:
        """One evaluation.

        A search that is done keeps its state and info, and must keep what `finish` needs.
        """
        later = self.proceed(
            search._replace(info=search.info._replace(num_evaluations=search.info.num_evaluations + 1)),
            uniforms,
        )
        state, info = select(search.done, search[:2], (later.state, typed(later.info, later.state)))
        return Search(state, info, search.done | later.done, later.scratch)

    def draw(self, key: jax.Array, state: State) -> Noise:
        return Noise(jax.random.bits(key, (*state.log_density.shape, 2), jnp.uint32))

    def move(self, state: State, noise: Noise) -> tuple[State, Info]:
        def tick(carry: Any) -> Any:
            search = self.tick(*carry)
            return search, self.next_numbers(search, noise.own)

        # The numbers are carried, since XLA would otherwise generate them again for each use.
        search = self.start(state, self.first_numbers(state, noise.own))
        search, _ = jax.lax.while_loop(
            lambda carry: ~carry[0].done, tick, (search, self.next_numbers(search, noise.own))
        )
        return self.finish(search), search.info
