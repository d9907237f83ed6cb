"""Post-hoc averaging: train once, and choose the average afterwards."""

from emaopt._averaging.tracker_state import TrackedAverage, TrackerLog, TrackerState
from emaopt._checkpoints.merge import merge, save
from emaopt._core.exports import set_public_module
from emaopt.posthoc._loading import from_checkpoints, load
from emaopt.posthoc._run import Run, Sweep
from emaopt.posthoc._snapshots.recorder import Recorder
from emaopt.posthoc._tracker.transform import snapshot_steps, track

__all__ = [
    "Recorder",
    "Run",
    "Sweep",
    "TrackedAverage",
    "TrackerLog",
    "TrackerState",
    "from_checkpoints",
    "load",
    "merge",
    "save",
    "snapshot_steps",
    "track",
]

set_public_module(__name__)
