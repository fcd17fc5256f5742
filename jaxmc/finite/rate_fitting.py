"""Estimating rates: from the times of events, and from states that were seen only now and then."""

import math
from typing import Any, NamedTuple

import numpy as np
import scipy

from jaxmc.base.host import serial_blas
from jaxmc.base.memory import check_fits
from jaxmc.finite.encoding import GAP
from jaxmc.finite.exponential import DEGREE, REACH
from jaxmc.finite.labels import Labels
from jaxmc.finite.sequences import Observations

FLOOR = 1e-12
"""The least rate tried, as a share of its first guess. At 0 an observed change could become impossible."""

MOST_JUMPS = 1e4
"""The most jumps tried in the shortest interval. Long before that, the data cannot tell rates apart."""

FLAT = 1e-4
"""If twice the rates cost less log likelihood than this, the data put no limit on them."""


class Intervals(NamedTuple):
    """Pairs of successive observations, and the time between them."""

    origin: np.ndarray
    destination: np.ndarray
    span: np.ndarray


def intervals(seen: Observations, unit: str | None) -> Intervals:
    """Those that touch no gap. A last time of inf, as `simulate` gives for a state never left, is a gap."""
    if seen.times is None:
        raise TypeError("Give the time of each observation: times=, or for a table the column time=.")
    dated, usable = seen.times.dtype.kind in "Mm", seen.paired(1)
    if dated != (unit is not None):
        raise ValueError(
            "unit is needed if the times are dates or durations, and only then: such as 'D' or 'h'."
        )
    if not dated:
        usable &= seen.times[1:] != np.inf
    part = slice(None) if usable.all() else usable
    before, after = seen.times[:-1][part], seen.times[1:][part]
    if not len(before):
        raise ValueError("No sequence has two successive observations, so there is no transition to count.")
    if (backwards := after < before).any():
        raise ValueError(f"Times must not fall, but {after[backwards][0]} follows {before[backwards][0]}.")
    if dated:
        span = (after - before) / np.array(1, f"timedelta64[{unit}]").astype("timedelta64[us]")
    else:
        span = after - before if before.dtype.itemsize == 8 else after.astype(float) - before
    if not np.isfinite(span).all():
        raise ValueError("Times must be finite.")
    return Intervals(seen.codes[:-1][part], seen.codes[1:][part], span)


def from_events(seen: Observations, unit: str | None) -> Any:
    """A CSR array of the jumps from each state to each other, over the time spent in the first."""
    size, (origin, destination, span) = len(seen.labels), intervals(seen, unit)
    counts = seen.tally(origin, destination)
    counts = counts - scipy.sparse.diags_array(counts.diagonal())
    spent = np.bincount(origin, span, size)
    if (instant := (spent == 0) & (counts.sum(1) > 0)).any():
        raise ValueError(
            f"State {seen.labels.names[instant.argmax()]!r} is always left at the time it is entered, so its "
            "rates are infinite. Give finer times, or drop those events."
        )
    return scipy.sparse.diags_array(1 / np.where(spent > 0, spent, 1)) @ counts


def from_panel(seen: Observations, unit: str | None, allowed: np.ndarray | None) -> np.ndarray:
    """The rates of greatest likelihood (Kalbfleisch and Lawless, 1985), by L-BFGS on exact gradients."""
    panel = Panel(seen, unit)
    changes = panel.changes > 0
    allowed = (changes.any(1, keepdims=True) if allowed is None else allowed) & ~np.eye(
        len(changes), dtype=bool
    )
    reachable = np.isfinite(scipy.sparse.csgraph.shortest_path(allowed, unweighted=True))
    if (changes & ~reachable).any():
        here, there = seen.labels.listed(np.argwhere(changes & ~reachable)[0])
        raise ValueError(f"The data lead from {here!r} to {there!r}, but the allowed transitions do not.")
    rates = np.zeros(allowed.shape)
    if not changes.any():
        return rates
    # As if every jump had been seen: the first guess, and its standard error as the unit of the search.
    spent = np.maximum(panel.spent, panel.spans.mean())[:, None]
    crude = panel.changes + 0.1 * np.maximum(panel.changes.sum(1, keepdims=True), 1) / len(rates)
    guess, scale = (crude / spent)[allowed], (np.sqrt(crude) / spent)[allowed]

    def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
        rates[allowed] = point * scale
        value, slope = panel.log_likelihood(rates, gradient=True)
        return -value, -slope[allowed] * scale

    bounds = scipy.optimize.Bounds(FLOOR * guess / scale, MOST_JUMPS / panel.spans.min() / scale)
    with serial_blas():
        options = {"ftol": 0, "gtol": 1e-9, "maxcor": 30, "maxiter": 5000}
        best = scipy.optimize.minimize(
            loss, guess / scale, jac=True, method="L-BFGS-B", bounds=bounds, options=options
        )
        rates[allowed] = np.where(best.x <= bounds.lb, 0, best.x * scale)
        _check_bounded(panel, rates, seen.labels)
    if best.status == 1:
        raise ArithmeticError("The fit did not converge. Name the possible transitions with allowed=.")
    return rates


class Panel:
    """The likelihood of states seen at some times. Intervals of one length from one state share their work.

    Each interval is a remainder, taken by a series, and a whole number of short steps, taken by its binary
    digits. So the cost is the logarithm of the rates, and no eigenvectors are needed, which may not exist.
    """

    def __init__(self, seen: Observations, unit: str | None) -> None:
        size, (origin, destination, span) = len(seen.labels), intervals(seen.where(seen.codes != GAP), unit)
        if (clash := (span == 0) & (origin != destination)).any():
            both = seen.labels.listed([origin[clash][0], destination[clash][0]])
            raise ValueError(f"One sequence is in both of {both} at the same time. Is subject= missing?")
        origin, destination, span = (part[span > 0] for part in (origin, destination, span))
        if not len(span):
            raise ValueError("No time passes between the observations.")
        self.spent = np.bincount(origin, span, size)
        self.changes = seen.tally(origin, destination).toarray() * ~np.eye(size, dtype=bool)
        spans, which = np.unique(span, return_inverse=True)
        kinds, which = np.unique(origin * np.int64(len(spans)) + which, return_inverse=True)
        check_fits(
            "This panel", 400 * size * (len(kinds) + size), "Round the times, so that intervals repeat."
        )
        self.spans, self.firsts = (
            spans[kinds % len(spans)],
            np.searchsorted(kinds, len(spans) * np.arange(size + 1)),
        )
        self.cells, self.counts = np.unique(which * size + destination, return_counts=True)

    def log_likelihood(self, rates: np.ndarray, gradient: bool = False) -> tuple[float, Any]:
        """Of rates with a zero diagonal, and on request its derivative in each."""
        size, exits = len(rates), rates.sum(1)
        clock = max(exits.max(), 1 / self.spans.max())
        step = rates / clock + np.diag(1 - exits / clock)
        powers = [np.eye(size)]
        for _ in range(DEGREE):
            powers.append(powers[-1] @ step)
        series = (
            np.array(powers) / np.array([float(math.factorial(k)) for k in range(DEGREE + 1)])[:, None, None]
        )
        whole, part = np.divmod(np.append(clock * self.spans, 0), REACH)
        part[-1] = REACH
        weights = np.vander(part, DEGREE + 1, True) * np.exp(-part)[:, None]
        blocks = list(map(slice, self.firsts[:-1], self.firsts[1:]))
        laws = np.concatenate([weights[block] @ series[:, state] for state, block in enumerate(blocks)])
        square, tape = np.tensordot(weights[-1], series, 1), []
        while whole.any():
            whole, odd = np.divmod(whole, 2)
            odd = np.flatnonzero(odd)
            tape.append((odd, laws[odd], square))
            laws[odd], square = tape[-1][1] @ square, square @ square
        chances = np.maximum(laws.flat[self.cells], np.finfo(float).tiny ** 0.5)
        value = float(self.counts @ np.log(chances))
        if not gradient:
            return value, None

        # The same steps backwards, each with the derivative in its result.
        d_laws, d_square = np.zeros_like(laws), np.zeros_like(step)
        d_laws.flat[self.cells] = self.counts / chances
        for odd, before, square in reversed(tape):
            after = d_laws[odd]
            d_square = d_square @ square.T + square.T @ d_square + before.T @ after
            d_laws[odd] = after @ square.T
        d_series = np.stack([weights[block].T @ d_laws[block] for block in blocks], 1)
        d_series += weights[-1][:, None, None] * d_square
        d_power, d_step = np.zeros_like(step), np.zeros_like(step)
        for k in range(DEGREE, 0, -1):
            d_power = d_power @ step.T + d_series[k] / math.factorial(k)
            d_step += powers[k - 1].T @ d_power
        return value, (d_step - d_step.diagonal()[:, None]) / clock


def _check_bounded(panel: Panel, rates: np.ndarray, labels: Labels) -> None:
    """Refuse a fit in which the states that are left between any two observations could as well be faster."""
    exits = rates.sum(1)
    fast = exits * panel.spans.min() > 3
    if not fast.any():
        return
    best = panel.log_likelihood(rates)[0]
    for among in fast, exits == exits.max():
        if panel.log_likelihood(rates * (1 + among[:, None]))[0] > best - FLAT:
            raise ValueError(
                f"The data put no limit on the rates out of {labels.listed(np.flatnonzero(among)[:8])}: they "
                "change faster than they are observed. Merge those states, or use MarkovChain.fit."
            )
