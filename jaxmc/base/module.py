"""The frozen pytree that kernels, metrics and constraints are made of."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self, dataclass_transform

import jax
import numpy as np

type PyTree = Any
type Array = Any
"""A JAX array inside compiled code, and a NumPy array on the host."""
type Scalar = Any
"""A number: a Python or NumPy scalar, a JAX array or a tracer."""

_MARKS = "_static_leaves"
"""The attribute that says, for a user's fields, which of their leaves are static."""


def static(*, default: Any = dataclasses.MISSING) -> Any:
    """Declare a kernel's field static, as in `num_moves: int = static()`. A new value then recompiles.

    Example:
        >>> class Relaxed(jaxmc.Kernel):
        ...     weight: float = jaxmc.static(default=0.5)
        >>> jax.tree.leaves(Relaxed(lambda x: -0.5 * x**2))
        []
    """
    return dataclasses.field(default=default, metadata={"static": True})


def _users_fields(cls: type) -> list[Any]:
    """The fields that were declared outside jaxmc, and are not static as a whole."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("jaxmc.")]
    known = {name for base in ours for name in getattr(base, "__dataclass_fields__", ())}
    fields = dataclasses.fields(cls)
    return [field for field in fields if field.name not in known and not field.metadata.get("static")]


@dataclass_transform(eq_default=False, frozen_default=True, field_specifiers=(static, dataclasses.field))
class Module:
    """Base class that makes its subclasses frozen dataclasses and JAX pytrees.

    Fields are pytrees, except those declared with `static`. Functions and strings in them are static too.
    In a field that a user's own class declares, everything is static except floats and numeric arrays.
    JAX rebuilds a module without its constructor, so `__post_init__` is free to validate.
    """

    def __init_subclass__(cls) -> None:
        fields = dataclasses.fields(dataclasses.dataclass(frozen=True, eq=False)(cls))  # type: ignore[arg-type]
        if own := _users_fields(cls):
            cls.__init__ = _marking_static(cls.__init__, own)  # type: ignore[method-assign]

        def flatten(module: Module) -> tuple[list[Any], Any]:
            children, names, fixed, hidden = [], [], [], []
            marks = dict(vars(module).get(_MARKS, ()))
            for field in fields:
                value = getattr(module, field.name)
                if field.metadata.get("static") or _is_plain_function(value):
                    fixed.append((field.name, value))
                    continue
                given = value
                if field.name in marks:
                    value = _hide_marked(value, marks[field.name])
                if any(map(_may_hold_code, jax.tree.leaves(value, callable))):
                    value = jax.tree.map(_hide_code, value, is_leaf=callable)
                if value is not given:
                    hidden.append(field.name)
                children.append((jax.tree_util.GetAttrKey(field.name), value))
                names.append(field.name)
            if marks:
                fixed.append((_MARKS, tuple(marks.items())))
            return children, (tuple(names), tuple(fixed), tuple(hidden))

        def unflatten(layout: Any, children: Any) -> Module:
            module, (names, fixed, hidden) = object.__new__(cls), layout
            values = dict(zip(names, children, strict=True))
            for name in hidden:
                values[name] = jax.tree.map(_revealed, values[name], is_leaf=_is_closed)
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
@dataclasses.dataclass(frozen=True, eq=False)
class _Static:
    """A pytree with no leaves. Objects that may change are compared by identity, so any value will do."""

    value: Any

    def __eq__(self, other: Any) -> bool:
        if type(other) is not type(self) or type(other.value) is not type(self.value):
            return False
        by_value = callable(self.value) or isinstance(self.value, str | bytes | int)
        return self.value is other.value or (by_value and self.value == other.value)

    def __hash__(self) -> int:
        return hash(type(self.value))


@jax.tree_util.register_static
class Opaque(_Static):
    """Any Python object, wrapped so that JAX carries it along and never looks into it."""


def unwrapped(node: Any) -> Any:
    """The object in an `Opaque`, and anything else as it is."""
    return node.value if isinstance(node, Opaque) else node


def opaque_objects(tree: PyTree) -> list[Any]:
    """The objects that a pytree holds in an `Opaque`."""
    return [node.value for node in jax.tree.leaves(tree, _is_static) if isinstance(node, Opaque)]


def is_numeric_array(leaf: Any) -> bool:
    """Whether it is an array or a NumPy scalar, of a type that JAX can trace."""
    return isinstance(leaf, jax.Array) or (
        isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind not in "OSTUMm" and not leaf.dtype.names
    )


def _marking_static(init: Callable[..., None], fields: list[Any]) -> Callable[..., None]:
    """Only the constructor sees real values: JAX also rebuilds pytrees around placeholders of any type."""

    @functools.wraps(init)
    def marking(module: Any, *args: Any, **options: Any) -> None:
        init(module, *args, **options)
        marks = []
        for field in fields:
            is_real = field.name == "step_size" or field.type in (float, "float")
            numbers = (float, complex, int) if is_real else (float, complex)
            leaves = jax.tree.leaves(getattr(module, field.name), _is_whole)
            flags = [not (isinstance(x, numbers) or is_numeric_array(x) or _is_whole(x)) for x in leaves]
            if any(flags):
                marks.append((field.name, tuple(flags)))
        vars(module)[_MARKS] = tuple(marks)

    return marking


def _is_whole(node: Any) -> bool:
    """Whether it has its own rule for what is static, or is a None, which may stand in for a leaf."""
    return node is None or callable(node) or isinstance(node, Module)


def _hide_marked(value: PyTree, flags: tuple[bool, ...]) -> PyTree:
    leaves, structure = jax.tree.flatten(value, _is_whole)
    return jax.tree.unflatten(
        structure, [_Static(x) if flag else x for x, flag in zip(leaves, flags, strict=True)]
    )


def _is_plain_function(value: Any) -> bool:
    return callable(value) and jax.tree_util.all_leaves([value])


def _may_hold_code(node: Any) -> bool:
    return isinstance(node, str) or (callable(node) and not isinstance(node, Module))


def _hide_code(node: Any) -> Any:
    """In another library's module, such as a network, integers and flags are static too."""
    if not _may_hold_code(node):
        return node
    kinds = str if isinstance(node, jax.tree_util.Partial) else (str, int)

    def hide(leaf: Any) -> Any:
        return _Static(leaf) if _is_plain_function(leaf) or isinstance(leaf, kinds) else leaf

    return jax.tree.map(hide, node, is_leaf=_is_closed)


def _is_closed(node: Any) -> bool:
    return isinstance(node, _Static | Module)


def _is_static(node: Any) -> bool:
    return isinstance(node, _Static)


def _revealed(node: Any) -> Any:
    return node.value if type(node) is _Static else node
