"""The stationary mass of each state of a dense chain within its closed class."""

from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmc.core.arguments import is_traced
from jaxmc.core.module import Array
from jaxmc.finite import elimination
from jaxmc.finite.backend import (
    checked,
    constant,
    divide,
    dot,
    in_cache,
    log,
    log_sum,
    namespace,
    numerical,
    put,
    repeat,
    when,
)
from jaxmc.finite.graph import Graph, ask

SWEPT_STATES, SWEPT_IN_BATCH = 12, 64
"""Up to these sizes, alone and under vmap, `_swept` is tried first. It needs no search of the graph."""

STAGE = 13
"""The states that one loop of `_swept` eliminates. The next loop has a smaller table, and is compiled too."""


class Masses(NamedTuple):
    """Each state's mass within its closed class, its log, and whether there is only one such class."""

    mass: Array
    log_mass: Array
    unique: Array


def dense(matrix: Array, graph: Graph | Array, exact_logs: bool) -> Masses:
    """The masses. Unless `exact_logs`, those below about 1e-200 (1e-15 in float32) may be inexact."""
    if is_traced(constant(matrix)):
        return _traced(matrix, exact_logs=exact_logs)
    if is_traced(matrix):  # Under grad alone, only the method that is needed gets compiled.
        return _alone(matrix, None, exact_logs)
    found = _alone(matrix, graph, exact_logs)
    if not np.isnan(found.log_mass).any():
        return found
    label, _, root = ask(Graph.classes, graph)
    logs = np.full(len(matrix), -np.inf)
    for members in (np.flatnonzero(label == k) for k in label[root]):
        logs[members] = _in_logs(log(matrix[np.ix_(members, members)]))
    return Masses(np.exp(logs), logs, found.unique)


def spoiled(logs: Array, log_error: Array, exact_logs: bool) -> Array:
    """Whether errors of these sizes matter to masses with these logs."""
    limits = np.finfo(logs.dtype)
    negligible = -np.inf if exact_logs else logs.max() + 0.7 * np.log(limits.tiny)
    return ((log_error > logs + 0.75 * np.log(limits.eps)) & (log_error > negligible)).any()


def _alone(matrix: Array, graph: Graph | None, exact_logs: bool) -> Masses:
    general = partial(_blocked, graph=graph, exact_logs=exact_logs)
    return checked(_swept, general, matrix) if len(matrix) <= SWEPT_STATES else general(matrix)


@numerical("exact_logs")
def _many(matrices: Array, exact_logs: bool) -> Masses:
    general = partial(jax.vmap(partial(_blocked, graph=None, exact_logs=exact_logs)), matrices)
    if matrices.shape[-1] > SWEPT_IN_BATCH:
        return general()
    found, sound = _swept(matrices.transpose(1, 2, 0))
    return when(~sound.all(), general, lambda: Masses(*(part.T for part in found)))


@numerical("exact_logs")
def _traced(matrix: Array, exact_logs: bool) -> Masses:
    alone = partial(_alone, graph=None, exact_logs=exact_logs)
    return in_cache(alone, partial(_many, exact_logs=exact_logs))(matrix)


@numerical()
def _swept(table: Array) -> tuple[Masses, Array]:
    """Eliminate the states in their order. It is sound if each reaches the last, and no flow is tiny.

    A batch lies along a third axis, where the arithmetic fills the processor's vectors.
    """
    xp, least_flow = namespace(table), _least_flow(table)
    stages, least_pivot = [], xp.ones_like(table[0, 0])
    while len(table) > 1:
        count = STAGE if len(table) > 1.5 * STAGE else len(table) - 1
        table, pivots = repeat(count, _sweep, (table, xp.zeros_like(table[0, :count])))
        stages.append((table[count:, :count], pivots))
        table, least_pivot = table[count:, count:], xp.minimum(least_pivot, constant(pivots).min(0))
    mass = xp.ones_like(table[0])
    for inflows, pivots in reversed(stages):
        mass = xp.concatenate([divide((mass[:, None] * inflows).sum(0), pivots), mass])
    mass = divide(mass, mass.sum(0))
    sound = least_pivot * constant(mass).min(0) > least_flow
    return Masses(mass, xp.log(mass), xp.ones_like(sound)), sound


def _sweep(k: Any, carry: Any) -> Any:
    """Eliminate state k. Each column up to k then gives the flow into its state from the later states."""
    (table, pivots), xp = carry, namespace(carry)
    index = xp.arange(len(table)).reshape(-1, *(1,) * (table.ndim - 2))
    pivot = xp.where(index > k, table[k], 0).sum(0)
    # Both are masked by a division of whole arrays. XLA then stores them, and can update the table in place.
    column = divide(table[:, k], xp.where(index > k, pivot, np.inf))
    row = divide(table[k], xp.where(index == k, np.inf, 1 + 0 * constant(pivot)))
    return table + column[:, None] * row, put(pivots, k, pivot)


@numerical("exact_logs")
def _blocked(matrix: Array, graph: Graph | None, exact_logs: bool) -> Masses:
    """Masses are the visits to each state between visits to the root of its class."""
    pattern = matrix > 0 if graph is None else graph
    xp, (label, closed, root) = namespace(matrix), ask(Graph.classes, pattern)
    order, unique = ask(Graph.drain, pattern, root).order, root.sum() == 1
    packed = elimination.stopped(matrix, root, order)
    entering = xp.where(root, 1, elimination.product(matrix.T, root.astype(matrix.dtype)))
    entering = elimination.triangular(packed, entering[order], lower=False, transpose=True)
    label, closed = label[order], closed[order]
    # With one closed class, transient states join it: their mass is 0, but its derivative need not be.
    together = when(~unique, lambda: unique | (label[:, None] == label), lambda: xp.ones(matrix.shape, bool))

    def quick(packed: Array, entering: Array, closed: Array, together: Array) -> tuple[Any, Array]:
        visits = elimination.triangular(packed, entering, lower=True, transpose=True)
        totals = when(~together.all(), lambda: dot(together, visits), lambda: visits.sum() + 0 * visits)
        mass = divide(visits, xp.where(totals > 0, totals, 1))
        sound = ~closed | (visits * packed.diagonal() > _least_flow(packed) * visits.max())
        return (mass, log(mass)), sound.all() & xp.isfinite(totals).all()

    def careful(packed: Array, entering: Array, closed: Array, together: Array) -> Any:
        lower, tiny = packed.T[::-1, ::-1], np.finfo(packed.dtype).tiny
        logs = elimination.log_substitute(lower, log(entering[::-1]))
        # A product can only have underflowed if a factor was small. Bound what that may have taken.
        small = ((packed != 0) & (abs(packed) < tiny**0.5)).any() | (
            (entering != 0) & (entering < tiny**0.5)
        ).any()
        lost = np.log(tiny * len(logs)).item() + xp.maximum.accumulate(constant(logs))
        error = elimination.log_substitute(constant(lower), xp.where(small & closed[::-1], lost, -np.inf))
        totals = log_sum(xp.where(together, logs[::-1], -np.inf), 1)
        logs, error = (values[::-1] - xp.where(totals > -np.inf, totals, 0) for values in (logs, error))
        factor = xp.where(spoiled(logs, error, exact_logs), np.nan, 1)
        return xp.exp(logs) * factor, logs * factor

    back = xp.argsort(order)
    mass, logs = checked(quick, careful, packed, entering, closed, together)
    return Masses(mass[back], logs[back], unique)


def _least_flow(matrix: Array) -> float:
    """The share of the flow below which underflow in other numbers could change a mass."""
    limits = np.finfo(matrix.dtype)
    return float(len(matrix) * limits.tiny / limits.eps)


def _in_logs(logs: np.ndarray) -> np.ndarray:
    """The log masses of an irreducible chain, from the logs of its matrix, which are overwritten."""
    for k in range(len(logs) - 1):
        column, row = logs[k + 1 :, k], logs[k, k + 1 :]
        column -= log_sum(row)
        through = np.ix_(column > -np.inf, row > -np.inf)
        rest = logs[k + 1 :, k + 1 :]
        rest[through] = np.logaddexp(rest[through], column[through[0]] + row[through[1]])
    found = np.zeros(len(logs))
    for k in reversed(range(len(logs) - 1)):
        found[k] = log_sum(found[k + 1 :] + logs[k + 1 :, k])
    return found - log_sum(found)
