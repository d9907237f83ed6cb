"""Finds the linear combination of stored terms that is nearest to a target average.

A weighted sum of θ₀…θₜ is θₜ − Σⱼ C(j)·(θⱼ₊₁ − θⱼ), where C is the cumulative sum of
the weights. Params move like a random walk, so the squared distance between two
averages is Σⱼ σ²(j)·(C₁(j) − C₂(j))², with σ² the variance of a step.

Within a segment, every stored C is a combination of three curves (see `basis`). So each
segment reduces to three rows of the least-squares problem, whatever its length, and
`recurrence` solves that problem one source at a time.
"""

import bisect
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from emaopt.posthoc._solver import variance
from emaopt.posthoc._solver.basis import Basis, Grid
from emaopt.posthoc._solver.recurrence import RecurrentLeastSquares
from emaopt.posthoc._solver.summary import Term

# A cumulative weight below float32's rounding error does not change an average.
_NEGLIGIBLE_WEIGHT = 2.0**-24


class Fit(NamedTuple):
    """A linear combination of the stored terms.

    Attributes:
        coefficients: An array with the axes (source, `Term`). The bases' sum to 1.
        error: The expected distance from the target average, relative to the distance
            between that average and the last params. If the target is those params, it
            is 0 where the sources store them, and otherwise infinite.
    """

    coefficients: np.ndarray
    error: float


class Solver:
    """Fits averages at `step`, from the sources up to the first at or after `step`."""

    def __init__(self, basis: Basis, step: int) -> None:
        basis = Basis(basis.summaries[: bisect.bisect_left(basis.steps, step) + 1])
        self._grid = grid = Grid(basis, step)
        # The C of the params at `step`, which jumps from 0 to 1 there.
        self._params_curve = grid.steps >= step
        step_lengths = np.sqrt(variance.get_logged_displacements(basis, grid))
        self._path_lengths = grid.cell_sizes * step_lengths
        weights = variance.compute_cell_weights(basis, grid)
        self._frames, triangles = grid.factorize(weights)
        scales = np.sqrt(variance.estimate_segment_scales(basis, triangles))
        self._weights = weights * scales[grid.segments]
        triangles = [scale * x for scale, x in zip(scales, triangles, strict=True)]
        self._least_squares = RecurrentLeastSquares(basis, triangles)
        self._params_coefficients = _find_params_coefficients(basis, step)

    def fit(self, cumulative_fn: Callable[[np.ndarray], np.ndarray]) -> Fit:
        """Fits the average whose C at ascending steps j is `cumulative_fn(j)`."""
        target = cumulative_fn(self._grid.steps)
        difference = np.abs(target - self._params_curve)
        is_params = np.all(difference <= _NEGLIGIBLE_WEIGHT)
        if is_params and self._params_coefficients is not None:
            return Fit(self._params_coefficients, 0.0)

        projections, residual = [], 0.0
        segments = self._grid.split_by_segment(self._weights * target)
        for frame, segment in zip(self._frames, segments, strict=True):
            projections.append(frame.T @ segment)
            residual += _sum_squares(segment - frame @ projections[-1])
        coefficients, projected_residual = self._least_squares.solve(projections)
        residual += projected_residual
        if is_params:  # such as θ₀ or θ₁, which the averages at those steps equal
            is_exact = residual <= 1e-12 * np.min(self._weights, initial=1) ** 2
            return Fit(coefficients, 0.0 if is_exact else np.inf)
        return Fit(coefficients, self._compute_relative_error(difference, residual))

    def _compute_relative_error(self, difference: np.ndarray, residual: float) -> float:
        """Returns √`residual`, relative to the distance of the target from the params.

        `difference` is the absolute difference between their C.
        """
        squared_distance = _sum_squares(self._weights * difference)
        # With momentum the last few steps are far shorter than σ predicts, so bound the
        # distance by the length of the path.
        if bound := float(self._path_lengths @ difference) ** 2:
            squared_distance *= bound / (bound + squared_distance)
        return float(np.sqrt(residual / squared_distance))


def _find_params_coefficients(basis: Basis, step: int) -> np.ndarray | None:
    """Returns the coefficients of the params at `step`, if the last source has them."""
    last = basis.summaries[-1]
    terms = [Term.BASE, Term.PARAMS_DELTA] if basis.is_tracked else [Term.BASE]
    if last.step != step or max(terms) >= len(last.storage_errors):
        return None
    coefficients = np.zeros((len(basis.summaries), len(Term)))
    coefficients[-1, terms] = 1
    return coefficients


def _sum_squares(vector: np.ndarray) -> float:
    return float(vector @ vector)
