"""A running average of any pytree, independent of an optimizer."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from emaopt._averaging import clock
from emaopt._averaging.transform import compute_current_average
from emaopt._core import stochastic_rounding as rounding
from emaopt._core.arrays import copy_leaf
from emaopt._core.dtypes import get_output_dtype, get_weight_dtype, upcast_to_float32
from emaopt._core.storage import Storage, load_mean, update_stored_mean
from emaopt._core.trees.leaves import is_inexact
from emaopt._core.trees.matching import match_leaves
from emaopt._core.trees.paths import PyTree, map_checked, replace_leaves, unbox_leaf
from emaopt._core.validation import check_output_dtype, check_state_dtype
from emaopt.profiles import Profile, convert_to_profile


class RunningAverageState(NamedTuple):
    """The state of `running_average`.

    Attributes:
        running_mean: The average, with the latest value for leaves that are not floats.
        fold_index: The number of samples modulo 2³⁰, which indexes the rounding noise.
        average_clock: The position in the profile.
    """

    running_mean: PyTree
    fold_index: jax.Array
    average_clock: clock.Clock


@dataclasses.dataclass(frozen=True, eq=False)
class RunningAverage:
    """Pure `init`, `update` and `read` functions. `running_average` creates one."""

    profile: Profile
    storage: Storage

    def init(self, tree: PyTree) -> RunningAverageState:
        """Returns the initial state, with `tree` as θ₀."""
        if type(tree) is int:
            tree = float(tree)  # `init(0)` can only mean an average of numbers

        def init_leaf(leaf: Any) -> Any:
            if isinstance(leaf, jax.ShapeDtypeStruct):
                if self.profile.get_initial_sample_weight():
                    raise TypeError('init="initial_params" needs values, not shapes.')
                leaf = jnp.zeros_like(leaf)
            return self.storage.make_copy(leaf) if is_inexact(leaf) else copy_leaf(leaf)

        return RunningAverageState(
            running_mean=map_checked(init_leaf, tree, "tree"),
            fold_index=jnp.zeros((), jnp.int32),
            average_clock=clock.init_clock(self.profile, get_weight_dtype(tree)),
        )

    def update(self, state: RunningAverageState, tree: PyTree) -> RunningAverageState:
        """Returns `state` with `tree` included in the average."""
        means, values = match_leaves(state.running_mean, tree, "tree")
        profile, period = self.profile, self.profile.get_update_period()
        new_clock, weight = clock.advance_clock(profile, state.average_clock, period)
        is_sample = weight > 0
        weight = jnp.where(is_sample, weight, 0)
        noise = rounding.generate_rounding_noise(state.fold_index)

        def update_leaf(mean: Any, value: Any) -> Any:
            if not is_inexact(mean):
                return copy_leaf(value)
            return update_stored_mean(mean, upcast_to_float32(value), weight, noise)

        means = {path: update_leaf(mean, values[path]) for path, mean in means.items()}
        running_mean = replace_leaves(state.running_mean, means)
        fold_index = rounding.increment_noise_index(state.fold_index, is_sample)
        return RunningAverageState(running_mean, fold_index, new_clock)

    def read(
        self, state: RunningAverageState, *, dtype: DTypeLike | None = None
    ) -> PyTree:
        """Returns a copy of the average, in `dtype` or by default at least float32."""
        requested_dtype = check_output_dtype(dtype)
        total_weight = unbox_leaf(state.average_clock.total_weight)
        clock.check_profile_stayed_valid(total_weight)

        def read_leaf(mean: Any) -> Any:
            if not is_inexact(mean):
                return copy_leaf(mean)
            mean = load_mean(mean)
            output_dtype = get_output_dtype(mean, requested_dtype)
            if not self.profile.has_unchecked_arguments():
                return jnp.array(mean, output_dtype)  # `jit` elides this copy
            # No sample is pending, so the weight is 0, or NaN for an invalid profile.
            return compute_current_average(mean, mean, 0 * total_weight, output_dtype)

        return jax.tree.map(read_leaf, state.running_mean)


def running_average(
    profile_or_decay: Profile | optax.ScalarOrSchedule,
    *,
    state_dtype: DTypeLike | None = None,
) -> RunningAverage:
    """Averages any pytree, such as `batch_stats`, metrics or a teacher network.

    It has no lag: `read` includes the tree from the last `update`. For a leaf that is
    not a float, `read` returns the latest value.

    Args:
        profile_or_decay: A profile, or the decay of a debiased `profiles.ema`.
        state_dtype: The stored dtype. By default the tree's, and at least float32.
            `"bfloat16"` halves the memory.

    Examples:
        >>> import emaopt
        >>> mean = emaopt.running_average(emaopt.profiles.polyak())
        >>> state = mean.init({"loss": 0.0})
        >>> for loss in (1.0, 2.0, 3.0, 4.0):
        ...     state = mean.update(state, {"loss": loss})
        >>> print(mean.read(state)["loss"])
        2.5
    """
    profile = convert_to_profile(profile_or_decay)
    return RunningAverage(profile, Storage(check_state_dtype(state_dtype)))
