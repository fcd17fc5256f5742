"""The engine on an accelerator, or on a mesh of devices and hosts, by JAX's own sharding.

States, tuning and draws stay on the devices. Every process fetches the same few numbers, so all reach the
same decisions.
"""

import functools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import broadcast_one_to_all, process_allgather
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxmc.base.host import on_cpu
from jaxmc.base.memory import tree_bytes
from jaxmc.base.module import PyTree
from jaxmc.core.kernel import Kernel
from jaxmc.core.state import State
from jaxmc.functions.user_code import faithfully
from jaxmc.results.verdict import Draws
from jaxmc.sampling.backend import Backend
from jaxmc.sampling.chunk import Orders, Output, Program, chunk
from jaxmc.sampling.store import DeviceStore, Store

DEVICE_BYTES = 2**28
"""Draws that are expected to take more than this go to the host, and are judged there. Sorting them on a
device takes many times their size."""


def backend_for(devices: Any, args: PyTree) -> Backend:
    """From the arguments of `sample`. The axes of a mesh that split no data split the chains."""
    split = [
        x.sharding for x in jax.tree.leaves(args) if isinstance(x, jax.Array) and not x.is_fully_replicated
    ]
    if unnamed := [each for each in split if not isinstance(each, NamedSharding)]:
        raise TypeError(f"Shard args with a jax.sharding.NamedSharding, and not {unnamed[0]}.")
    shardings: list[Any] = split
    if devices is None and not split:
        default = jax.default_device.value
        return (
            Backend()
            if on_cpu()
            else OnMesh(
                _mesh(default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]),
                (),
            )
        )
    mesh = shardings[0].mesh if devices is None else _mesh(devices)
    if split and set(mesh.devices.flat) != shardings[0].device_set:
        raise ValueError("args are sharded over other devices than devices=. Put both on one mesh.")
    mesh = shardings[0].mesh if split else mesh
    for_data = jax.tree.leaves([tuple(each.spec) for each in shardings])
    return OnMesh(
        mesh, tuple(name for name in mesh.axis_names if name not in for_data and mesh.shape[name] > 1)
    )


class OnMesh(Backend):
    """Each place on the `axes` holds one group of chains. Groups exchange nothing until a chunk has ended."""

    compiles = True

    def __init__(self, mesh: Mesh, axes: tuple[Any, ...]) -> None:
        super().__init__()
        self._mesh = Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * mesh.devices.ndim)
        self._axes, self.num_groups = axes, math.prod(mesh.shape[name] for name in axes)
        self._everywhere, self._by_chain = (
            NamedSharding(self._mesh, P()),
            NamedSharding(self._mesh, P(axes or None)),
        )

    def call(self, function: Callable[..., PyTree], *inputs: PyTree) -> PyTree:
        return _compiled(function, self._everywhere)(*self._put(inputs, self._everywhere))

    def fetch(self, tree: PyTree) -> PyTree:
        return jax.device_get(self._put(tree, self._everywhere) if self._mesh.is_multi_process else tree)

    def place(self, args: PyTree) -> PyTree:
        def put(leaf: Any) -> Any:
            if isinstance(leaf, jax.Array) and not leaf.is_fully_replicated:
                return jax.device_put(leaf, NamedSharding(self._mesh, leaf.sharding.spec))  # type: ignore[attr-defined]
            return jax.device_put(jax.device_get(leaf), self._everywhere)

        return jax.tree.map(put, args)

    def agree(self, value: float) -> Any:
        return float(process_allgather(np.float32(value)).min()) if self._mesh.is_multi_process else value

    def share(self, data: bytes) -> bytes:
        if not self._mesh.is_multi_process:
            return data
        size = int(broadcast_one_to_all(np.array(len(data))))
        shared = broadcast_one_to_all(np.resize(np.frombuffer(data + b" ", np.uint8), size + 1))
        return np.asarray(shared, np.uint8).tobytes()[:size]

    def in_background(self, work: Callable[..., Any], *inputs: Any) -> Future[Any]:
        future = super().in_background(work, *inputs)
        if self._mesh.size > 1:  # Programs that span devices must start in one order everywhere.
            future.result()
        return future

    def store(self, known: Draws, spill: Path | None, capacity: int, expected: int) -> Store:
        one = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((len(leaf), *leaf.shape[2:]), leaf.dtype), known)
        if spill is not None or tree_bytes(one) * expected > DEVICE_BYTES:
            return Store(known, spill)
        return DeviceStore(known, self._by_chain, self.fetch, capacity)

    def compile(self, program: Program, kernel: Kernel, states: State, orders: Orders) -> Output:
        return self.explore(program, kernel, states, orders)

    def explore(self, program: Program, kernel: Kernel, states: State, orders: Orders) -> Output:
        settings, (words, counts, offsets, gain) = kernel.replace(args=()), orders
        settings, counts, gain = self._put((settings, counts, gain), self._everywhere)
        states, words, offsets = self._put((states, words, offsets.astype(np.float32)), self._by_chain)
        settings._set(args=kernel.args)
        return spread_chunk(
            program, self._mesh, self._axes, settings, states, Orders(words, counts, offsets, gain)
        )

    def draw(
        self,
        program: Program,
        kernel: Kernel,
        states: State,
        orders: Orders,
        store: Store,
        done: int,
        size: int,
    ) -> tuple[State, int]:
        (first, count, thin), evaluations = orders.counts, 0
        for made in range(0, count, size):
            counts = first + made * thin, min(size, count - made), thin
            states, _, _, piece = self.explore(program, kernel, states, orders.counting(counts))
            evaluations += store.put(
                piece if isinstance(store, DeviceStore) else self.fetch(piece), done + made, counts[1]
            )
        return states, evaluations

    @staticmethod
    def _put(tree: PyTree, sharding: NamedSharding) -> PyTree:
        """With one placement and strong types, so that each program is compiled once."""

        def put(leaf: Any) -> Any:
            if isinstance(leaf, jax.Array):
                return leaf if leaf.sharding == sharding else jax.device_put(leaf, sharding)
            return jax.make_array_from_process_local_data(sharding, array := np.asarray(leaf), array.shape)

        return jax.tree.map(put, tree)


@partial(jax.jit, static_argnums=(0, 1, 2))
def spread_chunk(
    program: Program, mesh: Mesh, axes: tuple[Any, ...], kernel: Kernel, states: State, orders: Orders
) -> Output:
    """`chunk`, on each group's own devices."""
    if not axes:
        return chunk(program, kernel, states, orders).unstacked()
    chains, rows = P(axes), P(None, axes)
    return jax.shard_map(
        partial(chunk, program),
        mesh=mesh,
        axis_names=set(axes),
        in_specs=(P(), chains, Orders(chains, P(), chains, P())),
        out_specs=Output(chains, rows, chains, rows),  # type: ignore[arg-type]
        check_vma=False,
    )(kernel, states, orders).unstacked()


@functools.cache
def _compiled(function: Callable[..., PyTree], sharding: NamedSharding) -> Callable[..., PyTree]:
    return jax.jit(strongly_typed(function), out_shardings=sharding)


def strongly_typed(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """With full-precision products, and results whose types do not depend on how they were computed."""

    @faithfully()
    def typed(*inputs: PyTree) -> PyTree:
        return jax.tree.map(
            lambda leaf: jax.lax.convert_element_type(leaf, jax.numpy.result_type(leaf)), function(*inputs)
        )

    return typed


def _mesh(devices: Any) -> Mesh:
    if isinstance(devices, Mesh):
        return devices
    listed = list(devices) if isinstance(devices, Sequence | np.ndarray) else [devices]
    if (
        not listed
        or not all(isinstance(each, jax.Device) for each in listed)
        or len(set(listed)) < len(listed)
    ):
        raise TypeError(
            f"devices must be a mesh or a list of distinct devices, like jax.devices(), but is {devices!r}."
        )
    return Mesh(np.array(listed), ("chains",))
