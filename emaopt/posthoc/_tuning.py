"""Learns a mixture of averages, with coefficients for each leaf, on validation data."""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from emaopt._checkpoints.weighted_sum import WeightedSum
from emaopt._core.dtypes import get_compute_dtype, upcast_to_float32
from emaopt._core.trees.leaves import is_array
from emaopt._core.trees.paths import (
    KeyPath,
    Leaves,
    PyTree,
    flatten_by_path,
    replace_leaves,
)

_MAX_BATCHES, _HELD_OUT_PERIOD = 200, 4
_STEP_COUNT, _EVALUATION_PERIOD, _LEARNING_RATE = 150, 25, 0.05


class _Subspace(NamedTuple):
    """The mixtures `start + weights @ directions`, with weights for each leaf.

    Each leaf has its own jitted call, which compiles once per shape. XLA's time and
    memory to compile one program for all leaves grow faster than their number.

    Attributes:
        start: The best average. Its order is that of the rows of the weights.
        directions: For each leaf, the differences of the other averages from it.
    """

    start: Leaves
    directions: dict[KeyPath, list[jax.Array]]

    def mix(self, weights: np.ndarray) -> Leaves:
        """Returns the mixture for `weights`, which has the axes (leaf, direction)."""
        rows = zip(self.start.items(), weights, strict=True)
        return {p: _mix_leaf(row, x, self.directions[p]) for (p, x), row in rows}

    def project(self, gradient: Leaves) -> np.ndarray:
        """Converts the `gradient` of a mixture to that of its weights."""
        rows = [_project_leaf(gradient[p], self.directions[p]) for p in self.start]
        return np.array(jax.device_get(rows))


def tune_mixture(averages: WeightedSum, loss_fn: Callable, batches: Iterable) -> PyTree:
    """Returns the mixture of `averages` that minimizes `loss_fn`. See `Run.tune`."""
    all_batches = _collect_batches(batches)
    held_out = all_batches[1::_HELD_OUT_PERIOD]
    training = [x for i, x in enumerate(all_batches) if i % _HELD_OUT_PERIOD != 1]
    get_average = averages.compute_results()
    template = get_average(0)
    frozen = {p: x for p, x in flatten_by_path(template).items() if _is_dynamic(x)}
    template = replace_leaves(template, dict.fromkeys(frozen, 0))
    paths = frozen.keys() & set(averages.averaged_paths)  # of the leaves to tune
    frozen = {path: x for path, x in frozen.items() if path not in paths}

    @jax.jit
    def compute_loss(arrays: Leaves, batch: Any) -> jax.Array:
        loss = loss_fn(replace_leaves(template, arrays), batch)
        if not (is_array(loss) and np.shape(loss) == ()):
            raise TypeError(f"loss_fn must return one number, got {loss!r:.80}.")
        return upcast_to_float32(loss)

    def compute_mean_loss(tuned: Leaves, subset: list = all_batches) -> float:
        loss = float(np.mean([compute_loss(frozen | tuned, batch) for batch in subset]))
        return math.inf if math.isnan(loss) else loss

    subspace = _find_subspace(get_average, len(averages), paths, compute_mean_loss)
    del get_average  # frees the averages in host memory
    if not paths:
        return replace_leaves(template, frozen)
    tx = optax.adam(optax.cosine_decay_schedule(_LEARNING_RATE, _STEP_COUNT))
    # The gradient replaces the mixture in device memory.
    compute_gradient = jax.jit(
        jax.grad(lambda tuned, frozen, batch: compute_loss(frozen | tuned, batch)),
        donate_argnums=0,
    )

    @jax.jit
    def update_weights(weights: Any, gradient: Any, state: Any) -> tuple:
        updates, state = tx.update(gradient, state)
        return optax.apply_updates(weights, updates), state

    weights = np.zeros((len(paths), len(averages) - 1), np.float32)
    state = tx.init(weights)
    best_weights, best_loss = weights, compute_mean_loss(subspace.start, held_out)
    for step, batch in zip(range(1, _STEP_COUNT + 1), itertools.cycle(training)):
        gradient = subspace.project(
            compute_gradient(subspace.mix(weights), frozen, batch)
        )
        weights, state = jax.device_get(update_weights(weights, gradient, state))
        if step % _EVALUATION_PERIOD == 0:
            loss = compute_mean_loss(subspace.mix(weights), held_out)
            if loss < best_loss:
                best_weights, best_loss = weights, loss
    return replace_leaves(template, frozen | subspace.mix(best_weights))


def _find_subspace(
    get_average: Callable[[int], PyTree], count: int, paths: set, loss_fn: Callable
) -> _Subspace:
    """Returns the best of `count` averages, and each other's difference from it."""

    def get_leaves(index: int) -> Leaves:
        leaves = flatten_by_path(get_average(index))
        return {path: jnp.asarray(leaves[path]) for path in paths}

    losses = [loss_fn(get_leaves(index)) for index in range(count)]
    if min(losses) == math.inf:
        raise ValueError("loss_fn returned no finite loss for any average.")
    start = get_leaves(best := int(np.argmin(losses)))
    directions: dict[KeyPath, list[jax.Array]] = {path: [] for path in paths}
    for index in (index for index in range(count) if index != best):
        for path, leaf in get_leaves(index).items():
            directions[path].append(_compute_direction(leaf, start[path]))
    return _Subspace(start, directions)


def _collect_batches(batches: Iterable[Any]) -> list:
    if hasattr(batches, "__array__") or isinstance(batches, dict):
        raise TypeError(
            "batches must be a list or an iterator of batches, got one "
            f"{type(batches).__name__}."
        )
    collected = list(itertools.islice(batches, _MAX_BATCHES))
    if len(collected) < 2:
        raise ValueError(
            "batches must have at least 2 elements, so that one can be held out, got "
            f"{len(collected)}."
        )
    return collected


def _is_dynamic(leaf: Any) -> bool:
    """Returns whether to trace `leaf`. A Python number may be a hyperparameter."""
    return isinstance(leaf, jax.Array | np.ndarray)


@jax.jit
def _compute_direction(other: jax.Array, start: jax.Array) -> jax.Array:
    """Returns `other - start` in bfloat16, since a direction need not be exact."""
    is_equal = other == start  # an infinite constant would give NaN
    difference = upcast_to_float32(other) - upcast_to_float32(start)
    difference = jnp.where(is_equal, 0, difference)
    return difference if jnp.iscomplexobj(start) else difference.astype(jnp.bfloat16)


@jax.jit
def _mix_leaf(weights: Any, start: jax.Array, directions: list[jax.Array]) -> jax.Array:
    dtype = get_compute_dtype(start)
    offset = sum(w * x.astype(dtype) for w, x in zip(weights, directions, strict=True))
    return (start + offset).astype(start.dtype)


@jax.jit
def _project_leaf(gradient: jax.Array, directions: list[jax.Array]) -> jax.Array:
    """Returns the gradient of the weights of `_mix_leaf`, from that of its result."""
    # The Jacobian is the same for all weights and for any start.
    weights = jnp.zeros(len(directions), jnp.float32)
    _, vjp_fn = jax.vjp(lambda x: _mix_leaf(x, gradient, directions), weights)
    return vjp_fn(gradient)[0]
