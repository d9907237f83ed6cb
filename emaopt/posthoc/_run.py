"""`Run`, which reconstructs any average from stored snapshots or checkpoints."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from etils import epath
from jax.typing import ArrayLike, DTypeLike
from tqdm import tqdm

from emaopt._checkpoints.export import check_output_path, export_weighted_sum
from emaopt._checkpoints.files import PathLike
from emaopt._checkpoints.merge import check_weights
from emaopt._checkpoints.source import Source
from emaopt._checkpoints.summation import get_accumulator_dtype
from emaopt._checkpoints.weighted_sum import WeightedSum
from emaopt._core.trees.paths import PyTree
from emaopt._core.validation import check_count, check_number, check_output_dtype
from emaopt.posthoc._solver.basis import Basis
from emaopt.posthoc._solver.solver import Fit, Solver
from emaopt.posthoc._solver.summary import SourceSummary, Term
from emaopt.posthoc._tuning import tune_mixture
from emaopt.profiles import Profile, check_profile, power_ema

MAX_ERROR = 0.8
_TUNED_WIDTHS = (0.01, 0.02, 0.04, 0.07, 0.11, 0.17, 0.25)


class Sweep(NamedTuple):
    """The result of `Run.sweep`.

    Attributes:
        best: The key with the best score.
        scores: The score of each key.
        errors: The `Run.error` of each key.
        params: The averaged params of `best`.
    """

    best: Any
    scores: dict[Any, float]
    errors: dict[Any, float]
    params: PyTree


class Run:
    """The snapshots of one training run. Get one from `load` or `from_checkpoints`.

    Every method that takes a profile also accepts an array: the weights of the params
    after 0, 1, …, `step` updates, which are divided by their sum. `step` defaults to
    that of the last snapshot. A step between two snapshots is less accurate.
    """

    def __init__(
        self, sources: dict[int, Source], summarize: Callable[[], list[SourceSummary]]
    ) -> None:
        self._steps, self._sources = list(sources), list(sources.values())
        # Lazy, since `summarize` may read a sample of every checkpoint.
        get_basis = functools.cache(lambda: Basis(summarize()))
        self._get_solver = functools.lru_cache(1)(lambda s: Solver(get_basis(), s))

    def __repr__(self) -> str:
        return f"Run(steps={self.steps})"

    @property
    def steps(self) -> list[int]:
        """The steps of the snapshots, in ascending order."""
        return list(self._steps)

    @property
    def nbytes(self) -> int:
        """The size of all stored arrays, uncompressed."""
        return sum(x.nbytes for s in self._sources for x in s.open().leaves.values())

    def error(self, profile: Profile | ArrayLike, *, step: int | None = None) -> float:
        """Returns the expected distance between `average` and the true average.

        The unit is the distance between that average and the last params: 0 is exact,
        and 1 is no better than not averaging. For snapshots it reads no array. For
        plain checkpoints, the first call reads a sample to estimate the step sizes.

        A profile that equals the last params, such as `ema(0.0)`, gives them as they
        are stored, with the error 0. If they are not stored, its error is infinite.
        """
        return self._fit(profile, step).error

    def coefficients(
        self, profile: Profile | ArrayLike, *, step: int | None = None
    ) -> dict[int, float]:
        """Returns the weight of each step's checkpoint or snapshot in `average`.

        They sum to 1. A snapshot stores several trees, and gets their total weight.

        Examples:
            >>> from emaopt import posthoc, profiles
            >>> run = posthoc.from_checkpoints({0: 0.0, 5: 5.0, 10: 10.0})
            >>> {k: round(x, 2) for k, x in run.coefficients(profiles.polyak()).items()}
            {0: 0.2, 5: 0.5, 10: 0.3}
        """
        bases = self._fit(profile, step).coefficients[:, Term.BASE].tolist()
        return dict(zip(self._steps, bases, strict=False))

    def average(
        self,
        profile: Profile | ArrayLike,
        *,
        step: int | None = None,
        like: PyTree = None,
        dtype: DTypeLike | None = None,
        max_error: float = MAX_ERROR,
    ) -> PyTree:
        """Returns the average that `profile` would have computed during training.

        Args:
            profile: A profile from `emaopt.profiles`, or an array of weights.
            step: The step at which to evaluate the average.
            like: Params, or their `jax.ShapeDtypeStruct`s, whose structure, dtypes and
                sharding the result takes. Without it, files give plain containers.
            dtype: The dtype of the real float leaves, if not that of the params.
            max_error: The largest `error` to accept; `math.inf` accepts any.

        Raises:
            ValueError: If the snapshots cannot support the profile, or one is corrupt
                or contains diverged params.
        """
        fit = _check_error(self._fit(profile, step), "this profile", max_error)
        return self._make_sum([fit], like, dtype).compute_results()(0)

    def export(
        self,
        profile: Profile | ArrayLike,
        path: PathLike,
        *,
        step: int | None = None,
        dtype: DTypeLike | None = None,
        max_error: float = MAX_ERROR,
        progress: bool = False,
    ) -> epath.Path:
        """Writes `average` to disk, without holding all of it in memory.

        The output has the format of the run's checkpoints; snapshots give an Orbax
        checkpoint. It is written atomically, and never overwrites an existing path.

        Args:
            profile: A profile from `emaopt.profiles`, or an array of weights.
            path: The output path. The suffix `.safetensors` selects that format.
            step: The step at which to evaluate the average.
            dtype: The dtype of the real float leaves, if not that of the params.
            max_error: The largest `error` to accept.
            progress: Whether to show a progress bar.

        Returns:
            The absolute path.
        """
        check_output_path(path)  # before the fit, which may read every checkpoint
        fit = _check_error(self._fit(profile, step), "this profile", max_error)
        weighted_sum = self._make_sum([fit], None, dtype)
        return export_weighted_sum(weighted_sum, path, progress=progress)

    def tune(
        self,
        loss_fn: Callable[[PyTree, Any], ArrayLike],
        batches: Iterable[Any],
        *,
        step: int | None = None,
        like: PyTree = None,
    ) -> PyTree:
        """Learns the average that has the lowest loss on some validation data.

        It starts from the best of seven `power_ema` averages, and fits each leaf's
        coefficients of the other six with 150 steps of Adam. Every fourth batch is held
        out, and on those the result is never worse than the starting point. It needs
        device memory for four copies of the params, plus the gradient of `loss_fn`.

        Args:
            loss_fn: `loss_fn(params, batch)` returns a scalar. It is jitted and
                differentiated.
            batches: At least two batches that were not used in training. Only the first
                200 are consumed, so the iterator may be infinite.
            step: The step at which to evaluate the averages.
            like: Params whose structure, dtypes and sharding `loss_fn` needs.

        Returns:
            The params.
        """
        fits = [self._fit(power_ema(width), step) for width in _TUNED_WIDTHS]
        return tune_mixture(self._make_sum(fits, like, None), loss_fn, batches)

    def sweep(
        self,
        profiles: Mapping[Hashable, Profile | ArrayLike],
        score_fn: Callable[[PyTree], ArrayLike],
        *,
        maximize: bool = False,
        step: int | None = None,
        like: PyTree = None,
        dtype: DTypeLike | None = None,
        max_error: float = MAX_ERROR,
        memory_budget: float = 4e9,
        progress: bool = True,
    ) -> Sweep:
        """Scores the average of each profile, and keeps the best.

        Args:
            profiles: The candidates, under any keys.
            score_fn: Returns a number for params, such as their validation loss. A
                candidate that scores NaN is never the best.
            maximize: Whether higher scores are better.
            step: The step at which to evaluate the averages.
            like: Params whose structure, dtypes and sharding `score_fn` needs.
            dtype: The dtype of the real float leaves, if not that of the params.
            max_error: The largest `error` to accept. All candidates are checked before
                any is computed.
            memory_budget: The bytes of host memory for candidates that are computed
                in one pass over the snapshots. Each pass computes at least one.
            progress: Whether to show a progress bar.
        """
        if not (isinstance(profiles, Mapping) and profiles):
            raise TypeError(
                "profiles must be a dict of at least one profile, as in "
                f"{{0.1: emaopt.profiles.power_ema(0.1)}}, got {profiles!r:.80}."
            )
        fits = {
            key: _check_error(self._fit(profile, step), f"profiles[{key!r}]", max_error)
            for key, profile in profiles.items()
        }
        budget = check_number("memory_budget", memory_budget, 0)
        batch_size = max(int(budget // _get_result_nbytes(self._sources[-1])), 1)
        sign = -1 if maximize else 1
        scores: dict[Hashable, float] = {}
        best_key, best_params = None, None
        with tqdm(desc="Sweeping", total=len(fits), disable=not progress) as bar:
            for keys in itertools.batched(fits, batch_size):
                batch = [fits[key] for key in keys]
                get_average = self._make_sum(batch, like, dtype).compute_results()
                for index, key in enumerate(keys):
                    params = get_average(index)
                    score = scores[key] = _check_score(score_fn(params), key)
                    is_first = best_params is None and not math.isnan(score)
                    if is_first or sign * score < sign * scores.get(best_key, math.nan):
                        best_key, best_params = key, params
                    del params  # before the next candidate is allocated
                    bar.update()
                del get_average
        if best_params is None:
            raise ValueError(f"score_fn returned NaN for every one of {list(fits)}.")
        errors = {key: fit.error for key, fit in fits.items()}
        return Sweep(best_key, scores, errors, best_params)

    def _fit(self, profile: Profile | ArrayLike, step: int | None) -> Fit:
        last_step = self._steps[-1]
        step = last_step if step is None else int(check_count("step", step, 0))
        if step > last_step:
            raise ValueError(f"step {step} is past the last snapshot, at {last_step}.")
        if isinstance(profile, list | np.ndarray | jax.Array) or type(profile) is tuple:
            weights = check_weights(profile, step + 1, f"each of θ₀…θₜ at step {step}")
            cumulative = np.append(np.cumsum(weights[:-1]) / weights.sum(), 1)
            return self._get_solver(step).fit(lambda j: cumulative[np.minimum(j, step)])
        checked = check_profile(profile)
        return self._get_solver(step).fit(lambda j: checked.cumulative(j, step))

    def _make_sum(self, fits: list[Fit], like: PyTree, dtype: Any) -> WeightedSum:
        coefficients = np.stack([fit.coefficients for fit in fits])
        sources = self._sources[: coefficients.shape[1]]
        return WeightedSum(sources, coefficients, like, check_output_dtype(dtype))


def _check_error(fit: Fit, name: str, max_error: float) -> Fit:
    """Returns `fit`, or raises if its error exceeds `max_error`."""
    if fit.error <= check_number("max_error", max_error, 0, math.inf, ends="[]"):
        return fit
    if fit.error == math.inf:
        raise ValueError(
            f"The snapshots cannot support {name}: it equals the raw params, and no "
            "snapshot stores those at this step. Choose a wider window, or the step of "
            "a snapshot that stores them. Snapshots of format 1, or saved with an "
            "explicit dtype, store only averages."
        )
    raise ValueError(
        f"The snapshots cannot support {name}: its expected error is "
        f"{fit.error:.2g}, where 1 is no better than not averaging. Its window is "
        "too short for the gaps between snapshots, or their dtype is too coarse "
        "for the change in the params. Choose a wider window or a snapshot's step, "
        f"or increase max_error from {max_error:g}."
    )


def _get_result_nbytes(source: Source) -> int:
    """Returns the bytes of host memory that one average needs, and at least 1."""
    leaves = source.open().leaves.values()
    sizes = [(math.prod(x.shape), get_accumulator_dtype(x.dtype)) for x in leaves]
    return sum(size * dtype.itemsize for size, dtype in sizes) or 1


def _check_score(score: Any, key: Hashable) -> float:
    try:
        return float(score)
    except (TypeError, ValueError):
        message = f"score_fn must return one number, got {score!r:.80} for {key!r}."
        raise TypeError(message) from None
