"""Reads a user's Orbax checkpoints that contain a tracker's state."""

from collections.abc import Sequence
from typing import Any, NoReturn

import jax
from etils import epath

from emaopt._averaging.tracker_state import TrackerState
from emaopt._checkpoints.formats import orbax
from emaopt._checkpoints.regions import Region, ScaledArray
from emaopt._checkpoints.source import Contents, Source, StoredLeaf
from emaopt._core.trees.paths import KeyPath, replace_leaves, strip_box_keys
from emaopt.posthoc._snapshots import encoding, lineage
from emaopt.posthoc._snapshots.snapshot import TrackedSource
from emaopt.posthoc._snapshots.tracker_search import (
    StoredTracker,
    find_trackers,
    has_safetensors_tracker,
)
from emaopt.posthoc._solver.sampling import SampledNorms, estimate_norms
from emaopt.posthoc._solver.summary import SourceSummary, Term
from emaopt.posthoc._tracker.transform import estimate_lerp_error, read_trackers


def open_history(paths: list[epath.Path], subtree: str | None) -> list[TrackedSource]:
    """Returns the last of `paths` and its ancestors, or [] if none has a tracker.

    Raises:
        ValueError: If a checkpoint has a tracker that cannot be used.
    """
    opened = {path: _open_checkpoint(path, subtree, i) for i, path in enumerate(paths)}
    sources = [tracked for tracked in opened.values() if tracked]
    if not sources:
        if has_safetensors_tracker(paths[-1]):
            _raise_unusable(paths[-1], "only an Orbax checkpoint's tracker is read")
        return []
    if untracked := [path.name for path, tracked in opened.items() if not tracked]:
        _raise_unusable(
            sources[-1].source.name,
            f"{len(untracked)} of the {len(paths)} checkpoints have no tracker, the "
            f"last being {untracked[-1]!r}. Move those out of the directory",
        )
    by_step, last = {x.step: x for x in sources}, sources[-1]
    logged = [x for x in by_step.values() if x.summary.trajectory]
    history = lineage.trace_ancestry(last, logged) if last.summary.trajectory else []
    # A state of format 1 has no log to verify, so assume that it is an ancestor.
    unlogged = [x for x in by_step.values() if not x.summary.trajectory]
    history = [x for x in unlogged if x.step <= last.step] + history
    return sorted(history, key=lambda x: x.step)


def measure_summaries(history: list[TrackedSource]) -> list[SourceSummary]:
    """Returns the summaries, with the statistics that a `Recorder` would store."""
    leaves = history[-1].source.open().leaves.values()
    dtype = next(leaf.dtype for leaf in leaves if leaf.is_averaged)

    def add_norms(tracked: TrackedSource, norms: SampledNorms) -> SourceSummary:
        summary, delta = tracked.summary, norms.wide_delta
        relative_error = estimate_lerp_error(summary.step, summary.every or 1, dtype)
        error = norms.changing_base * relative_error
        return summary._replace(squared_displacement=delta, tracker_error=error)

    return list(map(add_norms, history, estimate_norms([x.source for x in history])))


def _open_checkpoint(
    directory: epath.Path, subtree: str | None, save_index: int
) -> TrackedSource | None:
    """Returns `None` if the checkpoint contains no tracker."""
    if not orbax.is_orbax_checkpoint(directory):
        return None
    checkpoint = orbax.OrbaxCheckpoint(directory, subtree)
    if not (trackers := list(find_trackers(checkpoint))):
        return None
    params = checkpoint.open_params()
    leaves = params.leaves
    paths = {strip_box_keys(checkpoint.params_path + path): path for path in leaves}
    states: dict[str, TrackerState] = {}
    averages: dict[KeyPath, list] = {}
    for tracker in trackers:
        matches = [_select_averages(tracker, root, paths) for root in tracker.roots]
        if matches and not any(matches):  # it tracks another subtree
            continue
        if len(matches) != 1:
            _raise_unusable(directory, _describe_mismatch(checkpoint, tracker))
        states["/".join(tracker.path)] = _read_state(tracker.state, matches[0])
        averages |= matches[0]
    if not states:
        _raise_unusable(directory, _describe_mismatch(checkpoint, trackers[0]))
    abstract_params = _make_abstract_tree({path: leaves[path] for path in averages})
    try:
        tracked = read_trackers(states, abstract_params, is_live=False)
    except (TypeError, ValueError) as error:
        _raise_unusable(directory, str(error).removesuffix("."))
    for leaf in leaves.values():
        leaf.is_averaged = False
    for path, pair in averages.items():
        weights = tracked.leaves[("/".join(path),)].pending_weights
        leaves[path] = _ComputedLeaf([*pair, leaves[path]], weights)
    step, every, log = tracked.step, tracked.every, tracked.trajectory
    errors = [0] * len(Term)  # the terms are computed from unrounded arrays
    summary = SourceSummary(step, every, storage_errors=errors, trajectory=log)
    source = Source(str(directory), lambda: Contents(params.abstract_tree, leaves))
    shapes = {path: leaf.shape for path, leaf in leaves.items()}
    return TrackedSource(source, summary, shapes, save_order=(save_index,))


def _select_averages(
    tracker: StoredTracker, root: KeyPath, paths: dict[KeyPath, KeyPath]
) -> dict[KeyPath, list]:
    """Returns the averages of the params, if `tracker` tracks the subtree at `root`.

    `paths` maps each leaf's path in the checkpoint to its path in the params.
    """
    averages = {strip_box_keys(root + p): x for p, x in tracker.averages.items()}
    return {paths[path]: pair for path, pair in averages.items() if path in paths}


def _make_abstract_tree(leaves: dict[KeyPath, StoredLeaf]) -> dict[str, Any]:
    """Returns a flat dict of the abstract values of `leaves`, for `read_trackers`."""
    items = leaves.items()
    return {"/".join(p): jax.ShapeDtypeStruct(x.shape, x.dtype) for p, x in items}


def _read_state(state: TrackerState, averages: dict[KeyPath, list]) -> TrackerState:
    """Reads the scalars and the log, and substitutes abstract values for `averages`."""
    narrow, wide = (track | {"tracked_average": None} for track in list[Any](state[:2]))
    state = state._replace(narrow_track=narrow, wide_track=wide)
    values = {path: x.read_all() for path, x in orbax.open_leaves(state).items()}
    narrow, wide, *others = replace_leaves(state, values)
    for index, track in enumerate((narrow, wide)):
        leaves = {path: pair[index] for path, pair in averages.items()}
        track["tracked_average"] = _make_abstract_tree(leaves)
    return TrackerState(narrow, wide, *others)


def _describe_mismatch(
    checkpoint: orbax.OrbaxCheckpoint, tracker: StoredTracker
) -> str:
    """Explains why `tracker` cannot be used for the params of `checkpoint`."""
    name, roots, params = map(
        checkpoint.format_paths,
        ([tracker.path], tracker.roots, [checkpoint.params_path]),
    )
    if not tracker.roots:
        return f"no subtree has the key paths and shapes of the averages in {name}"
    if len(tracker.roots) > 1:
        return (
            f"the averages in {name} match each of {roots}. Save the tracked subtree "
            "under the key 'params', beside its optimizer's state"
        )
    return (
        f"{name} tracks no leaf of {params}, but matches {roots}. Pass that as "
        "subtree= (--subtree)"
    )


def _raise_unusable(directory: Any, reason: str) -> NoReturn:
    raise ValueError(
        f"The tracker in {directory} cannot be used: {reason}. To average without the "
        "tracker, use merge (--last) or from_checkpoints."
    )


class _ComputedLeaf(StoredLeaf):
    """Computes the terms from `inputs`: the two lagged averages, then the params."""

    is_averaged, term_count = True, len(Term)

    def __init__(self, inputs: list[Any], pending_weights: Sequence[float]) -> None:
        self._inputs, self._pending_weights = inputs, pending_weights
        self.shape, self.dtype = inputs[0].shape, inputs[0].dtype
        self.chunks = min((leaf.chunks for leaf in inputs), key=len)

    @property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in self._inputs)

    def read(self, region: Region) -> Sequence[ScaledArray]:
        *averages, params = (leaf.read(region)[0].values for leaf in self._inputs)
        terms = encoding.compute_exact_terms(params, averages, self._pending_weights)
        return list(map(ScaledArray, terms))
