"""A pytree as JSON and a list of arrays, in NumPy's .npz. Reading it never runs code."""

import collections
import dataclasses
import functools
import json
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any

import jax
import numpy as np

from jaxmc.base.module import Module, PyTree
from jaxmc.core.constraints import Constraint
from jaxmc.core.kernel import Kernel
from jaxmc.core.state import Info, State, info_from

VERSION = 2
"""The version of every stored format. docs/formats.md describes them."""


class StorageError(ValueError):
    """A file is damaged, too new, of another run, or cannot be written. What it held is left as it is.

    Example:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = pathlib.Path(folder, "notes.txt").write_text("Not a result.")
        ...     try:
        ...         jaxmc.load(f"{folder}/notes.txt")
        ...     except jaxmc.StorageError as error:
        ...         print("not written by jaxmc" in str(error))
        True
    """


@dataclasses.dataclass(frozen=True)
class Missing:
    """Stands for a function, which a file cannot hold."""

    name: str

    def __call__(self, *args: Any) -> Any:
        raise TypeError(
            f"The function {self.name} was not stored. Pass jaxmc.load the log_density and args, and any "
            "kernel or record, that sample was given."
        )


def write(file: IO[bytes], tree: PyTree) -> None:
    """Arrays are numbered in the order of JAX's leaves."""
    arrays: list[Any] = []
    manifest = json.dumps({"format": "jaxmc", "version": VERSION, "tree": _encode(tree, arrays)})
    np.savez(file, *arrays, manifest=np.frombuffer(manifest.encode(), np.uint8), allow_pickle=False)


@contextmanager
def opened(file: IO[bytes], name: Any) -> Iterator[tuple[Any, Any]]:
    """The JSON tree and the archive, once its version has been checked."""
    try:
        file.seek(0)
        if file.read(2) != b"PK":  # A zip reader would take the last record of a checkpoint for the whole.
            raise ValueError("it is not a saved result")
        with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            manifest = json.loads(archive["manifest"].tobytes())
            check_version(name, manifest["version"])
            yield manifest["tree"], archive
    except StorageError:
        raise
    except (zipfile.BadZipFile, EOFError, KeyError, ValueError) as error:
        raise StorageError(f"{name} is truncated or damaged, or was not written by jaxmc: {error}") from error


def read(file: IO[bytes], name: Any) -> PyTree:
    """What `write` wrote."""
    with opened(file, name) as (tree, archive):
        return _decode(tree, [archive[f"arr_{k}"] for k in range(len(archive) - 1)])


def without_code(tree: PyTree) -> PyTree:
    """What would be read back from a file."""
    arrays: list[Any] = []
    encoded = _encode(tree, arrays)
    return _decode(encoded, list(map(np.asarray, arrays)))


@contextmanager
def disk_errors(path: Any) -> Iterator[None]:
    """Raise a failure of the disk as a `StorageError`. A wrong path stays the usual error."""
    try:
        yield
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        raise
    except OSError as error:
        raise StorageError(
            f"{path} cannot be written: {error.strerror or error}. What was stored is intact. Free some "
            "space, or use another path."
        ) from error


def check_version(name: Any, version: int) -> None:
    """Raise if a later jaxmc wrote it."""
    if version > VERSION:
        raise StorageError(
            f"{name} has format version {version}, and this jaxmc reads up to {VERSION}. Upgrade jaxmc."
        )


def _encode(node: Any, arrays: list[Any]) -> Any:
    def named(pairs: Any) -> dict[str, Any]:
        return {name: _encode(child, arrays) for name, child in pairs}

    if isinstance(node, np.ndarray) and node.dtype == object:
        node = node.tolist()
    if isinstance(node, np.ndarray | np.generic | jax.Array):
        arrays.append(node)
        return {"array": len(arrays) - 1}
    if node is None or isinstance(node, str | int | float):
        return node
    if isinstance(node, Module) and _modules().get(type(node).__name__) is type(node):
        fields = [(field.name, getattr(node, field.name)) for field in dataclasses.fields(node)]  # type: ignore[arg-type]
        return {"module": type(node).__name__, "fields": named(fields)}
    # A user's own kernel or constraint is code. Its base class marks the place, for `load` to fill.
    if isinstance(node, Kernel):
        return _encode(Kernel(node.log_density, constraints=node.constraints), arrays)
    if isinstance(node, Constraint):
        return _encode(Constraint(), arrays)
    if isinstance(node, jax.tree_util.Partial) or jax.tree_util.all_leaves([node]):
        name = node.name if isinstance(node, Missing) else getattr(node, "__name__", type(node).__name__)
        return {"function": name} if callable(node) else str(node)
    children, _ = jax.tree.flatten_with_path(node, lambda path, _: len(path) == 1, is_leaf_takes_path=True)
    keys = [key for (key,), _ in children]
    if isinstance(node, dict) or (keys and all(isinstance(key, jax.tree_util.DictKey) for key in keys)):
        return {"dict": [[_encode(key.key, arrays), _encode(child, arrays)] for (key,), child in children]}
    if keys and all(isinstance(key, jax.tree_util.GetAttrKey) and key.name[0] != "_" for key in keys):
        fields = [(key.name, child) for (key,), child in children]
        return {"record": type(node).__name__, "fields": named(fields)}
    return {"list" if isinstance(node, list) else "tuple": [_encode(child, arrays) for _, child in children]}


def _decode(node: Any, arrays: Sequence[np.ndarray]) -> Any:
    match node:
        case {"array": index}:
            return arrays[index]
        case {"function": name}:
            return Missing(name)
        case {"dict": pairs}:
            return {_decode(key, arrays): _decode(child, arrays) for key, child in pairs}
        case {"list": children} | {"tuple": children}:
            return (list if "list" in node else tuple)(_decode(child, arrays) for child in children)
        case {"fields": fields}:
            values = {name: _decode(child, arrays) for name, child in fields.items()}
            if "record" in node:
                return _record(node["record"], tuple(values))(*values.values())
            module: Any = object.__new__(_modules()[node["module"]])
            vars(module).update(values)
            return module
    return node


@functools.cache
def _record(name: str, fields: tuple[str, ...]) -> Any:
    if name == "Info" and fields[: len(Info._fields)] == Info._fields:
        return functools.partial(info_from, fields)
    if (name, fields) == ("State", State._fields):
        return State
    methods = {"__slots__": (), "__reduce__": lambda record: (_rebuilt, (name, fields, *record))}
    return type(name, (collections.namedtuple(name, fields, rename=True),), methods)


def _rebuilt(name: str, fields: tuple[str, ...], *values: Any) -> Any:
    return _record(name, fields)(*values)


def _modules(base: Any = Module) -> dict[str, type]:
    """The only classes that a file can name."""
    below = {name: kind for each in base.__subclasses__() for name, kind in _modules(each).items()}
    return below | ({base.__name__: base} if base.__module__.startswith("jaxmc.") else {})
