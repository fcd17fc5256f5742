"""The Jacobian of many means in many settings, as one covariance."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxmc.base.arrays import flatten_chains
from jaxmc.base.estimate import Estimate
from jaxmc.base.memory import check_fits
from jaxmc.base.module import PyTree
from jaxmc.core.posterior import Posterior
from jaxmc.core.target import Target
from jaxmc.functions.program import compiled
from jaxmc.functions.user_code import call
from jaxmc.gradients.expectation import as_rows, log_normaliser
from jaxmc.gradients.replicates import groups

SCORES_HELD = 2**24
"""About the most derivatives of the log density in memory at once."""


def posterior_sensitivity(target: Target, draws: PyTree, to: Any, at: PyTree, of: Any) -> Estimate:
    """`Result.sensitivity`."""
    if callable(to) != (at is not None):
        raise TypeError("Pass at= with a function to(position, settings), and only then.")
    if callable(to):
        term, at = to, jax.tree.map(lambda leaf: np.asarray(leaf, float), at)
    else:
        term, at = _settings(target, to, jax.tree.map(lambda leaf: leaf[0, 0], draws))
    return _covariance(draws if of is None else jax.vmap(jax.vmap(partial(call, of)))(draws), term, draws, at)


def _settings(target: Target, to: Any, position: PyTree) -> tuple[Callable[[PyTree, PyTree], Any], PyTree]:
    density, args = target.log_density, target.args
    if to in ("observations", "prior"):
        if not isinstance(density, Posterior):
            raise TypeError(
                f"For to={to!r}, log_density must be a jaxmc.Posterior, which keeps its terms apart."
            )

        def terms(x: PyTree) -> Any:
            if to == "prior":
                return call(density.log_prior, x)
            return density.inverse_temperature * call(density.log_likelihood, x, *args)

        return lambda x, weights: weights * terms(x), np.ones(jax.eval_shape(terms, position).shape)
    if to is not None and to not in range(len(args)):
        raise ValueError(
            f"to must be 'observations', 'prior', a function or an index into {len(args)} args, "
            f"but is {to!r}."
        )
    real = jax.tree.map(lambda leaf: leaf if np.asarray(leaf).dtype.kind == "f" else None, args)
    chosen = real if to is None else real[to]
    if not jax.tree.leaves(chosen):
        raise ValueError(
            "There is no real number among those args. Pass settings to sample as floats in args=."
        )

    def term(x: PyTree, settings: PyTree) -> Any:
        moved = settings if to is None else (*real[:to], settings, *real[to + 1 :])
        return density(x, *jax.tree.map(lambda old, new: old if new is None else new, args, moved))

    return term, chosen


def _covariance(
    values: PyTree, term: Callable[[PyTree, PyTree], Any], draws: PyTree, settings: PyTree
) -> Estimate:
    """How the mean of each of `values` moves with each of `settings`, in the layout of `jax.jacobian`.

    Args:
        values: Functions of the position at each of `draws`. Both are shaped (chain, draw, ...).
        term: `term(position, settings)` is the part of the log density that depends on the settings.
    """
    rows, values = as_rows(draws), as_rows(values)
    flat, unravel = ravel_pytree(settings)
    table = flatten_chains(values)
    table = table - table.mean(0, dtype=float)
    check_fits("This Jacobian", 48 * table.shape[1] * len(flat), "Choose fewer parameters with of=.")

    def total(position: PyTree, flat: jax.Array) -> jax.Array:
        return jnp.sum(call(term, position, unravel(flat)))

    some = jax.tree.map(lambda leaf: leaf[None, :: max(len(leaf) // 256, 1)], rows)
    # Nearly the mean score, which keeps the sums below small. This call also refuses a support that moves.
    centre = jax.grad(lambda flat: log_normaliser(total, some, (flat,)))(flat)
    scores = compiled(lambda block: jax.vmap(jax.grad(total, 1), (0, None))(block, flat) - centre[None])
    labels, block = groups(len(table)), max(SCORES_HELD // len(flat), 1)
    members = list(itertools.pairwise([0, *(np.flatnonzero(np.diff(labels)) + 1).tolist(), len(table)]))
    first = second = 0.0
    for begin, end in members:
        share: Any = 0.0
        for piece in (slice(k, min(k + block, end)) for k in range(begin, end, block)):
            share += table[piece].T @ np.asarray(scores(jax.tree.map(lambda x, k=piece: x[k], rows)), float)
        share *= len(members) / len(table)
        first, second = first + share / len(members), second + share**2 / len(members)

    def shaped(matrix: np.ndarray) -> PyTree:
        outer = jax.tree.map(lambda leaf: leaf[0], values)
        return jax.tree.map(lambda block: _split(block, settings, block.ndim - 1), _split(matrix, outer, 0))

    error = np.sqrt(np.maximum(second - first**2, 0) / (len(members) - 1))
    return Estimate(shaped(np.asarray(first)), shaped(error))


def _split(array: np.ndarray, like: PyTree, axis: int) -> PyTree:
    """Unflatten one axis into the structure and shapes of `like`."""
    leaves, structure = jax.tree.flatten(like)
    parts = np.split(array, np.cumsum([np.size(leaf) for leaf in leaves])[:-1], axis)
    shapes = [(*array.shape[:axis], *np.shape(leaf), *array.shape[axis + 1 :]) for leaf in leaves]
    parts = [part.reshape(shape)[()] for part, shape in zip(parts, shapes, strict=True)]
    return jax.tree.unflatten(structure, parts)
