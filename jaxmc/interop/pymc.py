"""PyMC models."""

import gc
import sys
import weakref
from collections.abc import Callable, Collection, Mapping
from functools import cache, partial
from typing import Any

import jax
import numpy as np

from jaxmc.base import arguments
from jaxmc.functions.precision import working_in
from jaxmc.interop.charts import ANGLE, charted
from jaxmc.interop.model import Model, check_names, check_options, first_entry, sample_model
from jaxmc.interop.program import Named
from jaxmc.interop.pymc_discrete import listed, with_checks_apart
from jaxmc.interop.pymc_graphs import contents, data_of, import_pymc, in_jax, interpreted
from jaxmc.interop.pymc_simulation import Simulator
from jaxmc.sampling.result import Result

_TRANSLATED: weakref.WeakKeyDictionary[Any, tuple[Any, Model]] = weakref.WeakKeyDictionary()
"""The last translation of each model, with its fingerprint. Translating can take as long as sampling."""


def sample_pymc(
    model: Any = None, *, key: jax.Array, init: Mapping[str, Any] | None = None, **options: Any
) -> Result:
    """Sample the posterior of a PyMC model, by default the one whose `with` block this is called in.

    The draws are a dictionary of its free variables, on their own scales, and its deterministics. Discrete
    variables are summed out where that is cheap, and drawn afterwards. PyMC is by Abril-Pla et al. (2023).

    Args:
        key: One random key.
        init: Starting values of some variables, on their own scales. Others start at the model's.
        options: Those of `jaxmc.sample`. `record` is given a dictionary like one draw.

    Example:
        >>> import pymc
        >>> with pymc.Model():
        ...     _ = pymc.Poisson("count", pymc.Gamma("rate", 2, 1), observed=[3, 1, 4])
        ...     result = jaxmc.sample_pymc(key=jax.random.key(0), progress=False)
        >>> bool(abs(result.draws["rate"].mean() - 2.5) < 0.1)
        True
    """
    pymc = import_pymc("sample_pymc")
    import pytensor

    check_options(options)
    model = pymc.Model.get_context(error_if_none=False) if model is None else model
    if not isinstance(model, pymc.Model):
        raise TypeError(
            f"model must be a pymc.Model, but is {model!r}. Pass one, or call this in its with block."
        )
    check_names("init", {} if init is None else init, [rv.name for rv in model.free_RVs])
    _check_not_centred(model)
    with working_in(options.setdefault("dtype", pytensor.config.floatX)):
        read = read_pymc(model, init or {})._replace(place=lambda values: read_pymc(model, values).init)
        return sample_model(read._replace(draw_prior=None) if init else read, key, **options)


def read_pymc(model: Any, init: Mapping[str, Any], hidden: Collection[str] = ()) -> Model:
    """The model with its present data, and without the `hidden` deterministics."""
    import pytensor
    from pymc.logprob.transforms import CircularTransform

    deterministics = [each for each in model.deterministics if each.name not in hidden]
    with interpreted(pytensor.config):
        source = _fingerprint(model), deterministics
        if model not in _TRANSLATED or _TRANSLATED[model][0] != source:
            _TRANSLATED[model] = source, _translate(model, deterministics)
        translated = _TRANSLATED[model][1]
        if init:
            translated = translated._replace(init=_start(model, init))
    names = {each.name for each in (*model.free_RVs, *deterministics)} | set(translated.observed)
    angles = [rv.name for rv in model.free_RVs if isinstance(model.rvs_to_transforms[rv], CircularTransform)]
    simulator = Simulator(model, deterministics)
    labelled = translated._replace(
        dims={name: list(dims) for name, dims in model.named_vars_to_dims.items() if name in names},
        coords={dim: labels for dim, labels in model.coords.items() if labels is not None},
        observed={name: value.copy() for name, value in translated.observed.items()},
        draw_prior=_prior_sampler(model),
        angles=tuple(angles),
        simulators={"prior_predictive": simulator.prior, "posterior_predictive": simulator.posterior},
    )
    return charted(labelled, dict.fromkeys(angles, ANGLE))


def _check_not_centred(model: Any) -> None:
    """Bambi corrects its intercepts only after its own sampling. Its PyMC model holds no sign of that."""
    if "__obs__" not in model.coords or (bambi := sys.modules.get("bambi")) is None:
        return
    for owner in (each for each in gc.get_objects() if type(each) is bambi.Model):
        if owner.backend and owner.backend.model is model:
            parts = owner.conditional_parameters.values()
            if not (owner.center_predictors and any(x.intercept_term and x.common_terms for x in parts)):
                return
    raise ValueError(
        "This model was built by Bambi, which centres the predictors. Its intercept is not the one that "
        "Bambi reports and predicts with. Pass the bambi.Model to sample_bambi, or make it with "
        "center_predictors=False and keep it."
    )


def _fingerprint(model: Any) -> list[Any]:
    """All that a translation depends on. PyTensor's variables are equal only to themselves."""
    import pytensor

    variables = [*model.basic_RVs, *model.deterministics, *model.potentials, *model.rvs_to_values.values()]
    starts = list(model.rvs_to_initial_values.values())
    symbolic = [*variables, *(start for start in starts if hasattr(start, "owner"))]
    return [
        [*symbolic, *model.rvs_to_transforms.values()],
        [*data_of(symbolic), *map(contents, starts)],
        (model.check_bounds, pytensor.config.floatX, jax.enable_x64.value),
    ]


def _translate(model: Any, deterministics: list[Any]) -> Model:
    from pymc.backends.arviz import find_observations
    from pymc.logprob.basic import conditional_logp
    from pytensor.graph.replace import clone_replace

    free, observed = model.free_RVs, model.observed_RVs
    discrete = {rv.name: listed(rv) for rv in free if np.dtype(rv.dtype).kind != "f"}
    _check_variables(model, discrete)
    names, init = [rv.name for rv in free], _start(model, {})
    unconstrained = [model.rvs_to_values[rv] for rv in free]
    whole = [rv for rv in free if rv.name in discrete and model.check_bounds]
    (log_density,), checks = with_checks_apart([model.logp()], [model.rvs_to_values[rv] for rv in whole])
    on_real_line = in_jax(model, unconstrained, [log_density + checks, *model.replace_rvs_by_values(free)])
    given = {rv: rv.type(name=rv.name) for rv in free}
    data = {rv: model.rvs_to_values[rv].copy() for rv in observed}
    logs = conditional_logp(given | data)
    terms = [
        *(logs[value] for value in (data | given).values()),
        *clone_replace(list(model.potentials), given | data),
    ]
    terms, checks = with_checks_apart(terms, [given[rv] for rv in whole])
    derived = clone_replace(deterministics, given | data)
    prior = [sum((each.sum() for each in terms[len(data) :]), checks)] if discrete else []
    on_own_scale = in_jax(model, list(given.values()), [*derived, *terms[: len(data)], *prior])
    labels, observations = [each.name for each in deterministics], [rv.name for rv in observed]

    def evaluate(position: Named) -> tuple[Any, Named]:
        log_density, *values = on_real_line(*(position[name] for name in names))
        return log_density, dict(zip(names, values, strict=True))

    def derive(parameters: Named) -> tuple[Named, Named]:
        values = on_own_scale(*(parameters[name] for name in names))
        return dict(zip(labels, values, strict=False)), dict(
            zip(observations, values[len(labels) :], strict=False)
        )

    def log_prior(parameters: Named) -> Any:
        return on_own_scale(*(parameters[name] for name in names))[-1]

    found = {name: np.array(value) for name, value in find_observations(model).items()}
    return Model(
        evaluate,
        derive,
        partial(_terms, weakref.ref(model)),
        init,
        discrete,
        {},
        {},
        found,
        {},
        log_prior=log_prior,
    )


def _check_variables(model: Any, discrete: Named) -> None:
    """Refuse a variable that cannot be sampled."""
    from pymc.distributions.censored import CensoredRV
    from pymc.distributions.distribution import DiracDeltaRV
    from pymc.distributions.simulator import SimulatorRV
    from pymc.variational.minibatch_rv import MinibatchRandomVariable

    for rv in model.basic_RVs:
        op, is_free, remedy = rv.owner.op, rv in model.free_RVs, None
        if isinstance(op, SimulatorRV):
            remedy = "is a Simulator, so its log density draws random numbers. Use pymc.sample_smc."
        elif isinstance(op, MinibatchRandomVariable):
            remedy = "is observed in minibatches, so its log density draws random numbers. Use all the data."
        elif is_free and rv.name not in discrete and isinstance(op, CensoredRV | DiracDeltaRV):
            remedy = (
                "is not observed, and has mass at single points, so it has no density. Make it a "
                "Deterministic: for a Censored one, clip a variable that is not censored."
            )
        elif rv.name in discrete and discrete[rv.name] is None and np.max(getattr(op, "ndim_supp", 0) or 0):
            remedy = (
                "is a discrete vector whose entries may be tied, as by a fixed total, so that none can "
                "change alone. Write it as one Categorical variable for each trial, or as Binomial ones."
            )
        if remedy:
            raise ValueError(f"{rv.name} {remedy}")


def _terms(reference: Callable[[], Any], position: Named) -> dict[str, tuple[Any, Any]]:
    import pytensor

    model = reference()
    variables = [*model.basic_RVs, *model.potentials]
    with interpreted(pytensor.config):
        outputs = [*model.replace_rvs_by_values(variables), *model.logp(variables, sum=False)]
        function = in_jax(model, [model.rvs_to_values[rv] for rv in model.free_RVs], outputs)
    found = jax.device_get(jax.jit(function)(*(position[rv.name] for rv in model.free_RVs)))
    return {each.name: (found[k], found[len(variables) + k]) for k, each in enumerate(variables)}


def _start(model: Any, init: Mapping[str, Any]) -> Named:
    from pymc.initial_point import make_initial_point_fn

    with np.errstate(all="ignore"):
        point = make_initial_point_fn(model=model, overrides=dict(init), return_transformed=True)(0)
    free = {rv.name: np.asarray(point[model.rvs_to_values[rv].name]) for rv in model.free_RVs}
    for name, value in init.items():
        if (outside := ~np.isfinite(free[name])).any():
            entry = first_entry(name, outside if outside.shape == np.shape(value) else True, value)
            raise ValueError(f"init[{name!r}] must lie inside the support of its prior, but {entry}.")
    # PyMC's own start may lie on a bound, as for some truncated variables.
    return {name: np.nan_to_num(value, posinf=0, neginf=0) for name, value in free.items()}


def _prior_sampler(model: Any) -> Callable[[jax.Array], Named]:
    import pytensor
    from pymc.initial_point import make_initial_point_fn

    @cache
    def compiled() -> Callable[[int], Named]:
        overrides = dict.fromkeys(model.free_RVs, "prior")
        return make_initial_point_fn(model=model, overrides=overrides, return_transformed=True)

    def draw(key: jax.Array) -> Named:
        with interpreted(pytensor.config), np.errstate(all="ignore"):
            point = compiled()(int(arguments.generator(key).integers(2**30)))
        return {rv.name: np.asarray(point[model.rvs_to_values[rv].name]) for rv in model.free_RVs}

    return draw
