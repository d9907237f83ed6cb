"""Matches the leaves of a source with those of `like`, which may be a whole model."""

from collections.abc import Callable, Collection
from typing import Any

import jax

from emaopt._checkpoints.formats.memory import is_prng_key
from emaopt._checkpoints.source import Contents, StoredLeaf
from emaopt._core.trees import paths
from emaopt._core.trees.leaves import is_array, is_variable
from emaopt._core.trees.matching import match_leaves
from emaopt._core.trees.modules import convert_modules_to_states, is_module
from emaopt._core.trees.paths import KeyPath, Leaves, PyTree, join_with_dots


def match_leaf_paths(
    contents: Contents, like: PyTree, source_name: str
) -> dict[KeyPath, KeyPath]:
    """Maps the key path of each leaf that `contents` supplies to its path in `like`.

    Raises:
        ValueError: If a leaf of one has no match in the other, or has another shape.
    """
    tree, stored, _ = contents
    tree, like_state = map(convert_modules_to_states, (tree, like))
    source, target = map(paths.flatten_by_path, (tree, like_state))
    is_dotted = _has_dotted_names(source) != _has_dotted_names(target)
    # A file omits every node whose only field is `value`, even if it is no Flax box.
    normalize: Callable = join_with_dots if is_dotted else paths.strip_box_keys
    by_key = {normalize(path): path for path in target}
    matched = {p: by_key[key] for p in source if (key := normalize(p)) in by_key}
    optional = _find_optional_paths(like, target, matched.values())

    # A safetensors file has the data of a PRNG key, which has one more axis.
    key_data = {
        target_path: jax.eval_shape(jax.random.key_data, target[target_path])
        for path, target_path in matched.items()
        if path in stored and is_key_data(stored[path], target[target_path])
    }
    # `like` needs no leaf for a constant, and only one for a variable that it shares.
    all_keys = set(map(normalize, paths.flatten_by_path(like)))
    unmatched = source.keys() - matched.keys()
    unused = {p for p in unmatched if p not in stored or normalize(p) in all_keys}
    if is_dotted:
        tree = {join_with_dots(p): x for p, x in source.items() if p not in unused}
        like_state = {join_with_dots(p): x for p, x in (target | key_data).items()}
        optional = {(join_with_dots(path),) for path in optional}
    else:
        tree = paths.replace_leaves(tree, dict.fromkeys(unused))
        like_state = paths.replace_leaves(like_state, key_data)
    match_leaves(
        tree,
        like_state,
        "like",
        stored_name=source_name,
        ignore_boxes=True,
        extra_paths=optional,
    )
    return {
        path: target_path
        for path, target_path in matched.items()
        if not _is_configuration(stored.get(path), target[target_path])
    }


def is_key_data(stored: StoredLeaf, target: Any) -> bool:
    """Returns whether `target` is a PRNG key, and `stored` is not marked as one."""
    return is_array(target) and is_prng_key(target) and not stored.key_impl


def _is_configuration(stored: StoredLeaf | None, target: Any) -> bool:
    """Returns whether `target` overrides `stored`, as an `inference` flag must.

    A Python `int` does not, since it is the usual placeholder for a stored counter.
    """
    if stored is not None and stored.is_averaged:
        return False
    return not is_array(target) or type(target) in (bool, float)


def _find_optional_paths(
    like: PyTree, leaves: Leaves, matched_paths: Collection[KeyPath]
) -> set[KeyPath]:
    """Returns the paths of the `leaves` of `like` that a source may lack.

    They are those that are no arrays, and those that an NNX filter has omitted: all
    variables of a type, such as `BatchStat`, of which the source has none.
    """
    types = _find_variable_types(like)
    stored_types = {types.get(path) for path in matched_paths} | {None}

    def is_optional(path: KeyPath, leaf: Any) -> bool:
        if not is_array(leaf) or type(leaf) in (bool, int, float):
            return True
        has_value = not isinstance(leaf, jax.ShapeDtypeStruct)
        return has_value and types.get(path) not in stored_types

    return {path for path, leaf in leaves.items() if is_optional(path, leaf)}


def _find_variable_types(tree: PyTree) -> dict[KeyPath, type]:
    """Returns the type of each leaf's NNX variable, or `object` if it has none."""
    types: dict[KeyPath, type] = {}
    for predicate in (is_module, is_variable):
        for prefix, node in paths.find_nodes(tree, predicate).items():
            node_type = type(node) if predicate is is_variable else object
            types |= {prefix + path: node_type for path in paths.flatten_by_path(node)}
    return types


def _has_dotted_names(leaves: Leaves) -> bool:
    """Returns whether `leaves` is a flat dict with names such as `"head.weight"`."""
    is_flat = all(len(path) == 1 for path in leaves)
    return is_flat and any("." in path[0] for path in leaves)
