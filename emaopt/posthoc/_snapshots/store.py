"""The directory of snapshots, which concurrent jobs and earlier runs may also use."""

import contextlib
import enum
import glob
import os
import secrets

from etils import epath

from emaopt._checkpoints.files import Json, PathLike, glob_directory, resolve_path
from emaopt.posthoc._snapshots import (
    format_1,
    format_2,
    lineage,
    manifests,
    pruning,
    writer,
)
from emaopt.posthoc._snapshots.snapshot import Snapshot, SnapshotDeletedError

_MAX_LISTING_ATTEMPTS = 5


class CommitResult(enum.StrEnum):
    """Whether `SnapshotStore.commit` committed a snapshot, or why it discarded it."""

    COMMITTED = enum.auto()
    DUPLICATE = enum.auto()
    NOT_FINITE = enum.auto()


class SnapshotStore:
    """Lists, names, commits and deletes the snapshots in the directory `path`.

    A save calls `reserve_name`, writes its arrays, and calls `commit` and then `prune`.
    In a multi-host job, only host 0 calls them. Jobs share the directory without locks.

    No other code deletes a snapshot. The invariant is that a committed snapshot is
    deleted only if all of these hold:

    1. It was saved under `keep`, and its directory is not a symlink.
    2. No other history needs it.
    3. A committed, finite snapshot has replaced it: a descendant, or a later save of
       the same state. That order has no cycles, so two jobs cannot each delete the
       other's replacement.
    """

    def __init__(self, path: PathLike) -> None:
        self.root = resolve_path(path)
        self._cache: dict[str, Snapshot] = {}  # by directory name

    def list_histories(self) -> lineage.Histories:
        """Returns the histories of all formats. Raises if a manifest is corrupt."""
        # A listing is not atomic: it can miss both a pruned snapshot and its successor.
        directories = self._list_committed()
        for _ in range(_MAX_LISTING_ATTEMPTS):
            snapshots = self._open_snapshots(directories, skip_corrupt=False)
            previous, directories = directories, self._list_committed()
            if directories == previous:
                break
        return lineage.find_histories(snapshots, format_1.list_histories(self.root))

    def reserve_name(self, step: int) -> format_2.DirectoryName:
        """Returns a unique name, with a number above that of every existing save.

        Uncommitted saves count too. This writes nothing: the random `save_id` separates
        two jobs that get the same number, whatever their seeds.
        """
        # `glob_directory` would sort the paths, which costs 3 times the listing itself.
        paths = epath.Path(glob.escape(os.fspath(self.root))).glob("save_*")
        names = (path.name for path in paths)
        matches = filter(None, map(format_2.DIRECTORY_PATTERN.fullmatch, names))
        number = 1 + max((int(match["number"]) for match in matches), default=-1)
        return format_2.DirectoryName(number, step, secrets.randbits(32))

    def commit(self, directory: epath.Path, manifest: Json) -> CommitResult:
        """Makes the snapshot in `directory` visible, once all hosts have written it.

        It is discarded instead if it is a duplicate, or has more infinite elements than
        an ancestor. An infinity that all snapshots share is valid, as in a mask.
        """
        new = format_2.make_snapshot(directory, manifest)
        needs_history = new.is_prunable or new.infinite_count
        others = self._read_snapshots() if needs_history else []
        history = lineage.trace_ancestry(new, others)
        counts = [x.infinite_count for x in history if x.infinite_count is not None]
        if min(counts) < counts[-1]:
            result = CommitResult.NOT_FINITE
        elif self._is_duplicate(new):
            result = CommitResult.DUPLICATE
        else:
            states = lineage.find_excluded_states(history, others)
            manifest = manifests.add_excluded_states(manifest, states)
            writer.write_manifest_and_marker(directory, manifest)
            return CommitResult.COMMITTED
        self.discard(directory)
        return result

    def discard(self, directory: epath.Path) -> None:
        """Deletes the caller's reserved `directory`, unless it is committed.

        Another job may already have deleted what a committed snapshot replaces.
        """
        if not format_2.is_committed(directory):
            directory.rmtree(missing_ok=True)

    def prune(self, directory: epath.Path, keep: int) -> None:
        """Deletes all but `keep` of the deletable snapshots in a history.

        That history ends in the new snapshot `directory`, which counts as one of them.
        """
        snapshots = self._read_snapshots()
        new = next((x for x in snapshots if x.directory == directory), None)
        if new is None:  # another job has replaced it, and prunes that history
            return
        history = lineage.trace_for_pruning(new, snapshots)
        needed = lineage.find_needed_by_other_histories(new, snapshots)

        def is_deletable(snapshot: Snapshot) -> bool:
            path = snapshot.directory
            return snapshot.is_prunable and not (path in needed or os.path.islink(path))

        superseded = filter(is_deletable, lineage.find_superseded(history, snapshots))
        candidates = [i for i, x in enumerate(history[:-1]) if is_deletable(x)]
        summaries = [snapshot.summary for snapshot in history]
        indices = pruning.select_indices_to_prune(summaries, candidates, keep)
        for snapshot in [*superseded, *(history[index] for index in indices)]:
            # The marker goes first, so that a kill leaves no partial snapshot.
            (snapshot.directory / format_2.MARKER_FILE).unlink(missing_ok=True)
            snapshot.directory.rmtree(missing_ok=True)

    def _is_duplicate(self, new: Snapshot) -> bool:
        """Returns whether the last saved history has a snapshot that equals `new`.

        A prunable snapshot does not make an unprunable `new` redundant.
        """
        same_step = self._list_committed(f"save_*_step_{new.step}_*")
        equal = [
            x
            for x in self._open_snapshots(same_step, skip_corrupt=True)
            if (x.digest, x.summary) == (new.digest, new.summary)
            and (new.is_prunable or not x.is_prunable)
        ]
        return bool(equal) and lineage.is_in_last_history(new, self._read_snapshots())

    def _read_snapshots(self) -> list[Snapshot]:
        """Returns the committed snapshots, and evicts all others from the cache."""
        snapshots = self._open_snapshots(self._list_committed(), skip_corrupt=True)
        self._cache = {snapshot.directory.name: snapshot for snapshot in snapshots}
        return snapshots

    def _list_committed(self, pattern: str = "save_*") -> list[epath.Path]:
        """Returns the committed directories of formats 2 and 3 that match `pattern`."""
        markers = glob_directory(self.root, f"{pattern}/{format_2.MARKER_FILE}")
        directories = (marker.parent for marker in markers)
        return [x for x in directories if format_2.DIRECTORY_PATTERN.fullmatch(x.name)]

    def _open_snapshots(
        self, directories: list[epath.Path], *, skip_corrupt: bool
    ) -> list[Snapshot]:
        """Reads each manifest only once, and omits snapshots that were just deleted.

        A save passes `skip_corrupt`, since a corrupt snapshot must not stop training.
        """
        skipped_errors = [SnapshotDeletedError, *([ValueError] if skip_corrupt else [])]
        for directory in directories:
            if directory.name not in self._cache:
                with contextlib.suppress(*skipped_errors):
                    self._cache[directory.name] = format_2.open_snapshot(directory)
        return [self._cache[x.name] for x in directories if x.name in self._cache]
