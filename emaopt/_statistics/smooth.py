"""The running average at every index of a series.

A short series is one `lax.scan`. That uses one SIMD lane of one core, so a long series
is split into blocks that are scanned in parallel, which is several times as fast. A
series that is not traced is also processed in chunks of whole blocks, to stay in cache.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.typing import ArrayLike
from numpy.lib.array_utils import normalize_axis_index

from emaopt._averaging.clock import check_profile_stayed_valid, compute_lerp_weight
from emaopt._core import stochastic_rounding as rounding
from emaopt._core.dtypes import get_compute_dtype
from emaopt._core.host_data import Array, call_with_x64, convert_to_numeric
from emaopt._core.lerp import lerp
from emaopt._core.stochastic_rounding import RoundingNoise
from emaopt._core.validation import is_traced
from emaopt.profiles import Profile, convert_to_profile

# The lengths from which blocks are 1.5 times as fast as one scan on a CPU: for a single
# series, and for a batch of several.
_MIN_LENGTH_SINGLE, _MIN_LENGTH_BATCHED = 100_000, 500
_CHUNK_SIZE = 500_000  # values; a chunk's temporaries fit in a CPU's cache
_BLOCK_LENGTH = 50  # steps; too few for rounding errors to accumulate without noise


class _Segment(NamedTuple):
    """The summary of a range of consecutive entries of each series.

    Attributes:
        step: The number of entries from the series' start to the segment's end,
            excluding gaps.
        decay: The product of its steps' decays: the factor on all earlier weight.
        rate: `1 - decay`. Both are stored, since only the smaller one is precise.
        total_weight: The total weight of its entries.
        mean: The weighted mean of its entries.
    """

    step: jax.Array
    decay: jax.Array
    rate: jax.Array
    total_weight: jax.Array
    mean: jax.Array


def smooth(
    series: Any,
    profile_or_decay: Profile | optax.ScalarOrSchedule,
    *,
    axis: int = 0,
    initial: ArrayLike = 0.0,
) -> Array:
    """Computes the running average at every index of a series, such as a loss curve.

    A NaN or infinite entry is a gap: it changes neither the average nor its step count,
    as in pandas with `ignore_na=True`. There is no average before the first entry, so
    leading gaps stay NaN unless the profile starts from `initial`.

    Args:
        series: An array or a list. Its first entry along `axis` is θ₁.
        profile_or_decay: A profile, or the decay of a debiased `profiles.ema`.
        axis: The time axis. Each index of the other axes is an independent series.
        initial: θ₀, a number or one for each series. Its weight is 0 unless the profile
            has `init="initial_params"`.

    Returns:
        An array of the same shape, in at least float32. For float64, int32 or int64
        data, a list of numbers included, it is float64: a NumPy array, unless JAX's x64
        flag is on.

    Examples:
        >>> import emaopt
        >>> print(emaopt.smooth([1, 2, float("nan"), 6], emaopt.profiles.polyak()))
        [1.  1.5 1.5 3. ]
    """
    profile = convert_to_profile(profile_or_decay)
    series = convert_to_numeric("series", series)
    axis = normalize_axis_index(axis, series.ndim)
    batch_shape = series.shape[:axis] + series.shape[axis + 1 :]
    initial = convert_to_numeric("initial", initial)
    if initial.shape not in ((), batch_shape):
        raise ValueError(
            f"initial must be a number or have the shape {batch_shape} of series "
            f"without its axis {axis}, got the shape {initial.shape}."
        )
    initial = np.zeros(batch_shape, np.float32) + initial
    if profile.has_unchecked_arguments():  # a schedule may close over a traced value
        first_step = jnp.ones((), jnp.int32)
        terms = profile.compute_step_terms(first_step, 0, np.dtype(np.float32))
        if any(map(is_traced, terms)):
            return _smooth_series(series, profile, initial, axis)
    return call_with_x64(_smooth_series, series, profile, initial, axis)


def _smooth_series(series: Array, profile: Profile, initial: Array, axis: int) -> Array:
    """Smooths `series` along `axis`, in chunks if it is long and not traced."""
    prefix = _init_prefix(series, profile, initial)
    blocks_per_chunk = max(_CHUNK_SIZE // _BLOCK_LENGTH // max(initial.size, 1), 1)
    chunk_length = blocks_per_chunk * _BLOCK_LENGTH
    if is_traced(series) or series.shape[axis] <= chunk_length:
        output, prefix = _smooth_chunk(series, profile, prefix, axis)
    else:
        output = jnp.zeros_like(series, get_compute_dtype(series))
        for i in range(0, series.shape[axis], chunk_length):
            chunk = series[*[slice(None)] * axis, i : i + chunk_length]
            output, prefix = _smooth_chunk_into(output, i, chunk, profile, prefix, axis)
    check_profile_stayed_valid(prefix.total_weight)
    return output


def _init_prefix(series: Any, profile: Profile, initial: Any) -> _Segment:
    """Returns the segment before the first entry of `series`, with mean `initial`."""
    dtype = get_compute_dtype(series)
    # Without gaps all series are at the same step, so they can use a single counter.
    is_host_batch = initial.size > 1 and isinstance(series, np.ndarray)
    has_single_counter = is_host_batch and np.isfinite(series).all()
    shape = [1] * initial.ndim if has_single_counter else initial.shape
    zeros: Any = np.zeros(shape, jnp.finfo(dtype).dtype)
    step, mean = zeros.astype(np.int32), initial.astype(dtype)
    total_weight = zeros + profile.get_initial_sample_weight()
    return _Segment(step, zeros + 1, zeros, total_weight, mean)


@functools.partial(jax.jit, static_argnames="axis", donate_argnames="output")
def _smooth_chunk_into(
    output: jax.Array,
    start: int,
    chunk: jax.Array,
    profile: Profile,
    prefix: _Segment,
    axis: int,
) -> tuple[jax.Array, _Segment]:
    """Calls `_smooth_chunk`, and writes its averages to `output` at index `start`."""
    averages, prefix = _smooth_chunk(chunk, profile, prefix, axis)
    return lax.dynamic_update_slice_in_dim(output, averages, start, axis), prefix


@functools.partial(jax.jit, static_argnames="axis")
def _smooth_chunk(
    chunk: jax.Array, profile: Profile, prefix: _Segment, axis: int
) -> tuple[jax.Array, _Segment]:
    """Returns the averages at `chunk`'s entries, and `prefix` extended by `chunk`."""
    chunk = jnp.moveaxis(chunk.astype(get_compute_dtype(chunk)), axis, 0)
    min_length = _MIN_LENGTH_SINGLE if prefix.mean.size == 1 else _MIN_LENGTH_BATCHED
    if len(chunk) < min_length:
        append_entry = functools.partial(_append_entry, profile)
        noise = _generate_scan_noise(prefix, len(chunk), 1)
        prefix, averages = lax.scan(append_entry, prefix, (chunk, noise))
    else:
        prefix, averages = _scan_in_blocks(profile, prefix, chunk)
    return jnp.moveaxis(averages, 0, axis), prefix


def _scan_in_blocks(
    profile: Profile, prefix: _Segment, chunk: jax.Array
) -> tuple[_Segment, jax.Array]:
    """Scans `chunk` along axis 0 in parallel blocks, starting from `prefix`.

    The first scan summarizes each block independently. The second combines those
    summaries into each block's prefix. The third scans each block from its prefix.
    """
    padding = [(0, -len(chunk) % _BLOCK_LENGTH)] + [(0, 0)] * prefix.mean.ndim
    padded = jnp.pad(chunk, padding, constant_values=jnp.nan)
    shape = len(padded) // _BLOCK_LENGTH, _BLOCK_LENGTH, *prefix.mean.shape
    blocks = padded.reshape(shape).swapaxes(0, 1)
    append_entry = functools.partial(_append_entry, profile)

    entry_counts = _is_entry(blocks, prefix).sum(axis=0, dtype=jnp.int32)
    zeros = jnp.zeros_like(entry_counts, prefix.total_weight.dtype)
    start_steps = prefix.step[None] + jnp.cumsum(entry_counts, axis=0) - entry_counts
    empty = _Segment(start_steps, zeros + 1, zeros, zeros, jnp.zeros_like(blocks[0]))
    summaries, _ = lax.scan(append_entry, empty, (blocks, None))
    noise = _generate_scan_noise(prefix, len(entry_counts), _BLOCK_LENGTH)
    prefix, block_prefixes = lax.scan(_append_block, prefix, (summaries, noise))
    _, averages = lax.scan(append_entry, block_prefixes, (blocks, None))
    return prefix, averages.swapaxes(0, 1).reshape(padded.shape)[: len(chunk)]


def _generate_scan_noise(prefix: _Segment, length: int, stride: int) -> RoundingNoise:
    """Generates noise for `length` lerps after `prefix`, each over `stride` steps."""
    # Rounding errors cancel only if the noise indices are consecutive.
    first_index = prefix.step.max(initial=0) // stride
    return rounding.generate_rounding_noise(first_index + jnp.arange(length))


def _append_entry(
    profile: Profile, old: _Segment, inputs: tuple[jax.Array, RoundingNoise | None]
) -> tuple[_Segment, jax.Array]:
    """Returns `old` extended by the value in `inputs`, and the average after it."""
    value, noise = inputs
    is_entry = _is_entry(value, old)
    k = old.step + 1 - profile.start
    phase = k % profile.get_update_period()
    rate, sample_weight = profile.compute_step_terms(k, phase, old.total_weight.dtype)
    total, weight = compute_lerp_weight(old.total_weight, rate, sample_weight, noise)
    # The result at a gap is discarded, but its NaN would still reach derivatives.
    mean = lerp(old.mean, jnp.where(is_entry, value, 0), weight, noise)
    new_decay, new_rate = old.decay * (1 - rate), old.rate + old.decay * rate
    extended = _Segment(old.step + 1, new_decay, new_rate, total, mean)
    new = jax.tree.map(functools.partial(jnp.where, is_entry), extended, old)
    has_average = (new.step > 0) | (new.total_weight > 0)
    return new, jnp.where(has_average, new.mean, jnp.nan)


def _is_entry(values: jax.Array, segment: _Segment) -> jax.Array:
    """Returns False at the gaps of `values`, for each step counter of `segment`."""
    return jnp.isfinite(values[..., *map(slice, segment.step.shape)])


def _append_block(
    prefix: _Segment, inputs: tuple[_Segment, RoundingNoise]
) -> tuple[_Segment, _Segment]:
    """Returns `prefix` extended by the block in `inputs`, and `prefix` itself."""
    block, noise = inputs
    old, has_small_rate = prefix.total_weight, block.rate < 0.5
    decayed = jnp.where(has_small_rate, old - old * block.rate, old * block.decay)
    increment = block.total_weight - old * block.rate
    incremented = rounding.add_stochastically(old, increment, noise)
    total = jnp.where(has_small_rate, incremented, decayed + block.total_weight)
    # Lerp from the mean with the larger weight, so that `weight` <= 0.5. A weight near
    # 1 would give the other mean a large rounding error.
    block_dominates = (block.total_weight >= decayed) & (block.step > prefix.step)
    major_mean = jnp.where(block_dominates, block.mean, prefix.mean)
    minor_mean = jnp.where(block_dominates, prefix.mean, block.mean)
    weight = jnp.minimum(decayed, block.total_weight) / jnp.where(total > 0, total, 1)
    mean = lerp(major_mean, minor_mean, weight, noise)
    return prefix._replace(step=block.step, total_weight=total, mean=mean), prefix
