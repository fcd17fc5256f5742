"""Other coordinates for sites whose own give an improper density: angles, directions, masked entries."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.constraints import Constraint, periodic, unit_vector
from jaxmc.functions.program import compiled
from jaxmc.interop.model import Model
from jaxmc.interop.program import Named


class Chart(Protocol):
    """A map between the sampler's coordinates of one site, and those that its model is written in."""

    def value(self, point: Any) -> tuple[Any, Any]:
        """The model's coordinates, and the log density of any auxiliary ones, such as a radius."""

    def point(self, value: np.ndarray) -> np.ndarray:
        """The sampler's coordinates."""


class Constrained(NamedTuple):
    """A site on a circle or a sphere, as the direction of a point, so that chains can wrap round."""

    constraint: Constraint

    def value(self, point: Any) -> tuple[Any, Any]:
        return self.constraint.constrain(point)

    def point(self, value: np.ndarray) -> np.ndarray:
        return np.asarray(compiled(self.constraint.unconstrain)(value))


ANGLE, DIRECTION = Constrained(periodic(-np.pi, np.pi)), Constrained(unit_vector)


class Subset(NamedTuple):
    """Only the entries in `mask` count. The model ignores the rest, which are held as they are in `whole`."""

    mask: np.ndarray
    whole: np.ndarray

    def value(self, point: Any) -> tuple[Any, Any]:
        rows = jnp.asarray(self.whole).reshape(-1, *point.shape[1:])
        return rows.at[np.flatnonzero(self.mask)].set(point).reshape(self.whole.shape), 0.0

    def point(self, value: np.ndarray) -> np.ndarray:
        return value[self.mask]


def charted(model: Model, charts: Mapping[str, Chart]) -> Model:
    """`model`, with some sites in other coordinates. One that is left with no entries leaves the position."""
    if not charts:
        return model
    init = _points(charts, model.init)
    empty = {name: init.pop(name) for name in charts if not init[name].size}

    def values(position: Named) -> tuple[Named, Any]:
        position = position | empty
        pairs = {name: chart.value(position[name]) for name, chart in charts.items()}
        return position | {name: pair[0] for name, pair in pairs.items()}, sum(x for _, x in pairs.values())

    def evaluate(position: Named) -> tuple[Any, Named]:
        own, extra = values(position)
        log_density, parameters = model.evaluate(own)
        return log_density + extra, parameters

    def draw_prior(draw: Any, key: jax.Array) -> Named:
        points = _points(charts, draw(key))
        return {name: points[name] for name in init}

    return model._replace(
        evaluate=evaluate,
        terms=lambda position: model.terms(values(position)[0]),
        init=init,
        discrete={name: listed for name, listed in model.discrete.items() if name in init},
        draw_prior=model.draw_prior and partial(draw_prior, model.draw_prior),
    )


def _points(charts: Mapping[str, Chart], values: Named) -> Named:
    return values | {name: chart.point(np.asarray(values[name])) for name, chart in charts.items()}
