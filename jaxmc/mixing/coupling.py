"""Two chains of one kernel, moved together so that they meet exactly and then stay together."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxmc.base.module import Array, PyTree
from jaxmc.core.composite import Composite
from jaxmc.core.kernel import Kernel, overrides_step
from jaxmc.core.noise import Noise
from jaxmc.core.state import Info, State, select
from jaxmc.finite.base import Chain
from jaxmc.kernels.compositions import Sequential, in_order
from jaxmc.kernels.discrete import SiteKernel
from jaxmc.kernels.mala import MALA
from jaxmc.kernels.random_walk import RandomWalk
from jaxmc.mixing.partners import partner, reflects
from jaxmc.mixing.rows import Rows

NUDGE = 0.01
"""The step size of the move that joins two close chains, as a share of the kernel's own."""

Kernels = tuple[Any, Any]
"""One kernel, with each chain's conditional as its target."""


class Pair(NamedTuple):
    """Two states without their memories, and whatever a subclass of `Coupling` keeps about them."""

    first: State
    second: State
    ledger: PyTree = None


def coupled(kernel: Kernel) -> Any:
    """A pure function `(first, second, key) -> (first, second)` on two states of `kernel`.

    Each chain alone follows the kernel. With luck they meet, and from then on they are equal. Common noise
    only brings two chains of HMC, NUTS and the like ever closer, so each of their steps is followed by a
    Metropolis move of a hundredth of the step size, in which they can meet.

    Example:
        >>> kernel = jaxmc.RandomWalk(lambda x: -0.5 * x**2, step_size=2.0)
        >>> step, pair = jax.jit(jaxmc.coupled(kernel)), (kernel.init(-1.0), kernel.init(1.0))
        >>> for key in jax.random.split(jax.random.key(0), 100):
        ...     pair = step(*pair, key)
        >>> bool(pair[0].position == pair[1].position)
        True

    References:
        Jacob, O'Leary and Atchadé (2020), Unbiased Markov chain Monte Carlo with couplings, arXiv 1708.03625.
    """
    return jax.tree_util.Partial(coupled_step, couplable(kernel))


def couplable(kernel: Kernel) -> Kernel:
    """`kernel` in the form that `Coupling` takes."""
    if isinstance(kernel, Chain):
        return Rows.of(kernel)
    check_separable(kernel)
    for part in elementary(kernel):
        if part.ensemble or isinstance(part, Composite):
            raise TypeError(
                f"{type(part).__name__} cannot be coupled: its next move depends on more than one position."
            )
    return kernel


def check_separable(kernel: Kernel) -> None:
    """Refuse a kernel whose moves, taken one by one, are not its step."""
    elementary(kernel)  # It refuses what is not a kernel.
    if overrides_step(kernel):
        raise TypeError(
            f"{type(kernel).__name__} overrides step, so the moves that it inherits do not describe it. "
            "Override propose or update instead, or make it a subclass of jaxmc.Kernel."
        )
    for part in kernel.parts if isinstance(kernel, Sequential) else ():
        check_separable(part)


def elementary(kernel: Kernel) -> list[Kernel]:
    """The kernels that cycles, mixtures and Gibbs blocks are made of."""
    if not isinstance(kernel, Kernel):
        raise TypeError(f"kernel must be a kernel, such as jaxmc.HMC(log_density, 0.1), but is {kernel!r}.")
    if isinstance(kernel, Sequential):
        return [each for part in kernel.parts for each in elementary(part)]
    return [kernel]


def coupled_step(kernel: Kernel, first: State, second: State, key: jax.Array) -> tuple[State, State]:
    """One step of both chains, for a kernel from `couplable`."""
    pair = Pair(forgetful(kernel, first), forgetful(kernel, second))
    ours, theirs, _ = Coupling().step((kernel, kernel), pair, key)
    theirs = select(have_met(first, second), ours, theirs)
    return ours._replace(memory=first.memory), theirs._replace(memory=second.memory)


def forgetful(kernel: Kernel, state: State) -> State:
    """`state` without a composition's reports, which only serve tuning."""
    if state.memory is not None and not isinstance(kernel, Sequential):
        raise TypeError(f"{type(kernel).__name__} cannot be coupled, since its states have a memory.")
    return state._replace(memory=None)


def have_met(first: State, second: State) -> Array:
    """Whether two chains are at the same position."""
    return jnp.array(jax.tree.leaves(jax.tree.map(jnp.array_equal, first.free, second.free))).all()


def _make(kernel: Any, state: State, noise: Noise) -> tuple[State, Info]:
    """An elementary move. A step of a `SiteKernel` is several."""
    return kernel.update(state, *noise.own) if isinstance(kernel, SiteKernel) else kernel.move(state, noise)


class Coupling:
    """Takes a step apart into elementary moves, and makes each with both chains."""

    def step(self, kernels: Kernels, pair: Pair, key: jax.Array) -> Pair:
        """One step of both chains."""
        kernel = kernels[0]
        own, extra = jax.random.split(key)
        if isinstance(kernel, Sequential):
            return self.parts(kernels, pair, kernel.sequence(own), extra)
        noise = kernel.draw(own, pair.first)
        if not isinstance(kernel, SiteKernel):
            return self.move(kernels, pair, noise, extra)

        def once(index: Array, pair: Pair) -> Pair:
            share = Noise(kernel.share(noise, index))
            return self.move(kernels, pair, share, jax.random.fold_in(extra, index))

        return jax.lax.fori_loop(0, len(noise.own[0]), once, pair)

    def parts(self, kernels: Kernels, pair: Pair, order: Any, key: jax.Array) -> Pair:
        """Move a composition's parts in an `order` from its `sequence`."""
        keys = jax.random.split(key, len(kernels[0].parts))
        return in_order(order, [partial(self.part, kernels, k, keys[k]) for k in range(len(keys))], pair)

    def part(self, kernels: Kernels, index: int, key: jax.Array, pair: Pair) -> Pair:
        """Move one part."""
        ours, first = kernels[0].open(index, pair.first)
        theirs, second = kernels[1].open(index, pair.second)
        within = Pair(forgetful(ours, first), forgetful(theirs, second), pair.ledger)
        moved = self.step((ours, theirs), within, key)
        around = self.surroundings(pair, moved)
        first = kernels[0].close(index, ours, pair.first, moved.first)
        second = kernels[1].close(index, kernels[1].for_part(index, around), around, moved.second)
        return Pair(first, second, moved.ledger)

    def surroundings(self, whole: Pair, part: Pair) -> State:
        """The state that gives the second chain its other blocks, once a part has moved."""
        return whole.second

    def move(self, kernels: Kernels, pair: Pair, noise: Noise, key: jax.Array) -> Pair:
        """One elementary move of both chains, and a nudge if they could not meet in it."""
        kernel = kernels[0]
        own, extra, last = jax.random.split(key, 3)
        pair, _ = self.both(kernels, pair, noise, own)
        if reflects(kernel) or not hasattr(kernel, "metric") or not kernel.exact:
            return pair
        kind = MALA if kernel.uses_gradient else RandomWalk
        nudge = kind(kernel.log_density, NUDGE * kernel.step_size, metric=kernel.metric)
        nudges = nudge.aimed(kernel), nudge.aimed(kernels[1])
        return self.both(nudges, pair, nudge.draw(extra, pair.first), last)[0]

    def both(self, kernels: Kernels, pair: Pair, noise: Noise, key: jax.Array) -> tuple[Pair, Info]:
        """One elementary move of both chains, and what happened to the first."""
        other = partner(*kernels, pair.first, pair.second, noise, key)
        first, info = _make(kernels[0], pair.first, noise)
        second, its = _make(other.kernel, pair.second, other.noise)
        if other.same is not None:
            joined = second._replace(position=first.position, unconstrained=first.unconstrained)
            second = select(other.same & info.accepted & its.accepted, joined, second)
        return Pair(first, second, pair.ledger), info
