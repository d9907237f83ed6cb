"""Converts the state of Optax's schedule-free optimizer, which stores z, to ours."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from emaopt._averaging.clock import Clock
from emaopt._core.dtypes import upcast_to_float32
from emaopt._core.trees import paths
from emaopt._core.trees.leaves import is_inexact
from emaopt._core.trees.matching import match_leaves
from emaopt._core.trees.paths import PyTree, find_states, map_states, unbox_leaf
from emaopt._optimizers.codecs import PackedAdamState, ScaleByAdamState
from emaopt._optimizers.schedule_free import ScheduleFreeState


def convert_optax_states(old: PyTree, new: PyTree, params: PyTree) -> PyTree:
    """Replaces Optax's schedule-free states in `old` by ours, if `new` has ours."""
    if not (targets := find_states(new, ScheduleFreeState)):
        return old
    adam_types = ScaleByAdamState, PackedAdamState
    has_adam = any(find_states(targets, state_type) for state_type in adam_types)

    def convert_state(state: Any) -> ScheduleFreeState:
        inner_state = state.base_optimizer_state
        if has_adam:  # `optax.contrib.schedule_free_adamw` has no first moment
            # Optax does not export this state's class.
            rms_type = type(optax.scale_by_rms(bias_correction=True).init(None))
            inner_state = map_states(_add_first_moment, inner_state, rms_type)
        beta = upcast_to_float32(unbox_leaf(state.b1))
        step = unbox_leaf(state.step_count) - 1  # Optax counts from 1
        return ScheduleFreeState(
            lagged_offset=_compute_offsets(state.z, params, beta),
            iterate_weight=jnp.zeros(()),
            iterate_fraction=1 - beta,
            iterate_clock=Clock(step, jnp.zeros_like(step), jnp.minimum(step, 1.0)),
            inner_state=inner_state,
        )

    return map_states(convert_state, old, optax.contrib.ScheduleFreeState)


def _compute_offsets(iterates: PyTree, params: PyTree, beta: jax.Array) -> PyTree:
    """Returns z − x, which is `(z − y) / β`, with `None` for each leaf of integers."""
    if params is None:
        raise ValueError(
            "carry_over: the state of optax.contrib.schedule_free can be converted "
            "only with the current params. Call carry_over(old, new, params=params)."
        )
    stored, values = match_leaves(iterates, params, "params")
    offsets = {
        path: (upcast_to_float32(stored[path]) - value) / beta
        for path, value in values.items()
        if is_inexact(value)
    }
    return paths.replace_leaves(iterates, dict.fromkeys(values) | offsets)


def _add_first_moment(state: Any) -> optax.ScaleByAdamState:
    return optax.ScaleByAdamState(
        state.count, optax.tree.zeros_like(state.nu), state.nu
    )
