"""The transformation that keeps an average of the params, and its aliases."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from emaopt import profiles
from emaopt._averaging import clock, registry
from emaopt._core import stochastic_rounding, storage, xla
from emaopt._core.dtypes import get_weight_dtype, has_lower_precision
from emaopt._core.lerp import lerp_finite
from emaopt._core.trees import matching, paths
from emaopt._core.trees.leaves import is_inexact
from emaopt._core.trees.paths import KeyPath, Leaves, PyTree
from emaopt._core.validation import Count, Scalar, check_state_dtype, is_traced


class AverageState(NamedTuple):
    """The state of `average`. Its field names are the checkpoint format.

    Attributes:
        lagged_average: The average as of its last update, with `None` for each leaf
            that is not a float. Read it with `averaged_params`, which includes the
            current params.
        pending_weight: The weight of the next params, compounded since the last update
            of `lagged_average`.
        fold_index: The number of updates of `lagged_average` modulo 2³⁰, which selects
            the next rounding noise.
        average_clock: The current position in the profile.
    """

    lagged_average: PyTree
    pending_weight: jax.Array
    fold_index: jax.Array
    average_clock: clock.Clock


@functools.partial(jax.jit, static_argnames="dtype")
def compute_current_average(
    stored: jax.Array, value: jax.Array, weight: ArrayLike, dtype: DTypeLike
) -> jax.Array:
    """Lerps the mean `stored` to `value` by `weight`. Non-finite values propagate."""
    mean = storage.load_mean(stored)
    weight = jnp.expand_dims(weight, range(jnp.ndim(weight), mean.ndim))  # if vmapped
    result = lerp_finite(mean, value, weight)
    current = value.astype(result.dtype)
    if has_lower_precision(stored, value):
        # Return `value` where it rounds to the stored mean, so a frozen leaf is exact.
        is_same = storage.round_like_stored(value, stored) == mean
        correction = jnp.where(is_same, current - result, xla.NEGATIVE_ZERO)
        result += jax.lax.stop_gradient(correction)
    result = jnp.where(jnp.isfinite(current) & jnp.isfinite(mean), result, current)
    return jnp.where(jnp.isnan(weight), jnp.nan, result).astype(dtype)


def get_stored_average(state: AverageState) -> registry.StoredAverage:
    weight = paths.unbox_leaf(state.pending_weight)
    clock.check_profile_stayed_valid(weight)
    return registry.StoredAverage(state.lagged_average, weight, compute_current_average)


registry.register_average(AverageState, get_stored_average, priority=100)
registry.register_migration(AverageState)


def average(
    profile: profiles.Profile,
    *,
    every: Count = 1,
    state_dtype: DTypeLike | None = None,
    offload: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Keeps an average of the params, and passes the updates through unchanged.

    It averages the params that `update` receives, so it is correct at any position in
    a chain. It counts calls of `update`, so it goes inside `optax.MultiSteps`. Read it
    with `averaged_params`.

    Args:
        profile: The weights, from `emaopt.profiles`.
        every: Update the stored average on one step in this many. The window length is
            unchanged: each update takes the combined weight of the steps it represents.
        state_dtype: The stored dtype. By default the params', and at least float32.
            `"bfloat16"` halves the memory.
        offload: Whether to keep the average in the host's pinned memory. Each of its
            updates copies it to the device and back, so increase `every` too.

    Examples:
        >>> import emaopt
        >>> tx = optax.chain(optax.sgd(1.0), emaopt.average(emaopt.profiles.polyak()))
        >>> params = jnp.array(0.0)
        >>> state = tx.init(params)
        >>> for _ in range(4):  # the params go 1, 2, 3, 4
        ...     updates, state = tx.update(jnp.array(-1.0), state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> print(emaopt.averaged_params(state, params))
        2.5
    """
    stride = profiles.check_profile(profile).get_update_period(every)
    mean_storage = storage.Storage(check_state_dtype(state_dtype), offload)
    skips_steps = offload or is_traced(stride) or stride > 1

    def init_leaf(leaf: Any) -> jax.Array | None:
        return mean_storage.make_copy(leaf) if is_inexact(leaf) else None

    def init(params: PyTree) -> AverageState:
        if offload and paths.is_placeholder(params):
            raise ValueError(
                "optax.tree_map_params does not support offload=True: it would assign "
                "the params' device shardings to the average. Initialize the state "
                "without out_shardings, and take them from it: "
                "jax.tree.map(lambda x: x.sharding, jax.jit(tx.init)(params))."
            )
        dtype = get_weight_dtype(params)
        return AverageState(
            lagged_average=paths.map_checked(init_leaf, params, "params"),
            # The first update overwrites the copy, so θ₀ need not be known yet.
            pending_weight=jnp.ones((), dtype),
            fold_index=jnp.zeros((), jnp.int32),
            average_clock=clock.init_clock(profile, dtype),
        )

    def update(
        updates: PyTree, state: AverageState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, AverageState]:
        means, values = match_means_with_params(state, params)
        means = jax.tree.map(mean_storage.move_to_memory_space, means)
        old_clock, weight = state.average_clock, state.pending_weight
        new_clock, next_weight = clock.advance_clock(profile, old_clock, stride)

        # weight == 1 initializes the average, so apply it even if phase != 0.
        is_due = (old_clock.phase == 0) | (weight == 1)
        # Skip the update if weight == 0, or if next_weight == 1 will overwrite it.
        is_due &= (weight > 0) & (next_weight != 1)
        means, is_done = _update_means_if(
            is_due, means, values, weight, state.fold_index, skips_steps=skips_steps
        )
        return xla.add_dependency(is_done, updates), AverageState(
            paths.replace_leaves(state.lagged_average, means),
            _compound_weights(jnp.where(is_due, 0, weight), next_weight),
            stochastic_rounding.increment_noise_index(state.fold_index, is_due),
            new_clock,
        )

    return optax.GradientTransformationExtraArgs(init, update)


def ema(
    decay: optax.ScalarOrSchedule,
    *,
    init: profiles.EmaInit = "debias",
    start: Count = 0,
    every: Count = 1,
    state_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Keeps an exponential moving average of the params: `a ← d·a + (1 − d)·θ`.

    Its window is about `1 / (1 − d)` steps. Put it anywhere in a chain, and read it
    with `averaged_params`. `optax.ema` is different: it smooths the updates.

    Args:
        decay: d, the weight of the previous average: in [0, 1), or a schedule.
        init: How the average is initialized. `"debias"` starts at zero and divides by
            the total weight so far. `"initial_params"` starts at the initial params,
            and `"first_update"` at those after one update.
        start: The step after which averaging begins.
        every: Update the stored average on one step in this many, which is faster on
            a CPU and for large models. The window length is unchanged.
        state_dtype: The stored dtype. By default the params', and at least float32.
            `"bfloat16"` halves the memory.

    Examples:
        >>> import emaopt
        >>> tx = emaopt.ema(0.5)
        >>> state = tx.init(0.0)
        >>> for params in (0.0, 1.0, 2.0, 3.0):
        ...     _, state = tx.update(0.0, state, params)
        >>> print(f"{emaopt.averaged_params(state, 4.0):.2f}")
        3.27
    """
    profile = profiles.ema(decay, init=init, start=start)
    return average(profile, every=every, state_dtype=state_dtype)


def polyak(
    *, start: Count = 0, every: Count = 1, state_dtype: DTypeLike | None = None
) -> optax.GradientTransformationExtraArgs:
    """Keeps the uniform mean of the params after each update: `(θ₁ + … + θₜ) / t`.

    This is Polyak averaging (Polyak and Juditsky, 1992). Put it anywhere in a chain,
    and read it with `averaged_params`.

    Args:
        start: The step after which averaging begins.
        every: Update the stored average on one step in this many, which is faster on
            a CPU and for large models. The window length is unchanged.
        state_dtype: The stored dtype. By default the params', and at least float32.
            `"bfloat16"` halves the memory.

    Examples:
        >>> import emaopt
        >>> tx = emaopt.polyak(start=2)
        >>> state = tx.init(0.0)
        >>> for params in (0.0, 1.0, 2.0, 3.0):
        ...     _, state = tx.update(0.0, state, params)
        >>> print(f"{emaopt.averaged_params(state, 4.0):.2f}")
        3.50
    """
    return average(profiles.polyak(start=start), every=every, state_dtype=state_dtype)


def swa(
    *, period: Count, start: Count = 0, state_dtype: DTypeLike | None = None
) -> optax.GradientTransformationExtraArgs:
    """Keeps the uniform mean of the params at every `period`-th step.

    This is stochastic weight averaging (Izmailov et al., arXiv:1803.05407). Put it
    anywhere in a chain, and read it with `averaged_params`.

    Args:
        period: The steps between samples. `emaopt.schedules.swa_cycle` gives a learning
            rate that is lowest at each of them.
        start: The step after which averaging begins.
        state_dtype: The stored dtype. By default the params', and at least float32.
            `"bfloat16"` halves the memory.

    Examples:
        >>> import emaopt
        >>> tx = emaopt.swa(period=2)
        >>> state = tx.init(0.0)
        >>> for params in (0.0, 1.0, 2.0, 3.0):
        ...     _, state = tx.update(0.0, state, params)
        >>> print(f"{emaopt.averaged_params(state, 4.0):.2f}")
        3.00
    """
    return average(profiles.swa(period=period, start=start), state_dtype=state_dtype)


def power_ema(
    sigma_rel: Scalar = 0.1,
    *,
    start: Count = 0,
    every: Count = 1,
    state_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Keeps an average whose window grows with the run, so that it suits any length.

    It is an EMA with the decay `(1 − 1/k)^(γ+1)` at step k, where γ follows from
    `sigma_rel` (Karras et al., arXiv:2312.02696). Put it anywhere in a chain, and read
    it with `averaged_params`.

    Args:
        sigma_rel: The width: the standard deviation of the weights over the steps, as a
            fraction of the run so far. It is at most 0.289, which is the uniform mean.
        start: The step after which averaging begins.
        every: Update the stored average on one step in this many, which is faster on
            a CPU and for large models. The window length is unchanged.
        state_dtype: The stored dtype. By default the params', and at least float32.
            `"bfloat16"` halves the memory.

    Examples:
        >>> import emaopt
        >>> tx = emaopt.power_ema()
        >>> state = tx.init(0.0)
        >>> for params in (0.0, 1.0, 2.0, 3.0):
        ...     _, state = tx.update(0.0, state, params)
        >>> print(f"{emaopt.averaged_params(state, 4.0):.2f}")
        3.89
    """
    profile = profiles.power_ema(sigma_rel, start=start)
    return average(profile, every=every, state_dtype=state_dtype)


def match_means_with_params(
    state: AverageState, params: PyTree
) -> tuple[Leaves, Leaves]:
    """Returns the stored means of `state` and the matching leaves of `params`."""
    return match_stored_leaves(state.lagged_average, params)


def match_stored_leaves(stored: PyTree, params: PyTree) -> tuple[Leaves, Leaves]:
    """Returns the leaves of `stored` and the matching leaves of `params`, by path."""
    if params is None:
        raise ValueError(
            "params is None, but an average needs the current params, "
            "as in update(updates, state, params)."
        )
    return matching.match_leaves(stored, params, "params")


def _compound_weights(pending: jax.Array, weight: jax.Array) -> jax.Array:
    """Combines the weights of two steps. The result is 1 only if `weight == 1`."""
    below_one = 1 - jnp.finfo(weight.dtype).epsneg
    compounded = jnp.minimum(pending + weight * (1 - pending), below_one)
    return jnp.where(weight == 1, 1, compounded)


# Jitted so that an eager `update` does not recompile the `cond` on each call.
@functools.partial(jax.jit, static_argnames="skips_steps")
def _update_means_if(
    is_due: jax.Array,
    means: Leaves,
    values: Leaves,
    weight: jax.Array,
    noise_index: jax.Array,
    *,
    skips_steps: bool,
) -> tuple[Leaves, jax.Array]:
    """Lerps `means` to `values` if `is_due`, and adds a flag for `add_dependency`."""
    weight = jnp.where(is_due, weight, 0)
    noise = stochastic_rounding.generate_rounding_noise(noise_index)

    def update_leaf(path: KeyPath, mean: jax.Array) -> jax.Array:
        return storage.update_stored_mean(mean, values[path], weight, noise)

    def update_leaves() -> Leaves:
        if storage.is_offloaded(means):
            return xla.map_sequentially(update_leaf, means)
        return {path: update_leaf(path, mean) for path, mean in means.items()}

    replace = xla.replace_if if skips_steps else xla.replace_if_on_cpu
    return replace(is_due, update_leaves, means)
