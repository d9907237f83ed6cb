"""Work-arounds for XLA and for JAX's tracing, each with its reason."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from emaopt._core.dtypes import upcast_to_float32
from emaopt._core.trees.leaves import is_inexact
from emaopt._core.trees.paths import KeyPath, Leaves, PyTree
from emaopt._core.validation import Scalar, is_traced

# For code that is traced per leaf: `jnp.where` emits a call, which compiles slowly.
select = lax.select
# Without this barrier, a GPU may recompute a kernel's scalar inputs in every thread.
materialize_scalars = lax.optimization_barrier
# Around a transpose. A GPU would otherwise fuse it into the update of a moment, and
# hold a transposed copy of that moment until the end of the step.
prevent_fusion = lax.optimization_barrier
# For zeros of a leaf's shape. An embedding's gradient is scattered into an array of +0.
# The GPU compiler would merge any equal array with that one, and store and load it.
NEGATIVE_ZERO = -0.0
# A group of this many float32 elements stays in a CPU's cache.
_MIN_GROUP_SIZE = 2**18


def select_or_zero(condition: jax.Array, array: jax.Array) -> jax.Array:
    """Returns `array` where `condition` is true, and `NEGATIVE_ZERO` elsewhere."""
    return select(condition, array, jnp.full_like(array, NEGATIVE_ZERO))


def select_tree(condition: jax.Array, new: PyTree, old: PyTree) -> PyTree:
    """Returns `new` if `condition` is true, and otherwise `old`.

    On a GPU this fuses with the kernel that computes its inputs, whereas a `cond` would
    write those to memory first.
    """
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y), new, old)


def add_dependency(is_done: jax.Array, updates: PyTree) -> PyTree:
    """Returns `updates` with a data dependency on `is_done`, which must be true.

    An average reads params that the same step overwrites. Unless that read is ordered
    first, the CPU backend copies all params, even behind an `optimization_barrier`.
    """

    def add_to_leaf(update: Any) -> Any:
        is_traced_float = is_traced(update) and is_inexact(update)
        return select_or_zero(is_done, update) if is_traced_float else update

    return jax.tree.map(add_to_leaf, updates)


def replace_if(
    condition: jax.Array, make_new: Callable[[], PyTree], old: PyTree
) -> tuple[PyTree, jax.Array]:
    """Returns `make_new()` or `old`, and an always-true flag for `add_dependency`.

    It updates one tree in place. For two trees that read each other, call it for each.
    """
    # XLA cannot infer that both flags are true, so they stay in the `cond`. Without the
    # barrier, the GPU compiler turns the `cond` into a `select`, which runs both sides.
    return lax.cond(
        condition,
        lambda: (lax.optimization_barrier(make_new()), condition),
        lambda: (old, ~condition),
    )


def replace_if_on_cpu(
    condition: jax.Array, make_new: Callable[[], PyTree], old: PyTree
) -> tuple[PyTree, jax.Array]:
    """Calls `replace_if` on a CPU, and `make_new` unconditionally on an accelerator.

    `condition` should nearly always be true, and `make_new()` must equal `old` when it
    is not. Only the CPU needs the `cond` then; it could stall an accelerator's stream.
    """
    return lax.platform_dependent(
        cpu=lambda: replace_if(condition, make_new, old),
        default=lambda: (make_new(), jnp.array(True)),
    )


def replace_sequentially_on_cpu(
    is_true: jax.Array,
    function: Callable[[KeyPath, jax.Array, Any], tuple],
    temporaries: Leaves,
    stored: Leaves,
) -> tuple[Leaves, Leaves]:
    """Replaces each pair of leaves by `function(path, temporary, stored.get(path))`.

    The CPU backend would compute all `temporaries` before it uses the first. Here each
    group of leaves has a `cond`, and is computed only after the previous group's.
    `is_true` must be true, and unknown to the compiler.
    """
    groups: list[list[KeyPath]] = []
    size = _MIN_GROUP_SIZE
    for path, leaf in temporaries.items():
        if size >= _MIN_GROUP_SIZE:
            groups.append([])
            size = 0
        groups[-1].append(path)
        size += leaf.size

    def map_pairs(pairs: Leaves) -> Leaves:
        return {path: function(path, *pair) for path, pair in pairs.items()}

    results: Leaves = {}
    for group in groups:
        old = {
            p: (add_dependency(is_true, temporaries[p]), stored.get(p)) for p in group
        }
        make_new = functools.partial(map_pairs, old)
        new, is_true = replace_if_on_cpu(is_true, make_new, old)
        results |= new
    return {p: x[0] for p, x in results.items()}, {p: x[1] for p, x in results.items()}


def update_offloaded_if(
    condition: jax.Array, update: Callable[[PyTree], PyTree], old: PyTree
) -> PyTree:
    """Returns `update(old)` or `old`, for offloaded arrays that a `cond` has returned.

    Between two `cond`s the GPU compiler copies them within host memory, on every step.
    In a loop that runs at most once, it updates them in place.
    """

    def run_body(carry: tuple) -> tuple:
        return ~carry[0], update(carry[1])

    return lax.while_loop(lambda carry: carry[0], run_body, (condition, old))[1]


def map_sequentially(
    function: Callable[[KeyPath, Any], PyTree], leaves: Leaves
) -> Leaves:
    """Calls `function(path, leaf)` for each leaf after the previous call has finished.

    The GPU scheduler would otherwise copy all offloaded leaves to the device at once.
    """
    results: Leaves = {}
    for path, leaf in leaves.items():
        if results:
            previous_path, previous = results.popitem()
            leaf, results[previous_path] = lax.optimization_barrier((leaf, previous))
        results[path] = function(path, leaf)
    return results


def apply_and_upcast(function: Callable[[Any], Any], array: jax.Array) -> jax.Array:
    """Returns `function(array)` in the compute dtype. It must be exact in bfloat16.

    A GPU upcasts last, since one instruction processes two bfloat16 elements. A CPU
    upcasts first, since it emulates each bfloat16 operation.
    """
    if array.dtype != jnp.bfloat16:
        return function(upcast_to_float32(array))
    return lax.platform_dependent(
        cpu=lambda: function(upcast_to_float32(array)),
        default=lambda: upcast_to_float32(function(array)),
    )


def broadcast_for_select(
    x: jax.Array, y: jax.Array, weight: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Broadcasts `x`, `y` and a non-scalar `weight` to one shape and one sharding."""
    if not weight.ndim and jax.typeof(x) == jax.typeof(y):
        return x, y, weight
    # `ones_like` can lose an explicit sharding outside `jax.set_mesh`.
    ones = (jnp.isnan(y - x) | True).astype(weight.dtype)
    return x * ones, y * ones, weight * ones if weight.ndim else weight


def make_sharded_full_like(array: Any, fill: Scalar, dtype: DTypeLike) -> jax.Array:
    """Calls `jnp.full_like`, and keeps the sharding of `array` also under `jit`.

    There, a sharding propagates only to results with a data dependency on `array`.
    """
    filled = jnp.full_like(array, fill, dtype)
    return jnp.where(jnp.isnan(array), jnp.asarray(fill, filled.dtype), filled)


def gather_entries(array: jax.Array, index: tuple[np.ndarray, ...]) -> jax.Array:
    """Returns `array[index]` replicated, and transfers only those entries."""
    sharding = jax.typeof(array).sharding
    if not any(sharding.spec):
        return array.at[index].get(mode="promise_in_bounds")
    replicated = sharding.update(spec=jax.sharding.PartitionSpec())
    return array.at[index].get(mode="promise_in_bounds", out_sharding=replicated)


def map_with_auto_sharding(function: Callable, array: jax.Array) -> jax.Array:
    """Returns `function(array)`, which has the shape and the sharding of `array`.

    With explicit sharding, JAX rejects a matrix product over a sharded axis. This lets
    the compiler select the shardings within `function`.
    """
    sharding = jax.typeof(array).sharding
    if not any(sharding.spec):
        return function(array)
    return jax.sharding.auto_axes(function, out_sharding=sharding)(array)


def sum_pair(x: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the sums of `x` and of `y` from one variadic reduction.

    The CPU backend materializes the input of a single sum, but not those of a pair.
    """
    zeros, axes = (np.zeros((), x.dtype),) * 2, range(x.ndim)
    return lax.reduce((x, y), zeros, lambda a, b: (a[0] + b[0], a[1] + b[1]), axes)


def get_manual_axes() -> tuple:
    """Returns the mesh axes of the enclosing `shard_map`, or `()` outside of one."""
    return tuple(jax.sharding.get_abstract_mesh().manual_axes)


def sum_over_manual_axes(array: jax.Array) -> jax.Array:
    """Sums `array` over the devices of an enclosing `shard_map`, so that all agree."""
    return lax.psum(array, get_manual_axes()) if get_manual_axes() else array


def reduce_precision(array: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Rounds `array` to the mantissa of `dtype`. XLA may elide a round-trip cast."""
    if jnp.iscomplexobj(array):
        return array
    exponent_bits = jnp.finfo(array.dtype).nexp
    return lax.reduce_precision(array, exponent_bits, jnp.finfo(dtype).nmant)


def truncate_mantissa(float32_bits: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Clears the mantissa bits that `dtype` lacks, and returns float32.

    A bitcast to `dtype` itself would make the CPU backend copy the array.
    """
    shift = 23 - jnp.finfo(dtype).nmant
    return lax.bitcast_convert_type(float32_bits >> shift << shift, jnp.float32)


def prevent_duplication(integer: jax.Array) -> jax.Array:
    """Returns the unsigned `integer`, divided by a 1 that XLA cannot simplify.

    XLA duplicates cheap arithmetic into the loop of each leaf, and compiles every copy.
    It does not duplicate a division.
    """
    return lax.div(integer, jnp.minimum(integer | 1, 1))


def compute_flat_index(shape: tuple[int, ...]) -> jax.Array:
    """Returns each element's row-major index modulo 2³², independent of sharding."""
    index = jnp.zeros(shape, jnp.uint32)
    for axis, size in enumerate(shape):
        iota = lax.broadcasted_iota(jnp.uint32, shape, axis)
        # LLVM cancels the XORs, but XLA does not. It would store `index * size` as a
        # vector, and fuse all leaves that read it into a kernel that spills registers.
        index = (index ^ iota ^ iota) * size + iota
    return index


def may_sum_sequentially(axes: tuple[int, ...]) -> bool:
    """Returns whether XLA may sum thousands of values along `axes` non-pairwise."""
    return len(axes) > 1
