"""Stationary distributions, and averages under them."""

from contextlib import nullcontext
from typing import Any

import numpy as np
import scipy

from jaxmc.base.arguments import is_traced, namespace
from jaxmc.base.arrays import constant, log_sum
from jaxmc.base.host import serial_blas
from jaxmc.base.module import Array
from jaxmc.finite import masses, traced_masses
from jaxmc.finite.backend import defined, dot
from jaxmc.finite.base import Chain
from jaxmc.finite.graph import Graph
from jaxmc.finite.iterative import beyond_range
from jaxmc.finite.masses import Masses
from jaxmc.finite.reduction import Reduction
from jaxmc.finite.sparse import Sparse, origins
from jaxmc.finite.stopping import Stopping

SMALL_CLASS = 200
"""A sparse chain's closed class of up to this size is solved faster as a dense one."""

RESCUED_CLASS = 3000
"""Up to this size, a class whose sparse solution underflows is solved again as a dense one."""

SERIAL_STATES = range(64, 800)
"""Dense chains of these sizes are solved on one thread. SciPy's BLAS threads would save a few milliseconds,
and then spin for a tenth of a second against NumPy's, which the next matrix product uses."""


def stationary(chain: Chain, *, log: bool = False) -> Array:
    """The distribution that time leaves unchanged, accurate in every component.

    It is an error if there are several. `log=True` gives log masses, which do not underflow.
    """
    found = class_masses(chain, exact_logs=log)

    def error() -> Exception:
        roots = chain._labels.listed(np.flatnonzero(chain._classes.root))
        return ValueError(
            f"The stationary distribution is not unique: the chain has {len(roots):,} closed classes, "
            f"such as those of {roots[0]!r} and {roots[1]!r}. Use stationary_all for one for each."
        )

    return chain._answer(found.log_mass if log else found.mass, defined(constant(found.unique), error))


def stationary_all(chain: Chain, *, log: bool = False) -> Any:
    """One stationary distribution for each closed class, in the order of `closed_classes`.

    For a sparse chain of over 1,000 closed classes, the result is a CSR array of their members.
    """
    label, closed, root = chain._known_classes(
        "stationary_all", "If there is one distribution, use stationary."
    )
    found = class_masses(chain, exact_logs=log)
    values, classes = found.log_mass if log else found.mass, np.sort(label[root])
    if isinstance(chain._rows, Sparse) and len(classes) > 1000:
        places = np.searchsorted(classes, label[closed]), np.flatnonzero(closed)
        return scipy.sparse.csr_array((values[closed], places), (len(classes), len(label)))
    return namespace(values).where(
        (classes[:, None] == label) | (len(classes) == 1), values, -np.inf if log else 0
    )


def entropy_rate(chain: Chain) -> Array:
    """The stationary entropy of a step, in nats."""
    rows, law = chain._rows, stationary(chain)
    if not isinstance(rows, Sparse):
        xp = namespace(rows)
        moves = xp.where(np.eye(len(rows), dtype=bool), 0, rows)
        return dot(law, _surprise(moves).sum(1) + _surprise_of_staying(rows.diagonal(), moves.sum(1)))
    origin, destination = origins(rows.entries), rows.entries.indices
    moving = origin != destination
    origin, destination, stored = origin[moving], destination[moving], rows.entries.data[moving]
    leave, land = (np.zeros(len(rows)),) * 2 if rows.leave is None else (rows.leave, rows.land)
    jumps = leave[origin] * land[destination]
    terms = np.bincount(origin, _surprise(stored + jumps) - _surprise(jumps), len(rows))
    terms = terms + _surprise(leave) + leave * _surprise(land).sum() - _surprise(leave * land)
    leaving = np.bincount(origin, stored, len(rows)) + leave * (1 - land)
    return law @ (terms + _surprise_of_staying(rows.diagonal(), leaving))


def asymptotic_variance(chain: Chain, values: Any) -> Array:
    """The limit of t times the variance of the mean of `values` over t steps.

    `values` has a number for each state, as a vector or a mapping.
    """
    law, values = stationary(chain), chain._labels.values("values", values)
    xp = namespace(law, values)
    defined(xp.isfinite(constant(values)).all(), lambda: ValueError("values must be finite."))
    centred = values - dot(law, values)
    ahead = Stopping(chain, np.arange(len(law)) == constant(law).argmax()).accumulate_signed(centred)
    return xp.maximum(dot(law, centred * (2 * (ahead - dot(law, ahead)) - centred)), 0)


def class_masses(chain: Chain, exact_logs: bool) -> Masses:
    """Each state's mass within its closed class."""

    def compute() -> Masses:
        if isinstance(chain._rows, Sparse):
            return _sparse_masses(chain, exact_logs)
        if is_traced(chain._rows):
            given, totals = chain._given
            return traced_masses.dense(given, totals, exact_logs)
        with serial_blas() if chain.num_states in SERIAL_STATES else nullcontext():
            return masses.dense(chain._dense("stationary", 4), chain._graph, exact_logs)

    return chain._once(("masses", exact_logs), compute)


def _sparse_masses(chain: Chain, exact_logs: bool) -> Masses:
    label, closed = chain._graph.components
    matrix, size = chain._rows.with_hub, chain.num_states
    logs, counts = np.where(closed, 0.0, -np.inf), np.bincount(label)
    members, ends = np.argsort(label, kind="stable"), np.cumsum(counts)
    with serial_blas():
        for k in np.unique(label[closed & (counts[label] > 1)]):
            states = members[ends[k] - counts[k] : ends[k]]
            found = _log_masses(matrix if len(counts) == 1 else matrix[states][:, states], exact_logs)
            logs[states] = found - log_sum(found[states < size])
    return Masses(np.exp(logs[:size]), logs[:size], chain._classes.root.sum() == 1)


def _log_masses(matrix: Any, exact_logs: bool) -> np.ndarray:
    """Of an irreducible CSR array, up to a constant."""
    if matrix.shape[0] > SMALL_CLASS:
        try:
            logs, log_error = Reduction(matrix).log_masses()
            if masses.spoiled(logs, log_error, exact_logs):
                raise beyond_range()
            return logs
        except ArithmeticError:
            if matrix.shape[0] > RESCUED_CLASS:
                raise
    matrix = matrix.toarray()
    return masses.dense(matrix, Graph(matrix > 0), exact_logs).log_mass


def _surprise(chances: Array) -> Array:
    xp = namespace(chances)
    return -chances * xp.log(xp.where(chances > 0, chances, 1))


def _surprise_of_staying(staying: Array, leaving: Array) -> Array:
    """A probability of 1 - 1e-20 is stored as 1, so a large one is found from the rest of its row."""
    xp, rare = namespace(staying), leaving < 0.5
    return xp.where(rare, -staying * xp.log1p(-xp.where(rare, leaving, 0)), _surprise(staying))
