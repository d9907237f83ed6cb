"""RMSProp, which divides by a running root mean square of the gradient."""

from collections import namedtuple
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from emaopt._averaging.registry import Fields, register_migration
from emaopt._core.arrays import abs_square
from emaopt._core.decay import convert_decay_to_rate, evaluate_rate
from emaopt._core.lerp import lerp
from emaopt._core.stochastic_rounding import generate_rounding_noise
from emaopt._core.storage import Storage, load_mean
from emaopt._core.trees.paths import PyTree
from emaopt._core.validation import Scalar, check_numbers, check_state_dtype
from emaopt._optimizers import moments


class ScaleByRmsState(NamedTuple):
    """The state of `scale_by_rms`.

    Attributes:
        count: The number of updates so far.
        mu: The running mean of the gradient if centered, else `None`.
        nu: The running mean of the squared gradient, taken about `mu` if centered.
        nu_weight: The total weight of the gradients in `nu`.
    """

    count: jax.Array  # type: ignore[assignment]
    mu: PyTree
    nu: PyTree
    nu_weight: jax.Array


def _convert_centered_moments(source: Fields, target: Fields) -> Fields:
    """Converts `nu` between emaopt's variance and Optax's mean square."""
    fields = moments.add_missing_weights(source, target)
    # Only emaopt's state has `nu_weight`, and mean square = variance + |mu|².
    if sign := ("nu_weight" in source) - ("nu_weight" in target):
        fields["nu"] = {}
        for path, nu in source["nu"].items():
            mu_square = abs_square(load_mean(source["mu"][path]))
            fields["nu"][path] = jnp.maximum(load_mean(nu) + sign * mu_square, 0)
    return fields


# Optax does not export the classes that it uses with `bias_correction=True`.
register_migration(
    namedtuple("ScaleByRmsState", "count nu nu_weight"),  # emaopt's, with `mu=None`
    optax.ScaleByRmsState,
    namedtuple("ScaleByRmsWithCountState", "count nu"),
    convert=moments.add_missing_weights,
)
register_migration(
    ScaleByRmsState,
    optax.ScaleByRStdDevState,
    namedtuple("ScaleByRStdDevWithCountState", "count mu nu"),
    convert=_convert_centered_moments,
)


def scale_by_rms(
    decay: optax.ScalarOrSchedule = 0.9,
    eps: Scalar = 1e-8,
    initial_scale: Scalar = 0.0,
    eps_in_sqrt: bool = True,
    bias_correction: bool = False,
    *,
    centered: bool = False,
    state_dtype: DTypeLike | None = None,
) -> optax.GradientTransformation:
    """Computes RMSProp's direction, `g / √(ν + ε)` with `ν ← d·ν + (1 − d)·g²`.

    It has no learning rate, so that you can build your own chain around it.

    Args:
        decay: d, in [0, 1), or a schedule.
        eps: ε, which keeps the result finite.
        initial_scale: The initial value of ν.
        eps_in_sqrt: If false, the divisor is `√ν + ε`, as in PyTorch.
        bias_correction: Whether to divide ν by the total weight so far.
        centered: Whether ν is the gradient's variance rather than its mean square.
        state_dtype: The dtype of the moments. By default the params', and at least
            float32.

    Examples:
        >>> tx = scale_by_rms(decay=0.75)
        >>> print(f"{tx.update(3.0, tx.init(0.0))[0]:.4f}")
        2.0000
    """
    rmsprop = build_rmsprop(
        decay, eps, initial_scale, eps_in_sqrt, bias_correction, centered, state_dtype
    )
    return moments.keep_dtypes(rmsprop)


def build_rmsprop(
    decay: optax.ScalarOrSchedule,
    eps: Scalar,
    initial_scale: Scalar,
    eps_in_sqrt: bool,
    bias_correction: bool,
    centered: bool,
    state_dtype: DTypeLike | None,
) -> optax.GradientTransformation:
    """Builds `scale_by_rms` with updates of at least float32, for `upcast_chain`."""
    rate_or_schedule = convert_decay_to_rate("decay", decay)
    eps = check_numbers("eps", eps, 0)
    initial_scale = check_numbers("initial_scale", initial_scale, 0)
    storage = Storage(check_state_dtype(state_dtype))

    def init(params: PyTree) -> ScaleByRmsState:
        count = jnp.zeros((), jnp.int32)
        mu = moments.init_moment(params, storage) if centered else None
        nu = moments.init_moment(params, storage, real=True, fill=initial_scale)
        return ScaleByRmsState(count, mu, nu, moments.init_total_weight(params))

    def update(updates: PyTree, state: ScaleByRmsState, params: PyTree = None) -> tuple:
        count = state.count
        rate = evaluate_rate("decay", rate_or_schedule, count, state.nu_weight.dtype)
        noise = generate_rounding_noise(count)
        nu_weight = moments.update_total_weight(state.nu_weight, rate, count, noise)
        correction = 1 / nu_weight if bias_correction else 1.0

        def accumulate(g: jax.Array, nu: jax.Array, mu: Any = None) -> list[jax.Array]:
            if mu is None:
                return [lerp(nu, abs_square(g), rate)]
            # Store the variance itself: for a constant gradient, a difference of two
            # moments would cancel to zero or to a negative value.
            squared_deviation = (1 - rate) * abs_square(g - mu)
            return [lerp(nu, squared_deviation, rate), lerp(mu, g, rate)]

        def compute_direction(g: jax.Array, nu: jax.Array, mu: Any = None) -> jax.Array:
            if mu is not None and bias_correction:
                excess = jnp.minimum((correction - 1) * abs_square(mu), nu)
                nu = jnp.where(nu == jnp.inf, nu, nu - excess)
            if eps_in_sqrt:
                return g * jax.lax.rsqrt(nu * correction + eps)
            return g / (jnp.sqrt(nu * correction) + eps)

        old = [state.nu, state.mu] if centered else [state.nu]
        updates, nu, *mu = moments.update_moments(
            accumulate, compute_direction, updates, old, noise
        )
        count = optax.safe_increment(count)
        return updates, ScaleByRmsState(count, mu[0] if mu else None, nu, nu_weight)

    return optax.GradientTransformation(init, update)
