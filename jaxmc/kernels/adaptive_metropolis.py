"""Robust adaptive Metropolis (Vihola, 2012)."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jaxmc.adapt.base import Adapter
from jaxmc.base import arguments
from jaxmc.base.module import Array, PyTree, Scalar
from jaxmc.core.metropolis import MetropolisKernel, Proposal, metropolis
from jaxmc.core.noise import Noise
from jaxmc.core.scaled import draw_normals
from jaxmc.core.state import Info, State

TARGET_ACCEPTANCE = 0.25
"""Near the optimum for a random walk in many dimensions."""

DECAY = 0.51
"""The learning rate is steps ** -DECAY. It must exceed 1/2. Larger values learn unequal scales slowly."""


class Learned(NamedTuple):
    """A square root of one chain's proposal covariance, and its count of adaptation steps: -1 once frozen."""

    factor: Array
    count: Array


class AdaptiveMetropolis(MetropolisKernel):
    """Robust adaptive Metropolis: each chain learns its own proposal covariance, starting from `step_size`.

    It stops learning after the `burn_in` of `run` or the warm-up of `sample`, and is then exact. With no
    burn-in it learns ever more slowly, and is exact only in the limit.

    Example:
        >>> kernel = jaxmc.AdaptiveMetropolis(lambda x: -0.5 * x @ x)
        >>> trace = jaxmc.run(kernel, np.zeros((8, 2)), key=jax.random.key(0), burn_in=500, num_steps=100)
        >>> trace.draws.shape
        (8, 100, 2)

    References:
        Vihola (2012), Robust adaptive Metropolis algorithm with coerced acceptance rate.
    """

    step_size: Scalar = 0.1

    continuous: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(step_size=arguments.real_array("step_size", self.step_size, 0, positive=True))

    def evaluate(self, free: PyTree) -> State:
        point = ravel_pytree(free)[0]
        factor = jnp.asarray(self.step_size, point.dtype) * jnp.eye(len(point), dtype=point.dtype)
        return super().evaluate(free)._replace(memory=Learned(factor, jnp.int32(0)))

    def draw(self, key: jax.Array, state: State) -> Noise:
        vector, (uniform,) = draw_normals(key, state, extra=1)
        return Noise((vector, uniform))

    def move(self, state: State, noise: Noise) -> tuple[State, Info]:
        normal, uniform = noise.own
        factor, count = state.memory
        point, unravel = ravel_pytree(state.free)
        jump = (factor * normal[None]).sum(1)
        candidate = super().evaluate(unravel(point + jump))._replace(memory=state.memory)
        state, info = metropolis(state, Proposal(candidate), uniform, hamiltonian=False)
        # Stretch the proposal along this jump if it was likely to be accepted, and shrink it if not.
        decay = (abs(count) + 1).astype(point.dtype) ** -DECAY
        pace = jnp.where(count < 0, 0, jnp.minimum(len(point) * decay, 1))
        stretch = jnp.sqrt(1 + pace * (info.acceptance_rate.astype(point.dtype) - TARGET_ACCEPTANCE)) - 1
        factor += jnp.outer(jump, normal * (stretch / (normal @ normal)))
        return state._replace(memory=Learned(factor, count + (count >= 0))), info

    def adapter(self) -> Adapter:
        return Adapter()  # It tunes itself.

    def end_warmup(self, state: State) -> State:
        return state._replace(memory=state.memory._replace(count=0 * state.memory.count - 1))
