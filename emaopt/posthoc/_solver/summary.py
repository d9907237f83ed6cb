"""The solver's inputs: the terms that a source stores, and statistics about them."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

from emaopt.posthoc._tracker.trajectory import Trajectory


class Term(enum.IntEnum):
    """The index of a tree that a source stores. The values are in the file format.

    Attributes:
        BASE: A snapshot's narrow average, or a plain checkpoint's params.
        WIDE_DELTA: The wide average minus the base. Plain checkpoints lack it.
        PARAMS_DELTA: The params minus the base. Plain checkpoints lack it, and so do
            snapshots of format 1 or with an explicit `dtype`.
    """

    BASE = 0
    WIDE_DELTA = 1
    PARAMS_DELTA = 2


class SourceSummary(NamedTuple):
    """What the solver needs to know about one snapshot or checkpoint.

    Attributes:
        step: The number of updates.
        every: The tracker's `every`, or `None` for a plain checkpoint.
        squared_displacement: The squared norm of a snapshot's `WIDE_DELTA`, or a plain
            checkpoint's squared distance from the previous one. 0 if it is unknown.
        storage_errors: The squared rounding error of each `Term` that is stored.
        tracker_error: The squared rounding error that the tracker's updates have
            accumulated in each average.
        trajectory: The tracker's log, or `None` if the source has none.
    """

    step: int
    every: int | None = None
    squared_displacement: float = 0.0
    storage_errors: Sequence[float] = (0.0,)
    tracker_error: float = 0.0
    trajectory: Trajectory | None = None
