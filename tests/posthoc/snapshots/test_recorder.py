"""`Recorder` with buffer donation, kills, full disks, unusual paths and `keep`."""

import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from etils import epath
from loops import make_ramp, make_random_walk, make_step
from numpy.testing import assert_allclose
from processes import Killed
from recording import (
    compute_relative_error,
    compute_state_at,
    find_snapshot_directory,
    read_files,
    record_and_load,
    record_snapshots,
)

from emaopt import posthoc, profiles
from emaopt.posthoc._snapshots import writer

POLYAK, TRACKED = profiles.polyak(), profiles.power_ema(0.08)
THETAS = make_random_walk(1_000, size=200)


def test_save_to_a_relative_path_does_not_prevent_donation(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tx = optax.chain(optax.sgd(1.0), optax.masked(posthoc.track(), [True, False]))
    params, gradients = [jnp.zeros(10**5), jnp.zeros(10**5)], [-jnp.ones(10**5)] * 2
    state, step = tx.init(params), jax.jit(make_step(tx), donate_argnums=(0, 1))
    with posthoc.Recorder("runs/a") as recorder:
        for k in range(1, 26):
            before = jax.tree.leaves((params, state[1].inner_state[:2]))
            params, state = step(params, state, gradients)
            # A view of a buffer that `save` kept would prevent its donation.
            assert all(x.is_deleted() for x in before if x.size > 1)
            if k in (10, 20):
                recorder.save(state, params)
    tracked, masked = posthoc.load("runs/a").average(TRACKED)
    assert_allclose(tracked, TRACKED.weights(20) @ make_ramp(20), rtol=1e-6)
    assert_allclose(masked, 20)


def test_saving_a_step_twice_under_multi_steps_stores_it_once(tmp_path):
    tx = optax.MultiSteps(optax.chain(optax.sgd(1.0), posthoc.track()), 2)
    params, state = jnp.zeros(()), tx.init(jnp.zeros(()))
    with posthoc.Recorder(tmp_path) as recorder:
        for _ in range(5):
            params, state = make_step(tx)(params, state, jnp.ones(()))
            recorder.save(state, params)
    assert posthoc.load(tmp_path).steps == [0, 1, 2]
    assert len(os.listdir(tmp_path)) == 3


def test_constructor_writes_nothing(tmp_path):
    posthoc.Recorder(tmp_path / "run", keep=1).close()
    assert not os.listdir(tmp_path)


SAVE_THEN_KILL_SCRIPT = """
import os, signal, sys, jax.numpy as jnp
from emaopt import posthoc
params = jnp.arange(1e6)
posthoc.Recorder(sys.argv[1]).save(posthoc.track().init(params), params)
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.slow
def test_snapshot_survives_a_kill_right_after_save(tmp_path):
    child = subprocess.run([sys.executable, "-c", SAVE_THEN_KILL_SCRIPT, tmp_path])
    assert child.returncode == -signal.SIGKILL
    assert_allclose(posthoc.load(tmp_path).average(TRACKED), np.arange(1e6))


def inject_write_error(monkeypatch, write_index, error):
    """Makes the file write with index `write_index` raise `error` halfway through."""
    write, write_indices = writer.write_durably, itertools.count()

    def write_or_fail(file, content):
        if next(write_indices) != write_index:
            return write(file, content)
        if not file.name.endswith(".txt"):  # even a partial marker would commit
            write(file, content[: len(content) // 2])
        raise error

    monkeypatch.setattr(writer, "write_durably", write_or_fail)


@pytest.mark.parametrize("write_index", range(3))
def test_save_interrupted_by_a_kill_is_ignored(tmp_path, monkeypatch, write_index):
    record_snapshots(tmp_path, THETAS, [100])
    inject_write_error(monkeypatch, write_index, Killed)
    with pytest.raises(Killed):
        record_snapshots(tmp_path, THETAS, [200])
    assert len(os.listdir(tmp_path)) == 2
    assert posthoc.load(tmp_path).steps == [100]
    assert record_and_load(tmp_path, THETAS, [200, 300]).steps == [100, 200, 300]


@pytest.mark.parametrize("write_index", range(3))
def test_save_to_a_full_disk_raises_and_can_be_retried(
    tmp_path, monkeypatch, write_index
):
    record_snapshots(tmp_path, THETAS, [100], keep=1)
    before, recorder = read_files(tmp_path), posthoc.Recorder(tmp_path, keep=1)
    inject_write_error(
        monkeypatch, write_index, OSError(errno.ENOSPC, "No space left on device")
    )
    with pytest.raises(OSError, match="No space"):
        recorder.save(*compute_state_at(THETAS, 200))
    assert read_files(tmp_path) == before
    recorder.save(*compute_state_at(THETAS, 200))
    result = posthoc.load(tmp_path).average(TRACKED)
    assert compute_relative_error(result, TRACKED, THETAS[:201]) < 1e-4


def test_files_copied_between_paths_with_glob_characters_load(tmp_path):
    directory = tmp_path / "hidden=[64,64]" / "run *"
    expected = record_and_load(directory, THETAS).average(POLYAK)
    for file, content in read_files(directory).items():
        copy = tmp_path / "[copy]" / file.relative_to(directory)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(content)
    assert (posthoc.load(tmp_path / "[copy]").average(POLYAK) == expected).all()


def test_save_needs_only_a_chunk_of_extra_device_memory(tmp_path, monkeypatch):
    params = {"w": jnp.ones((16, 2**19))}
    state = posthoc.track().init(params)
    add_chunks, bytes_at_each_chunk = writer.ChunkWriter.add_chunks, []

    def measure_device_bytes():
        arrays = [x for x in jax.live_arrays() if x.size > 1000]
        arrays = [x for x in arrays if len(x.devices()) == 1]
        return sum({x.unsafe_buffer_pointer(): x.nbytes for x in arrays}.values())

    def add_and_measure(self, leaf_index, chunks, **keywords):
        for chunk in chunks:
            bytes_at_each_chunk.append(measure_device_bytes())
            add_chunks(self, leaf_index, [chunk], **keywords)

    monkeypatch.setattr(writer.ChunkWriter, "add_chunks", add_and_measure)
    bytes_before = measure_device_bytes()
    posthoc.Recorder(tmp_path).save(state, params)
    assert len(bytes_at_each_chunk) >= 8
    assert max(bytes_at_each_chunk) - bytes_before < params["w"].nbytes / 2


class TestKeep:
    PROFILES = tuple(map(profiles.power_ema, (0.02, 0.035, 0.06, 0.11, 0.2)))

    def compute_mean_error(self, run, thetas):
        """Returns the geometric mean of the relative errors of `PROFILES`."""
        errors = [
            compute_relative_error(run.average(x), x, thetas) for x in self.PROFILES
        ]
        return np.exp(np.mean(np.log(errors)))

    @pytest.mark.slow
    @pytest.mark.parametrize("gap", [40, 10])
    def test_error_at_any_stop_is_near_that_of_planned_steps(self, tmp_path, gap):
        thetas, last_stop = make_random_walk(4_000, size=1_000), 0
        for stop in (800, 1_480, 2_600, 4_000):
            steps, last_stop = range(last_stop + gap, stop + 1, gap), stop
            kept = record_and_load(tmp_path / "kept", thetas, steps, keep=8)
            planned = record_and_load(
                tmp_path / str(stop), thetas, posthoc.snapshot_steps(stop)
            )
            assert len(os.listdir(tmp_path / "kept")) == len(kept.steps) == 8
            kept_error = self.compute_mean_error(kept, thetas[: stop + 1])
            planned_error = self.compute_mean_error(planned, thetas[: stop + 1])
            assert kept_error < 1.5 * planned_error

    def test_snapshots_of_another_run_are_never_deleted(self, tmp_path):
        record_snapshots(tmp_path, -THETAS, [100, 200, 300], keep=3)
        before = read_files(tmp_path)
        run = record_and_load(tmp_path, THETAS, range(100, 501, 100), keep=2)
        assert (len(run.steps), run.steps[-1]) == (2, 500)
        assert before.items() <= read_files(tmp_path).items()

    def test_rollback_does_not_delete_later_snapshots(self, tmp_path):
        record_snapshots(tmp_path, THETAS, [200, 400, 600], keep=3)
        record_snapshots(tmp_path, THETAS, [300], keep=3)
        assert posthoc.load(tmp_path).steps == [200, 300, 400, 600]

    def test_kill_during_deletion_leaves_a_loadable_run(self, tmp_path, monkeypatch):
        def delete_one_file_then_kill(directory, missing_ok):
            next(directory.glob("*.safetensors")).unlink()
            raise Killed

        record_snapshots(tmp_path, THETAS, [100, 200, 300], keep=3)
        with monkeypatch.context() as patch:
            patch.setattr(
                type(epath.Path(tmp_path)), "rmtree", delete_one_file_then_kill
            )
            with pytest.raises(Killed):
                record_snapshots(tmp_path, THETAS, [400], keep=3)
        run = posthoc.load(tmp_path)
        assert (len(run.steps), run.steps[-1]) == (3, 400)
        assert compute_relative_error(run.average(POLYAK), POLYAK, THETAS[:401]) < 0.3

    def test_corrupt_snapshot_does_not_stop_training(self, tmp_path):
        record_snapshots(tmp_path, THETAS, [100, 200], keep=2)
        (find_snapshot_directory(tmp_path, 100) / "manifest.json").write_text("{")
        record_snapshots(tmp_path, THETAS, [300, 400], keep=2)
        shutil.rmtree(find_snapshot_directory(tmp_path, 100))
        assert len(posthoc.load(tmp_path).steps) == 2


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"dtype": "int8"}, TypeError, r"dtype .* got 'int8'"),
        ({"keep": 0}, ValueError, "keep .* got 0"),
        ({"path": "ftp://server/run"}, ValueError, "unsupported URL scheme ftp://"),
    ],
)
def test_constructor_rejects_invalid_arguments(tmp_path, arguments, error, message):
    with pytest.raises(error, match=message):
        posthoc.Recorder(**{"path": tmp_path} | arguments)


def test_save_rejects_a_state_without_a_tracker(tmp_path):
    with pytest.raises(ValueError, match="no tracker"):
        posthoc.Recorder(tmp_path).save(optax.sgd(1.0).init(0.0), 0.0)


def test_load_rejects_an_empty_directory(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no finished snapshot.* name\.$"):
        posthoc.load(tmp_path)


def test_load_rejects_a_missing_directory(tmp_path):
    with pytest.raises(FileNotFoundError, match="missing does not exist"):
        posthoc.load(tmp_path / "missing")


def test_load_lists_the_choices_for_an_unknown_history(tmp_path):
    record_snapshots(tmp_path, THETAS, [10])
    message = r"no history 7\. Choose one: history=0 has steps 10"
    with pytest.raises(FileNotFoundError, match=message):
        posthoc.load(tmp_path, history=7)
