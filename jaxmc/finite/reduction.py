"""Exact elimination of the states of a sparse chain that have few neighbours.

Each round removes states of which no two are adjacent, and reroutes the transitions through them. Rates are
kept as logs, so a chain that is a line, a ring, a band or a tree is solved whatever its range. What is left
of other chains goes to `iterative`.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy

from jaxmc.base.arrays import log
from jaxmc.finite.iterative import Remainder
from jaxmc.finite.sparse import origins

LEAST_PROGRESS = 0.02
"""A round must remove this share of the states."""

THIN_DEGREE, THIN_PATHS = 8, 150
"""Up to this mean degree, states on up to this many paths are tried: in a band, the paths merge."""


class Edges(NamedTuple):
    """Transitions, in order of origin."""

    origin: np.ndarray
    destination: np.ndarray
    log_rate: np.ndarray

    def where(self, mask: np.ndarray) -> "Edges":
        return Edges(*(values[mask] for values in self))


class Round(NamedTuple):
    """The states removed, the log of what left each, and their transitions in and out."""

    states: np.ndarray
    log_pivot: np.ndarray
    inward: Edges
    onward: Edges


class Reduction:
    """A sparse chain, factored. It ends on reaching `stop`, or is irreducible if that is None."""

    def __init__(self, matrix: Any, stop: np.ndarray | None = None) -> None:
        self.size = sink = matrix.shape[0]
        origin, destination = origins(matrix), matrix.indices
        moves, alive = origin != destination, np.ones(sink, bool)
        if stop is not None:
            moves, alive, destination = (
                moves & ~stop[origin],
                ~stop,
                np.where(stop[destination], sink, destination),
            )
        edges = Edges(origin[moves], destination[moves], np.log(matrix.data[moves]))
        del origin, destination, moves

        self.rounds: list[Round] = []
        rng, bold = np.random.default_rng(0), True
        while (chosen := _choose(edges, alive, rng, bold)).sum() > LEAST_PROGRESS * alive.sum():
            done, fewer = _remove(edges, chosen)
            if len(fewer.origin) > 1.05 * len(edges.origin):
                bold = False
            else:
                self.rounds.append(done)
                edges, alive = fewer, alive & ~chosen[:-1]

        self.left = np.flatnonzero(alive)
        log_leaving = _log_add(np.full(sink, -np.inf), edges.origin, edges.log_rate)
        self.log_leaving = np.where(log_leaving > -np.inf, log_leaving, 0)[self.left]
        number = np.cumsum(np.append(alive, True), dtype=np.int32) - 1
        origin, destination = number[edges.origin], number[edges.destination]
        chances, count = np.exp(edges.log_rate - log_leaving[edges.origin]), len(self.left)
        del edges
        inside = destination < count
        exits = np.bincount(origin[~inside], chances[~inside], count)
        first = np.searchsorted(origin[inside], np.arange(count + 1, dtype=np.int32)).astype(np.int32)
        jumps = scipy.sparse.csr_array((chances[inside], destination[inside], first), (count, count))
        del origin, destination, chances
        self.remainder = Remainder(jumps, exits, stop is not None)

    def accumulate(self, costs: np.ndarray) -> np.ndarray:
        """The expected sum of `costs`, which are not negative, over the states visited before the stop."""
        logs, totals = np.append(log(costs), -np.inf), np.full(self.size + 1, -np.inf)
        for states, log_pivot, inward, _ in self.rounds:
            logs[states] -= log_pivot
            _log_add(logs, inward.origin, inward.log_rate + logs[inward.destination])
        left = logs[self.left] - self.log_leaving
        if (top := left.max(initial=-np.inf)) > -np.inf:
            totals[self.left] = top + log(self.remainder.accumulate(np.exp(left - top)))
        for states, _, _, onward in reversed(self.rounds):
            totals[states] = logs[states]
            _log_add(totals, onward.origin, onward.log_rate + totals[onward.destination])
        with np.errstate(over="ignore"):
            return np.exp(totals[:-1])

    def log_masses(self) -> list[np.ndarray]:
        """The log stationary masses up to a constant, and the log of a bound on what underflow took."""
        results = []
        for log_flows in self.remainder.log_masses():
            logs = np.full(self.size, -np.inf)
            logs[self.left] = log_flows - self.log_leaving
            for states, log_pivot, inward, _ in reversed(self.rounds if (log_flows > -np.inf).any() else []):
                _log_add(logs, inward.destination, inward.log_rate + logs[inward.origin])
                logs[states] -= log_pivot
            results.append(logs)
        return results


def _choose(edges: Edges, alive: np.ndarray, rng: np.random.Generator, bold: bool) -> np.ndarray:
    """Cheap states, no two of them adjacent. The mask has a last entry for the sink."""
    outgoing, incoming = (np.bincount(ends, minlength=len(alive) + 1) for ends in edges[:2])
    thin = bold and len(edges.origin) <= THIN_DEGREE * alive.sum()
    cheap = (outgoing > 0) & (incoming * outgoing <= (THIN_PATHS if thin else incoming + outgoing))
    first, second = edges.where(cheap[edges.origin] & cheap[edges.destination])[:2]
    priority, chosen = incoming * outgoing + rng.random(len(cheap)), np.zeros_like(cheap)
    for _ in range(2):  # A second pass fills most of the gaps that the first leaves.
        winners = cheap.copy()
        winners[np.where(priority[first] < priority[second], second, first)] = False
        chosen |= winners
        cheap[second[winners[first]]] = cheap[first[winners[second]]] = cheap[winners] = False
        still = cheap[first] & cheap[second]
        first, second = first[still], second[still]
    return chosen


def _remove(edges: Edges, chosen: np.ndarray) -> tuple[Round, Edges]:
    leaves, enters = chosen[edges.origin], chosen[edges.destination]
    onward, inward = edges.where(leaves), edges.where(enters)
    log_pivot = _log_add(np.full(len(chosen), -np.inf), onward.origin, onward.log_rate)
    onward = onward._replace(log_rate=onward.log_rate - log_pivot[onward.origin])

    degree = np.bincount(onward.origin, minlength=len(chosen))
    paths = degree[inward.destination]
    entry = np.repeat(np.arange(len(paths)), paths)
    way_out = np.arange(len(entry)) + (np.cumsum(degree)[inward.destination] - np.cumsum(paths))[entry]
    through = Edges(
        inward.origin[entry], onward.destination[way_out], inward.log_rate[entry] + onward.log_rate[way_out]
    )
    parts = edges.where(~leaves & ~enters), through.where(through.origin != through.destination)
    states = np.flatnonzero(chosen)
    return Round(states, log_pivot[states], inward, onward), _merged(
        Edges(*map(np.concatenate, zip(*parts, strict=True)))
    )


def _merged(edges: Edges) -> Edges:
    keys = edges.origin.astype(np.int64) << 32 | edges.destination
    order = np.argsort(keys, kind="stable")
    first = np.flatnonzero(np.diff(keys[order], prepend=-1))
    log_rate = np.logaddexp.reduceat(edges.log_rate[order], first)
    return Edges(edges.origin[order[first]], edges.destination[order[first]], log_rate)


def _log_add(logs: np.ndarray, index: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """Add exp(terms) to exp(logs[index]), in place."""
    top = logs.copy()
    np.maximum.at(top, index, terms)
    touched = np.flatnonzero((np.bincount(index, minlength=len(logs)) > 0) & (top > -np.inf))
    added = np.bincount(index, np.exp(terms - np.where(top > -np.inf, top, 0)[index]), len(logs))[touched]
    logs[touched] = top[touched] + np.log(added + np.exp(logs[touched] - top[touched]))
    return logs
