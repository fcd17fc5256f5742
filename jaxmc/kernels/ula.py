"""The unadjusted Langevin algorithm (Roberts and Tweedie, 1996)."""

from typing import ClassVar

import jax
import jax.numpy as jnp

from jaxmc.core.integrator import leapfrog
from jaxmc.core.noise import Noise
from jaxmc.core.scaled import ScaledKernel, draw_normals
from jaxmc.core.state import Info, State, select


class ULA(ScaledKernel):
    """The unadjusted Langevin algorithm: MALA's proposal with no accept test. It is INEXACT.

    The bias grows with `step_size`, so nothing tunes it. A run of it can be differentiated as it is. A move
    out of the support is rejected, and counts as a divergence.

    Example:
        >>> kernel = jaxmc.ULA(lambda x: -0.5 * x**2, step_size=0.1)
        >>> trace = jaxmc.run(kernel, np.zeros(8), key=jax.random.key(0), num_steps=100)
        >>> kernel.exact, bool(trace.info.accepted.all())
        (False, True)

    References:
        Roberts and Tweedie (1996), Exponential convergence of Langevin distributions and their discrete
            approximations.
    """

    uses_gradient: ClassVar[bool] = True
    decides: ClassVar[bool] = False
    exact: ClassVar[bool] = False

    def draw(self, key: jax.Array, state: State) -> Noise:
        return Noise(draw_normals(key, state, extra=0)[0])

    def move(self, state: State, noise: Noise) -> tuple[State, Info]:
        moved = leapfrog(self, state, noise.own, self.step_size / 2, self.step_size, 1).state
        in_support = jnp.isfinite(moved.log_density)
        state = select(in_support, moved, state)
        return state, Info(in_support, in_support, ~in_support, -state.log_density, 1)
