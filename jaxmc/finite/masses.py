"""The stationary mass of each state of a dense chain within its closed class."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from jaxmc.core.arguments import is_traced
from jaxmc.core.module import Array
from jaxmc.finite import elimination
from jaxmc.finite.backend import checked, constant, divide, in_cache, log, log_sum, namespace, numerical, when
from jaxmc.finite.graph import Graph, ask

UNROLLED_STATES = 12
"""Up to this size, elimination is first tried as straight-line code, which is fastest under vmap."""


class _Arithmetic(NamedTuple):
    one: float
    plus: Callable[..., Any]
    times: Callable[..., Any]
    over: Callable[..., Any]
    total: Callable[..., Any]


# XLA fuses a written-out sum with its neighbours, and does not fuse a reduction.
_PLAIN = _Arithmetic(
    1.0, lambda a, b: a + b, lambda a, b: a * b, divide, lambda terms: sum(terms[1:], terms[0])
)
_LOGS = _Arithmetic(0.0, np.logaddexp, np.add, np.subtract, log_sum)


class Masses(NamedTuple):
    """Each state's mass within its closed class, its log, and whether there is only one such class."""

    mass: Array
    log_mass: Array
    unique: Array


def dense(matrix: Array, graph: Graph | Array, exact_logs: bool) -> Masses:
    """The masses. Unless `exact_logs`, those below about 1e-200 (1e-15 in float32) may be inexact."""
    if is_traced(matrix):
        return _masses(matrix, None, exact_logs=exact_logs)
    found = _masses(matrix, graph, exact_logs=exact_logs)
    if not np.isnan(found.log_mass).any():
        return found
    label, _, root = ask(Graph.classes, graph)
    logs = np.full(len(matrix), -np.inf)
    for members in (np.flatnonzero(label == k) for k in label[root]):
        part = _one_at_a_time(log(matrix[np.ix_(members, members)]), _LOGS)[0]
        logs[members] = part - log_sum(part)
    return Masses(np.exp(logs), logs, found.unique)


def spoiled(logs: Array, log_error: Array, exact_logs: bool) -> Array:
    """Whether errors of these sizes matter to masses with these logs."""
    limits = np.finfo(logs.dtype)
    negligible = -np.inf if exact_logs else logs.max() + 0.7 * np.log(limits.tiny)
    return ((log_error > logs + 0.75 * np.log(limits.eps)) & (log_error > negligible)).any()


def _masses(matrix: Array, graph: Graph | None, exact_logs: bool) -> Masses:
    general = partial(_in_pieces, graph=graph, exact_logs=exact_logs)
    return checked(_unrolled, general, matrix) if len(matrix) <= UNROLLED_STATES else general(matrix)


@numerical()
def _unrolled(matrix: Array) -> tuple[Masses, Array]:
    xp, (mass, pivots) = namespace(matrix), _one_at_a_time(matrix, _PLAIN)
    mass = divide(mass, _PLAIN.total(mass))
    least_flow = reduce(xp.minimum, pivots, 1.0) * reduce(xp.minimum, mass)
    return Masses(mass, xp.log(mass), xp.asarray(True)), least_flow > _least_flow(matrix)


@numerical("exact_logs")
def _in_pieces(matrix: Array, graph: Graph | None, exact_logs: bool) -> Masses:
    return in_cache(lambda each: _blocked(each, each > 0 if graph is None else graph, exact_logs))(matrix)


def _blocked(matrix: Array, graph: Graph | Array, exact_logs: bool) -> Masses:
    """Masses are the visits to each state between visits to the root of its class."""
    xp, (label, closed, root) = namespace(matrix), ask(Graph.classes, graph)
    order, unique = ask(Graph.drain, graph, root).order, root.sum() == 1
    packed = elimination.stopped(matrix, root, order)
    entering = xp.where(root, 1, elimination.average(matrix.T, root.astype(matrix.dtype)))
    entering = elimination.triangular(packed, entering[order], lower=False, transpose=True)
    label, closed = label[order], closed[order]
    # With one closed class, transient states join it: their mass is 0, but its derivative need not be.
    together = when(~unique, lambda: unique | (label[:, None] == label), lambda: xp.ones(matrix.shape, bool))

    def quick(packed: Array, entering: Array, closed: Array, together: Array) -> tuple[Any, Array]:
        visits = elimination.triangular(packed, entering, lower=True, transpose=True)
        totals = when(~together.all(), lambda: together @ visits, lambda: visits.sum() + 0 * visits)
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


def _one_at_a_time(matrix: Array, do: _Arithmetic) -> tuple[Array, list[Array]]:
    """Masses up to a factor, and the pivots, for a chain in which every state reaches the last."""
    xp = namespace(matrix)
    rows: list[Array] = []
    columns: list[Array] = []
    pivots = []
    for k in range(len(matrix) - 1):
        row, column = matrix[k, k + 1 :], matrix[k + 1 :, k]
        for back, (earlier_row, earlier_column) in enumerate(zip(rows[::-1], columns[::-1], strict=True)):
            row = do.plus(row, do.times(earlier_column[back], earlier_row[back + 1 :]))
            column = do.plus(column, do.times(earlier_column[back + 1 :], earlier_row[back]))
        rows.append(row)
        pivots.append(do.total(row))
        columns.append(do.over(column, pivots[-1]))
    mass = xp.full(1, do.one, matrix.dtype)
    for column in reversed(columns):
        mass = xp.concatenate([do.total(do.times(mass, column))[None], mass])
    return mass, pivots
