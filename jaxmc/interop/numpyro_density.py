"""The log density of a NumPyro model, whole and in parts."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from jaxmc.interop.numpyro_sites import (
    bounds,
    is_array,
    is_latent,
    is_observation,
    sites_of,
)
from jaxmc.interop.program import Named


def sites_at(model: Callable[[], None], parameters: Named) -> dict[str, Named]:
    """The model's sites when its latent ones take these constrained values."""
    return sites_of(model, lambda site: parameters.get(site["name"]))


def evaluate(
    model: Callable[[], None], direct_sites: list[str], partly_observed: list[str], position: Named
) -> tuple[Any, Named]:
    """The log density at an unconstrained position, and the constrained parameters.

    The `direct_sites` have no transform. Those that are `partly_observed` were given an `obs_mask`.
    """
    from numpyro import handlers
    from numpyro.infer.util import constrain_fn, potential_energy

    direct = {name: position[name] for name in direct_sites}
    real = {name: value for name, value in position.items() if name not in direct}
    given = handlers.substitute(model, direct)
    log_density, parameters = (
        -potential_energy(given, (), {}, real),
        constrain_fn(given, (), {}, real) | direct,
    )
    if direct or partly_observed:
        sites = sites_at(model, parameters)
        log_density += _barriers(sites)
        for name in partly_observed:  # The entries that were observed are reported as they were.
            whole, own = sites[name]["value"], parameters[f"{name}_unobserved"]
            if jnp.shape(whole) == own.shape:
                parameters[f"{name}_unobserved"] = jnp.where(jnp.isfinite(whole), whole, own).astype(
                    own.dtype
                )
    return log_density, parameters


def _barriers(sites: dict[str, Named]) -> Any:
    """Minus infinity if a discrete site is outside its support, which NumPyro may not check."""
    discrete = [site for site in sites.values() if is_latent(site) and site["fn"].support.is_discrete]
    total = jnp.zeros(())
    for site in discrete:
        (low, high), value = bounds(site), site["value"]
        outside = (False if low is None else value < low) | (False if high is None else value > high)
        total += jnp.where(outside, -jnp.inf, 0.0).sum()
    return total


def derive(model: Callable[[], None], masks: Named, parameters: Named) -> tuple[Named, Named]:
    """The deterministic sites, and the pointwise log likelihood."""
    sites = sites_at(model, parameters).items()
    derived = {name: site["value"] for name, site in sites if site["type"] == "deterministic"}
    terms = {name: site["fn"].log_prob(site["value"]) for name, site in sites if is_observation(site)}
    terms |= {name: terms[name][mask] for name, mask in masks.items()}
    return {name: jnp.asarray(value) for name, value in derived.items() if is_array(value)}, terms


def log_prior(model: Callable[[], None], parameters: Named) -> Any:
    """All of the log density that is not in the pointwise log likelihood."""
    sites = sites_at(model, parameters)
    total = _barriers(sites)
    for site in sites.values():
        # An observation counts once in the pointwise log likelihood, whatever its scale.
        if site["type"] == "sample" and not (is_observation(site) and site["scale"] is None):
            weight = (1.0 if site["scale"] is None else site["scale"]) - is_observation(site)
            total += jnp.sum(weight * site["fn"].log_prob(site["value"]))
    return total
