"""The diagnostics that users call. Each takes an array shaped (chain, draw, ...), or a pytree of them.

`ess`, `rhat`, `nested_rhat` and `mcse` also work under jit and vmap, where NaN is the only warning.
"""

import math
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxmc.base import arguments
from jaxmc.base.module import PyTree
from jaxmc.diagnostics import series
from jaxmc.diagnostics.correlation import autocovariance
from jaxmc.diagnostics.series import MIN_DRAWS, Series, Statistic

type Measure = Callable[[np.ndarray], np.ndarray]
"""From draws, two rows: a statistic of each parameter, and `series.varies`."""

TWIN_DRAWS = 32
"""The last draws that are compared between chains. Chains with one key end together, from any starts."""


class SamplingWarning(UserWarning):
    """The draws, or a number computed from them, cannot be trusted.

    Example:
        >>> import warnings
        >>> with warnings.catch_warnings(action="error", category=jaxmc.SamplingWarning):
        ...     jaxmc.ess(np.ones((4, 100)))
        Traceback (most recent call last):
        jaxmc.diagnostics.estimators.SamplingWarning: ess is NaN because all draws of a parameter are equal.
    """


def ess(draws: PyTree, method: str = "bulk") -> PyTree:
    """The effective sample size of each parameter, over all chains.

    `method` is "bulk" (of the normal scores of the ranks), "tail" (the lesser of those of the 5% and 95%
    quantiles), "mean" or "sd".

    Example:
        >>> draws = np.random.default_rng(0).normal(size=(4, 1000))
        >>> round(float(jaxmc.ess(draws)), -3)
        4000.0

    References:
        Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021), Rank-normalization, folding, and localization:
            an improved R-hat for assessing convergence of MCMC, arXiv 1903.08008.
    """
    methods = {"bulk": Series.ess_bulk, "tail": Series.ess_tail, "mean": Series.ess_mean, "sd": Series.ess_sd}
    return _estimate("ess", draws, _choose(method, methods), MIN_DRAWS)


def rhat(draws: PyTree, method: str = "rank") -> PyTree:
    """Split R-hat: near 1 when the halves of all chains agree.

    `method` is "rank" (the greater of the rank-normalised and folded values) or "split" (of the draws as
    they are). For many short chains, use `nested_rhat`.

    Example:
        >>> draws = np.random.default_rng(0).normal(size=(4, 1000))
        >>> bool(jaxmc.rhat(draws) < 1.01), bool(jaxmc.rhat(draws + np.arange(4)[:, None]) < 1.01)
        (True, False)

    References:
        Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021), Rank-normalization, folding, and localization:
            an improved R-hat for assessing convergence of MCMC, arXiv 1903.08008.
    """
    methods = {"rank": Series.rhat_rank, "split": Series.rhat_split}
    return _estimate("rhat", draws, _choose(method, methods), MIN_DRAWS, least_chains=2)


def nested_rhat(draws: PyTree, superchains: Any) -> PyTree:
    """R-hat between superchains: equal groups of chains that began at one point. One draw a chain will do.

    `superchains` labels each chain with its group, as `result.superchains` does.

    Example:
        >>> draws = np.random.default_rng(0).normal(size=(2048, 1))
        >>> bool(jaxmc.nested_rhat(draws, np.arange(2048) // 128) < 1.01)
        True

    References:
        Margossian et al. (2024), Nested R-hat: assessing the convergence of MCMC when running
            many short chains, arXiv 2110.13017.
    """
    labels, sizes = np.unique(superchains, return_counts=True)
    if np.ndim(superchains) != 1 or len(labels) < 2 or np.ptp(sizes):
        raise ValueError(
            "superchains must label each chain, making two or more groups of one size, "
            f"but has shape {np.shape(superchains)} and groups of sizes {sizes.tolist()}."
        )
    groups = np.argsort(superchains).reshape(len(labels), -1)

    def measure(array: np.ndarray) -> np.ndarray:
        if len(array) != groups.size:
            raise ValueError(f"superchains has {groups.size} labels for {len(array)} chains.")
        if arguments.is_traced(array):
            return _measure(lambda block: series.nested_rhat(block.values, groups))(array)
        return series.nested_rhat_of_draws(array, groups)

    return _estimate("nested_rhat", draws, measure, 1 if sizes[0] > 1 else 2)


def mcse(draws: PyTree, method: str = "mean", probability: float = 0.5) -> PyTree:
    """The Monte Carlo standard error of each parameter's "mean", "sd", or "quantile" at `probability`.

    Example:
        >>> draws = np.random.default_rng(0).normal(size=(4, 1000))
        >>> round(float(jaxmc.mcse(draws)), 2)
        0.02

    References:
        Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021), Rank-normalization, folding, and localization:
            an improved R-hat for assessing convergence of MCMC, arXiv 1903.08008.
    """
    if not 0 < probability < 1:
        raise ValueError(f"probability must be between 0 and 1, but is {probability}.")
    quantile = partial(Series.mcse_quantile, probability=probability)
    methods: dict[str, Statistic] = {"mean": Series.mcse_mean, "sd": Series.mcse_sd, "quantile": quantile}
    return _estimate("mcse", draws, _choose(method, methods), MIN_DRAWS)


def autocorrelation(draws: PyTree, max_lag: int | None = None) -> PyTree:
    """Each chain's autocorrelation at lags 0 to `max_lag` (by default all), shaped (chain, lag, ...).

    Example:
        >>> jaxmc.autocorrelation(np.array([[1.0, -1.0] * 50]), max_lag=2).round(2)
        array([[ 1.  , -0.99,  0.98]])
    """
    stop = None if max_lag is None else arguments.count("max_lag", max_lag, least=0) + 1

    def correlate(array: np.ndarray) -> np.ndarray:
        chains = np.moveaxis(array, 1, -1).astype(float, order="C")
        with np.errstate(invalid="ignore"):
            chains -= chains[..., :1]  # Makes a constant chain exactly zero, so that it gives NaN.
            chains -= chains.mean(-1, keepdims=True)
            covariance = autocovariance(chains, pool_chains=False)
            return np.moveaxis(covariance[..., :stop] / covariance[..., :1], -1, 1)

    return jax.tree.map(correlate, arguments.host_draws(draws))


def ebfmi(energy: Any) -> np.ndarray:
    """Each chain's energy Bayesian fraction of missing information, from energies shaped (chain, draw).

    Below 0.3, new momenta change the energy too little for HMC to explore the tails.

    Example:
        >>> jaxmc.ebfmi(np.random.default_rng(0).normal(size=(2, 1000))).round()
        array([2., 2.])

    References:
        Betancourt (2016), Diagnosing suboptimal cotangent disintegrations in Hamiltonian Monte Carlo, arXiv
            1604.00695.
    """
    energy = np.asarray(energy, float)
    if energy.ndim != 2 or energy.shape[1] < 2:
        raise ValueError(
            f"energy must be shaped (chain, draw) with two or more draws, but is {energy.shape}."
        )
    with np.errstate(invalid="ignore"):
        return np.mean(np.diff(energy) ** 2, 1) / energy.var(1, ddof=1)


def _measure(statistic: Statistic) -> Measure:
    return lambda array: series.compute(array, [statistic, series.varies])


def _choose(method: str, methods: Mapping[str, Statistic]) -> Measure:
    if method not in methods:
        raise ValueError(f"method must be one of {', '.join(map(repr, methods))}, but is {method!r}.")
    return _measure(methods[method])


def _estimate(name: str, draws: PyTree, measure: Measure, least_draws: int, least_chains: int = 1) -> PyTree:
    messages, undefined = set(), f"{name} is NaN because"

    def estimate(array: np.ndarray) -> Any:
        if not math.prod(array.shape[2:]):
            return np.empty(array.shape[2:])
        if array.shape[0] < least_chains or array.shape[1] < least_draws:
            messages.add(f"{undefined} it needs at least {least_chains} chain(s) of {least_draws} draws.")
            return np.full(array.shape[2:], np.nan)[()]
        values, varies = measure(array).reshape(2, *array.shape[2:])
        if arguments.is_traced(array):
            return jax.numpy.where(varies == 1, values, np.nan)
        if twins := _duplicates(array):
            messages.add(
                f"Chains {twins[0]} and {twins[1]} make the same draws, so {name} is too good. Give each "
                "chain its own key."
            )
        if np.any(varies == 0):
            messages.add(f"{undefined} all draws of a parameter are equal.")
        if np.isnan(varies).any():
            messages.add(f"{undefined} a draw is NaN or infinite.")
        return np.where(varies == 1, values, np.nan)[()]

    with jax.default_matmul_precision("highest"):
        result = jax.tree.map(estimate, arguments.chains_of_draws(draws))
    for message in sorted(messages):
        warnings.warn(message, SamplingWarning, stacklevel=3)
    return result


def _duplicates(array: np.ndarray) -> list[int]:
    """Two chains that end on the same moving draws. Whole numbers could do that by chance."""
    ends = (
        array[:, -TWIN_DRAWS:].reshape(len(array), min(array.shape[1], TWIN_DRAWS), -1)[..., :4].astype(float)
    )
    if len(np.unique(ends[:, -1, 0])) == len(ends):
        return []
    moving = np.flatnonzero((np.diff(np.sort(ends, 1), axis=1) > 0).sum(1).max(1) >= TWIN_DRAWS // 4)
    if len(moving) < 2 or np.all(ends % 1 == 0):
        return []
    _, first, labels = np.unique(ends[moving].reshape(len(moving), -1), True, True, axis=0)
    later = np.flatnonzero(first[labels] != np.arange(len(moving)))
    return [moving[first[labels[later[0]]]], moving[later[0]]] if later.size else []
