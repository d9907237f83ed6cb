"""Weighted sums of sources, which combine `matching`, `tiling` and `placement`."""

import functools
import math
from collections.abc import Callable, Collection, Sequence

import numpy as np

from emaopt._checkpoints.formats.base import LazyResult
from emaopt._checkpoints.matching import MatchedSources
from emaopt._checkpoints.placement import ResultBuilder
from emaopt._checkpoints.regions import get_full_region
from emaopt._checkpoints.source import Source
from emaopt._checkpoints.tiling import ProgressCallback, TileScheduler
from emaopt._core.trees.paths import KeyPath, PyTree


class WeightedSum:
    """Several weighted sums of the same sources, computed in one read of each.

    The constructor validates every file against the last source, but reads no arrays.

    Args:
        sources: The trees to add. The last supplies all that is not averaged.
        coefficients: An array of shape `(results, sources, terms)`, where `terms` is at
            least the `term_count` of every leaf. Each result is divided by the sum of
            its first terms' coefficients.
        like: A tree whose structure, dtypes and sharding the results take.
        dtype: The dtype of the real float leaves, if not that of `like`.

    Attributes:
        last_contents: The contents of the last source.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        coefficients: np.ndarray,
        like: PyTree = None,
        dtype: np.dtype | None = None,
    ) -> None:
        # Scale by a power of two, which keeps integer weights exact.
        _, exponent = math.frexp(abs(coefficients).max())
        self._coefficients = np.ldexp(coefficients, -exponent)
        self.last_contents = sources[-1].open()
        self._builder = ResultBuilder(self.last_contents, sources[-1].name, like, dtype)
        self._sources = MatchedSources(sources, self.last_contents)
        self._scheduler = TileScheduler(self._sources, self._coefficients)

    def __len__(self) -> int:
        return len(self._coefficients)

    @property
    def averaged_paths(self) -> list[KeyPath]:
        """The key paths of the leaves of a result that are summed."""
        leaves, target_paths = self.last_contents.leaves, self._builder.target_paths
        return [target_paths[p] for p in self._builder.dtypes if leaves[p].is_averaged]

    def compute_results(self) -> Callable[[int], PyTree]:
        """Sums all results on the host.

        Returns:
            A function that builds the result at an index as a tree on the devices.
        """
        shardings = self._builder.resolve_shardings()
        sums = self._scheduler.compute_sums(shardings, self._builder.dtypes)
        return functools.partial(self._builder.build_tree, sums, shardings)

    def make_lazy_result(self, on_progress: ProgressCallback) -> LazyResult:
        """Returns the first result, for a file format to compute as it writes."""
        self._scheduler.on_progress = on_progress
        contents, builder = self.last_contents, self._builder
        # A loader would reload its tree for each request, so compute all arrays now.
        has_loaders = bool(self._sources.loader_indices)
        cache = self._compute_arrays(contents.leaves) if has_loaders else None

        def get_arrays(paths: Collection[KeyPath]) -> dict[KeyPath, np.ndarray]:
            if cache is None:
                return self._compute_arrays(paths)
            return {path: cache.pop(path) for path in paths}

        return LazyResult(contents, builder.dtypes, builder.requested_dtype, get_arrays)

    def _compute_arrays(self, paths: Collection[KeyPath]) -> dict[KeyPath, np.ndarray]:
        """Computes the first result's full arrays at `paths`, on the host."""
        dtypes, arrays = self._builder.dtypes, {}
        sums = self._scheduler.compute_sums(dict.fromkeys(paths), dtypes)
        for path in paths:
            leaf = self.last_contents.leaves[path]
            if leaf.is_averaged:
                array = sums.pop(path)[get_full_region(leaf.shape)][0, ...]
            else:
                array = leaf.read_all()
            arrays[path] = array.astype(dtypes[path], copy=False)
        return arrays
