"""Batch normalization on arrays, which the Linen and NNX layers wrap."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike
from numpy.lib.array_utils import normalize_axis_tuple

from emaopt._core import dtypes
from emaopt._core.arrays import abs_square
from emaopt._core.lerp import lerp_finite
from emaopt._core.stochastic_rounding import generate_rounding_noise
from emaopt._core.storage import update_stored_mean
from emaopt._core.validation import Scalar, check_decay, check_number
from emaopt._statistics.moments import Moments, make_moments
from emaopt._statistics.reduction import MaskedReducer, ReductionSpec, convert_to_mask

type Layer = Any  # a Linen or NNX BatchNorm, of which only the attributes are read
type Limits = tuple[Scalar, Scalar]  # Batch Renormalization's r_max and d_max


class BatchStatistics(NamedTuple):
    """The mean and variance of each feature, under Flax's names for the variables."""

    mean: jax.Array
    var: jax.Array


class LayerVariables(NamedTuple):
    """The values of a layer's params, `None` if disabled, and running statistics."""

    scale: jax.Array | None
    bias: jax.Array | None
    running: BatchStatistics


def get_feature_shape(layer: Layer, x: jax.Array) -> tuple[int, ...]:
    return tuple(x.shape[axis] for axis in _get_feature_axes(layer, x))


def make_reduction_spec(layer: Layer, x: jax.Array) -> ReductionSpec:
    """Returns the axes of `x`, and the devices, that `layer`'s statistics reduce."""
    feature_axes = _get_feature_axes(layer, x)
    axes = tuple(axis for axis in range(x.ndim) if axis not in feature_axes)
    groups = layer.axis_index_groups
    groups = None if groups is None else tuple(tuple(map(int, g)) for g in groups)
    return ReductionSpec(axes, layer.axis_name, groups)


def get_renorm_limits(
    layer: Layer, r_max: Scalar | None, d_max: Scalar | None
) -> Limits | None:
    """Returns `r_max` and `d_max`, by default `layer`'s, or `None` without `renorm`."""
    if not layer.renorm:
        if r_max is not None or d_max is not None:
            raise ValueError("r_max and d_max require a layer with renorm=True.")
        return None
    r_max = layer.r_max if r_max is None else r_max
    return check_limits(r_max, layer.d_max if d_max is None else d_max)


def check_limits(r_max: Scalar, d_max: Scalar) -> Limits:
    r_max = check_number("r_max", r_max, 1, math.inf, ends="[]")
    return r_max, check_number("d_max", d_max, 0, math.inf, ends="[]")


def apply_layer(
    layer: Layer,
    x: jax.Array,
    mask: ArrayLike | None,
    variables: LayerVariables,
    spec: ReductionSpec,
    training: bool,
    limits: Limits | None,
) -> tuple[jax.Array, Moments | None]:
    """Normalizes `x` by its own moments if `training`, else by `variables.running`.

    Returns:
        The layer's output, and the moments of `x` if `training`, else `None`.
    """
    scale, bias, running = variables
    if running.mean.shape != get_feature_shape(layer, x):
        raise ValueError(
            f"The layer has features of shape {running.mean.shape}, but axis "
            f"{layer.axis} of its input {x.shape} has {get_feature_shape(layer, x)}."
        )
    epsilon = check_number("epsilon", layer.epsilon, 0)
    dtype = layer.dtype
    if dtype is None:
        dtype = jnp.result_type(*(a for a in (x, scale, bias) if a is not None))
        dtype = dtype if jnp.issubdtype(dtype, jnp.inexact) else jnp.float32
    operands = x, convert_to_mask(mask, x.shape), variables, epsilon, limits
    return _normalize_array(spec, training, jnp.dtype(dtype), *operands)


def update_running_statistics(
    layer: Layer, running: BatchStatistics, batch: Moments, value_count: int
) -> BatchStatistics:
    """Updates `running` with a training `batch` of `value_count` values per feature."""
    if isinstance(value_count, int) and value_count < 2:  # it may be symbolic
        raise ValueError(
            "BatchNorm needs more than one value per feature to train, got "
            f"{value_count}: one value has no variance. Use a larger batch, reduce "
            "across devices with axis_name, or evaluate with use_running_average=True."
        )
    weight = 1 - check_decay("momentum", layer.momentum, ends="[]")
    options = layer.epsilon, layer.warm_start, layer.unbiased
    return _lerp_statistics(running, batch, weight, *options)


def compute_tracked_variance(moments: Moments, unbiased: ArrayLike) -> jax.Array:
    """Returns the variance of `moments`, with Bessel's correction if `unbiased`."""
    bessel_factor = moments.count / jnp.maximum(moments.count - 1, 1)
    return moments.variance * jnp.where(unbiased, bessel_factor, 1)


def has_finite_moments(batch: Moments) -> jax.Array:
    """Returns whether every feature of `batch` that has values has finite moments."""
    return jnp.all(jnp.isfinite(batch.variance) | (batch.count == 0))


def _get_feature_axes(layer: Layer, x: jax.Array) -> list[int]:
    return sorted(normalize_axis_tuple(layer.axis, x.ndim))


# The backward pass saves only `x` and the statistics, and recomputes everything else.
_REMAT_POLICY = jax.checkpoint_policies.save_only_these_names("statistics")


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
@functools.partial(
    jax.checkpoint, static_argnums=(0, 1, 2), policy=_REMAT_POLICY, prevent_cse=False
)
def _normalize_array(
    spec: ReductionSpec,
    training: bool,
    output_dtype: np.dtype,
    x: jax.Array,
    mask: jax.Array | None,
    variables: LayerVariables,
    epsilon: Scalar,
    limits: Limits | None,
) -> tuple[jax.Array, Moments | None]:
    x = x.astype(dtypes.get_compute_dtype(x, jnp.zeros((), output_dtype)))
    running = jax.tree.map(dtypes.upcast_to_float32, variables.running)
    mean, variance = running
    if training:
        reducer = MaskedReducer(x, spec, mask)
        mean = checkpoint_name(reducer.compute_mean(x), "statistics")

    # The formulas hold for any `centre`. With a constant one, the mean's derivative
    # flows through the per-feature `offset` (which is 0), not through full-size arrays.
    centre = lax.stop_gradient(mean)
    centred, offset = x - spec.expand_dims(centre), mean - centre
    batch = None
    if training:
        variance = checkpoint_name(reducer.compute_mean_square(centred), "statistics")
        variance -= abs_square(offset)
        batch = make_moments(reducer.count, mean, variance)
    if mask is not None:
        # Non-finite padding would give NaN gradients, even with a zero cotangent.
        centred = jnp.where(mask | (jnp.abs(centred) < jnp.inf), centred, 0)

    gain = lax.rsqrt(variance + epsilon)
    shift = -offset * gain
    if training and limits is not None:
        statistics = BatchStatistics(mean, variance)
        r, d = _compute_renorm_correction(statistics, running, epsilon, limits)
        gain, shift = gain * r, shift * r + d
    if variables.scale is not None:
        gain, shift = gain * variables.scale, shift * variables.scale
    if variables.bias is not None:
        shift += variables.bias
    y = centred * spec.expand_dims(gain) + spec.expand_dims(shift)
    return y.astype(output_dtype), batch


def _compute_renorm_correction(
    batch: BatchStatistics, running: BatchStatistics, epsilon: Scalar, limits: Limits
) -> tuple[jax.Array, jax.Array]:
    """Computes the r and d of Batch Renormalization (Ioffe, arXiv:1702.03275)."""
    batch, running, (r_max, d_max) = lax.stop_gradient((batch, running, limits))
    running_std = jnp.sqrt(running.var + epsilon)
    r = jnp.sqrt(batch.var + epsilon) / running_std
    d = (batch.mean - running.mean) / running_std
    return jnp.clip(r, 1 / r_max, r_max), jnp.clip(d, -d_max, d_max)


def _is_constant(mean: jax.Array, variance: jax.Array, epsilon: Scalar) -> jax.Array:
    """Returns whether the rounding error of `mean` alone can explain `variance`."""
    rounding_variance = 1e-10 * abs_square(dtypes.upcast_to_float32(mean))
    return variance <= jnp.minimum(rounding_variance, epsilon)


@functools.partial(jax.jit, static_argnames=("warm_start", "unbiased"))
def _lerp_statistics(
    running: BatchStatistics,
    batch: Moments,
    weight: Scalar,
    epsilon: Scalar,
    warm_start: bool,
    unbiased: bool,
) -> BatchStatistics:
    """Moves `running` toward `batch` by the fraction `weight`, for valid features."""
    is_valid = (batch.count > 1) & has_finite_moments(batch)
    weights = jnp.where(is_valid, weight, 0)
    if warm_start:
        is_initial = (running.mean == 0) & (running.var == 1)
        # A feature that has been constant so far has no variance estimate either.
        needs_init = is_initial | _is_constant(running.mean, running.var, epsilon)
        weights = jnp.where(needs_init & (weights > 0), 1, weights)
        # Ignore a first batch whose features are all constant, such as a shape check's.
        is_dummy = _is_constant(batch.mean, batch.variance, epsilon) | ~is_valid
        weights = jnp.where(is_initial & is_dummy.all(), 0, weights)

    def lerp_statistic(old: jax.Array, new: jax.Array) -> jax.Array:
        if new.dtype != jnp.float32 or not dtypes.has_lower_precision(old, new):
            return lerp_finite(old, new, weights)  # float64 promotes `old`, as in Flax
        # 16-bit statistics would stall without stochastic rounding. The layer has no
        # step counter, so the bits of `new` index the rounding noise.
        bits = lax.bitcast_convert_type(lax.stop_gradient(new), jnp.uint32)
        return update_stored_mean(old, new, weights, generate_rounding_noise(bits))

    variance = compute_tracked_variance(batch, unbiased)
    mean = lerp_statistic(running.mean, batch.mean)
    return BatchStatistics(mean, lerp_statistic(running.var, variance))
