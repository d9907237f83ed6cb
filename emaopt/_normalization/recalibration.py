"""Accumulates the moments of each BatchNorm layer's input over a stream of batches."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from tqdm import tqdm

from emaopt._core.dtypes import get_compute_dtype
from emaopt._core.trees.paths import KeyPath, PyTree, format_path
from emaopt._normalization import batch_norm
from emaopt._normalization.batch_norm import BatchStatistics
from emaopt._statistics.moments import Moments, make_moments

type Step = Callable[[PyTree, Any], PyTree]  # (state, batch) -> state


class Accumulator(NamedTuple):
    """The recalibration state of one layer.

    Every leaf has the shape of the layer's statistics, so a `scan` or `vmap` over the
    statistics maps the accumulator in the same way.

    Attributes:
        moments: The pooled moments of the layer's input.
        unbiased: Whether the layer tracks the unbiased variance.
        has_run: Whether the layer has run on batch statistics, even of invalid batches.
    """

    moments: Moments
    unbiased: jax.Array
    has_run: jax.Array


def init_accumulator(mean: jax.Array) -> Accumulator:
    """Returns an empty accumulator for a layer whose running mean is `mean`."""
    zeros = jnp.zeros_like(mean, get_compute_dtype(mean))
    moments = make_moments(zeros.real, zeros, zeros.real)
    return Accumulator(moments, jnp.zeros_like(mean, bool), jnp.zeros_like(mean, bool))


def add_batch(accumulator: Accumulator, batch: Moments, unbiased: bool) -> Accumulator:
    """Merges `batch` into `accumulator`. Skips a non-finite one, as training does."""
    count = jnp.where(batch_norm.has_finite_moments(batch), batch.count, 0)
    flags = (jnp.full_like(accumulator.unbiased, flag) for flag in (unbiased, True))
    return Accumulator(accumulator.moments.merge(batch._replace(count=count)), *flags)


def run_batches(step: Step, state: PyTree, batches: Iterable, progress: bool) -> PyTree:
    """Runs `state = step(state, batch)` for each of `batches`, and returns `state`."""
    if hasattr(batches, "__array__"):
        raise TypeError(
            "batches is one array x, so each row would be used as a batch. Split it "
            "into batches, as in [x[i : i + 64] for i in range(0, len(x), 64)]. If its "
            "rows are batches already, pass list(x)."
        )
    is_empty = True
    with tqdm(batches, "Recalibrating", unit="batch", disable=not progress) as bar:
        for batch in bar:
            # Wait for the previous step only: it overlaps with loading `batch`, and
            # asynchronous dispatch cannot queue up batches in memory.
            state, is_empty = step(jax.block_until_ready(state), batch), False
    if is_empty:
        raise ValueError("batches is empty. If it is an iterator, it may be exhausted.")
    return state


def compute_pooled_statistics(
    accumulators: dict[KeyPath, Accumulator], running: dict[KeyPath, BatchStatistics]
) -> dict[KeyPath, BatchStatistics]:
    """Returns each layer's new statistics. A feature without values keeps `running`."""
    if not any(layer.moments.count.any() for layer in accumulators.values()):
        raise ValueError(
            "No BatchNorm layer computed batch statistics of a finite, unmasked value. "
            "Check batches, and that forward runs the model that it receives, with "
            "use_running_average=False."
        )
    pooled = {}
    for path, (moments, unbiased, _) in accumulators.items():
        if moments.count.any() and (moments.count <= moments.merges + 1).all():
            raise ValueError(
                f"The BatchNorm {format_path(path)} got one value per feature from "
                "every batch, which normalizes to 0. Pass batches, not single examples."
            )
        variance = batch_norm.compute_tracked_variance(moments, unbiased)
        mean = _select_statistic(moments.count, moments.mean, running[path].mean)
        variance = _select_statistic(moments.count, variance, running[path].var)
        pooled[path] = BatchStatistics(mean, variance)
    return pooled


def _select_statistic(count: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    """Returns `new` where `count` > 0, else `old`, in `old`'s dtype unless complex."""
    dtype = new.dtype if jnp.iscomplexobj(new) else jnp.result_type(old)
    return jnp.where(count > 0, new, old).astype(dtype)
