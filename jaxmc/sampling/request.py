"""What a `sample` call was asked for, and what it has to work with."""

import hashlib
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmc.base import arguments
from jaxmc.base.module import Held, PyTree
from jaxmc.base.version import VERSION
from jaxmc.core.composite import with_target
from jaxmc.core.kernel import Kernel
from jaxmc.core.tracing import Trial
from jaxmc.kernels.standardised import Hierarchy, StandardisedHMC
from jaxmc.sampling.backend import Backend
from jaxmc.sampling.prior import Prior
from jaxmc.sampling.progress import Progress

DEFAULT_ESS = 1000
"""Gives each mean to about 3% of its standard deviation."""

LEAST_WARMUP = 100
"""After fewer steps than this, any target may look hard."""


class Request(NamedTuple):
    """The checked arguments that decide the draws.

    Attributes:
        automatic: Whether jaxmc chose the kernel, and so may choose another.
        patient: Whether this kernel is to run to the end, whatever its warm-up shows.
        flows: How many more times a `Flow` may be fitted.
        notes: What has been changed since the user's call, and why.
        starts: Flat points in the kernel's coordinates, where the chains of an earlier kernel have got to.
        inits: The user's own start for each chain, as a position with a leading axis.
        prior: A model's, for starts.
        doubts: Witnesses of mass that an earlier kernel missed: recorded values in rows, and their weights.
        repairs: How many more times the kernel may be changed to reach such mass.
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
    flows: int = 4
    notes: tuple[str, ...] = ()
    starts: np.ndarray | None = None
    inits: PyTree = None
    prior: Prior | None = None
    doubts: tuple[Any, ...] = ()
    repairs: int = 0
    target_acceptance: float | None = None

    @property
    def is_warm(self) -> bool:
        """Whether warm-up may be long enough for trouble to be the target's fault."""
        return self.num_warmup is None or self.num_warmup >= LEAST_WARMUP

    def carried_into[H: Hierarchy](self, kind: type[H]) -> H | None:
        """The map of this kind that an earlier kernel's chains were carried into. It may be fitted again."""
        kernel: Any = self.kernel
        is_carried = type(kernel) is StandardisedHMC and self.starts is not None
        return kernel.hierarchy if is_carried and isinstance(kernel.hierarchy, kind) else None

    def noting(self, note: str, **changes: Any) -> "Request":
        """A changed request, with the reason."""
        return self._replace(notes=(*self.notes, note), **changes)

    def identity(self, tried: Trial) -> dict[str, Any]:
        """What a checkpoint must have been made with."""
        counts = {
            name: getattr(self, name)
            for name in ("target_ess", "num_draws", "num_chains", "num_warmup", "thin", "target_acceptance")
        }
        moves = with_target(self.kernel, None)
        return counts | {
            "key": _digest(self.seed),
            "init": _digest((self.init, self.inits)),
            "set of args": _digest(self.kernel.args),
            "kernel": re.sub("0x[0-9a-f]+", "", str(jax.tree.structure(moves)))
            + _digest(moves)
            + str(self.automatic),
            f"log_density or record (under jax {jax.__version__})": tried.identity,
            "version of jaxmc": VERSION,
        }


class Resources(NamedTuple):
    """The means of a run.

    Attributes:
        checkpoint: The file to record it in, if any.
        spill: A folder for draws, or None to keep them in memory.
        began, max_seconds: The time budget.
    """

    progress: Progress
    backend: Backend
    checkpoint: Path | None = None
    spill: Path | None = None
    began: float = 0.0
    max_seconds: float | None = None

    def share_spent(self) -> float:
        """Of the time budget."""
        spent = self.backend.agree(time.monotonic() - self.began) if self.max_seconds else 0.0
        return spent / (self.max_seconds or 1)

    def can_afford(self, seconds: float) -> bool:
        """Whether so much time is left. With a checkpoint there is always more, in another call."""
        if self.max_seconds is None or self.checkpoint is not None:
            return True
        return self.backend.agree(self.began + self.max_seconds - time.monotonic() - seconds) > 0

    def warmup_is_late(self, spent_before: float) -> bool:
        """It gets half of the time that was left. With a checkpoint it is never cut, to keep the draws."""
        if self.checkpoint is None:
            return self.share_spent() > (1 + min(spent_before, 1)) / 2
        if self.share_spent() > 1:
            raise TimeoutError(
                "max_seconds ran out in warm-up. The checkpoint has it: call sample again to go on."
            )
        return False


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
