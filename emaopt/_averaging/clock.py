"""Advances a profile one step at a time, and computes each step's lerp weight."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from emaopt._core.lerp import lerp
from emaopt._core.stochastic_rounding import RoundingNoise, generate_rounding_noise
from emaopt._core.validation import Count, is_traced
from emaopt.profiles import Profile


class Clock(NamedTuple):
    """The position of an average in its profile.

    Attributes:
        step: The number of updates so far; it saturates at the largest int32.
        phase: The steps since the last multiple of `every` or `period`. It is separate
            from `step` so that periodic updates continue after `step` saturates.
        total_weight: The normalizer of the average. It is 0 before the first sample,
            and NaN once the profile has produced an out-of-range value.
    """

    step: jax.Array
    phase: jax.Array
    total_weight: jax.Array


def init_clock(profile: Profile, dtype: np.dtype) -> Clock:
    total_weight = jnp.full((), profile.get_initial_sample_weight(), dtype)
    return Clock(jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32), total_weight)


def advance_clock(
    profile: Profile, clock: Clock, period: Count
) -> tuple[Clock, jax.Array]:
    """Returns `clock` after one step, and the lerp weight of that step's params."""
    step = optax.safe_increment(clock.step)
    k = step - profile.start
    phase = jnp.where(k > 0, (clock.phase + 1) % period, 0)
    total = jnp.asarray(clock.total_weight)
    rate, sample_weight = profile.compute_step_terms(k, phase, total.dtype)
    noise = generate_rounding_noise(step)
    total, lerp_weight = compute_lerp_weight(total, rate, sample_weight, noise)
    return Clock(step, phase, total), lerp_weight


def compute_lerp_weight(
    total: jax.Array, rate: jax.Array, weight: jax.Array, noise: RoundingNoise | None
) -> tuple[jax.Array, jax.Array]:
    """Adds one step to the total weight, and normalizes that step's sample weight.

    Args:
        total: The total weight before the step.
        rate: The step's rate, from `Profile.compute_step_terms`.
        weight: The step's sample weight, from the same call.
        noise: The rounding noise for the total, or None to round to nearest.

    Returns:
        The new total, and the step's fraction of it, which is its lerp weight.
    """
    new_total = lerp(total, weight, rate, noise)
    # Up to the first sample the lerp weight is 1, so the average is the current params.
    is_first = (total == 0) | (new_total == 0)
    fraction = rate * weight / jnp.where(is_first, 1, new_total)
    fraction = jnp.where(is_first | (fraction > 1), 1, fraction)
    return new_total, jnp.where(jnp.isnan(new_total), jnp.nan, fraction)


def check_profile_stayed_valid(weight: jax.Array) -> None:
    """Raises for a NaN `weight`, which marks an error that a jitted `update` hit."""
    if not is_traced(weight) and np.isnan(np.asarray(weight)).any():
        raise ValueError(
            "The profile produced an out-of-range value during the run: decay must be "
            "in [0, 1], and weight_fn must be at least 0 and finite in float32. Call "
            "profile.weights(t) to see the value."
        )
