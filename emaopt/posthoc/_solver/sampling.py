"""Estimates norms of stored terms from a sample of each leaf's elements."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from emaopt._checkpoints.matching import match_averaged_leaves
from emaopt._checkpoints.regions import Region, get_region_size
from emaopt._checkpoints.source import Source, StoredLeaf
from emaopt._core.trees.paths import KeyPath

_SAMPLE_SIZE, _MIN_SAMPLES_PER_LEAF = 2**17, 2**10


class SampledNorms(NamedTuple):
    """Estimated squared norms of one source.

    Attributes:
        base_displacement: Of its base minus the previous source's. 0 for the first.
        wide_delta: Of its `Term.WIDE_DELTA`.
        changing_base: Of the elements of its base where that delta is nonzero.
    """

    base_displacement: float
    wide_delta: float
    changing_base: float


def estimate_norms(sources: Sequence[Source]) -> list[SampledNorms]:
    norms = list(_sample_norms(sources, skip_expensive=True))
    if len(sources) > 1 and not np.any(norms):  # only the skipped leaves can change
        return list(_sample_norms(sources, skip_expensive=False))
    return norms


def _sample_norms(
    sources: Sequence[Source], *, skip_expensive: bool
) -> Iterator[SampledNorms]:
    last = sources[-1].open()
    averaged = {p: x for p, x in last.leaves.items() if x.is_averaged and x.nbytes}
    paths = _select_cheap_leaves(averaged) if skip_expensive else list(averaged)
    # Extrapolates from the sampled leaves to all leaves.
    sizes = {path: math.prod(leaf.shape) for path, leaf in averaged.items()}
    factor = sum(sizes.values()) / max(sum(sizes[path] for path in paths), 1)
    max_size = max(_SAMPLE_SIZE // max(len(paths), 1), _MIN_SAMPLES_PER_LEAF)
    previous_base = None
    for source in sources:
        contents = last if source is sources[-1] else source.open()
        leaves = match_averaged_leaves(contents, source, last, sources[-1])
        samples = [_read_sample(leaves[path], max_size) for path in paths]
        del contents, leaves
        base, wide_delta = np.concatenate([np.zeros((2, 0)), *samples], axis=1)
        with np.errstate(invalid="ignore"):
            displacement = base - (base if previous_base is None else previous_base)
            vectors = displacement, wide_delta, base * (wide_delta != 0)
        norms = (float(np.sum(abs(x) ** 2, where=np.isfinite(x))) for x in vectors)
        yield SampledNorms._make(factor * norm for norm in norms)
        previous_base = base


def _select_cheap_leaves(leaves: dict[KeyPath, StoredLeaf]) -> list[KeyPath]:
    """Omits the leaves whose sample would require reading a large chunk of a file."""
    costs = {p: x.nbytes / len(x.chunks) if x.chunks else 0 for p, x in leaves.items()}
    paths = sorted(costs, key=costs.__getitem__)
    budget = max(sum(leaf.nbytes for leaf in leaves.values()) / 16, 2**24)
    cumulative_costs = np.cumsum([costs[path] for path in paths])
    return paths[: max(int(np.searchsorted(cumulative_costs, budget, side="right")), 1)]


def _read_sample(leaf: StoredLeaf, max_size: int) -> np.ndarray:
    """Returns rows of the base and the wide delta, scaled to the whole leaf."""
    # Sample the center: an embedding table's first rows are often unused tokens.
    region: Region = ()
    for size in reversed(leaf.shape):
        count = min(size, max(max_size // get_region_size(region), 1))
        region = range(size)[(size - count) // 2 :][:count], *region
    dtype = complex if leaf.dtype.kind == "c" else float
    sample = np.zeros((2, get_region_size(region)), dtype)
    terms = leaf.reshard_for_reading(None).read(region)
    for row, (values, scale) in zip(sample, terms, strict=False):
        row[:] = np.ravel(values)
        row *= scale * math.sqrt(math.prod(leaf.shape) / len(row))
    return sample
