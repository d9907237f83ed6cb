"""The JSON file that describes a snapshot. docs/snapshot-format.md lists its keys."""

import json
import zlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import jax
from etils import epath

from emaopt._checkpoints.files import Json
from emaopt._checkpoints.source import Contents, StoredLeaf
from emaopt._core.trees.paths import KeyPath, flatten_by_path
from emaopt.posthoc._snapshots.snapshot import StateKey, guard_read
from emaopt.posthoc._snapshots.structure import deserialize_structure
from emaopt.posthoc._solver.summary import SourceSummary
from emaopt.posthoc._tracker.trajectory import Trajectory
from emaopt.posthoc._tracker.transform import WIDTHS

_FORMAT_VERSION = 3
# The key of each field of `Trajectory`, in field order.
_TRAJECTORY_KEYS = "starts", "hashes", "movement", "live_hash"


def build_manifest(
    summary: SourceSummary,
    structure: Json,
    *,
    number: int,
    save_id: int,
    keep: int | None,
    digest: int,
    infinite_count: int,
) -> Json:
    """Returns a format 3 manifest. Its keys are the file format: never rename one."""
    assert summary.trajectory is not None
    return {
        "format_version": _FORMAT_VERSION,
        "number": number,
        "save_id": save_id,
        "keep": keep,
        "step": summary.step,
        "widths": WIDTHS,
        "every": summary.every,
        "trail": dict(zip(_TRAJECTORY_KEYS, summary.trajectory, strict=True)),
        "structure": structure,
        "digest": digest,
        "movement": summary.squared_displacement,
        "rounding": summary.storage_errors,
        "drift": summary.tracker_error,
        "infinite_count": infinite_count,
    }


def add_excluded_states(manifest: Json, states: list[StateKey]) -> Json:
    return manifest | {"excluded_states": states}


def parse_summary(manifest: Json) -> SourceSummary:
    """Returns the summary that `build_manifest` stored in `manifest`."""
    return SourceSummary(
        step=manifest["step"],
        every=manifest["every"],
        squared_displacement=manifest["movement"],
        storage_errors=manifest["rounding"],
        tracker_error=manifest["drift"],
        trajectory=Trajectory(*(manifest["trail"][key] for key in _TRAJECTORY_KEYS)),
    )


def serialize_manifest(manifest: Json) -> bytes:
    return json.dumps(manifest | {"checksum": _compute_checksum(manifest)}).encode()


def read_manifest(
    directory: epath.Path, file_name: str, get_expected_name: Callable[[Json], str]
) -> Json:
    """Reads a manifest, and verifies its version, its checksum and `directory.name`."""
    with guard_read(directory):
        manifest = json.loads((directory / file_name).read_bytes())
        version = int(manifest["format_version"])
    if version > _FORMAT_VERSION:
        raise ValueError(
            f"{directory} has format version {version}, but this emaopt reads versions "
            f"up to {_FORMAT_VERSION}. Upgrade emaopt."
        )
    with guard_read(directory):
        if manifest["checksum"] != _compute_checksum(manifest):
            raise ValueError("its manifest does not match its checksum")
    if directory.name != (expected_name := get_expected_name(manifest)):
        raise ValueError(
            f"The snapshot {directory} was renamed. Rename it to {expected_name}, or "
            "move it out of the run's directory."
        )
    return manifest


def parse_array_entries(manifest: Json) -> dict[KeyPath, Json]:
    """Returns the entry of each array in the manifest's `structure`."""
    # A namespace, unlike a dict, is a single pytree leaf.
    tree = deserialize_structure(manifest["structure"], lambda x: SimpleNamespace(**x))
    entries = {path: vars(leaf) for path, leaf in flatten_by_path(tree).items()}
    return {path: entry for path, entry in entries.items() if "constant" not in entry}


def build_contents(manifest: Json, open_leaf: Callable[[Json], StoredLeaf]) -> Contents:
    """Returns a snapshot's contents, with `open_leaf(entry)` for each array."""
    leaves = {path: open_leaf(x) for path, x in parse_array_entries(manifest).items()}
    tree = deserialize_structure(manifest["structure"], _make_abstract_leaf)
    return Contents(tree, leaves)


def _make_abstract_leaf(entry: Json) -> Any:
    if "constant" in entry:
        return entry["constant"]
    return jax.ShapeDtypeStruct(entry["shape"], entry["dtype"])


def _compute_checksum(manifest: Json) -> int:
    fields = {key: value for key, value in manifest.items() if key != "checksum"}
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())
