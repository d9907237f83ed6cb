"""Complete optimizers: a `scale_by_*` transformation chained with a learning rate."""

from collections.abc import Callable
from typing import Any

import jax
import optax
from jax.typing import DTypeLike

from emaopt._core.trees.paths import PyTree
from emaopt._core.validation import Scalar, check_moment_dtype, check_numbers
from emaopt._optimizers import mixed_precision
from emaopt._optimizers.adam import build_adam
from emaopt._optimizers.mixed_precision import StochasticRoundingState, upcast_chain
from emaopt._optimizers.momentum import TraceState, build_momentum, build_trace
from emaopt._optimizers.rmsprop import build_rmsprop


def sgd(
    learning_rate: optax.ScalarOrSchedule | None,
    momentum: optax.ScalarOrSchedule | None = None,
    nesterov: bool = False,
    accumulator_dtype: DTypeLike | None = None,
    *,
    state_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Gradient descent, as `optax.sgd`: `t ← momentum·t + g`, and a step of `−lr·t`.

    Args:
        learning_rate: A number, an array, a schedule, or `None` to leave the scaling
            and the change of sign to a later transformation.
        momentum: A number in [-1, 1], a schedule, or `None` for no momentum.
        nesterov: Whether to step along `momentum·t + g` instead.
        accumulator_dtype: Optax's name for `state_dtype`, which it overrides.
        state_dtype: The dtype of t. By default the params', and at least float32.

    Examples:
        >>> tx = sgd(0.5)
        >>> print(tx.update(3.0, tx.init(0.0))[0])
        -1.5
    """
    dtype = check_moment_dtype("accumulator_dtype", accumulator_dtype, state_dtype)
    if momentum is None:
        is_constant = learning_rate is not None and not callable(learning_rate)
        first = mixed_precision.upcast_gradients(counts_updates=is_constant)
    else:
        first = build_trace(momentum, nesterov, dtype)
    transforms = first, _scale_by_learning_rate(learning_rate)
    return upcast_chain(transforms, _get_sgd_count, rounds=learning_rate is not None)


def momentum(
    learning_rate: optax.ScalarOrSchedule | None,
    decay: optax.ScalarOrSchedule = 0.9,
    *,
    nesterov: bool = False,
    debias: bool = False,
    state_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Momentum as an average: `v ← β·v + (1 − β)·g`, and a step of `−lr·v`.

    Unlike `sgd`'s momentum, changing β does not change the size of the steps.

    Args:
        learning_rate: A number, an array, a schedule, or `None` to leave the scaling
            and the change of sign to a later transformation.
        decay: β, in [0, 1), or a schedule.
        nesterov: Whether to step along `β·v + (1 − β)·g` instead.
        debias: Whether to divide by the total weight so far, so that the first steps
            are as large as the later ones.
        state_dtype: The dtype of v. By default the params', and at least float32.

    Examples:
        >>> tx = momentum(1.0, decay=0.75)
        >>> print(tx.update(2.0, tx.init(0.0))[0])
        -0.5
    """
    scale = build_momentum(decay, nesterov, debias, state_dtype)
    transforms = scale, _scale_by_learning_rate(learning_rate)
    return upcast_chain(transforms, _get_scale_count, rounds=learning_rate is not None)


def rmsprop(
    learning_rate: optax.ScalarOrSchedule | None,
    decay: optax.ScalarOrSchedule = 0.9,
    eps: Scalar = 1e-8,
    initial_scale: Scalar = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: optax.ScalarOrSchedule | None = None,
    nesterov: bool = False,
    bias_correction: bool = False,
    *,
    state_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """RMSProp, as `optax.rmsprop`: `ν ← d·ν + (1 − d)·g²`; a step of `−lr·g/√(ν+ε)`.

    It is from Tieleman and Hinton's lecture of 2012. The centered form is Graves's
    (arXiv:1308.0850).

    Args:
        learning_rate: A number, an array, a schedule, or `None` to leave the scaling
            and the change of sign to a later transformation.
        decay: d, in [0, 1), or a schedule.
        eps: ε, which keeps the step finite.
        initial_scale: The initial value of ν.
        eps_in_sqrt: If false, the divisor is `√ν + ε`, as in PyTorch.
        centered: Whether ν is the gradient's variance rather than its mean square.
        momentum: β in [-1, 1] or a schedule, to move by `t ← β·t + step` instead.
        nesterov: Whether that momentum looks one step ahead, to `β·t + step`.
        bias_correction: Whether to divide ν by the total weight so far.
        state_dtype: The dtype of all moments. By default the params', and at least
            float32.

    Examples:
        >>> tx = rmsprop(1.0, decay=0.75, eps=0.0)
        >>> print(f"{tx.update(3.0, tx.init(0.0))[0]:.4f}")
        -2.0000
    """
    scale = build_rmsprop(
        decay, eps, initial_scale, eps_in_sqrt, bias_correction, centered, state_dtype
    )
    trace = None if momentum is None else build_trace(momentum, nesterov, state_dtype)
    transforms = (
        scale,
        _scale_by_learning_rate(learning_rate),
        trace or optax.identity(),
    )
    return upcast_chain(transforms, _get_scale_count, rounds=learning_rate is not None)


def adam(
    learning_rate: optax.ScalarOrSchedule | None,
    b1: optax.ScalarOrSchedule = 0.9,
    b2: optax.ScalarOrSchedule = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    state_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Adam, as `optax.adam`: a step of `−lr·m / (√(v + eps_root) + eps)`.

    m and v are the debiased running means of the gradient and of its square (Kingma and
    Ba, arXiv:1412.6980).

    Args:
        learning_rate: A number, an array, a schedule, or `None` to leave the scaling
            and the change of sign to a later transformation.
        b1: The decay of m, in [0, 1), or a schedule.
        b2: The decay of v, in [0, 1), or a schedule.
        eps: Keeps the step finite. With `"8bit"` it must be at least 1e-12.
        eps_root: Keeps the step's own derivative finite, for meta-learning.
        mu_dtype: The dtype of m alone, if it is not `state_dtype`.
        nesterov: Whether to look one step ahead in m (NAdam).
        state_dtype: The dtype of both moments. By default the params', and at least
            float32. `"bfloat16"` halves the memory, and `"8bit"` halves it again.

    Examples:
        >>> tx = adam(0.1)
        >>> print(f"{tx.update(1000.0, tx.init(0.0))[0]:.4f}")
        -0.1000
    """
    scale = build_adam(b1, b2, eps, eps_root, mu_dtype, nesterov, state_dtype)
    transforms = scale, _scale_by_learning_rate(learning_rate)
    return upcast_chain(transforms, _get_scale_count, rounds=learning_rate is not None)


def adamw(
    learning_rate: optax.ScalarOrSchedule | None,
    b1: optax.ScalarOrSchedule = 0.9,
    b2: optax.ScalarOrSchedule = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: optax.ScalarOrSchedule = 1e-4,
    mask: PyTree | Callable[[PyTree], PyTree] | None = None,
    *,
    nesterov: bool = False,
    state_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """AdamW, as `optax.adamw`: a step of `−lr·(m / (√v + eps) + weight_decay·θ)`.

    m and v are the debiased running means of the gradient and of its square (Loshchilov
    and Hutter, arXiv:1711.05101). The steps of 16-bit params are rounded
    stochastically, so that neither they nor the weight decay are lost.

    Args:
        learning_rate: A number, an array, a schedule, or `None` to leave the scaling
            and the change of sign to a later transformation.
        b1: The decay of m, in [0, 1), or a schedule.
        b2: The decay of v, in [0, 1), or a schedule.
        eps: Keeps the step finite. With `"8bit"` it must be at least 1e-12.
        eps_root: Keeps the step's own derivative finite, for meta-learning.
        mu_dtype: The dtype of m alone, if it is not `state_dtype`.
        weight_decay: A number or a schedule.
        mask: A tree of booleans, true for the leaves to decay, or a function of the
            params that returns one.
        nesterov: Whether to look one step ahead in m (NAdam).
        state_dtype: The dtype of both moments. By default the params', and at least
            float32. `"bfloat16"` halves the memory, and `"8bit"` halves it again.

    Examples:
        >>> tx = adamw(0.5, weight_decay=0.25)
        >>> print(tx.update(0.0, tx.init(8.0), 8.0)[0])
        -1.0
    """
    scale = build_adam(b1, b2, eps, eps_root, mu_dtype, nesterov, state_dtype)
    weight_decay = check_factor("weight_decay", weight_decay)
    scale_by_rate = _scale_by_learning_rate(learning_rate)

    def build_chain(params: PyTree) -> optax.GradientTransformationExtraArgs:
        decay = optax.add_decayed_weights(weight_decay, evaluate_mask(mask, params))
        transforms, rounds = (scale, decay, scale_by_rate), learning_rate is not None
        return upcast_chain(transforms, _get_scale_count, rounds=rounds)

    return build_for_params(build_chain)


def build_for_params(
    build: Callable[[PyTree], optax.GradientTransformationExtraArgs],
) -> optax.GradientTransformationExtraArgs:
    """Returns a transformation that delegates each call to `build(params)`."""

    def init(params: PyTree) -> optax.OptState:
        return build(params).init(params)

    def update(
        updates: PyTree, state: optax.OptState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, optax.OptState]:
        return build(params).update(updates, state, params, **extra_args)

    return optax.GradientTransformationExtraArgs(init, update)


def evaluate_mask(mask: Any, params: PyTree) -> Any:
    """Calls a `mask` function early: it may test dtypes, and a chain sees float32."""
    is_function = all(map(callable, jax.tree.leaves(mask)))  # not a callable pytree
    if callable(mask) and is_function and jax.tree.leaves(params):
        return mask(mixed_precision.select_numeric_leaves(params))
    return mask


def _get_scale_count(state: optax.OptState) -> jax.Array:
    """Returns `count` of the `scale_by_*` transformation that begins the chain."""
    return state[0].count


def _get_sgd_count(state: optax.OptState) -> jax.Array:
    """Returns the update count of `sgd`, from the transformation that keeps one."""
    match state:
        case (TraceState(trace_step=count) | StochasticRoundingState(count), _):
            return count
        case (_, optax.ScaleByScheduleState(count=count)):
            return count
    raise ValueError(
        "state has no counter, which sgd needs to round 16-bit params. Migrate it with "
        "state = emaopt.carry_over(state, tx.init(params))."
    )


def _scale_by_learning_rate(rate: Any) -> optax.GradientTransformation:
    checked = None if rate is None else check_factor("learning_rate", rate)
    return optax.scale_by_learning_rate(checked)


def check_factor(name: str, factor: optax.ScalarOrSchedule) -> optax.ScalarOrSchedule:
    # Accept any sign, as Optax does: a negative learning rate gives gradient ascent.
    return factor if callable(factor) else check_numbers(name, factor)
