"""Read a checkpoint of format version 1: a log of chunks in an SQLite file."""

__lazy_modules__ = ["sqlite3"]

import io
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxmc.base.module import PyTree
from jaxmc.storage import codec
from jaxmc.storage.codec import StorageError

APPLICATION = int.from_bytes(b"jxmc")


def read_checkpoint(path: Path) -> PyTree:
    """Its latest result, as a saved result holds it, or None if it has only warm-up."""
    try:
        # Not read-only: a run that was killed leaves a journal beside the file, which SQLite must roll back.
        with closing(sqlite3.connect(path, timeout=1)) as database:
            return _result(database, path)
    except sqlite3.OperationalError as error:
        raise StorageError(f"{path} cannot be opened, or another run is using it: {error}.") from error
    except sqlite3.DatabaseError as error:
        raise StorageError(f"{path} is truncated or damaged, or is not a checkpoint: {error}.") from error


def _result(database: sqlite3.Connection, path: Path) -> PyTree:
    names = "application_id", "user_version", "page_count", "page_size"
    application, version, pages, size = (database.execute(f"PRAGMA {name}").fetchone()[0] for name in names)
    if application != APPLICATION or path.stat().st_size < pages * size:
        raise sqlite3.DatabaseError("it is not a whole checkpoint")
    codec.check_version(path, version)

    def item(name: str) -> Any:
        rows = database.execute("SELECT data FROM items WHERE name = ? ORDER BY piece", [name]).fetchall()
        return codec.read(io.BytesIO(b"".join(data for (data,) in rows)), path) if rows else None

    if (span := item("draws")) is None:
        return None
    empty, rest = item("result")
    count = len(jax.tree.leaves(empty))
    pieces = [item(f"chunk {index}")[1 : 1 + count] for index in range(*span)]
    return jax.tree.unflatten(
        jax.tree.structure(empty), [np.concatenate(leaves, 1) for leaves in zip(*pieces, strict=True)]
    ), rest
