"""The limit on how much is kept in memory."""

import math
import shutil
from pathlib import Path

import jax

from jaxmc.base.limits import memory_bytes
from jaxmc.base.module import PyTree

SHARE = 0.4
"""The share of this process's memory that draws may fill. They may be copied once, so it is under a half."""

INFO_BYTES = 32
"""The most bytes that one draw's log density and `Info` take."""


def most_draws(draw: PyTree, num_chains: int, spill: Path | None = None) -> int:
    """How many draws of each chain fit in memory, or on the disk of `spill`, given the shapes of one draw."""
    room = memory_bytes() if spill is None else shutil.disk_usage(spill).free
    return int(SHARE * room) // (num_chains * _size(draw))


def check_draws_fit(draw: PyTree, num_chains: int, num_draws: int, spill: Path | None = None) -> None:
    """Refuse `num_draws` draws of each chain if they would not fit."""
    if num_draws > (most := most_draws(draw, num_chains, spill)):
        raise MemoryError(
            f"{num_draws:,} draws of {num_chains:,} chains would take "
            f"{num_draws * num_chains * _size(draw) / 1e9:,.1f} GB, and there is room for {most:,} draws. "
            "Keep fewer with thin=, or less of each with record=. sample can keep them on a disk with spill=."
        )


def check_fits(what: str, num_bytes: int, remedy: str) -> None:
    """Refuse work that would hold `num_bytes` at its peak, copies included."""
    if num_bytes > (room := 2 * SHARE * memory_bytes()):
        raise MemoryError(
            f"{what} would take {num_bytes / 1e9:,.1f} GB, and there is room for {room / 1e9:,.1f}. {remedy}"
        )


def tree_bytes(tree: PyTree) -> int:
    """The memory that a pytree of arrays takes, or would take, given their shapes."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def _size(draw: PyTree) -> int:
    return INFO_BYTES + tree_bytes(draw)
