"""Schedule-free training, in which an average is part of the optimizer.

The inner optimizer moves the iterate z. x is the average of z, and the params are
y = (1 − β)·z + β·x. The state stores only the offset z − x. It starts at zero and stays
small, and only the fraction 1 − β of its rounding error reaches x, so it fits bfloat16.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from emaopt import profiles
from emaopt._averaging import clock, registry
from emaopt._averaging.transform import match_stored_leaves
from emaopt._core import xla
from emaopt._core.decay import convert_decay_to_rate, evaluate_rate
from emaopt._core.dtypes import get_weight_dtype, upcast_to_float32
from emaopt._core.stochastic_rounding import (
    NoiseStream,
    RoundingNoise,
    generate_rounding_noise,
)
from emaopt._core.storage import Storage, load_mean, store_mean
from emaopt._core.trees import paths
from emaopt._core.trees.leaves import is_inexact
from emaopt._core.trees.paths import KeyPath, Leaves, PyTree, unbox_leaf
from emaopt._core.validation import check_state_dtype
from emaopt._optimizers import mixed_precision
from emaopt._optimizers.mixed_precision import select_numeric_leaves, upcast_tree

DEFAULT_PROFILE = profiles.power_ema(0.22)


class ScheduleFreeState(NamedTuple):
    """The state of `schedule_free`. Its field names are the checkpoint format.

    Attributes:
        lagged_offset: The iterate z minus the average of the iterates before it, with
            `None` for each leaf that is not a float.
        iterate_weight: The weight c of z in the average x, so that z − x is
            `(1 − c)·lagged_offset`.
        iterate_fraction: 1 − β, the fraction of z in the current params.
        iterate_clock: The current position in the profile.
        inner_state: The wrapped optimizer's state.
    """

    lagged_offset: PyTree
    iterate_weight: jax.Array
    iterate_fraction: jax.Array
    iterate_clock: clock.Clock
    inner_state: optax.OptState


def schedule_free(
    optimizer: optax.GradientTransformation,
    profile: profiles.Profile = DEFAULT_PROFILE,
    *,
    interpolation: optax.ScalarOrSchedule = 0.8,
    state_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Replaces the decay of the learning rate of `optimizer` by an average.

    `optimizer` moves an iterate z, at a constant rate. x is the average of z, and the
    params, at which you take gradients, are `(1 − β)·z + β·x`. **Evaluate x**, which
    `averaged_params` returns. The steps of 16-bit params are rounded stochastically.

    With `profiles.polyak()` this is Schedule-Free (Defazio et al., arXiv:2405.15682),
    and with `profiles.ema(d)` Generalized Primal Averaging (arXiv:2512.17131).

    Args:
        optimizer: A complete optimizer, with its learning rate. It receives z as its
            params, so weight decay acts on z. Both z and the gradients are at least
            float32. Extra arguments of `update` reach it unchanged.
        profile: The weights of the iterates in x, from `emaopt.profiles`. By default
            `power_ema(0.22)`, which forgets the start and needs no run length.
        interpolation: β, in [0, 1], or a schedule. At 0 the params are z, and at 1 x.
        state_dtype: The dtype of the stored offset z − x. By default the params', and
            at least float32. `"bfloat16"` halves its memory.

    Examples:
        >>> import emaopt
        >>> tx = schedule_free(optax.sgd(1.0), profiles.polyak(), interpolation=0.5)
        >>> params = jnp.array(0.0)
        >>> state = tx.init(params)
        >>> for _ in range(4):  # z goes 1, 2, 3, 4
        ...     updates, state = tx.update(jnp.array(-1.0), state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> print(params, emaopt.averaged_params(state, params))
        3.25 2.5
    """
    inner = optax.with_extra_args_support(optimizer)

    def update(updates: PyTree, state: Any, params: PyTree, **extra_args: Any) -> tuple:
        gradients = upcast_tree(updates, "updates")
        return inner.update(gradients, state, params, **extra_args)

    upcasting = optax.GradientTransformationExtraArgs(inner.init, update)
    return build_schedule_free(
        upcasting, profile, "interpolation", interpolation, state_dtype
    )


def build_schedule_free(
    inner: optax.GradientTransformationExtraArgs,
    profile: profiles.Profile,
    beta_name: str,
    beta: optax.ScalarOrSchedule,
    state_dtype: DTypeLike | None,
) -> optax.GradientTransformationExtraArgs:
    """Builds `schedule_free` around an `inner` that upcasts the gradients itself."""
    period = profiles.check_profile(profile).get_update_period()
    fraction = convert_decay_to_rate(beta_name, beta, ends="[]")
    storage = Storage(check_state_dtype(state_dtype))

    def init_leaf(leaf: Any) -> jax.Array | None:
        return storage.full_like(leaf, 0) if is_inexact(leaf) else None

    def init(params: PyTree) -> ScheduleFreeState:
        inner_state = inner.init(select_numeric_leaves(upcast_tree(params, "params")))
        _reject_inner_average(inner_state)
        dtype = get_weight_dtype(params)
        return ScheduleFreeState(
            lagged_offset=paths.map_checked(init_leaf, params, "params"),
            iterate_weight=jnp.ones((), dtype),
            iterate_fraction=jnp.ones((), dtype),  # irrelevant while the offset is 0
            iterate_clock=clock.init_clock(profile, dtype),
            inner_state=inner_state,
        )

    def update(
        updates: PyTree, state: Any, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, ScheduleFreeState]:
        offsets, values = match_stored_leaves(state.lagged_offset, params)
        updates = paths.check_tree(updates, "updates")
        old_weight, old_fraction = state.iterate_weight, state.iterate_fraction
        factor = (1 - old_fraction) * (1 - old_weight)
        iterates = {p: _add_offset(x, offsets[p], factor) for p, x in values.items()}
        gradients, numeric_params = select_numeric_leaves((updates, params))
        iterate_tree = paths.replace_leaves(numeric_params, iterates)
        steps, inner_state = inner.update(
            gradients, state.inner_state, iterate_tree, **extra_args
        )

        count = state.iterate_clock.step
        new_clock, weight = clock.advance_clock(profile, state.iterate_clock, period)
        new_fraction = evaluate_rate(beta_name, fraction, count, weight.dtype)
        # With the step u and the new lagged offset s, x moves by `weight * s`, and z by
        # u. In this form the update of y needs no old offset, and has no cancellation.
        offset_factor = new_fraction - old_fraction + weight * (1 - new_fraction)
        leaves = paths.remap_paths(paths.flatten_by_path(steps), offsets)
        moved = {p: leaves[p] for p in offsets if is_inexact(leaves.get(p))}
        scalars = old_weight, old_fraction, offset_factor
        moved, offsets = _apply_steps(moved, offsets, scalars, count)
        steps = paths.replace_leaves(steps, moved)
        return mixed_precision.finish_updates(steps, updates, params, count), (
            ScheduleFreeState(
                paths.replace_leaves(state.lagged_offset, offsets),
                weight,
                new_fraction,
                new_clock,
                inner_state,
            )
        )

    return optax.GradientTransformationExtraArgs(init, update)


def _reject_inner_average(inner_state: optax.OptState) -> None:
    """Raises if an average would see z in `update`, but the params when it is read."""
    for getters in registry.AVERAGES_BY_PRIORITY.values():
        for state_type in getters:
            if paths.find_states(inner_state, state_type):
                raise ValueError(
                    f"optimizer contains an average ({state_type.__name__}), which "
                    "would not receive the params inside schedule_free. Remove it, or "
                    "chain it after schedule_free."
                )


@jax.jit
def _add_offset(param: jax.Array, offset: jax.Array, factor: ArrayLike) -> jax.Array:
    """Returns `param + factor * offset`, in the compute dtype of `param`."""
    param = upcast_to_float32(param)
    factor = jnp.expand_dims(factor, range(jnp.ndim(factor), param.ndim))  # if vmapped
    return param + (factor * load_mean(offset)).astype(param.dtype)


# Jitted so that an eager `update` does not recompile each `cond` on each call.
@jax.jit
def _apply_steps(
    steps: Leaves, offsets: Leaves, scalars: tuple, count: jax.Array
) -> tuple[Leaves, Leaves]:
    """Returns the params' updates and the new offsets, for the iterates' `steps`."""
    noise = generate_rounding_noise(count, NoiseStream.OFFSET)

    def apply_step(path: KeyPath, step: jax.Array, offset: jax.Array) -> tuple:
        return _apply_step(step, offset, scalars, noise)

    steps = jax.tree.map(upcast_to_float32, steps)
    return xla.replace_sequentially_on_cpu(count >= 0, apply_step, steps, offsets)


@jax.jit
def _apply_step(
    step: jax.Array, stored: jax.Array, scalars: tuple, noise: RoundingNoise
) -> tuple[jax.Array, jax.Array]:
    weight, fraction, offset_factor = (x.astype(step.real.dtype) for x in scalars)
    offset = load_mean(stored)
    # `(1 - weight) * offset` would round a small weight.
    stored = store_mean(offset + (step - weight * offset), stored, noise)
    update = fraction * step + offset_factor * load_mean(stored)
    return update.astype(step.dtype), stored


@functools.partial(jax.jit, static_argnames="dtype")
def _evaluate_offset(
    offset: jax.Array, param: jax.Array, factor: ArrayLike, dtype: DTypeLike
) -> jax.Array:
    return _add_offset(param, offset, factor).astype(dtype)


@functools.partial(jax.jit, static_argnames="dtype")
def _evaluate_iterate(
    iterate: jax.Array, param: jax.Array, factor: ArrayLike, dtype: DTypeLike
) -> jax.Array:
    if not is_inexact(param):
        return param
    offset = load_mean(iterate) - upcast_to_float32(param)
    return _evaluate_offset(offset, param, factor, dtype)


def _get_stored_average(state: ScheduleFreeState) -> registry.StoredAverage:
    weight, fraction = map(unbox_leaf, (state.iterate_weight, state.iterate_fraction))
    clock.check_profile_stayed_valid(weight)
    factor = fraction * (weight - 1)
    return registry.StoredAverage(state.lagged_offset, factor, _evaluate_offset)


def _get_optax_average(state: Any) -> registry.StoredAverage:
    beta = upcast_to_float32(unbox_leaf(state.b1))
    return registry.StoredAverage(state.z, (beta - 1) / beta, _evaluate_iterate)


# It ranks with `AverageState`, so that the two can cover different leaves. Optax's
# ranks lower: an average that is chained after it is what the caller means to read.
registry.register_average(ScheduleFreeState, _get_stored_average, priority=100)
registry.register_average(optax.contrib.ScheduleFreeState, _get_optax_average, 50)
registry.register_migration(ScheduleFreeState)
