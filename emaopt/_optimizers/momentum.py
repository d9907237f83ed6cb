"""Momentum, as a running mean of the gradient and as a decaying sum."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from emaopt._averaging.registry import Fields, register_migration
from emaopt._core.decay import convert_decay_to_rate, evaluate_rate
from emaopt._core.dtypes import get_weight_dtype
from emaopt._core.lerp import lerp
from emaopt._core.stochastic_rounding import generate_rounding_noise
from emaopt._core.storage import Storage
from emaopt._core.trees.paths import PyTree
from emaopt._core.validation import check_state_dtype
from emaopt._optimizers import moments
from emaopt._optimizers.moments import init_moment, update_moments


class ScaleByMomentumState(NamedTuple):
    """The state of `scale_by_momentum`.

    Attributes:
        count: The number of updates so far.
        mu: The running mean of the gradient, initialized to zero.
        mu_weight: The total weight in `mu`; `1 − decayᶜᵒᵘⁿᵗ` for a constant decay.
    """

    count: jax.Array  # type: ignore[assignment]
    mu: PyTree
    mu_weight: jax.Array


class TraceState(NamedTuple):
    """The state of `sgd`'s and `rmsprop`'s momentum.

    Attributes:
        trace_step: The number of updates so far. It is not named `count`, which
            `optax.tree.get` would then find twice beside a learning-rate schedule or in
            `rmsprop`.
        trace: The decaying sum of the updates.
    """

    trace_step: jax.Array
    trace: PyTree


def _convert_mean(source: Fields, target: Fields) -> Fields:
    """Provides the mean under both names: `optax.EmaState` calls `mu` `ema`."""
    mean = source["ema"] if "ema" in source else source["mu"]
    return moments.add_missing_weights(source, target) | {"mu": mean, "ema": mean}


register_migration(ScaleByMomentumState, optax.EmaState, convert=_convert_mean)
register_migration(TraceState, optax.TraceState)


def scale_by_momentum(
    decay: optax.ScalarOrSchedule = 0.9,
    *,
    nesterov: bool = False,
    debias: bool = False,
    state_dtype: DTypeLike | None = None,
) -> optax.GradientTransformation:
    """Replaces the gradient g by its running mean, `v ← β·v + (1 − β)·g`.

    It has no learning rate, so that you can build your own chain around it.

    Args:
        decay: β, in [0, 1), or a schedule.
        nesterov: Whether to return `β·v + (1 − β)·g` instead.
        debias: Whether to divide by the total weight so far, so that the first results
            are as large as the later ones.
        state_dtype: The dtype of v. By default the params', and at least float32.

    Examples:
        >>> tx = scale_by_momentum(0.75)
        >>> print(tx.update(2.0, tx.init(0.0))[0])
        0.5
    """
    return moments.keep_dtypes(build_momentum(decay, nesterov, debias, state_dtype))


def build_momentum(
    decay: optax.ScalarOrSchedule, nesterov: bool, debias: bool, state_dtype: Any
) -> optax.GradientTransformation:
    """Builds `scale_by_momentum` with updates of at least float32."""
    rate_or_schedule = convert_decay_to_rate("decay", decay)
    storage = Storage(check_state_dtype(state_dtype))

    def init(params: PyTree) -> ScaleByMomentumState:
        mu, count = init_moment(params, storage), jnp.zeros((), jnp.int32)
        return ScaleByMomentumState(count, mu, moments.init_total_weight(params))

    def update(updates: PyTree, state: Any, params: PyTree = None) -> tuple:
        count, mu, mu_weight = state
        rate = evaluate_rate("decay", rate_or_schedule, count, mu_weight.dtype)
        noise = generate_rounding_noise(count)
        mu_weight = moments.update_total_weight(mu_weight, rate, count, noise)
        correction = 1 / (lerp(mu_weight, 1, rate) if nesterov else mu_weight)

        def compute_direction(g: jax.Array, mu: jax.Array) -> jax.Array:
            mean = lerp(mu, g, rate) if nesterov else mu
            return mean * correction if debias else mean

        updates, mu = update_moments(
            lambda g, mu: [lerp(mu, g, rate)], compute_direction, updates, [mu], noise
        )
        return updates, ScaleByMomentumState(optax.safe_increment(count), mu, mu_weight)

    return optax.GradientTransformation(init, update)


def build_trace(
    momentum: optax.ScalarOrSchedule, nesterov: bool, dtype: Any
) -> optax.GradientTransformation:
    """Builds classical momentum, `t ← β·t + g`, with updates of at least float32."""
    rate = convert_decay_to_rate("momentum", momentum, low=-1, ends="[]")

    def init(params: PyTree) -> TraceState:
        return TraceState(jnp.zeros((), jnp.int32), init_moment(params, Storage(dtype)))

    def update(updates: PyTree, state: TraceState, params: PyTree = None) -> tuple:
        step, weight_dtype = state.trace_step, get_weight_dtype(state.trace)
        beta = 1 - evaluate_rate("momentum", rate, step, weight_dtype, low=-1)
        updates, trace = update_moments(
            lambda g, total: [beta * total + g],
            lambda g, total: beta * total + g if nesterov else total,
            updates,
            [state.trace],
            generate_rounding_noise(step),
        )
        return updates, TraceState(optax.safe_increment(step), trace)

    return optax.GradientTransformation(init, update)
