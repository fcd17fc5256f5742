"""Chains, or data, spread over several devices and hosts by JAX's own sharding.

Every process runs the same tuning and checks on the same gathered draws, so all reach the same decisions.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxmc.base.module import PyTree
from jaxmc.core.kernel import Kernel
from jaxmc.core.state import State
from jaxmc.sampling.chunk import Orders, Output, Program, chunk
from jaxmc.sampling.runner import Runner


def runner_for(devices: Any, args: PyTree) -> Runner:
    """From the arguments of `sample`."""
    shardings = [
        x.sharding for x in jax.tree.leaves(args) if isinstance(x, jax.Array) and not x.is_fully_replicated
    ]
    if shardings and devices is not None:
        raise ValueError(
            "args are sharded, so their devices already share each evaluation. Leave out devices=."
        )
    if shardings:
        if not isinstance(shardings[0], NamedSharding):
            raise TypeError(f"Shard args with a jax.sharding.NamedSharding, and not {shardings[0]}.")
        mesh: Any = shardings[0].mesh
        return SharedData(
            Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * mesh.devices.ndim)
        )
    if devices is None:
        return Runner()
    listed = list(devices) if isinstance(devices, Sequence | np.ndarray) else [devices]
    if (
        not listed
        or not all(isinstance(each, jax.Device) for each in listed)
        or len(set(listed)) < len(listed)
    ):
        raise TypeError(
            f"devices must be a list of distinct devices, such as jax.devices(), but is {devices!r}."
        )
    return SpreadChains(Mesh(np.array(listed), ("chains",), axis_types=(AxisType.Auto,)))


class _OnMesh(Runner):
    def __init__(self, mesh: Mesh) -> None:
        self.mesh, self.everywhere = mesh, NamedSharding(mesh, P())

    def agree(self, value: float) -> Any:
        return float(process_allgather(np.float32(value)).min()) if self.mesh.is_multi_process else value


class SharedData(_OnMesh):
    """Every device holds all the chains and a part of the data. Sums over the data become reductions."""

    num_groups = 1

    def __call__(
        self, kernel: Kernel, states: State, orders: Orders, program: Program
    ) -> tuple[State, Output]:
        return _gathered(chunk(kernel, jax.device_get(states), orders, program), self.everywhere)

    def place(self, args: PyTree) -> PyTree:
        def put(leaf: Any) -> Any:
            return jax.device_put(
                leaf, NamedSharding(self.mesh, getattr(getattr(leaf, "sharding", None), "spec", P()))
            )

        return jax.tree.map(put, args)


class SpreadChains(_OnMesh):
    """Each device holds one group of chains. They exchange nothing until a chunk has ended."""

    @property
    def num_groups(self) -> int:  # type: ignore[override]
        return self.mesh.size

    def __call__(
        self, kernel: Kernel, states: State, orders: Orders, program: Program
    ) -> tuple[State, Output]:
        return _gathered(
            spread_chunk(kernel, jax.device_get(states), orders, program, self.mesh), self.everywhere
        )

    def place(self, args: PyTree) -> PyTree:
        return jax.device_put(jax.device_get(args), self.everywhere)


@partial(jax.jit, static_argnums=(3, 4))
def spread_chunk(kernel: Kernel, states: State, orders: Orders, program: Program, mesh: Mesh) -> Any:
    """`chunk`, on each device's own chains."""
    chains, rows = P("chains"), P(None, "chains")
    return jax.shard_map(
        lambda *given: chunk(*given, program),
        mesh=mesh,
        in_specs=(P(), chains, Orders(chains, P(), chains, P())),
        out_specs=(chains, Output(rows, rows, chains)),  # type: ignore[arg-type]
        check_vma=False,
    )(kernel, states, orders)


@partial(jax.jit, static_argnums=1)
def _gathered(tree: PyTree, everywhere: NamedSharding) -> PyTree:
    return jax.lax.with_sharding_constraint(tree, everywhere)
