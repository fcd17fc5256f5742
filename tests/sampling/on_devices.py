"""The script that test_devices runs: `python on_devices.py OUT [PORT PROCESS]`."""

import re
import sys
import warnings
from pathlib import Path
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np

import jaxmc
from jaxmc.sampling import devices
from jaxmc.sampling.stopping import Sampling

DATA = np.random.default_rng(0).poisson(0.05, size=(64, 3)).astype(np.float32)


def log_density(rate, counts):
    return jnp.sum(counts * jnp.log(rate) - rate) + jnp.sum(2 * jnp.log(rate) - rate)


def spy(function, texts):
    def call(*given):
        if not texts:
            texts.append(function.lower(*given).compile().as_text())
        return function(*given)

    return call


if __name__ == "__main__":
    out, *cluster = sys.argv[1:]
    jax.config.update("jax_num_cpu_devices", 2 if cluster else 4)
    if cluster:
        address = f"127.0.0.1:{cluster[0]}"
        jax.distributed.initialize(
            address,
            2,
            int(cluster[1]),
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )
    options = {"key": jax.random.key(0), "constraints": jaxmc.positive, "target_ess": 4000, "progress": False}
    devices.spread_chunk = spy(plain := devices.spread_chunk, spread := [])
    chains = jaxmc.sample(log_density, np.ones(3), args=(DATA,), devices=jax.devices(), **options)
    # All processes resume from the first one's checkpoint, so the others may be behind or missing.
    saved = {"args": (DATA,), "devices": jax.devices(), "checkpoint": out + ".checkpoint"} | options
    with (
        patch.object(Sampling, "_check", side_effect=KeyboardInterrupt),
        warnings.catch_warnings(action="ignore"),
    ):
        assert not jaxmc.sample(log_density, np.ones(3), **saved).converged
    if jax.process_index():
        Path(saved["checkpoint"]).unlink()
    np.testing.assert_array_equal(jaxmc.sample(log_density, np.ones(3), **saved).draws, chains.draws)
    devices.spread_chunk = spy(plain, shared := [])
    rows = jax.sharding.NamedSharding(jax.make_mesh((4,), ("rows",)), jax.P("rows"))
    data = jaxmc.sample(log_density, np.ones(3), args=(jax.device_put(DATA, rows),), **options)
    # The axis of the user's mesh that does not split the data splits the chains.
    devices.spread_chunk = spy(plain, shared_too := [])
    with jax.set_mesh(jax.make_mesh((2, 2), ("rows", "others"))):
        both = jaxmc.sample(log_density, np.ones(3), args=(jax.device_put(DATA, jax.P("rows")),), **options)
    assert len(both.words) == 2 and both.converged and "all-reduce" in shared_too[0]
    assert chains.converged and data.converged
    kinds = r" (all-reduce|all-gather|all-to-all|collective-permute|collective-broadcast)[(-]"
    assert [set(re.findall(kinds, text)) for text in (*spread, *shared)] == [set(), {"all-reduce"}]
    mesh, own = jax.sharding.Mesh(jax.local_devices(), "chains"), jax.P("chains")
    walk = jaxmc.RandomWalk(lambda x: -x * x)
    local = jax.shard_map(
        lambda x, keys: jaxmc.run(walk, x, key=keys[0], num_steps=9).draws,
        mesh=mesh,
        in_specs=own,
        out_specs=own,
    )
    ends = jax.jit(local)(np.zeros(8), jax.random.split(jax.random.key(0), mesh.size))[:, -1]
    assert len(np.unique(ends)) == 8
    np.savez(out, chains=chains.draws, data=data.draws, both=both.draws)
