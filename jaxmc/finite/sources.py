"""Chains from weights and graphs, and graphs from chains."""

from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
import scipy

from jaxmc.base import arguments
from jaxmc.base.arguments import is_traced, namespace
from jaxmc.base.arrays import constant
from jaxmc.finite import stochastic, tables
from jaxmc.finite.backend import defined
from jaxmc.finite.base import AnyChain, Chain
from jaxmc.finite.encoding import GAP, encode
from jaxmc.finite.labels import Labels, unmasked
from jaxmc.finite.sparse import Sparse, check_dense, is_sparse

DeadEnds = Literal["stay", "teleport"] | None

DENSE_STATES = 1000
"""By default, a graph or a fit of up to this many states gives a dense chain."""


def from_weights(
    cls: type[AnyChain],
    weights: Any,
    states: Any = None,
    *,
    dead_ends: DeadEnds = None,
    damping: float = 1.0,
    teleport: Any = None,
) -> AnyChain:
    """The chain that moves in proportion to a square table of weights or counts, dense or sparse.

    Args:
        weights: Row i holds the weights of the moves from state i.
        states: The labels.
        dead_ends: What a state with no weight does: "stay" or "teleport". By default it is an error.
        damping: The probability of following a weight, and not teleporting. PageRank uses 0.85.
        teleport: Where a teleport lands: a state or a distribution. By default, uniformly.
    """
    weights, labels, rounding = stochastic.square("weights", weights, states)
    if dead_ends not in ("stay", "teleport", None):
        raise ValueError(f"dead_ends must be 'stay', 'teleport' or None, but is {dead_ends!r}.")
    damping, size = arguments.fraction("damping", damping), len(labels)
    land = (
        np.full(size, 1 / size) if teleport is None else stochastic.distribution("teleport", teleport, labels)
    )
    if teleport is not None and dead_ends != "teleport" and not is_traced(damping) and damping == 1:
        raise ValueError("teleport has no effect unless damping is below 1 or dead_ends is 'teleport'.")
    if is_sparse(weights) and is_traced((damping, land)):
        check_dense("A traced damping or teleport", size, 4)
        weights = weights.toarray()
    with np.errstate(over="ignore"):
        totals = weights.sum(1)
    dead = constant(totals) == 0
    factor = defined(
        (constant(totals) < np.inf).all(), lambda: ValueError("A row of weights overflows. Scale them down.")
    )
    if dead_ends is None:
        factor = factor * defined(~dead.any(), lambda: dead_end_error(labels, dead))
    elif dead_ends == "stay":
        weights = weights + (
            scipy.sparse.diags_array(1.0 * dead) if is_sparse(weights) else namespace(dead).diag(dead)
        )
    rows = stochastic.scaled(weights, (totals + dead) * factor)
    leave = 1 - damping + damping * (dead & (dead_ends == "teleport"))
    if isinstance(rows, Sparse):
        rows.entries.data *= damping
        return cls._of(Sparse(rows.entries, leave, land), labels, rounding)
    return cls._of(damping * rows + leave[:, None] * land, labels, rounding)


def from_graph(
    cls: type[AnyChain],
    graph: Any,
    states: Any = None,
    *,
    weight: Any = "weight",
    dead_ends: DeadEnds = None,
    damping: float = 1.0,
    teleport: Any = None,
    sparse: bool | None = None,
) -> AnyChain:
    """The random walk on a weighted directed graph. Repeated edges add up.

    Args:
        graph: A networkx graph, whose undirected edges go both ways. Or edges: a list, an array or a pandas
            table whose rows are (source, target) or (source, target, weight). A table's columns go by name
            if they are called source and target, from and to, or the like.
        states: The labels in order, which may include states with no edge.
        weight: A table's column, or networkx's edge attribute, which counts as 1 where absent. It may
            also be an array with a weight for each edge. None ignores all weights.
        dead_ends, damping, teleport: As in `from_weights`.
        sparse: Whether the chain is sparse. By default it is above 1,000 states.
    """
    if hasattr(graph, "is_directed"):
        states = list(graph) if states is None else states
        graph = graph.to_directed(as_view=True)
        graph = list(graph.edges() if weight is None else graph.edges(data=weight, default=1))
    ends, weights = _columns(graph, weight)
    if not isinstance(weight, str):
        weights = None if weight is None else jnp.asarray(weight) if is_traced(weight) else unmasked(weight)
    codes, labels = encode(ends, states, parsed=tables.is_table(graph))
    if codes.min(initial=0) == GAP:
        raise ValueError(f"An end of edge {codes.argmin() // 2} is missing. Drop that edge.")
    if not len(labels):
        raise ValueError("graph has no states.")
    origin, destination, size = codes[0::2], codes[1::2], len(labels)
    weights = _edge_weights(np.ones(len(origin)) if weights is None else weights, origin, destination, labels)
    if is_traced(weights):
        check_dense("A graph with traced weights", size, 4)
        table = jnp.zeros((size, size), weights.dtype).at[origin, destination].add(weights)
    else:
        table = dense_if_small(scipy.sparse.csr_array((weights, (origin, destination)), (size, size)), sparse)
    del codes, origin, destination, weights
    return from_weights(cls, table, labels, dead_ends=dead_ends, damping=damping, teleport=teleport)


def to_edges(chain: Chain) -> list[tuple[Any, Any, float]]:
    """(source, target, probability) for each possible transition."""
    chain._known_classes("to_edges")
    entries = chain._transitions().tocoo()
    return list(zip(*map(chain._labels.listed, entries.coords), entries.data.tolist(), strict=True))


def to_graph(chain: Chain) -> Any:
    """A networkx DiGraph, with each probability as the edge attribute "weight"."""
    import networkx

    graph = networkx.DiGraph()
    graph.add_nodes_from(chain.states)
    graph.add_weighted_edges_from(to_edges(chain))
    return graph


def dense_if_small(table: Any, sparse: bool | None) -> Any:
    """A CSR array as it is, or dense."""
    if table.shape[0] > DENSE_STATES if sparse is None else sparse:
        return table
    check_dense("sparse=False", table.shape[0], 4)
    return table.toarray()


def dead_end_error(labels: Labels, dead: np.ndarray, remedy: str = "") -> Exception:
    """The error for states that have no row."""
    names = labels.listed(np.flatnonzero(dead)[:5])
    which = (
        f"State {names[0]!r} is a dead end"
        if len(names) == 1
        else f"{dead.sum():,} states, such as {names}, are dead ends"
    )
    return ValueError(
        f"{which}: never left, not even for itself. Choose what happens there with dead_ends='stay' or "
        f"dead_ends='teleport'.{remedy}"
    )


def _columns(edges: Any, weight: Any) -> tuple[Any, Any]:
    """Sources and targets in turn, and the weights if there are any."""
    if is_sparse(edges) or isinstance(edges, str | dict) or not hasattr(edges, "__iter__"):
        raise TypeError(
            f"graph must be a networkx graph or a list of edges, but is a {type(edges).__name__}. "
            "For an adjacency matrix, use from_weights."
        )
    if tables.is_table(edges):
        ends, weights = tables.edge_columns(edges, weight)
        return tables.flattened(ends), weights
    if hasattr(edges, "__array__"):
        edges = unmasked(edges)
        if edges.ndim != 2 or edges.shape[1] not in (2, 3):
            raise ValueError(f"Edges must have two or three columns, but have shape {edges.shape}.")
        ends = edges[:, :2].ravel()
        if ends.dtype.kind == "f" and (abs(ends) < 2**63).all() and (ends % 1 == 0).all():
            ends = ends.astype(np.int64)  # They became floats by sharing an array with the weights.
        return ends, edges[:, 2] if edges.shape[1] == 3 else None
    edges = list(edges)
    for edge in edges:
        if isinstance(edge, str) or not hasattr(edge, "__len__") or len(edge) not in (2, 3):
            raise ValueError(
                f"An edge must be (source, target) or (source, target, weight), but one is {edge!r}."
            )
    return [end for edge in edges for end in edge[:2]], [edge[2] if len(edge) == 3 else 1 for edge in edges]


def _edge_weights(weights: Any, origin: np.ndarray, destination: np.ndarray, labels: Labels) -> Any:
    try:
        weights = namespace(weights).asarray(weights, float)
    except (TypeError, ValueError) as error:
        raise TypeError(f"Edge weights must be numbers: {error}") from error
    if weights.shape != origin.shape:
        raise ValueError(f"There are {len(origin):,} edges, but their weights have shape {weights.shape}.")
    # Checked before repeated edges are added, where a negative weight could hide.
    return stochastic.not_negative(
        "The weight of edge ", weights, 0, lambda k: labels.listed([origin[k], destination[k]])
    )
