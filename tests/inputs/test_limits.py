"""Guards and thread counts obey the limits of a container or a job."""

import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxmc
from jaxmc.base import limits
from tests.support import normal, sample

VERSIONS = {
    "0::/job/step": {
        "job/memory.max": "6000000",
        "job/step/memory.max": "max",
        "job/cpu.max": "50000 100000",
    },
    "4:memory:/job\n2:cpu,cpuacct:/job": {
        "memory/job/memory.limit_in_bytes": "6000000",
        "cpu/cpu.cfs_quota_us": "-1",
        "cpu/cpu.cfs_period_us": "100000",
        "cpu/job/cpu.cfs_quota_us": "100000",
        "cpu/job/cpu.cfs_period_us": "100000",
    },
    "0::/seen/only/from/the/host": {"memory.max": "6000000", "cpu.max": "100000 100000"},
}


@pytest.fixture(params=VERSIONS, ids=["version 2", "version 1", "container"])
def control_group(request, tmp_path, monkeypatch):
    for name, text in (VERSIONS[request.param] | {"memberships": request.param}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(limits, "MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(limits, "CGROUPS", tmp_path)
    limits._limits.cache_clear()
    yield
    limits._limits.cache_clear()


def test_a_control_group_limits_memory_and_threads(control_group):
    with pytest.raises(MemoryError, match="room for 3,750 draws"):
        sample(normal, 0.0, num_chains=16, num_draws=10_000)
    assert limits.num_cores() == 1


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces this limit.")
def test_a_limit_on_the_address_space_is_obeyed():
    program = """
import resource, jax, jaxmc, numpy, psutil
key, kernel = jax.random.key(0), jaxmc.RandomWalk(lambda x: -x @ x)
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2 * 10**9, -1))
jaxmc.run(kernel, numpy.zeros((1, 1000)), key=key, num_steps=600_000)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "MemoryError: 600,000 draws of 1 chains" in done.stderr


def test_hosts_agree_on_the_room_for_draws(monkeypatch):
    """Another host's room is 40 draws. Clocks go through the same call, and are far below that."""
    monkeypatch.setattr("jaxmc.sampling.backend.Backend.agree", lambda self, value: min(value, 40))
    with pytest.warns(jaxmc.SamplingWarning):
        assert sample(normal, 0.0, num_chains=4, num_warmup=50).draws.shape == (4, 40)


def test_absurd_counts_are_refused_before_anything_is_allocated():
    key = jax.random.key(0)
    for name, call in {
        "num_chains": lambda: sample(normal, 0.0, num_chains=10**12),
        "num_starts": lambda: jaxmc.find_modes(normal, 0.0, key=key, num_starts=10**12),
        "num_particles": lambda: jaxmc.evidence(
            jaxmc.Posterior(normal, normal), jax.random.normal, key=key, num_particles=10**12
        ),
    }.items():
        with pytest.raises(MemoryError, match=f"Lower {name}"):
            call()


@pytest.mark.parametrize("options", [{}, {"num_chains": 128}])
def test_one_key_gives_the_same_draws_on_any_number_of_cores(options, monkeypatch):
    draws = []
    for cores in (1, 2, 5):
        monkeypatch.setattr("jaxmc.sampling.backend.num_cores", lambda cores=cores: cores)
        draws.append(sample(normal, np.zeros(3), **options).draws)
    assert np.array_equal(draws[0], draws[1]) and np.array_equal(draws[0], draws[2])
