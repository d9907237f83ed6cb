"""Places sums on devices, as trees with the target structure, dtypes and sharding."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from emaopt._checkpoints import regions
from emaopt._checkpoints.like import is_key_data, match_leaf_paths
from emaopt._checkpoints.source import Contents
from emaopt._checkpoints.tiling import LeafSums, Sums, allocate_aligned
from emaopt._core.arrays import copy_leaf
from emaopt._core.host_data import would_downcast
from emaopt._core.trees.modules import (
    convert_hijax_variables,
    convert_modules_to_states,
)
from emaopt._core.trees.paths import KeyPath, PyTree, flatten_by_path, replace_leaves


class ResultBuilder:
    """Builds results that resemble `like`, by default the last source.

    All key paths are those of the last source, except the values of `target_paths`.
    `like` supplies the leaves that the source does not.

    Attributes:
        target_paths: The key path in a result of each leaf that the source supplies.
        requested_dtype: The dtype of all real float leaves, if the caller set one.
        dtypes: The dtype of each array in a result.
    """

    def __init__(
        self, contents: Contents, source_name: str, like: PyTree, dtype: np.dtype | None
    ) -> None:
        tree, leaves, _ = contents
        self._constants, self.requested_dtype = flatten_by_path(tree), dtype
        self._like = tree if like is None else convert_hijax_variables(like)
        targets = flatten_by_path(convert_modules_to_states(self._like))
        if like is None:
            self.target_paths = {path: path for path in targets}
        else:
            self.target_paths = match_leaf_paths(contents, like, source_name)
        self._leaves = {p: x for p, x in leaves.items() if p in self.target_paths}
        self._targets = {path: targets.pop(x) for path, x in self.target_paths.items()}
        self._leaves_from_like = targets
        self.dtypes = {path: self._resolve_dtype(path) for path in self._leaves}

    def resolve_shardings(self) -> dict[KeyPath, Any]:
        """Returns the sharding of each array. `None` selects JAX's default device."""
        return {path: _resolve_sharding(self._targets[path]) for path in self._leaves}

    def build_tree(
        self, sums: Sums, shardings: dict[KeyPath, Any], index: int
    ) -> PyTree:
        """Builds the result at `index` of `sums`, and copies the other leaves."""

        def build_leaf(path: KeyPath) -> Any:
            if path in sums:
                return self._place_sum(path, sums[path], shardings[path], index)
            if path in self._leaves:
                leaf = self._leaves[path].copy_to_devices(shardings[path])
                if is_key_data(self._leaves[path], target := self._targets[path]):
                    leaf = jax.random.wrap_key_data(leaf, dtype=target.dtype)
            else:
                leaf = self._constants[path]
            dtype = self.requested_dtype
            return leaf if dtype is None else copy_leaf(leaf, dtype)

        leaves = {target: build_leaf(x) for x, target in self.target_paths.items()}
        leaves |= {path: copy_leaf(x) for path, x in self._leaves_from_like.items()}
        return replace_leaves(self._like, leaves)

    def _resolve_dtype(self, path: KeyPath) -> np.dtype:
        target, stored_dtype = self._targets[path], self._leaves[path].dtype
        if not jnp.issubdtype(stored_dtype, jnp.inexact):
            return stored_dtype
        if self.requested_dtype is not None and not jnp.iscomplexobj(target):
            return self.requested_dtype
        dtype = np.dtype(getattr(target, "dtype", type(target)))
        # JAX disables 64-bit dtypes by default, so use one only for 64-bit input.
        is_upcast = dtype.itemsize > stored_dtype.itemsize
        return jnp.result_type(dtype) if is_upcast else dtype

    def _place_sum(
        self, path: KeyPath, sums: LeafSums, sharding: Any, index: int
    ) -> Any:
        """Transfers the result at `index` of one leaf's `sums` to the devices."""
        shape, dtype = self._leaves[path].shape, self.dtypes[path]

        def get_shard(shard_index: Any) -> np.ndarray:
            region = regions.convert_index_to_region(shard_index, shape)
            outer = region if region in sums else regions.get_full_region(shape)
            array = sums[outer][index, ...][regions.get_region_index(region, outer)]
            if len(sums[outer]) == 1 and array.dtype == dtype:
                return array
            # A view would keep the memory of all the other results alive.
            copy = allocate_aligned(array.shape, dtype)
            copy[...] = array
            return copy

        if sharding is not None:
            jax_dtype = jnp.result_type(dtype)
            return jax.make_array_from_callback(shape, sharding, get_shard, jax_dtype)
        array = get_shard([slice(None)] * len(shape))
        if self.requested_dtype is None and would_downcast(array):
            target_type: Any = type(self._targets[path])
            return target_type(array) if np.isscalar(self._targets[path]) else array
        return jax.device_put(array)


def _resolve_sharding(target: Any) -> Any:
    """Returns the concrete sharding of `target`, or `None` if it is uncommitted."""
    if isinstance(target, jax.Array) and not target.committed:
        return None
    sharding: Any = getattr(target, "sharding", None)
    mesh: Any = sharding.mesh if isinstance(sharding, NamedSharding) else None
    if not isinstance(mesh, AbstractMesh):
        return sharding
    # `jax.eval_shape` returns an abstract mesh, which has axes but no devices.
    if mesh.empty:
        return None
    if jax.sharding.get_abstract_mesh().shape_tuple == mesh.shape_tuple:
        mesh = jax.device_put(np.zeros(()), PartitionSpec()).sharding.mesh
    else:
        mesh = jax.make_mesh(mesh.axis_sizes, mesh.axis_names, mesh.axis_types)
    return sharding.update(mesh=mesh)
