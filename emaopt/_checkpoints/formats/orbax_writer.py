"""Writes an Orbax checkpoint whose arrays are computed one at a time."""

import dataclasses
import posixpath
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from emaopt._checkpoints.files import is_remote
from emaopt._checkpoints.formats import orbax_reader
from emaopt._checkpoints.formats.base import LazyResult
from emaopt._core.trees.paths import KeyPath, PyTree, flatten_by_path, replace_leaves


@dataclasses.dataclass(frozen=True, eq=False)
class _LazyArray:
    """The array at `path` of `result`, which is in memory only while it is written."""

    shape: tuple[int, ...]
    dtype: np.dtype
    path: KeyPath
    result: LazyResult = dataclasses.field(repr=False)

    def compute_value(self) -> np.ndarray:
        return self.result.compute_arrays([self.path])[self.path]


class _LazyArrayHandler(ocp.type_handlers.NumpyHandler):
    async def serialize(
        self, values: Sequence[Any], infos: Sequence[Any], args: Any = None
    ) -> list:
        for i, value in enumerate(values):
            futures = await super().serialize(
                [value.compute_value()], [infos[i]], args and [args[i]]
            )
            for future in futures:
                future.result()
        return []

    def memory_size(self, values: Sequence[Any]) -> list[tuple[int, int]]:
        return [(0, 0)] * len(values)  # so that Orbax does not throttle the writes


def write_checkpoint(result: LazyResult, directory: epath.Path) -> None:
    """Saves `result` from this host alone. Orbax rejects an existing `directory`."""
    _check_directory(directory)
    tree, host = _make_lazy_tree(result), jax.process_index()
    _check_array_names(tree)
    options = ocp.options.MultiprocessingOptions(
        primary_host=host, active_processes={host}, barrier_sync_key_prefix="emaopt"
    )
    standard_types = int, float, str, np.ndarray, jax.Array
    registry = ocp.type_handlers.create_type_handler_registry(
        (_LazyArray, _LazyArrayHandler()),
        *((x, ocp.type_handlers.get_type_handler(x)) for x in standard_types),
    )
    handler = ocp.PyTreeCheckpointHandler(
        # OCDBT's final merge finds its files by a glob, which fails on brackets.
        use_ocdbt=False,
        use_compression=False,  # weights compress poorly
        type_handler_registry=registry,
        multiprocessing_options=options,
    )
    handler.finalize = lambda _: None  # it would warn that there are no OCDBT files
    with ocp.Checkpointer(handler, multiprocessing_options=options) as checkpointer:
        checkpointer.save(directory, tree)


def _check_directory(directory: epath.Path) -> None:
    """Raises `ValueError` if a checkpoint in `directory` could not be read back."""
    orbax_reader.check_tensorstore_path(directory)
    if orbax_reader.TEMPORARY_SUFFIX in directory.name:
        raise ValueError(
            f"The output name {directory.name!r} marks an unfinished Orbax save. Use a "
            f"name without {orbax_reader.TEMPORARY_SUFFIX!r}."
        )
    if is_remote(directory) and set("#?") & set(str(directory)):
        raise ValueError(
            f"Orbax truncates a URL at # or ?, so it would write the arrays outside "
            f"{directory}. Use a URL without them."
        )


def _check_array_names(tree: PyTree) -> None:
    """Checks that each leaf gets its own subdirectory, named by its dotted key path."""
    names = set()
    for path in flatten_by_path(tree):
        name = posixpath.normpath(".".join(path).replace("\\", "/"))
        if name.startswith("/"):
            raise ValueError(
                f"Orbax cannot save the key {path[0]!r}, which begins with a slash. "
                "Rename it."
            )
        if name in names:
            raise ValueError(f"Two leaves have the array name {name!r}. Rename one.")
        names.add(name)


def _make_lazy_tree(result: LazyResult) -> PyTree:
    """Returns the tree to save, with a `_LazyArray` for each array but PRNG keys."""
    tree, leaves, _ = result.contents
    # Orbax cannot store a function, such as an activation in an Equinox model.
    values: dict = {p: None for p, x in flatten_by_path(tree).items() if callable(x)}
    for path, leaf in leaves.items():
        array = _LazyArray(leaf.shape, result.dtypes[path], path, result)
        value = leaf.copy_to_devices(None) if leaf.key_impl else array
        # Orbax stores a Flax box as an additional level of nesting.
        values[path] = {"value": value} if leaf.is_boxed else value
    tree = replace_leaves(tree, values)
    if isinstance(tree, _LazyArray):
        raise TypeError("Orbax cannot save a bare array. Wrap it in a dict.")
    return tree
