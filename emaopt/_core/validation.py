"""Argument validation.

Each check takes the argument's `name` for its error message. It returns a concrete
number as a Python number. Of a traced number it checks only the shape and dtype.
"""

from math import inf
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

# A Python number, or a scalar traced by `vmap`, `grad` or `inject_hyperparams`.
type Scalar = float | jax.Array
type Count = int | jax.Array

_INT32_MAX = 2**31 - 1
_STATE_DTYPES = ("bfloat16", "float32", "float64")


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def check_number(
    name: str, value: Any, low: float = -inf, high: float = inf, *, ends: str = "[)"
) -> Scalar:
    """Checks that `value` is a real scalar between `low` and `high`.

    `ends` holds the interval's two brackets. The default rejects both infinities.
    """
    left_bracket = "(" if low == -inf else ends[0]
    expected = f"a number in {left_bracket}{low:g}, {high:g}{ends[1]}"
    number = _check_real_scalar(name, value, expected)
    if is_traced(number):
        return number
    is_above_low = low <= number if left_bracket == "[" else low < number
    is_below_high = number <= high if ends[1] == "]" else number < high
    if not (is_above_low and is_below_high):
        raise ValueError(f"{name} must be {expected}, got {number!r}.")
    return float(number)


def check_numbers(name: str, value: Any, low: float = -inf) -> Any:
    """Applies `check_number` to a scalar or to an array, which Optax broadcasts."""
    if not getattr(value, "ndim", 0):
        return check_number(name, value, low)
    if not is_traced(value) and value.size:
        check_number(name, value.min(), low)
        check_number(name, value.max(), low)
    return value


def check_decay(name: str, value: Any, *, low: float = 0, ends: str = "[)") -> Scalar:
    """Checks that `value` is between `low` and 1, and is not a 16-bit float."""
    reject_half_precision(name, value)
    return check_number(name, value, low, 1, ends=ends)


def check_count(name: str, value: Any, minimum: int) -> Count:
    """Checks that `value` is an integer between `minimum` and the largest int32."""
    expected = f"an integer in [{minimum}, {_INT32_MAX}]"
    number = _check_real_scalar(name, value, expected)
    reject_half_precision(name, value)
    if is_traced(number):
        return number.astype(jnp.int32)
    if not minimum <= number <= _INT32_MAX or number != int(number):
        raise ValueError(f"{name} must be {expected}, got {number!r}.")
    return int(number)


def is_8_bit_dtype(state_dtype: DTypeLike | None) -> bool:
    return isinstance(state_dtype, str) and state_dtype == "8bit"


def check_state_dtype(state_dtype: DTypeLike | None) -> np.dtype | None:
    expected = f'None or one of {_STATE_DTYPES} ("8bit" is only for Adam)'
    dtype = _parse_dtype("state_dtype", state_dtype, expected)
    if dtype is None or dtype.name in _STATE_DTYPES:
        return dtype
    reason = ""
    if jnp.issubdtype(dtype, jnp.complexfloating):
        reason = " The state of a complex leaf is complex with any state_dtype."
    elif jnp.issubdtype(dtype, jnp.floating):
        reason = " It lacks the exponent range of float32."
    raise ValueError(f"state_dtype must be {expected}, got {dtype.name!r}.{reason}")


def check_moment_dtype(
    name: str, moment_dtype: DTypeLike | None, state_dtype: DTypeLike | None
) -> np.dtype | None:
    """Returns `moment_dtype` (Optax's `mu_dtype`, say), or `state_dtype` for None."""
    default = check_state_dtype(state_dtype)
    dtype = _parse_dtype(name, moment_dtype, expected := "None or a float dtype")
    if dtype is None:
        return default
    if not jnp.issubdtype(dtype, jnp.inexact):
        raise ValueError(f"{name} must be {expected}, got {dtype.name!r}.")
    return jax.dtypes.canonicalize_dtype(jnp.finfo(dtype).dtype)


def check_output_dtype(dtype: DTypeLike | None) -> np.dtype | None:
    if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype must be None or a real float dtype, got {dtype!r}.")
    return None if dtype is None else jnp.dtype(dtype)


def reject_half_precision(name: str, value: Any) -> None:
    dtype = getattr(value, "dtype", None)
    if dtype in (jnp.bfloat16, jnp.float16):
        raise TypeError(
            f"{name} must have at least the precision of float32, got {dtype} "
            "(bfloat16 rounds 0.999 to 1). optax.inject_hyperparams casts to the "
            "params' dtype unless you pass it hyperparam_dtype=jnp.float32."
        )


def _parse_dtype(name: str, value: DTypeLike | None, expected: str) -> np.dtype | None:
    if isinstance(value, jax.Array):
        raise TypeError(
            f"{name} must be {expected}, got an array of {value.dtype}. "
            "optax.inject_hyperparams calls a dtype class as if it were a schedule: "
            f'pass the string form, {name}="{value.dtype}", or static_args="{name}".'
        )
    try:
        return None if value is None else jnp.dtype(value)
    except TypeError:
        raise TypeError(f"{name} must be {expected}, got {value!r}.") from None


def _check_real_scalar(name: str, value: Any, expected: str) -> Any:
    """Returns `value` as a Python number, or unchanged if it is traced."""
    is_number = isinstance(value, int | float | np.generic | np.ndarray | jax.Array)
    array = value if hasattr(value, "dtype") or not is_number else np.asarray(value)
    if not (is_number and jnp.isdtype(array.dtype, ("integral", "real floating"))):
        raise TypeError(f"{name} must be {expected}, got {value!r}.")
    if array.ndim:
        raise ValueError(
            f"{name} must be {expected}, got an array of shape {array.shape}. "
            "To try several values at once, use jax.vmap."
        )
    return array if is_traced(array) else array.item()
