"""Estimating a chain from observed sequences."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy

from jaxmc.core import arguments
from jaxmc.core.host import serial_blas
from jaxmc.core.memory import check_fits
from jaxmc.finite.backend import log
from jaxmc.finite.base import AnyChain, Chain
from jaxmc.finite.labels import Labels
from jaxmc.finite.sequences import Observations, observe
from jaxmc.finite.sources import DeadEnds, dead_end_error, dense_if_small, from_weights
from jaxmc.finite.sparse import check_dense, origins, with_data
from jaxmc.finite.walk import paths_from

FACTORED_STATES = 300
"""Up to this size, a step of the reversible fit is found sooner by dense factors than by iteration."""


class ChapmanKolmogorov(NamedTuple):
    """Whether k steps of a fitted chain look like the data at k times its lag.

    Attributes:
        states: The labels of the matrices' rows and columns.
        multiples: The values of k.
        predicted: The fitted matrix to each power k.
        observed: The matrix fitted at each longer lag. A row with no data is NaN.
        distances: For each k, the total variation between their rows, averaged over the data.
        p_value: The chance of a discrepancy this large if the data are Markov.
    """

    states: Sequence[Any]
    multiples: tuple[int, ...]
    predicted: np.ndarray
    observed: np.ndarray
    distances: np.ndarray
    p_value: float


def fit(
    cls: type[AnyChain],
    sequences: Any,
    states: Any = None,
    *,
    lag: int = 1,
    reversible: bool = False,
    prior: Any = 0.0,
    dead_ends: DeadEnds = None,
    sparse: bool | None = None,
) -> AnyChain:
    """The maximum likelihood chain.

    Args:
        sequences: A sequence of labels, or a list of sequences of any lengths.
        states: The labels in order. By default, those seen, sorted if they are all strings or all numbers.
        lag: The observations that one step of the chain spans.
        reversible: Fit among the chains in detailed balance.
        prior: A count added to every transition, or a matrix of them.
        dead_ends: What a state that is never left does: "stay" or "teleport". By default it is an error.
        sparse: Whether the chain is sparse. By default it is above 1,000 states.
    """
    seen = observe(sequences, states)
    counts = _with_prior(seen.counts(lag), prior)
    if reversible:
        if dead_ends is None and not (totals := counts.sum(1)).all():
            raise dead_end_error(seen.labels, totals == 0)
        counts = _reversible_flows(counts, seen.labels)
    return from_weights(cls, dense_if_small(counts, sparse), seen.labels, dead_ends=dead_ends)


def posterior(
    cls: type[AnyChain],
    sequences: Any,
    states: Any = None,
    *,
    key: jax.Array,
    num_draws: int = 1000,
    lag: int = 1,
    prior: Any = 0.0,
    dead_ends: DeadEnds = None,
) -> AnyChain:
    """A batch of chains from the Dirichlet posterior of each row, to be mapped over with `jax.vmap`.

    The arguments are those of `fit`. With a `prior` of 0, a transition that was never seen is impossible in
    every draw. Counts are divided by `lag`, since overlapping windows repeat the same evidence.
    """
    seen, rng = observe(sequences, states), arguments.generator(key)
    size = len(seen.labels)
    check_fits("These draws", 40 * arguments.count("num_draws", num_draws) * size**2, "Ask for fewer.")
    counts = _with_prior(seen.counts(lag) / lag, prior).toarray()
    draws = np.tile(from_weights(cls, counts, seen.labels, dead_ends=dead_ends).matrix, (num_draws, 1, 1))
    for row in np.flatnonzero(counts.any(1)):
        possible = slice(None) if counts[row].all() else counts[row] > 0
        draws[:, row, possible] = _dirichlet(counts[row, possible], num_draws, rng)
    return cls._of(draws, seen.labels, float(np.finfo(float).eps))


def chapman_kolmogorov(
    sequences: Any,
    states: Any = None,
    *,
    key: jax.Array,
    lag: int = 1,
    multiples: Sequence[int] = (2, 3, 4, 5),
    num_replicates: int = 199,
    dead_ends: DeadEnds = None,
) -> ChapmanKolmogorov:
    """Test whether every `lag`-th observation forms a Markov chain.

    The p-value ranks a chi-square discrepancy among those of `num_replicates` data sets of the same lengths
    and first states, simulated from the fitted chain and each fitted afresh.
    """
    multiples = tuple(arguments.count("Each of multiples", k, least=2) for k in multiples)
    if not multiples:
        raise ValueError("multiples must hold at least one number.")
    seen, lag = observe(sequences, states), arguments.count("lag", lag)
    seen.counts(lag * max(multiples))
    seen = Observations(seen.codes[seen.places() % lag == 0], -(-seen.lengths // lag), seen.labels)
    check_dense("chapman_kolmogorov", len(seen.labels), 8 * len(multiples))
    chain = from_weights(Chain, seen.counts(1).toarray(), seen.labels, dead_ends=dead_ends)
    predicted, counts, discrepancy = _compared(seen, multiples)
    keys = jax.random.split(key, arguments.count("num_replicates", num_replicates))
    larger = sum(_compared(_replicate(chain, seen, key), multiples)[2] >= discrepancy for key in keys)
    totals = counts.sum(-1, keepdims=True)
    distances = abs(counts - totals * predicted).sum((1, 2)) / totals.sum((1, 2)) / 2
    observed = counts / np.where(totals > 0, totals, np.nan)
    return ChapmanKolmogorov(
        seen.labels.names, multiples, predicted, observed, distances, float(1 + larger) / (1 + len(keys))
    )


def _dirichlet(counts: np.ndarray, num_draws: int, rng: np.random.Generator) -> np.ndarray:
    if counts.max() >= 1:
        return rng.dirichlet(counts, num_draws)
    # Gamma(a) is Gamma(a + 1) U^(1 / a). In logs, small counts cannot underflow a whole row.
    shape = num_draws, len(counts)
    logs = log(rng.gamma(counts + 1, size=shape)) - rng.exponential(size=shape) / counts
    return scipy.special.softmax(logs, axis=-1)


def _compared(seen: Observations, multiples: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray, float]:
    matrix = from_weights(Chain, seen.counts(1).toarray(), dead_ends="stay").matrix
    predicted = np.stack([np.linalg.matrix_power(matrix, k) for k in multiples])
    counts = np.stack([seen.counts(k).toarray() for k in multiples])
    expected = counts.sum(-1, keepdims=True) * predicted
    return predicted, counts, ((counts - expected) ** 2 / (expected + 1)).sum()


def _replicate(chain: Chain, seen: Observations, key: jax.Array) -> Observations:
    """Simulated sequences with the lengths and first states of `seen`."""
    codes, begin = seen.codes.copy(), np.cumsum(seen.lengths) - seen.lengths
    # Lengths are padded to powers of 4: few programs to compile, and little waste.
    padded = 4 ** np.ceil(np.log2(seen.lengths) / 2).astype(int)
    for length in np.unique(padded[seen.lengths > 1]).tolist():
        rows, steps = np.flatnonzero(padded == length), np.arange(1, min(length, seen.lengths.max()))
        paths = paths_from(chain, codes[begin[rows]], jax.random.fold_in(key, length), len(steps))
        inside = steps < seen.lengths[rows, None]
        codes[(begin[rows, None] + steps)[inside]] = np.asarray(paths)[inside]
    return seen._replace(codes=codes)


def _with_prior(counts: Any, prior: Any) -> Any:
    prior = np.asarray(prior, float)
    if prior.shape not in ((), counts.shape) or not (np.isfinite(prior) & (prior >= 0)).all():
        raise ValueError(
            f"prior must be a number or a matrix of shape {counts.shape}, finite and not negative."
        )
    if not prior.any():
        return counts
    check_dense("A prior", counts.shape[0], 6)
    return scipy.sparse.csr_array(counts.toarray() + prior)


def _reversible_flows(counts: Any, labels: Labels) -> Any:
    """A matrix whose rows, scaled, are the reversible maximum likelihood chain.

    It is (c_ij + c_ji) sigmoid(u_i - u_j), for the u that gives each row its observed total. That u minimises
    a convex function, which Newton's method does in a few steps where the usual fixed point needs thousands.
    """
    num_classes, label = scipy.sparse.csgraph.connected_components(counts, connection="strong")
    if num_classes > 1 and (one_way := label[origins(counts)] != label[counts.indices]).any():
        here, there = labels.listed([origins(counts)[one_way][0], counts.indices[one_way][0]])
        raise ValueError(
            f"The data lead from {here!r} to {there!r} and never back, so no reversible chain fits best. "
            "Give a prior above 0, or keep only the data within one communicating class."
        )
    both, size = counts + counts.T, len(labels)
    origin, destination = origins(both).astype(np.intp), both.indices.astype(np.intp)
    moves = both.data * (origin != destination)
    left = np.bincount(origins(counts), counts.data * (origins(counts) != counts.indices), size)

    def excess(level: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        share = scipy.special.expit(level[origin] - level[destination])
        gradient = np.bincount(origin, moves * share, size) - left
        return share, gradient, float(np.linalg.norm(gradient / np.sqrt(left + (left == 0))))

    level, curvature = np.zeros(size), both.copy()
    share, gradient, norm = excess(level)
    for _ in range(200):
        if (abs(gradient) <= 1e-13 * left).all():
            break
        curvature.data = moves * share * (1 - share)
        step = _newton_step(curvature, curvature @ np.full(size, 1 + 1e-12) + (left == 0), gradient)
        for scale in 0.5 ** np.arange(30):
            if (tried := excess(level - scale * step))[2] < norm:
                level, (share, gradient, norm) = level - scale * step, tried
                break
        else:
            break  # Rounding has the last word.
    if not (abs(gradient) <= 1e-9 * left).all():
        raise ArithmeticError("The reversible fit did not converge. Give a prior above 0.")
    return with_data(both, both.data * share)


def _newton_step(curvature: Any, diagonal: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    if len(diagonal) <= FACTORED_STATES:
        with serial_blas():
            return np.linalg.solve(np.diag(diagonal) - curvature.toarray(), gradient)
    hessian = scipy.sparse.diags_array(diagonal) - curvature
    return scipy.sparse.linalg.cg(hessian, gradient, rtol=1e-6, M=scipy.sparse.diags_array(1 / diagonal))[0]
