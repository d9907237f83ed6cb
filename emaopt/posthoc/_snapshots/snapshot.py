"""The in-memory description of a snapshot, which is the same for every format."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable

from etils import epath

from emaopt._checkpoints.files import report_corruption
from emaopt._checkpoints.regions import Shape
from emaopt._checkpoints.source import Contents, Source
from emaopt._core.trees.paths import KeyPath
from emaopt.posthoc._solver.summary import SourceSummary

# Identifies a tracker's state: its step, `every`, and the last hashes of its log.
type StateKey = tuple[int | None, ...]


class SnapshotDeletedError(FileNotFoundError):
    """A snapshot was deleted between its listing and a read of its files."""


@dataclasses.dataclass(frozen=True)
class TrackedSource:
    """A source with a tracker's averages: a snapshot, or a user's Orbax checkpoint.

    Attributes:
        source: Its arrays, which are not read yet.
        summary: Its step, trajectory log and statistics.
        shapes: The shape of each leaf that must match in the sources of one history.
        save_order: A key that sorts sources by the time when they were saved.
        excluded_states: States that were known not to be on its trajectory when it was
            saved. Its own log may be too coarse to show that.
    """

    source: Source
    summary: SourceSummary
    shapes: dict[KeyPath, Shape]
    save_order: tuple[int, ...]
    _: dataclasses.KW_ONLY
    excluded_states: frozenset[StateKey] = frozenset()

    @property
    def step(self) -> int:
        return self.summary.step


@dataclasses.dataclass(frozen=True)
class Snapshot(TrackedSource):
    """A committed snapshot, of which only the manifest has been read.

    Attributes:
        directory: The directory of its files.
        digest: A key that is equal for snapshots with the same arrays and structure.
        is_prunable: Whether it is known to have been saved under `keep`.
        infinite_count: The number of infinite tracked elements, or `None` if unknown.
    """

    directory: epath.Path
    digest: tuple
    is_prunable: bool = False
    infinite_count: int | None = None


def make_source(directory: epath.Path, open_contents: Callable[[], Contents]) -> Source:
    name = f"the snapshot {directory}"
    return Source(name, functools.cache(open_contents), allows_differing_constants=True)


def guard_read(directory: epath.Path) -> contextlib.AbstractContextManager:
    """Returns a context manager that reports parsing errors as a corrupt snapshot."""
    advice = " Restore it from a backup, or move it elsewhere to use the others."
    return report_corruption(f"The snapshot {directory}", advice)
