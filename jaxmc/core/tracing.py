"""A trial trace of the user's functions, to explain failures early and to notice when they have changed."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params

from jaxmc.core.arguments import is_traced
from jaxmc.core.kernel import Kernel
from jaxmc.core.module import PyTree

_NEEDS_A_VALUE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


class Trial(NamedTuple):
    """What a trace of the user's functions shows.

    Attributes:
        version: A digest of their operations and of the arrays that they close over. JAX caches programs by
            the identity of a function. Without this in the cache's key, a function that reads a global
            variable would go on using its old value, silently.
        draw: The shapes of what is kept of one position.
        largest_array: The size of the largest array that they compute from one position.
    """

    version: bytes
    draw: PyTree
    largest_array: int


def trial(kernel: Kernel, position: PyTree, record: Callable[[PyTree], PyTree] | None) -> Trial:
    """Trace the user's functions afresh at one position."""
    for path, leaf in jax.tree.leaves_with_path(kernel.args):
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float | complex):
            raise TypeError(
                f"args{jax.tree_util.keystr(path)} must be an array or a number, but is of type "
                f"{type(leaf).__name__}. Convert it with numpy.asarray, or let log_density close over it."
            )
    culprit = "log_density"

    def everything(kernel: Kernel, position: PyTree, key: jax.Array) -> PyTree:
        nonlocal culprit
        kernel.free_log_density(kernel.unconstrain(position))
        if not kernel.continuous:
            culprit = "The kernel's move"
            kernel.step(kernel.init(position), jax.random.wrap_key_data(key, impl="threefry2x32"))
        culprit = "record"
        return position if record is None else record(position)

    try:
        traced, draw = jax.make_jaxpr(everything, return_shape=True)(kernel, position, np.zeros(2, np.uint32))
    except _NEEDS_A_VALUE as error:
        raise TypeError(
            f"{culprit} cannot be traced by JAX: it needs a value that is only known at run time. "
            "Use jax.numpy in place of numpy or math, and jnp.where in place of `if`. Sizes and indices that "
            "must be Python numbers belong in a closure, not in args. To keep a log density as it is, wrap "
            f"it in jaxmc.black_box. JAX said: {str(error).splitlines()[0]}"
        ) from error
    except TypeError as error:
        if "integer" in str(error):
            error.add_note("Integers in init are taken as floats. Name discrete parameters with discrete=.")
        raise
    digest = hashlib.sha256(str(traced).encode())
    for constant in traced.consts:
        if not is_traced(constant):
            is_key = jnp.issubdtype(constant.dtype, jax.dtypes.prng_key)
            digest.update(np.ravel(jax.random.key_data(constant) if is_key else constant).view(np.uint8).data)
    first = len(jax.tree.leaves(kernel))
    varying = [index >= first for index in range(len(traced.jaxpr.invars))]
    return Trial(digest.digest(), draw, _largest_array(traced.jaxpr, varying))


def _largest_array(jaxpr: Any, varying: Sequence[bool]) -> int:
    """Among the results that depend on the inputs marked as `varying`."""
    # Operands line up with the last inputs of a called function, a branch or a loop's body.
    known = {id(var) for var, varies in zip(jaxpr.invars[::-1], varying[::-1], strict=False) if varies}
    largest = 1
    for equation in jaxpr.eqns:
        if any(operands := [id(var) in known for var in equation.invars]):
            known.update(map(id, equation.outvars))
            inner = [_largest_array(sub, operands) for sub in jaxprs_in_params(equation.params)]
            largest = max(largest, *inner, *(getattr(var.aval, "size", 1) for var in equation.outvars), 1)
    return largest
