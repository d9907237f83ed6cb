"""BatchNorm for Flax NNX, its recalibration, and models with averaged weights."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn import dtypes
from jax.typing import ArrayLike, DTypeLike

from emaopt._averaging.evaluation import averaged_params
from emaopt._core.arrays import copy_leaf
from emaopt._core.trees.leaves import convert_to_array, is_mutable, is_variable
from emaopt._core.trees.paths import unbox_leaf
from emaopt._core.validation import Scalar
from emaopt._normalization import batch_norm, recalibration
from emaopt._normalization.batch_norm import BatchStatistics, LayerVariables

__all__ = ["BatchNorm", "averaged_model", "recalibrate"]


class _AccumulatorLeaf(nnx.BatchStat):
    """A `BatchStat`, so that transforms map it as they do the running statistics."""


# The state carried between batches. RNG counts give each batch its own dropout mask.
_CARRY_FILTER = nnx.Any(_AccumulatorLeaf, nnx.RngCount)


class BatchNorm(nnx.BatchNorm):
    """`flax.nnx.BatchNorm`, with its arguments and variables and safer defaults.

    Args:
        num_features: The size of the feature axis.
        warm_start: Whether the first batch's statistics replace running ones that are
            still exactly 0 and 1, so that evaluation is accurate from the first step.
        unbiased: Whether the running variance is the unbiased one, as in PyTorch.
        renorm: Whether to train with Batch Renormalization (arXiv:1702.03275), which
            corrects the batch's statistics toward the running ones.
        r_max: Renormalization's largest factor on the scale, at least 1.
        d_max: Renormalization's largest shift, in standard deviations.
        **flax_arguments: The arguments of `flax.nnx.BatchNorm`, including `rngs`.

    Examples:
        >>> layer = BatchNorm(1, rngs=nnx.Rngs(0))
        >>> y = layer(jnp.array([[1.0], [3.0]]))
        >>> print(layer.mean[...], layer.var[...])
        [2.] [2.]
    """

    def __init__(
        self,
        num_features: int,
        *,
        warm_start: bool = True,
        unbiased: bool = True,
        renorm: bool = False,
        r_max: Scalar = 3.0,
        d_max: Scalar = 5.0,
        **flax_arguments: Any,
    ) -> None:
        super().__init__(num_features, **flax_arguments)
        self.warm_start, self.unbiased, self.renorm = warm_start, unbiased, renorm
        self.r_max, self.d_max = batch_norm.check_limits(r_max, d_max)
        self.custom_promote = _get_custom_promote_dtype(flax_arguments)

    def __call__(
        self,
        x: ArrayLike,
        use_running_average: bool | None = None,
        *,
        mask: ArrayLike | None = None,
        r_max: Scalar | None = None,
        d_max: Scalar | None = None,
    ) -> jax.Array:
        """Normalizes `x`. The arguments are those of `emaopt.linen.BatchNorm`."""
        limits = batch_norm.get_renorm_limits(self, r_max, d_max)
        # `recalibrate` sets these two attributes, on its copy of the layer only.
        accumulator = getattr(self, "recalibration_accumulator", None)
        if getattr(self, "force_training", False):
            use_running_average = False
        if use_running_average is None:
            use_running_average = self.use_running_average
        if use_running_average is None and accumulator is None:
            raise ValueError(
                "use_running_average is None. Pass it to the constructor or the call, "
                "or set it with train(), eval() or nnx.view."
            )
        training = not use_running_average
        variables = self.mean, self.var, self.scale, self.bias
        arrays = _get_values((jnp.asarray(x), *variables))
        if self.custom_promote is not None:
            arrays = self.custom_promote(arrays, dtype=self.dtype)
        x, mean, var, scale, bias = arrays
        values = LayerVariables(scale, bias, BatchStatistics(mean, var))

        spec = batch_norm.make_reduction_spec(self, x)
        # Renormalization would make the recalibrated statistics depend on the old ones.
        limits = limits if accumulator is None else None
        y, batch = batch_norm.apply_layer(self, x, mask, values, spec, training, limits)
        if batch is None:
            return y
        batch = jax.lax.stop_gradient(batch)
        if accumulator is None:
            running = _get_running_statistics(self)
            old, value_count = _get_values(running), spec.count_values(x)
            new = batch_norm.update_running_statistics(self, old, batch, value_count)
            _set_values(running, new)
        else:
            old = _get_values(accumulator)
            _set_values(accumulator, recalibration.add_batch(old, batch, self.unbiased))
        return y


def averaged_model[Model: nnx.Module](
    model: Model,
    optimizer: nnx.Optimizer,
    *,
    dtype: DTypeLike | None = None,
    name: str | None = None,
) -> Model:
    """Returns a copy of `model` with the averaged weights, and no buffer in common.

    Its BatchNorm statistics are still those of the training weights: `recalibrate` it.

    Args:
        model: The model that `optimizer` trains.
        optimizer: An `nnx.Optimizer` whose transformation includes an average.
        dtype: The dtype of the weights that `optimizer` trains. By default their own.
        name: The name in an `optax.named_chain` of the average to read, if there are
            several.

    Examples:
        >>> import emaopt, optax
        >>> model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        >>> tx = optax.chain(emaopt.adam(1e-3), emaopt.ema(0.999))
        >>> optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        >>> eval_model = averaged_model(model, optimizer)
    """
    graphdef, state = nnx.split(model)
    params, others = nnx.split_state(state, optimizer.wrt, ...)
    opt_state = optimizer.opt_state if name is None else _find_states(optimizer, name)
    averaged = averaged_params(opt_state, params, dtype=dtype)
    copies = jax.tree.map(lambda leaf: copy_leaf(convert_to_array(leaf)), others)
    old, new = (params, others), (averaged, copies)
    states = jax.tree.map(_match_mutability, old, new, is_leaf=is_variable)
    return nnx.merge(graphdef, *states)


def recalibrate[Model: nnx.Module](
    model: Model,
    batches: Iterable[Any],
    forward: Callable[[Model, Any], Any] | None = None,
    *,
    progress: bool = True,
) -> None:
    """Recomputes the statistics of each BatchNorm in `model` for its current weights.

    They become the exact pooled moments of the layer's input over `batches`, for Flax's
    BatchNorm and emaopt's. Nothing else in `model` changes.

    A BatchNorm that uses its running averages while another is in training mode is
    frozen, and keeps its statistics. If all use them, as after `model.eval()`, all are
    recalibrated. Every other layer runs in its current mode.

    Args:
        model: The model, which is updated in place after the last batch.
        batches: Any iterable of batches, of any sizes. It is iterated once.
        forward: `forward(model, batch)` runs the model; by default `model(batch)`. It
            is jitted.
        progress: Whether to show a progress bar.

    Raises:
        ValueError: If there is no batch, or no BatchNorm that runs.

    Examples:
        >>> layer = BatchNorm(1, rngs=nnx.Rngs(0))
        >>> recalibrate(layer, [jnp.array([[0.0], [2.0]]), jnp.array([[4.0], [6.0]])])
        >>> print(layer.mean[...])
        [3.]
    """
    layers = _find_batch_norms(model)
    if not layers:
        raise ValueError(f"model, a {type(model).__name__}, has no BatchNorm layer.")
    clone = nnx.clone(model)
    for layer in _find_batch_norms(clone).values():
        _attach_accumulator(layer)
    if any(map(is_mutable, jax.tree.leaves(nnx.state(clone)))):
        # `jit` cannot return hijax variables or refs.
        clone = nnx.with_vars(clone, hijax=False, ref=False)
    graphdef, state = nnx.split(clone)
    carry, constants = nnx.split_state(state, _CARRY_FILTER, ...)
    cloned_layers, is_first_batch = _find_batch_norms(clone), True

    def run_step(carry: nnx.State, batch: Any) -> nnx.State:
        nonlocal graphdef, is_first_batch
        new_carry = _accumulate_batch(forward, graphdef, constants, carry, batch)
        if is_first_batch and not _has_any_layer_run(new_carry):
            # All layers use their running averages: repeat the batch in training mode.
            for layer in cloned_layers.values():
                layer.force_training = True
            graphdef = nnx.graphdef(clone)
            new_carry = _accumulate_batch(forward, graphdef, constants, carry, batch)
        is_first_batch = False
        return new_carry

    nnx.update(clone, recalibration.run_batches(run_step, carry, batches, progress))
    accumulators = {p: x.recalibration_accumulator for p, x in cloned_layers.items()}
    running = {path: _get_running_statistics(layer) for path, layer in layers.items()}
    values = _get_values((accumulators, running))
    _set_values(running, recalibration.compute_pooled_statistics(*values))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _accumulate_batch(
    forward: Callable[[Any, Any], Any] | None,
    graphdef: nnx.GraphDef,
    constants: nnx.State,
    carry: nnx.State,
    batch: Any,
) -> nnx.State:
    """Runs the model on `batch`, through `forward` if any, and returns its `carry`."""
    model = nnx.merge(graphdef, constants, carry, copy=True)
    if forward is None:
        model(batch)
    else:
        forward(model, batch)
    return nnx.state(model, _CARRY_FILTER)


def _has_any_layer_run(carry: nnx.State) -> bool:
    """Returns whether any accumulator in `carry` has received batch statistics."""
    flags = jax.tree.leaves(nnx.filter_state(carry, nnx.PathContains("has_run")))
    return any(flag.any() for flag in flags)


def _find_states(optimizer: nnx.Optimizer, name: str) -> list:
    """Returns the states called `name` in `optimizer`'s named chains, at any depth."""

    def has_name(node: Any) -> bool:
        return isinstance(node, dict) and name in node

    nodes = jax.tree.leaves(optimizer.opt_state, is_leaf=has_name)
    if not (states := [node[name] for node in nodes if has_name(node)]):
        raise ValueError(f"optimizer has no optax.named_chain with the name {name!r}.")
    return states


def _match_mutability(variable: Any, new: Any) -> Any:
    """Wraps `new` in its own hijax variable or ref if `variable` is one."""
    has_mutable_leaf = any(map(is_mutable, jax.tree.leaves(variable)))
    return variable.replace(unbox_leaf(new)) if has_mutable_leaf else new


def _find_batch_norms(model: nnx.Module) -> dict[tuple[str, ...], Any]:
    nodes = nnx.iter_graph(model)
    return {tuple(map(str, p)): x for p, x in nodes if isinstance(x, nnx.BatchNorm)}


def _attach_accumulator(layer: Any) -> None:
    """Makes `layer` accumulate its input, and converts a Flax layer to emaopt's."""
    if not isinstance(layer, BatchNorm):
        layer.__class__ = _make_emaopt_subclass(layer.__class__)
        layer.unbiased = layer.renorm = False
        layer.custom_promote = _get_custom_promote_dtype(vars(layer))
    empty = recalibration.init_accumulator(layer.mean[...])
    layer.recalibration_accumulator = nnx.data(jax.tree.map(_AccumulatorLeaf, empty))


@functools.cache
def _make_emaopt_subclass(cls: type) -> type:
    """Returns a subclass of `cls` in which emaopt's `__call__` overrides Flax's."""
    if cls is nnx.BatchNorm:
        return BatchNorm
    # `cls` comes first among the bases, so that its own `__call__` still runs.
    return type(cls.__name__, (cls, BatchNorm), {})


def _get_custom_promote_dtype(arguments: dict[str, Any]) -> Callable | None:
    """Returns the `promote_dtype` in `arguments`, or `None` if it is Flax's default."""
    # Flax's default would round the statistics to the output's dtype.
    promote_dtype = arguments.get("promote_dtype")
    return None if promote_dtype is dtypes.promote_dtype else promote_dtype


def _get_running_statistics(layer: Any) -> BatchStatistics:
    """Returns the variables of `layer`'s running statistics, not their values."""
    return BatchStatistics(layer.mean, layer.var)


def _get_values(tree: Any) -> Any:
    """Replaces each NNX variable in `tree` by its array."""
    return jax.tree.map(convert_to_array, tree, is_leaf=is_variable)


def _set_values(variables: Any, values: Any) -> None:
    """Assigns the tree of arrays `values` to the tree of NNX `variables`."""
    jax.tree.map(nnx.update, variables, values, is_leaf=is_variable)
