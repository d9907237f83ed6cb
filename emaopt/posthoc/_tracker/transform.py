"""The tracker, which maintains two averages of the params, and when to save them."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from emaopt._averaging import tracker_state
from emaopt._averaging.clock import Clock
from emaopt._averaging.evaluation import check_average_coverage
from emaopt._averaging.tracker_state import TrackedAverage, TrackerLog, TrackerState
from emaopt._averaging.transform import AverageState, average, match_means_with_params
from emaopt._core import xla
from emaopt._core.trees import paths
from emaopt._core.trees.matching import match_leaves
from emaopt._core.trees.paths import KeyPath, PyTree, find_states, unbox_leaf
from emaopt._core.validation import Count, check_count
from emaopt.posthoc._tracker import trajectory
from emaopt.posthoc._tracker.trajectory import Trajectory
from emaopt.profiles import power_ema

# Wider than the 0.05 and 0.10 of Karras et al.: between two snapshots these cumulative
# weights are closer to linear, which reconstructs other widths 3 times as accurately.
WIDTHS = (0.08, 0.16)
_SPACING_EXPONENT = 1.6


@dataclasses.dataclass(frozen=True)  # unlike a NamedTuple, it is one pytree leaf
class TrackedLeaf:
    """One leaf of the params, with its two averages.

    Attributes:
        params: The leaf of the current params.
        lagged_averages: The narrow and the wide average, as of their last update.
        pending_weights: The lerp weight of `params` that each average has yet to apply.
    """

    params: Any
    lagged_averages: Sequence[Any]
    pending_weights: Sequence[float]

    @property
    def arrays(self) -> list[Any]:
        return [*self.lagged_averages, self.params]


class TrackedParams(NamedTuple):
    """The combined contents of the trackers in an optimizer state.

    Attributes:
        step: The number of updates.
        every: The trackers' `every`.
        leaves: The tracked leaves, by their key path in the params.
        trajectory: The trackers' log, or `None` for a stored state of format 1.
    """

    step: int
    every: int
    leaves: dict[KeyPath, TrackedLeaf]
    trajectory: Trajectory | None


def track(
    *, every: Count = 1, offload: bool = False
) -> optax.GradientTransformationExtraArgs:
    """Maintains the two averages of the params that a `Recorder` saves.

    It passes the updates through unchanged, and goes in a chain like any other average.
    Its state has two float32 copies of the params. If the chain has no other average,
    `averaged_params` returns the first, which is `power_ema(0.08)`. It also logs a few
    elements of each leaf, which identify the snapshots of this run. Post-hoc averaging
    is from Karras et al. (arXiv:2312.02696).

    Args:
        every: The number of steps between updates of the averages. Keep it well below
            the shortest window that you may want to reconstruct.
        offload: Whether to store the averages in pinned host memory. Each update of
            them transfers them to the device and back, so increase `every` too.

    Examples:
        >>> import emaopt
        >>> tx = optax.chain(emaopt.adam(1e-3), emaopt.posthoc.track())
        >>> print(emaopt.averaged_params(tx.init(2.0), 2.0))
        2.0
    """
    averages = [average(power_ema(w), every=every, offload=offload) for w in WIDTHS]

    def make_state(states: list[AverageState], log: TrackerLog) -> TrackerState:
        narrow, wide = map(TrackedAverage._make, states)
        return TrackerState(narrow, wide, jnp.asarray(every, jnp.int32), log)

    def init(params: PyTree) -> TrackerState:
        states = [tx.init(params) for tx in averages]
        leaf_count = len(paths.flatten_by_path(states[0].lagged_average))
        return make_state(states, trajectory.init_log(leaf_count))

    def update(
        updates: PyTree, state: TrackerState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, TrackerState]:
        del extra_args
        old_states = [AverageState(*x) for x in (state.narrow_track, state.wide_track)]
        _, values = match_means_with_params(old_states[0], params)
        log = trajectory.update_log(_get_log(state), paths.sort_leaves(values))
        new_states = []
        for tx, old in zip(averages, old_states, strict=True):
            # The updates depend on the lerp, so this orders them after the log too.
            weight = xla.add_dependency(log.path_hash | 1 != 0, old.pending_weight)
            old = old._replace(pending_weight=weight)
            updates, new = tx.update(updates, old, params)
            new_states.append(new)
        return updates, make_state(new_states, log)

    return optax.GradientTransformationExtraArgs(init, update)


def snapshot_steps(total_steps: int, count: int = 8) -> list[int]:
    """Returns the steps to save at: the last one, with growing gaps before it.

    Args:
        total_steps: The number of updates in the whole run.
        count: The number of snapshots. A run with fewer steps gets one at each step.

    Examples:
        >>> snapshot_steps(1_000, count=4)
        [369, 670, 891, 1000]
    """
    total = int(check_count("total_steps", total_steps, 1))
    index = np.arange(min(int(check_count("count", count, 1)), total))
    ages = np.rint(total * (index / len(index)) ** _SPACING_EXPONENT).astype(int)
    # Keeps the steps distinct where a short run would round two to the same value.
    ages = index + np.maximum.accumulate(ages - index)
    return (total - ages[::-1]).tolist()


def read_trackers(
    opt_state: PyTree, params: PyTree, *, is_live: bool = True
) -> TrackedParams:
    """Reads the one tracker in `opt_state`, or several that track disjoint leaves.

    Args:
        opt_state: An optimizer state, live or restored without a target.
        params: The current params. They may have leaves that no tracker has, such as
            the statistics and RNG state that an `nnx.Optimizer` omits.
        is_live: False for a stored checkpoint. Its leaves may then be abstract values,
            except for the trackers' scalars and logs, and it may have no log.
    """
    trackers = find_states(opt_state, TrackerState)
    if not trackers:
        raise ValueError(
            "opt_state contains no tracker. Add one, as in optax.chain(optimizer, "
            "emaopt.posthoc.track()), and pass the state of that chain."
        )
    to_average_state = tracker_state.convert_to_average_state
    averages = {key: to_average_state(x.narrow_track) for key, x in trackers.items()}
    check_average_coverage(averages)
    all_paths = paths.flatten_by_path(params).keys()
    clocks, leaves, logs, next_hashes = set(), {}, [], []
    for state in trackers.values():
        narrow, wide = map(to_average_state, (state.narrow_track, state.wide_track))
        (clock,) = find_states(narrow.average_clock, Clock).values()
        step = check_count("step", unbox_leaf(clock.step), 0)
        clocks.add((int(step), int(unbox_leaf(state.track_every))))
        weights = [float(unbox_leaf(x.pending_weight)) for x in (narrow, wide)]
        (narrow_means, values), (wide_means, _) = (
            match_leaves(x.lagged_average, params, "params", extra_paths=all_paths)
            for x in (narrow, wide)
        )
        for path, value in values.items():
            means = narrow_means[path], wide_means[path]
            leaves[path] = TrackedLeaf(value, means, weights)
        if is_live or state.track_log is not None:
            logs.append(jax.device_get(TrackerLog(*map(unbox_leaf, _get_log(state)))))
        if is_live and not logs[-1].is_blockwise:
            live_leaves = paths.sort_leaves(values)
            next_hashes.append(trajectory.compute_next_hash(logs[-1], live_leaves))
    if len(clocks) > 1:
        raise ValueError(f"The trackers differ in (step, every): {sorted(clocks)}.")
    step, every = clocks.pop()
    live_hash = sum(next_hashes) % 2**32 if next_hashes else None
    combined_log = trajectory.build_trajectory(logs, step, live_hash) if logs else None
    return TrackedParams(step, every, leaves, combined_log)


def estimate_lerp_error(step: int, every: int, dtype: np.dtype) -> float:
    """Returns the squared relative rounding error that an average has accumulated."""
    # Each lerp adds about ε²/10, and the wide average retains a tenth of the lerps.
    return float(jnp.finfo(dtype).eps) ** 2 * step / every / 100


def _get_log(state: TrackerState) -> TrackerLog:
    if state.track_log is None:
        raise ValueError(
            "The tracker's state is of format 1, which has no log. Migrate it with "
            "state = emaopt.carry_over(state, tx.init(params))."
        )
    (log,) = find_states(state.track_log, TrackerLog).values()
    return log
