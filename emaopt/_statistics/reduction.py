"""Per-feature means of a batch that may be masked and split across devices."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from emaopt._core.arrays import abs_square

type Mask = jax.Array | None  # False at the values to exclude; None excludes nothing


class ReductionSpec(NamedTuple):
    """The axes that a statistic reduces. It is hashable, to be static under `jit`.

    Attributes:
        axes: The array axes to reduce.
        axis_name: The mapped axis to reduce too, if any.
        groups: The index groups of `axis_name`. Each has its own statistics.
    """

    axes: tuple[int, ...]
    axis_name: Hashable | None = None
    groups: Sequence[Sequence[int]] | None = None

    def count_values(self, x: jax.Array) -> int:
        """Counts the values per feature of `x` on all devices, masked ones included."""
        return math.prod(x.shape[i] for i in self.axes) * self.sum_across_devices(1)

    def sum_across_devices(self, local_sum: Any) -> Any:
        if self.axis_name is None:
            return local_sum
        return lax.psum(local_sum, self.axis_name, axis_index_groups=self.groups)

    def expand_dims(self, statistic: jax.Array) -> jax.Array:
        """Restores the reduced axes, so that `statistic` broadcasts to the batch."""
        return jnp.expand_dims(statistic, self.axes)


class MaskedReducer:
    """Reduces arrays shaped like `x` over the axes of `spec`, where `mask` is True.

    Sums and counts are reduced across devices, not means, so every value has the same
    weight even if the devices have different numbers of unmasked values.

    Attributes:
        count: The number of unmasked values of each feature, as a float.
    """

    def __init__(self, x: jax.Array, spec: ReductionSpec, mask: Mask) -> None:
        self.spec, self.mask = spec, mask
        dtype = jnp.finfo(x.dtype).dtype
        if mask is None:
            count = jnp.asarray(spec.count_values(x), dtype)
        else:
            # Count before broadcasting: `mask` is often much smaller than `x`.
            repeats = math.prod(x.shape[i] for i in spec.axes if mask.shape[i] == 1)
            count = spec.sum_across_devices(mask.sum(spec.axes, dtype))
            count *= jnp.asarray(repeats, dtype)
        feature_shape = [n for axis, n in enumerate(x.shape) if axis not in spec.axes]
        self.count = jnp.broadcast_to(count, feature_shape)

    def compute_mean(self, values: jax.Array) -> jax.Array:
        """Returns each feature's mean of `values`, or 0 if all of them are masked."""
        return self._compute_mean_of_masked(self.apply_mask(values))

    def compute_mean_square(self, values: jax.Array) -> jax.Array:
        # Mask before squaring, so that no masked value reaches a derivative.
        return self._compute_mean_of_masked(abs_square(self.apply_mask(values)))

    def apply_mask(self, values: jax.Array) -> jax.Array:
        return values if self.mask is None else jnp.where(self.mask, values, 0)

    def _compute_mean_of_masked(self, masked_values: jax.Array) -> jax.Array:
        total = self.spec.sum_across_devices(masked_values.sum(self.spec.axes))
        return total / jnp.maximum(self.count, 1)


def convert_to_mask(mask: ArrayLike | None, shape: tuple[int, ...]) -> Mask:
    """Converts `mask` to booleans that broadcast to `shape` and have its rank."""
    if mask is None:
        return None
    mask = jnp.asarray(mask, bool)
    if not is_broadcastable(mask.shape, shape):
        raise ValueError(
            f"mask must broadcast to the input's shape {shape}, got {mask.shape}. "
            "A mask of rows needs a trailing axis, as in mask[..., None]."
        )
    return lax.broadcast_to_rank(mask, len(shape))


def is_broadcastable(source: tuple[int, ...], target: tuple[int, ...]) -> bool:
    """Returns whether the shape `source` broadcasts to the shape `target`."""
    sizes = zip(reversed(source), reversed(target), strict=False)
    return len(source) <= len(target) and all(n in (1, size) for n, size in sizes)
