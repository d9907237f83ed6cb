"""Converts a decay, which is a number or a schedule, to its rate, `1 - decay`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import Partial

from emaopt._core import validation
from emaopt._core.validation import Scalar, is_traced

# A schedule is wrapped in a `Partial`, which is a pytree, so `jit` accepts any rate.
# It still returns the decay: `evaluate_rate` subtracts that from 1.
type Rate = Scalar | Callable[..., Any]


def convert_decay_to_rate(
    name: str, decay: optax.ScalarOrSchedule, *, low: int = 0, ends: str = "[)"
) -> Rate:
    """Checks `decay`, and subtracts it from 1 while it is still float64."""
    if callable(decay):
        return Partial(decay)
    return 1 - validation.check_decay(name, decay, low=low, ends=ends)


def evaluate_rate(
    name: str, rate: Rate, count: Any, dtype: Any, *, low: int = 0
) -> Any:
    """Evaluates `rate` after `count` updates, in the array namespace of `count`.

    A scheduled or traced decay is checked here to be in [`low`, 1].
    """
    xp = count.__array_namespace__()
    if callable(rate):
        decay = jnp.vectorize(rate)(count)
        validation.reject_half_precision(name, decay)
        result = 1 - xp.asarray(decay, dtype=dtype)
    elif is_traced(rate):
        result = jnp.asarray(rate, dtype)
    else:
        return xp.asarray(rate, dtype=dtype)
    is_valid = (result >= 0) & (result <= 1 - low)
    message = f"{name} must stay in [{low}, 1]"
    return check_or_mask_invalid(result, is_valid, message, 1 - result)


def check_or_mask_invalid(values: Any, is_valid: Any, message: str, inputs: Any) -> Any:
    """Returns `values`, or raises `message` with the first invalid entry of `inputs`.

    If `is_valid` is traced, it cannot raise, and sets the invalid `values` to NaN.
    """
    if is_traced(is_valid):
        return jnp.where(is_valid, values, jnp.nan)
    if not is_valid.all():
        raise ValueError(f"{message}, got {jax.device_get(inputs[~is_valid][0]):g}.")
    return values
