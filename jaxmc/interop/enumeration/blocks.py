"""A kernel and a start for each discrete site that is not summed out."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxmc.core.composite import no_density
from jaxmc.functions.program import compiled
from jaxmc.interop.enumeration.factors import FactorGraph
from jaxmc.interop.enumeration.ordering import neighbours
from jaxmc.interop.enumeration.tables import Budget, TooCostlyError, added_at, picked
from jaxmc.interop.program import Bound, Named
from jaxmc.kernels.categorical import Categorical
from jaxmc.kernels.chromatic import ChromaticGibbs, Colouring
from jaxmc.kernels.integer_walk import IntegerWalk

SWEEPS = 3
"""Sweeps of `IntegerWalk` for each HMC trajectory of the continuous parameters. They cost about the same."""

_JUMPS = np.array([0, *(sign * 2**power for power in range(25) for sign in (1, -1))])
"""How far a count is moved in the search for a start that the data allow."""


def block_for(density: Bound, init: Named, name: str, values: Sequence[Any] | None) -> tuple[Any, np.ndarray]:
    """The site's update in `Gibbs`, by its `values` or else by a walk, and a start that the data allow."""
    colouring = _colouring(density, init, name) if init[name].size > 1 else None
    start = init[name]
    if values is None:
        kernel: Any = IntegerWalk(no_density, colouring=colouring, num_sweeps=SWEEPS)
        candidates = np.add.outer(_JUMPS, start)
    else:
        kernel = (
            ChromaticGibbs(no_density, values, colouring=colouring)
            if colouring
            else Categorical(no_density, values)
        )
        start = np.where(np.isin(start, values), start, values[0])
        candidates = np.stack([start, *(np.full(start.shape, value) for value in values[: len(_JUMPS)])])
    local = colouring.local if colouring else density
    return kernel, _possible(lambda value: local(init | {name: value}), candidates.astype(init[name].dtype))


def _possible(local: Callable[[Any], Any], candidates: np.ndarray) -> np.ndarray:
    """Each entry's first candidate at which its terms are finite, such as a population above its catch."""
    finite = np.isfinite(jax.device_get(compiled(partial(jax.lax.map, local))(candidates)))
    first = finite.argmax(0)
    return np.take_along_axis(candidates, np.broadcast_to(first, candidates.shape[1:])[None], 0)[0, ...]


def _colouring(density: Bound, init: Named, name: str) -> Colouring | None:
    graph = FactorGraph(lambda position: (density(position), {}), init, [name])
    size, rows = init[name].size, list[np.ndarray]()

    def local(position: Named) -> jax.Array:
        total = jnp.zeros(size)
        rows.clear()
        for table in graph.factors(position, None, Budget()).tables:
            rows.append(variables := table.variables())
            variables = np.sort(variables, 1)
            row, slot = np.nonzero((variables >= 0) & (np.diff(variables, axis=1, prepend=-1) != 0))
            order = np.argsort(variables[row, slot], kind="stable")
            terms = picked(table.values.ravel(), table.places().ravel()[row[order]])
            total += added_at(terms, variables[row, slot][order], size) if len(row) else 0
        return total.reshape(init[name].shape)

    try:
        traced = Bound.of(local, init)
    except TooCostlyError:
        return None
    colours = np.full(size, -1, np.int32)
    for entry, others in enumerate(neighbours(size, rows)):
        taken = set(colours[list(others)].tolist())
        colours[entry] = next(colour for colour in itertools.count() if colour not in taken)
    function = Partial(_called, Partial(traced.program), traced.data)
    return Colouring(function, colours.reshape(init[name].shape), int(colours.max()) + 1)


def _called(program: Callable[..., Any], data: Any, position: Named, *_: Any) -> Any:
    return program(position, data)
