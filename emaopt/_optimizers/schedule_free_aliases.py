"""Complete schedule-free optimizers, around AdamW and around Muon."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from emaopt import profiles, schedules
from emaopt._core import validation
from emaopt._core.trees.paths import PyTree
from emaopt._core.validation import Count, Scalar
from emaopt._optimizers import muon
from emaopt._optimizers.adam import build_adam
from emaopt._optimizers.aliases import build_for_params, check_factor, evaluate_mask
from emaopt._optimizers.momentum import build_momentum
from emaopt._optimizers.schedule_free import DEFAULT_PROFILE, build_schedule_free

type Mask = PyTree | Callable[[PyTree], PyTree] | None


def schedule_free_adamw(
    learning_rate: optax.ScalarOrSchedule,
    warmup_steps: Count | None = None,
    b1: optax.ScalarOrSchedule | None = None,
    b2: optax.ScalarOrSchedule = 0.99,
    eps: Scalar = 1e-8,
    weight_decay: optax.ScalarOrSchedule = 0.03,
    *,
    momentum: optax.ScalarOrSchedule = 0.5,
    mask: Mask = None,
    profile: profiles.Profile = DEFAULT_PROFILE,
    state_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """AdamW with a built-in average in place of a learning-rate decay.

    It is `schedule_free` around `adamw`. Stop at any step, and **evaluate the result of
    `averaged_params`**, not the params.

    Args:
        learning_rate: The constant rate, or a schedule. It needs no decay.
        warmup_steps: The length of a linear warm-up from 0, or `None` for none.
        b1: β, the fraction of the average in the params: a number in [0, 1] or a
            schedule. By default it rises, as `1 − (1 + step/4)^−0.3`.
        b2: The decay of Adam's second moment, in [0, 1), or a schedule.
        eps: Keeps Adam's step finite. With `"8bit"` it must be at least 1e-12.
        weight_decay: A number or a schedule. It is multiplied by the rate, as in AdamW.
        momentum: The decay of the gradient's running mean, in [0, 1), or a schedule.
        mask: A tree of booleans, true for the leaves to decay, or a function of the
            params that returns one.
        profile: The weights of the iterates in the average. By default
            `profiles.power_ema(0.22)`.
        state_dtype: The dtype of the state. By default the params', and at least
            float32. `"8bit"` packs Adam's moments, and stores the rest in bfloat16.
            With bfloat16 params and gradients, training then takes 8 bytes per
            parameter.

    Examples:
        >>> import emaopt
        >>> tx, params = schedule_free_adamw(0.1, weight_decay=0.0), jnp.array(0.0)
        >>> state = tx.init(params)
        >>> for _ in range(4):  # the iterate goes 0.1, 0.2, 0.3, 0.4
        ...     updates, state = tx.update(jnp.array(-1.0), state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> print(f"{emaopt.averaged_params(state, params):.2f}")
        0.33
    """
    b1 = _make_default_beta(inv_gamma=4) if b1 is None else b1
    adam = _build_adam(momentum, b2, eps, state_dtype)
    rate = _make_warmup_schedule(learning_rate, warmup_steps)
    return _build_alias(
        lambda params: adam, rate, weight_decay, mask, profile, b1, state_dtype
    )


def schedule_free_muon(
    learning_rate: optax.ScalarOrSchedule,
    warmup_steps: Count | None = None,
    b1: optax.ScalarOrSchedule | None = None,
    b2: optax.ScalarOrSchedule = 0.99,
    eps: Scalar = 1e-8,
    weight_decay: optax.ScalarOrSchedule = 0.03,
    *,
    momentum: optax.ScalarOrSchedule = 0.8,
    mask: Mask = None,
    muon_weight_dimension_numbers: Mask = None,
    consistent_rms: Scalar = 0.2,
    profile: profiles.Profile = DEFAULT_PROFILE,
    state_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Muon with a built-in average in place of a learning-rate decay.

    It is `schedule_free` around Muon (Jordan et al., 2024), which orthogonalizes each
    matrix's Nesterov momentum. The other leaves get Adam's steps, at the same rate.
    Stop at any step, and **evaluate the result of `averaged_params`**, not the params.

    Args:
        learning_rate: The constant rate, or a schedule. It needs no decay.
        warmup_steps: The length of a linear warm-up from 0, or `None` for none.
        b1: β, the fraction of the average in the params: a number in [0, 1] or a
            schedule. By default it rises, as `1 − (1 + step/10)^−0.3`.
        b2: The decay of Adam's second moment, in [0, 1), or a schedule.
        eps: Keeps Adam's step finite. With `"8bit"` it must be at least 1e-12.
        weight_decay: A number or a schedule. It is multiplied by the rate, as in AdamW.
        momentum: The decay of the gradient's running mean, in [0, 1), or a schedule.
        mask: A tree of booleans, true for the leaves to decay, or a function of the
            params that returns one.
        muon_weight_dimension_numbers: Selects the matrices, as in `optax.contrib.muon`:
            a tree, or a function of the params that returns one, with a
            `MuonDimensionNumbers` for each matrix and `None` for Adam's leaves. By
            default every leaf with two axes is a matrix, even an embedding.
        consistent_rms: The approximate root mean square of a matrix's direction. At 0.2
            it is like Adam's, so one rate suits both (Liu et al., arXiv:2502.16982).
        profile: The weights of the iterates in the average. By default
            `profiles.power_ema(0.22)`.
        state_dtype: The dtype of the state. By default the params', and at least
            float32. `"8bit"` packs Adam's moments, and stores the rest in bfloat16.
            With bfloat16 params and gradients, training then takes 8 bytes per
            parameter.

    Examples:
        >>> tx, params = schedule_free_muon(1.0), jnp.zeros((1, 2))
        >>> updates, _ = tx.update(jnp.array([[3.0, 4.0]]), tx.init(params), params)
        >>> print(f"{updates[0, 0] / updates[0, 1]:.2f}")  # Adam's would be 1
        0.75
    """
    b1 = _make_default_beta(inv_gamma=10) if b1 is None else b1
    adam = _build_adam(momentum, b2, eps, state_dtype)
    mean = build_momentum(momentum, True, True, _get_float_dtype(state_dtype))
    rms = validation.check_number("consistent_rms", consistent_rms, 0, ends="()")

    def build_direction(params: PyTree) -> optax.GradientTransformation:
        dimension_numbers = evaluate_mask(muon_weight_dimension_numbers, params)
        matrices = muon.find_matrices(dimension_numbers, params)
        return muon.build_muon(matrices, mean, adam, rms)

    rate = _make_warmup_schedule(learning_rate, warmup_steps)
    return _build_alias(
        build_direction, rate, weight_decay, mask, profile, b1, state_dtype
    )


def _build_alias(
    build_direction: Callable[[PyTree], optax.GradientTransformation],
    rate: optax.Schedule,
    weight_decay: optax.ScalarOrSchedule,
    mask: Mask,
    profile: profiles.Profile,
    b1: optax.ScalarOrSchedule,
    state_dtype: DTypeLike | None,
) -> optax.GradientTransformationExtraArgs:
    """Wraps the chain of a direction, the weight decay and the learning rate."""
    weight_decay = check_factor("weight_decay", weight_decay)
    offset_dtype = _get_float_dtype(state_dtype)

    def build(params: PyTree) -> optax.GradientTransformationExtraArgs:
        inner = optax.chain(
            build_direction(params),
            optax.add_decayed_weights(weight_decay, evaluate_mask(mask, params)),
            optax.scale_by_learning_rate(rate),
        )
        return build_schedule_free(inner, profile, "b1", b1, offset_dtype)

    build(None)  # checks the arguments now
    return build_for_params(build)


def _make_default_beta(inv_gamma: int) -> optax.Schedule:
    return schedules.ema_power_warmup(1.0, power=0.3, inv_gamma=inv_gamma)


def _build_adam(
    momentum: Any, b2: Any, eps: Scalar, state_dtype: DTypeLike | None
) -> optax.GradientTransformation:
    if not callable(momentum):  # Adam's own error would name b1, which is β here
        validation.check_decay("momentum", momentum)
    return build_adam(momentum, b2, eps, 0.0, None, False, state_dtype)


def _get_float_dtype(state_dtype: DTypeLike | None) -> DTypeLike | None:
    """Returns the dtype of the state other than Adam's, which alone can be packed."""
    return "bfloat16" if validation.is_8_bit_dtype(state_dtype) else state_dtype


def _make_warmup_schedule(
    learning_rate: optax.ScalarOrSchedule, warmup_steps: Count | None
) -> optax.Schedule:
    """Returns a schedule in all cases, so that the state's structure is the same."""
    rate = check_factor("learning_rate", learning_rate)
    length = 0 if warmup_steps is None else warmup_steps
    length = validation.check_count("warmup_steps", length, 0)

    def compute_rate(count: Any) -> Any:
        fraction = jnp.where(count < length, count / jnp.maximum(length, 1), 1)
        return fraction * (rate(count) if callable(rate) else rate)

    return compute_rate
