"""Adam's states, and the codecs that store its two moments in them."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax

from emaopt._averaging.registry import Fields, register_migration
from emaopt._core import validation, xla
from emaopt._core.arrays import abs_square
from emaopt._core.decay import check_or_mask_invalid
from emaopt._core.dtypes import upcast_to_float32
from emaopt._core.lerp import lerp
from emaopt._core.stochastic_rounding import RoundingNoise, generate_rounding_noise
from emaopt._core.storage import Storage
from emaopt._core.trees import paths
from emaopt._core.trees.leaves import is_numeric
from emaopt._core.trees.matching import match_leaves
from emaopt._core.trees.paths import Leaves, PyTree, replace_leaves
from emaopt._optimizers.moments import add_missing_weights, init_moment, update_moments
from emaopt._optimizers.packing import (
    MAX_GRADIENT,
    MAX_RATIO,
    MIN_EPS,
    pack_moments,
    unpack_moments,
)

# One scalar for the first moment, and one for the second.
type Pair = Sequence[Any]


class ScaleByAdamState(NamedTuple):
    """The state of `scale_by_adam`.

    Attributes:
        count: The number of updates so far.
        mu: The running mean of the gradient, initialized to zero.
        nu: The running mean of the squared gradient, initialized to zero.
        mu_weight: The total weight in `mu`; `1 − b1ᶜᵒᵘⁿᵗ` for a constant decay.
        nu_weight: The total weight in `nu`.
    """

    count: jax.Array  # type: ignore[assignment]
    mu: PyTree
    nu: PyTree
    mu_weight: jax.Array
    nu_weight: jax.Array


class PackedAdamState(NamedTuple):
    """The state of `scale_by_adam` with `state_dtype="8bit"`.

    Attributes:
        count: The number of updates so far.
        moments: A uint16 for each parameter, which holds both debiased moments.
        mu_weight: The total weight in the first moment.
        nu_weight: The total weight in the second moment.
    """

    count: jax.Array  # type: ignore[assignment]
    moments: PyTree
    mu_weight: jax.Array
    nu_weight: jax.Array


class AdamStep(NamedTuple):
    """The inputs of one Adam update that are the same for all leaves.

    Attributes:
        rates: `1 − b1` and `1 − b2`.
        weights: The total weights of the moments after this update.
        noise: The rounding noise of this update.
        eps_root: The term that is added to the second moment under the square root.
        max_ratio: An upper bound on `|m| / √v` for any gradients. It may be infinite.
        compute_direction: Computes a leaf's direction from its gradient, its debiased
            first moment m and `√(v + eps_root)`.
    """

    rates: Pair
    weights: Pair
    noise: RoundingNoise
    eps_root: validation.Scalar
    max_ratio: float
    compute_direction: Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


class MomentCodec(Protocol):
    """A storage format for Adam's two moments.

    Attributes:
        state_type: A named tuple of `count`, the moment fields and both total weights.
    """

    state_type: Any

    def check_eps(self, eps: Any, eps_root: Any) -> Any:
        """Returns `eps`, or rejects it if the format cannot resolve so small a `√v`."""

    def init(self, params: PyTree) -> list[PyTree]:
        """Returns the moment fields of the initial state."""

    def decode(self, fields: Fields, weights: Pair) -> tuple[Leaves, Leaves]:
        """Returns the biased first and second moments that `fields` stores."""

    def encode(self, mu: Leaves, nu: Leaves, weights: Pair, count: Any) -> Fields:
        """Returns the moment fields that store the biased moments `mu` and `nu`."""

    def update(self, gradients: PyTree, state: Any, step: AdamStep) -> tuple:
        """Returns the directions, followed by the updated moment fields.

        It decodes, accumulates and encodes in one method so that a codec can fuse them:
        the 8-bit step has no GPU instructions to spare for separate conversions. The
        directions come from the moments as they are stored, after rounding.
        """


class FloatCodec:
    """Stores each biased moment as an array of floats, such as float32 or bfloat16."""

    state_type = ScaleByAdamState

    def __init__(self, mu_dtype: Any = None, nu_dtype: Any = None) -> None:
        self._mu_storage, self._nu_storage = Storage(mu_dtype), Storage(nu_dtype)

    def check_eps(self, eps: Any, eps_root: Any) -> Any:
        return eps

    def init(self, params: PyTree) -> list[PyTree]:
        mu = init_moment(params, self._mu_storage)
        return [mu, init_moment(params, self._nu_storage, real=True)]

    def decode(self, fields: Fields, weights: Pair) -> tuple[Leaves, Leaves]:
        return fields["mu"], fields["nu"]

    def encode(self, mu: Leaves, nu: Leaves, weights: Pair, count: Any) -> Fields:
        return {"mu": mu, "nu": nu}  # `carry_over` casts them to the target's dtypes

    def update(self, gradients: PyTree, state: Any, step: AdamStep) -> tuple:
        mu_rate, nu_rate = step.rates
        mu_correction, nu_correction = (1 / weight for weight in step.weights)

        def accumulate(g: jax.Array, mu: jax.Array, nu: jax.Array) -> list[jax.Array]:
            return [lerp(mu, g, mu_rate), lerp(nu, abs_square(g), nu_rate)]

        def compute_direction(g: jax.Array, mu: jax.Array, nu: jax.Array) -> jax.Array:
            root = jnp.sqrt(nu * nu_correction + step.eps_root)
            return step.compute_direction(g, mu * mu_correction, root)

        old = state.mu, state.nu
        return update_moments(accumulate, compute_direction, gradients, old, step.noise)


class PackedCodec:
    """Stores both debiased moments in one uint16, in the format of `packing`."""

    state_type = PackedAdamState

    def check_eps(self, eps: Any, eps_root: Any) -> Any:
        xp = jnp if any(map(validation.is_traced, (eps, eps_root))) else np
        floor = xp.asarray(eps + eps_root**0.5)
        message = (
            'state_dtype="8bit" cannot store a second moment\'s root below 1.4e-14. '
            'Increase eps, or use state_dtype="bfloat16": eps + sqrt(eps_root) must be '
            "at least 1e-12"
        )
        return check_or_mask_invalid(eps, floor >= MIN_EPS, message, floor)

    def init(self, params: PyTree) -> list[PyTree]:
        for path, leaf in paths.flatten_by_path(params).items():
            if is_numeric(leaf) and jnp.iscomplexobj(leaf):
                raise TypeError(
                    'state_dtype="8bit" does not support the complex leaf '
                    f"{paths.format_path(path)}. Give that leaf a separate optimizer "
                    "with optax.partition."
                )
        return [init_moment(params, Storage(jnp.dtype(jnp.uint16)))]

    def decode(self, fields: Fields, weights: Pair) -> tuple[Leaves, Leaves]:
        mu_bias, nu_bias = map(_get_bias_factor, weights)
        mu, nu = {}, {}
        for path, codes in fields["moments"].items():
            mean, root = unpack_moments(codes)
            mu[path], nu[path] = mean * mu_bias, root * root * nu_bias
        return mu, nu

    def encode(self, mu: Leaves, nu: Leaves, weights: Pair, count: Any) -> Fields:
        mu_bias, nu_bias = map(_get_bias_factor, weights)
        noise, codes = generate_rounding_noise(count), {}
        for path in mu:
            m = upcast_to_float32(mu[path]) / mu_bias
            v = upcast_to_float32(nu[path]) / nu_bias
            # Scale moments beyond the range of the codes so that m / √v is unchanged.
            m *= jnp.minimum(MAX_GRADIENT / jnp.sqrt(v), 1)
            codes[path] = pack_moments(m, jnp.minimum(v, MAX_GRADIENT**2), noise)
        return {"moments": codes}

    def update(self, gradients: PyTree, state: Any, step: AdamStep) -> tuple:
        old, leaves = match_leaves(state.moments, gradients, "updates", optional=True)
        weights = state.mu_weight, state.nu_weight
        coefficients = [*map(_compute_coefficients, step.rates, weights, step.weights)]
        codes = _update_codes(leaves, old, coefficients, state.count)
        directions = {}
        for path, gradient in leaves.items():
            gradient, (mu, root) = _clip_gradient(gradient), unpack_moments(codes[path])
            if step.max_ratio > MAX_RATIO:
                mu += _compute_overflow(gradient, old[path], root, *coefficients[0])
            # XLA would not cancel the square against the root, which is slow on a CPU.
            if not isinstance(step.eps_root, int | float) or step.eps_root != 0:
                root = jnp.sqrt(root**2 + step.eps_root)
            directions[path] = step.compute_direction(gradient, mu, root)
        moments = replace_leaves(state.moments, codes)
        return replace_leaves(gradients, directions), moments


def make_codec(mu_dtype: Any, state_dtype: Any) -> MomentCodec:
    """Validates Adam's dtype arguments, and returns the codec that they select."""
    if not validation.is_8_bit_dtype(state_dtype):
        mu_dtype = validation.check_moment_dtype("mu_dtype", mu_dtype, state_dtype)
        return FloatCodec(mu_dtype, validation.check_state_dtype(state_dtype))
    if mu_dtype is not None:
        raise ValueError(
            f'mu_dtype must be None with state_dtype="8bit", got {mu_dtype!r}.'
        )
    return PackedCodec()


def get_codec(field_names: Collection[str]) -> MomentCodec:
    """Returns the codec of an existing state, which needs no dtype arguments."""
    return PackedCodec() if "moments" in field_names else FloatCodec()


def _convert_moments(source: Fields, target: Fields) -> Fields:
    """Re-encodes the moments of `source` if `target` has another codec."""
    fields = add_missing_weights(source, target)
    source_codec, target_codec = get_codec(source), get_codec(target)
    if source_codec.state_type is target_codec.state_type:
        return fields
    scalar_names = "count", "mu_weight", "nu_weight"
    count, *weights = (np.asarray(*fields[name].values()) for name in scalar_names)
    mu, nu = source_codec.decode(fields, weights)
    return fields | target_codec.encode(mu, nu, weights, count)


register_migration(
    ScaleByAdamState, PackedAdamState, optax.ScaleByAdamState, convert=_convert_moments
)


def _get_bias_factor(weight: jax.Array) -> jax.Array:
    """Returns biased / debiased moment. A `weight` of 0 is unknown, and counts as 1."""
    return jnp.where(weight == 0, 1, weight)


def _compute_coefficients(rate: Any, old_weight: Any, new_weight: Any) -> tuple:
    """Returns a and b of a debiased moment's update, `moment ← a·moment + b·value`.

    This is `lerp` with the debiasing multiplied in, in half the instructions. Packed
    moments cannot overflow, so they do not need its guard against infinity.
    """
    return (1 - rate) * _get_bias_factor(old_weight) / new_weight, rate / new_weight


@jax.jit
def _compute_overflow(
    gradient: jax.Array, old_codes: jax.Array, root: jax.Array, decay: Any, rate: Any
) -> jax.Array:
    """Returns the part of `gradient` that takes the first moment beyond `MAX_RATIO`.

    Momentum spreads a gradient over later steps with weights that sum to 1. Applying
    this part at once therefore preserves the sum of the directions.
    """
    mu = decay * unpack_moments(old_codes)[0] + rate * gradient
    excess = jnp.maximum(jnp.abs(mu) - MAX_RATIO * root, 0)
    # A scheduled b1 of 1 makes `rate` 0, and then the moment receives no gradient.
    overflow = jnp.where(rate > 0, jnp.minimum(excess / rate, jnp.abs(gradient)), 0)
    return jnp.copysign(overflow, mu)


# Jitted so that an eager `update` does not recompile the `cond` on each call.
@jax.jit
@jax.custom_jvp
def _update_codes(
    gradients: Leaves, codes: Leaves, coefficients: list[tuple], count: jax.Array
) -> Leaves:
    """Unpacks `codes`, accumulates `gradients` in the moments, and packs them again."""
    noise = generate_rounding_noise(count)
    (mu_decay, mu_rate), (nu_decay, nu_rate) = coefficients
    # Only the second moment has a code for NaN, which an invalid b1 must produce too.
    nu_rate = jnp.where(jnp.isnan(mu_rate), jnp.nan, nu_rate)
    scalars = mu_decay, mu_rate, nu_decay, nu_rate
    mu_decay, mu_rate, nu_decay, nu_rate = xla.materialize_scalars(scalars)

    def update_leaf(gradient: jax.Array, codes: jax.Array) -> jax.Array:
        gradient, (mu, root) = _clip_gradient(gradient), unpack_moments(codes)
        mu = mu_decay * mu + mu_rate * gradient
        return pack_moments(mu, nu_decay * root**2 + nu_rate * gradient**2, noise)

    # Outside a `cond`, the CPU would pack each leaf again in the loop of its params.
    return xla.replace_if_on_cpu(
        count >= 0, lambda: jax.tree.map(update_leaf, gradients, codes), codes
    )[0]


@_update_codes.__wrapped__.defjvp  # type: ignore[attr-defined]
def _reject_differentiation(*_: Any) -> NoReturn:
    raise TypeError(
        'Moments with state_dtype="8bit" have no derivative. To differentiate through '
        'training steps, use state_dtype="bfloat16" or None.'
    )


@jax.jit
def _clip_gradient(gradient: jax.Array) -> jax.Array:
    """Clips `gradient` to the range of the codes. Infinity becomes NaN, as in Optax."""

    def clip_array(array: jax.Array) -> jax.Array:
        return jnp.clip(array, -MAX_GRADIENT, MAX_GRADIENT) + xla.NEGATIVE_ZERO * array

    return xla.apply_and_upcast(clip_array, gradient)
