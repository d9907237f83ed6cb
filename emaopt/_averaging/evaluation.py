"""Evaluates the averaged params from an optimizer's state."""

from typing import Any

import jax
from jax.typing import DTypeLike

from emaopt._averaging import registry, transform
from emaopt._averaging.registry import StoredAverage
from emaopt._core.arrays import copy_leaf
from emaopt._core.dtypes import get_output_dtype
from emaopt._core.storage import move_to_device
from emaopt._core.trees import paths
from emaopt._core.trees.leaves import is_inexact
from emaopt._core.trees.paths import KeyPath, Leaves, PyTree, find_states
from emaopt._core.validation import check_output_dtype, is_traced


def averaged_params(
    opt_state: PyTree,
    params: PyTree,
    *,
    dtype: DTypeLike | None = None,
    differentiable: bool = False,
) -> PyTree:
    """Returns the average of the params up to and including `params`.

    Args:
        opt_state: Any Optax state that contains an average at any depth, live or
            restored from a checkpoint without a target. Averages of disjoint leaves are
            merged. That of a schedule-free optimizer counts, Optax's too. If it has a
            `posthoc.track()` and no other average, this reads the tracker's
            `power_ema(0.08)`.
        params: The current params: those that the next `update` would receive.
        dtype: The dtype of the real float leaves. By default that of `params`.
        differentiable: Whether gradients flow through the result, into `params` and the
            state. By default it is a constant, as a teacher or target network must be.

    Returns:
        A tree like `params`, in new buffers, so it stays valid after a donated step.
        Leaves that are masked out or not floats are copies of those in `params`.

    Raises:
        ValueError: If there is no average, if two cover the same leaf, or if `params`
            does not match the state.

    Examples:
        >>> import emaopt, optax
        >>> tx = optax.named_chain(("fast", emaopt.ema(0.5)), ("mean", emaopt.polyak()))
        >>> state = tx.init(0.0)
        >>> for params in (0.0, 1.0):
        ...     _, state = tx.update(0.0, state, params)
        >>> print(emaopt.averaged_params(state["mean"], 4.0))
        2.5
    """
    dtype = check_output_dtype(dtype)
    leaves: Leaves = {}
    for average in _find_stored_averages(opt_state):
        leaves |= _evaluate_average(average, params, dtype)
    for path, leaf in paths.flatten_by_path(params).items():
        if path not in leaves:
            leaves[path] = copy_leaf(leaf, dtype)
    if not differentiable:
        traced = {p: x for p, x in leaves.items() if is_traced(x) and is_inexact(x)}
        leaves |= jax.lax.stop_gradient(traced)
    return paths.replace_leaves(params, leaves)


def find_average_states(opt_state: PyTree) -> list[transform.AverageState]:
    """Returns the `AverageState`s in `opt_state`: at least one, and all disjoint."""
    states = find_states(opt_state, transform.AverageState)
    check_average_coverage(states)
    return list(states.values())


def check_average_coverage(states: dict[str, transform.AverageState]) -> None:
    """Raises unless there is at least one of `states`, and no two cover one leaf."""
    _check_coverage({name: state.lagged_average for name, state in states.items()})


def _find_stored_averages(opt_state: PyTree) -> list[StoredAverage]:
    """Returns the registered averages in `opt_state` that have the highest priority."""
    averages: dict[str, StoredAverage] = {}
    for _, getters in sorted(registry.AVERAGES_BY_PRIORITY.items(), reverse=True):
        for state_type, get_average in getters.items():
            states = find_states(opt_state, state_type)
            averages |= {name: get_average(state) for name, state in states.items()}
        if averages:
            break
    _check_coverage({name: average.tree for name, average in averages.items()})
    return list(averages.values())


def _check_coverage(trees: dict[str, PyTree]) -> None:
    """Raises if `trees` is empty or two have the same leaf. Keys name the states."""
    if not trees:
        raise ValueError(
            "opt_state contains no average. Add one, as in optax.chain(optimizer, "
            "emaopt.ema(0.999)), and pass the state of that chain. (optax.ema smooths "
            "updates and keeps no average of the params.)"
        )
    if len(trees) == 1:
        return
    owners: dict[KeyPath, str] = {}
    for name, tree in trees.items():
        for path in paths.flatten_by_path(tree):
            if owners.setdefault(path, name) != name:
                raise ValueError(
                    f"Two averages cover the leaf {paths.format_path(path)}: "
                    f"{owners[path]} and {name}. Pass only one of them. With "
                    'optax.named_chain, select it by name, as in opt_state["slow"].'
                )


def _evaluate_average(average: StoredAverage, params: PyTree, dtype: Any) -> Leaves:
    """Returns the averaged value of each leaf of `params` that `average` covers."""
    weight = average.weight
    if not is_traced(weight):
        weight = jax.device_get(weight)  # uncommit it, to follow the params' device
    stored_leaves, values = transform.match_stored_leaves(average.tree, params)
    leaves = {}
    for path, value in values.items():
        stored, output_dtype = stored_leaves[path], get_output_dtype(value, dtype)
        # An offloaded or restored state may be on other devices than the params.
        if isinstance(value, jax.Array) and not is_traced(value) and value.committed:
            stored = jax.device_put(move_to_device(stored), value.sharding)
        leaves[path] = average.evaluate_leaf(stored, value, weight, output_dtype)
    return leaves
