"""Stochastic rounding, which is unbiased, so that small increments are not lost.

Rounding noise selects one of the two floats adjacent to an exact result, with
probabilities that make the expected error zero. The noise is a function of a counter,
so it needs no PRNG key and no second buffer.

The noise is a shuffled, Owen-scrambled van der Corput sequence (Burley, "Practical
Hash-based Owen Scrambling", 2020). As with evenly spaced numbers, its errors cancel
faster than random ones. Unlike those, it has no period that an input could alias with.
"""

import enum
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from emaopt._core import xla

# Laine and Karras's multipliers. They are even, so a bit never changes a lower one.
_MULTIPLIERS = np.array([0x6C50B47C, 0xB82F1E52, 0xC7AFE638, 0x8D22F6E6], np.uint32)
# The fractional parts of √2, √3, √5 and √7. Any four unrelated numbers would work.
_SEEDS = np.array([0x6A09E667, 0xBB67AE85, 0x3C6EF372, 0xA54FF53A], np.uint32)
GOLDEN_RATIO = np.uint32(0x9E3779B9)  # 2³²/φ, whose multiples are equidistributed


class RoundingNoise(NamedTuple):
    """The two scalars that determine all stochastic rounding in one step.

    Attributes:
        gain: `1 / 2u`, with u uniform in (0, 1]. It is for `add_stochastically` and
            `multiply_stochastically`.
        bits: A uniform uint32, for `round_stochastically`.
    """

    gain: jax.Array
    bits: jax.Array


class NoiseStream(enum.IntEnum):
    """Independent noise sequences, for roundings that are chained within one step."""

    STATE, UPDATE, LAST_UPDATE, OFFSET = range(4)


@functools.partial(jax.jit, static_argnums=1)
def generate_rounding_noise(
    count: ArrayLike, stream: NoiseStream = NoiseStream.STATE
) -> RoundingNoise:
    """Returns the noise at index `count` of `stream`."""
    count = jnp.asarray(count).astype(jnp.uint32)
    seeds = _SEEDS * np.uint32(2 * stream + 1)
    uniform = (_sample_sequence(count, *seeds[:2]).astype(jnp.float32) + 1) * 2.0**-32
    gain, bits = 0.5 / uniform, _sample_sequence(count, *seeds[2:])
    return RoundingNoise(gain, xla.prevent_duplication(bits))


def generate_element_noise(shape: tuple[int, ...], noise: RoundingNoise) -> jax.Array:
    """Returns a uniform uint32 per element, so that their errors differ in sign."""
    return noise.bits + xla.compute_flat_index(shape) * GOLDEN_RATIO


def rehash_noise(element_noise: jax.Array) -> jax.Array:
    """Derives pseudorandom uint32s from `element_noise`, with one multiplication."""
    return element_noise * GOLDEN_RATIO  # high bits depend on the random low bits


def increment_noise_index(index: jax.Array, condition: ArrayLike) -> jax.Array:
    """Increments `index`, a count for `generate_rounding_noise`, if `condition`.

    It wraps instead of saturating, because constant noise would bias the rounding.
    """
    return jnp.where(condition, (index + 1) % 2**30, index)


def add_stochastically(
    total: jax.Array, increment: jax.Array, noise: RoundingNoise | None
) -> jax.Array:
    """Returns `total + increment`, rounded to nearest if `noise` is None.

    The farther float must be selected when the rounding error exceeds the fraction u of
    the spacing to it. That is exactly when adding `error / 2u` rounds to it, also at
    powers of two, where the spacings on the two sides differ.
    """
    nearest = total + increment
    if noise is None:
        return nearest
    correction = (increment - (nearest - total)) * noise.gain.astype(total.dtype)
    # The bounds are 0.6 to 1.2 ulps, so the sum moves by at most one float.
    upper_bound = jnp.abs(nearest) * (0.6 * float(jnp.finfo(total.dtype).eps))
    lower_bound = -upper_bound
    correction = xla.select(correction < upper_bound, correction, upper_bound)
    correction = xla.select(correction > lower_bound, correction, lower_bound)
    return nearest + lax.stop_gradient(correction)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def multiply_stochastically(
    dtype: np.dtype, weight: jax.Array, delta: jax.Array, noise: RoundingNoise
) -> jax.Array:
    """Returns `weight * delta` in expectation, to add to a mean in the 16-bit `dtype`.

    A float32 sum would lose a tiny increment before `round_stochastically` gets it. So
    a tiny `weight` is rounded stochastically, to 0 or to the weight at which a `delta`
    of 1 ulp of `dtype` moves the sum by 4 float32 ulps. Unlike `add_stochastically`,
    that needs only scalar operations.
    """
    min_weight = 4 * float(jnp.finfo(jnp.float32).eps) / float(jnp.finfo(dtype).eps)
    is_sampled = 2 * noise.gain * weight >= min_weight
    return jnp.where(is_sampled, jnp.maximum(weight, min_weight), 0) * delta


@multiply_stochastically.defjvp
def _compute_multiply_jvp(dtype: np.dtype, primals: tuple, tangents: tuple) -> tuple:
    _, exact_tangent = jax.jvp(jnp.multiply, primals[:2], tangents[:2])
    return multiply_stochastically(dtype, *primals), exact_tangent


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def round_stochastically(
    dtype: np.dtype, array: jax.Array, noise: RoundingNoise
) -> jax.Array:
    """Rounds `array` to a float32 that the 16-bit `dtype` represents exactly.

    It adds a fraction of an ulp to the bits, and truncates. The carry can turn a NaN
    into a number, so callers discard the result where `array` is NaN. Most do that in a
    `select` that they need anyway.
    """
    array, info = array.astype(jnp.float32), jnp.finfo(dtype)
    # The shift puts the noise just below the last mantissa bit of `dtype`.
    ulp_fraction = generate_element_noise(array.shape, noise) >> 9 + info.nmant

    def round_normal_floats(array: jax.Array) -> jax.Array:
        bits = lax.bitcast_convert_type(array, jnp.uint32)
        return xla.truncate_mantissa(bits + ulp_fraction, dtype)

    if info.nexp == jnp.finfo(jnp.float32).nexp:
        return round_normal_floats(array)
    # Subnormal floats have the same spacing as the smallest normal ones.
    min_normal = float(info.smallest_normal)
    offset = jnp.where(jnp.abs(array) < min_normal, jnp.copysign(min_normal, array), 0)
    return round_normal_floats(array + offset) - offset


@round_stochastically.defjvp
def _compute_round_jvp(dtype: np.dtype, primals: tuple, tangents: tuple) -> tuple:
    return round_stochastically(dtype, *primals), tangents[0].astype(jnp.float32)


def hash_uint32(x: jax.Array) -> jax.Array:
    """Hashes the uint32 array `x` bijectively."""
    return _sample_sequence(x, *_SEEDS[:2])


def _sample_sequence(index: jax.Array, shuffle_seed: int, owen_seed: int) -> jax.Array:
    """Returns the element at `index` of the noise sequence, as a uint32.

    A van der Corput number is its index with the bits reversed. Owen scrambling flips
    each bit by a hash of the higher ones. The same operation shuffles the index.
    """
    index = _reverse_bits(_scramble_bits(_reverse_bits(index), shuffle_seed))
    return _reverse_bits(_scramble_bits(index, owen_seed))


def _scramble_bits(x: jax.Array, seed: int) -> jax.Array:
    """Flips each bit of `x` by a hash of `seed` and the lower bits."""
    x += seed
    for multiplier in _MULTIPLIERS:
        x ^= x * multiplier
    return x


def _reverse_bits(x: jax.Array) -> jax.Array:
    for width in (1, 2, 4, 8):
        mask = np.uint32(0xFFFFFFFF // (2**width + 1))  # every other group of bits
        x = (x >> width) & mask | (x & mask) << width
    return x >> 16 | x << 16
