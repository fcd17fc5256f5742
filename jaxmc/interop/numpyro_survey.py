"""Find the sites, shapes and data of a NumPyro model by tracing it, and refuse one that cannot be sampled."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from jaxmc.base import arguments
from jaxmc.functions.dependence import all_equations, hoisted
from jaxmc.functions.program import compiled
from jaxmc.functions.user_code import call
from jaxmc.interop.charts import ANGLE, DIRECTION
from jaxmc.interop.numpyro_density import evaluate, sites_at
from jaxmc.interop.numpyro_sites import (
    along,
    batch_shape,
    bijection,
    bounds,
    check_site,
    has_support,
    is_array,
    is_given_directly,
    is_latent,
    is_observation,
    mask_of,
    partly_observed,
    placeholder,
    plates,
    sites_of,
    start,
    term_shape,
    unwrapped,
)
from jaxmc.interop.program import Bound, Named


class Survey:
    """The structure of a model, from one trace, which compiles nothing. Dictionaries are keyed by site.

    Attributes:
        init: A position in NumPyro's unconstrained coordinates.
        direct: The latent sites that have no transform: integers, angles and directions.
        charts: How to sample those that lie on a circle or a sphere.
        event_ranks: The number of event axes of each observation.
        fixed: The observations, the masks of `obs_mask` and the bounds of discrete sites, by kind and name,
            unless they depend on the parameters.
    """

    def __init__(self, model: Callable[..., None]) -> None:
        self.model = model
        self.init: Named = {}
        self.dims: Named = {}
        self.term_dims: Named = {}
        self.charts: Named = {}
        self.direct: list[str] = []
        self.enumerated: list[str] = []
        self.angles: list[str] = []
        self.event_ranks: dict[str, int] = {}
        self.fixed: dict[tuple[str, str], Any] = {}
        seen: list[str] = []

        def run(origin: jax.Array) -> None:
            def value(site: Named) -> Any:
                seen.extend([site["name"]] * is_latent(site))
                return placeholder(site, origin)

            self._look_at(sites_of(model, value))

        try:
            traced = jax.make_jaxpr(partial(call, run))(np.zeros((), jnp.result_type(float)))
        except (
            jax.errors.ConcretizationTypeError,
            jax.errors.TracerArrayConversionError,
            jax.errors.TracerIntegerConversionError,
        ) as error:
            place = f"after the site {seen[-1]!r}, " if seen else ""
            raise TypeError(
                f"The model cannot be traced by JAX: {place}it needs a value that is only known at run time. "
                "Use jnp.where in place of `if`, and jax.numpy in place of numpy, also for an array that a "
                "latent site indexes. No shape may depend on a latent site. "
                f"JAX said: {str(error).splitlines()[0]}"
            ) from error
        if any(each.primitive.name == "random_bits" for each in all_equations(traced)):
            _check_not_random(self)
        self._compute_the_rest()

    def _look_at(self, sites: dict[str, Named]) -> None:
        self.partly_observed, wrapped = partly_observed(sites), unwrapped(sites)
        self.charts = {f"{name}_unwrapped": ANGLE for name in wrapped}
        self.direct, self.enumerated, self.angles = [], [], [*wrapped, *self.charts]
        for name, site in sites.items():
            check_site(name, site)
            if is_latent(site):
                self._add_latent(name, site)
            elif not is_observation(site) and (
                site["type"] != "deterministic" or not is_array(site["value"])
            ):
                continue
            self.dims[name] = plates(site, sites)
            if is_observation(site):
                self.event_ranks[name] = site["fn"].event_dim
            if is_observation(site) and (batch := term_shape(site)) != batch_shape(site):
                self.term_dims[name] = along(site, batch)
        self.fixed = {
            key: None if arguments.is_traced(x) else np.array(x) for key, x in self._wanted(sites).items()
        }

    def _add_latent(self, name: str, site: Named) -> None:
        shape = bijection(site).inverse_shape(jnp.shape(site["value"]))
        is_discrete = site["fn"].support.is_discrete
        self.init[name] = np.full(shape, start(site, shape), jnp.result_type(int if is_discrete else float))
        self.direct += [name] * is_given_directly(site)
        self.enumerated += [name] * bool(site["infer"].get("enumerate"))
        if has_support(site, "circular"):
            self.charts[name] = ANGLE
            self.angles.append(name)
        elif has_support(site, "sphere"):
            self.charts[name] = DIRECTION

    def _wanted(self, sites: dict[str, Named]) -> dict[tuple[str, str], Any]:
        wanted = {("value", name): site["value"] for name, site in sites.items() if is_observation(site)}
        for name in (
            f"{name}_{part}" for name in self.partly_observed for part in ("observed", "unobserved")
        ):
            wanted["mask", name] = mask_of(sites[name])
        for name, site in sites.items():
            if is_latent(site) and site["fn"].support.is_discrete:
                wanted["low", name], wanted["high", name] = bounds(site)
        return {key: value for key, value in wanted.items() if value is not None}

    def _compute_the_rest(self) -> None:
        """Evaluate the `fixed` arrays that the model computes from its data, which tracing left unknown."""
        keys = {str(key): key for key, value in self.fixed.items() if value is None}
        self.fixed = {key: value for key, value in self.fixed.items() if value is not None}
        if not keys or not self.init:
            return

        def values(position: Named) -> Named:
            wanted = self._wanted(sites_at(self.model, self.evaluate(position)[1]))
            return {text: wanted[key] for text, key in keys.items()}

        traced = Bound.of(values, self.init)
        known = [text for text, needs in traced.program.needs().items() if not needs.position]
        cut = Bound.of(lambda position: {text: traced(position)[text] for text in known}, self.init)
        self.fixed |= {keys[text]: np.array(value) for text, value in compiled(cut)(self.init).items()}

    def of_kind(self, kind: str) -> Named:
        """The fixed arrays of one kind, by the name of their site."""
        return {name: value for (own, name), value in self.fixed.items() if own == kind}

    def evaluate(self, position: Named) -> tuple[Any, Named]:
        """The log density at an unconstrained position, and the constrained parameters."""
        return evaluate(self.model, self.direct, self.partly_observed, position)

    def terms(self, position: Named) -> dict[str, tuple[Any, Any]]:
        """Each sample site's value and its log density, entry by entry."""

        def at(position: Named) -> list[tuple[Any, Any]]:
            sites = sites_at(self.model, self.evaluate(position)[1]).values()
            names[:] = [site["name"] for site in sites if site["type"] == "sample"]
            return [(x["value"], x["fn"].log_prob(x["value"])) for x in sites if x["type"] == "sample"]

        names: list[str] = []
        values = jax.device_get(jax.jit(partial(call, at))(position))
        return dict(zip(names, values, strict=True))


def _check_not_random(survey: Survey) -> None:
    """Refuse a log density that depends on the seed. Plates inside `scan` or `cond` show in no other way."""
    from numpyro import handlers

    model, position = survey.model, survey.init

    # The first values of parameters, such as a network's weights, may be random.
    def first_values(origin: jax.Array) -> Named:
        sites = sites_of(model, partial(placeholder, origin=origin)).items()
        return {name: site["value"] for name, site in sites if site["type"] == "param"}

    shapes = jax.eval_shape(partial(call, first_values), jnp.zeros(()))
    params = jax.tree.map(lambda each: np.zeros(each.shape, each.dtype), shapes)

    def log_density(position: Named, seed: jax.Array) -> Any:
        seeded = handlers.substitute(partial(model, seed), params)
        return evaluate(seeded, survey.direct, survey.partly_observed, position)[0]

    jaxpr, _, _ = hoisted(partial(call, log_density), position, jax.random.key(0))
    if dce_jaxpr(jaxpr, [True])[1][-1]:
        raise ValueError(
            "The model's log density is random, as when a plate inside scan or cond subsamples its data, "
            "so it is not the posterior's. Remove subsample_size, and any use of numpyro.prng_key."
        )
