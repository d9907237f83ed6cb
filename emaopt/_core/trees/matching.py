"""Matches the leaves of two trees by key path, and checks that they are compatible."""

from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from emaopt._core.trees import paths
from emaopt._core.trees.leaves import check_leaf, is_array, is_inexact
from emaopt._core.trees.paths import KeyPath, Leaves, PyTree, format_path


def match_leaves(
    stored: PyTree,
    tree: PyTree,
    name: str,
    *,
    optional: bool = False,
    stored_name: str = "the state",
    ignore_boxes: bool = False,
    extra_paths: Collection[KeyPath] = (),
) -> tuple[Leaves, Leaves]:
    """Returns the matching leaves of `stored` and `tree`, both by `tree`'s key paths.

    Args:
        stored: A tree in a state. Where it has `None` or a mask, `tree` is ignored.
        tree: The caller's tree.
        name: The name of `tree` in error messages.
        optional: Whether `tree` holds gradients. A stored leaf whose gradient is `None`
            or float0 is then omitted from both results, and a float gradient without a
            stored leaf is an error.
        stored_name: The name of `stored` in error messages.
        ignore_boxes: Whether to ignore a trailing `value` key of any container type.
        extra_paths: The leaves of `tree` that `stored` may lack.
    """
    expected, actual = paths.flatten_by_path(stored), paths.flatten_by_path(tree)
    if ignore_boxes:
        expected = paths.remap_paths(expected, actual)
    elif expected.keys() != actual.keys():
        boxes = _find_restored_boxes(stored) | _find_restored_boxes(tree)
        boxed_paths = [path for path in actual if paths.strip_box_keys(path) in boxes]
        expected = paths.remap_paths(expected, boxed_paths)

    missing = expected.keys() - actual.keys()
    extra = actual.keys() - expected.keys() - set(extra_paths)
    if missing := _exclude_empty_subtrees(missing, tree) if optional else missing:
        paths.check_tree(tree, name)  # an object that is no pytree hides its leaves
        leaf_name = format_path(min(missing))
        raise ValueError(f"{name} has no leaf {leaf_name}, which {stored_name} has.")
    extra_gradients = {path for path in extra if optional and is_inexact(actual[path])}
    if extra := _exclude_empty_subtrees(extra, stored) | extra_gradients:
        leaf_name = format_path(min(extra))
        raise ValueError(f"{name} has a leaf {leaf_name}, which {stored_name} lacks.")

    if optional:
        expected = {p: x for p, x in expected.items() if _is_gradient(actual.get(p))}
    for path, leaf in expected.items():
        label = f"{name} leaf {format_path(path)}"
        _check_shape(leaf, actual[path], label, stored_name)
        if is_inexact(actual[path]) and not (is_inexact(leaf) or optional):
            raise TypeError(
                f"{label} is {jnp.result_type(actual[path])}, but {stored_name} has "
                f"{getattr(leaf, 'dtype', type(leaf).__name__)}, which is not "
                "averaged. Initialize that leaf as a float."
            )
    return expected, {path: actual[path] for path in expected}


def _find_paths(predicate: Callable[[Any], bool], tree: PyTree) -> set[KeyPath]:
    """Returns the paths of the outermost nodes of `tree` that satisfy `predicate`."""
    nodes: Leaves = {}
    paths.map_by_path(lambda path, node: nodes.update({path: node}), tree, predicate)
    return {path for path, node in nodes.items() if predicate(node)}


def _find_restored_boxes(tree: PyTree) -> set[KeyPath]:
    """Returns the paths, without box keys, of the restored Flax boxes in `tree`."""
    return set(map(paths.strip_box_keys, _find_paths(paths.is_restored_box, tree)))


def _exclude_empty_subtrees(leaf_paths: set[KeyPath], tree: PyTree) -> set[KeyPath]:
    """Drops the `leaf_paths` at or below an empty subtree of `tree`, such as `None`."""
    if not leaf_paths:
        return leaf_paths

    def is_empty(node: Any) -> bool:
        return not jax.tree.leaves(node, is_leaf=lambda child: child is not node)

    empty_paths = _find_paths(is_empty, tree)
    return {
        path
        for path in leaf_paths
        if (*path, "value") not in empty_paths  # an empty restored box
        and not any(path[:length] in empty_paths for length in range(len(path) + 1))
    }


def _is_gradient(leaf: Any) -> bool:
    return leaf is not None and getattr(leaf, "dtype", None) != jax.dtypes.float0


def _check_shape(expected: Any, actual: Any, label: str, stored_name: str) -> None:
    """Checks that `actual` has the shape of `expected`, and is an array for a float."""
    if not is_array(check_leaf(label, actual)) and is_inexact(expected):
        raise TypeError(f"{label} must be an array, got {actual!r:.80}.")
    if np.shape(actual) != np.shape(expected):
        raise ValueError(
            f"{label} has shape {np.shape(actual)}, "
            f"but {stored_name} has {np.shape(expected)}."
        )
