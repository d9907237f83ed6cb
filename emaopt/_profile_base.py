"""The `Profile` base class, and the host-side computation of a profile's weights.

To add a profile, write a factory in `profiles.py` that checks its arguments, and a
subclass with `@register_profile`, `_compute_terms` and `_get_repr_parts`. It may also
override `_sum_raw_weights` with a closed form.

Here k counts the steps after `start`, and a *raw weight* is a step's weight in the
average before normalization.
"""

import abc
import dataclasses
from typing import Any, dataclass_transform

import jax
import numpy as np

from emaopt._core.validation import Count, check_count, is_traced

_CHUNK_STEPS = 2**18


@dataclass_transform(frozen_default=True)
def register_profile[T](cls: type[T]) -> type[T]:
    """Makes the `Profile` subclass `cls` a frozen dataclass and a pytree."""
    dataclass = dataclasses.dataclass(frozen=True, repr=False)(cls)
    return jax.tree_util.register_dataclass(dataclass)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Profile(abc.ABC):
    """The weights of θ₀, θ₁, … in an average. `emaopt.profiles` has the factories.

    Attributes:
        start: The step after which averaging begins.
    """

    start: Count

    def weights(self, t: int, *, every: int = 1) -> np.ndarray:
        """Returns the float64 weights of θ₀…θₜ in the average after `t` updates.

        Args:
            t: The number of updates.
            every: The number of steps between updates of the average.

        Examples:
            >>> from emaopt.profiles import polyak
            >>> polyak().weights(4)
            array([0.  , 0.25, 0.25, 0.25, 0.25])
            >>> polyak().weights(4, every=2)
            array([0.  , 0.25, 0.25, 0.  , 0.5 ])
        """
        k = np.arange(int(check_count("t", t, 0)) + 1) - self.start
        phase = k % self.get_update_period(every)
        raw_weights, _ = self._compute_raw_weights(k, phase)
        if not raw_weights.any():
            raw_weights[-1] = 1  # no sample yet: the average is the current params

        # A skipped step's weight moves to the next θ that is sampled, or else to θₜ.
        is_sampled = phase == 0
        is_sampled[np.flatnonzero(raw_weights)[0]] = is_sampled[-1] = True
        sampled = np.flatnonzero(is_sampled)
        weights = np.zeros_like(raw_weights)
        weights[sampled] = np.add.reduceat(raw_weights, np.append(0, sampled[:-1] + 1))
        return weights / weights.sum()

    def cumulative(self, steps: np.ndarray, t: int) -> np.ndarray:
        """Returns `weights(t).cumsum()[steps]`, without an array of length `t`.

        Args:
            steps: Steps in ascending order. The result is 1 for a step after `t`.
            t: The number of updates.

        Examples:
            >>> from emaopt.profiles import polyak
            >>> polyak().cumulative(np.array([10**8, 10**9]), 10**9)
            array([0.1, 1. ])
        """
        last_k = int(t - self.start)
        k = np.append(np.minimum(steps, t), t) - self.start
        sums = np.where(k < 0, 0, self._sum_raw_weights(k.clip(0), max(last_k, 1)))
        if last_k <= 0 or not sums[-1]:
            return (steps >= t).astype(float)  # no sample yet, as in `weights`
        return sums[:-1] / sums[-1]

    def compute_step_terms(
        self, k: Any, phase: Any, dtype: np.dtype
    ) -> tuple[Any, Any]:
        """Returns the rate and the sample weight of the `k`-th step after `start`.

        Let `mean` be the running mean whose lerp weight is each step's rate. The
        average is `mean(sample_weight * θ) / mean(sample_weight)`, and the divisor is
        the total weight. Debiasing, for example, is a sample weight of 0 for θ₀.
        """
        xp = k.__array_namespace__()
        rate, sample_weight = self._compute_terms(xp.maximum(k, 1), phase, dtype)
        sample_weight = xp.where(k > 0, sample_weight, self.get_initial_sample_weight())
        return xp.where(k > 0, rate, 1).astype(dtype), sample_weight.astype(dtype)

    def get_initial_sample_weight(self) -> float:
        """Returns 1 if θ₀ is a sample, and otherwise 0."""
        return 0.0

    def has_unchecked_arguments(self) -> bool:
        """Returns whether a field is a function or a tracer, whose range is unknown."""
        fields = jax.tree.leaves(self, is_leaf=callable)
        return any(callable(field) or is_traced(field) for field in fields)

    def get_update_period(self, every: Count = 1) -> Count:
        """Checks `every`, and returns the steps between updates of the average."""
        return check_count("every", every, 1)

    def _compute_raw_weights(
        self, k: np.ndarray, phase: np.ndarray
    ) -> tuple[np.ndarray, float]:
        """Returns the raw weights of the consecutive steps `k`, as of the last one.

        The second result is the factor by which they decay the earlier steps' weights.
        """
        with np.errstate(divide="ignore"):
            rate, weight = self.compute_step_terms(k, phase, np.dtype(np.float64))
            # Multiply in log space, because `1 - rate` would round a small rate away.
            retained = np.exp(np.cumsum(np.log1p(-rate[::-1])))[::-1]
        return weight * rate * np.append(retained[1:], 1), retained[0]

    def _sum_raw_weights(self, k: np.ndarray, last_k: int) -> np.ndarray:
        """Returns the sum of the raw weights up to each of `k`, as of step `last_k`.

        This iterates over all steps in chunks. Override it with a closed form, if any.
        """
        result, total = np.zeros(len(k)), 0.0
        for first_k in range(0, last_k + 1, _CHUNK_STEPS):
            chunk = np.arange(first_k, min(first_k + _CHUNK_STEPS, last_k + 1))
            phase = chunk % self.get_update_period()
            raw_weights, retained = self._compute_raw_weights(chunk, phase)
            sums = total * retained + raw_weights.cumsum()
            begin, end = np.searchsorted(k, [first_k, first_k + len(chunk)])
            result[:begin] *= retained
            result[begin:end], total = sums[k[begin:end] - first_k], sums[-1]
        return result

    @abc.abstractmethod
    def _compute_terms(self, k: Any, phase: Any, dtype: np.dtype) -> tuple[Any, Any]:
        """Implements `compute_step_terms` for `k` ≥ 1, in the array namespace of `k`.

        `phase` is `k` modulo `get_update_period()`.
        """

    @abc.abstractmethod
    def _get_repr_parts(self) -> list[str]:
        """Returns the factory's name, then its formatted arguments except `start`."""

    def __repr__(self) -> str:
        name, *arguments = self._get_repr_parts()
        if is_traced(self.start) or self.start != 0:
            arguments.append(f"start={self.start}")
        return f"{name}({', '.join(arguments)})"
