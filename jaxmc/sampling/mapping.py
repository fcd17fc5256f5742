"""Fit a `Field` to the model of an engine, and carry its chains into the new coordinates."""

from typing import Any

import numpy as np

from jaxmc.adapt.metric import ALWAYS_DENSE
from jaxmc.base.module import PyTree
from jaxmc.core.metrics import LowRankMetric, Metric
from jaxmc.geometry import field
from jaxmc.kernels.field import Field
from jaxmc.kernels.hmc import HMC
from jaxmc.sampling.engine import Engine
from jaxmc.sampling.evaluator import Evaluator

RANK = 8
"""That of the metric after a large map. It is fixed, since each change would compile again."""


class Mapper:
    """Fits maps for one model.

    Attributes:
        evaluator: That of plain HMC, which counts the gradients taken.
    """

    def __init__(self, engine: Engine, init: PyTree, seed: Any) -> None:
        target, self._rng = engine.target, np.random.default_rng(seed)
        plain = HMC(target.log_density, args=target.args, constraints=target.constraints)
        self.evaluator = Evaluator(engine, plain, init)

    def first(self, points: np.ndarray, chains: np.ndarray) -> tuple[dict[str, Any], np.ndarray] | None:
        """From rows of draws: the fields of a `StandardisedHMC`, and the `chains` in its coordinates."""
        site, size = field.Site.at(self._gradient, points, self._rng), points.shape[1]
        structure = field.find(site) if (site.scale > 0).all() else None
        if not (found := structure and field.fit(site, structure)):
            return None
        metric = (
            Metric()
            if size <= ALWAYS_DENSE
            else LowRankMetric(np.ones(size), np.eye(size, RANK), np.ones(RANK))
        )
        return {"hierarchy": found[0], "metric": metric}, found[1](chains)

    def again(self, old: Field, points: np.ndarray, chains: np.ndarray) -> tuple[Field, np.ndarray] | None:
        """A map with the same shapes, and the `chains` in its coordinates."""
        found = field.fit(field.Site.at(self._gradient, points, self._rng), field.Structure.of(old))
        return found and (found[0], found[1](chains))

    def lacks_scales(self, old: Field, points: np.ndarray) -> bool:
        """Whether these draws show scales that the map does not follow."""
        return field.lacks_scales(field.Site.at(self._gradient, points, self._rng), old.parents)

    def _gradient(self, rows: np.ndarray) -> np.ndarray:
        return self.evaluator(rows).gradients
