"""Reads regions of single arrays of an Orbax checkpoint, through TensorStore."""

# This module parses Orbax's metadata files, because the public API does not suffice.
# `restore` waits for every host, and reads full trees. `metadata()` opens every array,
# including the optimizer's, so one corrupt array fails the whole tree. It also omits
# the values of strings, the PRNG implementation, and the options that TensorStore needs
# (`use_ocdbt`, and whether chunks of zeros are stored). Importing Orbax is slow too.

import contextlib
import functools
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from emaopt._checkpoints import files, regions
from emaopt._checkpoints.files import Json, get_scheme, glob_directory
from emaopt._checkpoints.source import StoredLeaf
from emaopt._core.trees.paths import KeyPath, PyTree, format_path

type ErrorContext = Callable[[], contextlib.AbstractContextManager]

TREE_METADATA, _COMMIT_MARKER = "_METADATA", "commit_success.txt"
TEMPORARY_SUFFIX = "orbax-checkpoint-tmp"
# TensorStore's driver for each URL scheme.
_DRIVERS = {None: "file", "gs": "gcs", "s3": "s3"}
_SEQUENCE_KEY_TYPE = 1
# The value of each `value_type` that has no array. A named tuple's class is not stored.
_EMPTY_NODES: Json = {"Dict": {}, "List": [], "Tuple": ()}
_EMPTY_NODES |= {"None": None, "NamedTuple": None}
# TensorStore's status codes that do not indicate a corrupt file.
_IO_ERRORS = {
    "DEADLINE_EXCEEDED": TimeoutError,
    "PERMISSION_DENIED": PermissionError,
    "UNAUTHENTICATED": PermissionError,
    "RESOURCE_EXHAUSTED": OSError,
    "UNAVAILABLE": ConnectionError,
}
_CONTEXT_SPEC = {"cache_pool#index": {"total_bytes_limit": 10**7}}


def check_tensorstore_path(directory: epath.Path) -> None:
    """Raises `ValueError` if TensorStore cannot access the files in `directory`."""
    if (scheme := get_scheme(directory)) not in _DRIVERS:
        raise ValueError(
            f"TensorStore has no driver for {scheme}://, so it cannot read the Orbax "
            f"checkpoint {directory}. Download it, and pass the local path."
        )
    if scheme is None and any("\\" in name for name in directory.parts[1:]):
        raise ValueError(
            "TensorStore treats a backslash as a separator, so it cannot access the "
            f"Orbax checkpoint {directory}. Use a path without one."
        )


def is_finished(directory: epath.Path) -> bool:
    """Returns whether Orbax committed the save in `directory`.

    Locally it renames the directory. On gs:// it adds a marker file.
    """
    if TEMPORARY_SUFFIX in directory.name:
        return False
    has_marker = (directory / _COMMIT_MARKER).exists()
    if has_marker or get_scheme(directory) == "gs":
        return has_marker
    # Any other directory may be a copy of an unfinished save on gs://.
    file = directory / "_CHECKPOINT_METADATA"
    if not file.exists():  # early versions of Orbax do not write it
        return True
    with contextlib.suppress(ValueError):
        return bool(json.loads(file.read_bytes()).get("commit_timestamp_nsecs"))
    return False


class OrbaxTree:
    """The pytree saved in `directory`. Every read runs inside `error_context()`.

    Attributes:
        tree: Nested dicts and lists, with a function that opens each array as its leaf.
    """

    def __init__(self, directory: epath.Path, error_context: ErrorContext) -> None:
        check_tensorstore_path(directory)
        self._directory, self._error_context = directory, error_context
        with error_context():
            self._metadata = json.loads((directory / TREE_METADATA).read_bytes())
            entries = list(self._metadata["tree_metadata"].values())
            self.tree: PyTree = self._build_subtree(entries, depth=0)

    def _build_subtree(self, entries: list[Json], depth: int) -> PyTree:
        """Builds the subtree of `entries`, whose first `depth` keys are equal."""
        if len(entries[0]["key_metadata"]) == depth:
            return self._build_leaf(entries[0])
        groups: dict[str, list[Json]] = {}
        for entry in entries:
            key = str(entry["key_metadata"][depth]["key"])
            groups.setdefault(key, []).append(entry)
        children = {key: self._build_subtree(x, depth + 1) for key, x in groups.items()}
        # An `nnx.List` has named attributes beside its indices, so it becomes a dict.
        key_types = {entry["key_metadata"][depth]["key_type"] for entry in entries}
        if key_types == {_SEQUENCE_KEY_TYPE}:
            return [children[key] for key in sorted(children, key=int)]
        return children

    def _build_leaf(self, entry: Json) -> Any:
        path = tuple(str(key["key"]) for key in entry["key_metadata"])
        value_type = entry["value_metadata"]["value_type"]
        if value_type == "string":
            strings = json.loads((self._directory / "_strings.json").read_bytes())
            return strings[".".join(path)]
        return _EMPTY_NODES.get(value_type, functools.partial(self._open_leaf, path))

    def _open_leaf(self, path: KeyPath) -> "OrbaxLeaf":
        name = ".".join(path)
        spec = self._make_array_spec(name)
        open_array = self._array_opener  # outside the context: may raise ImportError
        error_context = functools.partial(self._translate_errors, path)
        with error_context():
            array = open_array(spec).result()
        return OrbaxLeaf(array, self._key_impls.get(name), error_context)

    def _make_array_spec(self, name: str) -> Json:
        """Returns the TensorStore spec of the array `name`."""
        scheme = get_scheme(self._directory)
        base = {"driver": _DRIVERS[scheme]}
        if scheme:
            _, _, base["bucket"], root = f"{self._directory}/".split("/", 3)
        else:
            root = f"{os.path.normpath(self._directory)}/"  # TensorStore rejects ..
        base["path"] = root
        store: Json = base | {"path": f"{root}{name}"}
        has_manifest = (self._directory / "manifest.ocdbt").exists()
        if self._metadata.get("use_ocdbt", has_manifest):
            store = {"driver": "ocdbt", "base": base, "path": name}
            store["cache_pool"] = "cache_pool#index"
        stores_zeros = self._metadata.get("store_array_data_equal_to_fill_value")
        return {
            "driver": "zarr3" if self._metadata.get("use_zarr3") else "zarr",
            "kvstore": store,
            # If all chunks are stored, a missing one is an error instead of zeros.
            "fill_missing_data_reads": not stores_zeros,
        }

    @functools.cached_property
    def _array_opener(self) -> Callable[[Json], Any]:
        import tensorstore  # slow to import, and safetensors files do not need it

        context = tensorstore.Context(_CONTEXT_SPEC)
        return functools.partial(tensorstore.open, read=True, context=context)

    @functools.cached_property
    def _key_impls(self) -> dict[str, str | None]:
        """The PRNG implementation of each array, by name."""
        entries = (
            entry["array_metadata"]
            for file in glob_directory(self._directory, "array_metadatas/process_0")
            for entry in json.loads(file.read_bytes())["array_metadatas"]
        )
        extensions = {x["param_name"]: x.get("ext_metadata") or {} for x in entries}
        return {name: x.get("random_key_impl") for name, x in extensions.items()}

    @contextlib.contextmanager
    def _translate_errors(self, path: KeyPath) -> Iterator[None]:
        """Converts TensorStore's `ValueError` by its status code, and names `path`."""
        metadata_file = self._directory / TREE_METADATA
        with files.report_deletion(metadata_file), self._error_context():
            try:
                yield
            except ValueError as error:
                cause = re.split(r" \[\w+='", str(error))[0]  # omit the status payloads
                default_type = (
                    OSError if "[os_error_code=" in str(error) else ValueError
                )
                error_type = _IO_ERRORS.get(cause.partition(":")[0], default_type)
                raise error_type(f"cannot read {format_path(path)}: {cause}") from error


class OrbaxLeaf(StoredLeaf):
    """An open TensorStore `array`. Every read runs inside `context()`."""

    def __init__(self, array: Any, key_impl: str | None, context: ErrorContext) -> None:
        self._array, self._error_context, self.key_impl = array, context, key_impl
        self.shape, self.dtype = tuple(array.shape), jnp.dtype(array.dtype.name)
        self.is_averaged = jnp.issubdtype(self.dtype, jnp.inexact)
        chunk_shape = array.chunk_layout.read_chunk.shape or ()  # None for a scalar
        full_region = regions.get_full_region(self.shape)
        self.chunks = regions.split_into_grid(full_region, chunk_shape)

    def read(self, region: regions.Region) -> Sequence[regions.ScaledArray]:
        with self._error_context():
            values = self._array[regions.get_region_index(region)].read().result()
        return [regions.ScaledArray(np.asarray(values).view(self.dtype))]

    def get_abstract_value(self) -> jax.ShapeDtypeStruct:
        shape = self.shape[:-1] if self.key_impl else self.shape
        return jax.ShapeDtypeStruct(shape, self.dtype)
