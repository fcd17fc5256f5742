"""Work on the host's cores."""

import functools
import os
from typing import Any

import psutil
import threadpoolctl


def num_cores() -> int:
    """The cores that this process may use."""
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1


def serial_blas() -> Any:
    """A context in which BLAS starts no threads. They would spin on the cores that ours are using."""
    return _libraries().limit(limits=1, user_api="blas")


@functools.cache
def _libraries() -> Any:
    return threadpoolctl.ThreadpoolController()
