"""The affine-invariant ensemble move (Goodman and Weare, 2010)."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxmc.base import arguments
from jaxmc.base.module import PyTree, Scalar
from jaxmc.core.kernel import Kernel
from jaxmc.core.metropolis import Proposal, metropolis
from jaxmc.core.noise import uniforms
from jaxmc.core.state import Info, State


class Stretch(Kernel):
    """The affine-invariant ensemble sampler, as in emcee.

    Each chain moves along the line through another, by a factor between 1 / `scale` and `scale`.
    It needs no gradient and no tuning, and linear correlations do not slow it. The chains are its
    walkers, so `step` takes all their states at once, as from `jax.vmap(kernel.init)(positions)`. Each half
    of them moves in turn, given the other.

    Example:
        >>> kernel, walkers = jaxmc.Stretch(lambda x: -0.5 * x**2), np.linspace(-1, 1, 8)
        >>> jaxmc.run(kernel, walkers, key=jax.random.key(0), num_steps=100).draws.shape
        (8, 100)

    References:
        Goodman and Weare (2010), Ensemble samplers with affine invariance.
    """

    scale: Scalar = 2.0

    continuous: ClassVar[bool] = True
    decides: ClassVar[bool] = True
    ensemble: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(scale=arguments.real_array("scale", self.scale, 0))
        if not arguments.is_traced(self.scale) and self.scale <= 1:
            raise ValueError(f"scale must be above 1, but is {self.scale}.")

    def step(self, state: State, key: jax.Array) -> tuple[State, Info]:
        if state.log_density.ndim != 1:
            raise ValueError(
                "Stretch moves all its walkers at once. Make their states with jax.vmap(kernel.init)."
            )
        points = _flat(state.free)
        count, size = points.shape
        if count < max(2 * size, 4):
            raise ValueError(
                f"Stretch needs at least {max(2 * size, 4)} chains in {size} dimensions, but has {count}."
            )
        numbers = uniforms(key, (count, 3), points.dtype)
        first, early = jax.tree.map(lambda leaf: leaf[: count // 2], (state, numbers))
        second, late = jax.tree.map(lambda leaf: leaf[count // 2 :], (state, numbers))
        one = jax.vmap(self._stretch, (0, 0, None))(first, early, _flat(second.free))
        other = jax.vmap(self._stretch, (0, 0, None))(second, late, _flat(one[0].free))
        return jax.tree.map(lambda *halves: jnp.concatenate(halves), one, other)

    def check(self, positions: PyTree) -> None:
        free = _flat(jax.vmap(self.unconstrain)(positions))
        if arguments.is_traced(free) or not np.isfinite(free).all():
            return
        points = np.asarray(free, float)
        spread = points.std(0)
        if not spread.all() or np.linalg.matrix_rank((points - points[0]) / spread) < len(spread):
            raise ValueError(
                f"Stretch never leaves the plane that its starts span, and these {len(points)} do not span "
                f"all {len(spread)} dimensions. "
                f"Start at least {2 * len(spread)} chains, each from its own point."
            )

    def _stretch(self, state: State, numbers: jax.Array, others: jax.Array) -> tuple[State, Info]:
        point, unravel = ravel_pytree(state.free)
        scale = jnp.asarray(self.scale, numbers.dtype)
        anchor = others[(numbers[0] * len(others)).astype(jnp.int32)]
        factor = (1 + (scale - 1) * numbers[1]) ** 2 / scale
        candidate = self.evaluate(unravel(anchor + factor * (point - anchor)))
        proposal = Proposal(candidate, (len(point) - 1) * jnp.log(factor))
        return metropolis(state, proposal, numbers[2], hamiltonian=False)


def _flat(free: PyTree) -> jax.Array:
    return jax.vmap(lambda tree: ravel_pytree(tree)[0])(free)
