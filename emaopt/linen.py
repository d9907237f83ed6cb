"""BatchNorm for Flax Linen, and recalibration of its statistics."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.core import FrozenDict, freeze, unfreeze
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.typing import ArrayLike

from emaopt._core.trees.paths import KeyPath
from emaopt._core.validation import Scalar
from emaopt._normalization import batch_norm, recalibration
from emaopt._normalization.batch_norm import BatchStatistics, LayerVariables, Limits
from emaopt._normalization.recalibration import Accumulator

__all__ = ["BatchNorm", "recalibrate"]

type Variables = Mapping[str, Any]
type Accumulators = dict[KeyPath, Accumulator]

_STATS = "batch_stats"
_ACCUMULATOR = "recalibration_accumulator"  # a variable only while `forward` is traced


class BatchNorm(nn.BatchNorm):
    """`flax.linen.BatchNorm`, with its arguments and variables and safer defaults.

    The variance is always the stable two-pass one, and is computed in at least
    float32. A batch that is empty or not finite does not update the running statistics.

    Attributes:
        warm_start: Whether the first batch's statistics replace running ones that are
            still exactly 0 and 1, so that evaluation is accurate from the first step.
        unbiased: Whether the running variance is the unbiased one, as in PyTorch.
        renorm: Whether to train with Batch Renormalization (arXiv:1702.03275), which
            corrects the batch's statistics toward the running ones.
        r_max: Renormalization's largest factor on the scale, at least 1.
        d_max: Renormalization's largest shift, in standard deviations.

    Examples:
        >>> layer, x = BatchNorm(use_running_average=False), jnp.array([[1.0], [3.0]])
        >>> variables = layer.init(jax.random.key(0), x)
        >>> y, new = layer.apply(variables, x, mutable=["batch_stats"])
        >>> print(new["batch_stats"]["mean"], new["batch_stats"]["var"])
        [2.] [2.]
    """

    warm_start: bool = True
    unbiased: bool = True
    renorm: bool = False
    r_max: Scalar = 3.0
    d_max: Scalar = 5.0

    @nn.compact
    def __call__(
        self,
        x: ArrayLike,
        use_running_average: bool | None = None,
        *,
        mask: ArrayLike | None = None,
        r_max: Scalar | None = None,
        d_max: Scalar | None = None,
    ) -> jax.Array:
        """Normalizes `x`.

        Args:
            x: The input.
            use_running_average: Whether to evaluate, on the running statistics. Pass it
                here or to the constructor.
            mask: False at the positions to exclude from the statistics. They may
                contain NaN. It must broadcast to `x`.
            r_max: Overrides the layer's `r_max`. It may be traced, as by a schedule.
            d_max: Overrides the layer's `d_max`, and may be traced too.
        """
        limits = batch_norm.get_renorm_limits(self, r_max, d_max)
        unbiased = self.unbiased
        return _run_layer(self, unbiased, limits, x, use_running_average, mask=mask)


def recalibrate(
    forward: Callable[[Variables, Any], Any],
    variables: Variables,
    batches: Iterable[Any],
    *,
    progress: bool = True,
) -> Variables:
    """Returns `variables` with the BatchNorm statistics recomputed for their params.

    Averaged params were never run through the network, so the running statistics are
    those of other weights. This replaces them by the exact pooled moments of each
    layer's input over `batches`. It supports Flax's BatchNorm and emaopt's. A layer
    that `forward` runs with `use_running_average=True` keeps its statistics.

    Args:
        forward: `forward(variables, batch)` returns the result of the training-mode
            `model.apply(variables, ..., mutable=["batch_stats"])`. It is jitted.
        variables: The variables, including `"batch_stats"`. They are not modified.
        batches: Any iterable of batches, of any sizes. It is iterated once.
        progress: Whether to show a progress bar.

    Raises:
        ValueError: If there is no batch, or no BatchNorm that runs in training mode.

    Examples:
        >>> model = BatchNorm(use_running_average=False)
        >>> batches = [jnp.array([[0.0], [2.0]]), jnp.array([[4.0], [6.0]])]
        >>> variables = recalibrate(
        ...     lambda variables, x: model.apply(variables, x, mutable=["batch_stats"]),
        ...     model.init(jax.random.key(0), batches[0]),
        ...     batches,
        ... )
        >>> print(variables["batch_stats"]["mean"])
        [3.]
    """
    stats = flatten_dict(unfreeze(variables.get(_STATS, {})), keep_empty_nodes=True)
    running = {
        path[:-1]: BatchStatistics(*nn.unbox((mean, stats[*path[:-1], "var"])))
        for path, mean in stats.items()
        if path[-1] == "mean" and (*path[:-1], "var") in stats
    }
    if not running:
        raise ValueError(
            f"variables has the collections {list(variables)}, but no BatchNorm "
            'statistics in "batch_stats". Pass {"params": ..., "batch_stats": ...} of '
            "a model that has a BatchNorm."
        )
    empty = {p: recalibration.init_accumulator(running[p].mean) for p in running}
    # Transfer once, not for each batch. `device_put` would reject multi-host arrays.
    device_variables = jax.tree.map(jnp.asarray, variables)
    step = functools.partial(_accumulate_batch, forward, device_variables)
    accumulators = recalibration.run_batches(step, empty, batches, progress)
    pooled = recalibration.compute_pooled_statistics(accumulators, running)
    entries = {
        (*path, name): nn.meta.replace_boxed(stats[*path, name], value)
        for path, statistics in pooled.items()
        for name, value in statistics._asdict().items()
    }
    return _update_batch_stats(variables, entries)


def _run_layer(
    layer: nn.BatchNorm,
    unbiased: bool,
    limits: Limits | None,
    x: ArrayLike,
    use_running_average: bool | None = None,
    *,
    mask: ArrayLike | None = None,
) -> jax.Array:
    """Implements `__call__` for emaopt's `layer`, and for Flax's in recalibration."""
    modes = layer.use_running_average, use_running_average
    training = not nn.merge_param("use_running_average", *modes)
    x = jnp.asarray(x)
    shape = batch_norm.get_feature_shape(layer, x)
    dtype = jnp.float32 if layer.force_float32_reductions else layer.param_dtype
    mean = layer.variable(_STATS, "mean", jnp.zeros, shape, dtype)
    var = layer.variable(_STATS, "var", jnp.ones, shape, dtype)
    scale = bias = None
    if layer.use_scale:
        scale = layer.param("scale", layer.scale_init, shape, layer.param_dtype)
    if layer.use_bias:
        bias = layer.param("bias", layer.bias_init, shape, layer.param_dtype)
    values = LayerVariables(scale, bias, BatchStatistics(mean.value, var.value))

    spec = batch_norm.make_reduction_spec(layer, x)
    if layer.is_initializing():
        spec = spec._replace(axis_name=None)  # `init` may run outside the mapped axis
    accumulator: Any = layer.get_variable(_STATS, _ACCUMULATOR)
    # Renormalization would make the recalibrated statistics depend on the old ones.
    limits = limits if accumulator is None else None
    y, batch = batch_norm.apply_layer(layer, x, mask, values, spec, training, limits)
    if batch is None or layer.is_initializing():
        return y
    if accumulator is None:
        mean.value, var.value = batch_norm.update_running_statistics(
            layer, values.running, batch, spec.count_values(x)
        )
    else:
        accumulator = recalibration.add_batch(accumulator, batch, unbiased)
        layer.put_variable(_STATS, _ACCUMULATOR, accumulator)
    return y


@functools.partial(jax.jit, static_argnums=0)
def _accumulate_batch(
    forward: Callable, variables: Variables, accumulators: Accumulators, batch: Any
) -> Accumulators:
    """Runs `forward` on `batch`, and returns the updated `accumulators`."""
    # As variables, the accumulators pass through lifted transforms. They also change
    # the pytree structure, so a jitted `forward` is retraced under the interceptor.
    entries = {(*path, _ACCUMULATOR): x for path, x in accumulators.items()}
    with nn.intercept_methods(_intercept_method):
        output = forward(_update_batch_stats(variables, entries), batch)

    def has_batch_stats(node: Any) -> bool:
        return isinstance(node, Mapping) and _STATS in node

    for node in jax.tree.leaves(output, is_leaf=has_batch_stats):
        if has_batch_stats(node):
            stats = flatten_dict(node[_STATS])
            return {path[:-1]: stats.get(path, old) for path, old in entries.items()}
    raise ValueError(
        "forward must return the updated variables, as "
        'model.apply(variables, ..., mutable=["batch_stats"]) does.'
    )


def _intercept_method(call: Callable, args: tuple, kwargs: dict, context: Any) -> Any:
    """Runs `_run_layer` instead of `nn.BatchNorm.__call__`, and else `call`."""
    # Compare methods, not classes, so that a subclass's own `__call__` still runs.
    method = inspect.unwrap(context.orig_method.func)
    if method is inspect.unwrap(nn.BatchNorm.__call__):
        return _run_layer(context.module, False, None, *args, **kwargs)
    return call(*args, **kwargs)


def _update_batch_stats(variables: Variables, entries: dict[KeyPath, Any]) -> Variables:
    """Returns a copy of `variables` with `entries` set in its `"batch_stats"`."""
    flat_stats = flatten_dict(variables[_STATS], keep_empty_nodes=True)
    stats = unflatten_dict(flat_stats | entries)
    stats = freeze(stats) if isinstance(variables[_STATS], FrozenDict) else stats
    return type(variables)({**variables, _STATS: stats})  # type: ignore[call-arg]
