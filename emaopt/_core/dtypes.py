"""Selects the dtypes of computations, weights and outputs, and compares precisions.

Arithmetic runs in the compute dtype, which is at least float32. A float of 16 bits or
fewer is called low precision, and is used only for inputs, storage and outputs.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from emaopt._core.trees.leaves import is_inexact
from emaopt._core.trees.paths import PyTree, flatten_by_path


def get_compute_dtype(*arrays: Any) -> np.dtype:
    """Returns the promoted float dtype of `arrays`, and at least float32."""
    dtypes = [jnp.result_type(array) for array in arrays]
    inexact = [dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.inexact)]
    return np.result_type(np.float32, *[d for d in inexact if d.itemsize >= 4])


def upcast_to_float32(array: Any) -> jax.Array:
    """Casts `array` to its compute dtype, so float64 and complex stay unchanged."""
    return jnp.asarray(array, get_compute_dtype(array))


def get_weight_dtype(tree: PyTree) -> np.dtype:
    """Returns the dtype of scalar weights for `tree`: float64 only if a leaf is."""
    float_leaves = filter(is_inexact, flatten_by_path(tree).values())
    return jnp.finfo(get_compute_dtype(*float_leaves)).dtype


def get_output_dtype(leaf: Any, dtype: np.dtype | None) -> np.dtype:
    """Returns `dtype`, or that of `leaf` if `dtype` is None or `leaf` is complex."""
    return jnp.result_type(leaf) if dtype is None or jnp.iscomplexobj(leaf) else dtype


def get_update_dtype(gradient: Any, param: Any) -> np.dtype:
    """Returns the dtype of `gradient`, promoted so that it also holds a float `param`.

    A narrower dtype would drop small terms of the update, such as the weight decay.
    """
    dtype = jnp.result_type(gradient)
    if is_inexact(param) and jnp.result_type(param) != dtype:
        return get_compute_dtype(gradient, param)
    return dtype


def is_low_precision(leaf: Any) -> bool:
    """Returns whether `leaf` is a float of 16 bits or fewer."""
    return is_inexact(leaf) and jnp.result_type(leaf).itemsize < 4


def has_lower_precision(stored: jax.Array, value: ArrayLike) -> bool:
    """Returns whether a cast to the dtype of `stored` would round `value`."""
    dtype = jnp.result_type(value)
    if not jnp.issubdtype(dtype, jnp.inexact):
        dtype = get_compute_dtype(value)
    return jnp.finfo(stored.dtype).nmant < jnp.finfo(dtype).nmant
