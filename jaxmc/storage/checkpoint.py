"""A checkpoint: a single file that stays valid if the process is killed or the disk fills at any moment.

A header says which bytes hold its records. New records are written elsewhere in the file and flushed to the
disk, and only then does the header point to them. docs/formats.md gives the format.
"""

__lazy_modules__ = ["portalocker"]

import io
import os
import struct
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import portalocker

from jaxmc.base.module import PyTree
from jaxmc.storage import codec
from jaxmc.storage.codec import StorageError, disk_errors

MAGIC = b"jaxmc checkpoint"
HEADER, LENGTH = struct.Struct("<16sQQQ"), struct.Struct("<Q")
"""The magic, the format's version, and where the records start and end. Each record follows its length."""


class Contents(NamedTuple):
    """What is `fixed` for a series of draws, the latest `state`, and `draws` shaped (chain, draw, ...)."""

    fixed: PyTree
    state: PyTree
    draws: list[np.ndarray]


class Checkpoint:
    """An open file, which only one process may write at a time."""

    def __init__(self, path: Path, create: bool) -> None:
        self._path, self._series, self._count, self._first_size = path, object(), 0, 0
        with disk_errors(path):
            descriptor = os.open(
                path, (os.O_RDWR | os.O_CREAT if create else os.O_RDONLY) | getattr(os, "O_BINARY", 0), 0o666
            )
        self._file = open(descriptor, "r+b" if create else "rb", buffering=0)  # noqa: SIM115
        try:
            self._lock(create)
            self._span()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._file.close()

    def foreign(self, origin: str) -> StorageError:
        """The error for a file that this run must not touch."""
        return StorageError(
            f"{self._path} is a checkpoint of {origin}. It is left as it is. Use another path, or open it "
            "with jaxmc.load and extend that."
        )

    def read(self, share: Callable[[bytes], bytes] = lambda data: data) -> Contents | None:
        """None if nothing has been written yet. `share` may replace the bytes of the records."""
        start, end = self._span()
        self._file.seek(start)
        data, records = memoryview(share(self._file.readall()[: end - start])), []
        while data:
            end = LENGTH.size + LENGTH.unpack(data[: LENGTH.size])[0]
            records.append(codec.read(io.BytesIO(data[LENGTH.size : end]), self._path))
            data = data[end:]
        if not records:
            return None
        pieces = zip(*(draws for _, _, draws in records if draws), strict=True)
        return Contents(records[0][0], records[-1][1], [np.concatenate(each, 1) for each in pieces])

    def write(self, contents: Contents, series: Any) -> None:
        """Store `contents`. While `series` is unchanged, so is `fixed`, and only new draws are appended."""
        (start, end), (fixed, state, draws) = self._span(), contents
        # Only the last state is read, so the file is rewritten once old states may fill most of it.
        adds = (
            series == self._series
            and end - start < 2 * (self._first_size + sum(x.nbytes for x in draws))
            and draws
        )
        self._series = object()  # If this is interrupted, the next write starts afresh.
        record = (None, state, [leaf[:, self._count :] for leaf in draws]) if adds else (fixed, state, draws)
        codec.write(buffer := io.BytesIO(), record)
        data = LENGTH.pack(buffer.getbuffer().nbytes) + buffer.getbuffer()
        place = HEADER.size if not adds and HEADER.size + len(data) <= start else end
        with disk_errors(self._path):
            try:
                if start == end:
                    self._put(0, HEADER.pack(MAGIC, codec.VERSION, start, end))
                self._put(place, data)
                self._put(0, HEADER.pack(MAGIC, codec.VERSION, start if adds else place, place + len(data)))
            finally:
                with suppress(OSError, StorageError):
                    self._file.truncate(self._span()[1] if self._path.stat().st_size >= HEADER.size else 0)
        self._series, self._count = series, draws[0].shape[1] if draws else 0
        self._first_size = self._first_size if adds else len(data) - sum(x.nbytes for x in draws)

    def _put(self, place: int, data: bytes) -> None:
        self._file.seek(place)
        left = memoryview(data)
        while left:
            left = left[self._file.write(left) :]
        os.fsync(self._file.fileno())

    def _lock(self, exclusive: bool) -> None:
        try:
            portalocker.lock(
                self._file, (portalocker.LOCK_EX if exclusive else portalocker.LOCK_SH) | portalocker.LOCK_NB
            )
        except portalocker.AlreadyLocked as error:
            raise StorageError(f"{self._path} cannot be opened, because another run is using it.") from error
        except portalocker.LockException as error:
            if exclusive:
                raise StorageError(
                    f"{self._path} is on a file system that cannot lock files ({error}), so two runs could "
                    "overwrite each other. Put the checkpoint on another one."
                ) from error

    def _span(self) -> tuple[int, int]:
        self._file.seek(0)
        header, size = self._file.read(HEADER.size), os.fstat(self._file.fileno()).st_size
        if not size:
            return HEADER.size, HEADER.size
        if header.startswith(b"SQLite"):
            raise self.foreign("an earlier version of jaxmc, or no checkpoint at all")
        magic, version, start, end = HEADER.unpack(header.ljust(HEADER.size, b"\0"))
        if magic == MAGIC:
            codec.check_version(self._path, version)
        if magic != MAGIC or not HEADER.size <= start <= end <= size:
            raise StorageError(
                f"{self._path} is truncated or damaged, or is not a checkpoint. It is left as it is."
            )
        return start, end
