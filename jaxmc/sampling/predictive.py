"""Predictive draws and pointwise log likelihoods, which a result keeps as groups named as in ArviZ."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxmc.base import arguments
from jaxmc.base.module import PyTree
from jaxmc.core.posterior import Posterior
from jaxmc.direct.resampling import predict
from jaxmc.results.coordinates import named_leaves
from jaxmc.results.pointwise import log_likelihood_at

if TYPE_CHECKING:
    from jaxmc.sampling.result import Result

type Arrays = dict[str, np.ndarray]

PRIOR_DRAWS = 1000
"""Enough for a plot, or for a tail probability of a few percent."""

OF_THE_PRIOR = "prior", "prior_predictive"
"""The groups that more draws from the posterior leave as they are."""


def groups(result: "Result") -> dict[str, Arrays]:
    """Those that have been worked out so far."""
    return result.annotations.setdefault("groups", {})


def prior_predictive(result: "Result", simulate: Any, key: Any, num_draws: int | None) -> Arrays:
    """`Result.prior_predictive`."""
    kept = groups(result)
    if simulate is None and key is None and num_draws is None and "prior_predictive" in kept:
        return kept["prior"] | kept["prior_predictive"]
    count = PRIOR_DRAWS if num_draws is None else arguments.count("num_draws", num_draws)
    with result.precision():
        key = _key(result, key, 0)
        if simulate is not None:
            arguments.function("simulate", simulate)
            values = _named(independent(lambda key: simulate(key, *result.kernel.args), key, count))
            observed = set(values)
        else:
            values = _own(result, "prior_predictive", "simulate(key, *args)")(key, count)
            observed = set(result.annotations["observed_data"])
    kept["prior"] = {name: value for name, value in values.items() if name not in observed}
    kept["prior_predictive"] = {name: value for name, value in values.items() if name in observed}
    return values


def posterior_predictive(result: "Result", args: tuple[Any, ...], key: Any, model_kwargs: Any) -> Arrays:
    """`Result.posterior_predictive`."""
    kept, has_model = groups(result), "posterior_predictive" in result.annotations
    if not (args or has_model) and key is None and model_kwargs is None and "posterior_predictive" in kept:
        return dict(kept["posterior_predictive"])
    with result.precision():
        key = _key(result, key, 1)
        if args and callable(args[0]) and not has_model:
            values = _named(predict(args[0], result.draws, key=key, args=args[1:] or result.kernel.args))
            is_new = len(args) > 1
        else:
            simulate = _own(result, "posterior_predictive", "simulate(key, draw, *args)")
            values, is_new = simulate(result.draws, key, args, model_kwargs)
    if not values:
        raise ValueError("The model has no observed variable, so there is nothing to predict.")
    kept["predictions" if is_new else "posterior_predictive"] = values
    return dict(values)


def log_likelihood(result: "Result", function: Callable[..., PyTree] | None, required: bool = True) -> Arrays:
    """The terms that `function` gives, or else those that are kept or that the model gives."""
    if function is not None:
        arguments.function("log_likelihood", function)
        return _terms(result, function)
    if "log_likelihood" in groups(result):
        return groups(result)["log_likelihood"]
    if "log_likelihood" in result.annotations:
        with result.precision():
            return result.annotations["log_likelihood"](result.draws)
    density = result.kernel.log_density
    if isinstance(density, Posterior) and result.has_target:
        terms = _terms(result, density.log_likelihood)
        # A likelihood that is already summed would pass for a single observation.
        if all(leaf.ndim > 2 for leaf in terms.values()):
            return terms
    if not required:
        return {}
    raise ValueError(
        "The pointwise log likelihood needs a NumPyro or PyMC model, or a jaxmc.Posterior whose likelihood "
        "returns a term for each observation, sampled without record=. Or pass a function of a draw."
    )


def independent(simulate: Callable[[jax.Array], PyTree], key: jax.Array, count: int) -> PyTree:
    """So many values of `simulate(key)`, as one chain."""
    return jax.device_get(predict(lambda key, _: simulate(key), np.zeros((1, count), np.int8), key=key))


def _own(result: "Result", name: str, signature: str) -> Callable[..., Any]:
    if name not in result.annotations:
        raise ValueError(
            f"{name} needs a NumPyro, PyMC or Bambi model, sampled without record=, or else a function "
            f"{signature}. A file holds no model: call this before save, and with no arguments after load. "
            "A Stan program's generated quantities are among the draws."
        )
    return result.annotations[name]


def _key(result: "Result", key: Any, stream: int) -> jax.Array:
    """By default, one that comes from the key of the run."""
    rng = np.random.default_rng([*result.words[0], stream]) if key is None else arguments.generator(key)
    words: Any = rng.integers(2**32, size=2, dtype=np.uint32)
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def _terms(result: "Result", function: Callable[..., PyTree]) -> Arrays:
    # A new closure, or JAX would reuse a program that holds old values of what `function` closes over.
    return _named(log_likelihood_at(lambda *given: function(*given), result.draws, result.kernel.args))


def _named(values: PyTree) -> Arrays:
    return dict(named_leaves(jax.device_get(values if isinstance(values, Mapping) else {"observed": values})))
