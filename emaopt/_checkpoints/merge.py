"""`merge` and `save`, which take trees in memory or paths of checkpoints."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from etils import epath
from jax.typing import DTypeLike

from emaopt._checkpoints.discovery import open_checkpoint
from emaopt._checkpoints.export import export_weighted_sum
from emaopt._checkpoints.files import PathLike, is_path, resolve_path
from emaopt._checkpoints.formats.memory import make_memory_source
from emaopt._checkpoints.source import Source
from emaopt._checkpoints.weighted_sum import WeightedSum
from emaopt._core.host_data import convert_to_numeric
from emaopt._core.trees.paths import PyTree
from emaopt._core.validation import check_output_dtype


def merge(
    trees: Iterable[Any],
    weights: Any = None,
    *,
    like: PyTree = None,
    subtree: str | None = None,
    out: PathLike | None = None,
    dtype: DTypeLike | None = None,
    progress: bool = False,
) -> Any:
    """Computes a weighted mean of params: checkpoint averaging, LAWA, a model soup.

    Args:
        trees: Trees of one structure, paths of Orbax or safetensors checkpoints, or
            functions that each load a tree. Files are read one tile at a time.
        weights: One for each tree; equal by default. They are divided by their sum.
        like: Params, or their `jax.ShapeDtypeStruct`s, whose structure, dtypes and
            sharding the result takes.
        subtree: The key path of the params in each checkpoint, as in `"state/params"`.
            By default the outermost subtree named `params` or `model`, or else the
            full tree.
        out: A new path to stream the result to, in the format of the last checkpoint.
            The suffix `.safetensors` selects that format instead.
        dtype: The dtype of the real float leaves, if not that of the last tree.
        progress: Whether to show a progress bar while it writes to `out`.

    Returns:
        A tree like the last one, which also supplies the leaves that are not floats.
        With `out`, the absolute path.

    Examples:
        >>> print(merge([{"w": 1.0}, {"w": 5.0}], weights=[3, 1])["w"])
        2.0
    """
    if isinstance(trees, Mapping) or is_path(trees):
        raise TypeError(
            f"trees must be a sequence of trees or paths, got one "
            f"{type(trees).__name__}. To open a directory of checkpoints, use load."
        )
    trees = list(trees)
    if not trees:
        raise ValueError("trees is empty. Pass at least one tree.")
    if subtree is not None and not any(map(is_path, trees)):
        raise ValueError(
            f"subtree={subtree!r} applies only to paths, but trees contains none. "
            "Pass the subtrees themselves."
        )
    if like is not None and out is not None:
        raise ValueError("like applies only to a result in memory. Omit like or out.")
    sources = [make_source(x, f"trees[{i}]", subtree) for i, x in enumerate(trees)]
    weights = np.ones(len(sources)) if weights is None else weights
    coefficients = check_weights(weights, len(sources), "each tree").reshape(1, -1, 1)
    weighted_sum = WeightedSum(sources, coefficients, like, check_output_dtype(dtype))
    if out is None:
        return weighted_sum.compute_results()(0)
    return export_weighted_sum(weighted_sum, out, progress=progress)


def save(params: PyTree, path: PathLike) -> epath.Path:
    """Writes a tree, such as averaged params, to a path that does not exist yet.

    Args:
        params: Any tree of arrays.
        path: The suffix `.safetensors` selects that format, with nested keys joined by
            dots. Otherwise the output is an Orbax checkpoint.

    Returns:
        The absolute path.

    Examples:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     params = {"head": {"w": np.ones(2, "f")}}
        ...     path = save(params, f"{directory}/a.safetensors")
        ...     print(merge([path])["head.w"])
        [1. 1.]
    """
    identity = WeightedSum([make_memory_source(params, "params")], np.ones((1, 1, 1)))
    return export_weighted_sum(identity, path, progress=False)


def make_source(checkpoint: Any, name: str, subtree: str | None = None) -> Source:
    """Wraps a path, a tree or a loader. `name` identifies the latter two in errors."""
    if is_path(checkpoint):
        return open_checkpoint(resolve_path(checkpoint), subtree)
    return make_memory_source(checkpoint, name)


def check_weights(weights: Any, length: int, description: str) -> np.ndarray:
    """Validates and returns `length` float weights, one for `description`."""
    array = np.asarray(convert_to_numeric("weights", weights), float)
    if array.shape != (length,):
        raise ValueError(
            f"weights must have {length} entries, one for {description}, got shape "
            f"{array.shape}."
        )
    if not 0 < (total := array.sum()) < math.inf:
        raise ValueError(f"weights must have a positive, finite sum, got {total}.")
    return array
