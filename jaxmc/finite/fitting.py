"""Estimating a chain from observed sequences."""

import warnings
from typing import Any, Literal, NamedTuple, Unpack

import jax
import numpy as np
import scipy

from jaxmc.base import arguments
from jaxmc.base.host import serial_blas
from jaxmc.base.memory import check_fits
from jaxmc.finite import stochastic, tables
from jaxmc.finite.base import AnyChain
from jaxmc.finite.graph import Graph
from jaxmc.finite.labels import Labels, unmasked
from jaxmc.finite.reversible import best_flows, fill_draws, log_gamma
from jaxmc.finite.sequences import Layout, observe
from jaxmc.finite.sources import DeadEnds, dead_end_error, dense_if_small, from_weights
from jaxmc.finite.sparse import Sparse, check_dense, is_sparse, origins

type Connected = Literal["largest"] | None


class Evidence(NamedTuple):
    """A CSR array of counts with any prior added, their states, and the states that were left out."""

    counts: Any
    labels: Labels
    left_out: tuple[Any, ...]


def fit(
    cls: type[AnyChain],
    sequences: Any,
    states: Any = None,
    *,
    lag: int = 1,
    reversible: bool = False,
    connected: Connected = None,
    prior: Any = 0.0,
    dead_ends: DeadEnds = None,
    sparse: bool | None = None,
    **layout: Unpack[Layout],
) -> AnyChain:
    """The maximum likelihood chain. Pairs of observations that touch a gap are left out.

    Args:
        sequences: A sequence of labels; a list or dictionary of sequences of any lengths; a pandas table
            with a row for each subject; or the groups of a column, as in `table.groupby("id").state`.
        states: The labels in order. By default, those seen, sorted if they are all strings or all numbers.
        lag: The observations that one step of the chain spans. The chain keeps it as its `lag`, and reports
            times as numbers of observations.
        reversible: Fit among the chains in detailed balance.
        connected: "largest" keeps only the largest set of states that the data lead to and from each other.
            A warning and the chain's `left_out` name the rest.
        prior: A count added to every transition, or a matrix of them. A table goes by its labels.
        dead_ends: What a state that is never left does: "stay" or "teleport". By default it is an error.
        sparse: Whether the chain is sparse. By default it is above 1,000 states.
        layout: `missing=` is a code for a gap, besides None, NaN, NA and masked entries. For a table with a
            row for each observation, `state=`, `subject=` and `time=` name its columns.

    Example:
        >>> jaxmc.MarkovChain.fit([0, 0, 1, -1, 1, 0], missing=-1).matrix.tolist()
        [[0.5, 0.5], [1.0, 0.0]]
    """
    counts, labels, left_out = _evidence(sequences, states, lag, 1, connected, prior, dead_ends, layout)
    weights = best_flows(counts, labels) if reversible else counts
    chain = from_weights(cls, dense_if_small(weights, sparse), labels, dead_ends=dead_ends)
    return chain._with(chain._stored, _lag=int(lag), _left_out=left_out)


def posterior(
    cls: type[AnyChain],
    sequences: Any,
    states: Any = None,
    *,
    key: jax.Array,
    num_draws: int = 1000,
    lag: int = 1,
    reversible: bool = False,
    connected: Connected = None,
    prior: Any = 0.0,
    dead_ends: DeadEnds = None,
    **layout: Unpack[Layout],
) -> AnyChain:
    """A batch of chains from the posterior, to be mapped over with `jax.vmap`.

    The arguments are those of `fit`. Rows are independent and Dirichlet. If `reversible`, the posterior is
    that of Trendelkamp-Schroer, Wu, Paul and Noé (2015), "Estimation and uncertainty of reversible Markov
    models". With a `prior` of 0, a transition that was never seen is impossible in every draw, unless the
    chain is reversible and it was seen backwards. Counts are divided by `lag`, since overlapping windows
    repeat the same evidence.

    Example:
        >>> chains = jaxmc.MarkovChain.posterior("abcbaabcca", key=jax.random.key(0), reversible=True)
        >>> chains.matrix.shape
        (1000, 3, 3)
    """
    rng, num_draws = arguments.generator(key), arguments.count("num_draws", num_draws)
    counts, labels, left_out = _evidence(sequences, states, lag, lag, connected, prior, dead_ends, layout)
    check_fits("These draws", 40 * num_draws * len(labels) ** 2, "Ask for fewer.")
    table = counts.toarray()
    chain = from_weights(cls, table, labels, dead_ends=dead_ends)
    draws = np.tile(chain.matrix, (num_draws, 1, 1))
    if reversible:
        with serial_blas():
            fill_draws(draws, counts, labels, rng)
    else:
        for row in np.flatnonzero(table.any(1)):
            possible = slice(None) if table[row].all() else table[row] > 0
            draws[:, row, possible] = _dirichlet(table[row, possible], num_draws, rng)
    return chain._with(draws, _lag=int(lag), _left_out=left_out)


def _evidence(
    sequences: Any,
    states: Any,
    lag: int,
    overlap: int,
    connected: Connected,
    prior: Any,
    dead_ends: DeadEnds,
    layout: Layout,
) -> Evidence:
    if connected not in ("largest", None):
        raise ValueError(f"connected must be 'largest' or None, but is {connected!r}.")
    seen = observe(sequences, states, **layout)
    observed, labels, left_out = seen.counts(lag), seen.labels, []
    counts = _with_prior(observed if overlap == 1 else observed / overlap, prior, labels)
    if connected and not (kept := _largest_class(observed)).all():
        left_out = labels.listed(np.flatnonzero(~kept))
        warnings.warn(
            f"The fit leaves out {len(left_out):,} of {len(kept):,} states, {left_out[:8]}"
            f"{' and more' * (len(left_out) > 8)}, with "
            f"{observed.sum() - observed[kept][:, kept].sum():,.0f} of {observed.sum():,.0f} transitions. "
            "The chain's left_out lists them.",
            stacklevel=3,
        )
        counts, labels = counts[kept][:, kept], Labels(labels.listed(np.flatnonzero(kept)))
    if dead_ends is None and (dead := np.diff(counts.indptr) == 0).any():
        raise dead_end_error(
            labels, dead, " Or leave it out with connected='largest', or give a prior above 0."
        )
    return Evidence(counts, labels, tuple(left_out))


def _largest_class(counts: Any) -> np.ndarray:
    """The communicating class with the most states, and among those the most transitions."""
    label, origin = Graph(Sparse(counts)).classes().label, origins(counts)
    sizes = np.bincount(label)
    within = np.bincount(label[origin], counts.data * (label[origin] == label[counts.indices]), len(sizes))
    if not within.any():
        raise ValueError("The data never return to any state, so no set of states is connected.")
    return label == np.lexsort((-within, -sizes))[0]


def _dirichlet(counts: np.ndarray, num_draws: int, rng: np.random.Generator) -> np.ndarray:
    if counts.max() >= 1:
        return rng.dirichlet(counts, num_draws)
    return scipy.special.softmax(log_gamma(counts, (num_draws, len(counts)), rng), axis=-1)


def _with_prior(counts: Any, prior: Any, labels: Labels) -> Any:
    if tables.is_labelled(prior) or is_sparse(prior):
        return counts + scipy.sparse.csr_array(stochastic.square("prior", prior, labels)[0])
    prior = np.asarray(unmasked(prior), float)
    if prior.shape not in ((), counts.shape) or not (np.isfinite(prior) & (prior >= 0)).all():
        raise ValueError(
            f"prior must be a number or a matrix of shape {counts.shape}, finite and not negative."
        )
    if not prior.any():
        return counts
    check_dense("A prior", counts.shape[0], 6)
    return scipy.sparse.csr_array(counts.toarray() + prior)
