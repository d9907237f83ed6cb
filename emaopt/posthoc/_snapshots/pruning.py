"""Selects the snapshots that `Recorder(keep=n)` deletes."""

import functools
import itertools

import numpy as np

from emaopt.posthoc._solver.basis import Basis, Grid, compute_curves
from emaopt.posthoc._solver.summary import SourceSummary
from emaopt.posthoc._solver.variance import compute_cell_weights
from emaopt.posthoc._tracker.transform import snapshot_steps
from emaopt.profiles import power_ema

_PROFILES = [power_ema(width) for width in np.geomspace(0.02, 0.25, 8)]


def select_indices_to_prune(
    summaries: list[SourceSummary], candidates: list[int], keep: int
) -> list[int]:
    """Returns all but `keep - 1` of `candidates`, which are indices into `summaries`.

    The last summary is the remaining one of the `keep`, and must not be a candidate.
    """
    if len(candidates) < keep:
        return []
    # A removal merges only the adjacent segments, so omit the other fixed snapshots.
    adjacent = {max(index + offset, 0) for index in candidates for offset in (-1, 0, 1)}
    indices = sorted(adjacent | {len(summaries) - 1})
    is_candidate = np.isin(indices, candidates)
    selected = _select_greedily([summaries[i] for i in indices], is_candidate, keep)
    return [indices[index] for index in selected]


def _select_greedily(
    summaries: list[SourceSummary], is_candidate: np.ndarray, keep: int
) -> list[int]:
    """Returns the indices of all but `keep - 1` of the candidates among `summaries`.

    It repeatedly removes the one whose absence least increases the solver's expected
    error, as a geometric mean over `_PROFILES`.
    """
    basis = Basis(_postpone_last(summaries, keep))
    grid = Grid(basis, last_step := basis.steps[-1])
    weights = compute_cell_weights(basis, grid)[:, None]
    targets = np.transpose([x.cumulative(grid.steps, last_step) for x in _PROFILES])

    @functools.cache
    def get_residuals(start: int, end: int) -> np.ndarray:
        """Returns each profile's squared error between snapshots `start` and `end`."""
        cells = slice(*np.searchsorted(grid.segments, [start + 1, end + 1]))
        curves = compute_curves(basis.summaries[end], grid.steps[cells])
        frame = np.linalg.qr(weights[cells] * curves).Q
        weighted = weights[cells] * targets[cells]
        return np.sum((weighted - frame @ (frame.T @ weighted)) ** 2, axis=0)

    kept, pruned = list(range(-1, len(summaries))), []  # -1 is the start of the run
    for _ in range(is_candidate.sum() - (keep - 1)):
        total = sum(itertools.starmap(get_residuals, itertools.pairwise(kept)))
        new_totals = [
            total - get_residuals(a, b) - get_residuals(b, c) + get_residuals(a, c)
            for a, b, c in zip(kept, kept[1:], kept[2:], strict=False)
        ]
        costs = np.log(np.maximum(new_totals, np.finfo(float).tiny)).sum(axis=1)
        eligible = np.flatnonzero(is_candidate[kept[1:-1]])
        pruned.append(kept.pop(1 + eligible[costs[eligible].argmin()]))
    return pruned


def _postpone_last(summaries: list[SourceSummary], keep: int) -> list[SourceSummary]:
    """Moves the last step to at least half a planned gap after the previous step.

    Otherwise each of many frequent saves would make the previous one look redundant,
    and the last gap would grow without bound.
    """
    *older, last = summaries
    planned_gap = np.diff([0, *snapshot_steps(last.step, keep)])[-1]
    step = max(last.step, older[-1].step + int(planned_gap) // 2)
    return [*older, last._replace(step=step)]
