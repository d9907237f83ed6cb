"""`SnapshotStore`: its listings, and jobs that save to it concurrently."""

import cProfile
import functools
import os
import pstats

import pytest
from loops import make_random_walk
from recording import compute_state_at, record_snapshots

from emaopt import posthoc
from emaopt.posthoc._snapshots import manifests, pruning, writer

THETAS = make_random_walk(300, size=20)


def call_once_before(monkeypatch, owner, name, callback):
    """Makes the next call of `owner.name` call `callback` first."""
    original = getattr(owner, name)

    def call_both(*args):
        monkeypatch.setattr(owner, name, original)
        callback()
        return original(*args)

    monkeypatch.setattr(owner, name, call_both)


@pytest.mark.parametrize(("keep", "expected_count"), [(None, 2), (1, 4)])
def test_save_lists_the_root_a_fixed_number_of_times(
    tmp_path, monkeypatch, keep, expected_count
):
    record_snapshots(tmp_path, THETAS, [100])
    scandir, listed_paths = os.scandir, []

    def record_path(path):
        listed_paths.append(path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", record_path)
    posthoc.Recorder(tmp_path, keep=keep).save(*compute_state_at(THETAS, 200))
    assert listed_paths.count(str(tmp_path)) == expected_count


def test_commit_detects_a_duplicate_saved_during_the_write(tmp_path, monkeypatch):
    def save_in_another_job():
        record_snapshots(tmp_path, THETAS, [100])

    call_once_before(monkeypatch, writer.ChunkWriter, "flush", save_in_another_job)
    record_snapshots(tmp_path, THETAS, [100])
    assert len(list(tmp_path.glob("*/finished.txt"))) == 1


def test_prune_sees_a_snapshot_saved_during_the_commit(tmp_path, monkeypatch):
    def save_in_another_job():
        record_snapshots(tmp_path, THETAS, [100], keep=1)

    function_name = "write_manifest_and_marker"
    call_once_before(monkeypatch, writer, function_name, save_in_another_job)
    record_snapshots(tmp_path, THETAS, [200], keep=1)
    assert posthoc.load(tmp_path).steps == [200]
    assert len(os.listdir(tmp_path)) == 1


def count_calls(function):
    """Returns the number of Python and C function calls that `function` makes."""
    with cProfile.Profile() as profile:
        function()
    return pstats.Stats(profile).total_calls


@pytest.mark.slow
def test_load_makes_a_linear_number_of_calls(tmp_path):
    thetas, counts = make_random_walk(30_300, size=2), {}
    for count in (30, 300):
        # An odd gap is not a block boundary, so the logs verify no ancestor exactly.
        steps, root = range(101, 101 * count + 1, 101), tmp_path / str(count)
        record_snapshots(root, thetas, steps)
        counts[count] = count_calls(functools.partial(posthoc.load, root))
        assert posthoc.load(root).steps == list(steps)
    assert counts[300] < 11 * counts[30]


def test_save_without_keep_reads_no_manifest_of_another_step(tmp_path, monkeypatch):
    record_snapshots(tmp_path, THETAS, [100, 200])
    monkeypatch.setattr(manifests, "read_manifest", lambda *_: pytest.fail("was read"))
    record_snapshots(tmp_path, THETAS, [300])


def test_pruning_evaluates_only_the_neighbors_of_candidates(tmp_path, monkeypatch):
    record_snapshots(tmp_path, THETAS, range(10, 201, 10))
    compute_curves, steps = pruning.compute_curves, set()

    def record_step(summary, *args):
        steps.add(summary.step)
        return compute_curves(summary, *args)

    monkeypatch.setattr(pruning, "compute_curves", record_step)
    record_snapshots(tmp_path, THETAS, [210, 220, 230], keep=2)
    assert min(steps) == 200
