"""Tracks the RMS of each gradient leaf, to detect vanishing or exploding gradients."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from emaopt._averaging.running_average import RunningAverageState, running_average
from emaopt._core.arrays import compute_rms
from emaopt._core.dtypes import get_weight_dtype
from emaopt._core.trees import paths
from emaopt._core.trees.leaves import is_box, is_inexact, is_instance, is_variable
from emaopt._core.trees.matching import match_leaves
from emaopt._core.trees.paths import PyTree

# The metadata keys under which the NNX versions store a variable's axis names.
_AXIS_NAME_KEYS = "sharding", "sharding_names", "out_sharding", "optimizer_sharding"


class GradientNormsState(NamedTuple):
    """The state of `track_gradient_norms`.

    Attributes:
        smoothed_norms: The running average of each leaf's RMS.
        latest_norms: Each leaf's last RMS. The average skips one that is not finite.
    """

    smoothed_norms: RunningAverageState
    latest_norms: PyTree


def track_gradient_norms(
    decay: optax.ScalarOrSchedule = 0.99,
) -> optax.GradientTransformationExtraArgs:
    """Keeps a debiased moving average of each leaf's root mean square.

    It returns the updates unchanged and measures its input: the gradients at the start
    of a chain, the optimizer's updates at the end. Read it with `gradient_norms`.

    Args:
        decay: The fraction of the previous average to keep, in [0, 1), or a schedule.

    Examples:
        >>> import emaopt
        >>> tx = optax.chain(emaopt.track_gradient_norms(), emaopt.adam(1e-3))
        >>> params = {"w": jnp.zeros(2)}
        >>> _, state = tx.update({"w": jnp.array([2.0, -2.0])}, tx.init(params), params)
        >>> print(emaopt.gradient_norms(state)["w"])
        2.0
    """
    average = running_average(decay)

    def make_zero_norm(leaf: Any) -> jax.Array | None:
        return jnp.zeros((), get_weight_dtype(leaf)) if is_inexact(leaf) else None

    def compute_norm(leaf: Any) -> jax.Array | None:
        return compute_rms(leaf) if is_inexact(leaf) else None

    def init(params: PyTree) -> GradientNormsState:
        zeros = paths.map_checked(make_zero_norm, params, "params")
        zeros = jax.tree.map(_remove_axis_names, zeros, is_leaf=is_box)
        if paths.is_placeholder(params):
            # The norms are scalars, so `optax.tree_map_params` must not map them.
            zeros = jnp.zeros(())
        return GradientNormsState(average.init(zeros), zeros)

    def update(
        updates: PyTree, state: GradientNormsState, params: PyTree = None, **_: Any
    ) -> tuple[PyTree, GradientNormsState]:
        measured = paths.map_checked(compute_norm, updates, "updates")
        old, new = match_leaves(state.latest_norms, measured, "updates", optional=True)
        new = {path: norm.astype(old[path].dtype) for path, norm in new.items()}
        norms = paths.replace_leaves(state.latest_norms, new)
        smoothed = average.update(state.smoothed_norms, norms)
        return updates, GradientNormsState(smoothed, norms)

    return optax.GradientTransformationExtraArgs(init, update)


def gradient_norms(opt_state: PyTree) -> PyTree:
    """Reads each leaf's smoothed RMS from the `track_gradient_norms` in `opt_state`.

    Args:
        opt_state: Any Optax state that contains the tracker's, at any depth.

    Returns:
        A tree of scalars with the params' structure. A leaf is NaN or infinite if its
        last gradient was not finite, and `None` if its param is not a float.

    Raises:
        ValueError: Unless `opt_state` contains exactly one tracker.

    Examples:
        >>> tx, gradients = track_gradient_norms(), [jnp.array([1.0, 7.0])]
        >>> _, state = tx.update(gradients, tx.init(gradients))
        >>> print(f"{gradient_norms(state)[0]:.2f}")
        5.00
    """
    states = paths.find_states(opt_state, GradientNormsState)
    if len(states) != 1:
        raise ValueError(
            "opt_state must contain exactly one emaopt.track_gradient_norms(), got "
            f"{len(states)}: {list(states)}. Add one to the chain, or pass only the "
            "substate that contains the one to read."
        )
    (state,) = states.values()
    (smoothed,) = paths.find_states(state.smoothed_norms, RunningAverageState).values()
    means = paths.flatten_by_path(smoothed.running_mean)
    norms = {
        path: jnp.where(jnp.isfinite(latest), means[path], latest)
        for path, latest in paths.flatten_by_path(state.latest_norms).items()
    }
    return paths.replace_leaves(state.latest_norms, norms)


def _remove_axis_names(node: Any) -> Any:
    """Clears the axis names of the Flax box `node`: a scalar has no axis to shard."""
    if is_variable(node):
        axes = {key: () for key in _AXIS_NAME_KEYS if node.get_metadata().get(key)}
        return node.replace(paths.unbox_leaf(node), **axes) if axes else node
    is_partitioned = is_instance(node, "flax.core.meta", "Partitioned")
    return node.replace(names=()) if is_partitioned else node
