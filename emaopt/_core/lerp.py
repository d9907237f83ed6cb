"""Linear interpolation, `mean += weight * (value - mean)`, for every running mean.

It computes in at least float32. `storage` holds the results between steps.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from emaopt._core import stochastic_rounding as rounding
from emaopt._core import xla
from emaopt._core.dtypes import get_compute_dtype
from emaopt._core.stochastic_rounding import RoundingNoise


@jax.jit
def lerp(
    mean: jax.Array,
    value: ArrayLike,
    weight: ArrayLike,
    noise: RoundingNoise | None = None,
) -> jax.Array:
    """Moves `mean` toward `value` by the fraction `weight`. A weight of 1 copies it.

    If `noise` is None, an increment below half an ulp of `mean` is lost to rounding.
    """

    def lerp_real(mean: jax.Array, value: jax.Array, weight: jax.Array) -> jax.Array:
        # An overflowed mean square must stay infinite, but inf - inf would be NaN.
        is_overflow, zeros = mean == jnp.inf, jnp.full_like(mean, xla.NEGATIVE_ZERO)
        delta = value - xla.select(is_overflow, zeros, mean)
        new_mean = rounding.add_stochastically(mean, weight * delta, noise)
        return xla.select(weight >= 1, value, new_mean)

    return _apply_to_components(lerp_real, mean, value, weight)


def lerp_finite(
    mean: jax.Array,
    value: ArrayLike,
    weight: ArrayLike,
    noise: RoundingNoise | None = None,
    round_to: np.dtype | None = None,
) -> jax.Array:
    """Like `lerp`, but skips a non-finite `value` and replaces a non-finite `mean`.

    If `round_to` is a 16-bit dtype, `noise` rounds the interpolated mean to it.
    """

    def lerp_real(mean: jax.Array, value: jax.Array, weight: jax.Array) -> jax.Array:
        # Masking `delta`, not the result, keeps NaN out of derivatives too.
        delta = value - mean
        delta = xla.select_or_zero(jnp.isfinite(delta), delta)
        if round_to is None or noise is None:
            new_mean = rounding.add_stochastically(mean, weight * delta, noise)
        else:
            increment = rounding.multiply_stochastically(round_to, weight, delta, noise)
            new_mean = rounding.round_stochastically(round_to, mean + increment, noise)
        replacement = xla.select(weight > 0, value, mean)
        return xla.select(jnp.isfinite(mean) & (weight < 1), new_mean, replacement)

    return _apply_to_components(lerp_real, mean, value, weight)


def _apply_to_components(
    function: Callable, mean: jax.Array, value: ArrayLike, weight: ArrayLike
) -> jax.Array:
    """Calls `function` on real arrays in the compute dtype: twice, for complex ones."""
    dtype = get_compute_dtype(mean, value)
    mean, value = jnp.asarray(mean, dtype), jnp.asarray(value, dtype)
    weight = jnp.asarray(weight, jnp.finfo(dtype).dtype)
    if not jnp.iscomplexobj(mean):
        return function(*xla.broadcast_for_select(mean, value, weight))
    real = _apply_to_components(function, mean.real, value.real, weight)
    imag = _apply_to_components(function, mean.imag, value.imag, weight)
    return lax.complex(real, imag)
