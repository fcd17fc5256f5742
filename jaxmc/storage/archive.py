"""One pytree in one file, replaced whole or not at all."""

import os
import uuid
from pathlib import Path

from jaxmc.base.module import PyTree
from jaxmc.storage import codec


def save(path: Path, tree: PyTree) -> None:
    """Write `tree`. Only an empty file, or an archive that this version can read, is ever replaced."""
    if path.exists() and path.stat().st_size:
        try:
            with path.open("rb") as old, codec.opened(old, path):
                pass
        except codec.StorageError as error:
            error.add_note("It is left as it is. Save to another path, or delete it first.")
            raise
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with codec.disk_errors(path), partial.open("xb") as file:
            codec.write(file, tree)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
