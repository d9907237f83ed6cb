"""Copies the contents of a source optimizer state into a newly initialized one."""

import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from emaopt._averaging.registry import Fields, register_migration
from emaopt._core.storage import load_mean, move_to_device
from emaopt._core.trees import paths
from emaopt._core.trees.leaves import is_array, is_inexact, is_instance, is_variable
from emaopt._core.trees.paths import Leaves, PyTree
from emaopt._core.validation import is_traced
from emaopt._migration.matching import match_substates
from emaopt._migration.optax_schedule_free import convert_optax_states


def _drop_hyperparams(source: Fields, target: Fields) -> Fields:
    """Omits `hyperparams`, so that the target keeps its own settings."""
    return {name: leaves for name, leaves in source.items() if name != "hyperparams"}


register_migration(optax.InjectStatefulHyperparamsState, convert=_drop_hyperparams)


def carry_over[State](old: PyTree, new: State, *, params: PyTree = None) -> State:
    """Copies the contents of the state `old` into the newly initialized state `new`.

    Use it to change a run in progress: to migrate between Optax's optimizers and
    emaopt's, to add an average, to change `state_dtype` or the sharding, or to grow the
    model.

    The states of the individual transformations are matched by type, and then by name
    or order. A state or leaf that only `new` has keeps its initial value. A leaf that
    has grown keeps the old values in its leading indices.

    Args:
        old: The source state, Optax's or emaopt's, live or restored from a checkpoint
            without a target. It may be an `nnx.Optimizer`.
        new: The result of the new optimizer's `init` for the current params, or a new
            `nnx.Optimizer`, which is updated in place.
        params: The current params. They are needed only to migrate from
            `optax.contrib.schedule_free` to emaopt's, which stores an offset from them.

    Returns:
        A state with the structure, dtypes and sharding of `new`. To save memory it may
        alias buffers of `old`, so do not use both with a step that donates them.

    Raises:
        ValueError: If a state or a leaf of `old` has no match in `new`, or several.

    Examples:
        >>> import emaopt, optax
        >>> old_tx, params = optax.adam(0.1), jnp.zeros(2)
        >>> _, old = old_tx.update(jnp.ones(2), old_tx.init(params))
        >>> tx = optax.chain(emaopt.adam(0.1), emaopt.ema(0.99))
        >>> state = emaopt.carry_over(old, tx.init(params))
        >>> print(optax.tree.get(state, "mu"))
        [0.1 0.1]
    """
    target_state = _get_state_tree(new)
    target_leaves = paths.flatten_by_path(target_state)
    if not all(map(_is_concrete, target_leaves.values())):
        raise TypeError(
            "carry_over: new must contain concrete arrays. Call carry_over outside "
            "jit, on the result of tx.init(params)."
        )
    source_state = convert_optax_states(_get_state_tree(old), target_state, params)
    source_leaves = _convert_state(source_state, target_state)
    for path, leaf in paths.remap_paths(source_leaves, target_leaves).items():
        prefix = f"carry_over: old has the leaf {paths.format_path(path)}"
        if path not in target_leaves:
            raise ValueError(f"{prefix}, but new has no leaf at that path.")
        target_leaves[path] = _adapt_leaf(leaf, target_leaves[path], prefix)
    result = paths.replace_leaves(target_state, target_leaves)
    if target_state is new:
        return result
    update_variable = sys.modules["flax.nnx"].update
    jax.tree.map(update_variable, target_state, result, is_leaf=is_variable)
    return new


def _get_state_tree(state: Any) -> PyTree:
    """Returns the variables of an `nnx.Optimizer`, and any other `state` unchanged."""
    if is_instance(state, "flax.nnx", "Optimizer"):
        return {"step": state.step, "opt_state": state.opt_state}
    return state


def _is_concrete(leaf: Any) -> bool:
    is_abstract = is_traced(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)
    return is_array(leaf) and not is_abstract


def _convert_state(old: PyTree, new: PyTree) -> Leaves:
    """Returns the leaves of `old` in the format of `new`, by their paths in `new`."""
    leaves: Leaves = {}
    for source, target, convert in match_substates(old, new):
        fields = convert(source.fields, target.fields)
        for name in fields.keys() & target.fields.keys():
            # `name` is empty if the whole state is a single array.
            field_path = (*target.path, name) if name else target.path
            leaves |= {field_path + path: x for path, x in fields[name].items()}
    return leaves


def _adapt_leaf(source: Any, target: Any, error_prefix: str) -> Any:
    """Returns `source` with the shape, dtype and sharding of `target`."""
    if not (is_array(source) and hasattr(target, "shape")):
        return source
    shape = np.shape(source)
    growth = [new - old for old, new in zip(shape, target.shape, strict=False)]
    if len(shape) != target.ndim or min(growth, default=0) < 0:
        raise ValueError(
            f"{error_prefix} with shape {shape}, but its shape in new is "
            f"{target.shape}. A leaf must keep its rank, and no axis may shrink."
        )
    if jnp.iscomplexobj(source) and not jnp.iscomplexobj(target):
        raise ValueError(f"{error_prefix} as complex, but new as {target.dtype}.")
    if any(growth):
        padding = [(0, size) for size in growth]
        is_source = np.pad(np.ones(shape, bool), padding)
        padded = _adapt_leaf(np.pad(np.asarray(source), padding), target, error_prefix)
        operands = _shard_like(target, is_source), padded, target
        return _shard_like(target, jnp.where(*map(move_to_device, operands)))
    if not (isinstance(source, jax.Array) and isinstance(target, jax.Array)):
        source = np.asarray(source).astype(target.dtype)
    elif source.dtype != target.dtype:
        loaded = load_mean(source) if is_inexact(source) else source
        source = loaded.astype(target.dtype)
    return _shard_like(target, source)


def _shard_like(target: Any, array: Any) -> Any:
    """Returns `array` with the sharding of `target`, and uncommitted if that is."""
    if not isinstance(target, jax.Array):
        return array
    if target.committed:
        return jax.device_put(move_to_device(array), target.sharding)
    if getattr(array, "committed", False):
        array = jax.device_get(array)  # uncommit it, to follow the params' device
    return jnp.asarray(array)
