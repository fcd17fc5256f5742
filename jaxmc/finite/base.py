"""What a finite chain holds, and the views of it that every analysis starts from."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import field
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from jaxmc.base import arguments
from jaxmc.base.arguments import is_traced, namespace
from jaxmc.base.arrays import constant
from jaxmc.base.jaxprs import get_opaque_trace_state
from jaxmc.base.module import Array, PyTree, static
from jaxmc.core.kernel import Kernel
from jaxmc.finite import stochastic
from jaxmc.finite.backend import defined, fresh
from jaxmc.finite.graph import Classes, Cycles, Graph, ask_unless_star
from jaxmc.finite.labels import Labelled, Labels
from jaxmc.finite.sparse import Sparse, check_dense

AnyChain = TypeVar("AnyChain", bound="Chain")


def remembered(method: Callable[[Any], Any]) -> property:
    """A property that goes through `Chain._once`."""
    return property(lambda chain: chain._once(method.__name__, lambda: method(chain)))


def _checked_lag(lag: Any) -> float:
    if type(lag) is int and lag > 0:
        return lag
    if is_traced(lag):
        raise TypeError("lag is part of a chain's structure, so it cannot be traced by JAX.")
    arguments.real_array("lag", lag, 0, positive=True)
    return np.asarray(lag).item()


class Chain(Kernel, Labelled):
    """The data of a `MarkovChain`."""

    log_density: Callable[..., Any] = field(init=False)
    args: tuple[Any, ...] = field(init=False, default=())
    constraints: PyTree = field(init=False, default=None)
    _stored: Any = None
    _labels: Labels = static(default=None)
    _rounding: float = static(default=0.0)
    _lag: float = static(default=1)
    _left_out: tuple[Any, ...] = static(default=())

    def __init__(self, matrix: Any, states: Iterable[Hashable] | None = None, *, lag: float = 1) -> None:
        self._set(_lag=_checked_lag(lag))
        if (rows := stochastic.in_one_pass(matrix)) is not None:
            self._adopt(rows, stochastic.labels_for("matrix", states, len(rows)), float(np.finfo(float).eps))
            return
        matrix, labels, rounding = stochastic.square("matrix", matrix, states)
        totals = stochastic.row_sums(matrix, labels)
        self._adopt(stochastic.rescaled(matrix, totals), labels, rounding)
        if is_traced(matrix):
            self._once("_given", lambda: (matrix, totals))

    @classmethod
    def _of(cls, rows: Any, labels: Labels, rounding: float) -> Self:
        """A chain from rows that are known to be sound."""
        chain = object.__new__(cls)
        chain._adopt(rows, labels, rounding)
        return chain

    def _with(self, rows: Any, **changes: Any) -> Self:
        """A chain like this one, with other rows that are known to be sound."""
        chain = self._of(rows, self._labels, self._rounding)
        chain._set(**{"_lag": self._lag, "_left_out": self._left_out} | changes)
        return chain

    def _adopt(self, rows: Any, labels: Labels, rounding: float) -> None:
        if isinstance(rows, np.ndarray):
            rows.flags.writeable = False
        self._set(log_density=jnp.zeros_like, _stored=rows, _labels=labels, _rounding=rounding)
        if is_traced(rows):
            self._set(_scope=get_opaque_trace_state())

    def replace(self, **changes: Any) -> Self:
        """A copy with a new `matrix`, `states` or `lag`."""
        if unknown := set(changes) - {"matrix", "states", "lag"}:
            raise TypeError(
                f"A MarkovChain has a matrix, states and a lag, and no {', '.join(sorted(unknown))}. "
                "To draw from it, use its simulate method or jaxmc.run."
            )
        labels = Labels(changes["states"]) if "states" in changes else self._labels
        lag = _checked_lag(changes.get("lag", self._lag))
        if "matrix" in changes:
            return type(self)(changes["matrix"], labels, lag=lag)  # type: ignore[arg-type]
        if len(labels) != len(self._labels):
            raise ValueError(f"states has {len(labels)} labels, but the chain has {self.num_states} states.")
        return self._with(self._stored, _labels=labels, _lag=lag)

    @property
    def matrix(self) -> Any:
        """The transition matrix: an array, a SciPy CSR array, or a LinearOperator if it also teleports."""
        rows = self._stored
        if not isinstance(rows, Sparse):
            return fresh(rows)
        if rows.leave is None:
            return rows.entries.copy()
        return scipy.sparse.linalg.LinearOperator(rows.shape, rows.__matmul__, rows.T.__matmul__, dtype=float)

    @property
    def lag(self) -> float:
        """The time that a step takes. Every time that the chain reports is in this unit, not in steps."""
        return self._lag

    @property
    def left_out(self) -> tuple[Any, ...]:
        """The states that `fit(connected="largest")` left out."""
        return self._left_out

    def _once(self, name: Hashable, compute: Callable[[], Any]) -> Any:
        """`compute()`, which is kept. A tracer is kept only if its scope is the one that made the chain."""
        memory = vars(self).setdefault("_memory", {})
        if name in memory:
            return memory[name]
        value = compute()
        if not is_traced(value) or get_opaque_trace_state() == vars(self).get("_scope"):
            memory[name] = value
        return value

    @property
    def _rows(self) -> Any:
        """A float64 array, a `Sparse`, or a tracer."""
        rows = self._stored
        if len(rows.shape) != 2:
            raise ValueError(
                f"This is a batch of {rows.shape[0]:,} chains. "
                "Map over it: jax.vmap(lambda chain: ...)(chains)."
            )
        if isinstance(rows, jax.Array) and not is_traced(rows):
            rows = self._rows_on_host
        return rows[...] if isinstance(rows, np.ndarray) else rows  # See `fresh`.

    @remembered
    def _rows_on_host(self) -> np.ndarray:
        return stochastic.stochastic(*stochastic.square("matrix", self._stored, self._labels)[:2])

    @remembered
    def _given(self) -> tuple[Array, Array]:
        """A traced matrix before its rows were scaled, and their sums: NaN if it is not stochastic."""
        return self._rows, jnp.ones_like(self._rows[0]) + 0 * constant(self._rows[0, 0])

    @remembered
    def _graph(self) -> Graph | Array:
        """The possible transitions, or under jit and vmap their traced pattern."""
        if isinstance(self._rows, Sparse):
            return Graph(self._rows)
        if not is_traced(rows := constant(self._rows)):
            return Graph(rows > 0)
        given, totals = map(constant, self._given)  # Or a batch would be stored again, with its rows scaled.
        return (given > 0) & (totals > 0)[:, None]

    @remembered
    def _classes(self) -> Classes:
        return ask_unless_star(Graph.classes, self._graph)

    @remembered
    def _cycles(self) -> Cycles:
        return ask_unless_star(Graph.cycles, self._graph)

    def _known_classes(self, what: str, remedy: str = "") -> Classes:
        """The classes, for a result whose shape depends on them."""
        if is_traced(self._graph):
            raise TypeError(
                f"The shape of {what} depends on which entries are zero, so it cannot be used under "
                f"jit or vmap. {remedy}".strip()
            )
        return self._classes

    def _dense(self, purpose: str, copies: int = 8) -> Array:
        """The matrix as an array, if there is room for the `copies` that `purpose` holds at once."""
        rows = self._rows
        if isinstance(rows, Sparse):
            return rows.dense(purpose, copies)
        if not is_traced(rows):
            check_dense(purpose, len(rows), copies)
        return rows

    def _listed_rows(self) -> Any:
        """The rows, in a form that lists every possible transition, teleports included."""
        teleports = getattr(self._rows, "leave", None) is not None
        return self._dense("Listing the teleports") if teleports else self._rows

    def _transitions(self) -> Any:
        """The same as a CSR array."""
        rows = self._listed_rows()
        return rows.entries if isinstance(rows, Sparse) else scipy.sparse.csr_array(constant(rows))

    def _as_dense(self, purpose: str) -> Self:
        """The same chain, with its matrix as an array."""
        matrix = self._dense(purpose)
        return self._with(matrix) if isinstance(self._rows, Sparse) else self

    def _answer(self, value: Array, factor: Array = 1.0) -> Array:
        """`value` times a factor from `defined`, and NaN if a traced matrix was not stochastic."""
        if is_traced(self._rows):
            factor = factor * defined(constant(self._given[1][0]) > 0, ValueError)
        with np.errstate(invalid="ignore"):
            return namespace(value).asarray(value)[()] * factor

    def _holds(self, fact: Array) -> Any:
        """A truth value, which is False if a traced matrix was not stochastic."""
        if is_traced(self._rows):
            fact = fact & (constant(self._given[1][0]) > 0)
        return fact if is_traced(fact) else bool(fact)
