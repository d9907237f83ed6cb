"""What `keep` must not delete, and what a reader sees while it deletes."""

import itertools
import os
import shutil

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from loops import make_random_walk
from processes import Process, patch_file_operations
from recording import (
    compute_relative_error,
    compute_state_at,
    find_snapshot_directory,
    make_branch,
    read_files,
    record_and_load,
    record_snapshots,
)

from emaopt import posthoc, profiles

THETAS, PROFILE = make_random_walk(5_000, size=20), profiles.power_ema(0.08)
FINISHED_STEPS = [600, 800, 900, 1_000]


def assert_average_matches(run, thetas):
    thetas = thetas[: run.steps[-1] + 1]
    assert compute_relative_error(run.average(PROFILE), PROFILE, thetas) < 1e-3


def start_save(recorder, step):
    arguments = compute_state_at(THETAS, step)
    return Process(lambda: recorder.save(*arguments))


def advance_until(process, condition):
    while not condition():
        assert not process.is_finished
        process.advance(1)


class TestTwoWriters:
    @pytest.fixture(autouse=True)
    def pause_at_file_operations(self, monkeypatch, tmp_path):
        patch_file_operations(monkeypatch, tmp_path)

    def test_copies_of_one_job_keep_all_20_steps(self, tmp_path):
        recorders, steps = [posthoc.Recorder(tmp_path) for _ in range(2)], range(1, 21)
        for step in steps:
            first, second = (start_save(recorder, step) for recorder in recorders)
            second.advance(2)  # both list the directory before either writes
            first.advance(step)  # a different lead at each step
            while not (first.is_finished and second.is_finished):
                first.advance(1)
                second.advance(1)
            assert first.error is second.error is None
        assert posthoc.load(tmp_path).steps == list(steps)
        assert_average_matches(posthoc.load(tmp_path), THETAS)

    def test_copies_with_keep_delete_only_one_of_two_equal_snapshots(self, tmp_path):
        saves = [start_save(posthoc.Recorder(tmp_path, keep=1), 10) for _ in range(2)]
        for process in saves:
            advance_until(process, lambda x=process: len(x.written_paths) == 2)
        while not all(process.is_finished for process in saves):
            for process in saves:
                process.advance(1)
        assert [process.error for process in saves] == [None, None]
        assert len(os.listdir(tmp_path)) == 1
        assert_average_matches(posthoc.load(tmp_path), THETAS)

    def test_save_succeeds_if_another_job_prunes_its_snapshot(self, tmp_path):
        process = start_save(posthoc.Recorder(tmp_path, keep=1), 100)
        advance_until(process, lambda: list(tmp_path.glob("*/finished.txt")))
        record_snapshots(tmp_path, THETAS, [200], keep=1)
        process.advance()
        assert process.error is None
        assert posthoc.load(tmp_path).steps == [200]

    def test_failed_save_leaves_the_snapshot_of_another_job(
        self, tmp_path, monkeypatch
    ):
        def raise_disk_full(_):
            raise OSError("No space left on device")

        process = start_save(posthoc.Recorder(tmp_path), 100)
        advance_until(process, lambda: os.listdir(tmp_path))
        (directory,) = tmp_path.iterdir()
        directory.rmdir()  # so the other job gets the same number
        record_snapshots(tmp_path, THETAS, [100])
        directory.mkdir(exist_ok=True)
        before = read_files(tmp_path)
        monkeypatch.setattr(os, "fsync", raise_disk_full)
        process.advance()
        assert "No space" in str(process.error)
        assert read_files(tmp_path) == before

    def test_failed_save_leaves_its_snapshot_once_committed(
        self, tmp_path, monkeypatch
    ):
        def prune_in_another_job_then_fail(_):
            if len(list(tmp_path.glob("*/finished.txt"))) == 2:
                monkeypatch.undo()
                shutil.rmtree(find_snapshot_directory(tmp_path, 100))
                raise OSError("Input/output error")

        record_snapshots(tmp_path, THETAS, [100], keep=1)
        monkeypatch.setattr(os, "fsync", prune_in_another_job_then_fail)
        with pytest.raises(OSError, match="Input/output"):
            record_snapshots(tmp_path, THETAS, [200], keep=1)
        assert posthoc.load(tmp_path).steps == [200]


class TestDivergence:
    @pytest.mark.parametrize(
        ("dtype", "every"), [(None, 1), ("float16", 1), ("float16", 16)]
    )
    @pytest.mark.parametrize("value", [np.nan, np.inf])
    def test_finite_snapshots_survive(self, tmp_path, value, dtype, every):
        thetas, arguments = THETAS.copy(), {"keep": 4, "dtype": dtype, "every": every}
        thetas[1_001:, 3] = value
        record_snapshots(tmp_path, thetas, FINISHED_STEPS, **arguments)
        before, steps = read_files(tmp_path), [1_001, *range(1_500, 5_001, 500)]
        with pytest.warns(RuntimeWarning, match="not finite at step") as caught:
            record_snapshots(tmp_path, thetas, steps, **arguments)
        assert len(caught) == len(steps)
        assert read_files(tmp_path) == before
        assert len(os.listdir(tmp_path)) == 4
        assert np.isfinite(posthoc.load(tmp_path).average(PROFILE)).all()

    def test_new_infinity_in_params_and_both_averages_is_detected(self, tmp_path):
        record_snapshots(tmp_path, THETAS, [100], keep=1)
        state, params = compute_state_at(THETAS, 200)
        infinite = jnp.full_like(params, jnp.inf)
        tracks = [x._replace(tracked_average=infinite) for x in state[:2]]
        state = state._replace(narrow_track=tracks[0], wide_track=tracks[1])
        with pytest.warns(RuntimeWarning, match="not finite at step 200"):
            posthoc.Recorder(tmp_path, keep=1).save(state, infinite)
        assert posthoc.load(tmp_path).steps == [100]

    def test_constant_infinity_does_not_stop_pruning(self, tmp_path):
        thetas = THETAS.copy()
        thetas[:, 0] = -np.inf
        assert record_and_load(tmp_path, thetas, [100, 200], keep=1).steps == [200]

    def test_nan_in_an_untracked_leaf_is_saved(self, tmp_path):
        params = {"w": jnp.ones(2), "best_loss": jnp.array(jnp.nan)}
        tx = optax.masked(posthoc.track(), {"w": True, "best_loss": False})
        posthoc.Recorder(tmp_path).save(tx.init(params), params)
        assert np.isnan(posthoc.load(tmp_path).average(PROFILE)["best_loss"])


class TestOtherHistories:
    @pytest.mark.parametrize("keep", [1, 4])
    def test_branch_keeps_all_snapshots_of_a_finished_run(self, tmp_path, keep):
        record_snapshots(tmp_path, THETAS, FINISHED_STEPS, keep=4)
        before, branch = read_files(tmp_path), make_branch(THETAS, 900, seed=1)
        run = record_and_load(tmp_path, branch, range(1_000, 4_001, 100), keep=keep)
        assert before.items() <= read_files(tmp_path).items()
        assert posthoc.load(tmp_path, history=0).steps == FINISHED_STEPS
        assert run.steps[:3] == [600, 800, 900]
        assert (len(run.steps), run.steps[-1]) == (3 + keep, 4_000)
        assert_average_matches(run, branch)

    @pytest.mark.parametrize("steps", [[1_010, 4_000, 5_000], [995, 4_000, 5_000]])
    def test_branch_stays_separate_once_its_log_is_too_coarse(self, tmp_path, steps):
        record_snapshots(tmp_path, THETAS, FINISHED_STEPS, keep=4)
        run = record_and_load(tmp_path, make_branch(THETAS, 990, seed=1), steps, keep=1)
        assert run.steps == [600, 800, 900, 5_000]
        assert posthoc.load(tmp_path, history=0).steps == FINISHED_STEPS

    @pytest.mark.parametrize("keep", [None, 10])
    def test_partial_rerun_keeps_the_10_snapshots_of_a_run(self, tmp_path, keep):
        record_snapshots(tmp_path, THETAS, range(100, 1_001, 100), keep=keep)
        before = read_files(tmp_path)
        run = record_and_load(tmp_path, THETAS, range(50, 801, 50), keep=2)
        assert before.items() <= read_files(tmp_path).items()
        assert len(run.steps) == 10 + 2

    def test_saves_at_adjacent_steps_are_not_another_history(self, tmp_path):
        steps = [step + offset for step in range(401, 5_000, 401) for offset in (0, 1)]
        record_snapshots(tmp_path, THETAS, steps, keep=8)
        assert len(os.listdir(tmp_path)) == 8

    def test_continuation_keeps_snapshots_saved_without_keep(self, tmp_path):
        record_snapshots(tmp_path, THETAS, [100, 200, 300])
        run = record_and_load(tmp_path, THETAS, [400, 500, 600], keep=1)
        assert run.steps == [100, 200, 300, 600]

    def test_save_without_keep_makes_an_existing_step_permanent(self, tmp_path):
        record_snapshots(tmp_path, THETAS, [100], keep=1)
        record_snapshots(tmp_path, THETAS, [100])
        assert record_and_load(tmp_path, THETAS, [200], keep=1).steps == [100, 200]
        assert len(os.listdir(tmp_path)) == 2


@pytest.mark.parametrize("linked", ["directories", "files"])
def test_archive_behind_symlinks_is_untouched(tmp_path, linked):
    archive, root = tmp_path / "archive", tmp_path / "run"
    record_snapshots(archive, THETAS, [100, 200, 300], keep=3)
    before = read_files(archive)
    for target in archive.iterdir() if linked == "directories" else before:
        link = root / target.relative_to(archive)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(target)
    run = record_and_load(root, THETAS, [400, 500, 600], keep=2)
    assert read_files(archive) == before
    assert len(run.steps) == (3 + 2 if linked == "directories" else 2)
    assert_average_matches(run, THETAS)


@pytest.mark.parametrize("keep", [1, 2])
def test_load_succeeds_if_a_job_prunes_at_any_point(tmp_path, monkeypatch, keep):
    patch_file_operations(monkeypatch, tmp_path)
    steps = itertools.count(10, 10)
    record_snapshots(tmp_path, THETAS, [next(steps), next(steps)], keep=keep)
    for operation_count in itertools.count(1):
        reader = Process(lambda: posthoc.load(tmp_path))
        reader.advance(operation_count)
        was_finished = reader.is_finished
        record_snapshots(tmp_path, THETAS, [next(steps), next(steps)], keep=keep)
        reader.advance()
        assert reader.error is None
        assert len(reader.result.steps) == keep
        if was_finished:
            break


@pytest.mark.parametrize("are_headers_cached", [False, True])
def test_average_of_a_pruned_snapshot_says_to_load_again(tmp_path, are_headers_cached):
    run = record_and_load(tmp_path, THETAS, [100], keep=1)
    if are_headers_cached:
        assert_average_matches(run, THETAS)
    record_snapshots(tmp_path, THETAS, [200], keep=1)
    with pytest.raises(FileNotFoundError, match=r"step_100.* was deleted.*load again"):
        run.average(PROFILE)
