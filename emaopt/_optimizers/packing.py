"""Packs Adam's two moments into one uint16 per element, with no block scale.

The upper 10 bits hold the root of the second moment. The lower 6 hold the first moment
as a ratio to that root, which Adam keeps small. These bits are a stored format, which
docs/numerics.md describes.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from emaopt._core import stochastic_rounding
from emaopt._core.stochastic_rounding import RoundingNoise, rehash_noise

MAX_GRADIENT = 199_680.0  # 2e5 in bfloat16, and a few codes below the largest
MAX_RATIO = 13.75  # the largest |m| / √v that a code holds
# Just below 1e-12. From here on, `_MIN_ROOT` changes `√v + eps` by at most 1/64.
MIN_EPS = 2.0**-40

_MIN_ROOT, _NAN_CODE = np.float32(2.0**-46), 1023
# Added to the ratio, it spaces the floats evenly near zero.
_RATIO_OFFSET = np.float32(0.25)
# Above `_KNEE_CODE` the spacing doubles, to cover the large ratios that follow a long
# sequence of zero gradients.
_KNEE_CODE, _MAX_RATIO_CODE = 16, 31
# How many of float32's 23 mantissa bits each code drops.
_ROOT_SHIFT, _RATIO_SHIFT = 19, 20
_KNEE_BITS = _RATIO_OFFSET.view(np.uint32) + (_KNEE_CODE << _RATIO_SHIFT)


@jax.jit
def pack_moments(mu: jax.Array, nu: jax.Array, noise: RoundingNoise) -> jax.Array:
    """Packs the debiased moments of gradients that were at most `MAX_GRADIENT`."""
    root = jnp.sqrt(jnp.maximum(nu.astype(jnp.float32), _MIN_ROOT**2))
    fractions = stochastic_rounding.generate_element_noise(root.shape, noise)
    root_code = _round_to_code(_get_bits(root), _MIN_ROOT, _ROOT_SHIFT, fractions)
    root_code = jnp.minimum(root_code, _NAN_CODE)

    # Divide by the stored root, so that its rounding error does not affect `mu`. The
    # sign comes from `mu`, since XLA would store a quotient that is used twice.
    mu = mu.astype(jnp.float32)
    ratio = jnp.abs(mu) / _decode_float(root_code, _MIN_ROOT, _ROOT_SHIFT)
    bits = _get_bits(ratio + _RATIO_OFFSET)
    bits = jnp.minimum(bits, (bits >> 1) + (_KNEE_BITS >> 1))
    # Evenly spaced fractions would shorten the few steps in which a ratio decays to 0.
    code = _round_to_code(bits, _RATIO_OFFSET, _RATIO_SHIFT, rehash_noise(fractions))
    ratio_code = jnp.minimum(code, _MAX_RATIO_CODE)
    return (root_code << 6 | _get_bits(mu) >> 31 << 5 | ratio_code).astype(jnp.uint16)


@jax.jit
def unpack_moments(codes: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the first moment and the square root of the second, in float32."""
    codes = codes.astype(jnp.uint32)
    is_nan = codes >> 6 == _NAN_CODE
    root = jnp.where(is_nan, jnp.nan, _decode_float(codes >> 6, _MIN_ROOT, _ROOT_SHIFT))
    ratio_code = codes & _MAX_RATIO_CODE
    ratio_code += jnp.maximum(ratio_code, _KNEE_CODE) - _KNEE_CODE
    magnitude = _decode_float(ratio_code, _RATIO_OFFSET, _RATIO_SHIFT) - _RATIO_OFFSET
    ratio_bits = _get_bits(magnitude) | codes >> 5 << 31
    return lax.bitcast_convert_type(ratio_bits, jnp.float32) * root, root


def _round_to_code(
    bits: jax.Array, base: np.float32, shift: int, fractions: jax.Array
) -> jax.Array:
    """Rounds off the low `shift` of `bits` stochastically. `base` gets the code 0."""
    # In this order, a GPU does each shift and the addition after it in one instruction.
    upper_bits = (bits + (fractions >> 32 - shift)) >> shift
    return upper_bits - (base.view(np.uint32) >> shift)


def _decode_float(code: jax.Array, base: np.float32, shift: int) -> jax.Array:
    """Inverts `_round_to_code`, and returns a float32."""
    return lax.bitcast_convert_type((code << shift) + base.view(np.uint32), jnp.float32)


def _get_bits(array: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(array, jnp.uint32)
