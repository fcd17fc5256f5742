"""Saving, checkpoints, interrupts, extension and the other means of a long run."""

import io
import sqlite3
import subprocess
import sys
import threading
import time
import warnings
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import chex
import jax.numpy as jnp
import numpy as np
import portalocker
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import jaxmc
from jaxmc.sampling import engine, recorder
from jaxmc.sampling.progress import Progress
from jaxmc.storage import codec
from jaxmc.storage.checkpoint import MAGIC, Checkpoint
from tests.support import assert_follows, normal, sample

FILES = Path(__file__).parent / "files"
STORED = [f"version{n}.{kind}" for n in range(1, codec.VERSION + 1) for kind in ("npz", "checkpoint")]
INIT, MODEL = {"rate": 1.0, "pair": np.zeros(2)}, {"args": (3.0,), "constraints": {"rate": jaxmc.positive}}


def log_density(p, shape):
    return (shape - 1) * jnp.log(p["rate"]) - p["rate"] + normal(p["pair"])


def fitted(**options):
    return sample(log_density, INIT, **MODEL | options)


def assert_same(first, second):
    for name in ("draws", "log_density", "info", "state", "superchains", "words"):
        chex.assert_trees_all_equal(getattr(first, name), getattr(second, name))
    for name in ("problems", "notes", "thin", "num_warmup", "num_evaluations"):
        assert getattr(first, name) == getattr(second, name)


@pytest.fixture
def short_chunks(monkeypatch):
    monkeypatch.setattr(engine, "CHUNK_SECONDS", 1e-9)
    monkeypatch.setattr(recorder, "SAVE_SECONDS", 0)
    monkeypatch.setattr(recorder, "SAVING_SHARE", np.inf)


def interrupt_at(monkeypatch, call):
    calls = iter(range(10**9))

    def advance(self, amount):
        if next(calls) == call:
            raise KeyboardInterrupt

    monkeypatch.setattr(Progress, "advance", advance)


def test_a_saved_result_comes_back_whole_and_extends_as_one_run(tmp_path):
    result, path = fitted(num_draws=200), tmp_path / "fit"
    result.save(path)
    bare = jaxmc.load(path)
    assert_same(bare, result)
    assert repr(bare) == repr(result) and bare.kernel.step_size == result.kernel.step_size
    with pytest.raises(TypeError, match="log_density was not stored"):
        bare.extend(10)
    with pytest.raises(ValueError, match="not the model that was sampled"):
        jaxmc.load(path, log_density, args=(3.5,))
    longer = jaxmc.load(path, log_density, args=(3.0,)).extend(100, progress=False)
    assert_same(longer, fitted(num_draws=300))
    longer.save(path)
    assert [each.name for each in tmp_path.iterdir()] == ["fit"]
    assert jaxmc.load(path).draws["rate"].shape[1] == 300
    assert jaxmc.ess(longer.extend(target_ess=20_000, progress=False).draws)["rate"] >= 20_000


class Point(NamedTuple):
    z: float
    a: int


def test_containers_compositions_and_their_functions_are_restored(tmp_path):
    def density(p):
        return normal(p["point"].z - p["coin"]) + normal(p["point"].a)

    init = {"point": Point(0.0, 0), "coin": 0}
    kernel = jaxmc.Gibbs(
        density,
        {"point": jaxmc.RandomWalk, "coin": jaxmc.MetropolisHastings(density, lambda key, c: 1 - c, None)},
    )
    result = sample(density, init, kernel=kernel)
    result.save(tmp_path / "fit")
    np.testing.assert_array_equal(jaxmc.load(tmp_path / "fit").draws["point"].z, result.draws["point"].z)
    loaded = jaxmc.load(tmp_path / "fit", density, init, kernel=kernel)
    assert_same(loaded.extend(50, progress=False), result.extend(50, progress=False))


class Sheared(jaxmc.Constraint):
    """Its field is no bound, so it need not broadcast to the position."""

    matrix: np.ndarray

    def constrain(self, free):
        return self.matrix @ free, 0.0

    def unconstrain(self, value):
        return (2 * np.eye(2) - self.matrix) @ value


class OwnWalk(jaxmc.RandomWalk):
    pass


def test_a_kernel_and_a_constraint_of_ones_own_are_restored(tmp_path):
    constraints = {"rate": jaxmc.positive, "pair": Sheared(np.array([[1.0, 0.5], [0, 1]]))}
    result, path = fitted(kernel=OwnWalk(log_density), constraints=constraints), tmp_path / "fit"
    result.save(path)
    jaxmc.load(path).save(path)
    given = {"args": (3.0,), "kernel": result.kernel.replace(constraints=None)}
    with pytest.raises(TypeError, match="Pass load the constraints="):
        jaxmc.load(path, log_density, **given)
    loaded = jaxmc.load(path, log_density, constraints=constraints, **given)
    assert_same(loaded.extend(50, progress=False), result.extend(50, progress=False))


LEAVES = st.none() | st.integers() | st.floats(allow_nan=False) | st.text() | st.booleans()


@given(
    st.recursive(
        LEAVES, lambda s: st.lists(s) | st.tuples(s, s) | st.dictionaries(st.text(), s), max_leaves=8
    )
)
def test_plain_trees_survive(tree):
    codec.write(file := io.BytesIO(), tree)
    assert codec.read(file, "") == tree


@pytest.mark.parametrize("name", STORED)
def test_stored_files_still_open(name):
    before = (FILES / name).read_bytes()
    result = jaxmc.load(FILES / name, log_density, args=(3.0,))
    assert result.draws["pair"].shape == (4, 50, 2) and result.problems[-1].kind == "ess"
    recomputed = (
        3 * np.log(result.draws["rate"]) - result.draws["rate"] - (result.draws["pair"] ** 2).sum(-1) / 2
    )
    np.testing.assert_allclose(result.log_density, recomputed, atol=1e-4)
    assert_follows(result.extend(target_ess=1000, progress=False).draws["rate"], stats.gamma(3))
    assert (FILES / name).read_bytes() == before


@pytest.mark.parametrize("call", [0, 3, 40])
def test_an_interrupted_run_keeps_its_draws_and_resumes_to_the_same_ones(
    call, tmp_path, monkeypatch, short_chunks
):
    whole, path, threads = fitted(num_draws=240), tmp_path / "run", set(threading.enumerate())
    with monkeypatch.context() as patch:
        interrupt_at(patch, call)
        if call < 40:
            with pytest.raises(KeyboardInterrupt):
                fitted(num_draws=240, checkpoint=path)
            with pytest.raises(jaxmc.StorageError, match="only warm-up"):
                jaxmc.load(path)
        else:
            with pytest.warns(jaxmc.SamplingWarning, match="interrupted"):
                part = fitted(num_draws=240, checkpoint=path)
            done = part.log_density.shape[1]
            assert 0 < done < 240 and not part.converged
            assert_same(jaxmc.load(path), part)
            assert_same(part.extend(240 - done, progress=False), whole)
    assert set(threading.enumerate()) <= threads
    assert_same(fitted(num_draws=240, checkpoint=path), whole)
    for name in ("explore", "draw"):
        monkeypatch.delattr(engine.Engine, name)  # Nothing is left to compute.
    assert_same(fitted(num_draws=240, checkpoint=path), whole)
    assert_same(jaxmc.load(path), whole)


def test_a_killed_process_resumes(tmp_path):
    """benchmarks/kills.py does this 20 times, at random moments."""
    path, options = tmp_path / "run", "num_draws=400, thin=100"
    program = f"from tests.storage.test_storage import *; fitted({options}, checkpoint={str(path)!r})"
    with subprocess.Popen([sys.executable, "-c", program], cwd=FILES.parents[2]) as child:
        while child.poll() is None and not (path.exists() and path.stat().st_size):
            time.sleep(0.01)
        time.sleep(0.1)
        child.kill()
    assert_same(fitted(num_draws=400, thin=100, checkpoint=path), fitted(num_draws=400, thin=100))


def test_a_run_that_changes_its_kernel_resumes(tmp_path):
    box = jaxmc.black_box(lambda x: -0.5 * x**2, vectorized=True)
    first = sample(box, 0.0, checkpoint=tmp_path / "run")
    assert "no derivative" in first.notes[0]
    assert_same(sample(box, 0.0, checkpoint=tmp_path / "run"), first)


@pytest.mark.parametrize("call", [10, 30, 60])
def test_a_run_resumes_before_and_after_it_falls_back(call, tmp_path, monkeypatch, short_chunks):
    def walled(x):
        return jnp.where((x > 0) & (x < 1), 3.0 * (x > 0.5), -jnp.inf).sum()

    whole, path = sample(walled, np.full(2, 0.3)), tmp_path / "run"
    assert isinstance(whole.kernel, jaxmc.RandomWalk)
    with (
        monkeypatch.context() as patch,
        warnings.catch_warnings(action="ignore"),
        suppress(KeyboardInterrupt),
    ):
        interrupt_at(patch, call)
        sample(walled, np.full(2, 0.3), checkpoint=path)
    assert_same(sample(walled, np.full(2, 0.3), checkpoint=path), whole)


@contextmanager
def room_on_disk(size):
    """Python ignores the signal of this limit, so a write past it fails as on a full disk."""
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_is_named_and_what_was_stored_survives_in_one_file(tmp_path, short_chunks):
    whole, path = fitted(num_draws=2000), tmp_path / "run"
    with room_on_disk(600_000), pytest.raises(jaxmc.StorageError, match="File too large"):
        fitted(num_draws=2000, checkpoint=path)
    assert list(tmp_path.iterdir()) == [path]
    part = jaxmc.load(path).draws["rate"]
    assert part.size and np.array_equal(part, whole.draws["rate"][:, : part.shape[1]])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recorder, "SAVE_SECONDS", 100)
        assert_same(fitted(num_draws=2000, checkpoint=path), whole)

    (short := fitted(num_draws=200)).save(saved := tmp_path / "fit")
    for write in (lambda: whole.save(saved), lambda: fitted(num_draws=8000, spill=tmp_path)):
        with room_on_disk(600_000), pytest.raises(jaxmc.StorageError, match="File too large"):
            write()
    assert_same(jaxmc.load(saved), short)
    assert set(tmp_path.iterdir()) == {path, saved}


def test_a_file_system_without_locks_is_named(tmp_path, monkeypatch):
    def lock(*_):
        raise portalocker.LockException("No locks available")

    whole = fitted(checkpoint=tmp_path / "run")
    monkeypatch.setattr(portalocker, "lock", lock)
    with pytest.raises(jaxmc.StorageError, match="cannot lock files"):
        fitted(checkpoint=tmp_path / "run")
    assert_same(jaxmc.load(tmp_path / "run"), whole)


def newer(path):
    if path.suffix == ".npz":
        np.savez(path, manifest=np.frombuffer(b'{"version": 99}', np.uint8))
    elif path.read_bytes().startswith(MAGIC):
        path.write_bytes(MAGIC + bytes([99]) + path.read_bytes()[len(MAGIC) + 1 :])
    else:
        sqlite3.connect(path).execute("PRAGMA user_version = 99").connection.close()


@pytest.mark.parametrize("name", STORED)
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-300]), "truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "truncated"),
        (lambda path: path.write_text("someone's notes"), "truncated or damaged"),
        (newer, "version 99.*Upgrade"),
    ],
)
def test_a_bad_file_is_named_and_left_alone(name, spoil, message, tmp_path):
    path = tmp_path / name
    path.write_bytes((FILES / name).read_bytes())
    result = jaxmc.load(path)
    spoil(path)
    before = path.read_bytes()
    with pytest.raises(jaxmc.StorageError, match=message):
        jaxmc.load(path)
    for overwrite in (result.save, lambda path: fitted(checkpoint=path)):
        with pytest.raises(jaxmc.StorageError):
            overwrite(path)
    assert path.read_bytes() == before


def test_a_checkpoint_of_another_run_is_named_and_left_alone(tmp_path):
    fitted(checkpoint=(path := tmp_path / "run"))
    before = path.read_bytes()
    for change, message in [
        ({"args": (4.0,)}, "set of args"),
        ({"seed": 1}, "different key"),
        ({"num_chains": 8}, "num_chains"),
        ({"constraints": None}, "log_density or record"),
        ({"kernel": jaxmc.MALA(log_density)}, "different kernel"),
    ]:
        with pytest.raises(jaxmc.StorageError, match=message):
            fitted(checkpoint=path, **change)
    with pytest.raises(jaxmc.StorageError, match="not a saved result"):
        jaxmc.load(path).save(path)
    held = Checkpoint(path, create=True)
    with pytest.raises(jaxmc.StorageError, match="another run is using it"):
        fitted(checkpoint=path)
    held.close()
    assert path.read_bytes() == before


def test_a_time_budget_ends_a_run_with_its_draws(tmp_path):
    with pytest.warns(jaxmc.SamplingWarning):
        result = fitted(num_draws=10**6, thin=1000, max_seconds=1e-3)
    assert result.problems[0].kind == "time" and 0 < result.log_density.shape[1] < 10**6
    with pytest.raises(TimeoutError, match="call sample again"):
        fitted(max_seconds=1e-3, checkpoint=tmp_path / "run")
    assert_same(fitted(checkpoint=tmp_path / "run"), fitted())


def test_draws_too_many_for_memory_go_to_disk(tmp_path, monkeypatch):
    whole = fitted(target_ess=20_000)
    monkeypatch.setattr("jaxmc.base.memory.memory_bytes", lambda: 10**5)
    with pytest.raises(MemoryError, match=r"thin=.*record=.*spill="):
        fitted(target_ess=20_000)
    spilled = fitted(target_ess=20_000, spill=tmp_path)
    assert_same(spilled, whole)
    assert isinstance(spilled.draws["pair"].base.base, np.memmap) and not list(tmp_path.iterdir())
