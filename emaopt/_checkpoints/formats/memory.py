"""Sources for trees in memory, and for functions that load a tree."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from emaopt._checkpoints import regions
from emaopt._checkpoints.source import Contents, Source, StoredLeaf
from emaopt._core.arrays import copy_leaf
from emaopt._core.trees.leaves import is_array, is_inexact, is_instance
from emaopt._core.trees.modules import (
    convert_modules_to_states,
    restore_shared_variables,
)
from emaopt._core.trees.paths import PyTree, check_tree, flatten_by_path


class ArrayLeaf(StoredLeaf):
    """A JAX array, a NumPy array or a number."""

    def __init__(self, array: Any) -> None:
        self._original = array
        if isinstance(array, jax.Array) and is_prng_key(array):
            self.key_impl = str(jax.random.key_impl(array))
            array = jax.random.key_data(array)
        if not isinstance(array, jax.Array):
            array = np.asarray(array)
        self._shards = get_local_shards(array)
        self._array, self.shape, self.dtype = array, array.shape, array.dtype
        self.is_averaged = is_inexact(array)

    def read(self, region: regions.Region) -> Sequence[regions.ScaledArray]:
        def read_shard(shard: regions.Region) -> list[regions.ScaledArray]:
            return [regions.ScaledArray(np.asarray(self._shards[shard]))]

        return regions.gather_region(region, self._shards, read_shard, self.dtype)

    def reshard_for_reading(self, sharding: Any) -> StoredLeaf:
        if sum(map(regions.get_region_size, self._shards)) == self._array.size:
            return self
        if sharding is None or sharding.is_fully_addressable:
            return ArrayLeaf(multihost_utils.process_allgather(self._array, tiled=True))
        return ArrayLeaf(jax.device_put(self._array, sharding))

    def copy_to_devices(self, sharding: Any) -> Any:
        if sharding is None or not isinstance(self._original, jax.Array):
            return copy_leaf(self._original)
        return copy_leaf(jax.device_put(self._original, sharding))


def get_local_shards(
    array: Any, *, skip_replicas: bool = False
) -> dict[regions.Region, Any]:
    """Returns this host's shards of `array` by region, to read with `np.asarray`.

    JAX caches the host copy of an accelerator's array on the object that was read. So
    each shard is a new object on the same buffer, and its copy is freed with it.
    """
    if not isinstance(array, jax.Array):
        return {regions.get_full_region(np.shape(array)): np.asarray(array)}
    shards = {
        regions.convert_index_to_region(shard.index, array.shape): shard.data
        for shard in array.addressable_shards
        if shard.replica_id == 0 or not skip_replicas
    }
    return {
        region: jax.make_array_from_single_device_arrays(x.shape, x.sharding, [x])
        for region, x in shards.items()
    }


def is_prng_key(leaf: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(leaf), jax.dtypes.prng_key)


def make_memory_source(tree_or_loader: Any, name: str) -> Source:
    """Wraps a tree, or a function without arguments that returns one, as a source."""
    # A model is callable too. It is not a pytree leaf, unless it has `pytree=False`.
    is_leaf = jax.tree_util.all_leaves([tree_or_loader])
    is_module = is_instance(tree_or_loader, "flax.nnx", "Module")
    if callable(tree_or_loader) and is_leaf and not is_module:
        return Source(name, lambda: _open_tree(tree_or_loader(), name), is_loader=True)
    return Source(name, lambda: _open_tree(tree_or_loader, name))


def _open_tree(tree: PyTree, name: str) -> Contents:
    tree = restore_shared_variables(tree, check_tree(tree, name))
    if not any(map(is_inexact, jax.tree.leaves(tree))):
        raise TypeError(
            f"{name} must be a tree that contains float arrays, or a function that "
            f"returns one, got {tree!r:.80}."
        )
    leaves = flatten_by_path(convert_modules_to_states(tree))
    return Contents(tree, {p: ArrayLeaf(x) for p, x in leaves.items() if is_array(x)})
