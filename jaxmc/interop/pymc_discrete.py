"""The discrete variables of a PyMC model: their values, and log densities that factorise over them."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np


def listed(variable: Any) -> range | None:
    """The values that a discrete variable may take, if a fixed list holds them. Others have no mass.

    One that is put together from others, as by a scan, may take the values of its parts.
    """
    from pytensor.compile.builders import OpFromGraph
    from pytensor.scan.op import Scan
    from pytensor.tensor import basic, subtensor
    from pytensor.tensor.random.op import RandomVariable

    node = variable.owner
    op = node and node.op
    if (own := _of_family(op, node)) is not None or node is None or isinstance(op, RandomVariable):
        return own
    if isinstance(op, OpFromGraph):
        return listed(op.fgraph.bind(node.inputs)[variable.index])
    if isinstance(op, Scan):  # Its first entries may be the states that it starts from.
        links = op.get_oinp_iinp_iout_oout_mappings()
        parts = [op.fgraph.unfreeze().outputs[k] for k in links["inner_out_from_outer_out"][variable.index]]
        start = links["outer_inp_from_outer_out"][variable.index]
        parts += [node.inputs[start]] * (variable.index < op.info.n_mit_sot + op.info.n_sit_sot)
    elif isinstance(op, subtensor.IncSubtensor) and op.set_instead_of_inc:
        parts = node.inputs[:2]
    elif isinstance(op, basic.Join):
        parts = [each for each in node.inputs if each.ndim]
    elif isinstance(op, (subtensor.Subtensor, *_reshapings())):
        parts = node.inputs[:1]
    else:
        return None
    parts = [each for each in parts if not (each.owner and isinstance(each.owner.op, basic.AllocEmpty))]
    found: list[Any] = [_between(each, each) if hasattr(each, "data") else listed(each) for each in parts]
    if not found or None in found:
        return None
    return range(min(each.start for each in found), max(each.stop for each in found))


def _of_family(op: Any, node: Any) -> range | None:
    import pymc

    if isinstance(op, pymc.Bernoulli):
        return range(2)
    if isinstance(op, pymc.Categorical):
        chances = op.dist_params(node)[0]
        count = chances.type.shape[-1] or chances.shape[-1]
        return _between(0, count - 1)
    if isinstance(op, pymc.DiscreteUniform):
        return _between(*op.dist_params(node))
    return (
        _between(0, op.dist_params(node)[0]) if isinstance(op, (pymc.Binomial, pymc.BetaBinomial)) else None
    )


def _between(low: Any, high: Any) -> range | None:
    """The integers between two bounds, unless these are random, or are only known inside a loop."""
    import pytensor.tensor as pt
    from pytensor.graph.rewriting.utils import rewrite_graph
    from pytensor.graph.traversal import ancestors, explicit_graph_inputs
    from pytensor.tensor.random.type import RandomType

    # Rewriting reads a random variable's shape from its parameters.
    bounds: Any = rewrite_graph(
        [pt.as_tensor(low), pt.as_tensor(high)], ("ShapeOpt", "canonicalize"), clone=True
    )
    if any(isinstance(x.type, RandomType) for x in ancestors(bounds)) or list(explicit_graph_inputs(bounds)):
        return None
    return range(int(np.min(bounds[0].eval())), int(np.max(bounds[1].eval())) + 1)


def with_checks_apart(terms: Sequence[Any], discrete: Sequence[Any]) -> tuple[list[Any], Any]:
    """Split off the checks of parameters that depend on `discrete` variables. Return the rest, and their sum.

    PyMC tests all the entries of a parameter together, which would put all of them in one factor.
    """
    import pytensor.tensor as pt
    from pymc.logprob.utils import CheckParameterValue
    from pytensor.graph import FunctionGraph
    from pytensor.graph.traversal import ancestors

    if not discrete:
        return list(terms), pt.zeros(())
    graph = FunctionGraph(outputs=list(terms), clone=True, copy_inputs=False, copy_orphans=False)
    decisive, conditions = set(_decisive(graph.outputs)), list[Any]()
    for node in graph.toposort():
        is_check = isinstance(node.op, CheckParameterValue) and node.op.can_be_replaced_by_ninf
        if not (is_check and set(discrete) & set(ancestors(node.inputs[1:]))):
            continue
        (checked,), term, own = node.outputs, node.inputs[0], list(_conjuncts(node.inputs[1:]))
        if checked in decisive:
            conditions += own
            graph.replace(checked, term)
        elif all(_fits(each, term) for each in own):
            # As in a mixture, each entry is checked against its own parameters.
            valid = functools.reduce(pt.and_, own)
            graph.replace(checked, pt.switch(valid, term, -np.inf).astype(term.type.dtype))
    return list(graph.outputs), sum((pt.switch(each, 0, -np.inf).sum() for each in conditions), pt.zeros(()))


def _fits(condition: Any, term: Any) -> bool:
    """Whether it is known to have one entry, or one for each of the term's."""
    shape = condition.type.shape
    return None not in shape and (shape == term.type.shape or (len(shape) <= term.ndim and set(shape) <= {1}))


def _decisive(terms: Sequence[Any]) -> Iterator[Any]:
    """The parts of log densities that make the total -inf if they are."""
    from pymc.logprob.utils import CheckParameterValue
    from pytensor import scalar
    from pytensor.graph.traversal import walk
    from pytensor.tensor.math import Sum

    def is_impossible(variable: Any) -> bool:
        while variable.owner and isinstance(variable.owner.op, _reshapings()):
            variable = variable.owner.inputs[0]
        return bool(np.all(getattr(variable, "data", 0) == -np.inf))

    def parts(variable: Any) -> list[Any]:
        op = variable.owner and getattr(variable.owner.op, "scalar_op", variable.owner.op)
        if isinstance(op, scalar.Switch):
            branches = variable.owner.inputs[1:]
            return branches if any(map(is_impossible, branches)) else []
        if isinstance(op, (CheckParameterValue, Sum, scalar.Sub, *_reshapings())):
            return variable.owner.inputs[:1]
        return variable.owner.inputs if isinstance(op, scalar.Add) else []

    return walk(terms, parts)


def _conjuncts(conditions: Sequence[Any]) -> Iterator[Any]:
    from pytensor.tensor.basic import MakeVector, ScalarFromTensor
    from pytensor.tensor.elemwise import DimShuffle
    from pytensor.tensor.math import All

    for each in conditions:
        if each.owner and isinstance(each.owner.op, All | DimShuffle | MakeVector | ScalarFromTensor):
            yield from _conjuncts(each.owner.inputs)
        else:
            yield each


def _reshapings() -> tuple[type, ...]:
    """The operations whose result has every entry of their first input, and no other."""
    from pytensor.tensor.basic import Alloc
    from pytensor.tensor.elemwise import DimShuffle
    from pytensor.tensor.shape import Reshape, SpecifyShape

    return Alloc, DimShuffle, Reshape, SpecifyShape
