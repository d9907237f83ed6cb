"""Splits a weighted sum into tiles, and schedules them on a thread pool."""

import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from emaopt._checkpoints import regions
from emaopt._checkpoints.matching import MatchedSources
from emaopt._checkpoints.regions import Region
from emaopt._checkpoints.source import StoredLeaf
from emaopt._checkpoints.summation import Addend, add_region, get_accumulator_dtype
from emaopt._core.trees.paths import KeyPath

# The regions of one leaf that this host computes. Axis 0 of each indexes the results.
type LeafSums = dict[Region, np.ndarray]
type Sums = dict[KeyPath, LeafSums]
# Is called with the number of elements in each finished tile.
type ProgressCallback = Callable[[int], Any]
# The leaves of one source.
type _Addends = dict[KeyPath, Addend]

_TILE_SIZE = 2**19  # elements
_MAX_BYTES_IN_FLIGHT = 2**29
_MAX_WORKERS = 8


class TileScheduler:
    """Computes sums tile by tile, so that memory is independent of the source count.

    The first pass adds all opened sources. Each loader then takes a pass of its own, so
    that only one loaded tree is in memory besides the last source.

    Args:
        sources: The sources to add.
        coefficients: An array of shape `(results, sources, terms)`.

    Attributes:
        on_progress: Reports each finished tile.
    """

    def __init__(self, sources: MatchedSources, coefficients: np.ndarray) -> None:
        self._sources, self._coefficients = sources, coefficients
        self.on_progress: ProgressCallback = lambda count: None

    def compute_sums(self, shardings: dict[KeyPath, Any], dtypes: dict) -> Sums:
        """Computes this host's regions of each averaged leaf in `shardings`.

        Args:
            shardings: The sharding of each leaf to compute. `None` means all regions.
            dtypes: The dtype of each sum. With loaders, the accumulator dtype is used.
        """
        sources, loaders = self._sources, self._sources.loader_indices
        last_leaves = sources.last_contents.leaves
        paths = [path for path in shardings if last_leaves[path].is_averaged]
        # After freeing a block this large, glibc reuses each tile's memory for the
        # next. Otherwise the page faults take as long as the reads.
        np.empty(30 * 2**20, np.uint8)
        sums: Sums = {}
        for path in paths:
            leaf = last_leaves[path]
            dtype = get_accumulator_dtype(leaf.dtype) if loaders else dtypes[path]
            sums[path] = {
                x: allocate_aligned((len(self._coefficients), *map(len, x)), dtype)
                for x in _get_local_regions(leaf.shape, shardings[path])
            }

        def make_addends(index: int, leaves: dict[KeyPath, StoredLeaf]) -> _Addends:
            name, matrix = sources.names[index], self._coefficients[:, index]
            readable = {p: leaves[p].reshard_for_reading(shardings[p]) for p in paths}
            return {p: Addend(name, p, leaf, matrix) for p, leaf in readable.items()}

        last = make_addends(-1, last_leaves)
        opened = [make_addends(*item) for item in sources.opened_leaves.items()]
        self._run_pass(sums, last, [*opened, last], is_first=True, is_last=not loaders)
        for i in loaders:
            loaded = [make_addends(i, sources.open_leaves(i))]
            self._run_pass(sums, last, loaded, is_first=False, is_last=i == loaders[-1])
            del loaded  # free this tree before loading the next
        return sums

    def _run_pass(
        self,
        sums: Sums,
        references: _Addends,
        sources: list[_Addends],
        is_first: bool,
        is_last: bool,
    ) -> None:
        """Adds `sources` to `sums`, relative to `references`, with one job per tile."""
        divisors = self._coefficients[:, :, 0].sum(axis=1) if is_last else None

        def add_tile(job: tuple[KeyPath, Region, Region]) -> int:
            path, region, tile = job
            view = sums[path][region][:, *regions.get_region_index(tile, region)]
            rows = view.reshape(len(view), -1)  # a copy, unless the tile is contiguous
            addends = [source[path] for source in sources]
            add_region(rows, tile, references[path], addends, is_first, divisors)
            if not np.may_share_memory(rows, view):
                view[...] = rows.reshape(view.shape)
            return regions.get_region_size(tile)

        jobs = [
            (path, region, tile)
            for path in sums
            for region in sums[path]
            for tile in _choose_tiles(region, [x[path].leaf for x in sources])
        ]
        # A tile needs about four float32 arrays of its size, and may be a full leaf.
        max_size = max((regions.get_region_size(tile) for *_, tile in jobs), default=1)
        max_tile_count = max(_MAX_BYTES_IN_FLIGHT // (16 * max_size), 1)
        worker_count = min(os.cpu_count() or 1, _MAX_WORKERS, max_tile_count)
        with ThreadPoolExecutor(worker_count) as pool:
            for tile_size in pool.map(add_tile, jobs):
                self.on_progress(tile_size)


def allocate_aligned(shape: regions.Shape, dtype: np.dtype) -> np.ndarray:
    """Allocates an aligned array, which JAX's CPU backend uses without a copy."""
    byte_count = math.prod(shape) * dtype.itemsize
    buffer = np.empty(byte_count + 64, np.uint8)
    return buffer[-buffer.ctypes.data % 64 :][:byte_count].view(dtype).reshape(shape)


def _get_local_regions(shape: regions.Shape, sharding: Any) -> set[Region]:
    """Returns this host's regions of an array with `shape` and `sharding`."""
    if sharding is None or sharding.is_fully_addressable:
        return {regions.get_full_region(shape)}
    indices = sharding.addressable_devices_indices_map(shape).values()
    return {regions.convert_index_to_region(index, shape) for index in indices}


def _choose_tiles(region: Region, leaves: list[StoredLeaf]) -> list[Region]:
    """Splits `region` along the coarsest chunks of `leaves`, to limit rereads."""
    chunks = min((leaf.chunks for leaf in leaves if leaf.chunks), key=len, default=None)
    if chunks is None:
        return regions.split_into_tiles(region, _TILE_SIZE)
    return list(regions.find_overlaps(region, chunks).values())
