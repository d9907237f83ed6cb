"""Lets each state type declare how its average is evaluated and how it migrates.

A module registers its state classes when it is imported. `averaged_params` and
`carry_over` consult the registrations. In a checkpoint that was restored without a
target, a state is a dict, which they recognize by the registered class's field names.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.typing import ArrayLike, DTypeLike

from emaopt._core.trees.paths import Leaves, PyTree


class StoredAverage(NamedTuple):
    """The data and the formula from which `averaged_params` evaluates an average.

    Attributes:
        tree: The stored array of each averaged param, and `None` for other params.
        weight: The scalar that `evaluate_leaf` needs, unboxed with `unbox_leaf`.
        evaluate_leaf: Computes one averaged leaf from the stored array, the current
            param, `weight` and the output dtype.
    """

    tree: PyTree
    weight: jax.Array
    evaluate_leaf: Callable[[jax.Array, jax.Array, ArrayLike, DTypeLike], jax.Array]


type AverageGetter = Callable[[Any], StoredAverage]
# The leaves of each field of a state, without `None` fields and inner states.
type Fields = dict[str, Leaves]
# Takes the source's and the target's fields, and returns the fields to copy.
type Converter = Callable[[Fields, Fields], Fields]
# A state's class name, which is `None` for a restored dict, and its field names.
type Layout = tuple[str | None, frozenset[str]]

AVERAGES_BY_PRIORITY: dict[int, dict[type, AverageGetter]] = {}
MIGRATIONS: list[tuple[set[Layout], Converter]] = []
COUNTER_FIELDS: set[frozenset[str]] = set()


def register_average(state_type: type, getter: AverageGetter, priority: int) -> None:
    """Makes `averaged_params` read the named tuple class `state_type`.

    Args:
        state_type: The state class, which may be Optax's.
        getter: Returns the `StoredAverage` of an instance. If the instance was restored
            without a target, its fields hold dicts.
        priority: Of the averages in an optimizer state, only those with the highest
            priority are read, and they must cover disjoint leaves.
    """
    AVERAGES_BY_PRIORITY.setdefault(priority, {})[state_type] = getter


def copy_fields(source: Fields, target: Fields) -> Fields:
    """The default `Converter`, which leaves the fields of `source` unchanged."""
    return source


def register_migration(*state_types: Any, convert: Converter = copy_fields) -> None:
    """Makes `carry_over` migrate any of `state_types` to any other, or to itself.

    An unregistered state migrates only to a state with the same layout.

    Args:
        state_types: Named tuple classes, of which only the class name and the field
            names are used. A field with a default value may be absent from a state.
        convert: Converts the source's fields. Returned fields that the target lacks are
            dropped, and target fields that are not returned keep their initial values.
            `carry_over` then adapts each leaf's shape, dtype and sharding.
    """
    layouts: set[Layout] = set()
    for state_type in state_types:
        fields = frozenset(x for x in state_type._fields if not is_inner_state(x))
        for names in (fields, fields.difference(state_type._field_defaults)):
            layouts |= {(state_type.__name__, names), (None, names)}
    MIGRATIONS.append((layouts, convert))


def register_counter(state_type: Any) -> None:
    """Declares that the named tuple class `state_type` only selects rounding noise.

    Any instance can replace any other, so `carry_over` accepts a source and a target
    that have different numbers of them.
    """
    register_migration(state_type)
    COUNTER_FIELDS.add(frozenset(state_type._fields))


def is_inner_state(field_name: str) -> bool:
    """Whether `field_name` follows Optax's convention for a wrapper's inner states."""
    return field_name.endswith(("_state", "_states"))
