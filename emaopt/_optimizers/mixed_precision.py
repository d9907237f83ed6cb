"""Training of 16-bit params: computes in float32, and rounds once, stochastically."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from emaopt._averaging.registry import register_counter
from emaopt._core import stochastic_rounding as rounding
from emaopt._core.dtypes import is_low_precision, upcast_to_float32
from emaopt._core.stochastic_rounding import NoiseStream, RoundingNoise
from emaopt._core.trees import paths
from emaopt._core.trees.leaves import convert_to_array, is_inexact, is_numeric
from emaopt._core.trees.matching import match_leaves
from emaopt._core.trees.paths import PyTree, check_tree, flatten_by_path, replace_leaves
from emaopt._optimizers.moments import cast_updates


class StochasticRoundingState(NamedTuple):
    """The second item of the state of `stochastic_rounding`, after the optimizer's.

    Attributes:
        rounding_index: The number of updates modulo 2³⁰, which selects the next
            rounding noise.
    """

    rounding_index: jax.Array


register_counter(StochasticRoundingState)


def stochastic_rounding(
    optimizer: optax.GradientTransformation | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Runs `optimizer` in float32, and rounds 16-bit params once, stochastically.

    `optax.apply_updates` rounds to the nearest float, so it drops every update that is
    smaller than half an ulp of the param. This replaces the update u of a param p by
    `round(p + u) − p`, where `round` selects the farther float with the probability
    that makes it unbiased (Gupta et al., 2015, arXiv:1502.02551). It needs no PRNG key,
    and does not round the updates of float32 or float64 params.

    Wrap every transformation that changes the updates, such as a clip or a scale after
    the optimizer. Chain averages after the wrapper, where they take less memory.
    emaopt's optimizers need no wrapper if nothing changes their updates.

    Args:
        optimizer: Required. It receives float32 in place of 16-bit params and
            gradients, in `init` too, so its state is float32 unless its own arguments
            select another dtype. Extra arguments of `update` reach it unchanged.

    Examples:
        >>> tx = stochastic_rounding(optax.sgd(1e-3))
        >>> params = gradients = jnp.ones(1_000, jnp.bfloat16)
        >>> updates, _ = tx.update(gradients, tx.init(params), params)
        >>> print(f"{optax.apply_updates(params, updates).mean(dtype='float32'):.4f}")
        0.9990
    """
    if optimizer is None:
        raise TypeError(
            "stochastic_rounding needs the optimizer as its argument. Replace "
            "optax.chain(optimizer, emaopt.stochastic_rounding()) by "
            "emaopt.stochastic_rounding(optimizer)."
        )
    inner = optax.with_extra_args_support(optimizer)

    def init(params: PyTree) -> optax.OptState:
        return inner.init(upcast_tree(params, "params")), _init_counter()

    def update(
        updates: PyTree, state: Any, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, optax.OptState]:
        if params is None:
            raise ValueError(
                "params is None, but stochastic_rounding needs the current params, "
                "as in update(updates, state, params)."
            )
        inner_state, counter = state
        gradients = upcast_tree(updates, "updates")
        upcast_params = upcast_tree(params, "params")
        inner_state = _upcast_state(inner_state, lambda: inner.init(upcast_params))
        steps, inner_state = inner.update(
            gradients, inner_state, upcast_params, **extra_args
        )
        stream = NoiseStream.LAST_UPDATE
        noise = rounding.generate_rounding_noise(counter.rounding_index, stream)
        steps = cast_updates(_round_updates(steps, params, noise), updates, params)
        return steps, (inner_state, _increment_counter(counter))

    return optax.GradientTransformationExtraArgs(init, update)


def upcast_chain(
    transforms: Sequence[optax.GradientTransformation],
    get_count: Callable[[optax.OptState], jax.Array],
    *,
    rounds: bool,
) -> optax.GradientTransformationExtraArgs:
    """Chains `transforms` in at least float32, and calls `cast_updates` last.

    In half precision the learning rate would be rounded or would underflow, and a
    momentum sum could overflow before the learning rate scales it down.

    Args:
        transforms: The first must upcast the gradients. If they were upcast before it,
            XLA would store the float32 copies that enter a `cond`.
        get_count: Returns the number of updates so far from the chain's state. It
            selects the rounding noise.
        rounds: Whether the result is the final update, which is then rounded
            stochastically for 16-bit params.
    """
    chain = optax.chain(*transforms)

    def update(
        updates: PyTree, state: optax.OptState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, optax.OptState]:
        updates = check_tree(updates, "updates")
        if rounds and params is None and _has_low_precision_leaves(updates):
            raise ValueError(
                "params is None, but an optimizer with 16-bit gradients needs the "
                "current params to round their updates, as in "
                "update(updates, state, params)."
            )
        gradients, upcast_params = select_numeric_leaves((updates, params))
        upcast_params = jax.tree.map(upcast_to_float32, upcast_params)
        steps, new_state = chain.update(gradients, state, upcast_params, **extra_args)
        has_count = rounds and _has_low_precision_leaves(params)
        count = get_count(state) if has_count else None
        return finish_updates(steps, updates, params, count), new_state

    return optax.GradientTransformationExtraArgs(chain.init, update)


def finish_updates(
    steps: PyTree, gradients: PyTree, params: PyTree, count: jax.Array | None
) -> PyTree:
    """Converts `steps` to updates with the dtypes and the constants of `gradients`.

    Unless `count` is None, it selects the noise that rounds the steps of 16-bit params.
    """
    if count is not None and _has_low_precision_leaves(params):
        noise = rounding.generate_rounding_noise(count, NoiseStream.UPDATE)
        steps = _round_updates(steps, params, noise)
    steps = replace_leaves(gradients, flatten_by_path(steps))
    return cast_updates(steps, gradients, params)


def upcast_gradients(*, counts_updates: bool) -> optax.GradientTransformation:
    """The first transformation of an `upcast_chain` that has no moments.

    With `counts_updates`, it keeps the counter that rounding 16-bit params needs.
    """

    def init(params: PyTree) -> optax.OptState:
        if counts_updates and _has_low_precision_leaves(params):
            return _init_counter()
        return optax.EmptyState()

    def update(updates: PyTree, state: optax.OptState, params: PyTree = None) -> tuple:
        new_state = _increment_counter(state) if state else state
        return jax.tree.map(upcast_to_float32, updates), new_state

    return optax.GradientTransformation(init, update)


def select_numeric_leaves(tree: PyTree) -> PyTree:
    """Replaces the non-numeric leaves of `tree` by `None`, as in its gradient."""
    arrays = jax.tree.map(convert_to_array, tree)
    return jax.tree.map(lambda leaf: leaf if is_numeric(leaf) else None, arrays)


def _init_counter() -> StochasticRoundingState:
    return StochasticRoundingState(jnp.zeros((), jnp.int32))


def _increment_counter(state: StochasticRoundingState) -> StochasticRoundingState:
    return StochasticRoundingState(rounding.increment_noise_index(*state, True))


def _has_low_precision_leaves(tree: PyTree) -> bool:
    return any(map(is_low_precision, flatten_by_path(tree).values()))


def upcast_tree(tree: PyTree, name: str) -> PyTree:
    """Casts the 16-bit leaves of `tree`, the argument `name`, to float32."""

    def upcast_leaf(leaf: Any) -> Any:
        if not is_low_precision(leaf):
            return leaf
        if isinstance(leaf, jax.ShapeDtypeStruct):  # Optax's `init` accepts these too
            return leaf.update(dtype=jnp.float32)
        return upcast_to_float32(leaf)

    return paths.map_checked(upcast_leaf, tree, name)


def _upcast_state(state: optax.OptState, init: Callable[[], optax.OptState]) -> Any:
    """Casts each 16-bit leaf of `state` to its dtype in the result of `init`.

    A state that was saved without the wrapper has the params' dtype, and some restores
    keep that. Optax's schedule-free optimizer would then stall in it.
    """
    leaves = flatten_by_path(state)
    leaves = {path: leaf for path, leaf in leaves.items() if is_low_precision(leaf)}
    if not leaves:
        return state
    expected = flatten_by_path(jax.eval_shape(init))
    for path in leaves.keys() & expected.keys():
        leaves[path] = leaves[path].astype(expected[path].dtype)
    return replace_leaves(state, leaves)


def _round_updates(updates: PyTree, params: PyTree, noise: RoundingNoise) -> PyTree:
    """Returns updates that move each 16-bit param to a stochastically rounded sum."""
    floats = jax.tree.map(lambda x: x if is_inexact(x) else None, updates)
    steps, values = match_leaves(floats, params, "params", stored_name="updates")
    paths = [path for path, value in values.items() if is_low_precision(value)]
    rounded = {path: _round_update(steps[path], values[path], noise) for path in paths}
    return replace_leaves(updates, rounded)


@jax.jit
def _round_update(update: Any, param: jax.Array, noise: RoundingNoise) -> jax.Array:
    start, step = upcast_to_float32(param), upcast_to_float32(update)
    target = start + step
    distance = rounding.round_stochastically(param.dtype, target, noise) - start
    # For an infinite param, such as an attention mask, `distance` is inf - inf.
    return jnp.where(jnp.isfinite(target), distance, step)
