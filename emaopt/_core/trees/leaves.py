"""Classifies a leaf as an array, an object convertible to one, or a constant.

A constant, such as a string or a function, passes through unchanged. Any other leaf
that contains numbers raises an error with its key path, so that no param is silently
skipped.
"""

import contextlib
import numbers
import sys
from collections.abc import Collection, Mapping
from types import FunctionType, ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_SCALAR_TYPES = np.generic, int, float, complex
_ARRAY_TYPES = jax.Array, jax.ShapeDtypeStruct, np.ndarray, *_SCALAR_TYPES
_CONSTANT_TYPES = str, bytes, range, type, FunctionType, ModuleType


def is_array(leaf: Any) -> bool:
    """Returns whether JAX accepts `leaf` as an array, or as an abstract array."""
    return isinstance(leaf, _ARRAY_TYPES) and _get_dtype(leaf) != np.object_


def is_inexact(leaf: Any) -> bool:
    return is_array(leaf) and jnp.issubdtype(_get_dtype(leaf), jnp.inexact)


def is_numeric(leaf: Any) -> bool:
    """Returns False for PRNG keys, and for the float0 gradients of integer params."""
    return is_array(leaf) and jnp.issubdtype(_get_dtype(leaf), jnp.number)


def is_instance(node: Any, module_name: str, class_name: str) -> bool:
    """Calls `isinstance` without importing the module that defines the class."""
    return isinstance(node, _get_imported_class(module_name, class_name))


def is_variable(node: Any) -> bool:
    return is_instance(node, "flax.nnx", "Variable")


def get_box_classes() -> tuple:
    """Returns the classes of Flax's boxes, which attach metadata to a value."""
    linen_box = _get_imported_class("flax.core.meta", "AxisMetadata")
    return linen_box, _get_imported_class("flax.nnx", "Variable")


def is_box(node: Any) -> bool:
    return isinstance(node, get_box_classes())


def is_mutable(leaf: Any) -> bool:
    """Returns whether `leaf` is a `jax.Ref` or a hijax variable, a leaf to JAX."""
    return isinstance(leaf, jax.Ref) or is_variable(leaf)


def convert_to_array(leaf: Any) -> Any:
    """Returns `leaf` as an array if it is convertible, and otherwise unchanged."""
    if is_array(leaf) or isinstance(leaf, _CONSTANT_TYPES):
        return leaf
    if is_mutable(leaf):
        return leaf[...]
    if hasattr(leaf, "__array__"):
        # PyTorch raises for a tensor in bfloat16, on a GPU, or with `requires_grad`.
        with contextlib.suppress(TypeError, RuntimeError):
            return array if is_array(array := np.asarray(leaf)) else leaf
    return leaf


def check_leaf(name: str, leaf: Any) -> Any:
    """Returns `leaf`, or raises if it contains numbers but is not an array."""
    if is_array(leaf) or not _contains_numbers(leaf):
        return leaf
    if is_instance(leaf, "flax.nnx", "Module"):
        raise TypeError(
            f"{name} is an NNX module with pytree=False, which JAX cannot traverse. "
            "Pass nnx.state(model) instead, and apply a result with nnx.update."
        )
    raise TypeError(
        f"{name} is a {type(leaf).__module__}.{type(leaf).__name__}, which "
        "contains numbers that JAX cannot read. Convert it to a NumPy array (in "
        "PyTorch, tensor.detach().cpu().float().numpy()) or a dict of arrays, "
        "register its class as a pytree, or remove it from the tree."
    )


def _get_imported_class(module_name: str, class_name: str) -> Any:
    """Returns the class, or `()` if its module is not imported: no instance exists."""
    return getattr(sys.modules.get(module_name), class_name, ())


def _get_dtype(leaf: Any) -> Any:
    return leaf.dtype if hasattr(leaf, "dtype") else type(leaf)


def _contains_numbers(leaf: Any) -> bool:
    """Searches `leaf` recursively for arrays and non-integer numbers.

    A Python float within an object's attributes is configuration, and does not count.
    """
    stack, visited = [(leaf, False)], {}
    while stack:
        value, is_attribute = stack.pop()
        if isinstance(value, _CONSTANT_TYPES) or id(value) in visited:
            continue
        visited[id(value)] = value  # the reference prevents reuse of the id
        if isinstance(value, numbers.Number):
            if not (is_attribute or isinstance(value, numbers.Integral)):
                return True
        elif isinstance(value, np.ndarray | np.generic) and not is_numeric(value):
            items = value.ravel().tolist() if value.dtype == object else ()
            stack += [(item, is_attribute) for item in items]
        elif hasattr(value, "__array__") or hasattr(value, "__dlpack__"):
            return True
        elif isinstance(value, Collection):
            members = value.values() if isinstance(value, Mapping) else value
            stack += [(member, is_attribute) for member in members]
        else:
            names = [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]
            stack += [(getattr(value, name, None), True) for name in names]
    return False
