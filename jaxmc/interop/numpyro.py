"""NumPyro models."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.base import arguments
from jaxmc.base.optional import require
from jaxmc.functions.precision import snapshot, working_in
from jaxmc.functions.user_code import call
from jaxmc.interop import numpyro_simulation as simulation
from jaxmc.interop.charts import Subset, charted
from jaxmc.interop.model import Model, check_names, check_options, first_entry, sample_model
from jaxmc.interop.numpyro_density import derive, log_prior
from jaxmc.interop.numpyro_sites import (
    bijection,
    placeholder,
    sites_of,
)
from jaxmc.interop.numpyro_survey import Survey
from jaxmc.interop.program import Named
from jaxmc.sampling.result import Result


def sample_numpyro(
    model: Callable[..., Any],
    *args: Any,
    key: jax.Array,
    model_kwargs: Mapping[str, Any] | None = None,
    init: Mapping[str, Any] | None = None,
    dims: Mapping[str, Any] | None = None,
    coords: Mapping[str, Any] | None = None,
    **options: Any,
) -> Result:
    """Sample the posterior of `model(*args, **model_kwargs)`.

    The draws are a dictionary of its latent sites, on their own scales, and its deterministic sites. Discrete
    sites are summed out where that is cheap, and drawn afterwards. NumPyro is by Phan et al. (2019).

    Args:
        key: One random key.
        init: Starting values of some latent sites, on their own scales. Others start at unconstrained 0.
        dims: For a site, the names of its axes. By default those of its plates.
        coords: For the name of an axis, its labels.
        options: Those of `jaxmc.sample`. `record` is given a dictionary like one draw.

    Example:
        >>> import numpyro, numpyro.distributions as dist
        >>> def model(counts):
        ...     rate = numpyro.sample("rate", dist.Gamma(2.0, 1.0))
        ...     numpyro.sample("count", dist.Poisson(rate), obs=counts)
        >>> result = jaxmc.sample_numpyro(model, np.array([3, 1, 4]), key=jax.random.key(0), progress=False)
        >>> bool(abs(result.draws["rate"].mean() - 2.5) < 0.1)
        True
    """
    require("numpyro", "sample_numpyro")
    arguments.function("model", model)
    check_options(options, "Pass the model's own keywords as model_kwargs={...}.")

    with working_in(options.get("dtype", np.float64)):
        reader = partial(_read, _bound(model, args, model_kwargs), partial(_bound, model))
        read = reader({} if init is None else init)
        labelled = read._replace(
            dims=read.dims | dict(dims or {}),
            coords=dict(coords or {}),
            draw_prior=None if init else read.draw_prior,
            place=lambda values: reader(values).init,
        )
        return sample_model(labelled, key, **options)


def _bound(model: Callable[..., Any], args: Any, keywords: Any) -> Callable[..., None]:
    """The model as a function of no arguments, with its own copy of the data."""
    from numpyro import handlers

    args, keywords = _widened(args), _widened(dict(keywords or {}))
    # A key for such things as a network's first weights. Every latent site is given its value.
    return lambda seed=0: handlers.seed(model, seed)(*args, **keywords)


def _widened(given: Any) -> Any:
    """A model's arguments, with numeric arrays in the working precision. Dictionaries keep their order."""
    if type(given) is dict:
        return {name: _widened(value) for name, value in given.items()}
    if type(given) in (list, tuple):
        return type(given)(map(_widened, given))
    is_numeric = type(given) is np.ndarray and given.dtype.kind in "fiu"
    return snapshot(given, "An argument") if is_numeric or isinstance(given, jax.Array) else given


def _read(model: Callable[..., None], rebind: Callable[..., Any], init: Mapping[str, Any]) -> Model:
    """`model` in the form that `sample_model` takes. `rebind` gives it new arguments, for predictions."""
    survey = Survey(model)
    check_names("init", init, survey.init)
    lows, highs, observed, masks = map(survey.of_kind, ("low", "high", "value", "mask"))
    discrete: Named = {name: None for name, value in survey.init.items() if value.dtype.kind != "f"}
    for name in discrete.keys() & lows.keys():
        survey.init[name][...] = (
            np.min(lows[name]) if np.ndim(lows[name]) > survey.init[name].ndim else lows[name]
        )
        discrete[name] = range(int(lows[name].min()), int(highs[name].max()) + 1) if name in highs else None
    subsets = {name: Subset(masks.pop(name), survey.init[name]) for name in masks.keys() & survey.init.keys()}
    for name in masks.keys() & observed.keys():
        event = observed[name].shape[observed[name].ndim - survey.event_ranks[name] :]
        observed[name] = np.broadcast_to(observed[name], masks[name].shape + event)[masks[name]]
    left_out = (survey.event_ranks.keys() - observed.keys()) | masks.keys()
    dims = {name: axes for name, axes in survey.dims.items() if name not in left_out}
    read = Model(
        survey.evaluate,
        partial(derive, model, masks),
        survey.terms,
        _started(survey, init) if init else survey.init,
        discrete,
        dims,
        {},
        observed,
        {name: axes for name, axes in survey.term_dims.items() if name not in masks},
        draw_prior=jax.jit(partial(call, partial(simulation.prior_position, model, survey.init))),
        log_prior=partial(log_prior, model),
        enumerated=tuple(survey.enumerated),
        angles=tuple(survey.angles),
        simulators={
            "prior_predictive": partial(simulation.prior_predictive, model, masks),
            "posterior_predictive": partial(
                simulation.posterior_predictive, model, rebind, list(survey.init), masks
            ),
        },
    )
    read = charted(read, subsets)
    return charted(read, {name: chart for name, chart in survey.charts.items() if name in read.init})


def _started(survey: Survey, init: Mapping[str, Any]) -> Named:
    """The unconstrained position for the user's starting values, once they are checked."""
    model, position = survey.model, survey.init

    def convert(given: Named) -> tuple[Named, Named]:
        sites = sites_of(model, lambda site: given.get(site["name"], placeholder(site)))
        free, inside = {}, {}
        for name, value in given.items():
            support = sites[name]["fn"].support
            free[name] = bijection(sites[name]).inv(value)
            allowed = support(value)
            inside[name] = allowed & jnp.isfinite(free[name]).all(range(allowed.ndim, free[name].ndim))
        return free, inside

    shapes = jax.eval_shape(partial(call, survey.evaluate), position)[1]
    for name, value in init.items():
        if np.shape(value) != shapes[name].shape:
            raise ValueError(
                f"init[{name!r}] must have shape {shapes[name].shape}, but has {np.shape(value)}."
            )
    given = {name: np.asarray(value, position[name].dtype) for name, value in init.items()}
    free, inside = jax.device_get(jax.jit(partial(call, convert))(given))
    for name, value in init.items():
        rounded = given[name].dtype.kind != "f" and given[name] != np.asarray(value)
        if np.any(outside := ~inside[name] | rounded):
            entry = first_entry(name, outside, value)
            raise ValueError(f"init[{name!r}] must lie inside the support of its prior, but {entry}.")
    return position | free
