"""The stationary mass of each state of a dense chain within its closed class, on the host."""

from typing import NamedTuple

import numpy as np

from jaxmc.base.arrays import log, log_sum
from jaxmc.base.module import Array
from jaxmc.finite import elimination
from jaxmc.finite.graph import Graph


class Masses(NamedTuple):
    """Each state's mass within its closed class, its log, and whether there is only one such class."""

    mass: Array
    log_mass: Array
    unique: Array


@np.errstate(all="ignore")
def dense(matrix: np.ndarray, graph: Graph, exact_logs: bool) -> Masses:
    """The masses. Unless `exact_logs`, those below about 1e-200 may be inexact.

    They are the visits to each state between visits to the root of its class.
    """
    label, closed, root = graph.classes()
    order, unique = graph.drain(root).order, root.sum() == 1
    packed, back = elimination.stopped(matrix, root, order), np.argsort(order)
    entering = np.where(root, 1, matrix[root].sum(0))
    entering = elimination.triangular(packed, entering[order], lower=False, transpose=True)
    visits = elimination.triangular(packed, entering, lower=True, transpose=True)
    totals = np.bincount(label[order], visits)[label]
    sound = ~closed[order] | (visits * packed.diagonal() > elimination.least_flow(packed) * visits.max())
    if sound.all() and np.isfinite(totals).all():
        mass = visits[back] / np.where(closed, totals, 1)
        return Masses(mass, np.log(mass), unique)

    logs, error = (values[back] for values in _log_visits(packed, entering, closed[order]))
    for members in (np.flatnonzero(label == k) for k in label[root]):
        total = log_sum(logs[members])
        logs[members] -= total
        if not np.isfinite(total) or spoiled(logs[members], error[members] - total, exact_logs):
            logs[members] = _in_logs(log(matrix[np.ix_(members, members)]))
    return Masses(np.exp(logs), logs, unique)


def spoiled(logs: Array, log_error: Array, exact_logs: bool) -> Array:
    """Whether errors of these sizes matter to masses with these logs."""
    limits = np.finfo(logs.dtype)
    negligible = -np.inf if exact_logs else logs.max() + 0.7 * np.log(limits.tiny)
    return ((log_error > logs + 0.75 * np.log(limits.eps)) & (log_error > negligible)).any()


def _log_visits(
    packed: np.ndarray, entering: np.ndarray, closed: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The last substitution in logs, and the log of a bound on what underflow in the factors took from it."""
    lower, tiny = packed.T[::-1, ::-1], np.finfo(float).tiny
    logs = elimination.log_substitute(lower, log(entering[::-1]))
    # A product can only have underflowed if a factor was small.
    small = any(((values != 0) & (abs(values) < tiny**0.5)).any() for values in (packed, entering))
    lost = np.log(tiny * len(logs)) + np.maximum.accumulate(logs)
    return logs[::-1], elimination.log_substitute(lower, np.where(small & closed[::-1], lost, -np.inf))[::-1]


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
