"""Splits optimizer states into substates, and matches those of a source and a target.

A substate is the state of one transformation, without the states that it wraps. In a
checkpoint restored without a target it is a dict, recognized by its field names.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax

from emaopt._averaging import registry
from emaopt._averaging.registry import Converter, Fields, is_inner_state
from emaopt._core.trees import paths
from emaopt._core.trees.leaves import is_box
from emaopt._core.trees.paths import KeyPath, PyTree, flatten_by_path

# A source substate, its target, and the converter between them.
type Match = tuple[Substate, Substate, Converter]


@dataclasses.dataclass(frozen=True, eq=False)
class Substate:
    """The state of one transformation, without its inner states.

    Attributes:
        path: Its key path. For an array outside any state, that of its container.
        class_name: The name of its named tuple, or `None` if it was restored as a dict.
        fields: The leaves of each field that is neither `None` nor an inner state.
    """

    path: KeyPath
    class_name: str | None
    fields: Fields

    def __str__(self) -> str:
        signature = f"{self.class_name or 'dict'}({', '.join(self.fields)})"
        return f"{signature} at {'/'.join(self.path)}" if self.path else signature

    @property
    def labels(self) -> KeyPath:
        """The keys in `path` that come from `named_chain` or `partition`."""
        return tuple(x for x in self.path if not (x.isdecimal() or is_inner_state(x)))


def _find_converter(source: Substate, target: Substate) -> Converter | None:
    """Returns the converter from `source` to `target`, or `None` if incompatible."""
    layouts = {(x.class_name, frozenset(x.fields)) for x in (source, target)}
    for registered_layouts, convert in registry.MIGRATIONS:
        if layouts <= registered_layouts:
            return convert
    is_same_class = len({source.class_name, target.class_name} - {None}) <= 1
    has_same_fields = source.fields.keys() == target.fields.keys()
    return registry.copy_fields if is_same_class and has_same_fields else None


def match_substates(old: PyTree, new: PyTree) -> Iterator[Match]:
    """Yields each substate of `old` with its match in `new`, or raises `ValueError`."""
    known = {names for layouts, _ in registry.MIGRATIONS for _, names in layouts}
    known |= {frozenset(x.fields) for x in _split_state(new, known) if x.class_name}
    source_groups = _group_by_labels(_split_state(old, known))
    target_groups = _group_by_labels(_split_state(new, known))
    for labels, group in source_groups.items():
        yield from _pop_matches(group, target_groups.get(labels, []))
    # The remaining substates may match across different labels.
    sources = [x for group in source_groups.values() for x in group]
    targets = [x for group in target_groups.values() for x in group]
    yield from _pop_matches(sources, targets)
    for source in sources:
        candidates = _select_compatible(source, sources, targets)
        if frozenset(source.fields) not in registry.COUNTER_FIELDS:
            raise ValueError(_describe_mismatch(*candidates))
        yield from ((source, target, registry.copy_fields) for target in candidates[1])


def _group_by_labels(substates: Iterable[Substate]) -> dict[KeyPath, list[Substate]]:
    groups: dict[KeyPath, list[Substate]] = {}
    for substate in substates:
        groups.setdefault(substate.labels, []).append(substate)
    return groups


def _pop_matches(sources: list[Substate], targets: list[Substate]) -> Iterator[Match]:
    """Removes and yields compatible substates that are equally many in both lists."""
    for substate in list(sources):
        old, new = _select_compatible(substate, sources, targets)
        # Match by order only within one chain: checkpoints lose the order of dicts.
        is_ordered = len(_group_by_labels(old)) == len(_group_by_labels(new)) == 1
        converters = list(filter(None, map(_find_converter, old, new)))
        if is_ordered and len(old) == len(new) == len(converters):
            for source, target, convert in zip(old, new, converters, strict=True):
                sources.remove(source)
                targets.remove(target)
                yield source, target, convert


def _select_compatible(substate: Substate, *groups: list[Substate]) -> list[list]:
    """Filters each of `groups` to the substates that can migrate to `substate`."""
    return [[x for x in group if _find_converter(x, substate)] for group in groups]


def _split_state(
    node: PyTree, known: set[frozenset[str]], path: KeyPath = ()
) -> Iterator[Substate]:
    """Yields the substates in `node`. A dict is one if its set of keys is `known`."""
    children = _get_children(node)
    if not children:
        if jax.tree.leaves(node):
            name = path[-1] if path else ""
            yield Substate(path[:-1], None, {name: flatten_by_path(node)})
        return
    own = {k: x for k, x in children.items() if x is not None and not is_inner_state(k)}
    is_named_tuple = isinstance(node, tuple) and hasattr(node, "_fields")
    if is_named_tuple or (isinstance(node, Mapping) and frozenset(own) in known):
        if jax.tree.leaves(own):
            fields = {name: flatten_by_path(tree) for name, tree in own.items()}
            class_name = type(node).__name__ if is_named_tuple else None
            yield Substate(path, class_name, fields)
        children = {name: x for name, x in children.items() if name not in own}
    for name, child in children.items():
        yield from _split_state(child, known, (*path, name))


def _get_children(node: PyTree) -> dict[str, Any]:
    """Returns the direct children of `node` by key. A Flax box counts as a leaf."""
    if is_box(node) or paths.is_restored_box(node):
        return {}
    nodes = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    children = {paths.convert_key_path(keys)[0]: child for keys, child in nodes if keys}
    if all(name.isdecimal() for name in children):  # a restored chain: "10" after "9"
        return {name: children[name] for name in sorted(children, key=int)}
    return children


def _describe_mismatch(sources: list[Substate], targets: list[Substate]) -> str:
    old, new = (" and ".join(map(str, group[:3])) for group in (sources, targets))
    if not targets:
        return (
            f"carry_over: new has no state that matches {old} in old. To drop that "
            "state, pass only the rest of old, as in carry_over(old[0], new)."
        )
    return (
        f"carry_over: the match between {old} in old and {new} in new is ambiguous. "
        "Give them the same names in both with optax.named_chain, or migrate each "
        "separately, as in carry_over(old[1], new[1])."
    )
