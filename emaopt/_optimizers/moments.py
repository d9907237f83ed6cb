"""Initializes the optimizers' moments, and updates them leaf by leaf."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from emaopt._averaging.registry import Fields
from emaopt._core.dtypes import get_update_dtype, get_weight_dtype, upcast_to_float32
from emaopt._core.lerp import lerp
from emaopt._core.stochastic_rounding import RoundingNoise
from emaopt._core.storage import Storage, load_mean, store_mean
from emaopt._core.trees import paths
from emaopt._core.trees.leaves import is_inexact, is_numeric
from emaopt._core.trees.matching import match_leaves
from emaopt._core.trees.paths import PyTree, flatten_by_path, replace_leaves
from emaopt._core.validation import Scalar


def init_moment(
    params: PyTree, storage: Storage, *, real: bool = False, fill: Scalar = 0
) -> PyTree:
    """Returns a tree like `params` filled with `fill`, with `None` for non-numbers."""

    def init_leaf(leaf: Any) -> jax.Array | None:
        return storage.full_like(leaf, fill, real=real) if is_numeric(leaf) else None

    return paths.map_checked(init_leaf, params, "params")


def update_moments(
    accumulate: Callable[..., Sequence[jax.Array]],
    compute_direction: Callable[..., jax.Array],
    gradients: PyTree,
    moments: Sequence[PyTree],
    noise: RoundingNoise,
) -> tuple[PyTree, ...]:
    """Returns the tree of directions, followed by each of the updated `moments`.

    For each leaf, `accumulate(gradient, *moments)` returns its new moments, and then
    `compute_direction(gradient, *moments)` its direction. Both receive arrays of at
    least float32, and need no stochastic rounding: gradient noise keeps float32 from
    stalling. The directions stay in that dtype. A gradient that is `None` or float0
    passes through, and its moments are unchanged.
    """
    matches = [match_leaves(x, gradients, "updates", optional=True) for x in moments]
    results = {}
    for path, gradient in matches[0][1].items():
        gradient, old = upcast_to_float32(gradient), [x[path] for x, _ in matches]
        exact = accumulate(gradient, *map(load_mean, old))
        new = [store_mean(x, like, noise) for x, like in zip(exact, old, strict=True)]
        results[path] = compute_direction(gradient, *map(load_mean, new)), *new
    return tuple(
        replace_leaves(tree, {path: result[i] for path, result in results.items()})
        for i, tree in enumerate((gradients, *moments))
    )


def init_total_weight(params: PyTree) -> jax.Array:
    return jnp.zeros((), get_weight_dtype(params))


def update_total_weight(
    total: jax.Array, rate: jax.Array, count: jax.Array, noise: RoundingNoise
) -> jax.Array:
    """Returns a moment's total weight, which debiases it, after one more gradient.

    `total == 0` with `count > 0` marks a moment from Optax, which stores no total
    weight. `total` is then reconstructed as that of `count` updates at `rate`.
    """
    step_count = jnp.maximum(count, 1).astype(total.dtype)
    reconstructed = -jnp.expm1(step_count * jnp.log1p(-jax.lax.stop_gradient(rate)))
    total = jnp.where((total == 0) & (count > 0), reconstructed, total)
    return lerp(total, 1, rate, noise)


def add_missing_weights(source: Fields, target: Fields) -> Fields:
    """Adds the total weights that Optax's states lack to `source`, for `carry_over`.

    `update_total_weight` reconstructs a weight of 0 from the count. Without a count,
    the weight is 1, which applies no bias correction.
    """
    weight: paths.Leaves = {(): 0.0 if "count" in source else 1.0}
    return {"mu_weight": weight, "nu_weight": weight} | source


def cast_updates(updates: PyTree, gradients: PyTree, params: PyTree) -> PyTree:
    """Casts the update of each float gradient to the dtype from `get_update_dtype`."""
    leaves = flatten_by_path(updates)
    originals = paths.remap_paths(flatten_by_path(gradients), leaves)
    values = paths.remap_paths(flatten_by_path(params), leaves)
    for path, leaf in leaves.items():
        if is_inexact(leaf) and is_inexact(originals.get(path)):
            dtype = get_update_dtype(originals[path], values.get(path))
            leaves[path] = jnp.asarray(leaf).astype(dtype)
    return replace_leaves(updates, leaves)


def keep_dtypes(inner: optax.GradientTransformation) -> optax.GradientTransformation:
    """Wraps `inner` to pass its updates through `cast_updates`."""

    def update(updates: PyTree, state: Any, params: PyTree = None) -> tuple:
        directions, state = inner.update(updates, state, params)
        return cast_updates(directions, updates, params), state

    return optax.GradientTransformation(inner.init, update)
