"""The tracker's log of the trajectory of the params.

Its hashes identify the snapshots that belong to a run. Its squared displacements give
the solver the size of the steps, which varies with the learning-rate schedule.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from emaopt._averaging.tracker_state import TrackerLog
from emaopt._core import xla
from emaopt._core.stochastic_rounding import GOLDEN_RATIO, hash_uint32

# With 64 blocks per ring buffer, a block's length is at most 1/31 of its age.
_RING_COUNT, _BLOCKS_PER_RING = 32, 64
_PROBE_SIZE, _MIN_SAMPLES_PER_LEAF = 256, 16
_FULL_HASH_PERIOD = 32


class Trajectory(NamedTuple):
    """A `TrackerLog` on the host, with each step in the shortest block that has it.

    Attributes:
        block_starts: The first step of each block, ascending. The last block ends at
            the snapshot's step.
        block_hashes: The hash of all logged params up to each of those steps.
        squared_displacements: The mean squared displacement per step in each block.
        live_hash: The hash that the next update will log, or `None` if it is unknown.
    """

    block_starts: list[int]
    block_hashes: list[int]
    squared_displacements: list[float]
    live_hash: int | None


def init_log(leaf_count: int) -> TrackerLog:
    return TrackerLog(
        logged_steps=jnp.zeros((), jnp.int32),
        probe=jnp.zeros(leaf_count * _get_samples_per_leaf(leaf_count), jnp.float32),
        path_hash=jnp.zeros((), jnp.int32),
        block_hashes=jnp.zeros((_RING_COUNT, _BLOCKS_PER_RING), jnp.int32),
        block_movement=jnp.zeros((_RING_COUNT, _BLOCKS_PER_RING), jnp.float32),
        is_blockwise=jnp.zeros((), bool),
    )


@jax.jit
def update_log(log: TrackerLog, leaves: Sequence[jax.Array]) -> TrackerLog:
    """Returns `log` with `leaves`, the params of the next step, appended."""
    leaves = [lax.stop_gradient(jnp.real(leaf)) for leaf in leaves]
    step, sample_count = log.logged_steps, _get_samples_per_leaf(len(leaves))
    samples = [_sample_leaf(leaf, sample_count).astype(jnp.float32) for leaf in leaves]
    probe = xla.sum_over_manual_axes(jnp.concatenate([log.probe[:0], *samples]))
    weights = _compute_probe_weights(leaves)
    new_hash, squared_norm = _hash_step(
        log, probe, weights, lambda: _hash_leaves(leaves)
    )

    # The displacement belongs to the previous step, where it started.
    contains_previous, starts_at_previous = _compute_block_masks(step - 1)
    _, starts_at_current = _compute_block_masks(step)
    block_sums = jnp.where(starts_at_previous, 0, log.block_movement)
    return TrackerLog(
        logged_steps=optax.safe_increment(step),
        probe=probe,
        path_hash=new_hash,
        block_hashes=jnp.where(starts_at_current, new_hash, log.block_hashes),
        block_movement=block_sums + jnp.where(contains_previous, squared_norm, 0),
        is_blockwise=jnp.asarray(bool(xla.get_manual_axes())),
    )


def compute_next_hash(log: TrackerLog, leaves: Sequence[Any]) -> int:
    """Returns the `path_hash` of `update_log(log, leaves)`, outside of a trace.

    It compiles one small program per leaf shape. The time and memory to compile
    `update_log` grow faster than the number of leaves.
    """
    sample_count = _get_samples_per_leaf(len(leaves))
    results = [jax.device_get(_measure_leaf(leaf, sample_count)) for leaf in leaves]
    probe = np.concatenate([log.probe[:0], *(samples for samples, _ in results)])
    full_hash = np.uint32(sum(int(leaf_hash) for _, leaf_hash in results) % 2**32)
    return int(
        _hash_measurements(log, probe, _compute_probe_weights(leaves), full_hash)
    )


def build_trajectory(
    logs: Sequence[TrackerLog], step: int, live_hash: int | None
) -> Trajectory:
    """Combines the `logs` of one or more trackers at `step`, which are on the host."""
    logged_steps = int(logs[0].logged_steps)
    hash_table = np.array([log.block_hashes for log in logs], np.int64).sum(0) % 2**32
    sum_table = np.sum([log.block_movement for log in logs], 0, float)
    starts, hashes, means = [], [], []  # newest block first
    end = logged_steps
    for ring in range(_RING_COUNT):
        length = 2**ring
        oldest = max((logged_steps - 1) // length - _BLOCKS_PER_RING + 1, 0)
        # Leave an odd oldest block to the next ring, whose blocks start at even ones.
        for block in reversed(range(oldest + oldest % 2, -(-end // length))):
            index, end = (ring, block % _BLOCKS_PER_RING), block * length
            starts.append(step - logged_steps + end)
            hashes.append(int(hash_table[index]))
            means.append(float(sum_table[index] / length))
    if means:  # only the next update logs the newest step's displacement
        means[0] = means[1] if len(means) > 1 else 0.0
    return Trajectory(starts[::-1], hashes[::-1], means[::-1], live_hash)


def _hash_step(
    log: TrackerLog, probe: Any, weights: Any, hash_leaves: Callable[[], jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """Returns the next `path_hash`, and the squared displacement since `log.probe`."""
    step, squares = log.logged_steps, weights * (probe - log.probe) ** 2
    squared_norm = jnp.sum(squares, where=jnp.isfinite(squares) & (step > 0))
    # The probe can miss sparse updates, so periodically hash every element.
    is_due = (step % _FULL_HASH_PERIOD == 0) | (squared_norm == 0)
    full_hash, _ = xla.replace_if(is_due, hash_leaves, jnp.uint32(0))
    salts = np.arange(probe.size, dtype=np.uint32) * GOLDEN_RATIO
    step_hash = full_hash + hash_uint32(_to_bits(probe) + salts).sum(dtype=jnp.uint32)
    combined_hash = log.path_hash.astype(jnp.uint32) + step_hash
    return hash_uint32(combined_hash).astype(jnp.int32), squared_norm


@functools.partial(jax.jit, static_argnums=1)
def _measure_leaf(leaf: jax.Array, sample_count: int) -> tuple[jax.Array, jax.Array]:
    """Returns the part of the probe, and of the full hash, that `leaf` contributes."""
    leaf = jnp.real(leaf)
    return _sample_leaf(leaf, sample_count).astype(jnp.float32), _hash_leaves([leaf])


@jax.jit
def _hash_measurements(
    log: TrackerLog, probe: jax.Array, weights: jax.Array, full_hash: jax.Array
) -> jax.Array:
    return _hash_step(log, probe, weights, lambda: full_hash)[0]


def _compute_probe_weights(leaves: Sequence[Any]) -> np.ndarray:
    """Returns the number of elements that each entry of the probe represents."""
    count = _get_samples_per_leaf(len(leaves))
    return np.repeat([np.size(x) / count for x in leaves], count).astype(np.float32)


def _get_samples_per_leaf(leaf_count: int) -> int:
    # Independent of leaf sizes, which are per-device sizes inside `shard_map`.
    return max(_PROBE_SIZE // max(leaf_count, 1), _MIN_SAMPLES_PER_LEAF)


def _sample_leaf(leaf: jax.Array, count: int) -> jax.Array:
    """Gathers `count` elements at aperiodic indices, which cannot alias with rows."""
    if leaf.size <= 1:
        return jnp.broadcast_to(leaf.sum(), count)
    fractions = np.arange(1, count + 1) * (math.sqrt(5) - 1) / 2 % 1
    index = np.unravel_index((fractions * leaf.size).astype(np.int64), leaf.shape)
    return xla.gather_entries(leaf, index)


def _hash_leaves(leaves: Sequence[jax.Array]) -> jax.Array:
    """Hashes every element by a sum modulo 2³², which is independent of sharding."""
    sums = (xla.sum_pair(bits, bits ^ bits >> 15) for bits in map(_to_bits, leaves))
    return xla.sum_over_manual_axes(sum((a + b for a, b in sums), jnp.uint32(0)))


def _to_bits(array: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(array.astype(jnp.float32), jnp.uint32)


def _compute_block_masks(step: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns masks of the blocks that contain `step`, and that start at `step`."""
    ring, slot = np.indices((_RING_COUNT, _BLOCKS_PER_RING), np.int32)
    contains_step = slot == (step >> ring) % _BLOCKS_PER_RING
    return contains_step, contains_step & (step >> ring << ring == step)
