"""Operations on one array: a copy that survives donation, |x|² and the RMS."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from emaopt._core.dtypes import get_output_dtype, upcast_to_float32
from emaopt._core.trees.leaves import is_inexact


def copy_leaf(leaf: Any, dtype: np.dtype | None = None) -> Any:
    """Returns a copy that survives donation of `leaf`. `dtype` casts a real float."""
    if dtype is not None and is_inexact(leaf):
        return jnp.array(leaf, get_output_dtype(leaf, dtype))
    return leaf.copy() if isinstance(leaf, jax.Array | np.ndarray) else leaf


def abs_square(x: jax.Array) -> jax.Array:
    """Computes |x|², which is real also for a complex `x`."""
    return x.real**2 + x.imag**2 if jnp.iscomplexobj(x) else x**2


@jax.jit
def compute_rms(array: jax.Array) -> jax.Array:
    """Computes the root mean square, scaled so that no square over- or underflows."""
    array = upcast_to_float32(array)
    max_abs = lax.stop_gradient(jnp.abs(array).max(initial=0))
    is_scalable = (max_abs > 0) & jnp.isfinite(max_abs)
    scaled = array / jnp.where(is_scalable, max_abs, 1)
    mean_square = jnp.sum(abs_square(scaled)) / max(array.size, 1)
    return max_abs * jnp.sqrt(jnp.where(is_scalable, mean_square, 1))
