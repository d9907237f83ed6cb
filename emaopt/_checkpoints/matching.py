"""Matches the leaves of a source with those of the last source."""

from collections.abc import Callable, Sequence
from typing import Any

from emaopt._checkpoints.source import Contents, Source, StoredLeaf
from emaopt._core.trees import paths
from emaopt._core.trees.paths import KeyPath, format_path, join_with_dots


class MatchedSources:
    """The sources of a sum, with their leaves under the key paths of the last source.

    The constructor opens and validates every source but the loaders, which would keep
    their arrays in memory.

    Attributes:
        names: The name of each source.
        last_contents: The contents of the last source.
        opened_leaves: The averaged leaves by source index, except for the last source
            and the loaders.
        loader_indices: The indices of the loaders, except for the last source.
    """

    def __init__(self, sources: Sequence[Source], last_contents: Contents) -> None:
        self._sources, self.last_contents = sources, last_contents
        self.names, indices = [x.name for x in sources], range(len(sources) - 1)
        self.loader_indices = [i for i in indices if sources[i].is_loader]
        self.opened_leaves = {
            i: self.open_leaves(i) for i in indices if not sources[i].is_loader
        }

    def open_leaves(self, index: int) -> dict[KeyPath, StoredLeaf]:
        """Opens the source at `index`, and returns its averaged leaves."""
        source, last = self._sources[index], self._sources[-1]
        return match_averaged_leaves(source.open(), source, self.last_contents, last)


def match_averaged_leaves(
    contents: Contents, source: Source, last_contents: Contents, last_source: Source
) -> dict[KeyPath, StoredLeaf]:
    """Returns the averaged leaves of `contents`, under the paths of `last_contents`.

    Raises:
        ValueError: If a leaf is in only one source, or cannot be added to the other's.
    """
    normalize_path: Callable[[KeyPath], Any] = paths.strip_box_keys
    if contents.layout.has_dotted_names != last_contents.layout.has_dotted_names:
        normalize_path = join_with_dots
    expected, actual = (
        {
            normalize_path(path): (path, leaf)
            for path, leaf in leaves.items()
            if leaf.is_averaged or not source.allows_differing_constants
        }
        for leaves in (last_contents.leaves, contents.leaves)
    )
    if unmatched := expected.keys() ^ actual.keys():
        path, _ = (expected | actual)[key := min(unmatched)]
        absent = source if key in expected else last_source
        present = last_source if key in expected else source
        raise ValueError(
            f"Leaf {format_path(path)} is missing from {absent}, but is in {present}."
        )
    matched = {}
    for key, (path, last_leaf) in expected.items():
        _, leaf = actual[key]
        if _get_signature(leaf) != _get_signature(last_leaf):
            raise ValueError(
                f"Leaf {format_path(path)} has shape {leaf.shape} and dtype "
                f"{leaf.dtype} in {source}, but {last_leaf.shape} and "
                f"{last_leaf.dtype} in {last_source}."
            )
        if leaf.is_averaged:
            matched[path] = leaf
    return matched


def _get_signature(leaf: StoredLeaf) -> tuple | None:
    """Returns the properties of `leaf` that must be equal in all sources."""
    return (leaf.shape, leaf.dtype.kind == "c") if leaf.is_averaged else None
