"""Reading a user's matrix or distribution, and making its rows sum to one exactly."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from jaxmc.base.arguments import is_traced, namespace
from jaxmc.base.arrays import constant
from jaxmc.base.module import Array
from jaxmc.finite import tables
from jaxmc.finite.backend import BLOCK_ENTRIES, defined, dot, each_block, when
from jaxmc.finite.labels import Labels, unmasked
from jaxmc.finite.sparse import Sparse, is_sparse, origins, with_data

SUM_ERROR = 1e-5
"""How far any row's sum may be from 1. It covers float32."""

ROUNDINGS = 8
"""An entry may be this many rounding errors below 0, as 1 - p - q can be."""

TYPED_ERROR, MOST_TYPED_ERROR = 5e-4, 5e-3
"""The same for a row typed with three to five decimals: for each entry, and for the row."""


def square(name: str, matrix: Any, states: Any, signed: bool = False) -> tuple[Any, Labels, float]:
    """A square array or CSR array, its labels, and the rounding error of its type.

    Unless it is `signed`, its entries must be finite and not negative.
    """
    if tables.is_labelled(matrix):
        matrix, states = tables.aligned(name, matrix, states)
    if is_traced(matrix):
        matrix = jnp.asarray(matrix)
    elif not is_sparse(matrix):
        try:
            matrix = unmasked(matrix)
            matrix = matrix.astype(float) if matrix.dtype == object else matrix
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} must be a square table of numbers, in rows of equal length.") from error
    if not any(jnp.issubdtype(matrix.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_)):
        raise TypeError(f"{name} must hold real numbers, but has dtype {matrix.dtype}.")
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or not matrix.shape[0]:
        hint = " For a batch of chains, use jax.vmap." if matrix.ndim > 2 else ""
        raise ValueError(f"{name} must be square and not empty, but has shape {matrix.shape}.{hint}")
    size = matrix.shape[0]
    labels = labels_for(name, states, size)
    rounding = float(jnp.finfo(matrix.dtype if jnp.issubdtype(matrix.dtype, jnp.floating) else float).eps)
    if is_sparse(matrix):
        if matrix.format == "coo":  # SciPy would add up repeated entries in their own type, which can wrap.
            matrix = scipy.sparse.coo_array((matrix.data.astype(float), matrix.coords), matrix.shape)
        matrix = scipy.sparse.csr_array(matrix.tocsr(), dtype=float, copy=True)
        matrix.sum_duplicates()
        if signed:
            return matrix, labels, rounding
        rows, columns = origins(matrix), matrix.indices
        data = not_negative(name, matrix.data, rounding, lambda k: labels.listed([rows[k], columns[k]]))
        return with_data(matrix, data), labels, rounding
    if is_traced(matrix):  # The signs are checked with the sums.
        return matrix.astype(jnp.result_type(matrix, 0.0, jnp.float32)), labels, rounding
    matrix = matrix.astype(float, copy=False)
    if signed:
        return matrix, labels, rounding
    return not_negative(name, matrix, rounding, lambda k: labels.listed(divmod(k, size))), labels, rounding


def labels_for(name: str, states: Any, size: int) -> Labels:
    """The labels of a matrix of this size."""
    labels = states if isinstance(states, Labels) else Labels(range(size) if states is None else states)
    if len(labels) != size:
        raise ValueError(f"states has {len(labels)} labels, but {name} has {size} rows.")
    return labels


def in_one_pass(matrix: Any) -> np.ndarray | None:
    """A chain's rows, from a large float64 array with nothing wrong. Otherwise None."""
    if type(matrix) is not np.ndarray or matrix.dtype != float or matrix.shape != matrix.shape[:1] * 2:
        return None
    if matrix.size <= BLOCK_ENTRIES or not matrix.flags.c_contiguous:
        return None
    rows = np.empty_like(matrix)

    def scale(some: slice) -> bool:
        least, totals = matrix[some].min(), np.einsum("ij->i", matrix[some])
        np.divide(matrix[some], totals[:, None], out=rows[some])
        return least >= 0 and abs(totals - 1).max() <= SUM_ERROR

    return rows if all(each_block(scale, matrix)) else None


def stochastic(matrix: Any, labels: Labels) -> Any:
    """A matrix from `square`, as a chain's rows. Under a trace it is all NaN if a row is wrong."""
    return rescaled(matrix, row_sums(matrix, labels))


def row_sums(matrix: Any, labels: Labels) -> Array:
    """Those of a matrix from `square`, which must be 1 but for rounding. Under a trace, NaN if one is not."""
    totals = matrix.sum(1)
    known, known_totals = (matrix, totals) if is_sparse(matrix) else (constant(matrix), constant(totals))
    sound = _sums_to_one(known, known_totals)
    if not is_traced(sound):
        defined(sound, lambda: ValueError(_diagnosis(known, known_totals, sound, labels)))
    return totals * _sign_checked(known, sound) if is_traced(matrix) else totals


def scaled(matrix: Any, totals: Array) -> Any:
    """A chain's rows, from a matrix and its row sums."""
    if is_traced(matrix):
        totals = totals * _sign_checked(constant(matrix), abs(constant(totals)) < np.inf)
    return rescaled(matrix, totals)


def rescaled(matrix: Any, totals: Array) -> Any:
    """The same, where both have been checked."""
    if is_sparse(matrix):
        return Sparse(with_data(matrix, matrix.data / totals[origins(matrix)]))
    if is_traced(matrix):
        matrix = matrix - jnp.minimum(jax.lax.stop_gradient(matrix), 0)
    return matrix / totals[..., None]


def _sign_checked(matrix: Array, sound: Array) -> Array:
    """A factor from `defined`, for a traced matrix: whether all rows are `sound` and no entry is negative."""
    sound = sound & (matrix.min(1) >= -ROUNDINGS * jnp.finfo(matrix.dtype).eps)
    return defined(sound.all(), lambda: ValueError("The matrix must be finite and not negative."))


def compose(first: Array, second: Array) -> Array:
    """One after the other. Rows are rescaled, since squaring would double their rounding error each time."""
    product = dot(first, second)
    product /= product.sum(-1, keepdims=True)
    return product


def distribution(name: str, value: Any, labels: Labels) -> Array:
    """A probability vector, from a state, a vector, or a mapping from labels to probabilities."""
    if labels.is_one(value):
        value = labels.mask(name, value)
    return probabilities(name, labels.values(name, value, missing=0.0), labels)


def probabilities(name: str, vector: Array, labels: Labels) -> Array:
    """Vectors on the last axis that sum to one but for rounding, made exact."""
    rounding = float(np.finfo(np.float32).eps)
    vector = not_negative(name, vector, rounding, lambda k: labels.listed([k % len(labels)]))
    totals = vector.sum(-1, keepdims=True)
    known = constant(totals).ravel()
    sound = _sums_to_one(constant(vector).reshape(len(known), -1), known)

    def error() -> Exception:
        return ValueError(
            f"{name} must hold probabilities that sum to 1, but sums to {known[sound.argmin()]:.10g}."
        )

    return vector / totals * defined(sound.all(), error)


def not_negative(name: str, values: Array, rounding: float, place: Callable[[int], list[Any]]) -> Array:
    """`values`, with 0 for those that are negative by rounding."""
    known, least = constant(values), -ROUNDINGS * rounding
    if is_traced(known):
        return values - jnp.where(known < least, jnp.nan, jnp.minimum(known, 0))
    lowest = known.min(initial=0)
    if not (lowest >= least and known.max(initial=0) < np.inf):
        index = int(np.argmin(np.isfinite(known) & (known >= least)))
        raise ValueError(f"{name}{place(index)} is {known.flat[index]}, but must be finite and not negative.")
    return values if lowest == 0 else values - np.minimum(known, 0)


def _sums_to_one(rows: Any, totals: Array) -> Array:
    xp, error = namespace(totals), abs(totals - 1)

    def typed() -> Array:
        digits = (rows.data if is_sparse(rows) else rows) * 1e5
        long = abs(digits - xp.round(digits)) > 2e-7 * digits  # float32 keeps a typed decimal this closely.
        each = xp.where(long, -np.inf, TYPED_ERROR * (digits > 0))  # One long entry forfeits the allowance.
        allowed = (with_data(rows, each) if is_sparse(rows) else each).sum(1)
        return error <= SUM_ERROR + xp.clip(allowed, 0, MOST_TYPED_ERROR)

    return when((error > SUM_ERROR).any(), typed, lambda: error <= SUM_ERROR)


def _diagnosis(matrix: Any, totals: np.ndarray, sound: np.ndarray, labels: Labels) -> str:
    row = int(sound.argmin())
    found = f"Row {labels.names[row]!r} of matrix sums to {totals[row]:.10g}, but each row must sum to 1. "
    values = matrix.data if is_sparse(matrix) else matrix
    if _sums_to_one(scipy.sparse.csr_array(matrix.T) if is_sparse(matrix) else matrix.T, matrix.sum(0)).all():
        return found + "The columns do: use MarkovChain(matrix.T)."
    if np.allclose(totals, 100, rtol=MOST_TYPED_ERROR):
        return found + "These look like percentages: use MarkovChain.from_weights(matrix)."
    if totals[row] == 0:
        return found + "That state is a dead end: use MarkovChain.from_weights(matrix, dead_ends=...)."
    if (values % 1 == 0).all():
        return found + "These look like counts: use MarkovChain.from_weights(matrix)."
    return found + "Correct the row, or scale every row with MarkovChain.from_weights(matrix)."
