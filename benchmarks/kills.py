"""Kill a checkpointed run at random moments, resume it, and compare its draws with an unbroken run's."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
from timing import timed

import jaxmc

KILLS = 20


def log_density(x):
    return jax.scipy.stats.logistic.logpdf(x).sum()


def draws(checkpoint=None):
    options = {"num_warmup": 1500, "num_draws": 200, "thin": 30, "progress": False}
    return jaxmc.sample(
        log_density, np.zeros(50), key=jax.random.key(0), checkpoint=checkpoint, **options
    ).draws


if len(sys.argv) > 1:
    print("starting", flush=True)
    draws(sys.argv[1])
    sys.exit()

(whole, seconds), outcomes = timed(draws), []
with tempfile.TemporaryDirectory() as folder:
    _, with_file = timed(draws, Path(folder) / "timed")
    print(f"Unbroken: {timed(draws)[1]:.2f} s, and {with_file:.2f} s with a checkpoint")
    for index, moment in enumerate(np.random.default_rng(0).uniform(0.2, 1.1, KILLS) * seconds):
        path = Path(folder) / str(index)
        with subprocess.Popen([sys.executable, __file__, path], stdout=subprocess.PIPE) as child:
            child.stdout.readline()
            time.sleep(moment)
            child.kill()
        try:
            stage = f"{jaxmc.load(path).draws.shape[1]} draws"
        except jaxmc.StorageError:
            stage = f"warm-up, {path.stat().st_size // 1000} kB"
        outcomes.append(np.array_equal(draws(path), whole))
        print(
            f"Killed after {moment:.1f} s, at {stage}: {'identical' if outcomes[-1] else 'DIFFERENT'}",
            flush=True,
        )
print(f"{sum(outcomes)} of {KILLS} resumed to identical draws")
