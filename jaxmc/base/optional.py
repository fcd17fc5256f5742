"""Packages that only some features need."""

import importlib
from types import ModuleType


def require(module: str, purpose: str) -> ModuleType:
    """Import `module`, or say how to install its package and that `purpose` needs it."""
    package = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != package:
            raise  # It is installed but broken, and installing it again is not the remedy.
        raise ImportError(
            f"{purpose} needs {package}, which is not installed. Install it with: pip install {package}",
            name=package,
        ) from error
