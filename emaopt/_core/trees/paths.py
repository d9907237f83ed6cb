"""Key paths, and functions that flatten, map, search and rebuild a pytree by them.

A `KeyPath` is a tuple of strings that does not depend on container types. A leaf
therefore keeps its path when its tree is masked, boxed by Flax, or restored from a
checkpoint as plain dicts. The exception is a box restored without a target, which
becomes `{"value": leaf}`: `strip_box_keys` removes that key.
"""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax

from emaopt._core.trees.leaves import check_leaf, convert_to_array, get_box_classes
from emaopt._core.trees.modules import restore_shared_variables

type PyTree = Any
type KeyPath = tuple[str, ...]
type Leaves = dict[KeyPath, Any]


def convert_key_path(keys: jax.tree_util.KeyPath) -> KeyPath:
    """Converts JAX's `keys` to the strings that a checkpoint stores."""
    return tuple([jax.tree_util.keystr((key,), simple=True) for key in keys])


def format_path(path: KeyPath) -> str:
    """Formats `path` to follow the word "leaf" in an error message."""
    return repr("/".join(path)) if path else "at the root"


def join_with_dots(path: KeyPath) -> str:
    """Converts `path` to a tensor name of a safetensors file."""
    return ".".join(strip_box_keys(path) or path)


def strip_box_keys(path: KeyPath) -> KeyPath:
    """Removes trailing `value` keys. The result is still unique within a tree."""
    return strip_box_keys(path[:-1]) if path[-1:] == ("value",) else path


def map_by_path(
    function: Callable[[KeyPath, Any], Any],
    tree: PyTree,
    is_leaf: Callable[[Any], bool] | None = None,
) -> PyTree:
    """Maps `function(path, leaf)` over `tree`. A Flax box adds no key to `path`."""
    box_classes = get_box_classes()

    def map_node(keys: jax.tree_util.KeyPath, node: Any) -> Any:
        path = convert_key_path(keys)
        if not isinstance(node, box_classes):
            return function(path, node)

        def map_boxed_leaf(inner_keys: jax.tree_util.KeyPath, leaf: Any) -> Any:
            return function(path + strip_box_keys(convert_key_path(inner_keys)), leaf)

        return jax.tree.map_with_path(map_boxed_leaf, node, is_leaf=is_leaf)

    def is_box_or_leaf(node: Any) -> bool:
        return isinstance(node, box_classes) or bool(is_leaf and is_leaf(node))

    return jax.tree.map_with_path(map_node, tree, is_leaf=is_box_or_leaf)


def flatten_by_path(tree: PyTree) -> Leaves:
    """Returns the leaves of `tree` by key path, converted to arrays where possible."""
    leaves: Leaves = {}
    map_by_path(lambda path, leaf: leaves.update({path: convert_to_array(leaf)}), tree)
    return leaves


def map_checked(function: Callable[[Any], Any], tree: PyTree, name: str) -> PyTree:
    """Maps `function` over the arrays and constants of `tree`, and rejects the rest.

    `name` is the argument name of `tree` in error messages.
    """

    def map_leaf(path: KeyPath, leaf: Any) -> Any:
        label = f"{name} leaf {format_path(path)}"
        return function(check_leaf(label, convert_to_array(leaf)))

    return map_by_path(map_leaf, tree)


def check_tree(tree: PyTree, name: str) -> PyTree:
    """Converts the leaves of `tree` to arrays and constants, and rejects the rest."""
    return map_checked(lambda leaf: leaf, tree, name)


def replace_leaves(tree: PyTree, leaves: Leaves) -> PyTree:
    """Returns `tree` with the values of `leaves` at their key paths.

    A variable that is shared within an NNX module takes the value at its first path.
    """
    unboxed = {strip_box_keys(path): leaf for path, leaf in leaves.items()}
    result = map_by_path(lambda path, x: unboxed.get(strip_box_keys(path), x), tree)
    return restore_shared_variables(tree, result)


def find_nodes(tree: PyTree, predicate: Callable[[Any], bool]) -> dict[KeyPath, Any]:
    """Returns the outermost nodes of `tree` that satisfy `predicate`, by key path."""
    nodes = jax.tree.leaves_with_path(tree, is_leaf=predicate)
    return {convert_key_path(keys): node for keys, node in nodes if predicate(node)}


def remap_paths(leaves: Leaves, paths: Collection[KeyPath]) -> Leaves:
    """Replaces each key of `leaves` by the one in `paths` that equals it, unboxed."""
    targets = {strip_box_keys(path): path for path in paths}
    return {targets.get(strip_box_keys(path), path): x for path, x in leaves.items()}


def sort_leaves(leaves: Leaves) -> list[Any]:
    """Returns the values of `leaves` in an order independent of containers or boxes."""
    return [leaves[path] for path in sorted(leaves, key=strip_box_keys)]


def find_states(opt_state: PyTree, state_type: Any) -> dict[str, Any]:
    """Finds the instances of the named tuple `state_type` in `opt_state`.

    A checkpoint restored without a target contains dicts, which are recognized by their
    keys and converted. The result's keys are expressions such as `opt_state[1]`.
    """
    is_state = functools.partial(_is_state, state_type)
    return {
        f"opt_state{jax.tree_util.keystr(path)}": _convert_state(state_type, node)
        for path, node in jax.tree.leaves_with_path(opt_state, is_leaf=is_state)
        if is_state(node)
    }


def map_states(function: Callable, opt_state: PyTree, state_type: Any) -> PyTree:
    """Replaces each state that `find_states` would find by `function(state)`."""
    is_state = functools.partial(_is_state, state_type)

    def map_node(node: Any) -> Any:
        return function(_convert_state(state_type, node)) if is_state(node) else node

    return jax.tree.map(map_node, opt_state, is_leaf=is_state)


def _is_state(state_type: Any, node: Any) -> bool:
    if not isinstance(node, Mapping):
        return isinstance(node, state_type)
    fields = set(state_type._fields)
    return fields - state_type._field_defaults.keys() <= set(node) <= fields


def _convert_state(state_type: Any, node: Any) -> Any:
    return state_type(**node) if isinstance(node, Mapping) else node


def unbox_leaf(scalar: PyTree) -> jax.Array:
    """Returns the array in `scalar`, which `nnx.Optimizer` may have boxed."""
    (leaf,) = flatten_by_path(scalar).values()
    return leaf


def is_restored_box(node: Any) -> bool:
    """Returns whether `node` has the form of a Flax box restored without a target."""
    if not (isinstance(node, Mapping) and list(node) == ["value"]):
        return False
    return all(strip_box_keys(path) == () for path in flatten_by_path(node))


def is_placeholder(params: PyTree) -> bool:
    """Returns whether `params` is what `optax.tree_map_params` passes to `init`."""
    treedef: Any = jax.tree.structure(params)
    is_container = params is None or isinstance(params, Collection)
    return (treedef.num_nodes, treedef.num_leaves) == (1, 0) and not is_container
