"""Periodically sets the params to their average.

A transformation cannot assign params, so at a switch it returns the *switch update*,
`average - params`, instead of the inner optimizer's update.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from emaopt._averaging import evaluation, transform
from emaopt._core import stochastic_rounding as rounding
from emaopt._core import storage, xla
from emaopt._core.dtypes import get_compute_dtype, get_update_dtype
from emaopt._core.trees import paths
from emaopt._core.trees.leaves import is_inexact
from emaopt._core.trees.paths import KeyPath, Leaves, PyTree
from emaopt._core.validation import Count, check_count


class SwitchState(NamedTuple):
    """The state of `switch_to_average`.

    Attributes:
        steps_since_switch: The number of updates since the last switch.
        inner_state: The wrapped optimizer's state.
    """

    steps_since_switch: jax.Array
    inner_state: optax.OptState


def switch_to_average(
    optimizer: optax.GradientTransformation, period: Count
) -> optax.GradientTransformationExtraArgs:
    """Sets the params to their average after every `period` updates.

    This is Switch EMA (Li et al., arXiv:2402.09240), and Keras's
    `ema_overwrite_frequency`. Wrap the whole chain: if a later transformation changed
    the updates, the params would not equal the average. Apply `optax.MultiSteps` and
    `optax.apply_if_finite` outside it.

    Args:
        optimizer: A transformation whose state contains an average.
        period: The number of updates between switches.

    Examples:
        >>> import emaopt
        >>> chain = optax.chain(optax.sgd(1.0), emaopt.polyak())
        >>> tx = emaopt.switch_to_average(chain, period=3)
        >>> params = jnp.array(0.0)
        >>> state = tx.init(params)
        >>> for _ in range(4):
        ...     updates, state = tx.update(jnp.array(-1.0), state, params)
        ...     params = optax.apply_updates(params, updates)
        ...     print(params)
        1.0
        2.0
        2.0
        3.0
    """
    period = check_count("period", period, 1)
    inner = optax.with_extra_args_support(optimizer)

    def init(params: PyTree) -> SwitchState:
        inner_state = inner.init(params)
        # Raise now, not at the first update, if there is no average.
        evaluation.find_average_states(inner_state)
        return SwitchState(jnp.zeros((), jnp.int32), inner_state)

    def update(
        updates: PyTree, state: SwitchState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, SwitchState]:
        inner_state = state.inner_state
        updates, inner_state = inner.update(updates, inner_state, params, **extra_args)
        steps_since_switch = (state.steps_since_switch + 1) % period
        leaves = paths.flatten_by_path(updates)
        float_updates = {path: x for path, x in leaves.items() if is_inexact(x)}

        def switch_average(node: Any) -> Any:
            """Updates `node` if it is an average, and its part of `float_updates`."""
            if not _is_average_state(node):
                return node
            means, values = transform.match_means_with_params(node, params)
            weight, index = node.pending_weight, node.fold_index
            is_due = (steps_since_switch == 0) & ~jnp.isnan(weight)
            means = {path: x for path, x in means.items() if path in float_updates}
            selected = {p: _promote_update(float_updates[p], values[p]) for p in means}
            means, selected = _switch_if(is_due, means, values, selected, weight, index)
            float_updates.update(selected)
            return node._replace(
                lagged_average=paths.replace_leaves(node.lagged_average, means),
                pending_weight=jnp.where(is_due, 0, weight),
                fold_index=rounding.increment_noise_index(index, is_due),
            )

        switched = jax.tree.map(switch_average, inner_state, is_leaf=_is_average_state)
        updates = paths.replace_leaves(updates, float_updates)
        return updates, SwitchState(steps_since_switch, switched)

    return optax.GradientTransformationExtraArgs(init, update)


def _is_average_state(node: Any) -> bool:
    return isinstance(node, transform.AverageState)


def _promote_update(update: Any, param: Any) -> jax.Array:
    """Casts `update` to a dtype that holds the switch update of `param`."""
    return jnp.asarray(update, get_update_dtype(update, param))


@jax.jit
def _switch_if(
    is_due: jax.Array,
    means: Leaves,
    params: Leaves,
    updates: Leaves,
    weight: jax.Array,
    noise_index: jax.Array,
) -> tuple[Leaves, Leaves]:
    """Returns `means` and `updates`, switched if `is_due` and otherwise unchanged.

    A switch has three stages: `_update_mean`, `_compute_switch_update` and
    `_correct_mean`. `weight` is the lerp weight of the updated params.
    """
    noise = rounding.generate_rounding_noise(noise_index)
    args = is_due, means, params, updates, weight, noise
    return lax.platform_dependent(*args, cpu=_switch_by_stage, default=_switch_by_leaf)


def _switch_by_stage(
    is_due: jax.Array, means: Leaves, params: Leaves, updates: Leaves, *lerp_args: Any
) -> tuple[Leaves, Leaves]:
    """Runs each stage in its own `cond`: a CPU updates only one tree in place."""

    def run_stage(stage: Callable[..., jax.Array], old: Leaves, *args: Any) -> tuple:
        def map_leaves() -> Leaves:
            return {p: stage(means[p], params[p], updates[p], *args) for p in updates}

        return xla.replace_if(is_due, map_leaves, old)

    means, _ = run_stage(_update_mean, means, *lerp_args)
    updates, _ = run_stage(_compute_switch_update, updates)
    means, is_done = run_stage(_correct_mean, means)
    return means, xla.add_dependency(is_done, updates)


def _switch_by_leaf(
    is_due: jax.Array, means: Leaves, params: Leaves, updates: Leaves, *lerp_args: Any
) -> tuple[Leaves, Leaves]:
    """Runs all stages in one pass over each leaf, which an accelerator can fuse."""

    def switch_leaf(path: KeyPath, pair: tuple) -> tuple[jax.Array, jax.Array]:
        param, (stored, update) = params[path], pair
        mean = _update_mean(storage.move_to_device(stored), param, update, *lerp_args)
        update = _compute_switch_update(mean, param, update)
        mean = _correct_mean(mean, param, update)
        return storage.store_mean(mean, stored, None), update

    pairs = {path: (means[path], updates[path]) for path in updates}
    if storage.is_offloaded(means):
        switch_leaves = functools.partial(xla.map_sequentially, switch_leaf)
        pairs = xla.update_offloaded_if(is_due, switch_leaves, pairs)
    else:
        switched = {path: switch_leaf(path, pair) for path, pair in pairs.items()}
        pairs = xla.select_tree(is_due, switched, pairs)
    return {p: pairs[p][0] for p in pairs}, {p: pairs[p][1] for p in pairs}


@jax.jit
def _update_mean(
    mean: jax.Array, param: jax.Array, update: jax.Array, *lerp_args: Any
) -> jax.Array:
    """Includes `param + update` in `mean`. `lerp_args` are the weight and the noise."""
    new_param, _ = _apply_update(mean, param, update)
    return storage.update_stored_mean(mean, new_param, *lerp_args)


@jax.jit
def _compute_switch_update(
    mean: jax.Array, param: jax.Array, update: jax.Array
) -> jax.Array:
    """Returns `mean - param`, or `update` where `param + update` is not finite."""
    new_param, average = _apply_update(mean, param, update)
    delta = xla.reduce_precision(average - param.astype(average.dtype), update.dtype)
    return jnp.where(jnp.isfinite(new_param), delta.astype(update.dtype), update)


@jax.jit
def _correct_mean(mean: jax.Array, param: jax.Array, update: jax.Array) -> jax.Array:
    """Sets `mean` to `param + update` where rounding `update` made them differ."""
    new_param, average = _apply_update(mean, param, update)
    is_different = jnp.isfinite(new_param) & (new_param != average)
    corrected = jnp.where(is_different, new_param, storage.load_mean(mean))
    return storage.store_mean(corrected, mean, None)


def _apply_update(
    mean: jax.Array, param: jax.Array, update: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns `param + update`, and the value that `averaged_params` would give for it.

    Both are rounded to the precision of `param`, but are in the compute dtype.
    """
    dtype = get_compute_dtype(mean, param, update)
    new_param = param.astype(dtype) + update.astype(dtype)
    new_param = xla.reduce_precision(new_param, param.dtype)
    weight = xla.NEGATIVE_ZERO
    average = transform.compute_current_average(mean, new_param, weight, dtype)
    return new_param, xla.reduce_precision(average, param.dtype)
