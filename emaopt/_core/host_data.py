"""Converts NumPy, pandas and Python data to arrays, and preserves its precision.

Unless `jax_enable_x64` is set, JAX would round such data to 32 bits, in which Unix
timestamps a minute apart are equal.
"""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from emaopt._core.trees.leaves import is_instance
from emaopt._core.validation import is_traced

type Array = np.ndarray | jax.Array


def convert_to_numeric(name: str, values: Any) -> Array:
    """Converts an array, list or pandas object to numbers, with NaN where missing.

    Datetimes, timedeltas and integer dtypes that float32 cannot represent become NumPy
    float64. `name` is the argument name of `values` in error messages.
    """
    leaves = jax.tree.leaves(values)
    if any(map(is_traced, leaves)):
        return jnp.asarray(values)
    if isinstance(values, jax.Array):
        if not (is_long_integer(values.dtype) and values.is_fully_addressable):
            return values
    elif is_instance(values, "pandas", "DataFrame"):
        if not all(isinstance(t, np.dtype) and t.kind in "iuf" for t in values.dtypes):
            columns = [convert_to_numeric(name, column) for _, column in values.items()]
            return np.stack(columns, axis=1)
    elif is_instance(values, "pandas", "Series"):
        if getattr(values.dtype, "tz", None):
            values = values.dt.tz_convert(None)  # avoids an array of dtype object
    elif isinstance(values, list | tuple) and any(map(_is_bfloat16, leaves)):
        values = jax.tree.map(np.float64, jax.device_get(values))

    array = np.asarray(values)  # much faster than JAX on a long list
    if array.dtype.kind in "mM":
        array = np.where(np.isnat(array), np.nan, array.astype(float))
    elif is_long_integer(array.dtype) or array.dtype == np.longdouble:
        array = array.astype(float)
    elif not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
        array = _convert_objects_to_floats(name, array)
    return np.where(values.mask, np.nan, array) if np.ma.is_masked(values) else array


def would_downcast(leaf: Any) -> bool:
    """Returns whether `leaf` is a host array or float that JAX casts to fewer bits."""
    if not isinstance(leaf, np.ndarray | np.generic | float | complex):
        return False
    dtype = np.result_type(leaf)
    return dtype.kind in "iufc" and jax.dtypes.canonicalize_dtype(dtype) != dtype


def call_with_x64(function: Callable[..., Any], data: Any, *args: Any) -> Any:
    """Calls `function(data, *args)`, with x64 enabled if JAX would downcast `data`.

    The results are then NumPy arrays, since JAX could not compute with them afterwards.
    If an argument is traced, x64 is not enabled: results need the trace's precision.
    """
    needs_x64 = any(map(would_downcast, jax.tree.leaves(data)))
    if not needs_x64 or any(map(is_traced, jax.tree.leaves((data, args)))):
        return function(data, *args)
    # A TPU emulates float64 with only the exponent range of float32.
    is_tpu = jax.default_backend() == "tpu"
    device = jax.default_device("cpu") if is_tpu else contextlib.nullcontext()
    # `eval_context` evaluates eagerly, also while an outer function is being traced.
    with jax.enable_x64(True), device, jax.core.eval_context():
        return jax.device_get(function(data, *args))


def is_long_integer(dtype: Any) -> bool:
    """Returns whether `dtype` has integers that float32 cannot represent exactly."""
    return jnp.issubdtype(dtype, jnp.integer) and jnp.iinfo(dtype).max > 2**24


def _is_bfloat16(leaf: Any) -> bool:
    return getattr(leaf, "dtype", None) == jnp.bfloat16


def _convert_objects_to_floats(name: str, array: np.ndarray) -> np.ndarray:
    if array.dtype == object and "pandas" in sys.modules:
        array = np.where(sys.modules["pandas"].isna(array), np.nan, array)  # NA and NaT
    try:
        return array.astype(float)  # None becomes NaN
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must hold numbers only: {error}.") from None
