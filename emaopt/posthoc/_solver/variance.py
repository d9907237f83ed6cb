"""Estimates σ², the variance of a step of the params, over the course of a run.

Its relative size comes from the tracker's log or, without a log, from the trend of the
measured displacements. Those displacements also set its scale.
"""

import numpy as np

from emaopt.posthoc._solver.basis import (
    CURVES_IN_TERMS,
    Basis,
    Grid,
    compute_average_curves,
)
from emaopt.posthoc._solver.summary import Term

# Keeps steps with no measured displacement in the fit.
_MIN_RELATIVE_VARIANCE = 1e-14
# σ² ∝ (remaining steps)^exponent: 2 under a linear decay, and 4 under a cosine.
_DECAY_EXPONENTS = np.linspace(0, 6, 25)


def get_logged_displacements(basis: Basis, grid: Grid) -> np.ndarray:
    """Returns the squared displacement at each of `grid.steps`, or 0 without a log."""
    log = basis.summaries[-1].trajectory
    if not (log and log.block_starts):
        return np.zeros(len(grid.steps))
    blocks = np.searchsorted(log.block_starts, grid.steps, side="right") - 1
    return np.array(log.squared_displacements)[blocks.clip(0)]


def compute_cell_weights(basis: Basis, grid: Grid) -> np.ndarray:
    """Returns each cell's least-squares weight: the root of its relative variance."""
    return np.sqrt(grid.cell_sizes * _estimate_relative_variance(basis, grid))


def estimate_segment_scales(basis: Basis, triangles: list[np.ndarray]) -> np.ndarray:
    """Returns each segment's factor on σ² that matches the measured displacements.

    `triangles` is from `Grid.factorize`.
    """
    measured = np.array([x.squared_displacement for x in basis.summaries])
    if basis.is_tracked:
        expected = _predict_wide_deltas(basis, triangles)
    else:
        expected = np.array([0, *(np.sum(x**2) for x in triangles[1:])])
    is_measured = (expected > 0) & (measured > 0)
    if not is_measured.any():
        return np.ones(len(triangles))
    ratios = measured[is_measured] / expected[is_measured]
    return np.interp(range(len(triangles)), np.flatnonzero(is_measured), ratios)


def _predict_wide_deltas(basis: Basis, triangles: list[np.ndarray]) -> np.ndarray:
    """Returns the expected squared norm of each snapshot's `Term.WIDE_DELTA`."""
    # `rows` is the triangle of the averages' curves over all segments so far.
    rows, squared_norms = np.zeros((0, 2)), []
    for triangle, decay in zip(triangles, basis.compute_decays(), strict=True):
        rows = np.linalg.qr(np.vstack([rows, triangle[:, 1:]]), mode="r")
        squared_norms.append(np.sum((rows @ CURVES_IN_TERMS[1:, Term.WIDE_DELTA]) ** 2))
        rows = rows * decay[1:]
    return np.array(squared_norms)


def _estimate_relative_variance(basis: Basis, grid: Grid) -> np.ndarray:
    """Returns σ² at each of `grid.steps`, up to a slowly varying factor."""
    logged = get_logged_displacements(basis, grid)
    if logged.any():
        return np.maximum(logged / logged.max(), _MIN_RELATIVE_VARIANCE)
    if len(basis.summaries) < 2:
        return np.ones(len(grid.steps))
    previous_step, last_step = basis.steps[-2:]
    remaining_gaps = (last_step - grid.steps) / (last_step - previous_step)
    # Displacements decay more slowly than steps, since params oscillate around a
    # minimum. Too large an exponent is safe: the fit then favors the last params, or
    # its error exceeds `max_error`.
    exponent = _estimate_decay_exponent(basis, grid)
    if not basis.is_tracked:
        return np.minimum(remaining_gaps / 2, 1) ** (2 * exponent)
    exponent = min(1.5 * exponent, _DECAY_EXPONENTS[-1])
    # The averages are insensitive to a cooldown in the last segment, so assume one.
    return remaining_gaps ** np.where(remaining_gaps < 1, max(exponent, 2), exponent)


def _estimate_decay_exponent(basis: Basis, grid: Grid) -> float:
    """Returns the exponent that matches the last two measured displacements."""
    previous, last = basis.summaries[-2:]
    if not (previous.squared_displacement > 0 and last.squared_displacement > 0):
        return 0.0

    def compute_cell_factors(index: int) -> np.ndarray:
        """Returns each cell's factor on σ² in the displacement of source `index`."""
        if not basis.is_tracked:
            return grid.cell_sizes * (grid.segments == index)
        narrow, wide = compute_average_curves(basis.summaries[index], grid.steps)
        return grid.cell_sizes * (grid.segments <= index) * (wide - narrow) ** 2

    indices = range(len(basis.summaries))[-2:]
    factors = np.array([compute_cell_factors(index) for index in indices], float)
    remaining = 1 - grid.steps / last.step
    before, after = np.transpose([factors @ remaining**x for x in _DECAY_EXPONENTS])
    if not (before.all() and after.all()):
        return 0.0
    ratio = previous.squared_displacement / last.squared_displacement
    return float(np.interp(np.log(ratio), np.log(before / after), _DECAY_EXPONENTS))
