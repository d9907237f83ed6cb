"""The count, mean and variance of each feature, accumulated batch by batch."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from numpy.lib.array_utils import normalize_axis_tuple

from emaopt._core import host_data, xla
from emaopt._core.arrays import abs_square
from emaopt._core.dtypes import get_compute_dtype, upcast_to_float32
from emaopt._core.host_data import Array
from emaopt._core.lerp import lerp
from emaopt._core.stochastic_rounding import generate_rounding_noise
from emaopt._core.validation import is_traced
from emaopt._statistics import dataframes, reduction
from emaopt._statistics.reduction import Mask, ReductionSpec

_CHUNK_BYTES = 2**22  # in the compute dtype; a chunk's temporaries fit in a CPU's cache


class Moments(NamedTuple):
    """The count, mean and variance of each feature. Make one with `Moments.of`.

    It is a pytree, so it passes through `jit` and `scan` and into checkpoints. The
    moments of float64, int32 or int64 data are float64: NumPy arrays, unless JAX's x64
    flag is on. The moments of a DataFrame reject a DataFrame with other columns or
    another column order, and the moments of times reject another time unit.

    Attributes:
        count: The number of values, as a float.
        mean: Their mean; NaN while `count` is 0.
        variance: Their biased variance; NaN while `count` is 0.
        count_error: The rounding error of `count`, carried so that it never stalls.
        merges: The number of merges so far, which indexes the rounding noise. It has
            the shape in which the features broadcast against the data.

    Examples:
        >>> moments = Moments.of([0, 2]).merge(Moments.of([4, 6]))
        >>> print(moments.count, moments.mean, moments.variance)
        4.0 3.0 5.0
        >>> print(Moments.of([[1, 7], [3, 7]]).standardize([5, 7]))
        [3. 0.]
    """

    count: jax.Array  # type: ignore[assignment]
    mean: jax.Array
    variance: jax.Array
    count_error: jax.Array
    merges: jax.Array

    @classmethod
    def _unpickle_labelled(cls, labels: tuple, fields: tuple) -> "Moments":
        """Rebuilds a pickled instance. Pickles store this method's name: keep it."""
        return dataframes.attach_labels(cls, dataframes.Labels(*labels), fields)

    @staticmethod
    def of(
        x: Any, axis: int | Sequence[int] | None = 0, mask: ArrayLike | None = None
    ) -> "Moments":
        """Computes the moments of one batch, in at least float32.

        Args:
            x: An array, a list or a pandas object. NaN is a missing value.
            axis: The axis or axes to reduce, or `None` for all. The others index the
                features.
            mask: False for the values to exclude. It must broadcast to `x`.
        """
        array = host_data.convert_to_numeric("x", x)
        rank = array.ndim
        axes = normalize_axis_tuple(range(rank) if axis is None else axis, rank)
        spec = ReductionSpec(tuple(sorted(axes)))
        mask = reduction.convert_to_mask(mask, array.shape)
        moments = host_data.call_with_x64(_compute_moments, array, mask, spec)
        if _exceeds_float32_range(moments, array, axes):
            array = array.astype(float)
            moments = host_data.call_with_x64(_compute_moments, array, mask, spec)
        labels = dataframes.get_labels(x)
        labels = labels if axes == (0,) else labels._replace(columns=())
        return dataframes.attach_labels(Moments, labels, moments)

    def merge(self, other: "Moments") -> "Moments":
        """Returns the moments of the values of `self` and `other` together."""
        if not isinstance(other, Moments):
            raise TypeError(
                f"other must be Moments, got {type(other).__name__}. "
                "To add a batch, use merge(Moments.of(batch))."
            )
        if self.merges.shape != other.merges.shape:
            raise ValueError(
                f"other must have the feature shape {self.merges.shape} of these "
                f"moments, got {other.merges.shape}. Check the axis of Moments.of."
            )
        labels = dataframes.merge_labels(self, other, "other")
        unlabelled = Moments(*self), Moments(*other)
        merged = host_data.call_with_x64(lambda pair: _merge_moments(*pair), unlabelled)
        return dataframes.attach_labels(Moments, labels, merged)

    def standardize(self, x: Any) -> Array:
        """Returns `(x − mean) / √variance`.

        A constant feature is only centred, so it becomes 0.
        """
        operands = _prepare_operands(self, "x", x)
        if isinstance(operands[0], jax.Array):
            # Z-scores need no float64, so a JAX array's result stays on its device.
            return _standardize_array(operands)
        return host_data.call_with_x64(_standardize_array, operands)

    def unstandardize(self, y: Any) -> Array:
        """Inverts `standardize`."""
        operands = _prepare_operands(self, "y", y)
        return host_data.call_with_x64(_unstandardize_array, operands)


def make_moments(count: jax.Array, mean: jax.Array, variance: jax.Array) -> Moments:
    """Builds unmerged moments, whose `mean` and `variance` are NaN at `count` 0."""
    mean, variance = (jnp.where(count > 0, x, jnp.nan) for x in (mean, variance))
    zeros = jnp.zeros_like(count)
    return Moments(count, mean, variance, zeros, zeros.astype(jnp.uint32))


def _compute_moments(x: Array, mask: Mask, spec: ReductionSpec) -> Moments:
    chunk_moments = (
        _compute_chunk_moments(chunk, chunk_mask, spec, _may_contain_nan(chunk))
        for chunk, chunk_mask in _split_into_chunks(x, mask, spec.axes)
    )
    return functools.reduce(_merge_moments, chunk_moments)


def _exceeds_float32_range(moments: Moments, x: Array, axes: tuple[int, ...]) -> bool:
    """Returns whether squaring the NumPy array `x` may over- or underflow float32."""
    is_host_float = isinstance(x, np.ndarray) and jnp.issubdtype(x.dtype, jnp.floating)
    if not is_host_float or x.dtype == np.float64 or is_traced(moments.count):
        return False
    count, mean, variance = map(np.asarray, moments[:3])
    magnitude = np.where(count > 0, abs(mean) + np.sqrt(variance), 1)
    if (magnitude == 0).any():
        magnitude[(magnitude == 0) & ~x.any(axes)] = 1  # exact zeros, not an underflow
    return not ((magnitude > 1e-10) & (magnitude < 1e15)).all()


def _split_into_chunks(x: Any, mask: Any, axes: tuple[int, ...]) -> Iterator[tuple]:
    """Yields `x` and `mask` in chunks, so a NumPy array need not fit on the device."""
    if not (isinstance(x, np.ndarray) and x.size and axes):
        yield x, mask
        return
    axis = max(axes, key=lambda axis: x.shape[axis])
    chunk_size = _CHUNK_BYTES // get_compute_dtype(x).itemsize
    row_count = max(chunk_size * x.shape[axis] // x.size, 16)
    for start in range(0, x.shape[axis], row_count):
        index = *[slice(None)] * axis, slice(start, start + row_count)
        yield x[index], mask if mask is None or mask.shape[axis] == 1 else mask[index]


def _may_contain_nan(x: Any) -> bool:
    # Scanning a NumPy array for NaN is much cheaper than masking it.
    is_inexact = jnp.issubdtype(x.dtype, jnp.inexact)
    return bool(is_inexact and (isinstance(x, jax.Array) or np.isnan(x).any()))


@functools.partial(jax.jit, static_argnums=(2, 3))
def _compute_chunk_moments(
    x: jax.Array, mask: Mask, spec: ReductionSpec, skip_nan: bool
) -> Moments:
    if skip_nan:
        mask = ~jnp.isnan(x) if mask is None else ~jnp.isnan(x) & mask
    reducer = reduction.MaskedReducer(upcast_to_float32(x), spec, mask)
    mean = reducer.compute_mean(upcast_to_float32(x))
    # A second pass removes the sum's rounding error, so a constant's variance is 0.
    mean += reducer.compute_mean(_subtract_mean(x, spec.expand_dims(mean)))
    centred = _subtract_mean(x, spec.expand_dims(mean))
    if host_data.is_long_integer(x.dtype):
        # Keep the rounding error of the float32 mean out of the variance.
        centred -= spec.expand_dims(reducer.compute_mean(centred))
    variance = reducer.compute_mean_square(centred)
    if xla.may_sum_sequentially(spec.axes):
        squares = abs_square(reducer.apply_mask(centred))
        variance += reducer.compute_mean(squares - spec.expand_dims(variance))
    moments = make_moments(reducer.count, mean, variance)

    # Drop the leading batch axes, so that one example broadcasts as a batch does.
    first_feature_axis = min(set(range(x.ndim + 1)) - set(spec.axes))
    feature_shape = spec.expand_dims(mean).shape[first_feature_axis:]
    return moments._replace(merges=moments.merges.reshape(feature_shape))


def _subtract_mean(x: jax.Array, mean: jax.Array) -> jax.Array:
    if not host_data.is_long_integer(x.dtype):
        return upcast_to_float32(x) - mean
    # Split a traced int32 into its high 24 and low 8 bits: each is exact in float32.
    return (upcast_to_float32(x >> 8 << 8) - mean) + upcast_to_float32(x & 255)


@jax.jit
def _merge_moments(a: Moments, b: Moments) -> Moments:
    both_have_values = ((a.count > 0) & (b.count > 0)).reshape(a.merges.shape)
    merges = a.merges + b.merges + both_have_values
    noise = generate_rounding_noise(merges.reshape(a.count.shape))

    # Lerp from the operand with the larger count, so that `weight` <= 0.5. A weight
    # near 1 would lose the smaller operand to rounding.
    def sort_by_count(field: str) -> tuple[jax.Array, jax.Array]:
        x, y = (jnp.where(m.count > 0, getattr(m, field), 0) for m in (a, b))
        return jnp.where(a.count >= b.count, x, y), jnp.where(a.count >= b.count, y, x)

    large_count, small_count = sort_by_count("count")
    large_mean, small_mean = sort_by_count("mean")
    large_variance, small_variance = sort_by_count("variance")

    # Compensated summation of the counts.
    rounded_sum = large_count + small_count
    error = small_count - (rounded_sum - large_count) + a.count_error + b.count_error
    count = rounded_sum + error

    weight = small_count / jnp.maximum(count, 1)
    mean_difference = jnp.where(small_count > 0, small_mean - large_mean, 0)
    target_variance = small_variance + (1 - weight) * abs_square(mean_difference)
    mean = lerp(large_mean, small_mean, weight, noise)
    variance = lerp(large_variance, target_variance, weight, noise)
    merged = make_moments(count, mean, variance)
    return merged._replace(count_error=error - (count - rounded_sum), merges=merges)


def _prepare_operands(moments: Moments, name: str, x: Any) -> tuple[Array, ...]:
    """Checks the labels and shape of `x`, the argument `name`, against `moments`.

    Returns:
        `x` as an array, followed by the results of `_compute_shift_and_scale`.
    """
    dataframes.merge_labels(moments, x, name)
    array = host_data.convert_to_numeric(name, x)
    if not reduction.is_broadcastable(moments.merges.shape, array.shape):
        raise ValueError(
            f"The moments' feature shape {moments.merges.shape} must broadcast to the "
            f"last axes of {name}, whose shape is {array.shape}."
        )
    # A call of its own: `std` may fit in float32 even if the variance does not.
    unlabelled = Moments(*moments)
    mean, residual, std = host_data.call_with_x64(_compute_shift_and_scale, unlabelled)
    if isinstance(array, np.ndarray) and mean.dtype == np.float64:
        # Upcast in NumPy, since XLA would flush float32's subnormals to zero.
        array = array.astype(np.promote_types(array.dtype, float), copy=False)
    if host_data.is_long_integer(array.dtype) and mean.dtype == np.float32:
        # The mean was rounded to float32, as `jit` does. If its error can exceed 1% of
        # `std`, return NaN instead of plausible but wrong z-scores.
        is_imprecise = (abs(mean) > 2**24) & (abs(mean) * 2.0**-24 > std / 100)
        residual = jnp.where(is_imprecise, jnp.nan, residual)
    return array, mean, residual, std


@jax.jit
def _compute_shift_and_scale(moments: Moments) -> tuple[jax.Array, ...]:
    """Returns the mean rounded to float32, its residual, and the standard deviation."""
    variance = jnp.where(moments.variance == 0, 1, moments.variance)
    # Dividing by an overflowed variance would give plausible zeros, so use NaN.
    std = jnp.sqrt(jnp.where(variance == jnp.inf, jnp.nan, variance))
    rounded_mean = xla.reduce_precision(moments.mean, jnp.float32)
    residual = lax.stop_gradient(moments.mean - rounded_mean)
    return tuple(x.reshape(moments.merges.shape) for x in (rounded_mean, residual, std))


@jax.jit
def _standardize_array(arrays: tuple[Array, ...]) -> jax.Array:
    x, mean, residual, std = (lax.broadcast_to_rank(a, arrays[0].ndim) for a in arrays)
    return (_subtract_mean(x, mean) - residual) / std


@jax.jit
def _unstandardize_array(arrays: tuple[Array, ...]) -> jax.Array:
    y, mean, residual, std = (lax.broadcast_to_rank(a, arrays[0].ndim) for a in arrays)
    return upcast_to_float32(y) * std + residual + mean
