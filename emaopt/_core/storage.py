"""Allocates, loads, updates and stores a running mean, in its dtype and memory space.

A `Storage` allocates the initial array. From then on the array's own dtype and memory
space say how it is stored, so a restored state needs no configuration. A computation
gets its input from `load_mean` and passes its result to `store_mean`.
`update_stored_mean` does both around one lerp.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from emaopt._core import dtypes, xla
from emaopt._core.lerp import lerp_finite
from emaopt._core.stochastic_rounding import RoundingNoise, round_stochastically
from emaopt._core.trees.paths import Leaves
from emaopt._core.validation import Scalar


class Storage:
    """Allocates the arrays of a state.

    Args:
        dtype: The stored dtype of real values. None selects each value's compute dtype.
        offload: Whether the arrays are stored in host memory.
    """

    def __init__(self, dtype: np.dtype | None, offload: bool = False) -> None:
        self._dtype, self._offload = dtype, offload

    def make_copy(self, value: Any) -> jax.Array:
        """Returns a stored copy of `value`, with its sharding. Both can be donated."""
        copy = jnp.array(_make_concrete(value), self._get_dtype(value))
        return self.move_to_memory_space(copy)

    def full_like(self, value: Any, fill: Scalar, *, real: bool = False) -> jax.Array:
        """Returns a stored array of `fill` like `value`, or like its `real` part."""
        like = jnp.real(_make_concrete(value)) if real else _make_concrete(value)
        filled = xla.make_sharded_full_like(like, fill, self._get_dtype(like))
        return self.move_to_memory_space(filled)

    def move_to_memory_space(self, stored: jax.Array) -> jax.Array:
        """Moves `stored` to the host if offloading: a restore may have moved it."""
        return _move_array(stored, jax.memory.Space.Host) if self._offload else stored

    def _get_dtype(self, value: Any) -> np.dtype:
        is_default = self._dtype is None or jnp.iscomplexobj(value)
        return dtypes.get_compute_dtype(value) if is_default else jnp.dtype(self._dtype)


def move_to_device(stored: jax.Array) -> jax.Array:
    return _move_array(stored, jax.memory.Space.Device)


def load_mean(stored: jax.Array) -> jax.Array:
    """Returns `stored` on the device, in its compute dtype."""
    return dtypes.upcast_to_float32(move_to_device(stored))


def store_mean(
    mean: jax.Array, like: jax.Array, noise: RoundingNoise | None
) -> jax.Array:
    """Converts `mean` to the dtype and memory space of the stored array `like`.

    It rounds stochastically to a low-precision dtype, unless `noise` is None.
    """
    if noise is not None and dtypes.is_low_precision(like):
        mean = _round_non_nan(like.dtype, mean, noise)
    return _move_array(mean.astype(like.dtype), jax.typeof(like).memory_space)


def is_offloaded(means: Leaves) -> bool:
    spaces = {jax.typeof(mean).memory_space for mean in means.values()}
    return jax.memory.Space.Host in spaces


def round_like_stored(value: ArrayLike, like: jax.Array) -> jax.Array:
    """Rounds `value` to the lower precision of `like`, in `like`'s compute dtype."""
    array = dtypes.upcast_to_float32(value)
    if jnp.iscomplexobj(array):
        return array
    rounded = xla.reduce_precision(array, like.dtype)
    return rounded.astype(dtypes.get_compute_dtype(like))


@jax.jit
def update_stored_mean(
    stored: jax.Array, value: ArrayLike, weight: Scalar, noise: RoundingNoise
) -> jax.Array:
    """Loads `stored`, applies `lerp_finite` toward `value`, and stores the result."""
    mean = load_mean(stored)
    if dtypes.has_lower_precision(stored, value):
        # A constant's mean would alternate between the two adjacent floats, so it
        # starts and stays at the nearer. Rounding every value would bias other means.
        rounded = round_like_stored(value, stored)
        use_rounded = (rounded == mean) | (weight >= 1)
        value = jnp.where(use_rounded, rounded, value).astype(rounded.dtype)
    round_to = stored.dtype if dtypes.is_low_precision(stored) else None
    return store_mean(lerp_finite(mean, value, weight, noise, round_to), stored, None)


@functools.partial(jax.jit, static_argnums=0)
def _round_non_nan(dtype: np.dtype, x: jax.Array, noise: RoundingNoise) -> jax.Array:
    """Rounds `x` stochastically to `dtype`, and preserves NaN."""
    return jnp.where(jnp.isnan(x), jnp.nan, round_stochastically(dtype, x, noise))


def _make_concrete(value: Any) -> Any:
    """Replaces a `ShapeDtypeStruct`, which Optax's `init` accepts too, with zeros."""
    return jnp.zeros_like(value) if isinstance(value, jax.ShapeDtypeStruct) else value


def _move_array(array: jax.Array, space: Any) -> jax.Array:
    is_in_space = jax.typeof(array).memory_space == space
    return array if is_in_space else jax.device_put(array, space)
