"""Bambi models."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.base import arguments
from jaxmc.base.optional import require
from jaxmc.functions.precision import working_in
from jaxmc.interop.model import Model, check_options, sample_model
from jaxmc.interop.program import Named
from jaxmc.interop.pymc import read_pymc
from jaxmc.interop.pymc_graphs import import_pymc
from jaxmc.results.coordinates import axis_names
from jaxmc.sampling.result import Result

type Centring = dict[str, tuple[np.ndarray, list[str]]]
"""For each intercept, the means of its predictors, and the names of their coefficients."""


def sample_bambi(model: Any, *, key: jax.Array, **options: Any) -> Result:
    """Sample the posterior of a Bambi model (Capretto et al., 2022).

    The draws are those that `model.fit` would give, with the intercept of the predictors as they are in the
    table. `result.to_arviz()` is what `model.predict` and Bambi's plots take.

    Args:
        key: One random key.
        options: Those of `jaxmc.sample`. `record` is given a dictionary like one draw.

    Example:
        >>> import bambi, pandas
        >>> table = pandas.DataFrame({"x": np.arange(8.0), "y": [1.1, 2.9, 5.2, 6.8, 9.1, 11.2, 12.8, 15.1]})
        >>> model = bambi.Model("y ~ x", table)
        >>> result = jaxmc.sample_bambi(model, key=jax.random.key(0), progress=False)
        >>> round(float(result.draws["x"].mean()), 1)
        2.0
    """
    import_pymc("sample_bambi")
    bambi = require("bambi", "sample_bambi")
    import pytensor

    if not isinstance(model, bambi.Model):
        raise TypeError(f"model must be a bambi.Model, but is a {type(model).__name__}.")
    check_options(options)
    if not model.built:
        model.build()
    # As in Bambi, the mean of each observation is left for predict to work out.
    hidden = tuple(map(bambi.utils.get_aliased_name, model.conditional_parameters.values()))
    with working_in(options.setdefault("dtype", pytensor.config.floatX)):
        read = _uncentred(read_pymc(model.backend.model, {}, hidden), _centring(model))
        # Bambi's predict relies on this order of axes.
        order = tuple(sorted(model.backend.model.coords, key=lambda dim: dim.endswith("__factor_dim")))
        predict = partial(_predicted, model, read.dims, read.coords, order)
        simulators = read.simulators | {"posterior_predictive": predict}
        return sample_model(read._replace(simulators=simulators, dim_order=order), key, **options)


def _centring(model: Any) -> Centring:
    """Bambi samples with its predictors centred, and corrects the intercepts only afterwards."""
    from bambi.utils import get_aliased_name

    return {
        get_aliased_name(part.component.intercept_term): (
            part.design_matrix_without_intercept.mean(0),
            list(map(get_aliased_name, part.component.common_terms.values())),
        )
        for part in model.backend.distributional_components.values()
        if part.design_matrix_without_intercept is not None
    }


def _uncentred(model: Model, centres: Centring) -> Model:
    def shifted(sign: int, parameters: Named, derive: Callable[[Named], Any]) -> Named:
        names = {name for intercept, (_, slopes) in centres.items() for name in (intercept, *slopes)}
        values = parameters if names <= set(parameters) else parameters | derive(parameters)[0]
        changed = {}
        for intercept, (means, slopes) in centres.items():
            stacked = [jnp.reshape(values[name], (-1, *values[intercept].shape)) for name in slopes]
            changed[intercept] = values[intercept] + sign * jnp.tensordot(means, jnp.concatenate(stacked), 1)
        return parameters | changed

    def evaluate(position: Named) -> tuple[Any, Named]:
        log_density, parameters = model.evaluate(position)
        return log_density, shifted(-1, parameters, model.derive)

    def prior(key: jax.Array, count: int) -> Named:
        values = model.simulators["prior_predictive"](key, count)
        wanted = {name: values[name] for name in values if name not in model.observed}
        return values | jax.device_get(jax.vmap(jax.vmap(partial(shifted, -1, derive=model.derive)))(wanted))

    if fixed := set(centres) - set(model.init):
        raise ValueError(
            f"The prior of {min(fixed)} is not a plain random variable, so its centring cannot be undone. "
            "Make the bambi.Model with center_predictors=False."
        )
    return model._replace(
        evaluate=evaluate,
        derive=lambda parameters: model.derive(shifted(1, parameters, model.derive)),
        log_prior=lambda parameters: model.log_prior(shifted(1, parameters, model.derive)),
        simulators={"prior_predictive": prior},
    )


def _predicted(
    model: Any, dims: Named, coords: Named, order: Any, draws: Named, key: jax.Array, args: Any, keywords: Any
) -> tuple[Named, bool]:
    """By Bambi's own `predict`, which knows how to read a new table."""
    import xarray

    if len(args) > 1:
        raise TypeError(f"A Bambi model predicts from one table, but was given {len(args)} arguments.")
    axes = {
        name: ["chain", "draw", *axis_names(name, x.ndim - 2, dims.get(name, ()))]
        for name, x in draws.items()
    }
    posterior = xarray.Dataset({name: (axes[name], value) for name, value in draws.items()})
    labels = {dim: np.asarray(coords.get(str(dim), range(size))) for dim, size in posterior.sizes.items()}
    posterior = posterior.transpose("chain", "draw", *order, ..., missing_dims="ignore")
    tree = xarray.DataTree.from_dict({"posterior": posterior.assign_coords(labels)})
    options = {"data": args[0] if args else None, **(keywords or {})}
    model.predict(tree, "response", random_seed=int(arguments.generator(key).integers(2**30)), **options)
    found = tree["posterior_predictive"].data_vars
    is_new = options["data"] is not None or len(options) > 1
    return {str(name): each.transpose("chain", "draw", ...).values for name, each in found.items()}, is_new
