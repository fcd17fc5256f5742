"""Fit a `Field` to the model of an engine, and carry its chains into the new coordinates."""

from typing import Any

import jax
import numpy as np

from jaxmc.adapt.metric import ALWAYS_DENSE
from jaxmc.base.arrays import flatten_chains
from jaxmc.base.module import PyTree
from jaxmc.core.metrics import LowRankMetric, Metric
from jaxmc.core.state import State
from jaxmc.geometry import field
from jaxmc.kernels.field import Field
from jaxmc.kernels.hmc import HMC
from jaxmc.sampling.engine import Engine
from jaxmc.sampling.starts import evaluate

RANK = 8
"""That of the metric after a large map. It is fixed, since each change would compile again."""


class Mapper:
    """Fits maps for one model, through the program that evaluated its starts.

    Attributes:
        evaluations: The gradients that it has taken.
    """

    def __init__(self, engine: Engine, init: PyTree, seed: Any) -> None:
        target, self._engine, self._init = engine.target, engine, init
        self._plain = HMC(target.log_density, args=target.args, constraints=target.constraints)
        self._rng, self.evaluations = np.random.default_rng(seed), 0
        self._origin = flatten_chains(jax.device_get(self._at(np.zeros((1, engine.layout.size)))[1][0]), 0)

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

    def _gradient(self, rows: np.ndarray) -> np.ndarray:
        count, self.evaluations = self._engine.layout.num_chains, self.evaluations + len(rows)
        # All are started before any is read, so that they overlap with Python's own work.
        made = [self._at(rows[k : k + count] - self._origin)[0].gradient for k in range(0, len(rows), count)]
        return np.concatenate(list(map(flatten_chains, jax.device_get(made))), dtype=float)[: len(rows)]

    def _at(self, offsets: np.ndarray) -> tuple[State, PyTree]:
        padded = np.resize(offsets, (self._engine.layout.num_chains, offsets.shape[1]))
        return evaluate(self._plain, self._init, padded, self._engine.tried.version)
