"""The arithmetic of a weighted sum, on the host.

A region is summed in blocks that fit the CPU cache. One matrix product adds a block of
all terms of a group of sources.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, NoReturn

import jax.numpy as jnp
import numpy as np

from emaopt._checkpoints.regions import Region, ScaledArray, get_region_size
from emaopt._checkpoints.source import StoredLeaf
from emaopt._core.trees.paths import KeyPath, format_path

_BLOCK_SIZE = 2**15  # elements
_MAX_GROUP_BYTES, _MAX_GROUP_SIZE = 2**26, 16


class Addend(NamedTuple):
    """The `leaf` at `path` of one source, with `(results, terms)` coefficients."""

    source_name: str
    path: KeyPath
    leaf: StoredLeaf
    coefficients: np.ndarray


def get_accumulator_dtype(dtype: np.dtype) -> np.dtype:
    """Returns the dtype that stores partial sums of leaves of `dtype`."""
    return np.dtype(np.float32) if dtype.itemsize < 4 else dtype


def add_region(
    out: np.ndarray,
    region: Region,
    reference: Addend,
    addends: Sequence[Addend],
    is_first_pass: bool,
    divisors: np.ndarray | None,
) -> None:
    """Adds `region` of `addends` to `out`.

    The first term of `reference` is subtracted from each first term, and added back to
    the final sum. An element that is equal in all sources is therefore exact.

    Args:
        out: The partial sums, with one flat row for each result.
        region: The region of the leaf.
        reference: The leaf of the last source.
        addends: The leaves to add.
        is_first_pass: Whether `out` is uninitialized.
        divisors: In the last pass, each result's sum of the first terms' coefficients
            over all sources. Otherwise `None`.

    Raises:
        ValueError: If a term is not finite, or a sum overflows the dtype of `out`.
    """
    last_terms = reference.leaf.read(region)
    groups = _split_into_groups(addends, get_region_size(region))
    partial_sums, accumulator_dtype = out, get_accumulator_dtype(reference.leaf.dtype)
    if len(groups) > 1 and out.dtype != accumulator_dtype:
        partial_sums = np.empty(out.shape, accumulator_dtype)
    for group in groups:
        terms = [last_terms if x is reference else x.leaf.read(region) for x in group]
        is_last = divisors is not None and group is groups[-1]
        for block, offset, sums in _sum_blocks(reference, last_terms[0], group, terms):
            if not (is_first_pass and group is groups[0]):
                sums += partial_sums[:, block]
            if divisors is not None and is_last:
                sums /= divisors.astype(sums.real.dtype)[:, None]
                sums += offset
            try:
                with np.errstate(over="raise"):
                    (out if is_last else partial_sums)[:, block] = sums
            except FloatingPointError:
                raise ValueError(
                    f"The average of leaf {format_path(reference.path)} overflows "
                    f"{out.dtype}. Pass a dtype with a larger range."
                ) from None
        del terms  # free them before reading the next group


def _split_into_groups(addends: Sequence[Addend], size: int) -> list[Sequence[Addend]]:
    """Groups `addends` so that `size` elements of a group fit `_MAX_GROUP_BYTES`."""
    nbytes = size * max(x.leaf.term_count * x.leaf.dtype.itemsize for x in addends)
    count = min(max(_MAX_GROUP_BYTES // nbytes, 1), _MAX_GROUP_SIZE)
    return [addends[i : i + count] for i in range(0, len(addends), count)]


def _sum_blocks(
    reference: Addend,
    reference_term: ScaledArray,
    group: Sequence[Addend],
    terms: list[Sequence[ScaledArray]],
) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    """Yields each block's slice, values of `reference_term`, and sums of `terms`.

    `terms[i]` are the terms of `group[i]`.
    """
    dtype = reference.leaf.dtype
    # A mean of 16-bit floats is exact in float64, so it is rounded only once.
    dtype = np.dtype(np.float64) if dtype.itemsize < 4 else dtype
    # One row for each term, with the first terms of all sources at the top.
    rows = [
        (addend, index, np.ravel(term.values), term.scale)
        for addend, addend_terms in zip(group, terms, strict=True)
        for index, term in enumerate(addend_terms)
    ]
    rows.sort(key=lambda row: row[1] > 0)
    # A first term is scaled before the subtraction. Other scales join the coefficients.
    columns = [x.coefficients[:, i] * (scale if i else 1) for x, i, _, scale in rows]
    matrix = np.ascontiguousarray(np.transpose(columns), dtype)
    reference_values = np.ravel(reference_term.values)
    size, row_count = reference_values.size, len(rows) + 1
    buffer = np.empty(row_count * min(_BLOCK_SIZE, size), dtype)
    for start in range(0, size, _BLOCK_SIZE):
        block = slice(start, min(start + _BLOCK_SIZE, size))
        stack = buffer[: row_count * (block.stop - start)].reshape(row_count, -1)
        stack, offset = stack[:-1], stack[-1]
        _decode_into(offset, reference_values[block], reference_term.scale)
        for row, (_, index, values, scale) in zip(stack, rows, strict=True):
            _decode_into(row, values[block], 1 if index else scale)
        with np.errstate(invalid="ignore", over="ignore"):
            stack[: len(group)] -= offset
            sums = matrix @ stack
            if not math.isfinite(abs(sums[0].sum())):
                for row, (addend, index, values, _) in zip(stack, rows, strict=True):
                    if index == 0:  # an infinity that is equal in all sources is valid
                        row[np.isinf(offset) & (values[block] == offset)] = 0
                    if not np.isfinite(row).all():
                        has_nan = np.isnan(offset).any()
                        _raise_non_finite(reference if has_nan else addend)
                sums = matrix @ stack
        yield block, offset, sums


def _raise_non_finite(addend: Addend) -> NoReturn:
    raise ValueError(
        f"Leaf {format_path(addend.path)} of {addend.source_name} contains NaN, or the "
        "leaf is infinite in only some sources. Remove the source that diverged, or "
        "average up to an earlier step."
    )


def _decode_into(out: np.ndarray, values: np.ndarray, scale: float) -> None:
    """Sets `out` to `values * scale`, in the dtype of `out`."""
    if values.dtype == jnp.bfloat16:  # a shift is four times as fast as the cast
        values = np.left_shift(values.view(np.uint16), 16, dtype=np.uint32)
        values = values.view(np.float32)
    out[...] = values
    if scale != 1:
        out *= scale
