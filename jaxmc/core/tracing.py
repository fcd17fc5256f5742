"""A trial trace of the user's functions, to explain failures early and to notice when they have changed."""

import hashlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmc.base.arguments import is_traced
from jaxmc.base.module import Held, Module, PyTree, opaque_objects, static
from jaxmc.core.kernel import Kernel
from jaxmc.core.per_chain import differs_by_chain, of_chain
from jaxmc.core.state import own_fields
from jaxmc.core.target import Target
from jaxmc.functions.dependence import add_arrays, fingerprint, has_fixed_cost, largest_array, work
from jaxmc.functions.indexing import MOST_ROWS, check_indices, has_indices
from jaxmc.functions.user_code import call, faithfully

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
        work: About how many cheap operations on one number they are worth.
        fixed_cost: Whether they take the same time at any position, however absurd.
        indexes: Whether they have indices that can be checked before a run.
        identify: Computes `identity`.
        fields: The shapes of the fields that the kernel adds to its info.
    """

    version: bytes
    draw: PyTree
    largest_array: int
    work: float
    fixed_cost: bool
    indexes: bool
    identify: Callable[[], str]
    fields: PyTree = None

    @property
    def identity(self) -> str:
        """Like `version`, but the same in every process."""
        return self.identify()

    def check_indices(self, kernel: Kernel, free: PyTree, record: Callable[[PyTree], PyTree] | None) -> None:
        """Raise if an index is out of range at any of some points, which lie along a leading axis."""
        if self.indexes:
            target = Target(kernel.log_density, args=kernel.args, constraints=kernel.constraints)
            count = len(jax.tree.leaves(free)[0])
            most = count if differs_by_chain(kernel) else MOST_ROWS
            check_indices(_Outputs(target, record), (np.arange(count), free), self.version, most)


class _Outputs(Module):
    target: Target
    record: Callable[[PyTree], PyTree] | None = static()

    def __call__(self, row: tuple[Any, PyTree]) -> PyTree:
        target, free = of_chain(self.target, row[0]), row[1]
        kept = self.record and call(self.record, target.constrain(free)[0])
        return target.free_log_density(free), kept


def trial(kernel: Kernel, position: PyTree, record: Callable[[PyTree], PyTree] | None) -> Trial:
    """Trace the user's functions afresh at one position."""
    for path, leaf in jax.tree.leaves_with_path(Held(kernel.args)):
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float | complex):
            raise TypeError(
                f"args{jax.tree_util.keystr(path[1:])} must be an array or a number, but is of type "
                f"{type(leaf).__name__}. Convert it with numpy.asarray, or let log_density close over it. "
                "A log density from jaxmc.black_box takes any argument."
            )
    culprit = "log_density"

    @faithfully()
    def everything(kernel: Kernel, position: PyTree, key: jax.Array) -> PyTree:
        nonlocal culprit
        kernel.free_log_density(kernel.unconstrain(position))
        fields = None
        if not kernel.continuous or (kernel.may_add_fields and not kernel.ensemble):
            culprit = "The kernel's move"
            _, info = kernel.step(kernel.init(position), jax.random.wrap_key_data(key, impl="threefry2x32"))
            fields = own_fields(info)
        culprit = "record"
        return position if record is None else call(record, position), fields

    try:
        traced, (draw, fields) = jax.make_jaxpr(everything, return_shape=True)(
            kernel, position, np.zeros(2, np.uint32)
        )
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
    operations, addresses = fingerprint(traced.jaxpr)
    add_arrays(digest := hashlib.sha256(operations), traced.consts)
    version = digest.digest() + addresses.encode()
    largest = largest_array(traced.jaxpr, len(jax.tree.leaves(kernel)))
    indexes = has_indices(traced.jaxpr) and not is_traced((kernel, traced.consts))
    identify = partial(_identity, digest.hexdigest(), kernel, position)
    return Trial(
        version, draw, largest, work(traced.jaxpr), has_fixed_cost(traced.jaxpr), indexes, identify, fields
    )


def _identity(digest: str, kernel: Kernel, position: PyTree) -> str:
    """A black box's Python arguments have no digest, so they are known by the log density near `position`."""
    if not opaque_objects(kernel.args):
        return digest
    free, rng = kernel.unconstrain(position), np.random.default_rng(0)
    nearby = kernel.displace(free, jax.tree.map(lambda x: rng.uniform(-0.01, 0.01, np.shape(x)), free))
    return digest + "".join(f" {float(kernel.free_log_density(point)):.10g}" for point in (free, nearby))
