"""Split a traced log density into factors, each entry of which depends on a few discrete variables."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.base.jaxprs import Literal
from jaxmc.functions.dependence import hoisted
from jaxmc.functions.program import compiled
from jaxmc.functions.rewriting import apply, interpret
from jaxmc.functions.user_code import call
from jaxmc.interop.enumeration.computing import compute, is_elementwise
from jaxmc.interop.enumeration.inlining import inlined
from jaxmc.interop.enumeration.moving import MOVES, move
from jaxmc.interop.enumeration.tables import Budget, Table, compressed, guarded

type Weights = dict[tuple[tuple[int, int], ...], float]
"""A sum of products. A key lists scalars of the trace with their powers, and its value is a multiple."""

_REGROUPING = "concatenate", "convert_element_type", "reduce_sum", "reshape", "squeeze", "stack", "transpose"


class Factors(NamedTuple):
    """A log density is `constant` plus the sum of all entries of `tables`. `others` are further outputs."""

    constant: Any
    tables: list[Table]
    others: dict[str, Table]


class FactorGraph:
    """The factor graph of `function(position) -> (log density, dictionary of arrays)`.

    Its variables are the entries of `sites`, numbered site by site in row-major order.
    """

    def __init__(
        self, function: Callable[..., Any], position: Mapping[str, Any], sites: Sequence[str]
    ) -> None:
        names, self.sites = sorted(position), sites
        whole, data, (_, others) = hoisted(partial(call, function), dict(position))
        marked = [False] * len(data) + [name in sites for name in names]
        self._jaxpr, self._data, _ = hoisted(
            lambda given: inlined(whole, [*data, *given], marked), [position[name] for name in names]
        )
        inputs = dict(zip(names, self._jaxpr.invars[len(self._data) :], strict=True))
        self._discrete = self._reached([inputs[name] for name in sites])
        self._others = dict(zip(sorted(others), self._jaxpr.outvars[1:], strict=True))
        self._terms = self._split()
        scalars = [key for weights in self._terms.values() for product in weights for key, _ in product]
        self._needed = self._needed_for([*self._terms, *scalars, *map(id, self._others.values())])
        self._known = self._indices(self._reached(inputs.values()))

    def factors(
        self, position: Mapping[str, Any], domains: Mapping[str, Sequence[Any]] | None, budget: Budget
    ) -> Factors:
        """The factors at every value in the sites' `domains`. With None, only at the values in `position`."""
        given, count = {name: _plain(value) for name, value in position.items()}, 0
        for name in self.sites:
            value, shape = given[name].values, given[name].shape
            slots, count = (count + np.arange(value.size).reshape(shape),), count + value.size
            if domains is None:
                given[name] = Table(value[None], shape, slots)
            else:
                listed = np.reshape(domains[name], (-1, *[1] * len(shape))).astype(value.dtype)
                given[name] = Table(jnp.asarray(listed), shape, slots, tuple(domains[name]))
        inputs = [*map(_plain, self._data), *(given[name] for name in sorted(given))]
        found = self._evaluate(inputs, self._needed, partial(self._rule, budget))
        constant, tables = 0.0, []
        for key, weights in self._terms.items():
            table = found(key)
            table = table._replace(values=table.values.astype(self._jaxpr.outvars[0].aval.dtype))
            weight = sum(
                math.prod((found(at).values.reshape(()) ** power for at, power in product), start=multiple)
                for product, multiple in weights.items()
            )
            if not table.slots:
                constant += weight * table.expanded().sum()
            else:
                weight = guarded(jnp.broadcast_to(weight, table.values.shape)) if any(weights) else weight
                tables.append(Table(weight * table.values, table.shape, table.slots))
        return Factors(constant, tables, {name: found(id(var)) for name, var in self._others.items()})

    def _rule(self, budget: Budget, equation: Any, operands: list[Table]) -> Sequence[Table]:
        name, known = equation.primitive.name, [self._value(var) for var in equation.invars]
        if all(id(var) in self._known for var in equation.outvars):
            return [
                Table(jnp.asarray(compressed(self._known[id(var)])), var.aval.shape)
                for var in equation.outvars
            ]
        tabulated = any(table.slots for table in operands)
        # Broadcasting is put off, so that what is the same for all entries is computed once.
        is_lazy = name == "broadcast_in_dim" or any(table.stored != table.shape for table in operands)
        is_lazy &= all(isinstance(var.aval.dtype, np.dtype) and var.aval.size for var in equation.invars)
        if not all(var.aval.size for var in equation.outvars):
            return [_plain(jnp.zeros(var.aval.shape, var.aval.dtype)) for var in equation.outvars]
        if name in MOVES and (tabulated or is_lazy) and (moved := move(equation, operands, known, budget)):
            return moved
        if tabulated or (is_lazy and (is_elementwise(equation) or name.startswith("reduce_"))):
            return compute(equation, operands, budget)
        return _as_it_is(equation, operands)

    def _value(self, var: Any) -> np.ndarray | None:
        return self._known.get(id(var)) if not hasattr(var, "val") else np.asarray(var.val, var.aval.dtype)

    def _evaluate(
        self, inputs: Sequence[Table], needed: Collection[int], rule: Callable[..., Sequence[Table]]
    ) -> Callable[[int], Table]:
        """Run the operations that give the `needed` values, and return a way to look these up."""
        found = dict(zip(map(id, self._jaxpr.invars), inputs, strict=True))

        def read(key: int) -> Table:
            return found[key] if key in found else _plain(self._value(literals[key]))

        def run(equation: Any, _: Any) -> list[None]:
            if any(id(var) in needed for var in equation.outvars):
                results = rule(equation, [read(id(var)) for var in equation.invars])
                found.update(zip(map(id, equation.outvars), results, strict=True))
            return [None] * len(equation.outvars)

        atoms = [*self._jaxpr.outvars, *(var for equation in self._jaxpr.eqns for var in equation.invars)]
        literals = {id(var): var for var in atoms if isinstance(var, Literal)}
        interpret(self._jaxpr, inputs, run)
        return read

    def _reached(self, sources: Any) -> set[int]:
        reached = set(map(id, sources))
        for equation in self._jaxpr.eqns:
            if any(id(var) in reached for var in equation.invars):
                reached.update(map(id, equation.outvars))
        return reached

    def _needed_for(self, keys: Sequence[int]) -> set[int]:
        needed = set(keys)
        for equation in reversed(self._jaxpr.eqns):
            if any(id(var) in needed for var in equation.outvars):
                needed.update(map(id, equation.invars))
        return needed

    def _indices(self, varying: set[int]) -> dict[int, np.ndarray]:
        """The integers that depend only on the data, and index discrete variables or count in a loop."""
        keys = [
            id(var)
            for equation in self._jaxpr.eqns
            if any(id(var) in self._needed for var in equation.outvars)
            for var in (
                equation.invars
                if equation.primitive.name in MOVES and id(equation.outvars[0]) in self._discrete
                else equation.outvars * (equation.primitive.name == "scan")
            )
            if id(var) not in varying
            and not isinstance(var, Literal)
            and jnp.issubdtype(var.aval.dtype, jnp.integer)
        ]

        def values() -> list[Any]:
            unknown: Any = [None] * (len(self._jaxpr.invars) - len(self._data))
            found = self._evaluate([*map(_plain, self._data), *unknown], self._needed_for(keys), _as_it_is)
            return [found(key).values for key in keys]

        return dict(zip(keys, jax.device_get(compiled(values)()), strict=True)) if keys else {}

    def _split(self) -> dict[int, Weights]:
        """The arrays whose sums add up to the log density, found by undoing its last, linear operations."""
        terms: dict[int, Weights] = defaultdict(lambda: defaultdict(float))
        terms[id(self._jaxpr.outvars[0])][()] = 1.0
        for equation in reversed(self._jaxpr.eqns):
            key = id(equation.outvars[0]) if equation.outvars else None
            if key in terms and key in self._discrete and (parts := self._linear_parts(equation)):
                for product, multiple in terms.pop(key).items():
                    for var, factor, scalars in parts:
                        terms[id(var)][(*product, *scalars)] += multiple * factor
        return terms

    def _linear_parts(self, equation: Any) -> list[tuple[Any, float, tuple[tuple[int, int], ...]]]:
        """If sum(result) is linear in the sums of the operands, each operand with its coefficient. Else none.

        A coefficient is a constant, and scalars of the trace with their powers.
        """
        name, operands, size = equation.primitive.name, equation.invars, equation.outvars[0].aval.size
        given, made = (var.aval.dtype for var in (*operands[:1], equation.outvars[0]))
        is_real = jnp.issubdtype(made, jnp.floating)
        # Counts add up as reals do, unless they are narrowed or divided.
        if not size or not (is_real or (made.kind == "i" and np.can_cast(given, made) and name != "div")):
            return []
        if name in _REGROUPING:
            return [(var, 1.0, ()) for var in operands]
        if signs := {"add": (1, 1), "sub": (1, -1), "neg": (-1,), "broadcast_in_dim": (1,)}.get(name):
            return [(var, sign * size / var.aval.size, ()) for var, sign in zip(operands, signs, strict=True)]
        for side in {"mul": (0, 1), "div": (1,)}.get(name, ()):
            if (scalar := operands[side]).aval.size == 1 and id(scalar) not in self._discrete:
                power = 1 if name == "mul" else -1
                if isinstance(scalar, Literal) and scalar.val:
                    return [(operands[1 - side], float(scalar.val) ** power, ())]
                return [(operands[1 - side], 1.0, ((id(scalar), power),))]
        return []


def _plain(value: Any) -> Table:
    return Table(jnp.asarray(value), jnp.shape(value))


def _as_it_is(equation: Any, operands: Sequence[Table]) -> list[Table]:
    return list(map(_plain, apply(equation, [table.expanded() for table in operands])))
