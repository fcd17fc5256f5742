"""Sample a model from another library, once it is written as two JAX functions."""

import dataclasses
import inspect
import numbers
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.base import arguments
from jaxmc.core.composite import no_density
from jaxmc.functions.precision import snapshot
from jaxmc.interop.enumeration.blocks import block_for
from jaxmc.interop.enumeration.summing import AUXILIARY, Summed, summed_out
from jaxmc.interop.program import Bound, Named, Program
from jaxmc.kernels.categorical import Categorical
from jaxmc.results.coordinates import axis_names, check_labels, plain_labels
from jaxmc.results.pointwise import at_each_draw, log_likelihood_at
from jaxmc.sampling.prior import Prior
from jaxmc.sampling.result import Result
from jaxmc.sampling.sample import sample
from jaxmc.sampling.starts import NoStartError

MOST_LISTED = 256
"""A site of more values than this that is not summed out gets a random walk, and not Gibbs updates."""

_SUMMED: weakref.WeakKeyDictionary[Any, dict[Any, Summed | None]] = weakref.WeakKeyDictionary()
"""A cache of marginalised models. Its key, `Model.evaluate`, changes whenever a model or its data do."""

_FROM_THE_MODEL = {"log_density", "args", "constraints"}


class Model(NamedTuple):
    """What `sample_model` needs. Dictionaries are keyed by the model's own names.

    Attributes:
        evaluate: From an unconstrained position, the log density and the constrained parameters.
        derive: From the constrained parameters, the deterministics and the pointwise log likelihood.
        terms: From a position, each random variable's value and its log density, entry by entry.
        init: One position.
        discrete: The possible values of each discrete parameter, or None for a count with no fixed bounds.
        term_dims: The axes of an observation's log likelihood, where they are not those of its data.
        draw_prior: From a key, one position drawn from the prior. It runs on the host, not under `jit` or
            `vmap`, and raises if a prior is improper. None if the user has chosen `init`.
        place: From starting values of some variables on their own scales, a position.
        log_prior: From the constrained parameters, all of their log density but the pointwise log likelihood.
            Only a model with discrete parameters needs it.
        enumerated: The discrete parameters that the user has marked to be summed out.
        dim_order: The order in which an export must have these axes.
        angles: The variables that go round from -pi to pi.
        simulators: Under "prior_predictive", a function of a key and a number of draws. Under
            "posterior_predictive", one of the draws, a key and any new arguments and keywords. It also says
            whether the data are new.
    """

    evaluate: Callable[[Named], tuple[Any, Named]]
    derive: Callable[[Named], tuple[Named, Named]]
    terms: Callable[[Named], dict[str, tuple[Any, Any]]]
    init: Named
    discrete: Named
    dims: Named
    coords: Named
    observed: Named
    term_dims: Named
    draw_prior: Callable[[jax.Array], Named] | None = None
    place: Callable[[Named], Named] | None = None
    log_prior: Any = None
    enumerated: tuple[str, ...] = ()
    angles: tuple[str, ...] = ()
    simulators: Any = None
    dim_order: tuple[str, ...] = ()


def check_options(options: Mapping[str, Any], hint: str = "") -> None:
    """Refuse what `sample` would not take, before any slow work."""
    allowed = set(inspect.signature(sample).parameters) - _FROM_THE_MODEL
    if unknown := set(options) - allowed:
        listed = ", ".join(sorted(allowed))
        raise TypeError(f"{min(unknown)}= is not an option. They are {listed}. {hint}".strip())


def check_names(argument: str, given: Any, names: Any) -> None:
    """Refuse anything but a dictionary whose keys are among `names`."""
    if not isinstance(given, Mapping):
        raise TypeError(f"{argument} must be a dictionary keyed by name, but is a {type(given).__name__}.")
    if unknown := set(given) - set(names):
        raise ValueError(f"{argument} has an entry {unknown.pop()!r}, but may only have {sorted(names)}.")


def chain_by_chain(starts: Any, names: Any) -> list[Named]:
    """The starting values of each chain, from a dictionary of them along a leading axis."""
    check_names("starts", starts, names)
    if len(lengths := {np.shape(value)[:1] for value in starts.values()}) != 1 or () in lengths:
        raise ValueError("Each entry of starts must have a leading axis of chains, all of one length.")
    return [dict(zip(starts, row, strict=True)) for row in zip(*starts.values(), strict=True)]


def sample_model(
    model: Model, key: jax.Array, record: Any = None, discrete: Any = None, **options: Any
) -> Result:
    """Sample in unconstrained coordinates, and return constrained draws, deterministics and annotations."""
    if not model.init:
        raise ValueError("The model has no unobserved random variable, so there is nothing to sample.")
    if record is not None:
        arguments.function("record", record)
    model = model._replace(init=snapshot(model.init, integers=False))
    check_names("discrete", discrete or {}, model.discrete)
    sites = model.discrete | {name: _listed(each) for name, each in (discrete or {}).items()}
    # Each of the model's functions is traced once. Every other function is extracted from those traces.
    evaluate = Bound.of(model.evaluate, model.init)
    constrain, init = evaluate.part(1), dict(model.init)
    derive = Bound.of(model.derive, constrain.program.shapes)
    deterministics = derive.part(0)
    _check_moves(constrain.program)
    annotations = _annotations(model, constrain.program.shapes | deterministics.program.shapes)
    if summed := _summed(model, evaluate, derive, sites):
        density, constrain = summed.density, summed.constrain
        init = {name: init.get(name, value) for name, value in summed.init.items()}
    else:
        density = evaluate.part(0)
    for name, values in sites.items():
        if name in init and not callable(values):
            walks = name not in (discrete or {}) and len(values or ()) > MOST_LISTED
            sites[name], init[name] = block_for(density, init, name, None if walks else values)

    # The verdict matches a discrete site's draws to its entries in the position, which may be fewer.
    shapes = constrain.program.shapes
    partial_sites = {name: x for name, x in init.items() if name in sites and x.shape != shapes[name].shape}

    def filled(given: Named) -> Named:
        parameters = constrain(jax.tree.map(np.zeros_like, init) | given)
        return {name: parameters[name] for name in given}

    def keep(position: Named) -> Any:
        parameters = constrain(position)
        if summed and (record is not None or AUXILIARY in parameters):
            parameters |= summed.draw(parameters)
            parameters.pop(AUXILIARY, None)
        if record is None:
            return (
                parameters
                | _checkable(deterministics, parameters)
                | {name: position[name] for name in partial_sites}
            )
        return record(parameters | deterministics(parameters))

    blocks = {name: update for name, update in sites.items() if name in init}
    options |= {"discrete": blocks or None, "record": Bound.of(keep, init)}
    if options.get("starts") is not None:
        options["starts"] = _placed(model, options["starts"], init)
    elif model.draw_prior:
        options["starts"] = Prior(partial(_from_prior, model.draw_prior, init))
    try:
        result = sample(density.program, init, key=key, args=(density.data,), **options)
    except NoStartError:
        raise ValueError(_impossible(model)) from None
    if summed:
        note = f"Summed out, and then drawn given the parameters: {_few(summed.sites)}."
        result = dataclasses.replace(result, notes=[note, *result.notes])
    if record is None:
        return _completed(
            result, derive, summed, Bound.of(filled, partial_sites) if partial_sites else None, annotations
        )
    # A recorded array may have any shape, whatever its name.
    annotations |= {"dims": {name: annotations["dims"][name] for name in model.observed}, "angles": []}
    annotations.pop("posterior_predictive", None)
    return dataclasses.replace(result, annotations=annotations)


def first_entry(name: str, flags: Any, values: Any) -> str:
    """The first flagged entry, for an error message. `flags` may lack the last axes of `values`."""
    flags, values = np.asarray(flags), np.asarray(values)
    where = tuple(np.argwhere(flags)[0].tolist())
    if values.shape[: flags.ndim] != flags.shape:  # The value is broadcast.
        fits = values.ndim <= flags.ndim and values.shape[-1:] in ((), (1,), flags.shape[-1:])
        values = np.broadcast_to(values, flags.shape) if fits else np.full(flags.shape, str(values))
    others = f", and {flags.sum() - 1:,} more of its entries fail too" if flags.sum() > 1 else ""
    return f"{name}{list(where) if where else ''} is {values[where]}{others}"


def _impossible(model: Model) -> str:
    """The error message for a model with no valid start, which names the site at fault."""
    # Report a NaN first: an infinity may only mean that a discrete variable started badly.
    found = sorted(model.terms(model.init).items(), key=lambda item: not np.isnan(item[1][0]).any())
    for name, (value, terms) in found:
        if not np.isfinite(terms).all():
            entry = first_entry(name, ~np.isfinite(terms), value)
            return (
                f"The model has no valid start, because the log density of {name!r} is not finite: {entry}. "
                "Check that this lies in the support of its distribution, and that neither it nor the data "
                "behind the distribution's parameters hold a NaN. Or pass another init=."
            )
    return "The model's gradient is not finite at any start. Look for a root or a division at zero."


def _placed(model: Model, starts: Named, init: Named) -> Named:
    """Positions like `init`, from a value of some variables for each chain."""
    if model.place is None:
        raise TypeError("This model takes no starts=, since it is sampled with its predictors centred.")
    rows = list(map(model.place, chain_by_chain(starts, model.init)))
    return {name: np.stack([row[name] if name in starts else x for row in rows]) for name, x in init.items()}


def _from_prior(draw_prior: Callable[[jax.Array], Named], init: Named, key: jax.Array) -> Named:
    """A position like `init`. Its discrete sites keep the starts that the data allow."""
    drawn = draw_prior(key)
    return {name: drawn.get(name, x) if x.dtype.kind == "f" else x for name, x in init.items()}


def _listed(given: Any) -> Any:
    """An entry of `discrete=`: an update as it is, or a list of values."""
    if callable(given):
        return given
    values = Categorical(no_density, given).values
    if not all(isinstance(each, numbers.Integral) or each.is_integer() for each in values):
        raise ValueError(f"discrete must list whole numbers, but has {given!r}.")
    return tuple(map(int, values))


def _summed(model: Model, evaluate: Bound, derive: Bound, sites: Named) -> Summed | None:
    domains = {name: values for name, values in sites.items() if values and not callable(values)}
    if not domains:
        return None
    known, request = _SUMMED.setdefault(model.evaluate, {}), tuple(domains.items())
    if request not in known:
        pointwise = derive.part(1)
        joint = Bound.of(lambda given: (model.log_prior(given), pointwise(given)), derive.program.position)
        known[request] = summed_out(evaluate, joint, model.init, domains, model.enumerated)
    return known[request]


def _few(names: list[str]) -> str:
    return ", ".join(names[:4]) + f" and {len(names) - 4:,} more" * (len(names) > 4)


def _checkable(deterministics: Bound, parameters: Named) -> Named:
    """The deterministic quantities as the verdict and the stopping rule see them.

    One that reads the data is left out, since it would tie the compiled program to their values. So is one
    of a site that is summed out. A value that is not finite counts as 0: it may be by design, and says
    nothing about the chains.
    """
    values = deterministics(jax.tree.map(jnp.zeros_like, deterministics.program.position) | parameters)
    return {
        name: jnp.nan_to_num(values[name], posinf=0, neginf=0)
        for name, needs in deterministics.program.needs().items()
        if needs.position and needs.position <= set(parameters) and not needs.data and values[name].size
    }


def _completed(
    result: Result, derive: Bound, summed: Summed | None, fill: Bound | None, annotations: Named
) -> Result:
    """`result` with all its discrete and deterministic quantities, and the means to get the likelihood."""
    draws = {name: result.draws[name] for name in derive.program.position if name in result.draws}
    deterministics, pointwise = derive.part(0), derive.part(1)
    checked = {name: draws[name] for name in fill.program.position} if fill else {}
    if fill:
        draws |= _at_each(fill, draws, "The draws of the discrete variables")
    if summed and AUXILIARY not in summed.init:
        draws |= _at_each(summed.draw, draws, "The draws of the discrete variables", check=False)
    if deterministics.program.shapes:
        draws |= _at_each(deterministics, draws, "The deterministic quantities")
    if pointwise.program.shapes:
        annotations = annotations | {"log_likelihood": partial(_log_likelihood, pointwise, summed)}
    complete = partial(_completed, derive=derive, summed=summed, fill=fill, annotations=annotations)
    return dataclasses.replace(
        result, draws=draws, annotations=annotations | {"complete": complete, "checked": checked}
    )


def _at_each(function: Bound, draws: Named, what: str, check: bool = True) -> Named:
    given, remedy = (
        {name: draws[name] for name in function.program.position},
        "Choose what to keep with record=.",
    )
    return at_each_draw(function.program, given, (function.data,), what, remedy, check)


def _log_likelihood(conditional: Bound, summed: Summed | None, draws: Named) -> Named:
    # With no other parameter, no draw would differ from another.
    has_marginal = summed is not None and AUXILIARY not in summed.init
    pointwise = (summed.log_likelihood if summed and has_marginal else None) or conditional
    parameters = {name: draws[name] for name in pointwise.program.position}
    return log_likelihood_at(pointwise.program, parameters, (pointwise.data,))


def _check_moves(constrain: Program) -> None:
    for name, needs in constrain.needs().items():
        if not needs.position and name in constrain.position and constrain.position[name].size:
            raise ValueError(
                f"The model ignores the value that it is given for {name}, so that cannot be sampled. In "
                "NumPyro, put a scope inside a scan's body, and not around the scan."
            )


def _annotations(model: Model, variables: Named) -> Named:
    shapes = {name: value.shape for name, value in (variables | model.observed).items()}
    coords = {str(dim): plain_labels(labels) for dim, labels in model.coords.items()}
    check_labels(shapes, model.dims, coords)
    dims = {name: axis_names(name, len(shape), model.dims.get(name, ())) for name, shape in shapes.items()}
    return {
        "dims": dims,
        "coords": coords,
        "observed_data": model.observed,
        "term_dims": model.term_dims,
        "dim_order": list(model.dim_order),
        "angles": list(model.angles),
        **(model.simulators or {}),
    }
