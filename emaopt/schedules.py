"""Schedules for learning rates and decays: functions of the step, as in Optax.

No schedule branches on a traced value, so each works under `jit`, and under `vmap` over
the step or any numeric argument.
"""

import math

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from emaopt._core import validation
from emaopt._core.validation import Count, Scalar, check_decay, check_number

__all__ = [
    "decay_from_half_life",
    "ema_power_warmup",
    "ema_warmup",
    "exponential",
    "inverse_sqrt",
    "inverse_time",
    "rescale_decay",
    "swa_cycle",
]


def inverse_time(
    init_value: Scalar,
    decay_rate: Scalar,
    steps_per_epoch: Scalar,
    *,
    staircase: bool = False,
) -> optax.Schedule:
    """`init_value / (1 + decay_rate·e)` at epoch e.

    Args:
        init_value: The value at step 0.
        decay_rate: The rate at which the value decreases, at least 0.
        steps_per_epoch: The epoch length: e is `step / steps_per_epoch`.
        staircase: Whether to round e down, so the value is constant in an epoch.

    Examples:
        >>> print(inverse_time(1.0, 1.0, steps_per_epoch=10)(30))
        0.25
    """
    init_value = check_number("init_value", init_value)
    decay_rate = check_number("decay_rate", decay_rate, 0)
    get_epoch = _make_epoch_schedule(steps_per_epoch, staircase)
    return lambda step: init_value / (1 + decay_rate * get_epoch(step))


def exponential(
    init_value: Scalar,
    decay_rate: Scalar,
    steps_per_epoch: Scalar,
    *,
    staircase: bool = False,
) -> optax.Schedule:
    """`init_value · decay_rateᵉ` at epoch e.

    Args:
        init_value: The value at step 0.
        decay_rate: The factor for each epoch, at least 0.
        steps_per_epoch: The epoch length: e is `step / steps_per_epoch`.
        staircase: Whether to round e down, so the value is constant in an epoch.

    Examples:
        >>> print(exponential(1.0, 0.5, steps_per_epoch=10, staircase=True)(29))
        0.25
    """
    init_value = check_number("init_value", init_value)
    decay_rate = check_number("decay_rate", decay_rate, 0)
    get_epoch = _make_epoch_schedule(steps_per_epoch, staircase)
    if validation.is_traced(decay_rate) or decay_rate == 0:
        return lambda step: init_value * decay_rate ** get_epoch(step)
    # Take the logarithm in float64: the float32 error of a rate near 1 would compound.
    log_rate = math.log(decay_rate)
    return lambda step: init_value * jnp.exp(log_rate * get_epoch(step))


def inverse_sqrt(
    init_value: Scalar, steps_per_epoch: Scalar, *, staircase: bool = False
) -> optax.Schedule:
    """`init_value / √(1 + e)` at epoch e.

    Args:
        init_value: The value at step 0.
        steps_per_epoch: The epoch length: e is `step / steps_per_epoch`.
        staircase: Whether to round e down, so the value is constant in an epoch.

    Examples:
        >>> print(inverse_sqrt(1.0, steps_per_epoch=10)(30))
        0.5
    """
    init_value = check_number("init_value", init_value)
    get_epoch = _make_epoch_schedule(steps_per_epoch, staircase)
    return lambda step: init_value / jnp.sqrt(1 + get_epoch(step))


def swa_cycle(
    high: Scalar, low: Scalar, period: Count, *, start: Count = 0
) -> optax.Schedule:
    """A cyclic schedule that equals `low` on each update whose result `swa` samples.

    Args:
        high: The value before `start`, from which each cycle decreases linearly.
        low: The value on the last update of a cycle.
        period: The number of updates in a cycle. Pass the same value to `swa`.
        start: The step at which the first cycle begins. Pass the same value to `swa`.

    Examples:
        >>> print(swa_cycle(1.0, 0.0, period=2, start=1)(jnp.arange(5)))
        [1.  0.5 0.  0.5 0. ]
    """
    high, low = check_number("high", high), check_number("low", low)
    period = validation.check_count("period", period, 1)
    start = validation.check_count("start", start, 0)

    def compute_value(step: ArrayLike) -> jax.Array:
        elapsed = jnp.asarray(step) - start
        # Interpolate from `low`, so that a cycle ends exactly at `low`.
        remaining = _cast_to_float(period - 1 - elapsed % period)
        fraction = remaining / _cast_to_float(period)
        return jnp.where(elapsed < 0, high, low + (high - low) * fraction)

    return compute_value


def ema_warmup(max_decay: Scalar) -> optax.Schedule:
    """The decay `min(max_decay, (1 + n) / (10 + n))` at step n, as in TensorFlow.

    Args:
        max_decay: The decay at which the warm-up ends, in [0, 1].

    Examples:
        >>> print(ema_warmup(0.75)(jnp.array([0, 8, 1000])))
        [0.1  0.5  0.75]
    """
    max_decay = check_decay("max_decay", max_decay, ends="[]")

    def compute_decay(step: ArrayLike) -> jax.Array:
        n = _cast_to_float(step)
        return jnp.minimum(max_decay, (1 + n) / (10 + n))

    return compute_decay


def ema_power_warmup(
    max_decay: Scalar, *, power: Scalar = 2 / 3, inv_gamma: Scalar = 1.0
) -> optax.Schedule:
    """The decay `min(max_decay, 1 − (1 + n/inv_gamma)^−power)` at step n.

    This is the warm-up of timm, diffusers and ema-pytorch.

    Args:
        max_decay: The decay at which the warm-up ends, in [0, 1].
        power: The averaging window grows as `n^power`.
        inv_gamma: The factor that scales the length of the warm-up.

    Examples:
        >>> print(ema_power_warmup(0.999, power=1.0)(jnp.array([0, 1, 3])))
        [0.   0.5  0.75]
    """
    max_decay = check_decay("max_decay", max_decay, ends="[]")
    power = check_number("power", power, 0, ends="()")
    inv_gamma = check_number("inv_gamma", inv_gamma, 0, ends="()")

    def compute_decay(step: ArrayLike) -> jax.Array:
        n = _cast_to_float(step)
        return jnp.minimum(max_decay, 1 - (1 + n / inv_gamma) ** -power)

    return compute_decay


def decay_from_half_life(steps: Scalar) -> Scalar:
    """Returns the decay at which a sample's weight halves every `steps` steps.

    Args:
        steps: The half-life h. The decay is `0.5^(1/h)`.

    Examples:
        >>> round(decay_from_half_life(693), 6)
        0.999
    """
    return 0.5 ** (1 / check_number("steps", steps, 0, ends="()"))


def rescale_decay(decay: Scalar, batch_ratio: Scalar) -> Scalar:
    """Rescales `decay` to average over as many examples at a new batch size.

    The result is `decay^batch_ratio` (Busbridge et al., arXiv:2307.13813).

    Args:
        decay: The decay at the old batch size.
        batch_ratio: The new batch size divided by the old one.

    Examples:
        >>> rescale_decay(0.5, batch_ratio=2)
        0.25
    """
    decay = check_decay("decay", decay, ends="[]")
    return decay ** check_number("batch_ratio", batch_ratio, 0, ends="()")


def _make_epoch_schedule(steps_per_epoch: Scalar, staircase: bool) -> optax.Schedule:
    """Returns the function from a step to its epoch, rounded down if `staircase`."""
    epoch_length = check_number("steps_per_epoch", steps_per_epoch, 0, ends="()")
    if staircase:
        # Integer division is exact also above 2²⁴, where float32 skips integers.
        return lambda step: _cast_to_float(jnp.floor_divide(step, steps_per_epoch))
    return lambda step: _cast_to_float(step) / epoch_length


def _cast_to_float(step: ArrayLike) -> jax.Array:
    return jnp.asarray(step).astype(float)
