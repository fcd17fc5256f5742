"""A result as ArviZ and notebooks want it."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxmc.base import arguments, markup
from jaxmc.base.module import PyTree
from jaxmc.base.optional import require
from jaxmc.core.posterior import Posterior
from jaxmc.kernels.nuts import NUTS
from jaxmc.results.coordinates import axis_names, check_labels, named_leaves, plain_labels
from jaxmc.results.pointwise import log_likelihood_at
from jaxmc.results.verdict import has_momentum

if TYPE_CHECKING:
    from jaxmc.sampling.result import Result

HTML_ROWS, HTML_NUMBERS = 20, 10**7
"""The rows that a notebook shows, and the most numbers that it summarises unasked: about a second's work."""

_SAMPLE_DIMS = ("chain", "draw")


def to_arviz(
    result: "Result",
    *,
    log_likelihood: bool | Callable[..., PyTree] | None = None,
    dims: Mapping[str, Any] | None = None,
    coords: Mapping[str, Any] | None = None,
) -> Any:
    """The result as an `xarray.DataTree`, for ArviZ.

    Args:
        log_likelihood: Whether to evaluate each observation's log likelihood at each draw, for `arviz.loo`.
            By default it is, where the model gives it. Or a function `log_likelihood(draw, *args)` that
            returns those terms, as an array or a dictionary of arrays.
        dims: For a variable, the names of its axes. These add to the model's own.
        coords: For the name of an axis, its labels. These add to the model's own.
    """
    xarray = require("xarray", "to_arviz")
    notes = result.annotations
    groups = {
        "posterior": dict(named_leaves(result.draws)),
        "log_likelihood": _pointwise(result, log_likelihood),
        "observed_data": notes.get("observed_data", {}),
        "sample_stats": _statistics(result),
    }
    shapes = {name: leaf.shape[2:] for name, leaf in (groups["log_likelihood"] | groups["posterior"]).items()}
    shapes |= {name: np.shape(leaf) for name, leaf in groups["observed_data"].items()}
    given, own = dict(dims or {}), notes.get("dims", {})
    axes = {name: own[name][: len(shape)] for name, shape in shapes.items() if name in own} | given
    labels = notes.get("coords", {}) | {dim: plain_labels(each) for dim, each in (coords or {}).items()}
    check_labels(shapes, axes, labels)
    if taken := set(shapes) & set(_SAMPLE_DIMS):
        raise ValueError(f"ArviZ keeps the name {min(taken)!r} for an axis. Give that variable another name.")

    def dataset(group: str) -> Any:
        leading = () if group == "observed_data" else _SAMPLE_DIMS
        variables, indexes = {}, {}
        for name, values in groups[group].items():
            known = axes | notes.get("term_dims", {}) if group == "log_likelihood" else axes
            names = [*leading, *axis_names(name, np.ndim(values) - len(leading), known.get(name, ()))]
            variables[_legal(name)] = [_legal(dim) for dim in names], values
            for dim, length in zip(names, np.shape(values), strict=True):
                indexes[_legal(dim)] = labels.get(dim, np.arange(length))
        return xarray.Dataset(variables, indexes, {"inference_library": "jaxmc"})

    return xarray.DataTree.from_dict({group: dataset(group) for group in groups if groups[group]})


def result_html(result: "Result") -> str:
    """The first rows of the summary with the verdict, or the verdict alone if the draws are very many."""
    if arguments.tree_size(result.draws) <= HTML_NUMBERS:
        return result.summary(max_rows=HTML_ROWS, show=False)._repr_html_()
    return markup.paragraphs([result._headline(), *result.problems, "Call summary() for the estimates."])


def _legal(name: str) -> str:
    """A `DataTree` reads a slash as a path, and NumPyro's scopes put slashes in names."""
    return name.replace("/", ".")


def _statistics(result: "Result") -> dict[str, np.ndarray]:
    info = result.info
    statistics = {
        "lp": result.log_density,
        "acceptance_rate": info.acceptance_rate,
        "diverging": info.diverging,
        "n_steps": info.num_evaluations,
    }
    # ArviZ reads an energy as Hamiltonian, and would find fault with that of any other kernel.
    if has_momentum(result.kernel):
        statistics["energy"] = info.energy
    if (step_size := getattr(result.kernel, "step_size", None)) is not None:
        statistics["step_size"] = np.full(result.log_density.shape, step_size)
    if isinstance(result.kernel, NUTS):
        deepest = 2 ** (result.kernel.max_depth - 1)
        statistics["reached_max_treedepth"] = info.num_evaluations >= deepest * result.thin
        if result.thin == 1:
            statistics["tree_depth"] = np.ceil(np.log2(info.num_evaluations + 1)).astype(int)
    return statistics


def _pointwise(result: "Result", wanted: Any) -> dict[str, np.ndarray]:
    if wanted is False:
        return {}
    if wanted is None or wanted is True:
        if "log_likelihood" in result.annotations:
            return result.annotations["log_likelihood"](result.draws)
        density = result.kernel.log_density
        if isinstance(density, Posterior) and result.has_target:
            terms = _terms(result, density.log_likelihood)
            # A likelihood that is already summed would pass for a single observation.
            if all(leaf.ndim > 2 for leaf in terms.values()):
                return terms
        if wanted is None:
            return {}
        raise ValueError(
            "log_likelihood=True needs a NumPyro or PyMC model, or a jaxmc.Posterior whose likelihood "
            "returns a term for each observation, sampled without record=. Or pass a function of a draw."
        )
    arguments.function("log_likelihood", wanted)
    return _terms(result, wanted)


def _terms(result: "Result", function: Callable[..., PyTree]) -> dict[str, np.ndarray]:
    # A new closure, or JAX would reuse a program that holds old values of what `function` closes over.
    terms = log_likelihood_at(lambda *given: function(*given), result.draws, result.kernel.args)
    return dict(named_leaves(terms if isinstance(terms, Mapping) else {"observed": terms}))
