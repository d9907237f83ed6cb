"""NNX modules, which are graphs: one variable may be at several key paths.

As a pytree, a module has a shared variable at each path, and unflattening it separates
them. `nnx.state`, and therefore an optimizer's state, has it at only the first path.
"""

import sys
from typing import Any

import jax

from emaopt._core.trees.leaves import is_instance, is_variable


def is_module(node: Any) -> bool:
    """Returns False for a module with `pytree=False`, which is a leaf to JAX."""
    is_nnx = is_instance(node, "flax.nnx", "Module")
    return is_nnx and not jax.tree_util.all_leaves([node])


def convert_modules_to_states(tree: Any) -> Any:
    """Replaces each NNX module in `tree` by its `nnx.state`."""

    def convert_node(node: Any) -> Any:
        return sys.modules["flax.nnx"].state(node) if is_module(node) else node

    return jax.tree.map(convert_node, tree, is_leaf=is_module)


def convert_hijax_variables(tree: Any) -> Any:
    """Replaces each hijax variable, a leaf to JAX, by a variable around its array."""
    converted = jax.tree.map(
        lambda x: x.copy(hijax=False) if is_variable(x) else x, tree
    )
    return restore_shared_variables(tree, converted)


def restore_shared_variables(original: Any, mapped: Any) -> Any:
    """Shares the variables of `mapped` that each module in `original` shares.

    `mapped` is a result of mapping over `original`. A variable's first path is kept.
    """

    def restore_module(module: Any, mapped_module: Any) -> Any:
        if not is_module(module):
            return mapped_module
        first_by_id: dict[int, Any] = {}

        def get_first(old: Any, new: Any) -> Any:
            return first_by_id.setdefault(id(old), new) if is_variable(old) else new

        return jax.tree.map(get_first, module, mapped_module, is_leaf=is_variable)

    if not any(map(is_module, jax.tree.leaves(original, is_leaf=is_module))):
        return mapped
    return jax.tree.map(restore_module, original, mapped, is_leaf=is_module)
