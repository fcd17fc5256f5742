"""Run PyTensor's graphs, in JAX or in Python, and leave its settings as they were."""

import functools
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.scipy.special
import numpy as np

from jaxmc.base.optional import require
from jaxmc.interop.program import digest

_SPECIAL = "BetaIncInv", "Erfcx", "GammaIncCInv", "GammaIncInv"
"""PyTensor takes these from TensorFlow Probability. Truncated and censored normals need the second."""


def import_pymc(purpose: str) -> Any:
    """PyMC, once PyTensor has been taught the JAX form of its operations."""
    with _settings_kept():
        pymc = require("pymc", purpose)
        require("pymc.sampling.jax", purpose)
    _teach_special_functions()
    return pymc


@functools.cache
def _teach_special_functions() -> None:
    from pytensor.link.jax.dispatch import jax_funcify
    from pytensor.scalar import math

    def convert(usual: Callable[..., Any], own: Any, op: Any, **options: Any) -> Any:
        try:
            return usual(op, **options)
        except NotImplementedError:
            return own

    for name in _SPECIAL:
        if (own := getattr(jax.scipy.special, name.lower(), None)) is not None:
            kind = getattr(math, name)
            jax_funcify.register(kind, functools.partial(convert, jax_funcify.dispatch(kind), own))


@contextmanager
def _settings_kept() -> Iterator[None]:
    """Undo what importing PyMC's JAX module does: it sets JAX's precision, and asks XLA for 100 devices."""
    x64, flags = jax.enable_x64.get_global(), os.environ.get("XLA_FLAGS")
    try:
        yield
    finally:
        jax.config.update("jax_enable_x64", x64)
        if flags is None:
            os.environ.pop("XLA_FLAGS", None)
        else:
            os.environ["XLA_FLAGS"] = flags


@contextmanager
def interpreted(config: Any) -> Iterator[None]:
    """Constants and starts are computed once, which Python does sooner than a compiler can start."""
    blas = vars(config._config_var_dict["blas__ldflags"])
    is_known = "val" in blas
    try:
        with config.change_flags(cxx="", mode="FAST_COMPILE"):
            yield
    finally:
        if not is_known:
            # PyTensor looks for BLAS on first use. With no compiler it finds none, and would remember that.
            blas.pop("val", None)


def in_jax(model: Any, inputs: list[Any], outputs: list[Any]) -> Callable[..., Any]:
    """A graph as a JAX function, which holds a copy of the present data.

    JAX needs the length of a loop or a slice in advance, so the graph is rewritten for each shape of `inputs`
    that PyTensor does not know.
    """
    from pytensor.graph.replace import clone_replace
    from pytensor.tensor import specify_shape

    frozen = _frozen(outputs)
    unknown = [k for k, each in enumerate(inputs) if None in each.type.shape]

    @functools.cache
    def for_shapes(*shapes: tuple[int, ...]) -> Callable[..., Any]:
        import pytensor

        known = {inputs[k]: specify_shape(inputs[k], shape) for k, shape in zip(unknown, shapes, strict=True)}
        with interpreted(pytensor.config), jax.ensure_compile_time_eval():
            return _converted(inputs, clone_replace(frozen, known) if known else frozen, check_bounds)

    check_bounds = model.check_bounds
    return lambda *values: for_shapes(*(np.shape(values[k]) for k in unknown))(*values) if outputs else ()


def _frozen(outputs: list[Any]) -> list[Any]:
    from pytensor.compile import SharedVariable
    from pytensor.graph.replace import clone_replace
    from pytensor.graph.traversal import graph_inputs
    from pytensor.tensor.random.type import RandomType

    shared = [root for root in graph_inputs(outputs) if isinstance(root, SharedVariable)]
    if any(isinstance(root.type, RandomType) for root in shared):
        raise ValueError(
            "The model's log density or a deterministic draws random numbers, as with a Minibatch, a "
            "Simulator or a .dist(). Use all the data, and make each random quantity a variable of the model."
        )
    constants: Any = {root: root.type.make_constant(root.get_value()) for root in shared}
    return clone_replace(outputs, constants)


def _converted(inputs: list[Any], outputs: list[Any], check_bounds: bool) -> Callable[..., Any]:
    from pymc.logprob.utils import local_check_parameter_to_ninf_switch, local_remove_check_parameter
    from pytensor.compile import get_mode
    from pytensor.graph import FunctionGraph
    from pytensor.graph.rewriting.basic import in2out
    from pytensor.link.jax.dispatch import jax_funcify

    graph = FunctionGraph(inputs, outputs, clone=True)
    # As in PyMC's own sampler, an impossible parameter gives -inf. Its JAX route drops these checks.
    rule = local_check_parameter_to_ninf_switch if check_bounds else local_remove_check_parameter
    in2out(rule).rewrite(graph)
    get_mode("JAX").excluding("fusion").optimizer.rewrite(graph)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Skipping")  # Assertions about shapes, which JAX checks anyway.
            return jax_funcify(graph)
    except NotImplementedError as error:
        raise TypeError(
            f"The model uses an operation that PyTensor cannot write in JAX. Replace it, or use pymc.sample. "
            f"PyTensor said: {error}"
        ) from error


def data_of(variables: list[Any]) -> list[Any]:
    """The `contents` of all the data and constants behind some variables."""
    from pytensor.graph.traversal import graph_inputs

    values = [
        root.get_value(borrow=True) if hasattr(root, "get_value") else getattr(root, "data", None)
        for root in graph_inputs(variables)
    ]
    return list(map(contents, values))


def contents(value: Any) -> Any:
    """A fingerprint of a value, which changes when its contents do."""
    if hasattr(value, "tocoo"):
        value = value.tocoo()
        return value.shape, digest(value.data), digest(value.coords)
    if isinstance(value, np.ndarray | np.generic | list | tuple | int | float):
        return digest(value)
    return value if isinstance(value, str) else None
