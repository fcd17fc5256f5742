"""Sweeps that update all the conditionally independent entries of an array at once."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxmc.base.module import Array, Module, static
from jaxmc.core.kernel import Kernel
from jaxmc.core.noise import Noise
from jaxmc.core.state import Info, State
from jaxmc.core.target import Target
from jaxmc.functions.user_code import call
from jaxmc.kernels.categorical import Categorical, draw_index


class Colouring(Module):
    """Entries of one colour share no term of the log density, so they are independent given the rest.

    Attributes:
        local: `local(position, *args)`: for each entry, the sum of the terms that it takes part in.
        colours: For each entry, a number below `count`.
    """

    local: Callable[..., Array]
    colours: Array
    count: int = static()


class Chromatic(Kernel):
    """A kernel that sweeps an array colour by colour. With no `colouring`, it goes entry by entry."""

    _: KW_ONLY
    colouring: Colouring | None = None

    def aimed(self, target: Target, adapt: Callable[[Any], Any] | None = None) -> Self:
        colouring = self.colouring
        if colouring is not None and adapt is not None:
            local = adapt(colouring.local)
            colouring = None if local is None else colouring.replace(local=local)
        return super().aimed(target, adapt).replace(colouring=colouring)

    def local(self, position: Array) -> jax.Array:
        """For each entry, the log density up to terms that it has no part in. It is -inf in place of NaN."""
        if self.colouring is None:
            values = jnp.full(position.shape, self.free_log_density(position))
        else:
            values = call(self.colouring.local, position, *self.args)
        return jnp.where(jnp.isfinite(values), values, -jnp.inf)

    def num_colours(self, position: Array) -> int:
        return position.size if self.colouring is None else self.colouring.count

    def sweep[T](self, position: Array, update: Callable[[jax.Array, T], T], carry: T) -> T:
        """Pass `carry` through `update(mask, carry)` for the mask of each colour."""
        alone = jnp.arange(position.size).reshape(position.shape)
        colours, count = (
            alone if self.colouring is None else self.colouring.colours,
            self.num_colours(position),
        )

        def once(colour: Array, carry: T) -> T:
            return update(colours == colour, carry)

        return once(0, carry) if count == 1 else jax.lax.fori_loop(0, count, once, carry)


class ChromaticGibbs(Chromatic, Categorical):
    """Chromatic Gibbs sampling: draw all the entries of one colour at once (Gonzalez et al., 2011)."""

    def move(self, state: State, noise: Noise) -> tuple[State, Info]:
        start, options = state.position, jnp.asarray(self.options(state.position))

        def update(chosen: jax.Array, position: jax.Array) -> jax.Array:
            weights = jax.vmap(lambda value: self.local(jnp.where(chosen, value, position)).ravel())(options)
            ranks = jax.vmap(draw_index, (1, 0))(weights, noise.own[1][:, 1]).reshape(start.shape)
            return jnp.where(chosen, options[ranks], position)

        moved = self.evaluate(self.sweep(start, update, start))
        count = self.num_colours(start) * len(options) + 1
        return moved, Info(1.0, (moved.position != start).any(), False, -moved.log_density, count)
