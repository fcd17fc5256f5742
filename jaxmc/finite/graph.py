"""What follows from which transitions are possible. Any search is made on the host."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from jaxmc.base.arguments import is_traced
from jaxmc.base.module import Array
from jaxmc.finite.backend import when
from jaxmc.finite.sparse import Sparse, origins, with_data

WITNESS_DEGREE = 32
"""A dense pattern is first tried with this many entries a row. If they make it ergodic, it is."""


class Classes(NamedTuple):
    """The communicating classes, with one entry for each state.

    Attributes:
        label: Its class. Classes are numbered by their smallest members.
        closed: Whether its class is never left.
        root: Whether it is the last member of a closed class.
    """

    label: Array
    closed: Array
    root: Array


class Cycles(NamedTuple):
    """A spanning tree and the period of each class, with one entry for each state.

    Attributes:
        parent: A state of its class that leads to it. The first member of a class is its own parent.
        period: The period of its class, or 0 if it cannot return.
    """

    parent: Array
    period: Array


class Drain(NamedTuple):
    """How the chain reaches a set of states, with one entry for each state.

    Attributes:
        stop: Whether it is in the set, or in a closed class that misses the set.
        doomed: Whether the chain may go from it to such a class before it reaches the set.
        order: The states, such that each has a transition to a later one or to a stop. Eliminating them in
            this order, no pivot is smaller than an entry of the matrix.
    """

    stop: Array
    doomed: Array
    order: Array


class Graph:
    """The possible transitions of a dense pattern or a `Sparse`. A hub for restarts is its last node."""

    def __init__(self, pattern: np.ndarray | Sparse) -> None:
        self.pattern, self.size = pattern, len(pattern)

    def classes(self) -> Classes:
        label, closed = (values[: self.size] for values in self.components)
        last = np.zeros(self.size, int)
        last[label] = np.arange(self.size)
        return Classes(label, closed, closed & (last[label] == np.arange(self.size)))

    def cycles(self) -> Cycles:
        return Cycles(*(values[: self.size] for values in self._cycles))

    def drain(self, target: np.ndarray) -> Drain:
        nothing, natural = np.zeros(self.size, bool), np.arange(self.size, dtype=np.int32)
        if isinstance(self.pattern, np.ndarray):
            rest = np.flatnonzero(~target & ~self.pattern[:, target].any(1))
            if (self.pattern[rest] & (natural > rest[:, None])).any(1).all():
                return Drain(target, nothing, natural)
        backward = self._edges.T.tocsr()
        target = np.pad(target, (0, backward.shape[0] - self.size))
        order, _ = _search(backward, target)
        traps, doomed = self.components[1] & ~_mask(order, target), np.zeros_like(target)
        if traps.any():
            doomed = _mask(_search(with_data(backward, ~target[backward.indices]), traps)[0], target)
            order, _ = _search(backward, target | traps)
        return Drain((target | traps)[: self.size], doomed[: self.size], order[order < self.size][::-1])

    @property
    def _is_star(self) -> bool:
        return isinstance(self.pattern, np.ndarray) and bool(_is_star(self.pattern))

    @functools.cached_property
    def _witness(self) -> "Graph | None":
        """A few of the transitions of a large dense pattern."""
        if isinstance(self.pattern, Sparse) or self.size <= 4 * WITNESS_DEGREE:
            return None
        rows = np.repeat(np.arange(self.size), WITNESS_DEGREE)
        columns = np.random.default_rng(0).integers(self.size, size=len(rows))
        some = scipy.sparse.coo_array(
            (1.0 * self.pattern[rows, columns], (rows, columns)), self.pattern.shape
        )
        return Graph(Sparse(some))

    @functools.cached_property
    def _edges(self) -> Any:
        if isinstance(self.pattern, Sparse):
            return self.pattern.with_hub
        witness = self._witness
        if witness is not None and not witness.components[0].any() and witness.cycles().period[0] == 1:
            return witness._edges
        # Several times faster than SciPy's own conversion, which lists the row of each entry too.
        indices = np.broadcast_to(np.arange(self.size, dtype=np.int32), self.pattern.shape)[self.pattern]
        ends = np.append(0, np.count_nonzero(self.pattern, 1)).cumsum(dtype=np.int32)
        return scipy.sparse.csr_array((np.ones(len(indices)), indices, ends), self.pattern.shape)

    @functools.cached_property
    def components(self) -> tuple[np.ndarray, np.ndarray]:
        """The class of each node, the hub included, and whether it is closed."""
        if self._is_star:
            return np.zeros(self.size, np.int32), np.ones(self.size, bool)
        if self._witness is not None and (group := self._witness.components[0]).max() < self.size // 4:
            # States that communicate through a few of the transitions count as one.
            label, closed = Graph(_merged(_merged(self.pattern, group).T, group).T).components
            return label[group], closed[group]
        edges = self._edges
        count, label = scipy.sparse.csgraph.connected_components(edges, connection="strong")
        closed = np.ones(count, bool)
        if count > 1:
            label = np.argsort(np.argsort(np.unique(label, return_index=True)[1])).astype(np.int32)[label]
            origin = label.repeat(np.diff(edges.indptr))
            closed[origin[origin != label[edges.indices]]] = False
        return label, closed[label]

    @functools.cached_property
    def _cycles(self) -> Cycles:
        if self._is_star:
            return Cycles(np.zeros(self.size, np.int32), np.ones(self.size, np.int32))
        label, _ = self.components
        edges = with_data(self._edges, label[origins(self._edges)] == label[self._edges.indices])
        first = _mask(np.unique(label, return_index=True)[1], label)
        parent = np.where(first, np.arange(len(label)), _search(edges, first)[1]).astype(np.int32)
        depth = along_tree(parent, (~first & (parent < self.size)).astype(np.int32))
        origin, period = origins(edges), np.zeros(len(label), np.int32)
        np.gcd.at(period, label[origin], depth[origin] + (origin < self.size) - depth[edges.indices])
        return Cycles(parent, period[label])


def along_tree(parent: Array, steps: Array) -> Array:
    """For each node, the sum of `steps` from it up to its root, whose own step is 0."""
    for _ in range((len(parent) - 1).bit_length()):
        steps, parent = steps + steps[parent], parent[parent]
    return steps


def ask(question: Callable[..., Any], graph: Graph | Array, *masks: Array) -> Any:
    """`question(graph, *masks)`, which returns int32 or boolean arrays. `graph` may be a traced pattern."""
    if not is_traced((graph, masks)):
        return question(graph, *masks)
    if isinstance(graph, Graph):
        graph = graph.pattern
    size = len(graph)
    example = question(Graph(np.ones((size, size), bool)), *(np.ones(size, bool) for _ in masks))
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), example)
    return jax.pure_callback(
        _batched(question), shapes, graph, *map(jnp.asarray, masks), vmap_method="broadcast_all"
    )


def ask_unless_star(question: Callable[[Graph], Any], graph: Graph | Array) -> Any:
    """`ask` about classes or cycles. Compiled code calls the host only for a pattern that is not a star."""
    if isinstance(graph, Graph):
        return question(graph)
    plain = jax.tree.map(jnp.asarray, question(Graph(np.ones((len(graph),) * 2, bool))))
    return when(~_is_star(graph), lambda: ask(question, graph), lambda: plain)


def distinct(patterns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first member of a batch with each pattern, and which of those each has. Usually all share one."""
    if (patterns == patterns[0]).all():
        return np.zeros(1, int), np.zeros(len(patterns), int)
    packed = np.packbits(patterns.reshape(len(patterns), -1), axis=1)
    return np.unique(packed.view(f"V{packed.shape[1]}")[:, 0], True, True)[1:]


@functools.cache
def _batched(question: Callable[..., Any]) -> Callable[..., Any]:
    def answer(patterns: Any, *masks: Any) -> Any:
        *batch, size, _ = patterns.shape
        cases = np.concatenate(
            [np.asarray(patterns), *(np.asarray(mask)[..., None, :] for mask in masks)], -2
        )
        cases = cases.reshape(-1, size + len(masks), size)
        first, which = distinct(cases)
        answers = [question(Graph(case[:size]), *case[size:]) for case in cases[first]]
        return jax.tree.map(lambda *rows: np.stack(rows)[which].reshape((*batch, *rows[0].shape)), *answers)

    return answer


def _is_star(pattern: Array) -> Array:
    """Whether the first state leads to and from all, which makes the chain ergodic."""
    return pattern[0].all() & pattern[:, 0].all()


def _search(edges: Any, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The nodes in breadth-first order from all `starts` at once, and each node's predecessor."""
    size = edges.shape[0]
    indices = np.concatenate([edges.indices, np.flatnonzero(starts)], dtype=np.int32)
    pointers = np.concatenate([edges.indptr, [len(indices)]], dtype=np.int32)
    rooted = scipy.sparse.csr_array((np.ones(len(indices)), indices, pointers), (size + 1, size + 1))
    order, predecessor = scipy.sparse.csgraph.breadth_first_order(rooted, size)
    return order[1:], predecessor[:size]


def _merged(pattern: Any, group: np.ndarray) -> np.ndarray:
    """The union of the rows of each group."""
    return np.array([pattern[group == k].any(0) for k in range(group.max() + 1)])


def _mask(indices: np.ndarray, like: np.ndarray) -> np.ndarray:
    return np.bincount(indices, minlength=len(like)) > 0
