"""The state of `posthoc.track`.

It is outside `posthoc` because `averaged_params` and `carry_over` must recognize it.
"""

from typing import Any, NamedTuple

import jax
import numpy as np

from emaopt._averaging import registry
from emaopt._averaging.clock import Clock
from emaopt._averaging.registry import Fields
from emaopt._averaging.transform import AverageState, get_stored_average
from emaopt._core.trees.paths import PyTree, find_states, sort_leaves


class TrackedAverage(NamedTuple):
    """An `AverageState` with other field names, to distinguish it from the user's."""

    tracked_average: PyTree
    tracked_weight: jax.Array
    tracked_fold_index: jax.Array
    tracked_clock: Clock


class TrackerLog(NamedTuple):
    """The trajectory log of the params, in blocks of steps that grow with their age.

    Row r of each table is a ring buffer of the latest blocks of 2ʳ steps.

    Attributes:
        logged_steps: The number of params logged so far.
        probe: Sampled entries of each leaf, as of the last update.
        path_hash: A hash of all params logged so far.
        block_hashes: The value of `path_hash` at the first step of each block.
        block_movement: The squared displacements of the probe, summed over each block
            and extrapolated to the whole tree.
        is_blockwise: Whether the updates run in `shard_map`, where the probe samples
            each device's shard and not the whole leaf.
    """

    logged_steps: jax.Array
    probe: jax.Array
    path_hash: jax.Array
    block_hashes: jax.Array
    block_movement: jax.Array
    is_blockwise: jax.Array


class TrackerState(NamedTuple):
    """The state of `track`. Its field names are the checkpoint format.

    Attributes:
        narrow_track: The state of `power_ema(0.08)`.
        wide_track: The state of `power_ema(0.16)`.
        track_every: The `every` of both, which the solver needs.
        track_log: Identifies the snapshots of this run, and records how fast the params
            changed. A state of format 1 has none, and gets one from `carry_over`.
    """

    narrow_track: TrackedAverage
    wide_track: TrackedAverage
    track_every: jax.Array
    track_log: TrackerLog | None = None


def convert_to_average_state(track: Any) -> AverageState:
    """Converts a `TrackedAverage`, live or restored as a dict, to `AverageState`."""
    (tracked,) = find_states(track, TrackedAverage).values()
    return AverageState._make(tracked)


def _get_tracked_average(state: TrackerState) -> registry.StoredAverage:
    return get_stored_average(convert_to_average_state(state.narrow_track))


def _drop_stale_log(source: Fields, target: Fields) -> Fields:
    """Omits `track_log` if the model has grown, since the probe's entries change."""
    old_shapes, new_shapes = (
        [np.shape(leaf) for leaf in sort_leaves(fields["narrow_track"])]
        for fields in (source, target)
    )
    return source if old_shapes == new_shapes else source | {"track_log": {}}


# The priority is lowest, since a tracker is read only if there is no other average.
registry.register_average(TrackerState, _get_tracked_average, priority=0)
registry.register_migration(TrackerState, convert=_drop_stale_log)
