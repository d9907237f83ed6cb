"""The stored terms of a run, each as a known weighted sum of θ₀, θ₁, …

C(j) is the cumulative weight that such a sum assigns to θ₀…θⱼ. A *segment* is the range
of steps from one source to the next. Within a segment, the C of every term is a linear
combination of three *curves*: the constant 1, and the C of the narrow and of the wide
average at the segment's end.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from emaopt.posthoc._solver.summary import SourceSummary, Term
from emaopt.posthoc._tracker.transform import WIDTHS
from emaopt.profiles import power_ema

type _Arrays = list[np.ndarray]

_CELLS_PER_SEGMENT = 512
# The coefficients of the narrow and of the wide average in each `Term`: the base is the
# narrow average, and both deltas subtract it.
_AVERAGES_IN_TERMS = np.array([[1, -1, -1], [0, 1, 0]])
# The change in the coefficient of each curve, from the segment after a source to the
# segment before it, per unit of each `Term`.
CURVES_IN_TERMS = np.vstack([[-1, 0, 0], _AVERAGES_IN_TERMS])


class Basis(NamedTuple):
    """The summaries of a run's snapshots or checkpoints, oldest first."""

    summaries: Sequence[SourceSummary]

    @property
    def steps(self) -> list[int]:
        return [summary.step for summary in self.summaries]

    @property
    def is_tracked(self) -> bool:
        return self.summaries[-1].every is not None

    def compute_decays(self) -> np.ndarray:
        """Returns the factors that convert the next segment's curves to each segment's.

        The axes are (segment, curve). An earlier average has the weights of a later
        one, truncated and normalized, so its curve is a multiple of the later one's.
        """
        steps = self.steps
        totals = [power_ema(w).cumulative(np.array(steps), steps[-1]) for w in WIDTHS]
        decays = np.ones((len(steps), len(CURVES_IN_TERMS)))
        decays[:-1, 1:] = np.transpose([x[:-1] / x[1:] for x in totals])
        return decays


class Grid:
    """A sample of the steps, so that the solver's cost is independent of their number.

    Cells are single steps in a short segment, and just before `target_step`, where a
    short window has its weight.

    Attributes:
        steps: One step from each cell.
        cell_sizes: The number of steps in each cell.
        segments: The index of each cell's segment.
    """

    def __init__(self, basis: Basis, target_step: int) -> None:
        self._basis, self._ends = basis, np.array(basis.steps)
        starts = np.append(0, self._ends[:-1])
        uniform = np.linspace(starts, self._ends, _CELLS_PER_SEGMENT + 1).ravel()
        ages = np.geomspace(1, max(target_step, 1), 2 * _CELLS_PER_SEGMENT)
        edges = np.concatenate([uniform, target_step - ages, ages - 1, [target_step]])
        edges = np.unique(np.rint(edges).clip(0).astype(np.int64))
        self.cell_sizes = np.diff(edges)
        # Cell midpoints could all have the same phase of `swa` or of `every`.
        offsets = np.arange(len(self.cell_sizes)) * (np.sqrt(5) - 1) / 2 % 1
        self.steps = edges[:-1] + (offsets * self.cell_sizes).astype(np.int64)
        self.segments = np.searchsorted(self._ends, self.steps, side="right")

    def split_by_segment(self, values: np.ndarray) -> _Arrays:
        """Splits `values`, which has one element per cell."""
        return np.split(values, np.searchsorted(self.steps, self._ends[:-1]))

    def factorize(self, weights: np.ndarray) -> tuple[_Arrays, _Arrays]:
        """Returns the QR factors of `weights` times the curves, for each segment.

        Returns:
            The orthonormal frames, with the axes (cell, row), and the triangles, with
            the axes (row, curve). A curve that a source lacks has a column of zeros.
        """
        frames, triangles = [], []
        segments = map(self.split_by_segment, (self.steps, weights[:, None]))
        for summary, steps, column in zip(
            self._basis.summaries, *segments, strict=True
        ):
            frame, triangle = np.linalg.qr(column * compute_curves(summary, steps))
            frames.append(frame)
            triangles.append(triangle @ np.eye(triangle.shape[1], len(CURVES_IN_TERMS)))
        return frames, triangles


def compute_rounding_rows(summary: SourceSummary) -> np.ndarray:
    """Returns the size of each independent rounding error, with axes (error, term)."""
    identity = np.eye(len(summary.storage_errors), len(Term))
    storage = np.sqrt(summary.storage_errors)[:, None] * identity
    errors = np.vstack([storage, np.sqrt(summary.tracker_error) * _AVERAGES_IN_TERMS])
    return errors[errors.any(axis=1)]


def compute_curves(summary: SourceSummary, steps: np.ndarray) -> np.ndarray:
    """Returns the curves of the segment that ends at `summary`, as columns.

    A plain checkpoint has only the constant curve.
    """
    averages = compute_average_curves(summary, steps) if summary.every else []
    return np.stack([np.ones(len(steps)), *averages], axis=1)


def compute_average_curves(summary: SourceSummary, steps: np.ndarray) -> _Arrays:
    """Returns the C of a snapshot's narrow and wide averages at earlier `steps`."""
    # With every > 1, the weight of a skipped step goes to the next sampled step.
    sampled = np.maximum(steps - steps % (summary.every or 1), np.minimum(steps, 1))
    return [power_ema(width).cumulative(sampled, summary.step) for width in WIDTHS]
