"""The kernels that have a step size and a metric."""

from dataclasses import KW_ONLY
from typing import ClassVar

import jax
import jax.numpy as jnp

from jaxmc.base import arguments
from jaxmc.base.arguments import tree_size
from jaxmc.base.module import PyTree, Scalar
from jaxmc.core.kernel import Kernel
from jaxmc.core.metrics import Metric
from jaxmc.core.noise import normals
from jaxmc.core.state import State


class ScaledKernel(Kernel):
    """A kernel on real vectors with a step size and a metric, both of which `sample` tunes."""

    step_size: Scalar = 0.1
    _: KW_ONLY
    metric: Metric = Metric()

    continuous: ClassVar[bool] = True
    target_acceptance: ClassVar[float] = 0.5
    first_step: ClassVar[float] = 0.5
    """Where tuning starts, in the metric's coordinates."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(step_size=arguments.real_array("step_size", self.step_size, 0, positive=True))
        if not isinstance(self.metric, Metric):
            raise TypeError(
                f"metric must be a DiagonalMetric, LowRankMetric or DenseMetric, "
                f"but is of type {type(self.metric).__name__}."
            )

    def free_log_density(self, free: PyTree) -> jax.Array:
        self.metric.check_size(tree_size(free))
        return super().free_log_density(free)


def draw_normals(key: jax.Array, state: State, extra: int) -> tuple[jax.Array, jax.Array]:
    """For each chain, a standard normal vector as long as its position, and `extra` uniform numbers."""
    size = tree_size(state.free) // state.log_density.size
    dtype = jnp.result_type(*jax.tree.leaves(state.free))
    return normals(key, state.log_density.shape, size, extra, dtype)
