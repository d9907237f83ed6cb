"""Safetensors checkpoints: a file, or a directory in Hugging Face's layout."""

import json
import math
import posixpath
import re
import shutil
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from etils import epath

from emaopt._checkpoints import files, regions
from emaopt._checkpoints.formats.base import FileFormat, LazyResult, get_weights_path
from emaopt._checkpoints.formats.safetensors import SafetensorsFile, write_tensors
from emaopt._checkpoints.source import Contents, Layout, StoredLeaf
from emaopt._core.trees.paths import KeyPath, join_with_dots

_SUFFIX, _INDEX_SUFFIX = ".safetensors", ".safetensors.index.json"
_SUFFIXES = _SUFFIX, _INDEX_SUFFIX
_STANDARD_STEMS = "model", "adapter_model", "diffusion_pytorch_model"
_REMOTE_CHUNK_SIZE = 2**23  # elements
# Auxiliary files: a model's config, tokenizer and code, but no trainer state.
_AUXILIARY_NAME = re.compile(r"\.(json|txt|model|jinja|py|tiktoken|spm|yaml)$")
_EXCLUDED_SUFFIXES = "trainer_state.json", "_results.json", ".index.json"


class SafetensorsFormat(FileFormat):
    """`subtree` is a subdirectory, or else a prefix of the tensor names."""

    name, suffixes, output_suffixes = "safetensors", _SUFFIXES, (_SUFFIX,)

    def detect(self, path: epath.Path, subtree: str | None) -> bool:
        if not path.is_dir():
            return path.name.endswith(_SUFFIXES)
        directory = get_weights_path(path, subtree)
        return any(files.glob_directory(directory, f"*{x}") for x in _SUFFIXES)

    def is_finished(self, path: epath.Path, subtree: str | None, is_last: bool) -> bool:
        # The index is written last. If an earlier save lacks it, `open` reports that.
        return not is_last or bool(_find_entry_files(get_weights_path(path, subtree)))

    def open(self, path: epath.Path, subtree: str | None) -> Contents:
        weights_path = get_weights_path(path, subtree)
        entry_files = _find_entry_files(weights_path)
        if not entry_files:
            raise ValueError(f"{weights_path} has shards but no *{_INDEX_SUFFIX} file.")
        if len(entry_files) > 1:
            raise ValueError(
                f"{weights_path} contains several sets of weights: "
                f"{[x.name for x in entry_files[:5]]}. Pass the path of one file."
            )
        prefix = ""
        if subtree and weights_path == path:
            prefix = f"{subtree.strip('/.').replace('/', '.')}."
        directory = weights_path if weights_path.is_dir() else None
        return self._open_tensors(entry_files[0], prefix, directory)

    def write(self, result: LazyResult, path: epath.Path) -> None:
        if files.is_remote(path):
            raise ValueError(
                f"Safetensors output must be a local path, got {path}. Write to a "
                "local path, then upload the output."
            )
        _, leaves, layout = result.contents
        with files.write_atomically(path) as output:
            if path.name.endswith(_SUFFIX):
                write_tensors(result.compute_arrays(leaves), output, layout.metadata)
            else:
                output.mkdir()
                _write_shards(result, output)
                _copy_auxiliary_files(result, output)

    def _open_tensors(
        self, entry_file: epath.Path, prefix: str, directory: epath.Path | None
    ) -> Contents:
        """Opens the tensors whose names begin with `prefix`, and strips `prefix`."""
        is_index = entry_file.name.endswith(_INDEX_SUFFIX)
        index = _read_index(entry_file) if is_index else {entry_file.name: []}
        leaves: dict[KeyPath, StoredLeaf] = {}
        shards: dict[str, list[KeyPath]] = {}
        for shard_name, expected_names in index.items():
            file = _open_shard(entry_file.parent / shard_name, expected_names)
            for name in expected_names or file.tensors:
                if name.startswith(prefix):
                    path = (name.removeprefix(prefix),)
                    leaves[path] = _TensorLeaf(file, name)
                    shards.setdefault(posixpath.basename(shard_name), []).append(path)
        if not leaves:
            raise ValueError(
                f"{entry_file} has no tensor whose name begins with {prefix!r}."
            )
        tree = {p[0]: jax.ShapeDtypeStruct(x.shape, x.dtype) for p, x in leaves.items()}
        index_name = entry_file.name if is_index else None
        layout = Layout(
            self, shards, index_name, file.metadata, directory, has_dotted_names=True
        )
        return Contents(tree, leaves, layout)


class _TensorLeaf(StoredLeaf):
    def __init__(self, file: SafetensorsFile, name: str) -> None:
        self._file, self._name = file, name
        self.dtype, self.shape, _ = file.tensors[name]
        self.is_averaged = jnp.issubdtype(self.dtype, jnp.inexact)
        if files.is_remote(file.path):  # each read is a request, so make few
            full_region = regions.get_full_region(self.shape)
            self.chunks = regions.split_into_tiles(full_region, _REMOTE_CHUNK_SIZE)

    def read(self, region: regions.Region) -> Sequence[regions.ScaledArray]:
        path = self._file.path
        with files.report_deletion(path), files.report_corruption(str(path)):
            return [regions.ScaledArray(self._file.read(self._name, region))]


def is_shard(file: epath.Path) -> bool:
    return bool(re.search(r"-\d+-of-\d+$", file.name.removesuffix(_SUFFIX)))


def _find_entry_files(path: epath.Path) -> list[epath.Path]:
    """Finds the indexes and unsharded files at `path`, preferring a standard name."""
    if files.is_file_with_suffix(path, _SUFFIXES):
        return [path]
    candidates = files.glob_directory(path, f"*{_INDEX_SUFFIX}") + [
        x for x in files.glob_directory(path, f"*{_SUFFIX}") if not is_shard(x)
    ]
    # Like `transformers`, prefer a single file to an index with the same stem.
    standard = (path / f"{stem}{x}" for stem in _STANDARD_STEMS for x in _SUFFIXES)
    return [x for x in standard if x in candidates][:1] or candidates


def _read_index(index_file: epath.Path) -> dict[str, list[str]]:
    """Returns the tensor names that `index_file` lists for each shard."""
    shards: dict[str, list[str]] = {}
    with files.report_corruption(str(index_file)):
        content = json.loads(index_file.read_bytes())
        weight_map = content.get("weight_map") if isinstance(content, dict) else None
        if not (isinstance(weight_map, dict) and weight_map):
            raise ValueError('"weight_map" must map tensor names to file names')
        for name, shard_name in weight_map.items():
            if not (isinstance(shard_name, str) and shard_name):
                raise ValueError(f'"weight_map" has no file name for tensor {name!r}')
            shards.setdefault(shard_name.replace("\\", "/"), []).append(name)
    for shard, names in shards.items():
        # Do not resolve symlinks: every file in Hugging Face's cache is one.
        if shard.startswith("/") or ":" in shard or ".." in shard.split("/"):
            raise ValueError(
                f"{index_file} maps {names[0]!r} to {shard!r}, outside its directory."
            )
    return shards


def _open_shard(path: epath.Path, expected_names: list[str]) -> SafetensorsFile:
    """Opens `path`, and checks that it has the tensors that the index lists for it."""
    if not path.exists():
        detail = f" The index lists {expected_names[0]!r}." if expected_names else ""
        raise FileNotFoundError(f"{path} does not exist.{detail}")
    with files.report_corruption(str(path)):
        file = SafetensorsFile(path)
        if missing := set(expected_names) - file.tensors.keys():
            raise ValueError(f"tensor {min(missing)!r} is in the index, but missing")
    return file


def _write_shards(result: LazyResult, directory: epath.Path) -> None:
    """Writes the shards of `result` one at a time, and then their index."""
    _, leaves, layout = result.contents
    shards, index_name = layout.shards, layout.index_name
    # A file that was named for its step gets the name that loaders expect.
    if not shards or (layout.directory is None and not index_name):
        shards = {f"model{_SUFFIX}": leaves}
    elif layout.directory is None:
        index_name = f"model{_INDEX_SUFFIX}"
        shards = {
            f"model-{number:05}-of-{len(shards):05}{_SUFFIX}": paths
            for number, paths in enumerate(shards.values(), 1)
        }
    weight_map: dict[str, str] = {}
    for name, paths in shards.items():
        write_tensors(result.compute_arrays(paths), directory / name, layout.metadata)
        weight_map |= dict.fromkeys(map(join_with_dots, paths), name)
    if index_name:
        sizes = (math.prod(leaves[p].shape) * result.dtypes[p].itemsize for p in leaves)
        index = {"metadata": {"total_size": sum(sizes)}, "weight_map": weight_map}
        (directory / index_name).write_text(json.dumps(index, indent=2))


def _copy_auxiliary_files(result: LazyResult, directory: epath.Path) -> None:
    """Copies the last source's auxiliary files, and updates the config's dtype."""
    source_directory = result.contents.layout.directory
    for file in files.glob_directory(source_directory, "*") if source_directory else ():
        is_excluded = file.name.endswith(_EXCLUDED_SUFFIXES)
        if _AUXILIARY_NAME.search(file.name) and not (is_excluded or file.is_dir()):
            with file.open("rb") as source, (directory / file.name).open("wb") as copy:
                shutil.copyfileobj(source, copy)
    config_file = directory / "config.json"
    if result.requested_dtype is not None and config_file.exists():
        # `transformers` loads the weights in the dtype that the config names.
        config = json.loads(config_file.read_bytes())
        for key in config.keys() & {"dtype", "torch_dtype"}:
            config[key] = result.requested_dtype.name
        config_file.write_text(json.dumps(config, indent=2))
