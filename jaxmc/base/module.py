"""The frozen pytree that kernels, metrics and constraints are made of."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self, dataclass_transform

import jax
import numpy as np

type PyTree = Any
type Array = Any
"""A JAX array inside compiled code, and a NumPy array on the host."""
type Scalar = Any
"""A number: a Python or NumPy scalar, a JAX array or a tracer."""


def static(*, default: Any = dataclasses.MISSING) -> Any:
    """Declare a field of a kernel to be part of the compiled program, as in `num_moves: int = static()`."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(eq_default=False, frozen_default=True, field_specifiers=(static, dataclasses.field))
class Module:
    """Base class that makes its subclasses frozen dataclasses and JAX pytrees.

    Fields are pytrees, except those declared with `static`. Functions and strings in them are static too.
    JAX rebuilds a module without its constructor, so `__post_init__` is free to validate.
    """

    def __init_subclass__(cls) -> None:
        fields = dataclasses.fields(dataclasses.dataclass(frozen=True, eq=False)(cls))  # type: ignore[arg-type]

        def flatten(module: Module) -> tuple[list[Any], Any]:
            children, names, fixed, hidden = [], [], [], []
            for field in fields:
                value = getattr(module, field.name)
                if field.metadata.get("static") or _is_plain_function(value):
                    fixed.append((field.name, value))
                    continue
                if any(map(_may_hold_code, jax.tree.leaves(value, callable))):
                    value = jax.tree.map(_hide_code, value, is_leaf=callable)
                    hidden.append(field.name)
                children.append((jax.tree_util.GetAttrKey(field.name), value))
                names.append(field.name)
            return children, (tuple(names), tuple(fixed), tuple(hidden))

        def unflatten(layout: Any, children: Any) -> Module:
            module, (names, fixed, hidden) = object.__new__(cls), layout
            values = dict(zip(names, children, strict=True))
            for name in hidden:
                values[name] = jax.tree.map(_revealed, values[name], is_leaf=_is_opaque)
            vars(module).update(values, **dict(fixed))
            return module

        jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy with some fields changed."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]

    def _set(self, **values: Any) -> None:
        """Store normalised values. Only for `__post_init__`."""
        vars(self).update(values)


class Held(Module):
    """Any pytree, with only its arrays and numbers as leaves, so that it can be an argument of `jit`."""

    value: PyTree


def map_arrays(function: Callable[[Any, Any], Any], tree: PyTree) -> PyTree:
    """`function(path, leaf)` in place of each leaf that is an array."""
    kinds = jax.Array, np.ndarray, np.generic
    return jax.tree.map_with_path(lambda path, x: function(path, x) if isinstance(x, kinds) else x, tree)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Static:
    value: Any


def _is_plain_function(value: Any) -> bool:
    return callable(value) and jax.tree_util.all_leaves([value])


def _may_hold_code(node: Any) -> bool:
    return isinstance(node, str) or (callable(node) and not isinstance(node, Module))


def _hide_code(node: Any) -> Any:
    """In another library's module, such as a network, integers and flags are part of the program too."""
    if not _may_hold_code(node):
        return node
    kinds = str if isinstance(node, jax.tree_util.Partial) else (str, int)

    def hide(leaf: Any) -> Any:
        return _Static(leaf) if _is_plain_function(leaf) or isinstance(leaf, kinds) else leaf

    return jax.tree.map(hide, node, is_leaf=_is_opaque)


def _is_opaque(node: Any) -> bool:
    return isinstance(node, _Static | Module)


def _revealed(node: Any) -> Any:
    return node.value if isinstance(node, _Static) else node
