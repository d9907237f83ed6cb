"""Reads regions of the tensors in one safetensors file, and writes such a file.

The reader of the `safetensors` package opens only local files, and holds the GIL while
it copies, so this module reads the bytes itself.
"""

import json
import math
import os
from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from etils import epath

from emaopt._checkpoints import regions
from emaopt._core.trees.paths import KeyPath, format_path, join_with_dots

_DTYPES = {
    **{f"I{bits}": jnp.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": jnp.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": jnp.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BOOL": jnp.dtype("bool"),
    "BF16": jnp.dtype("bfloat16"),
    "F8_E4M3": jnp.dtype("float8_e4m3fn"),
    "F8_E5M2": jnp.dtype("float8_e5m2"),
    "C64": jnp.dtype("complex64"),
}
_MAX_HEADER_BYTES = 10**8  # the format's own limit


class TensorInfo(NamedTuple):
    """A header entry. `offset` is in bytes from the start of the file."""

    dtype: np.dtype
    shape: regions.Shape
    offset: int


class SafetensorsFile:
    """A file whose header the constructor reads and validates.

    Error messages omit `path`, which callers add with `report_corruption`.
    """

    def __init__(self, path: epath.Path) -> None:
        self.path = path
        with path.open("rb") as stream:
            # `path.stat()` raises `KeyError` if the owner has no passwd entry.
            stream.seek(0, os.SEEK_END)
            file_size = stream.tell()
            stream.seek(0)
            magic = stream.read(9)
            header_size = int.from_bytes(magic[:8], "little")
            if magic.startswith(b"version h"):
                raise ValueError("the file is a Git LFS pointer; run git lfs pull")
            if magic[8:] != b"{" or header_size > min(file_size - 8, _MAX_HEADER_BYTES):
                raise ValueError("the safetensors header is missing or truncated")
            header = json.loads(b"{" + stream.read(header_size - 1))
        self.metadata: dict[str, str] = header.pop("__metadata__", None) or {}
        self.tensors: dict[str, TensorInfo] = {}
        for name, entry in sorted(header.items(), key=lambda x: x[1]["data_offsets"]):
            if entry["dtype"] not in _DTYPES:
                raise ValueError(f"tensor {name!r} has unknown dtype {entry['dtype']}")
            start, end = (8 + header_size + offset for offset in entry["data_offsets"])
            dtype, shape = _DTYPES[entry["dtype"]], tuple(entry["shape"])
            if end - start != math.prod(shape) * dtype.itemsize:
                raise ValueError(f"data_offsets of {name!r} do not match shape {shape}")
            if end > file_size:
                raise ValueError(f"tensor {name!r} is truncated")
            self.tensors[name] = TensorInfo(dtype, shape, start)

    def read(self, name: str, region: regions.Region | None = None) -> np.ndarray:
        """Reads `region` of the tensor `name`, by default the full tensor."""
        dtype, shape, offset = self.tensors[name]
        # Read the smallest contiguous region that contains `region`.
        outer = regions.get_full_region(shape)
        for axis, indices in enumerate(region or ()):
            outer = *outer[:axis], indices, *outer[axis + 1 :]
            offset += indices.start * math.prod(shape[axis + 1 :]) * dtype.itemsize
            if len(indices) > 1:
                break
        byte_count = regions.get_region_size(outer) * dtype.itemsize
        with self.path.open("rb") as stream:
            stream.seek(offset)
            content = stream.read(byte_count)
        if len(content) < byte_count:
            raise ValueError(f"tensor {name!r} is truncated")
        array = np.frombuffer(content, dtype).reshape(regions.get_region_shape(outer))
        return array[regions.get_region_index(region, outer)] if region else array


def write_tensors(
    arrays: dict[KeyPath, np.ndarray], file: epath.Path, metadata: Mapping[str, str]
) -> None:
    """Writes `arrays` to the local `file`, with each key path joined by dots."""
    tensors: dict[str, np.ndarray] = {}
    for path, array in arrays.items():
        if array.dtype not in _DTYPES.values():
            raise TypeError(
                f"safetensors cannot store the {array.dtype} leaf {format_path(path)}."
            )
        if (name := join_with_dots(path)) in tensors:
            raise ValueError(f"Two leaves have the tensor name {name!r}. Rename one.")
        tensors[name] = np.asarray(array, order="C")
    try:
        safetensors.numpy.save_file(tensors, os.fspath(file), dict(metadata) or None)
    except safetensors.SafetensorError as error:  # such as a full disk
        raise OSError(f"Cannot write {file}: {error}") from error
    os.chmod(file, os.stat(file.parent).st_mode & 0o666)
