"""Sum a model's discrete variables out of its log density, and draw them again given the parameters."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.noise import scramble, step_key
from jaxmc.interop.enumeration.elimination import Elimination, leave_one_out
from jaxmc.interop.enumeration.factors import FactorGraph, Factors
from jaxmc.interop.enumeration.tables import Budget, Table, TooCostlyError
from jaxmc.interop.program import Bound, Named

AUXILIARY = "_auxiliary"
"""A standard normal coordinate, for a model that would otherwise be left with no continuous one."""

MOST_TRIALS = 16
"""If not all sites can be summed out, this many are tried one by one. Each trial traces the model again."""

MOST_PADDED = 16
"""Lists of up to this many values are padded to one length, if they cannot be summed as they are."""

ASKED = Budget(2**26, 2**26, 2**26)
"""For sites that the user has marked for enumeration, only memory is a limit."""


class Summed:
    """A model with the sites in `domains` summed out. `domains` lists the values of each.

    Args:
        evaluate: From a position, the log density and the parameters on their own scales.
        joint: From those parameters, the rest of the log density and the terms of the observations.
        width: Pad each list to this length with values of no mass. Coupled chains then have equal steps.

    Attributes:
        init: The model's, without these sites.
        density: The marginal log density, of a position like `init`.
        constrain: From such a position, the other parameters.
        draw: From those, an exact draw of these sites.
    """

    def __init__(
        self,
        evaluate: Bound,
        joint: Bound,
        init: Named,
        domains: Mapping[str, Sequence[Any]],
        budget: Budget,
        width: int = 0,
    ) -> None:
        for values in domains.values():
            budget.check([len(values)], 1)
        self._counts = [len(values) for values in domains.values()]
        domains = {name: (*values, *[values[0]] * (width - len(values))) for name, values in domains.items()}
        self.sites, self._domains, self._budget, self._joint = list(domains), domains, budget, joint
        self._whole, self._constrain = init, evaluate.part(1)
        self._starts = {name: np.zeros_like(init[name]) for name in domains}
        self._sizes = np.concatenate([np.full(init[name].size, len(domains[name])) for name in domains])
        self.init = {name: value for name, value in init.items() if name not in domains}
        if not any(value.size and value.dtype.kind == "f" for value in self.init.values()):
            self.init[AUXILIARY] = np.zeros((), jnp.result_type(float))
        marginal = self._tabulated(lambda position: (evaluate(position)[0], {}), init)

        def log_density(position: Named) -> Any:
            constant, tables, _ = marginal(position)
            total = constant + Elimination(tables, self._sizes, budget).log_total
            return total - position[AUXILIARY] ** 2 / 2 if AUXILIARY in position else total

        self.density = Bound.of(log_density, self.init)
        self.constrain = Bound.of(self._others, self.init)
        given = self._tabulated(self._total, self._mixed)
        self.draw = Bound.of(lambda parameters: self._drawn(given, parameters), self.constrain.program.shapes)

    @cached_property
    def log_likelihood(self) -> Bound | None:
        """From the other parameters, each observation's log density given all the other observations."""
        with suppress(TooCostlyError):
            apart = self._tabulated(self._parts, self._mixed)

            def terms(parameters: Named) -> Named:
                return leave_one_out(*apart(parameters)[1:], self._sizes, self._budget)

            return Bound.of(terms, self.constrain.program.shapes)
        return None

    @property
    def _mixed(self) -> Named:
        """The shapes of the other parameters on their own scales, and of these sites in a position."""
        return self._constrain.program.shapes | self._starts

    def _tabulated(self, function: Callable[[Named], Any], like: Named) -> Callable[[Named], Factors]:
        graph = FactorGraph(function, like, self.sites)

        def factors(given: Named) -> Factors:
            position = {name: (self._starts | given)[name] for name in like}
            found, first = graph.factors(position, self._domains, self._budget), 0
            for count, (name, start) in zip(self._counts, self._starts.items(), strict=True):
                if (width := len(self._domains[name])) > count:
                    logs = jnp.where(np.arange(width)[:, None] < count, 0.0, -jnp.inf)
                    found.tables.append(Table(logs, (start.size,), (first + np.arange(start.size),)))
                first += start.size
            return found

        return factors

    def _others(self, position: Named) -> Named:
        parameters = self._constrain({name: (self._starts | position)[name] for name in self._whole})
        extra = {AUXILIARY: position[AUXILIARY]} if AUXILIARY in position else {}
        return {name: value for name, value in parameters.items() if name not in self.sites} | extra

    def _reported(self, values: Named) -> Named:
        """These sites as parameters, which may have entries that a position has not."""
        parameters = self._constrain(
            {
                name: values[name] if name in self.sites else jnp.zeros_like(leaf)
                for name, leaf in self._whole.items()
            }
        )
        return {name: parameters[name] for name in self.sites}

    def _parts(self, mixed: Named) -> tuple[Any, Named]:
        return self._joint(mixed | self._reported(mixed))

    def _total(self, mixed: Named) -> tuple[Any, Named]:
        rest, terms = self._parts(mixed)
        return rest + sum(jnp.sum(each) for each in terms.values()), {}

    def _drawn(self, given: Callable[[Named], Factors], parameters: Named) -> Named:
        ranks = Elimination(given(parameters).tables, self._sizes, self._budget).draw(_key_from(parameters))
        values, first = {}, 0
        for name, start in self._starts.items():
            own, first = ranks[first : first + start.size].reshape(start.shape), first + start.size
            listed = np.asarray(self._domains[name], start.dtype)
            is_range = (np.diff(listed) == 1).all()
            values[name] = (
                listed[0] + own.astype(start.dtype) if is_range else jnp.take(listed, own, mode="clip")
            )
        return self._reported(values)


def summed_out(
    evaluate: Bound, joint: Bound, init: Named, domains: Mapping[str, Sequence[Any]], marked: Sequence[str]
) -> Summed | None:
    """With as many of the sites in `domains` summed out as is cheap. Those `marked` may cost more."""
    # A site that sets another's bounds changes what the other's unconstrained value means.
    needs = evaluate.part(1).program.needs()
    tied = {name for own, each in needs.items() for name in each.position if name != own}
    tied |= {own for own, each in needs.items() if each.position - {own}}
    sites = [name for name in domains if name not in tied]

    def attempt(names: Sequence[str]) -> Summed | None:
        budget = ASKED if set(names) <= set(marked) else Budget()
        lengths = {len(domains[name]) for name in names}
        for width in (0, max(lengths)) if len(lengths) > 1 and max(lengths) <= MOST_PADDED else (0,):
            with suppress(TooCostlyError):
                return Summed(evaluate, joint, init, {name: domains[name] for name in names}, budget, width)
        return None

    best = attempt(sites) if sites else None
    if best is None and len(sites) > 1:
        # Gibbs updates do worst on the sites with the most configurations.
        sites.sort(key=lambda name: (name not in marked, -init[name].size * math.log(len(domains[name]))))
        for name in sites[:MOST_TRIALS]:
            best = attempt([*(best.sites if best else ()), name]) or best
    return best


def _key_from(parameters: Named) -> jax.Array:
    """A hash of the real parameters. So a draw's discrete part is the same whenever it is worked out."""
    reals = [jnp.ravel(value) for value in parameters.values() if value.dtype.kind == "f"]
    words = jnp.concatenate([jax.lax.bitcast_convert_type(each, jnp.uint32).ravel() for each in reals])
    weights = np.random.default_rng(0).integers(2**32, size=(2, words.size), dtype=np.uint32) | 1
    return step_key(scramble(((words ^ (words >> 16)) * weights).sum(1, dtype=jnp.uint32)), 0)
