"""NumPyro models."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core import arguments
from jaxmc.core.optional import require
from jaxmc.inference.result import Result
from jaxmc.interop.model import Model, Named, check_names, check_options, sample_model
from jaxmc.interop.program import Bound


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

    The draws are a dictionary of its latent sites, on their own scales, and its deterministic sites.

    Args:
        key: One random key.
        init: Starting values of some latent sites, on their own scales. Others start at 0 on the real line.
        dims: For a site, the names of its axes. By default those of its plates.
        coords: For the name of an axis, its labels.
        options: Those of `jaxmc.sample`. `record` is given a dictionary like one draw.
    """
    numpyro = require("numpyro", "sample_numpyro")
    arguments.function("model", model)
    check_options(options, "Pass the model's own keywords as model_kwargs={...}.")

    def bound() -> None:
        # A key for such things as a network's first weights. Every latent site is given its value.
        numpyro.handlers.seed(model, 0)(*args, **(model_kwargs or {}))

    read = _read(bound, {} if init is None else init)
    labelled = read._replace(dims=read.dims | dict(dims or {}), coords=dict(coords or {}))
    return sample_model(labelled, key, **options)


def _read(model: Callable[[], None], init: Mapping[str, Any]) -> Model:
    from numpyro.distributions.transforms import biject_to

    found = Model(partial(_evaluate, model), partial(_derive, model), {}, {}, {}, {}, {})

    def survey() -> None:
        sites = _sites(model, _placeholder)
        for name, site in sites.items():
            _check_site(name, site)
            value = site["value"]
            if _is_observation(site):
                found.observed[name] = None if arguments.is_traced(value) else np.array(value)
            elif _is_latent(site) and site["fn"].support.is_discrete:
                values = found.discrete[name] = _listed(site["fn"].support)
                found.init[name] = np.full(jnp.shape(value), values[0] if values else 0, jnp.result_type(int))
            elif _is_latent(site):
                shape = biject_to(site["fn"].support).inverse_shape(jnp.shape(value))
                found.init[name] = np.zeros(shape, jnp.result_type(float))
            elif site["type"] != "deterministic" or not _is_array(value):
                continue
            found.dims[name] = _plates(site)

    # Run abstractly, the model compiles nothing. Run as it is, it would compile each operation apart.
    jax.eval_shape(survey)
    check_names("init", init, found.init)
    observed = _observed(model, found)
    left_out = found.observed.keys() - observed.keys()
    dims = {name: axes for name, axes in found.dims.items() if name not in left_out}
    start = _started(model, found.init, init) if init else found.init
    return found._replace(init=start, observed=observed, dims=dims)


def _sites(model: Callable[[], None], value_of: Callable[[Named], Any]) -> dict[str, Named]:
    from numpyro import handlers

    return handlers.trace(handlers.substitute(model, substitute_fn=value_of)).get_trace()


def _evaluate(model: Callable[[], None], position: Named) -> tuple[Any, Named]:
    from numpyro import handlers
    from numpyro.infer.util import constrain_fn, potential_energy

    whole = {name: value for name, value in position.items() if value.dtype.kind != "f"}
    real = {name: value for name, value in position.items() if name not in whole}
    given = handlers.substitute(model, whole)
    return -potential_energy(given, (), {}, real), constrain_fn(given, (), {}, real) | whole


def _derive(model: Callable[[], None], parameters: Named) -> tuple[Named, Named]:
    sites = _sites(model, lambda site: parameters.get(site["name"])).items()
    derived = {name: site["value"] for name, site in sites if site["type"] == "deterministic"}
    terms = {name: site["fn"].log_prob(site["value"]) for name, site in sites if _is_observation(site)}
    return {name: jnp.asarray(value) for name, value in derived.items() if _is_array(value)}, terms


def _observed(model: Callable[[], None], found: Model) -> Named:
    """The observations, with those that the model computes from its data, but not from its parameters."""
    computed = [name for name, value in found.observed.items() if value is None]
    known = {name: value for name, value in found.observed.items() if value is not None}
    if not computed or not found.init:
        return known

    def values(position: Named) -> Named:
        parameters = _evaluate(model, position)[1]
        sites = _sites(model, lambda site: parameters.get(site["name"]))
        return {name: sites[name]["value"] for name in computed}

    traced = Bound.of(values, found.init)
    fixed = [name for name, needs in traced.program.needs().items() if not needs.position]
    cut = Bound.of(lambda position: {name: traced(position)[name] for name in fixed}, found.init)
    return known | jax.tree.map(np.array, cut(found.init))


def _started(model: Callable[[], None], position: Named, init: Mapping[str, Any]) -> Named:
    from numpyro.distributions.transforms import biject_to

    @jax.jit
    def convert() -> tuple[Named, Named]:
        given = {name: jnp.asarray(value, position[name].dtype) for name, value in init.items()}
        sites = _sites(model, lambda site: given.get(site["name"], _placeholder(site)))
        free, inside = {}, {}
        for name, value in given.items():
            support = sites[name]["fn"].support
            free[name] = value if support.is_discrete else biject_to(support).inv(value)
            inside[name] = jnp.all(support(value)) & jnp.isfinite(free[name]).all()
        return free, inside

    shapes = jax.eval_shape(partial(_evaluate, model), position)[1]
    for name, value in init.items():
        if np.shape(value) != shapes[name].shape:
            raise ValueError(
                f"init[{name!r}] must have shape {shapes[name].shape}, but has {np.shape(value)}."
            )
    free, inside = jax.device_get(convert())
    for name in init:
        if not inside[name]:
            raise ValueError(f"init[{name!r}] must lie inside the support of its prior, but is {init[name]}.")
    return position | free


def _placeholder(site: Named) -> Any:
    """A value for a latent site that needs no draw from its prior, which may be improper."""
    from numpyro.distributions.transforms import biject_to

    if not _is_latent(site) or site["value"] is not None:
        return None
    support, shape = site["fn"].support, site["fn"].shape(site["kwargs"].get("sample_shape", ()))
    if support.is_discrete:
        return jnp.zeros(shape, int)
    transform = biject_to(support)
    return transform(jnp.zeros(transform.inverse_shape(shape)))


def _check_site(name: str, site: Named) -> None:
    from numpyro.distributions import Delta

    if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
        raise ValueError(
            f"The plate {name!r} subsamples its data, so its log density is not the posterior's. "
            "Remove subsample_size."
        )
    if _is_latent(site) and isinstance(site["fn"], Delta):
        raise ValueError(f"The site {name!r} is a Delta, which has no density. Use numpyro.deterministic.")


def _is_latent(site: Named) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def _is_observation(site: Named) -> bool:
    """NumPyro writes a `factor` as an auxiliary observation."""
    return site["type"] == "sample" and site["is_observed"] and not site["infer"].get("is_auxiliary")


def _is_array(value: Any) -> bool:
    return hasattr(value, "shape") or isinstance(value, int | float)


def _listed(support: Any) -> range | None:
    """The values of a discrete site, if all its entries have the same ones, whatever the parameters."""
    from numpyro.distributions import constraints

    while isinstance(support, constraints.independent):
        support = support.base_constraint
    if isinstance(support, type(constraints.boolean)):
        return range(2)
    if not isinstance(support, constraints.integer_interval):
        return None
    low, high = bounds = support.lower_bound, support.upper_bound
    if arguments.is_traced(bounds) or any(np.ptp(bound) for bound in bounds):
        return None
    return range(int(np.min(low)), int(np.max(high)) + 1)


def _plates(site: Named) -> list[str | None]:
    """For each batch axis of a site, the name of the plate that it runs along."""
    shape, frames = jnp.shape(site["value"]), site.get("cond_indep_stack", ())
    batch = shape[: len(shape) - site["fn"].event_dim] if site["type"] == "sample" else shape
    names = {(frame.dim, frame.size): frame.name for frame in frames}
    return [names.get((axis - len(batch), length)) for axis, length in enumerate(batch)]
