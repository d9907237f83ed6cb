"""Reads format 1: Orbax checkpoints, in histories that directory names declare."""

import functools
import math
import re
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from etils import epath

from emaopt._checkpoints import regions
from emaopt._checkpoints.files import Json, glob_directory
from emaopt._checkpoints.formats.orbax_reader import OrbaxTree, is_finished
from emaopt._checkpoints.source import Contents, StoredLeaf
from emaopt.posthoc._snapshots import manifests
from emaopt.posthoc._snapshots.snapshot import Snapshot, guard_read, make_source
from emaopt.posthoc._solver.summary import SourceSummary

DIRECTORY_PATTERN = re.compile(r"history_(\d+)(?:_from_(\d+)_at_step_(\d+))?")


def list_histories(root: epath.Path) -> dict[int, list[Snapshot]]:
    """Returns each history's snapshots, including inherited ones, oldest first."""
    names = [path.name for path in glob_directory(root, "history_*")]
    matches = filter(None, map(DIRECTORY_PATTERN.fullmatch, names))
    histories: dict[int, list[Snapshot]] = {}
    for match in sorted(matches, key=lambda match: int(match[1])):
        number, parent, fork_step = (int(group or -1) for group in match.groups())
        # A copy may omit an empty parent directory, whose ancestors are then unknown.
        by_step = {x.step: x for x in histories.get(parent, ()) if x.step <= fork_step}
        for directory in glob_directory(root / match[0], "*"):
            if directory.name.isdecimal() and is_finished(directory):
                by_step[int(directory.name)] = _open_snapshot(directory, number)
        histories[number] = [by_step[step] for step in sorted(by_step)]
    return histories


def compute_checksum(array: np.ndarray) -> int:
    """Returns the sum of the words of `array` modulo 2³²."""
    if np.iscomplexobj(array):
        return (compute_checksum(array.real) + compute_checksum(array.imag)) % 2**32
    if jnp.issubdtype(array.dtype, jnp.floating):
        array = array.view(f"uint{8 * array.dtype.itemsize}")
    if array.dtype.itemsize == 8:
        array = array ^ (array >> 32)
    return int(array.sum(dtype=np.uint32))


def _open_snapshot(directory: epath.Path, history_number: int) -> Snapshot:
    file_name = "manifest/manifest.json"
    manifest = manifests.read_manifest(directory, file_name, lambda x: str(x["step"]))
    step, (displacement, *storage_errors) = manifest["step"], manifest["squares"]
    entries = manifests.parse_array_entries(manifest)
    return Snapshot(
        source=make_source(directory, lambda: _open_contents(directory, manifest)),
        summary=SourceSummary(step, manifest["every"], displacement, storage_errors),
        shapes={path: tuple(x["shape"]) for path, x in entries.items() if "base" in x},
        save_order=(1, history_number, step),  # before all of format 2
        directory=directory,
        digest=(manifest["checksum"],),
    )


def _open_contents(directory: epath.Path, manifest: Json) -> Contents:
    arrays = OrbaxTree(directory / "arrays", lambda: guard_read(directory))
    open_leaf = functools.partial(_Leaf, directory, manifest["arrays"], arrays.tree)
    return manifests.build_contents(manifest, open_leaf)


class _Leaf(StoredLeaf):
    """The leaf of `entry`. `metadata` and `openers` are keyed by array name."""

    def __init__(
        self, directory: epath.Path, metadata: Json, openers: Any, entry: Json
    ) -> None:
        names = [entry[key] for key in ("exact", "base", "difference") if key in entry]
        self._directory, self._openers = directory, openers
        self._metadata = {name: metadata[name] for name in names}
        self.shape = tuple(metadata[names[0]]["shape"])
        self.dtype = jnp.dtype(metadata[names[0]]["dtype"])
        self.is_averaged, self.key_impl = "base" in entry, entry.get("key")
        self.chunks = [regions.get_full_region(self.shape)]  # one checksum per array
        self.term_count = len(names)

    @property
    def nbytes(self) -> int:
        itemsizes = (jnp.dtype(x["dtype"]).itemsize for x in self._metadata.values())
        return math.prod(self.shape) * sum(itemsizes)

    def read(self, region: regions.Region) -> Sequence[regions.ScaledArray]:
        index, terms = regions.get_region_index(region), []
        for name, metadata in self._metadata.items():
            array = self._openers[name]().read_all()
            with guard_read(self._directory):
                if compute_checksum(array) != metadata["checksum"]:
                    raise ValueError(f"array {name} does not match its checksum")
            terms.append(regions.ScaledArray(array[index], metadata["scale"]))
        return terms
