"""Encodes the params and their tracked averages as the terms of a snapshot.

It processes one chunk at a time, so it needs only a chunk of extra device memory.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from emaopt._averaging.transform import compute_current_average
from emaopt._checkpoints import regions
from emaopt._checkpoints.files import Json
from emaopt._checkpoints.formats.memory import get_local_shards, is_prng_key
from emaopt._checkpoints.regions import Region, ScaledArray
from emaopt._core.dtypes import get_compute_dtype
from emaopt._core.host_data import call_with_x64, would_downcast
from emaopt._core.trees import paths
from emaopt._core.trees.leaves import is_array, is_variable
from emaopt._core.trees.modules import convert_modules_to_states
from emaopt._core.trees.paths import KeyPath, PyTree
from emaopt.posthoc._snapshots.structure import serialize_structure
from emaopt.posthoc._solver.summary import Term
from emaopt.posthoc._tracker.transform import TrackedLeaf, TrackedParams

_CHUNK_SIZE = 2**20
_DELTA_DTYPES: tuple[np.dtype, ...] = np.dtype(np.int16), np.dtype(np.int8)


class SquaredNorms(NamedTuple):
    """Squared norms over the elements that change, which have a nonzero delta.

    Attributes:
        wide_delta: Of `Term.WIDE_DELTA`.
        base: Of `Term.BASE`.
        base_error: Of the rounding error in the stored `Term.BASE`.
        wide_delta_error: Of the rounding error in the stored `Term.WIDE_DELTA`.
        params_delta_error: Of the rounding error in the stored `Term.PARAMS_DELTA`.
    """

    wide_delta: float = 0.0
    base: float = 0.0
    base_error: float = 0.0
    wide_delta_error: float = 0.0
    params_delta_error: float = 0.0


class Chunk(NamedTuple):
    """One encoded region of a leaf.

    Attributes:
        region: Its index ranges in the leaf.
        terms: The base, and then the deltas unless they are all zero.
        norms: Its contribution to the snapshot's statistics.
    """

    region: Region
    terms: list[ScaledArray]
    norms: SquaredNorms = SquaredNorms()


def sum_norms(norms: Sequence[Sequence[float]]) -> SquaredNorms:
    return SquaredNorms(*np.sum(norms, axis=0).tolist())


def get_term_count(dtype: np.dtype | None) -> int:
    """Returns the number of stored terms. An explicit `dtype` omits `PARAMS_DELTA`."""
    return len(Term) if dtype is None else len(Term) - 1


def describe_params(tracked: TrackedParams, params: PyTree) -> tuple[Json, list[Any]]:
    """Returns the manifest's `structure`, and the leaves that it indexes."""
    leaves: list[Any] = []

    def describe_leaf(leaf: Any) -> Json:
        if leaf is None or type(leaf) in (bool, int, float, str):
            return {"constant": leaf}
        entry: Json = {}
        if is_tracked := isinstance(leaf, TrackedLeaf):
            original, stored = leaf.params, leaf.lagged_averages[0]
            dtype = jnp.result_type(original)
        elif not is_array(leaf):
            return {"constant": None}  # such as a function, which only `like` restores
        else:
            if is_prng_key(original := leaf):
                entry["key"] = str(jax.random.key_impl(leaf))
                leaf = jax.random.key_data(leaf)
            leaf = stored = leaf if hasattr(leaf, "dtype") else np.asarray(leaf)
            dtype = stored.dtype
        leaves.append(leaf)
        return entry | {
            "index": len(leaves) - 1,
            "is_tracked": is_tracked,
            "shape": np.shape(original),
            "dtype": dtype.name,
            "stored_shape": np.shape(stored),
            "stored_dtype": _get_stored_dtype(stored).name,
        }

    tree = paths.check_tree(convert_modules_to_states(params), "params")
    tree = paths.replace_leaves(tree, _find_aliases(tracked, params) | tracked.leaves)
    return serialize_structure(tree, describe_leaf), leaves


def align_shardings(leaf: Any) -> Any:
    """Gives the arrays of a `TrackedLeaf` one sharding. Every host must call it."""
    if not isinstance(leaf, TrackedLeaf):
        return leaf
    shardings = [x.sharding for x in leaf.arrays if isinstance(x, jax.Array)]
    multi_device = [x for x in shardings if x.num_devices > 1]
    if not multi_device:
        return leaf
    target = max(multi_device, key=lambda x: not x.is_fully_replicated)

    def reshard(array: Any) -> Any:
        if not _is_partitioned(array):
            return array  # every host can read any region of it
        memory_kind = str(array.sharding.memory_kind)
        return jax.device_put(array, target.with_memory_kind(memory_kind))

    *averages, params = map(reshard, leaf.arrays)
    return TrackedLeaf(params, averages, leaf.pending_weights)


def encode_leaf(leaf: Any, dtype: np.dtype | None) -> Iterator[Chunk]:
    """Yields this host's chunks of `leaf`, which is a result of `align_shardings`."""
    if not isinstance(leaf, TrackedLeaf):
        for region, (values,) in _read_local_chunks([leaf]):
            yield Chunk(region, [ScaledArray(np.array(values))])
        return
    for region, (*averages, params) in _read_local_chunks(leaf.arrays):
        terms = compute_exact_terms(params, averages, leaf.pending_weights)
        yield _encode_chunk(region, terms[: get_term_count(dtype)], dtype)


def compute_exact_terms(
    params: np.ndarray, lagged_averages: Sequence[np.ndarray], weights: Sequence[float]
) -> list[np.ndarray]:
    """Returns each `Term` before rounding. `weights` are the pending weights."""
    narrow, wide = (
        np.asarray(call_with_x64(_compute_average, average, params, weight))
        for average, weight in zip(lagged_averages, weights, strict=True)
    )
    others = wide, params.astype(narrow.dtype, copy=False)
    with np.errstate(invalid="ignore"):  # a constant may be infinite
        return [narrow, *(np.where(x == narrow, 0, x - narrow) for x in others)]


def _find_aliases(tracked: TrackedParams, params: PyTree) -> dict[KeyPath, TrackedLeaf]:
    """Returns each tracked NNX variable at all its paths. A tracker has only one."""
    ids = {path: id(x) for path, x in paths.find_nodes(params, is_variable).items()}
    by_id = {ids[path]: leaf for path, leaf in tracked.leaves.items() if path in ids}
    return {path: by_id[key] for path, key in ids.items() if key in by_id}


def _get_stored_dtype(array: Any) -> np.dtype:
    return array.dtype if would_downcast(array) else jnp.result_type(array)


def _compute_average(lagged: Any, params: Any, weight: float) -> jax.Array:
    return compute_current_average(lagged, params, weight, get_compute_dtype(lagged))


def _is_partitioned(array: Any) -> bool:
    return isinstance(array, jax.Array) and not array.is_fully_replicated


def _read_local_chunks(arrays: list[Any]) -> Iterator[tuple[Region, list[np.ndarray]]]:
    """Yields each region that only this host writes, with each array's values in it."""
    full_region = regions.get_full_region(np.shape(arrays[0]))
    shards_by_array = [get_local_shards(array) for array in arrays]
    reference = next(filter(_is_partitioned, arrays), arrays[0])
    if _is_partitioned(reference) and not reference.is_fully_addressable:
        owned = get_local_shards(reference, skip_replicas=True)
    else:
        owned = {} if jax.process_index() else get_local_shards(reference)
    for shard_region in owned:
        for region in regions.split_into_tiles(shard_region, _CHUNK_SIZE):
            values = []
            for shards in shards_by_array:
                outer = shard_region if shard_region in shards else full_region
                index = regions.get_region_index(region, outer)
                values.append(np.asarray(shards[outer])[index])
            yield region, values


@np.errstate(all="ignore")
def _encode_chunk(region: Region, exact: list, dtype: np.dtype | None) -> Chunk:
    """Rounds the terms to `dtype`, or by default only the deltas to integers."""
    base, *deltas = exact
    is_changing = np.any([delta != 0 for delta in deltas], axis=0)
    if not is_changing.any():  # frozen params stay exact
        return Chunk(region, [ScaledArray(np.array(base))])
    if dtype is None:
        # The deltas are far smaller than the base, and so are their rounding errors.
        terms = [ScaledArray(np.array(base)), *map(_quantize, deltas, _DELTA_DTYPES)]
    else:
        terms = [_downcast(term, dtype) for term in exact]
    errors = [
        0 if values.dtype == term.dtype else values.astype(term.dtype) * scale - term
        for (values, scale), term in zip(terms, exact, strict=True)
    ]
    measured = exact[Term.WIDE_DELTA], base, *errors
    norms = SquaredNorms(*(_sum_squares(array, is_changing) for array in measured))
    return Chunk(region, terms, norms)


def _quantize(array: np.ndarray, dtype: np.dtype) -> ScaledArray:
    """Rounds `array` to the integer `dtype`, with a scale that fills its range."""
    max_abs = float(np.abs(array).max())
    if np.iscomplexobj(array) or not 1e-30 < max_abs < math.inf:
        return ScaledArray(array)
    scale = float(np.float32(max_abs / np.iinfo(dtype).max))
    return ScaledArray(np.asarray(np.rint(array / scale), dtype), scale)


def _downcast(array: np.ndarray, dtype: np.dtype) -> ScaledArray:
    """Casts `array` to `dtype`, scaled by a power of two to fill float16's range."""
    if np.iscomplexobj(array) or dtype.itemsize >= array.dtype.itemsize:
        return ScaledArray(np.array(array))
    max_abs = float(np.max(np.abs(array), where=np.isfinite(array), initial=0))
    exponent = max(math.frexp(max_abs)[1] - 15, -100)
    if exponent > 0 and dtype == np.float16:  # small values would underflow
        return ScaledArray(np.array(array))
    scale = 2.0 ** min(exponent, 0)
    return ScaledArray(np.asarray(array / scale, dtype), scale)


def _sum_squares(array: Any, is_changing: np.ndarray) -> float:
    """Sums over the changing elements. The others are reconstructed as stored."""
    if np.isscalar(array) and array == 0:
        return 0.0
    magnitudes = np.abs(np.where(is_changing & np.isfinite(array), array, 0)).ravel()
    return float(np.einsum("i,i", magnitudes, magnitudes, dtype=float))
