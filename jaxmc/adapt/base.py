"""The interface of tuning."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jaxmc.base.module import Array, Module, PyTree, static
from jaxmc.core.kernel import Kernel
from jaxmc.core.state import Info, State


class Phase(Module):
    """Where a step stands in the schedule of tuning.

    Attributes:
        progress: From 0, when the chains may be far from the mass, to 1, when only noise is left to average.
        refit: Whether this step ends a window, whose draws are to give a new metric and then be forgotten.
        most_steps: A limit on the mean number of evaluations in one move.
        axis_name: The mapped axis over which chains are spread, if any.
    """

    progress: Array
    refit: Array
    most_steps: Array
    axis_name: Any = static(default=None)

    def total(self, value: Array) -> jax.Array:
        """A sum over this device's chains, as the sum over all."""
        return value if self.axis_name is None else jax.lax.psum(value, self.axis_name)

    def mean(self, values: Array, among: Array = True) -> jax.Array:
        """The mean over the chains, which lie along the first axis, or over those `among` a mask."""
        mask = jnp.expand_dims(jnp.broadcast_to(among, values.shape[:1]), range(1, values.ndim))
        count = self.total(mask.sum(dtype=jnp.result_type(values, jnp.float32)))
        return self.total(jnp.where(mask, values, 0).sum(0)) / jnp.maximum(count, 1)


class Adapter(Module):
    """Tunes a kernel, as an optax transformation tunes parameters. All that it learns is one pytree.

    A kernel names its own in `Kernel.adapter`. States and infos have a leading chain axis. This base class
    tunes nothing.
    """

    def init(self, kernel: Kernel, states: State, phase: Phase) -> PyTree:
        """The tuning before any step."""
        return None

    def update(self, tuning: PyTree, kernel: Kernel, states: State, info: Info, phase: Phase) -> PyTree:
        """The tuning after `kernel`, which came from `apply`, has moved the chains to `states`."""
        return tuning

    def apply(self, tuning: PyTree, kernel: Kernel) -> Kernel:
        """`kernel`, with the tuned settings."""
        return kernel


def flat(tree: PyTree) -> Any:
    """A pytree with a chain axis as (chain, coordinate). None stays None."""
    return None if tree is None else jax.vmap(lambda one: ravel_pytree(one)[0])(tree)
