"""Where the kept draws are held while a run goes on."""

import math
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.results.verdict import Draws
from jaxmc.storage.codec import disk_errors

SPARE = 4
"""Room is made for this many times the draws that are wanted. Pages that are never written take no memory."""


class Store:
    """Arrays shaped (chain, draw, ...), in memory or mapped from nameless files in the folder `spill`."""

    def __init__(self, known: Draws, spill: Path | None) -> None:
        self._arrays, self._spill = known, spill

    def reserve(self, done: int, wanted: int, most: int) -> None:
        """Make room for `wanted` draws, keeping the first `done`."""
        if wanted > self._arrays.log_density.shape[1]:
            length = min(SPARE * wanted, most) if self._spill is None else wanted
            self._arrays = jax.tree.map(partial(self._enlarged, done, length), self._arrays)

    def put(self, piece: Draws, first: int, count: int, chains: slice = slice(None)) -> int:
        """Keep `count` rows of a chunk's draws from the place `first` on. Return their evaluations."""
        leaves = zip(jax.tree.leaves(self._arrays), jax.tree.leaves(piece), strict=True)
        for array, leaf in leaves:
            array[chains, first : first + count] = np.asarray(leaf)[:count].swapaxes(0, 1)
        return int(self._arrays.info.num_evaluations[chains, first : first + count].sum())

    def in_place(self, done: int) -> Draws:
        """The first `done` draws, wherever they are."""
        return self.on_host(done)

    def on_host(self, done: int) -> Draws:
        return jax.tree.map(lambda leaf: leaf[:, :done], self._arrays)

    def _enlarged(self, done: int, length: int, old: np.ndarray) -> np.ndarray:
        shape = len(old), length, *old.shape[2:]
        if self._spill is None or not math.prod(shape):
            new = np.empty(shape, old.dtype)
        else:
            # The map outlives the file, and its end frees the disk. Writing claims the disk now, where a
            # failure is an error. In a map it would kill the process.
            with disk_errors(self._spill), tempfile.TemporaryFile(dir=self._spill) as file:
                for left in range(math.prod(shape) * old.itemsize, 0, -(2**24)):
                    file.write(bytes(min(left, 2**24)))
                file.flush()
                new = np.asarray(np.memmap(file, old.dtype, "r+", shape=shape))
        new[:, :done] = old[:, :done]
        return new


class DeviceStore(Store):
    """Draws that stay on their devices, where they are judged, until the host asks for them."""

    def __init__(self, known: Draws, sharding: Any, fetch: Any, capacity: int) -> None:
        super().__init__(known, None)
        self._sharding, self._fetch, self._capacity = sharding, fetch, capacity
        self._held, self._fetched = None, known.log_density.shape[1]

    def reserve(self, done: int, wanted: int, most: int) -> None:
        super().reserve(self._fetched, wanted, most)
        length = wanted + self._capacity
        if self._held is None:
            known = jax.tree.map(lambda leaf: leaf[:, :done], self._arrays)
            self._held = jax.device_put(known, self._sharding)
        if length > self._held.log_density.shape[1]:  # type: ignore[attr-defined]
            self._held = _resized(self._held, length, self._sharding)

    def put(self, piece: Draws, first: int, count: int, chains: slice = slice(None)) -> int:
        self._held, evaluations = _put(self._held, piece, first)
        return sum(map(int, self._fetch(evaluations)))

    def in_place(self, done: int) -> Draws:
        return _resized(self._held, done, self._sharding)

    def on_host(self, done: int) -> Draws:
        for first in range(self._fetched, done, self._capacity):
            super().put(
                self._fetch(_get(self._held, first, self._capacity)), first, min(self._capacity, done - first)
            )
        self._fetched = max(self._fetched, done)
        return super().on_host(done)


@partial(jax.jit, static_argnums=(1, 2))
def _resized(draws: Draws, length: int, sharding: Any) -> Draws:
    def resize(leaf: jax.Array) -> jax.Array:
        return (
            jnp.zeros((len(leaf), length, *leaf.shape[2:]), leaf.dtype)
            .at[:, : leaf.shape[1]]
            .set(leaf[:, :length])
        )

    return jax.lax.with_sharding_constraint(jax.tree.map(resize, draws), sharding)


@jax.jit
def _put(held: Draws, piece: Draws, first: int) -> tuple[Draws, jax.Array]:
    def put(rows: jax.Array, leaf: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice_in_dim(rows, leaf.swapaxes(0, 1), first, 1)

    return jax.tree.map(put, held, piece), piece.info.num_evaluations.sum(1)


@partial(jax.jit, static_argnums=2)
def _get(held: Draws, first: int, count: int) -> Draws:
    return jax.tree.map(lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, first, count, 1).swapaxes(0, 1), held)
