"""Solves the least-squares problem in time and memory linear in the number of sources.

The *state* of a segment is the coefficient of each of its three curves in the fitted C.
It depends only on the next segment's state and the coefficients of the source between:

    state[i] = decays[i] * state[i + 1] + CURVES_IN_TERMS @ coefficients[i]

After the last source C is 1, and the bases sum to 1 if the first segment's constant is
0. Each row of the problem involves one state or one source's coefficients, so
orthogonal transformations can eliminate the sources one by one, oldest first, as in a
square-root information filter. Back substitution then runs from the last source.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from emaopt.posthoc._solver.basis import CURVES_IN_TERMS, Basis, compute_rounding_rows
from emaopt.posthoc._solver.summary import SourceSummary, Term

# Singular values below this fraction of the whole problem's norm count as 0. A cutoff
# relative to each segment would allow coefficients that amplify rounding errors.
_RANK_TOLERANCE = 1e-10
_CONSTANT_STATE = np.array([1.0, 0.0, 0.0])


class _Elimination(NamedTuple):
    """The linear maps that eliminate one source.

    Its *right side* is what the previous source passes on, then its own segment's.

    Attributes:
        pseudoinverse: Maps the right side to its part of the source's coefficients.
        feedback: Maps the next segment's state to the other part.
        projection: Maps the right side to what the source passes on.
        remaining_rows: The rows that it passes on, which apply to the next state.
    """

    pseudoinverse: np.ndarray
    feedback: np.ndarray
    projection: np.ndarray
    remaining_rows: np.ndarray


class RecurrentLeastSquares:
    """Minimizes Σᵢ ‖triangles[i] @ state[i] − right_sides[i]‖² plus rounding errors."""

    def __init__(self, basis: Basis, triangles: Sequence[np.ndarray]) -> None:
        self._triangles, self._decays = triangles, basis.compute_decays()
        self._rounding_rows = list(map(compute_rounding_rows, basis.summaries))
        cutoff = _RANK_TOLERANCE * float(np.linalg.norm(np.vstack(triangles)))
        self._eliminations: list[_Elimination] = []
        rows = np.zeros((0, len(_CONSTANT_STATE)))
        for index, summary in enumerate(basis.summaries):
            rows = np.vstack([rows, triangles[index]])
            self._eliminations.append(self._eliminate(index, summary, rows, cutoff))
            rows = self._eliminations[-1].remaining_rows

    def solve(self, right_sides: Sequence[np.ndarray]) -> tuple[np.ndarray, float]:
        """Returns the coefficients, with the axes (source, `Term`), and the minimum."""
        coefficients, right_side = np.zeros((len(right_sides), len(Term))), np.zeros(0)
        for index, elimination in enumerate(self._eliminations):
            right_side = np.concatenate([right_side, right_sides[index]])
            coefficients[index] = elimination.pseudoinverse @ right_side
            right_side = elimination.projection @ right_side

        state, residuals = _CONSTANT_STATE, []
        for index in reversed(range(len(coefficients))):
            coefficients[index] += self._eliminations[index].feedback @ state
            state = self._decays[index] * state + CURVES_IN_TERMS @ coefficients[index]
            residuals.append(self._triangles[index] @ state - right_sides[index])
            residuals.append(self._rounding_rows[index] @ coefficients[index])
        return coefficients, float(np.sum(np.concatenate(residuals) ** 2))

    def _eliminate(
        self, index: int, summary: SourceSummary, rows: np.ndarray, cutoff: float
    ) -> _Elimination:
        """Eliminates source `index` from `rows`, which apply to its segment's state."""
        rounding_rows = self._rounding_rows[index]
        term_columns = np.vstack([rows @ CURVES_IN_TERMS, rounding_rows])
        state_columns = np.vstack([rows * self._decays[index], 0 * rounding_rows])
        is_free = np.arange(len(Term)) < len(summary.storage_errors)
        feedback = np.zeros((len(Term), len(_CONSTANT_STATE)))
        if index == 0:  # the first base equals the next segment's constant
            is_free[Term.BASE], feedback[Term.BASE] = False, _CONSTANT_STATE
            state_columns += term_columns @ feedback

        left, singular_values, right = np.linalg.svd(term_columns[:, is_free])
        rank = np.count_nonzero(singular_values > cutoff)
        pseudoinverse = np.zeros(term_columns.T.shape)
        scaled_right = right[:rank].T / singular_values[:rank]
        pseudoinverse[is_free] = scaled_right @ left[:, :rank].T
        complement = left[:, rank:]
        frame, remaining_rows = np.linalg.qr(complement.T @ state_columns)
        # The right side of `rounding_rows` is 0, so omit their columns.
        return _Elimination(
            pseudoinverse=pseudoinverse[:, : len(rows)],
            feedback=feedback - pseudoinverse @ state_columns,
            projection=(complement @ frame).T[:, : len(rows)],
            remaining_rows=remaining_rows,
        )
