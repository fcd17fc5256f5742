"""Reading a user's generator, and the discrete chains that stand in for it."""

from typing import Any

import numpy as np
import scipy

from jaxmc.base.arguments import is_traced, namespace
from jaxmc.base.arrays import constant
from jaxmc.base.module import Array
from jaxmc.finite import stochastic
from jaxmc.finite.backend import defined, divide
from jaxmc.finite.labels import Labels
from jaxmc.finite.sparse import Sparse, is_sparse, origins, with_data

SUM_ERROR = stochastic.MOST_TYPED_ERROR
"""How far a diagonal entry may be from minus the rest of its row, relatively. It covers rounded rates."""


def off_diagonal(name: str, matrix: Any, states: Any, is_generator: bool) -> tuple[Any, Labels, float]:
    """The rates between different states, dense or `Sparse`, their labels, and the rounding of their type.

    The diagonal of a generator is checked, and any other is ignored. Under a trace, bad rates are all NaN.
    """
    matrix, labels, rounding = stochastic.square(name, matrix, states, signed=True)
    diagonal, size = constant(matrix.diagonal()), len(labels)
    if is_sparse(matrix):
        rows, columns = origins(matrix), matrix.indices
        data = np.where(rows == columns, 0, matrix.data)
        rates = with_data(
            matrix, stochastic.not_negative(name, data, 0, lambda k: labels.listed([rows[k], columns[k]]))
        )
    else:
        rates = namespace(matrix).where(np.eye(size, dtype=bool), 0, matrix)
        rates = stochastic.not_negative(name, rates, 0, lambda k: labels.listed(divmod(k, size)))
    with np.errstate(over="ignore"):
        exits = constant(rates.sum(1))
    sound = (exits < np.inf) & ((abs(exits + diagonal) <= SUM_ERROR * exits) | (not is_generator))
    factor = defined(sound.all(), lambda: ValueError(_diagnosis(name, rates, diagonal, sound, labels)))
    return (
        Sparse(rates) if is_sparse(rates) else rates * factor if is_traced(rates) else rates,
        labels,
        rounding,
    )


def exit_rates(rates: Any) -> Array:
    """The rate at which each state is left."""
    return (rates.entries if isinstance(rates, Sparse) else rates).sum(-1)


def uniformised(rates: Any, exits: Array, clock: Array) -> Any:
    """The rows of the chain that steps at each tick of a `clock`: a rate for each state or one for all."""
    staying = 1 - divide(exits, clock)
    if isinstance(rates, Sparse):
        moves = with_data(
            rates.entries, rates.entries.data / np.broadcast_to(clock, exits.shape)[origins(rates.entries)]
        )
        return Sparse(moves + scipy.sparse.diags_array(staying))
    rows = divide(rates, namespace(clock).reshape(clock, (-1, 1)))
    if is_traced(rows):
        return rows + namespace(rows).diag(staying)
    np.fill_diagonal(rows, staying)
    return rows


def _diagnosis(name: str, rates: Any, diagonal: np.ndarray, sound: np.ndarray, labels: Labels) -> str:
    rates = rates if is_sparse(rates) else constant(rates)
    row, totals = int(sound.argmin()), rates.sum(1) + diagonal
    if rates.sum(1)[row] == np.inf:
        return f"The rates out of {labels.names[row]!r} overflow. Use a shorter unit of time."
    found = f"Row {labels.names[row]!r} of {name} sums to {totals[row]:.10g}, but each row must sum to 0. "
    if np.allclose(rates.sum(0), -diagonal, SUM_ERROR, 0):
        return found + "The columns do: use ContinuousChain(generator.T)."
    if np.allclose(totals, 1, SUM_ERROR):
        return found + "These look like the probabilities of a step: use MarkovChain."
    return found + "To have the diagonal filled in from the rates, use ContinuousChain.from_rates."
