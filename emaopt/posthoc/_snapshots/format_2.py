"""The names, checksums and reader of formats 2 and 3. See docs/snapshot-format.md."""

import collections
import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import xxhash
from etils import epath

from emaopt._checkpoints import regions
from emaopt._checkpoints.files import Json, glob_directory
from emaopt._checkpoints.formats.safetensors import SafetensorsFile
from emaopt._checkpoints.regions import Region, ScaledArray, gather_region
from emaopt._checkpoints.source import Contents, StoredLeaf
from emaopt.posthoc._snapshots import manifests
from emaopt.posthoc._snapshots.snapshot import (
    Snapshot,
    SnapshotDeletedError,
    guard_read,
    make_source,
)

MANIFEST_FILE, MARKER_FILE = "manifest.json", "finished.txt"
DIRECTORY_PATTERN = re.compile(r"save_(?P<number>\d+)_step_\d+_[0-9a-f]{8}")


class DirectoryName(NamedTuple):
    """The fields of a snapshot directory's name, which `str` formats.

    Attributes:
        number: The index of the save among those in the run's directory.
        step: The snapshot's step.
        save_id: 32 random bits. In format 2, a hash of the trajectory.
    """

    number: int
    step: int
    save_id: int

    def __str__(self) -> str:
        return f"save_{self.number}_step_{self.step}_{self.save_id:08x}"


def is_committed(directory: epath.Path) -> bool:
    # Unlike `exists`, a glob with a wildcard bypasses the listing cache of gcsfs.
    return any(x.name == MARKER_FILE for x in glob_directory(directory, "*.txt"))


def open_snapshot(directory: epath.Path) -> Snapshot:
    with _report_deletion(directory):
        manifest = manifests.read_manifest(directory, MANIFEST_FILE, _get_expected_name)
    return make_snapshot(directory, manifest)


def make_snapshot(directory: epath.Path, manifest: Json) -> Snapshot:
    entries = manifests.parse_array_entries(manifest)
    return Snapshot(
        source=make_source(directory, lambda: _open_contents(directory, manifest)),
        summary=manifests.parse_summary(manifest),
        shapes={p: tuple(x["shape"]) for p, x in entries.items() if x["is_tracked"]},
        save_order=(2, manifest["number"]),  # after all of format 1
        directory=directory,
        digest=(manifest["digest"], json.dumps(manifest["structure"])),
        # Format 2 has none of these keys.
        excluded_states=frozenset(map(tuple, manifest.get("excluded_states", ()))),
        is_prunable=manifest.get("keep") is not None,
        infinite_count=manifest.get("infinite_count"),
    )


def describe_term(dtype: np.dtype, scale: float, content: np.ndarray) -> str:
    """Returns the metadata of a term with the bytes `content`, for `_StoredTerm`."""
    checksum = _compute_checksum(content)
    return json.dumps({"dtype": dtype.name, "scale": scale, "checksum": checksum})


def compute_digest(name: str, description: str) -> int:
    """Hashes a tensor's metadata. The manifest's `digest` is the sum over tensors."""
    return xxhash.xxh32_intdigest(f"{name}{description}".encode())


def _compute_checksum(array: np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(array.reshape(-1).view(np.uint8).data)


def _get_expected_name(manifest: Json) -> str:
    log = manifest["trail"]
    trajectory_hash = log["live_hash"] or [0, *log["hashes"]][-1]
    save_id = manifest.get("save_id", trajectory_hash)
    return str(DirectoryName(manifest["number"], manifest["step"], save_id))


@contextlib.contextmanager
def _report_deletion(directory: epath.Path) -> Iterator[None]:
    """Reraises a read error as `SnapshotDeletedError` if the marker is missing."""
    try:
        yield
    except (OSError, ValueError):
        if is_committed(directory):
            raise
        raise SnapshotDeletedError(
            f"The snapshot {directory} was deleted after the run was loaded. A "
            "Recorder with keep prunes snapshots while its job runs. Call load again."
        ) from None


class _StoredTerm:
    """One term of one chunk: the tensor `name` in `file`, with its JSON description."""

    def __init__(self, file: SafetensorsFile, name: str, description: str) -> None:
        fields = json.loads(description)
        self._file, self._name, self.dtype = file, name, jnp.dtype(fields["dtype"])
        self._scale, self._checksum = fields["scale"], fields["checksum"]

    def read(self, shape: regions.Shape) -> ScaledArray:
        content = self._file.read(self._name)
        if _compute_checksum(content) != self._checksum:
            raise ValueError(f"{self._file.path.name} does not match its checksums")
        return ScaledArray(content.view(self.dtype).reshape(shape), self._scale)


# The terms of each chunk of one leaf, by their `Term` index.
type _ChunkTerms = dict[Region, dict[int, _StoredTerm]]


class _SnapshotLeaf(StoredLeaf):
    def __init__(self, directory: epath.Path, entry: Json, terms: _ChunkTerms) -> None:
        self._directory, self._terms = directory, terms
        self.chunks, self.is_averaged = terms.keys(), entry["is_tracked"]
        self.shape = tuple(entry["stored_shape"])
        self.dtype = jnp.dtype(entry["stored_dtype"])
        self.term_count = max(map(len, terms.values()), default=1)
        self.key_impl, self.is_boxed = entry.get("key"), "is_boxed" in entry

    @property
    def nbytes(self) -> int:
        return sum(
            regions.get_region_size(chunk) * term.dtype.itemsize
            for chunk, terms in self._terms.items()
            for term in terms.values()
        )

    def read(self, region: Region) -> Sequence[ScaledArray]:
        with _report_deletion(self._directory), guard_read(self._directory):
            return gather_region(region, self._terms, self._read_chunk, self.dtype)

    def _read_chunk(self, chunk: Region) -> list[ScaledArray]:
        shape = regions.get_region_shape(chunk)
        return [term.read(shape) for _, term in sorted(self._terms[chunk].items())]


def _open_contents(directory: epath.Path, manifest: Json) -> Contents:
    terms: dict[int, _ChunkTerms] = collections.defaultdict(dict)  # by leaf index
    digest = 0
    with _report_deletion(directory), guard_read(directory):
        for path in glob_directory(directory, "host_*.safetensors"):
            file = SafetensorsFile(path)
            for name, description in file.metadata.items():
                digest += compute_digest(name, description)
                leaf_index, term_index, *bounds = map(int, name.split("_"))
                pairs = zip(bounds[::2], bounds[1::2], strict=True)
                chunk = tuple(range(start, stop) for start, stop in pairs)
                term = _StoredTerm(file, name, description)
                terms[leaf_index].setdefault(chunk, {})[term_index] = term
        if digest != manifest["digest"]:
            raise ValueError("an array file is missing, or is from another snapshot")
    return manifests.build_contents(
        manifest, lambda entry: _SnapshotLeaf(directory, entry, terms[entry["index"]])
    )
