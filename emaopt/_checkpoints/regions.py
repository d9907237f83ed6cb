"""Regions: rectangular parts of an array, with one `range` for each axis."""

import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

type Shape = tuple[int, ...]
type Region = tuple[range, ...]


class ScaledArray(NamedTuple):
    """The array `values * scale`."""

    values: np.ndarray
    scale: float = 1.0


def get_full_region(shape: Shape) -> Region:
    return tuple(map(range, shape))


def convert_index_to_region(index: Sequence[slice], shape: Shape) -> Region:
    """Converts the `index` of a JAX shard of an array of `shape` to a region."""
    return tuple(range(size)[part] for part, size in zip(index, shape, strict=True))


def get_region_shape(region: Region) -> Shape:
    return tuple(map(len, region))


def get_region_size(region: Region) -> int:
    return math.prod(map(len, region))


def get_region_index(region: Region, outer: Region | None = None) -> tuple:
    """Returns the NumPy index of `region` in `outer`, by default the full array."""
    starts = [axis.start for axis in outer] if outer else [0] * len(region)
    axes = zip(region, starts, strict=True)
    # With the ellipsis, indexing a 0-d array returns an array instead of a scalar.
    return *(slice(axis.start - start, axis.stop - start) for axis, start in axes), ...


def intersect_regions(first: Region, second: Region) -> Region:
    axes = zip(first, second, strict=True)
    return tuple(range(max(x.start, y.start), min(x.stop, y.stop)) for x, y in axes)


def find_overlaps(region: Region, chunks: Collection[Region]) -> dict[Region, Region]:
    """Maps each of `chunks` that overlaps `region` to their intersection."""
    overlaps = ((chunk, intersect_regions(chunk, region)) for chunk in chunks)
    return {chunk: overlap for chunk, overlap in overlaps if get_region_size(overlap)}


def split_into_tiles(region: Region, max_size: int) -> list[Region]:
    """Splits `region` into contiguous tiles of at most `max_size` elements."""
    shape = [1] * len(region)
    for axis in reversed(range(len(region))):
        shape[axis] = max(min(max_size // math.prod(shape), len(region[axis])), 1)
        if shape[axis] < len(region[axis]):
            break
    return split_into_grid(region, shape)


def split_into_grid(region: Region, cell_shape: Sequence[int]) -> list[Region]:
    """Splits `region` into cells of `cell_shape`, truncated at the end of each axis."""
    ranges_by_axis = (
        [axis[i : i + size] for i in range(0, len(axis), size)]
        for axis, size in zip(region, cell_shape, strict=True)
    )
    return list(itertools.product(*ranges_by_axis))


def gather_region(
    region: Region,
    chunks: Collection[Region],
    read_chunk: Callable[[Region], Sequence[ScaledArray]],
    dtype: np.dtype,
) -> Sequence[ScaledArray]:
    """Assembles the terms of `region` from the disjoint `chunks` that overlap it.

    Terms that span several chunks are returned in `dtype`, with their scales applied.

    Raises:
        ValueError: If `chunks` do not cover `region`.
    """
    if region in chunks:
        return read_chunk(region)
    overlaps = find_overlaps(region, chunks)
    if sum(map(get_region_size, overlaps.values())) != get_region_size(region):
        raise ValueError(f"the stored chunks do not cover the region {region}")
    if len(overlaps) == 1:
        (chunk,) = overlaps
        index = get_region_index(region, chunk)
        return [ScaledArray(x.values[index], x.scale) for x in read_chunk(chunk)]
    terms = [np.zeros(get_region_shape(region), dtype)]
    for chunk, overlap in overlaps.items():
        index = get_region_index(overlap, region)
        for i, (values, scale) in enumerate(read_chunk(chunk)):
            if i == len(terms):
                terms.append(np.zeros(get_region_shape(region), dtype))
            terms[i][index] = values[get_region_index(overlap, chunk)]
            if scale != 1:
                terms[i][index] *= scale
    return list(map(ScaledArray, terms))
