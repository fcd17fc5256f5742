"""A checkpoint: every chunk of a run, in order, in an SQLite file.

All else that a run does is a deterministic function of its chunks. So a run resumes by starting again, with
its chunks read from the file for as long as they last.
"""

import io
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxmc.base.module import PyTree
from jaxmc.storage import codec
from jaxmc.storage.codec import StorageError

APPLICATION = int.from_bytes(b"jxmc")

COMMIT_SECONDS = 1.0
"""The most warm-up that a kill can lose. A commit waits for the disk."""

PIECE = 2**28
"""SQLite holds under a gigabyte in one value."""


class Journal:
    """A run with no checkpoint.

    Attributes:
        position: The chunks so far.
    """

    position = 0

    def step(self, request: np.ndarray, like: PyTree, work: Callable[[], PyTree]) -> PyTree:
        """`work()`, which has the structure of `like`. `request` is some numbers that identify it."""
        return work()

    def settled(self, name: str, value: Any) -> Any:
        """The first value that was ever given for `name`."""
        return value

    def confirm(self, name: str, value: Any) -> None:
        """Raise unless `value` is the first that was given for `name`."""

    def align(self, least: Callable[[int], float]) -> None:
        """Make the journals of all processes equally long, given the `least` of a number over them."""

    def publish(self, chunks: range, describe: Callable[[], PyTree], final: bool = False) -> None:
        """Say which chunks hold the draws, and what else `contents` is to return."""

    def close(self) -> None:
        """Commit."""


class Checkpoint(Journal):
    """A journal in a file, which only one process may hold at a time."""

    def __init__(self, path: Path, create: bool = True) -> None:
        self._path, self._committed = path, time.monotonic()
        with self._explained():
            self._db = sqlite3.connect(path, timeout=COMMIT_SECONDS, isolation_level=None)
            try:
                self._open(create)
            except BaseException:
                self._db.close()
                raise

    def step(self, request: np.ndarray, like: PyTree, work: Callable[[], PyTree]) -> PyTree:
        name, structure = f"chunk {self.position}", jax.tree.structure(like)
        if (stored := self._get(name)) is None:
            done = work()
            self._put(name, [request, *jax.tree.leaves(done)])
            self._commit(COMMIT_SECONDS)
        else:
            # Tuning on another processor may round differently.
            if stored[0].shape != request.shape or not np.allclose(stored[0], request, 1e-4, 1e-6, True):
                raise self._foreign("another model or kernel, or of another version of jaxmc")
            done = jax.tree.unflatten(structure, stored[1:])
        self.position += 1
        return done

    def settled(self, name: str, value: Any) -> Any:
        if (stored := self._get(name)) is None:
            self._put(name, stored := [value])
        return stored[0]

    def confirm(self, name: str, value: Any) -> None:
        if self.settled(name, value) != value:
            raise self._foreign(f"a run with a different {name}")

    def publish(self, chunks: range, describe: Callable[[], PyTree], final: bool = False) -> None:
        later = self._db.execute("SELECT 1 FROM items WHERE name = ?", [f"chunk {chunks.stop}"]).fetchone()
        if final or not later:  # A resumed run must not replace a result by an earlier one.
            self._put("draws", [chunks.start, chunks.stop])
            self._put("result", describe())
            self._commit(0)

    def align(self, least: Callable[[int], float]) -> None:
        query = "SELECT COUNT(DISTINCT name) FROM items WHERE name LIKE 'chunk %'"
        (own,) = self._db.execute(query).fetchone()
        if (common := int(least(own))) < own:
            names = ["draws", "result", *(f"chunk {index}" for index in range(common, own))]
            self._db.executemany("DELETE FROM items WHERE name = ?", [[name] for name in names])

    def contents(self, count: Callable[[PyTree], int]) -> PyTree:
        """What was last published. Its first `count(tree)` arrays are joined from those of the chunks."""
        if (span := self._get("draws")) is None:
            raise StorageError(
                f"{self._path} holds only warm-up. To go on, call sample as before with checkpoint=."
            )
        number = count(self._get("result"))
        pieces = [self._get(f"chunk {index}")[1 : 1 + number] for index in range(*span)]
        return self._get("result", [np.concatenate(leaves, 1) for leaves in zip(*pieces, strict=True)])

    def close(self) -> None:
        if self._whole:
            self._commit(0)
        self._db.close()

    def _open(self, create: bool) -> None:
        run, self._whole = self._db.execute, False
        run("PRAGMA locking_mode = EXCLUSIVE")
        run("BEGIN EXCLUSIVE" if create else "BEGIN")
        names = "application_id", "user_version", "page_count", "page_size"
        application, version, pages, size = (run(f"PRAGMA {name}").fetchone()[0] for name in names)
        if create and not self._path.stat().st_size:
            run(f"PRAGMA application_id = {APPLICATION}")
            run(f"PRAGMA user_version = {codec.VERSION}")
            run("CREATE TABLE items (name TEXT, piece INTEGER, data BLOB, PRIMARY KEY (name, piece))")
        elif application != APPLICATION or self._path.stat().st_size < pages * size:
            raise sqlite3.DatabaseError("it is not a whole checkpoint")
        codec.check_version(self._path, version)
        self._whole = True

    def _foreign(self, origin: str) -> StorageError:
        self._whole = False  # Nothing of this run may be added to it.
        return StorageError(
            f"{self._path} is a checkpoint of {origin}. It is left as it is. Use another path, or open it "
            "with jaxmc.load and extend that."
        )

    def _get(self, name: str, first: Any = ()) -> Any:
        with self._explained():
            rows = self._db.execute("SELECT data FROM items WHERE name = ? ORDER BY piece", [name]).fetchall()
        return codec.read(io.BytesIO(b"".join(data for (data,) in rows)), self._path, first) if rows else None

    def _put(self, name: str, tree: PyTree) -> None:
        codec.write(buffer := io.BytesIO(), tree)
        data, self._whole = buffer.getbuffer(), False  # An item that is cut short must not be committed.
        pieces = [(name, start // PIECE, data[start : start + PIECE]) for start in range(0, len(data), PIECE)]
        self._db.execute("DELETE FROM items WHERE name = ?", [name])
        self._db.executemany("INSERT INTO items VALUES (?, ?, ?)", pieces)
        self._whole = name != "draws"  # Nor must that be, without its result.

    def _commit(self, after: float) -> None:
        if time.monotonic() - self._committed >= after:
            self._db.commit()
            self._db.execute("BEGIN")
            self._committed = time.monotonic()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            raise StorageError(
                f"{self._path} cannot be opened, or another run is using it: {error}."
            ) from error
        except sqlite3.DatabaseError as error:
            raise StorageError(
                f"{self._path} is truncated or damaged, or is not a checkpoint: {error}. It is left as it is."
            ) from error
