"""A pytree's structure as JSON, so that a snapshot opens without the model's code."""

from collections.abc import Callable
from typing import Any

import jax

from emaopt._checkpoints.files import Json
from emaopt._core.trees.leaves import is_box
from emaopt._core.trees.paths import PyTree


def serialize_structure(node: PyTree, describe_leaf: Callable[[Any], Json]) -> Json:
    """Preserves lists and tuples, and converts any other container to a dict."""
    if node is None or jax.tree_util.all_leaves([node]):
        return {"leaf": describe_leaf(node)}
    children = [
        (key, serialize_structure(child, describe_leaf))
        for (key,), child in jax.tree.leaves_with_path(node, lambda x: x is not node)
    ]
    if type(node) in (list, tuple):
        return {type(node).__name__: [child for _, child in children]}
    if is_box(node) and [list(child) for _, child in children] == [["leaf"]]:
        return {"leaf": children[0][1]["leaf"] | {"is_boxed": True}}
    return {"dict": [[_serialize_key(key), child] for key, child in children]}


def deserialize_structure(node: Json, make_leaf: Callable[[Json], Any]) -> PyTree:
    ((kind, content),) = node.items()
    if kind == "leaf":
        return make_leaf(content)
    if kind == "dict":
        return {key: deserialize_structure(child, make_leaf) for key, child in content}
    children = (deserialize_structure(child, make_leaf) for child in content)
    return {"list": list, "tuple": tuple}[kind](children)


def _serialize_key(key: Any) -> str | int:
    if isinstance(key, jax.tree_util.DictKey) and type(key.key) is int:
        return key.key
    return jax.tree_util.keystr((key,), simple=True)
