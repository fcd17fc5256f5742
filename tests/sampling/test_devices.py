"""Several devices, and several processes on loopback, against the exact posterior."""

import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy import stats

from tests.sampling.on_devices import DATA
from tests.support import assert_follows, normal, sample


@pytest.mark.parametrize("num_processes", [1, 2])
def test_spread_chains_and_sharded_data_give_the_posterior(num_processes, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    paths = [tmp_path / f"{k}.npz" for k in range(num_processes)]
    commands = [[path, *map(str, [port, k] * (num_processes > 1))] for k, path in enumerate(paths)]
    root = Path(__file__).parents[2]
    children = [
        subprocess.Popen([sys.executable, "-m", "tests.sampling.on_devices", *each], cwd=root)
        for each in commands
    ]
    try:
        assert [child.wait(200) for child in children] == [0] * num_processes
    finally:
        for child in children:
            child.kill()
    for name, draws in np.load(paths[0]).items():
        assert_follows(draws, stats.gamma(3 + DATA.sum(0), scale=1 / (1 + len(DATA))))
        assert len(np.unique(draws[:, -1, 0])) == len(draws)
        np.testing.assert_array_equal(np.load(paths[-1])[name], draws)


@pytest.mark.parametrize("devices", [4, [], jax.devices()[:1] * 2])
def test_devices_must_be_devices(devices):
    with pytest.raises(TypeError, match="distinct devices"):
        sample(normal, 0.0, devices=devices)
