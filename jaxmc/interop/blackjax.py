"""BlackJAX's algorithms as kernels."""

import inspect
from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxmc.base import arguments
from jaxmc.base.module import PyTree, static
from jaxmc.core.kernel import Kernel
from jaxmc.core.state import Info, State, select

_AT_POSITION = {"position", "logdensity", "logdensity_grad"}
_AUXILIARY = {"momentum", "slice", "random_generator_arg"}
"""The fields of a BlackJAX state that stay valid when another kernel moves the position."""


def from_blackjax(
    algorithm: Callable[..., Any],
    log_density: Callable[..., Any],
    *,
    args: tuple[Any, ...] = (),
    constraints: PyTree = None,
    exact: bool = True,
    **parameters: Any,
) -> Kernel:
    """A BlackJAX `algorithm(log_density, **parameters)` as a kernel. It moves in unconstrained coordinates.

    Args:
        algorithm: Such as `blackjax.nuts`, or any function that makes a sampling algorithm of a log density.
        exact: False for an algorithm that makes no Metropolis test, such as `blackjax.mclmc`.
        parameters: The algorithm's own, which `sample` does not tune. New floats and arrays do not recompile.

    Example:
        >>> import blackjax
        >>> kernel = jaxmc.from_blackjax(blackjax.mala, lambda x: -0.5 * x**2, step_size=0.5)
        >>> jaxmc.run(kernel, np.zeros(8), key=jax.random.key(0), num_steps=100).draws.shape
        (8, 100)
    """
    if hasattr(algorithm, "step"):
        raise TypeError(
            "algorithm is already bound to a log density. Pass what made it, with its parameters: "
            "from_blackjax(blackjax.mala, log_density, step_size=0.1)."
        )
    arguments.function("algorithm", algorithm)
    # BlackJAX's entry points are mutable wrappers, which JAX cannot hash, of plain functions.
    algorithm = getattr(algorithm, "differentiable", algorithm)
    signature = inspect.signature(algorithm)
    signature.bind(log_density, **parameters)
    if "likelihood" in (first := next(iter(signature.parameters))):
        raise TypeError(
            f"algorithm must take the whole log density, but takes {first}. Use jaxmc.EllipticalSlice."
        )
    traced = {name: value for name, value in parameters.items() if _is_numeric(value)}
    fixed = tuple((name, value) for name, value in parameters.items() if name not in traced)
    kind = BlackJAX if exact else InexactBlackJAX
    return kind(log_density, algorithm, traced, fixed=fixed, args=args, constraints=constraints)


class BlackJAX(Kernel):
    """See `from_blackjax`. A state's memory is whether it has stepped, and its auxiliary variables."""

    algorithm: Callable[..., Any] = static()
    parameters: dict[str, Any]
    _: KW_ONLY
    fixed: tuple[tuple[str, Any], ...] = static(default=())

    continuous: ClassVar[bool] = True

    @property
    def step_size(self) -> Any:
        return self.parameters.get("step_size")

    def evaluate(self, free: PyTree) -> State:
        like = _auxiliary(jax.eval_shape(self._begin, free, np.zeros(2, np.uint32)))
        memory = (jnp.array(False), jax.tree.map(jnp.zeros_like, like)) if like else None
        return super().evaluate(free)._replace(memory=memory)

    def step(self, state: State, key: jax.Array) -> tuple[State, Info]:
        # Raw keys, since an algorithm may keep one in its state, and states become NumPy arrays.
        first, second = jax.random.bits(key, (2, 2), jnp.uint32)
        # The gradient is computed again, so it is right whichever kernel moved last.
        inner = self._begin(state.free, first)._replace(logdensity=state.log_density)
        if state.memory is not None:
            stepped, kept = state.memory
            inner = inner._replace(**select(stepped, kept, _auxiliary(inner)))
        inner, info = self._built().step(second, inner)
        if self.exact and not hasattr(info, "acceptance_rate") and not hasattr(info, "is_accepted"):
            raise TypeError(
                "algorithm reports no Metropolis test, so its draws may be biased. Pass exact=False."
            )

        free = jax.tree.map(lambda new, old: new.astype(old.dtype), inner.position, state.free)
        moved = self.state_at(free, inner.logdensity.astype(state.log_density.dtype))
        if state.memory is not None:
            kept = jax.tree.map(lambda new, old: new.astype(old.dtype), _auxiliary(inner), state.memory[1])
            moved = moved._replace(memory=(jnp.array(True), kept))
        changed = jnp.any(ravel_pytree(free)[0] != ravel_pytree(state.free)[0])
        return moved, Info(
            getattr(info, "acceptance_rate", changed),
            changed,
            getattr(info, "is_divergent", False),
            getattr(info, "energy", -moved.log_density),
            getattr(info, "num_integration_steps", 1) + hasattr(inner, "logdensity_grad"),
        )

    def _built(self) -> Any:
        return self.algorithm(self.free_log_density, **self.parameters, **dict(self.fixed))

    def _begin(self, free: PyTree, key: jax.Array) -> Any:
        init = self._built().init
        inner = init(free, key) if len(inspect.signature(init).parameters) > 1 else init(free)
        fields = set(getattr(inner, "_fields", ()))
        if not {"position", "logdensity"} <= fields <= _AT_POSITION | _AUXILIARY:
            raise TypeError(
                f"algorithm must move one position under one log density, but its state is a "
                f"{type(inner).__name__} with the fields {sorted(fields)}. Write it as a jaxmc.Kernel."
            )
        return inner


class InexactBlackJAX(BlackJAX):
    """An algorithm whose target is only approximate."""

    exact: ClassVar[bool] = False


def _auxiliary(inner: Any) -> dict[str, Any]:
    return {name: value for name, value in inner._asdict().items() if name in _AUXILIARY}


def _is_numeric(value: Any) -> bool:
    """Integers count steps, and may set shapes, so they are static."""
    leaves = jax.tree.leaves(value)
    kinds = float | np.floating | np.ndarray | jax.Array
    return bool(leaves) and all(isinstance(leaf, kinds) for leaf in leaves)
