"""Stochastic-gradient Langevin dynamics (Welling and Teh, 2011)."""

from dataclasses import KW_ONLY
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jaxmc.base import arguments
from jaxmc.base.module import PyTree, Scalar, static
from jaxmc.core.kernel import Kernel
from jaxmc.core.noise import Noise
from jaxmc.core.posterior import Posterior
from jaxmc.core.scaled import draw_normals
from jaxmc.core.state import Info, State, select
from jaxmc.core.target import Target


class SGLD(Kernel):
    """Stochastic-gradient Langevin dynamics: ULA with the gradient from a minibatch. It is INEXACT.

    The bias grows with `step_size`, which `sample` therefore does not tune. `log_density` must be a
    `Posterior` whose likelihood adds up over the rows of `args`. A state's log density and gradient are
    estimates.

    Attributes:
        batch_size: The rows that each chain draws for a step, with replacement, from every array in `args`.

    Example:
        >>> posterior = jaxmc.Posterior(lambda m: -0.5 * m**2, lambda m, y: -0.5 * (y - m) ** 2)
        >>> kernel = jaxmc.SGLD(posterior, 0.005, args=(np.ones(1000),), batch_size=32)
        >>> jaxmc.run(kernel, np.zeros(8), key=jax.random.key(0), num_steps=100).draws.shape
        (8, 100)

    References:
        Welling and Teh (2011), Bayesian learning via stochastic gradient Langevin dynamics.
    """

    step_size: Scalar
    _: KW_ONLY
    batch_size: int = static(default=128)

    uses_gradient: ClassVar[bool] = True
    continuous: ClassVar[bool] = True
    decides: ClassVar[bool] = False
    exact: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        arguments.count("batch_size", self.batch_size)
        self._set(step_size=arguments.real_array("step_size", self.step_size, 0, positive=True))

    def evaluate(self, free: PyTree) -> State:
        return self._estimate(free, jnp.linspace(0, self._num_rows() - 1, self.batch_size).astype(jnp.int32))

    def draw(self, key: jax.Array, state: State) -> Noise:
        first, second = jax.random.split(key)
        words = jax.random.bits(second, (*state.log_density.shape, self.batch_size), jnp.uint32)
        return Noise((draw_normals(first, state, extra=0)[0], words))

    def move(self, state: State, noise: Noise) -> tuple[State, Info]:
        normal, words = noise.own
        point, unravel = ravel_pytree(state.free)
        step = jnp.asarray(self.step_size, point.dtype)
        point += step * (step / 2 * ravel_pytree(state.gradient)[0] + normal)
        moved = self._estimate(unravel(point), words % jnp.uint32(self._num_rows()))
        in_support = jnp.isfinite(moved.log_density)
        state = select(in_support, moved, state)
        return state, Info(in_support, in_support, ~in_support, -state.log_density, 1)

    def _estimate(self, free: PyTree, rows: jax.Array) -> State:
        posterior: Any = self.log_density
        share = self._num_rows() / self.batch_size
        scaled = posterior.replace(log_likelihood=lambda *given: share * posterior.log_likelihood(*given))
        batch = jax.tree.map(
            lambda leaf: jnp.asarray(leaf).at[rows].get(mode="promise_in_bounds") if jnp.ndim(leaf) else leaf,
            self.args,
        )
        target = Target(scaled, args=batch, constraints=self.constraints)
        return self.state_at(free, *target.value_and_gradient(free))

    def _num_rows(self) -> int:
        if not isinstance(self.log_density, Posterior):
            raise TypeError("SGLD scales the likelihood alone, so log_density must be a jaxmc.Posterior.")
        lengths = {len(leaf) for leaf in jax.tree.leaves(self.args) if jnp.ndim(leaf)}
        if len(lengths) != 1:
            raise ValueError(
                "SGLD draws rows from every array in args, so they need one length, "
                f"but have {sorted(lengths)}."
            )
        return lengths.pop()
