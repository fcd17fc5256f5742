"""The frozen pytree that kernels, metrics and constraints are made of."""

import dataclasses
from typing import Any, Self, dataclass_transform

import jax

type PyTree = Any
type Array = Any
"""A JAX array inside compiled code, and a NumPy array on the host."""
type Scalar = Any
"""A number: a Python or NumPy scalar, a JAX array or a tracer."""


def static(*, default: Any = dataclasses.MISSING) -> Any:
    """Declare a field that is part of the compiled program, such as a loop count."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(eq_default=False, frozen_default=True, field_specifiers=(static, dataclasses.field))
class Module:
    """Base class that makes its subclasses frozen dataclasses and JAX pytrees.

    Fields are leaves, except those declared with `static` and those that hold a plain function.
    JAX rebuilds a module without its constructor, so `__post_init__` is free to validate.
    """

    def __init_subclass__(cls) -> None:
        fields = dataclasses.fields(dataclasses.dataclass(frozen=True, eq=False)(cls))  # type: ignore[arg-type]

        def flatten(module: Module) -> tuple[list[Any], Any]:
            children, names, fixed = [], [], []
            for field in fields:
                value = getattr(module, field.name)
                if field.metadata.get("static") or _is_plain_function(value):
                    fixed.append((field.name, value))
                else:
                    children.append((jax.tree_util.GetAttrKey(field.name), value))
                    names.append(field.name)
            return children, (tuple(names), tuple(fixed))

        def unflatten(layout: Any, children: Any) -> Module:
            module = object.__new__(cls)
            vars(module).update(zip(layout[0], children, strict=True), **dict(layout[1]))
            return module

        jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy with some fields changed."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]

    def _set(self, **values: Any) -> None:
        """Store normalised values. Only for `__post_init__`."""
        vars(self).update(values)


def _is_plain_function(value: Any) -> bool:
    return callable(value) and not isinstance(value, Module | jax.tree_util.Partial)
