"""Pickle a tree that holds functions, with a fallback for when those cannot be pickled or found."""

import pickle
from contextlib import suppress
from importlib import import_module

from jaxmc.base.module import PyTree
from jaxmc.storage import codec

type Packed = tuple[bytes | None, PyTree]


def packed(tree: PyTree, plain: PyTree) -> Packed:
    """`tree` pickled, or None if that fails, and a fallback: `plain` without its functions."""
    stand_in = codec.without_code(plain)
    for module in ("pickle", "cloudpickle"):
        # Each object raises as it likes: a lambda, a traced program, an open file.
        with suppress(Exception):
            return import_module(module).dumps(tree), stand_in
    return None, stand_in


def unpacked(parts: Packed) -> PyTree:
    """The tree, or its stand-in if this process lacks the module or the script that its functions were in."""
    code, stand_in = parts
    with suppress(AttributeError, ImportError):
        return stand_in if code is None else pickle.loads(code)
    return stand_in
