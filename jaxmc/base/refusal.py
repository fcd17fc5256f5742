"""Raise errors from traced code: in place of a derivative that would be wrong, or when a check fails."""

from functools import partial
from typing import Any

import jax

from jaxmc.base.arguments import is_traced
from jaxmc.base.module import Array, PyTree


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def undifferentiable(reason: str, tree: PyTree) -> PyTree:
    """`tree`. Differentiating any leaf of it raises a TypeError that gives `reason`."""
    return tree


@undifferentiable.defjvp
def _(reason: str, primals: Any, tangents: Any) -> Any:
    raise TypeError(reason)


def refuse_if(flag: Array, reason: str) -> None:
    """Raise a ValueError if `flag` holds. Under jit that happens when the program runs, wrapped by JAX."""

    def refuse(flag: Array) -> None:
        if flag:
            raise ValueError(reason)

    if is_traced(flag):
        jax.lax.cond(flag, lambda: jax.debug.callback(refuse, flag), lambda: None)
    else:
        refuse(flag)
