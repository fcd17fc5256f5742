"""Detailed balance, and chains made from other chains."""

from typing import Any, NamedTuple

import numpy as np
import scipy

from jaxmc.base import arguments
from jaxmc.base.arguments import is_traced, namespace
from jaxmc.base.arrays import constant, log
from jaxmc.base.module import Array
from jaxmc.finite import stochastic
from jaxmc.finite.backend import bounded_exp, by_rows, defined, each_block, numerical, put
from jaxmc.finite.base import AnyChain, Chain
from jaxmc.finite.equilibrium import class_masses
from jaxmc.finite.graph import Graph, along_tree
from jaxmc.finite.sparse import Sparse, origins, with_data


class Imbalance(NamedTuple):
    """A pair of states whose stationary flows differ: `forward`, from `source` to `target`, is the larger."""

    source: Any
    target: Any
    forward: float
    backward: float


def is_reversible(chain: Chain, *, rtol: float | None = None) -> Any:
    """Whether π(i) P(i, j) = π(j) P(j, i) for every pair and every stationary distribution π.

    Each pair is compared relative to its own size, so a rare one-way loop counts. `rtol` is by default 1e-10,
    or 1e-5 for a matrix given in float32.
    """
    return chain._holds((potential(chain, rtol)[1] | ~chain._classes.closed).all())


def balance_failures(chain: Chain, *, rtol: float | None = None, most: int = 100) -> list[Imbalance]:
    """The pairs of states that break detailed balance, up to `most` of them, the largest net flows first."""
    closed = chain._known_classes("balance_failures").closed
    if is_reversible(chain, rtol=rtol):
        return []
    logs, most = constant(class_masses(chain, exact_logs=True).log_mass), arguments.count("most", most)
    if isinstance(matrix := chain._listed_rows(), Sparse):
        matrix = matrix.entries
        origin, destination = (ends[closed[origins(matrix)]] for ends in (origins(matrix), matrix.indices))
    else:
        origin, destination = np.nonzero(((matrix := constant(matrix)) > 0) & closed[:, None])
    forward = logs[origin] + log(matrix[origin, destination])
    backward = logs[destination] + log(matrix[destination, origin])
    failing = np.flatnonzero(forward - backward > _tolerance(chain, rtol) / chain.num_states**0.5)
    net = forward[failing] + np.log(-np.expm1(backward[failing] - forward[failing]))
    largest = np.flatnonzero(net >= np.partition(net, -most)[-most]) if most < len(net) else slice(None)
    worst = failing[largest][np.argsort(-net[largest], kind="stable")[:most]]
    pairs = (chain._labels.listed(ends[worst]) for ends in (origin, destination))
    return list(map(Imbalance, *pairs, np.exp(forward[worst]).tolist(), np.exp(backward[worst]).tolist()))


def reverse(chain: AnyChain) -> AnyChain:
    """The stationary chain run backwards: R(i, j) = π(j) P(j, i) / π(i). No state may be transient."""
    closed, rows = chain._classes.closed, chain._rows

    def error() -> Exception:
        return ValueError(
            f"State {chain.states[closed.argmin()]!r} is transient, so the chain has no time reversal."
        )

    factor = defined(closed.all(), error)
    logs = class_masses(chain, exact_logs=True).log_mass
    if not isinstance(rows, Sparse):
        return _derived(chain, rows.T * bounded_exp(logs - logs[:, None]) * factor)
    back = rows.T.entries
    back = with_data(back, back.data * bounded_exp(logs[back.indices] - logs[origins(back)]))
    if rows.leave is None:
        return _derived(chain, back)
    outflow = np.exp(logs) * rows.leave
    flipped = Sparse(back, rows.land * bounded_exp(np.log(outflow.sum()) - logs), outflow / outflow.sum())
    return chain._with(flipped)


def lazy(chain: AnyChain, stay: float = 0.5) -> AnyChain:
    """The chain that first stays put with probability `stay`, and otherwise takes a step of this one."""
    stay, rows, size = arguments.fraction("stay", stay), chain._rows, chain.num_states
    if isinstance(rows, Sparse) and not is_traced(stay):
        entries = (1 - stay) * rows.entries + float(stay) * scipy.sparse.eye_array(size)
        leave = None if rows.leave is None else (1 - stay) * rows.leave
        return chain._with(Sparse(entries, leave, rows.land))
    rows = chain._dense("lazy", 3)
    if is_traced((rows, stay)):
        moving = (1 - stay) * rows
    else:
        moving = np.empty_like(rows)
        each_block(lambda some: np.multiply(1 - stay, rows[some], out=moving[some]), rows)
    rows = put(moving, np.diag_indices(size), moving.diagonal() + stay)
    return _derived(chain, rows) if is_traced(rows) else chain._with(rows)


def metropolis(
    cls: type[AnyChain], weights: Any, proposal: Any, states: Any = None, *, log: bool = False
) -> AnyChain:
    """The Metropolis-Hastings chain whose stationary distribution is proportional to `weights`.

    Args:
        weights: A number for each state, as a vector or a mapping. A state of weight 0 is never entered.
        proposal: A MarkovChain, or anything that makes one.
        states: The labels, if `proposal` has none.
        log: Whether `weights` are logs.
    """
    if not isinstance(proposal, Chain):
        proposal = cls(proposal, states)
    elif states is not None:
        proposal = proposal.replace(states=states)
    logs, factor = _log_weights(proposal._labels.values("weights", weights), log)
    rows = proposal._dense("metropolis", 5) if is_traced(logs) else proposal._listed_rows()
    if isinstance(rows, Sparse):
        origin, destination, tried = origins(rows.entries), rows.entries.indices, rows.entries.data
        accepted = _accepted(tried, rows[destination, origin], logs[origin], logs[destination])
        staying = np.bincount(origin, tried - accepted, len(rows))
        return _derived(proposal, with_data(rows.entries, accepted) + scipy.sparse.diags_array(staying))
    states = np.arange(len(rows))

    def moves(some: slice) -> Array:
        accepted = _accepted(rows[some], rows[:, some].T, logs[some, None], logs[None, :])
        diagonal = states[: len(accepted)], states[some]
        return put(accepted, diagonal, accepted[diagonal] + (rows[some] - accepted).sum(1))

    matrix = by_rows(moves, rows, logs)
    return _derived(proposal, matrix * factor) if is_traced(matrix) else proposal._with(matrix)


def potential(chain: Chain, rtol: float | None = None) -> tuple[Array, Array]:
    """Log weights that put each class in detailed balance, and whether they do for each state's class.

    They follow a spanning tree, so they need no linear solve and have no limit on their range.
    """

    def compute() -> tuple[Array, Array]:
        label, parent, rows = chain._classes.label, chain._cycles.parent, chain._listed_rows()
        if isinstance(chain._rows, Sparse) and not isinstance(rows, Sparse):
            parent = Graph(rows > 0).cycles().parent  # A tree that avoids the hub.
        if not isinstance(rows, Sparse):
            return _dense_potential(constant(rows), label, parent, _tolerance(chain, rtol))
        logs, origin, destination = _tree_logs(rows, parent), origins(rows.entries), rows.entries.indices
        flows = rows.entries.data, rows[destination, origin]
        failing = _unbalanced(*flows, logs[origin], logs[destination], _tolerance(chain, rtol))
        failing &= label[origin] == label[destination]
        return logs, ~np.isin(label, label[origin[failing]])

    return chain._once(("potential", rtol), compute)


@numerical()
def _dense_potential(matrix: Array, label: Array, parent: Array, rtol: float) -> tuple[Array, Array]:
    xp, logs, same = namespace(matrix), _tree_logs(matrix, parent), label[:, None] == label
    if xp is np and same.all() and _unbalanced(matrix[-1], matrix[:, -1], logs[-1], logs, rtol).any():
        return logs, np.zeros(len(logs), bool)  # One row usually settles it.
    failing = (same & _unbalanced(matrix, matrix.T, logs[:, None], logs[None, :], rtol)).any(1)
    return logs, ~(same & failing).any(1)


def _tree_logs(rows: Any, parent: Array) -> Array:
    xp, child = namespace(rows), np.arange(len(parent))
    down, up = rows[parent, child], rows[child, parent]
    both = (up > 0) & (down > 0)
    return along_tree(parent, xp.log(xp.where(both, down, 1)) - xp.log(xp.where(both, up, 1)))


def _unbalanced(forward: Array, backward: Array, here: Array, there: Array, rtol: float) -> Array:
    """Whether the flow forward is the larger by more than `rtol`, and the rounding of the log weights."""
    allowed = rtol + 16 * np.finfo(here.dtype).eps * abs(here)
    with np.errstate(all="ignore"):
        returned = backward * bounded_exp(there - here)
    return forward - returned > allowed * forward


@numerical()
def _accepted(tried: Array, returned: Array, here: Array, there: Array) -> Array:
    xp = namespace(tried, here)
    dead = here == -np.inf
    if xp is np and here.ndim == 2 and not dead.any() and np.ptp(there) < 600:  # No exp for each pair.
        return np.minimum(tried, returned * (np.exp(there - there.max()) * np.exp(there.max() - here)))
    return xp.minimum(tried, xp.where(dead, 2, returned * bounded_exp(there - xp.where(dead, 0, here))))


def _log_weights(weights: Array, are_logs: bool) -> tuple[Array, Array]:
    known, least = constant(weights), -np.inf if are_logs else 0
    sound = ((known >= least) & (known < np.inf)).all() & (known > least).any()
    factor = defined(sound, lambda: ValueError("weights must be finite, not negative, and not all zero."))
    return weights if are_logs else log(weights), factor


def _tolerance(chain: Chain, rtol: float | None) -> float:
    return max(1e-10, 100 * chain._rounding) if rtol is None else float(arguments.fraction("rtol", rtol))


def _derived(chain: AnyChain, matrix: Any) -> AnyChain:
    """A chain on the same states, whose rows are off by rounding alone."""
    matrix, _, rounding = stochastic.square("matrix", matrix, chain._labels)
    return chain._with(stochastic.scaled(matrix, matrix.sum(1)), _rounding=max(rounding, chain._rounding))
