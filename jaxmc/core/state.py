"""What a kernel carries from step to step, and what it reports about a step."""

import collections
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.base.module import Array, PyTree


class State(NamedTuple):
    """Where a chain is, with the values that the next step would otherwise compute again.

    Attributes:
        position: The point, on the user's scale.
        log_density: The log density there, plus the log Jacobian of any constraints.
        gradient: Its gradient in the unconstrained position, or None if the kernel uses none.
        unconstrained: The point on the real line, or None if there are no constraints.
        memory: What else the kernel keeps, such as tempering's hotter replicas. Usually None.

    Example:
        >>> state = jaxmc.MALA(lambda x: -0.5 * x**2).init(3.0)
        >>> float(state.log_density), float(state.gradient)
        (-4.5, -3.0)
    """

    position: PyTree
    log_density: Array
    gradient: PyTree = None
    unconstrained: PyTree = None
    memory: PyTree = None

    @property
    def free(self) -> PyTree:
        """The unconstrained position."""
        return self.position if self.unconstrained is None else self.unconstrained


class Info(NamedTuple):
    """What happened in a step. Under thinning it covers all the steps since the last kept draw.

    Attributes:
        acceptance_rate: The probability of accepting the proposal (the mean, under thinning).
        accepted: Whether the chain moved.
        diverging: Whether the integrator blew up.
        energy: Minus the log density of the new state, plus its kinetic energy where there is one.
        num_evaluations: How often the log density was evaluated.

    Example:
        >>> info = jaxmc.Info(0.8, True, False, 1.5, 1).with_fields(depth=3)
        >>> info.acceptance_rate, info.depth
        (0.8, 3)
    """

    acceptance_rate: Array
    accepted: Array
    diverging: Array
    energy: Array
    num_evaluations: Array

    def with_fields(self, **fields: PyTree) -> Any:
        """With a kernel's own fields after these. Under thinning they are those of the last step."""
        return info_from((*Info._fields, *fields), *self, *fields.values())


def info_from(names: tuple[str, ...], *values: PyTree) -> Any:
    """An `Info`, with any fields of a kernel's own."""
    return _info_type(names)(*values)


@functools.cache
def _info_type(names: tuple[str, ...]) -> Any:
    if names == Info._fields:
        return Info
    methods = {"__slots__": (), "__reduce__": lambda info: (info_from, (names, *info))}
    kind = type("Info", (collections.namedtuple("Info", names),), methods)
    return kind


def own_fields(info: Info) -> dict[str, PyTree]:
    """Those that a kernel added."""
    return dict(zip(info._fields[len(Info._fields) :], info[len(Info._fields) :], strict=True))


def usual_fields(info: Info) -> Info:
    """Without those that a kernel added."""
    return Info(*info[: len(Info._fields)])


def empty_info(states: State) -> Info:
    """The info of no steps at all."""
    zero = (np if isinstance(states.log_density, np.ndarray) else jnp).zeros_like(states.log_density)
    return Info(zero, zero.astype(bool), zero.astype(bool), zero, zero.astype(jnp.int32))


def typed(info: Info, state: State) -> Info:
    """The usual fields of `info` as arrays of the usual types, however a kernel wrote them."""
    info = jax.tree.map(
        lambda leaf, like: jnp.asarray(leaf, like.dtype), usual_fields(info), empty_info(state)
    )
    # A NaN ratio rejects the move, and would make the tuned step size NaN.
    return info._replace(acceptance_rate=jnp.fmax(info.acceptance_rate, 0))


def merged(total: Info, info: Info) -> Info:
    """Add a step to a total. Acceptance rates are summed, until `averaged`."""
    return info._replace(
        acceptance_rate=total.acceptance_rate + info.acceptance_rate,
        accepted=total.accepted | info.accepted,
        diverging=total.diverging | info.diverging,
        num_evaluations=total.num_evaluations + info.num_evaluations,
    )


def averaged(total: Info, num_steps: Array) -> Info:
    """The info of `num_steps` merged steps."""
    rate = total.acceptance_rate
    return total._replace(acceptance_rate=rate / jnp.asarray(num_steps, rate.dtype))


def select(flag: Array, new: PyTree, old: PyTree, xp: Any = jnp) -> PyTree:
    """`new` where `flag`, which may have a chain axis, and `old` elsewhere. Shared leaves are not copied."""

    def choose(new: Array, old: Array) -> Array:
        if new is old:
            return old
        return xp.where(xp.expand_dims(flag, tuple(range(xp.ndim(flag), xp.ndim(old)))), new, old)

    return jax.tree.map(choose, new, old)
