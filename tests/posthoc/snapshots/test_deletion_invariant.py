"""Two writers and a reader share a directory. No interleaving may lose a snapshot.

The model knows each save's true trajectory, and sees only the public API and the files.
"""

import dataclasses
import functools
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule
from loops import make_random_walk
from processes import Killed, Process, patch_file_operations
from recording import compute_state_at, make_branch, read_files

from emaopt import posthoc, profiles

# The tracker's log resolves single steps up to this age, so ancestry is exact.
LAST_STEP = 60
PROFILE, TRUNK = profiles.power_ema(0.08), make_random_walk(LAST_STEP, size=8)
TRAJECTORIES = {
    "trunk": TRUNK,
    "early branch": make_branch(TRUNK, 8, seed=1),
    "late branch": make_branch(TRUNK, 20, seed=2),
    "another seed": -TRUNK,
    "diverged": np.concatenate([TRUNK[:15], np.nan * TRUNK[15:]]),
}
WRITER_INDICES = st.integers(0, 1)
OPERATION_COUNTS = st.just(1_000) | st.integers(1, 25)
KEEP_VALUES = st.sampled_from([1, 2, None, 3])


@functools.cache
def get_save_arguments(trajectory, step):
    return compute_state_at(TRAJECTORIES[trajectory], step)


@dataclasses.dataclass(frozen=True)
class Save:
    trajectory: str
    step: int
    keep: int | None

    @property
    def thetas(self):
        return TRAJECTORIES[self.trajectory][: self.step + 1]

    @property
    def is_finite(self):
        return np.isfinite(self.thetas).all()

    def leads_to(self, other):
        """Returns whether `other` has the same state, or descends from it."""
        return np.array_equal(self.thetas, other.thetas[: self.step + 1])

    def has_state_of(self, other):
        return self.step == other.step and self.leads_to(other)


@dataclasses.dataclass
class Writer:
    recorder: posthoc.Recorder
    save: Save  # the latest, or the state that the job was restored to
    process: Process | None = None
    # The directories that were committed when this writer committed its save.
    visible_directories: frozenset = frozenset()


class SharedDirectory(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.temporary_directory = tempfile.TemporaryDirectory()
        parent = Path(self.temporary_directory.name).resolve()
        self.root, self.archive = parent / "run", parent / "archive"
        self.archive.mkdir()
        self.monkeypatch = pytest.MonkeyPatch()
        patch_file_operations(self.monkeypatch, self.root)
        self.writers, self.reader, self.was_empty = {}, None, True
        self.committed, self.archived_files = {}, {}
        self.permanent_saves = []  # those that returned, and had no `keep`

    def teardown(self):
        for process in [self.reader, *(x.process for x in self.writers.values())]:
            if process:
                process.kill()
        self.monkeypatch.undo()
        self.temporary_directory.cleanup()

    @initialize(keep_values=st.tuples(KEEP_VALUES, KEEP_VALUES))
    def start_two_copies_of_one_job(self, keep_values):
        for index, keep in enumerate(keep_values):
            self.kill_and_restart(index, "trunk", 0, keep)

    @rule(
        index=WRITER_INDICES,
        trajectory=st.sampled_from(list(TRAJECTORIES)),
        step=st.sampled_from([0, 8, 12, 20]),
        keep=KEEP_VALUES,
    )
    def kill_and_restart(self, index, trajectory, step, keep):
        if (writer := self.writers.get(index)) and writer.process:
            writer.process.kill()
            assert isinstance(writer.process.error, Killed)
            self.check_invariant(writer)
        recorder = posthoc.Recorder(self.root, keep=keep)
        self.writers[index] = Writer(recorder, Save(trajectory, step, keep))

    @rule(schedule=st.lists(st.tuples(WRITER_INDICES, OPERATION_COUNTS), min_size=2))
    def run_writers(self, schedule):
        for index, operation_count in schedule:
            self.run_writer(self.writers[index], operation_count)

    def run_writer(self, writer, operation_count):
        """Continues the writer's save, or starts its next one."""
        if not writer.process:
            step = min(writer.save.step + 4, LAST_STEP)
            writer.save = dataclasses.replace(writer.save, step=step)
            arguments = get_save_arguments(writer.save.trajectory, step)
            writer.process = Process(lambda: writer.recorder.save(*arguments))
        for _ in range(operation_count):
            writer.process.advance(1)
            self.check_invariant(writer)
            if writer.process.is_finished:
                return self.check_finished_save(writer)

    @rule(operation_count=OPERATION_COUNTS)
    def run_reader(self, operation_count):
        def load_and_average():
            run = posthoc.load(self.root, history=0)
            return run.steps[-1], run.average(PROFILE)

        if not self.reader:
            self.reader, self.was_empty = Process(load_and_average), not self.committed
        self.reader.advance(operation_count)
        if self.reader.is_finished:
            reader, self.reader = self.reader, None
            self.check_finished_read(reader)

    @rule(choice=st.integers(0, 10))
    def replace_snapshot_with_symlink(self, choice):
        directories = [x for x in self.committed if not x.is_symlink()]
        if directories and not any(x.process for x in self.writers.values()):
            directory = directories[choice % len(directories)]
            directory.symlink_to(directory.rename(self.archive / directory.name))
            self.archived_files = read_files(self.archive)

    def check_invariant(self, writer):
        """Checks the effect of the last file operation, which `writer` made."""
        processes = [x.process for x in self.writers.values() if x.process]
        directories = [
            Path(x.written_paths[0]).parent for x in processes if x.written_paths
        ]
        assert len(set(directories)) == len(directories), "writers share a directory"
        existing = {marker.parent for marker in self.root.glob("*/finished.txt")}
        for directory in existing - self.committed.keys():
            self.committed[directory] = writer.save
            writer.visible_directories = frozenset(existing)
        for directory in sorted(self.committed.keys() - existing):
            self.check_deletion(self.committed.pop(directory), writer)
            assert read_files(self.archive) == self.archived_files, "archive changed"
            assert not (self.archive / directory.name).exists(), "deleted a symlink"
        for directory in existing:
            assert len(list(directory.iterdir())) == 3, "a snapshot is partial"

    def check_deletion(self, deleted, writer):
        assert deleted.keep, "deleted a snapshot that was saved without keep"
        assert writer.save.keep, "a recorder without keep deleted a snapshot"
        remaining = list(self.committed.values())
        replacements = [x for x in remaining if x.is_finite and deleted.leads_to(x)]
        assert replacements or not deleted.is_finite, "no finite replacement"
        if not any(map(deleted.has_state_of, remaining)):
            for directory in writer.visible_directories & self.committed.keys():
                other = self.committed[directory]
                is_related = other.leads_to(writer.save) or writer.save.leads_to(other)
                assert is_related or not deleted.leads_to(other), "another history's"

    def check_finished_save(self, writer):
        save, error, writer.process = writer.save, writer.process.error, None
        if not save.is_finite:
            assert isinstance(error, RuntimeWarning), "save accepted NaN silently"
            return
        if error:
            raise error
        assert any(save.leads_to(x) for x in self.committed.values())
        if not save.keep:
            self.permanent_saves.append(save)
        for permanent in self.permanent_saves:
            copies = filter(permanent.has_state_of, self.committed.values())
            assert any(not x.keep for x in copies), "a save without keep is prunable"

    def check_finished_read(self, reader):
        if isinstance(reader.error, FileNotFoundError):
            assert self.was_empty or "was deleted after" in str(reader.error)
            return
        if reader.error:
            raise reader.error
        step, average = reader.result
        candidates = [
            PROFILE.weights(step) @ x[: step + 1] for x in TRAJECTORIES.values()
        ]
        assert any(np.allclose(average, x, rtol=0, atol=1e-5) for x in candidates)


@pytest.mark.slow
def test_no_interleaving_violates_the_deletion_invariant():
    SharedDirectory.TestCase.settings = settings(
        max_examples=80, stateful_step_count=20
    )
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        SharedDirectory.TestCase().runTest()
