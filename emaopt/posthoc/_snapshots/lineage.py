"""Groups snapshots into histories. A history is the snapshots of one trajectory."""

import bisect
import math
from collections.abc import Iterable

from etils import epath

from emaopt.posthoc._snapshots.snapshot import Snapshot, StateKey, TrackedSource
from emaopt.posthoc._solver.sampling import estimate_norms
from emaopt.posthoc._tracker.trajectory import Trajectory

type History = list[Snapshot]  # oldest first
type Histories = dict[int, History]  # by number

# A log's resolution decreases with age. The steps of an ancestor that it cannot verify
# may be at most this fraction of the gap to the next snapshot.
_MAX_UNVERIFIED_FRACTION = 1 / 20


def find_histories(snapshots: Iterable[Snapshot], format_1: Histories) -> Histories:
    """Returns all nonempty histories. Those in `format_1` keep their numbers."""
    histories = [
        _find_format_1_ancestors(history[0], format_1) + history
        for history in _trace_histories(snapshots)
    ]
    histories.sort(key=lambda history: [x.save_order for x in history])
    numbered = format_1 | dict(enumerate(histories, max(format_1, default=-1) + 1))
    return {number: history for number, history in numbered.items() if history}


def trace_ancestry[T: TrackedSource](head: T, sources: Iterable[T]) -> list[T]:
    """Returns `head` and its ancestors among `sources`, oldest first."""
    return _trace_ancestry(head, _deduplicate(sources))


def find_default_history(histories: Histories) -> int | None:
    """Returns the number of the history with the last save and the highest step."""
    snapshots = [x for history in histories.values() for x in history]
    last_order = max(x.save_order for x in snapshots)
    # A snapshot that was copied from another directory may have the same save order.
    if len({x.directory for x in snapshots if x.save_order == last_order}) > 1:
        return None
    heads = {
        n: h[-1] for n, h in histories.items() if last_order in _get_save_orders(h)
    }
    number = max(heads, key=lambda n: (heads[n].step, heads[n].save_order))
    return number if heads[number].step == max(x.step for x in snapshots) else None


def is_in_last_history(snapshot: Snapshot, snapshots: list[Snapshot]) -> bool:
    """Returns whether the state of `snapshot` shares a history with the last save."""
    last_order = max((x.save_order for x in snapshots), default=None)
    return any(
        last_order in _get_save_orders(history)
        and _get_state_key(snapshot) in map(_get_state_key, history)
        for history in _trace_histories(snapshots)
    )


def trace_for_pruning(new: Snapshot, snapshots: list[Snapshot]) -> History:
    """Returns the last save of the state of `new`, and its transitive ancestors."""
    candidates, key = _deduplicate(snapshots), _get_state_key(new)
    head = next(x for x in candidates if _get_state_key(x) == key)
    return _trace_ancestry(head, candidates, is_transitive=True)


def find_superseded(history: History, snapshots: list[Snapshot]) -> list[Snapshot]:
    """Returns the `snapshots` that are earlier saves of a state in `history`."""
    last_saves = {_get_state_key(x): x for x in history}
    return [x for x in snapshots if last_saves.get(_get_state_key(x), x) is not x]


def find_needed_by_other_histories(
    new: Snapshot, snapshots: list[Snapshot]
) -> set[epath.Path]:
    """Returns the directories that the histories which do not end in `new` need.

    A longer history that contains `new` is being rerun. It needs the snapshots that it
    had when its head was saved, and not those that the rerun has added since.
    """
    new_key, needed = _get_state_key(new), set()
    keys = list(map(_get_state_key, snapshots))
    for history in _trace_histories(snapshots, is_transitive=True):
        if _get_state_key(head := history[-1]) != new_key:
            history_keys = set(map(_get_state_key, history))
            is_rerun = new_key in history_keys
            needed |= {
                x.directory
                for x, key in zip(snapshots, keys, strict=True)
                if key in history_keys
                and (not is_rerun or x.save_order <= head.save_order)
            }
    return needed


def find_excluded_states(history: History, snapshots: list[Snapshot]) -> list[StateKey]:
    """Returns the states of `snapshots` that are provably on another trajectory.

    The head of `history` stores them, since pruning may delete the snapshots whose logs
    prove it. Another history's head could then be misclassified as an ancestor.
    """
    inherited = frozenset().union(*(x.excluded_states for x in history))
    history_keys, steps = set(map(_get_state_key, history)), [x.step for x in history]
    excluded = []
    for snapshot in _deduplicate(snapshots):
        if (key := _get_state_key(snapshot)) not in history_keys:
            index = bisect.bisect_left(steps, snapshot.step)
            neighbors = history[max(index - 1, 0) : index + 1]
            if key in inherited or any(_have_diverged(snapshot, x) for x in neighbors):
                excluded.append(key)
    return excluded


def _trace_histories(
    snapshots: Iterable[Snapshot], *, is_transitive: bool = False
) -> list[History]:
    """Returns the ancestry of each snapshot that is not an ancestor of another."""
    candidates, histories = _deduplicate(snapshots), []
    visited: set[StateKey] = set()
    for head in candidates:
        if _get_state_key(head) not in visited:
            history = _trace_ancestry(head, candidates, is_transitive=is_transitive)
            histories.append(history)
            visited.update(map(_get_state_key, history))
    return histories


def _trace_ancestry[T: TrackedSource](
    head: T, candidates: list[T], *, is_transitive: bool = False
) -> list[T]:
    """Implements `trace_ancestry` for `candidates` that `_deduplicate` returned.

    By default it omits an ancestor just before a step that later logs cannot verify.
    Pruning passes `is_transitive` to include it: otherwise it would be the head of
    another history, and neither it nor its ancestors could ever be deleted.
    """
    ancestry, verified_step = [head], float(head.step)
    excluded_states = set(head.excluded_states)
    for index, candidate in enumerate(candidates):
        child = ancestry[-1]
        gap = child.step - candidate.step
        if gap <= 0 or _get_state_key(candidate) in excluded_states:
            continue
        common_step = min(_find_last_common_step(candidate, child), verified_step)
        if candidate.step - common_step > gap * _MAX_UNVERIFIED_FRACTION:
            continue
        # If the log cannot distinguish two branches, prefer the one saved later.
        end = bisect.bisect_left(candidates, -common_step, index, key=lambda x: -x.step)
        if not any(
            other.step < candidate.step
            and other.save_order > candidate.save_order
            and _get_state_key(other) not in excluded_states
            and _find_last_common_step(other, child) >= common_step
            and _find_last_common_step(other, candidate) < other.step
            for other in candidates[index + 1 : end]
        ):
            ancestry.append(candidate)
            verified_step = candidate.step if is_transitive else common_step
            excluded_states |= candidate.excluded_states
    return ancestry[::-1]


def _get_save_orders(history: History) -> set[tuple]:
    return {snapshot.save_order for snapshot in history}


def _get_state_key(source: TrackedSource) -> StateKey:
    """Returns a key that is equal for two saves of the same tracker state."""
    log = source.summary.trajectory
    assert log is not None
    return source.step, source.summary.every, *log.block_hashes[-1:], log.live_hash


def _deduplicate[T: TrackedSource](sources: Iterable[T]) -> list[T]:
    """Returns the last save of each state, by descending step."""
    # Concurrent saves can have one save order. All jobs must break that tie alike.
    ordered = sorted(sources, key=lambda x: (x.save_order, x.source.name))
    latest = {_get_state_key(x): x for x in ordered}
    return sorted(latest.values(), key=lambda x: (x.step, x.save_order), reverse=True)


def _have_diverged(a: TrackedSource, b: TrackedSource) -> bool:
    """Returns whether the logs of two different states are of two trajectories."""
    earlier, later = sorted((a, b), key=lambda x: x.step)
    return _find_last_common_step(earlier, later) == -math.inf


def _find_last_common_step(earlier: TrackedSource, later: TrackedSource) -> float:
    """Returns the step up to which both logs agree, or -inf if they disagree."""
    log, later_log = earlier.summary.trajectory, later.summary.trajectory
    if not (log and later_log and _are_compatible(earlier, later)):
        return -math.inf
    live_hash = log.live_hash
    if live_hash is not None and _find_hash(later_log, earlier.step) == live_hash:
        return earlier.step
    for index in reversed(range(bisect.bisect(later_log.block_starts, earlier.step))):
        step = later_log.block_starts[index]
        if (logged_hash := _find_hash(log, step)) is not None:
            if logged_hash != later_log.block_hashes[index]:
                break
            # Without a `live_hash`, a match at the last logged step verifies `earlier`.
            return step + 1 if live_hash is None and step == earlier.step - 1 else step
    return -math.inf


def _find_hash(log: Trajectory, step: int) -> int | None:
    """Returns the hash at `step`, or `None` if no block of `log` starts there."""
    index = bisect.bisect_left(log.block_starts, step)
    is_logged = log.block_starts[index : index + 1] == [step]
    return log.block_hashes[index] if is_logged else None


def _are_compatible(a: TrackedSource, b: TrackedSource) -> bool:
    """Returns whether steps, shapes and `every` allow `a` as an ancestor of `b`."""
    is_same_tracker = a.shapes == b.shapes and a.summary.every == b.summary.every
    return is_same_tracker and a.step < b.step


def _find_format_1_ancestors(oldest: Snapshot, format_1: Histories) -> History:
    """Returns the snapshots from before `carry_over` added the log of `oldest`.

    They have no log to compare. So this takes the newest history in `format_1` whose
    distance from `oldest` is plausible, given the distance between the two averages.
    """
    assert oldest.summary.trajectory is not None
    log_start = [*oldest.summary.trajectory.block_starts, oldest.step][0]
    for _, history in sorted(format_1.items(), reverse=True):
        ancestors = [x for x in history if x.step <= log_start and x.step < oldest.step]
        if log_start and ancestors and _are_compatible(parent := ancestors[-1], oldest):
            norms = estimate_norms([parent.source, oldest.source])
            # The wide average lags the narrow one by a tenth of the run.
            lag_count = 1 + 10 * (oldest.step - parent.step) / oldest.step
            max_distance = lag_count * sum(math.sqrt(x.wide_delta) for x in norms)
            if math.sqrt(norms[-1].base_displacement) <= max_distance:
                return ancestors
    return []
