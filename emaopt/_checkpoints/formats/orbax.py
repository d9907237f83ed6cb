"""The Orbax format: finds the params in a checkpoint that may contain other state."""

import re
from collections.abc import Iterator, Mapping

import jax
from etils import epath

from emaopt._checkpoints import files
from emaopt._checkpoints.formats import orbax_reader
from emaopt._checkpoints.formats.base import FileFormat, LazyResult
from emaopt._checkpoints.formats.orbax_reader import TREE_METADATA, OrbaxLeaf, OrbaxTree
from emaopt._checkpoints.source import Contents, Layout
from emaopt._core.trees.paths import KeyPath, PyTree, flatten_by_path, replace_leaves

_PARAMS_KEYS = "params", "model"
_OTHER_STATE_KEY = re.compile("opt|ema|state|stats|metric|rng|data", re.IGNORECASE)
_MAX_LISTED_PATHS = 12


class OrbaxFormat(FileFormat):
    """`subtree` is a key path, with slashes between the keys."""

    name = "Orbax"

    def detect(self, path: epath.Path, subtree: str | None) -> bool:
        return path.is_dir() and is_orbax_checkpoint(path)

    def is_finished(self, path: epath.Path, subtree: str | None, is_last: bool) -> bool:
        return orbax_reader.is_finished(path)

    def open(self, path: epath.Path, subtree: str | None) -> Contents:
        if not orbax_reader.is_finished(path):
            raise ValueError(f"The save of the Orbax checkpoint {path} did not finish.")
        tree, leaves, _ = OrbaxCheckpoint(path, subtree).open_params()
        return Contents(tree, leaves, Layout(self))

    def write(self, result: LazyResult, path: epath.Path) -> None:
        # Importing Orbax takes as long as merging a small model.
        from emaopt._checkpoints.formats.orbax_writer import write_checkpoint

        if files.is_remote(path):  # Orbax's commit marker makes the write atomic
            return write_checkpoint(result, path)
        with files.write_atomically(path) as temporary_path:
            write_checkpoint(result, temporary_path)


class OrbaxCheckpoint:
    """A checkpoint directory. The constructor reads its structure and finds the params.

    The params are at `subtree`. By default they are the outermost subtree named
    `params` or `model`, or else the full tree.

    Attributes:
        subtrees: Each node that contains an array, by key path. See `OrbaxTree.tree`.
        params_path: The key path of the params.
    """

    def __init__(self, directory: epath.Path, subtree: str | None) -> None:
        self._directory = directory
        self._root: KeyPath = ()
        if (directory / TREE_METADATA).exists():
            self._tree = _read_tree(directory)
        else:
            items = files.glob_directory(directory, f"*/{TREE_METADATA}")
            self._tree = {x.parent.name: _read_tree(x.parent) for x in items}
            if len(items) == 1:  # Orbax names a single item, so `subtree` may omit it
                self._root = tuple(self._tree)
        self.subtrees = dict(_walk_tree(self._tree))
        path = self._find_params() if subtree is None else self._find_subtree(subtree)
        self.params_path, self._params = path, self.subtrees[path]

    def open_params(self) -> Contents:
        leaves = open_leaves(self._params)
        abstract_leaves = {path: x.get_abstract_value() for path, x in leaves.items()}
        return Contents(replace_leaves(self._params, abstract_leaves), dict(leaves))

    def _find_subtree(self, subtree: str) -> KeyPath:
        keys = tuple(filter(None, subtree.split("/")))
        for path in (self._root + keys, keys):
            if path in self.subtrees:
                return path
        paths = [x for x in self.subtrees if 0 < len(x) - len(self._root) <= 2]
        raise ValueError(
            f"{self._directory} has no subtree {subtree!r}. Pass one of "
            f"{self.format_paths(paths)}."
        )

    def _find_params(self) -> KeyPath:
        matches = list(filter(has_params_key, self.subtrees))
        # Deeper matches are in an optimizer's state, or are parts of the model.
        depth = min(map(len, matches), default=0)
        paths = [path for path in matches if len(path) == depth] or [self._root]
        is_model = len(paths) == 1 and paths[0][-1:] == ("model",)
        if is_model and self._has_weights_outside(paths[0]):
            paths.append(self._root)
        if len(paths) > 1:
            raise ValueError(
                f"The location of the params in {self._directory} is ambiguous. Pass "
                f"subtree= (--subtree) with one of {self.format_paths(paths)}."
            )
        return paths[0]

    def _has_weights_outside(self, model_path: KeyPath) -> bool:
        """Returns whether there are weights outside `model_path`, as in `lm_head`."""
        other_leaves = (
            open_leaf()
            for path, open_leaf in flatten_by_path(self._tree).items()
            if callable(open_leaf)
            and path[: len(model_path)] != model_path
            and not any(map(_OTHER_STATE_KEY.search, set(path) - set(model_path)))
        )
        return any(leaf.is_averaged and leaf.shape for leaf in other_leaves)

    def format_paths(self, paths: list[KeyPath]) -> str:
        """Formats `paths` as values of `subtree`, from the outermost."""
        names = ["/".join(path[len(self._root) :]) for path in paths]
        names.sort(key=lambda name: name.count("/"))
        ellipsis = ", …" if len(names) > _MAX_LISTED_PATHS else ""
        return ", ".join(map(repr, names[:_MAX_LISTED_PATHS])) + ellipsis


def is_orbax_checkpoint(directory: epath.Path) -> bool:
    patterns = TREE_METADATA, f"*/{TREE_METADATA}"
    return any(files.glob_directory(directory, pattern) for pattern in patterns)


def open_leaves(tree: PyTree) -> dict[KeyPath, OrbaxLeaf]:
    """Opens each array of `tree`, which is a part of an `OrbaxTree.tree`."""
    leaves = flatten_by_path(tree).items()
    return {path: open_leaf() for path, open_leaf in leaves if callable(open_leaf)}


def has_params_key(path: KeyPath) -> bool:
    return bool(path) and path[-1] in _PARAMS_KEYS


def _read_tree(directory: epath.Path) -> PyTree:
    return OrbaxTree(directory, lambda: files.report_corruption(str(directory))).tree


def _walk_tree(node: PyTree, path: KeyPath = ()) -> Iterator[tuple[KeyPath, PyTree]]:
    """Yields each subtree of `node` that contains an array, with its key path."""
    if any(map(callable, jax.tree.leaves(node))):
        yield path, node
    if isinstance(node, Mapping | list):
        children = node.items() if isinstance(node, Mapping) else enumerate(node)
        for key, child in children:
            yield from _walk_tree(child, (*path, str(key)))
