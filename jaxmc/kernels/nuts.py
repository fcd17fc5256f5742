"""The no-U-turn sampler (Hoffman and Gelman, 2014), with multinomial draws (Betancourt, 2017)."""

from dataclasses import KW_ONLY
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from jaxmc.base import arguments
from jaxmc.base.module import PyTree, static
from jaxmc.core.integrator import integrate
from jaxmc.core.metropolis import DIVERGENCE
from jaxmc.core.scaled import ScaledKernel
from jaxmc.core.searching import Search, SearchingKernel
from jaxmc.core.state import Info, State, select


class _End(NamedTuple):
    """An end of the trajectory, with its momentum pointing outwards."""

    free: PyTree
    gradient: PyTree
    momentum: jax.Array


class _Tree(NamedTuple):
    """A trajectory, and the subtree that is doubling it at the `growing` end.

    Attributes:
        span: The sum of the momenta by the trapezoid rule, from the `resting` end to the `growing` one.
        first_energy: The energy at the start, against which weights are measured.
        weight: The log weight of the trajectory before the subtree.
        candidate, candidate_energy, new_weight: The subtree's draw, and its log weight.
        marks: For each subtree in progress, the momentum and the span at its first leaf, and their product.
    """

    growing: _End
    resting: _End
    span: jax.Array
    first_energy: jax.Array
    weight: jax.Array
    candidate: State
    candidate_energy: jax.Array
    new_weight: jax.Array
    marks: Any


class NUTS(ScaledKernel, SearchingKernel):
    """The no-U-turn sampler, with multinomial draws.

    It doubles a leapfrog trajectory, forwards or backwards at random, until it turns back.

    Attributes:
        max_depth: The most doublings, so a step takes under 2**max_depth gradients.

    Example:
        >>> kernel = jaxmc.NUTS(lambda x: -0.5 * x**2, step_size=0.5)
        >>> jaxmc.run(kernel, np.zeros(8), key=jax.random.key(0), num_steps=100).draws.shape
        (8, 100)

    References:
        Hoffman and Gelman (2014), The No-U-Turn sampler, arXiv 1111.4246.
        Betancourt (2017), A conceptual introduction to Hamiltonian Monte Carlo, arXiv 1701.02434.
    """

    _: KW_ONLY
    max_depth: int = static(default=10)

    uses_gradient: ClassVar[bool] = True
    target_acceptance: ClassVar[float] = 0.85

    def __post_init__(self) -> None:
        super().__post_init__()
        if arguments.count("max_depth", self.max_depth) > 20:
            raise ValueError(f"max_depth must be at most 20, but is {self.max_depth}.")

    def begin(self, state: State, normal: jax.Array, uniforms: jax.Array, old: PyTree) -> _Tree:
        momentum, zero = normal, jnp.zeros_like(state.log_density)
        ahead, behind = (_End(state.free, state.gradient, sign * momentum) for sign in (1, -1))
        energy = (momentum @ momentum / 2 - state.log_density).astype(zero.dtype)
        rows = jnp.zeros((max(self.max_depth - 1, 1), len(normal)), normal.dtype)
        candidate, marks = (state, (rows, rows, rows[:, 0])) if old is None else (old.candidate, old.marks)
        return _Tree(ahead, behind, 0 * momentum, energy, zero, candidate, zero, zero - jnp.inf, marks)

    def proceed(self, search: Search, uniforms: jax.Array) -> Search:
        state, info, _, tree = search
        count = info.num_evaluations
        # The size of the subtree, in which this leaf has the index count - size.
        size = 1 << (31 - jax.lax.clz(count))

        end = tree.growing
        origin = self.state_at(end.free, state.log_density, end.gradient)
        leaf, momentum = integrate(self, origin, end.momentum, self.step_size / 2, self.step_size, 1)
        kinetic = (momentum @ momentum / 2).astype(leaf.log_density.dtype)
        gain = tree.first_energy - (kinetic - leaf.log_density)
        in_support = jnp.isfinite(leaf.log_density)
        gain = jnp.where(in_support & ~jnp.isnan(gain), gain, -jnp.inf)
        # Leaving the support ends the trajectory, but is no divergence unless the momentum has blown up.
        diverging = ~(jnp.where(in_support, gain, end.momentum @ end.momentum / 2 - kinetic) > -DIVERGENCE)

        new_weight = jnp.logaddexp(tree.new_weight, gain)
        candidate, energy = select(
            uniforms[0] < jnp.exp(gain - new_weight),
            (leaf, tree.first_energy - gain),
            (tree.candidate, tree.candidate_energy),
        )
        span = tree.span + (end.momentum + momentum) / 2
        marks, turned = _check_subtrees(tree.marks, count - size, momentum, span)
        failed, complete = turned | ~(gain > -DIVERGENCE), count == 2 * size - 1

        taken = complete & ~failed & (uniforms[1] < jnp.exp(new_weight - tree.weight))
        turned = (span @ momentum <= 0) | (span @ tree.resting.momentum >= 0)
        done = failed | (complete & (turned | (count == 2**self.max_depth - 1)))
        grown = _End(leaf.free, leaf.gradient, momentum)
        ends = select(
            complete & (uniforms[2] < 0.5), (tree.resting, grown, -span), (grown, tree.resting, span)
        )
        weights = select(
            complete, (jnp.logaddexp(tree.weight, new_weight), -jnp.inf), (tree.weight, new_weight)
        )
        info = Info(
            info.acceptance_rate
            + (jnp.exp(jnp.minimum(gain, 0)) - info.acceptance_rate) / count.astype(gain.dtype),
            info.accepted | taken,
            diverging,
            jnp.where(taken, energy, jnp.where(info.accepted, info.energy, tree.first_energy)),
            count,
        )
        tree = _Tree(
            ends[0], ends[1], ends[2], tree.first_energy, weights[0], candidate, energy, weights[1], marks
        )
        return Search(select(taken, candidate, state), info, done, tree)


def _check_subtrees(
    marks: Any, index: jax.Array, momentum: jax.Array, span: jax.Array
) -> tuple[Any, jax.Array]:
    """Whether any of the balanced subtrees that end at leaf `index` has turned back.

    An even leaf begins subtrees, and is marked at the level of its number of set bits. An odd leaf ends one
    subtree for each of its trailing ones, and those began at the levels just below its own.
    """
    top, product = jax.lax.population_count(index), span @ momentum
    # An odd leaf's level is above all in use, so marking it too does no harm. Writing first saves a copy.
    marks = jax.tree.map(
        lambda rows, row: rows.at[top].set(row, mode="drop"), marks, (momentum, span, product)
    )

    def check(level: jax.Array, turned: jax.Array) -> jax.Array:
        first, before, inner = (rows.at[level].get(mode="clip") for rows in marks)
        return turned | (span @ first <= inner) | (product <= before @ momentum)

    return marks, jax.lax.fori_loop(
        jax.lax.population_count(index & (index + 1)), top, check, jnp.asarray(False)
    )
