"""Finds the trackers in a checkpoint, and the subtree that each one tracks."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from etils import epath

from emaopt._averaging.tracker_state import TrackerState, convert_to_average_state
from emaopt._checkpoints.files import glob_directory
from emaopt._checkpoints.formats import orbax
from emaopt._checkpoints.formats.orbax_reader import OrbaxLeaf
from emaopt._checkpoints.formats.safetensors import SafetensorsFile
from emaopt._core.trees import paths
from emaopt._core.trees.paths import KeyPath, strip_box_keys


class StoredTracker(NamedTuple):
    """A tracker in a checkpoint. All paths start at the checkpoint's root.

    Attributes:
        path: The key path of its state.
        state: Its state, with a function that opens each array as its leaf.
        averages: The narrow and the wide average of each leaf, by the leaf's path
            within the tracked subtree, without box keys.
        roots: The paths of the subtrees that it may track. It is usable if it has one.
    """

    path: KeyPath
    state: TrackerState
    averages: dict[KeyPath, list[OrbaxLeaf]]
    roots: list[KeyPath]


def find_trackers(checkpoint: orbax.OrbaxCheckpoint) -> Iterator[StoredTracker]:
    """Yields the trackers of `checkpoint` that track at least one leaf."""
    for path, node in checkpoint.subtrees.items():
        if not (isinstance(node, Mapping) and "narrow_track" in node):
            continue
        for state in paths.find_states(node, TrackerState).values():
            narrow, wide = (
                orbax.open_leaves(convert_to_average_state(track).lagged_average)
                for track in (state.narrow_track, state.wide_track)
            )
            if averages := {strip_box_keys(p): [x, wide[p]] for p, x in narrow.items()}:
                roots = _find_roots(checkpoint, path, averages)
                yield StoredTracker(path, state, averages, roots)


def has_safetensors_tracker(path: epath.Path) -> bool:
    """Returns whether the file at `path`, or a file in it, has a tracker's tensors."""
    names: list[str] = []
    for file in glob_directory(path, "*.safetensors") if path.is_dir() else [path]:
        with contextlib.suppress(ValueError):  # opening the source reports this
            names += SafetensorsFile(file).tensors
    return any("narrow_track.tracked_average" in name for name in names)


def _find_roots(
    checkpoint: orbax.OrbaxCheckpoint,
    tracker_path: KeyPath,
    averages: dict[KeyPath, list[OrbaxLeaf]],
) -> list[KeyPath]:
    """Returns the subtrees of the best rank with the paths and shapes of `averages`."""
    leaves = paths.flatten_by_path(checkpoint.subtrees[()])
    openers = {strip_box_keys(p): x for p, x in leaves.items() if callable(x)}

    def has_paths(root: KeyPath) -> bool:
        is_in_tracker = root[: len(tracker_path)] == tracker_path
        has_leaves = (strip_box_keys(root + path) in openers for path in averages)
        return not is_in_tracker and all(has_leaves)

    def has_shapes(root: KeyPath) -> bool:
        return all(
            openers[strip_box_keys(root + path)]().shape == narrow.shape
            for path, (narrow, _) in averages.items()
        )

    get_rank = functools.partial(_rank_subtree, tracker_path)
    candidates = sorted(filter(has_paths, checkpoint.subtrees), key=get_rank)
    for _, group in itertools.groupby(candidates, get_rank):
        if roots := list(filter(has_shapes, group)):
            return roots
    return []


def _rank_subtree(tracker_path: KeyPath, path: KeyPath) -> tuple[int, ...]:
    """Returns a key that sorts the likeliest params of a tracker first.

    Moments, accumulated gradients and target networks have the same shapes. So prefer
    the nearest `params` or `model` beside the optimizer, then the outermost subtree.
    """
    pairs = zip(tracker_path, path, strict=False)
    depth = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
    is_named = orbax.has_params_key(path)
    if len(path) > depth and orbax.has_params_key(path[: depth + 1]):
        return 0, -depth, len(path), not is_named
    return 1, depth, len(path), not is_named
