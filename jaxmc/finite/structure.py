"""Classes and periods."""

import math
from typing import Any

import numpy as np

from jaxmc.base.arguments import is_traced
from jaxmc.finite.backend import defined
from jaxmc.finite.base import Chain
from jaxmc.finite.graph import Graph, ask


def communicating_classes(chain: Chain) -> list[list[Any]]:
    """The sets of states that can reach each other, in order of their first members."""
    label = chain._known_classes("communicating_classes").label
    return _grouped(chain, np.ones(len(label), bool))


def closed_classes(chain: Chain) -> list[list[Any]]:
    """The communicating classes that are never left."""
    return _grouped(chain, chain._known_classes("closed_classes").closed)


def transient_classes(chain: Chain) -> list[list[Any]]:
    """The communicating classes that are left for good."""
    return _grouped(chain, ~chain._known_classes("transient_classes").closed)


def transient_states(chain: Chain) -> list[Any]:
    """The states outside every closed class, in the order of the rows."""
    return chain._labels.listed(np.flatnonzero(~chain._known_classes("transient_states").closed))


def absorbing_states(chain: Chain) -> list[Any]:
    """The states that are never left."""
    label, closed, _ = chain._known_classes("absorbing_states")
    return chain._labels.listed(np.flatnonzero(closed & (np.bincount(label)[label] == 1)))


def period(chain: Chain, state: Any = None) -> Any:
    """The greatest common divisor of the times at which `state` can return, or 0 if it cannot.

    Without a state, the least common multiple of the closed classes' periods.
    """
    if state is not None:
        mask = chain._labels.mask("state", state)
        found = chain._answer((chain._cycles.period * mask).sum(), _one(mask))
    elif is_traced(chain._graph):
        found = chain._answer(ask(_common_period, chain._graph).astype(chain._rows.dtype).sum())
    else:
        return _least_multiple(chain._graph)
    return found if is_traced(found) else int(found)


def is_irreducible(chain: Chain) -> Any:
    """Whether every state can reach every other."""
    return chain._holds(~chain._classes.label.any())


def is_aperiodic(chain: Chain) -> Any:
    """Whether every closed class has period 1."""
    return chain._holds((~chain._classes.closed | (chain._cycles.period == 1)).all())


def is_ergodic(chain: Chain) -> Any:
    """Whether the chain is irreducible and aperiodic."""
    return is_irreducible(chain) & is_aperiodic(chain)


def num_unit_eigenvalues(chain: Chain) -> Any:
    """How many eigenvalues have modulus 1. The chain forgets its start if there is only one."""
    return (chain._cycles.period * chain._classes.root).sum()


def _one(mask: Any) -> Any:
    return defined(mask.sum() == 1, lambda: ValueError("state must be one state."))


def _least_multiple(graph: Graph) -> int:
    return math.lcm(*np.unique(graph.cycles().period[graph.classes().root]).tolist())


def _common_period(graph: Graph) -> Any:
    """As two numbers that add up to it, since one float32 would round it."""
    period = _least_multiple(graph)
    return np.array([period, period - int(np.float32(period))], np.float32)


def _grouped(chain: Chain, chosen: np.ndarray) -> list[list[Any]]:
    members = np.flatnonzero(chosen)
    label = chain._classes.label[members]
    names = chain._labels.listed(members[np.argsort(label, kind="stable")])
    ends = np.cumsum(np.unique(label, return_counts=True)[1]).tolist()
    return [names[start:end] for start, end in zip([0, *ends], ends, strict=False)]
