"""What a `sample` call was asked for, and what it has to work with."""

import hashlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmc.base import arguments
from jaxmc.base.module import Held, PyTree
from jaxmc.core.kernel import Kernel
from jaxmc.sampling.progress import Progress
from jaxmc.sampling.runner import Runner
from jaxmc.storage.journal import Journal

DEFAULT_ESS = 1000
"""Gives each mean to about 3% of its standard deviation."""


class Request(NamedTuple):
    """The checked arguments that decide the draws.

    Attributes:
        automatic: Whether jaxmc chose the kernel, and so may choose another.
        patient: Whether this kernel is to run to the end, whatever its warm-up shows.
        notes: What has been changed since the user's call, and why.
    """

    kernel: Kernel
    init: PyTree
    seed: np.ndarray
    target_ess: float | None
    num_draws: int | None
    num_chains: int | None
    num_warmup: int | None
    thin: int | None
    record: Callable[[PyTree], PyTree] | None
    automatic: bool
    patient: bool
    notes: tuple[str, ...] = ()

    def noting(self, note: str, **changes: Any) -> "Request":
        """A changed request, with the reason."""
        return self._replace(notes=(*self.notes, note), **changes)

    def identity(self) -> dict[str, Any]:
        """What a checkpoint must have been made with."""
        counts = {
            name: getattr(self, name)
            for name in ("target_ess", "num_draws", "num_chains", "num_warmup", "thin")
        }
        return {
            "key": _digest(self.seed),
            "init": _digest(self.init),
            "set of args": _digest(self.kernel.args),
        } | counts


class Resources(NamedTuple):
    """The means of a run.

    Attributes:
        spill: A folder for draws, or None to keep them in memory.
        began, max_seconds: The time budget.
    """

    progress: Progress
    runner: Runner
    journal: Journal
    spill: Path | None
    began: float
    max_seconds: float | None

    def has_spent(self, share: float) -> bool:
        """Whether this share of the time budget is gone."""
        return (
            self.max_seconds is not None
            and self.runner.agree(time.monotonic() - self.began) > share * self.max_seconds
        )


def length(target_ess: Any, num_draws: Any) -> tuple[float | None, int | None]:
    """The two arguments that say when to stop."""
    if target_ess is None and num_draws is None:
        target_ess = DEFAULT_ESS
    num_draws = None if num_draws is None else arguments.count("num_draws", num_draws)
    return positive("target_ess", target_ess), num_draws


def positive(name: str, value: Any) -> float | None:
    """A positive number, or None."""
    return None if value is None else float(arguments.real_array(name, value, 0, positive=True))


def folder(spill: Any) -> Path | None:
    """The `spill` argument."""
    if spill is not None and not Path(spill).is_dir():
        raise NotADirectoryError(f"spill must be a folder that exists, but is {spill}.")
    return None if spill is None else Path(spill)


def _digest(tree: PyTree) -> str:
    digest = hashlib.sha256()
    for leaf in map(arguments.raw, jax.tree.leaves(Held(tree))):
        for part in (
            [shard.data for shard in leaf.addressable_shards] if isinstance(leaf, jax.Array) else [leaf]
        ):
            digest.update(np.ravel(part).view(np.uint8).data)
    return digest.hexdigest()
