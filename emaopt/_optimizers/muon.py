"""Muon's direction for a model's matrices, and Adam's for its other leaves."""

import functools
from typing import Any

import jax
import optax
from optax.contrib import MuonDimensionNumbers

from emaopt._core import xla
from emaopt._core.trees import paths
from emaopt._core.trees.leaves import is_inexact
from emaopt._core.trees.paths import (
    KeyPath,
    Leaves,
    PyTree,
    format_path,
    strip_box_keys,
)
from emaopt._core.validation import Scalar

# The axes of each matrix, by its key path without box keys.
type Matrices = dict[KeyPath, MuonDimensionNumbers]


def find_matrices(dimension_numbers: PyTree, params: PyTree) -> Matrices:
    """Returns the leaves of `params` that the prefix tree `dimension_numbers` selects.

    As in Optax, `None` in place of the whole tree selects all leaves with two axes.
    """
    leaves = paths.flatten_by_path(params)
    floats = {strip_box_keys(p): x for p, x in leaves.items() if is_inexact(x)}
    if dimension_numbers is None or not leaves:
        ranks = {path: len(getattr(x, "shape", ())) for path, x in floats.items()}
        return {p: MuonDimensionNumbers() for p, rank in ranks.items() if rank == 2}

    nodes = jax.tree.leaves_with_path(
        dimension_numbers, is_leaf=lambda node: isinstance(node, MuonDimensionNumbers)
    )
    by_prefix = {strip_box_keys(paths.convert_key_path(k)): x for k, x in nodes}
    prefixes = {path[:length] for path in floats for length in range(len(path) + 1)}
    for prefix, axes in by_prefix.items():
        label = f"muon_weight_dimension_numbers leaf {format_path(prefix)}"
        if not isinstance(axes, MuonDimensionNumbers):
            raise TypeError(
                f"{label} must be an optax.contrib.MuonDimensionNumbers or None, got "
                f"{axes!r}."
            )
        if prefix not in prefixes:
            raise ValueError(f"{label} matches no float leaf of params.")
    matrices = {
        path: _make_hashable(by_prefix[path[:length]])
        for path in floats
        for length in range(len(path) + 1)
        if path[:length] in by_prefix
    }
    for path in matrices:
        if len(shape := getattr(floats[path], "shape", ())) < 2:
            raise ValueError(
                f"muon_weight_dimension_numbers selects the leaf {format_path(path)}, "
                f"whose shape {shape} has fewer than two axes. Give it None."
            )
    return matrices


def build_muon(
    matrices: Matrices,
    momentum: optax.GradientTransformation,
    adam: optax.GradientTransformation,
    consistent_rms: Scalar,
) -> optax.GradientTransformationExtraArgs:
    """Orthogonalizes `momentum` for `matrices`, and applies `adam` to other leaves."""

    def update(updates: PyTree, state: Any, params: PyTree = None) -> tuple:
        means, state = momentum.update(updates, state)
        leaves = paths.flatten_by_path(means)
        axes = tuple((path, matrices[strip_box_keys(path)]) for path in leaves)
        leaves = _orthogonalize_leaves(leaves, consistent_rms, state.count, axes)
        return paths.replace_leaves(means, leaves), state

    def get_label(path: KeyPath, leaf: Any) -> str:
        return "muon" if strip_box_keys(path) in matrices else "adam"

    muon = optax.GradientTransformation(momentum.init, update)
    label_leaves = functools.partial(paths.map_by_path, get_label)
    return optax.partition({"muon": muon, "adam": adam}, label_leaves)


def _make_hashable(axes: MuonDimensionNumbers) -> MuonDimensionNumbers:
    return MuonDimensionNumbers(*(x if isinstance(x, int) else tuple(x) for x in axes))


# Jitted so that an eager `update` does not recompile each `cond` on each call.
@functools.partial(jax.jit, static_argnums=3)
def _orthogonalize_leaves(
    leaves: Leaves, consistent_rms: Scalar, count: jax.Array, axes: tuple
) -> Leaves:
    """Orthogonalizes one leaf at a time, so that only that one has work space."""
    axes_by_path = dict(axes)

    def update_leaf(path: KeyPath, leaf: jax.Array, _: None) -> tuple:
        return _orthogonalize(leaf, consistent_rms, axes_by_path[path]), None

    return xla.replace_sequentially_on_cpu(count >= 0, update_leaf, leaves, {})[0]


@functools.partial(jax.jit, static_argnums=2)
def _orthogonalize(
    matrix: jax.Array, consistent_rms: Scalar, axes: MuonDimensionNumbers
) -> jax.Array:
    """Applies Optax's Muon without its momentum, which rounds bfloat16 to nearest."""
    muon = optax.contrib.muon(
        learning_rate=-1.0,
        beta=0.0,
        nesterov=False,
        muon_weight_dimension_numbers=axes,
        consistent_rms=consistent_rms,
    )

    def compute_direction(matrix: jax.Array) -> jax.Array:
        matrix = xla.prevent_fusion(matrix)
        return xla.prevent_fusion(muon.update(matrix, muon.init(matrix), matrix)[0])

    return xla.map_with_auto_sharding(compute_direction, matrix)
