"""The bit layout of 8-bit Adam's moments, which is a stored format."""

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np

from emaopt._core.stochastic_rounding import generate_rounding_noise
from emaopt._optimizers.packing import MAX_GRADIENT, pack_moments, unpack_moments

CODES = np.arange(2**16, dtype=np.uint16)


def pack_at_step(mu, nu, count=0):
    return pack_moments(mu, nu, generate_rounding_noise(count))


def test_every_code_decodes_to_the_documented_value():
    code = CODES.astype(int)
    root_code, sign, ratio_code = code >> 6, (-1.0) ** (code >> 5 & 1), code & 31
    root = 2.0 ** (root_code // 16 - 46) * (1 + root_code % 16 / 16)
    root = np.where(root_code == 1023, np.nan, root)
    k = np.where(ratio_code <= 16, ratio_code, 2 * ratio_code - 16)
    ratio = sign * (2.0 ** (k // 8) * (1 + k % 8 / 8) - 1) / 4
    np.testing.assert_array_equal(unpack_moments(CODES), (ratio * root, root))


def test_repacking_an_unpacked_code_is_lossless():
    codes = CODES[: 1023 << 6]
    mu, root = unpack_moments(codes)
    for count in range(5):
        np.testing.assert_array_equal(pack_at_step(mu, root**2, count), codes)


@hypothesis.given(st.floats(-40, 17), st.floats(-12, 12))
@hypothesis.example(0, 3e-6)
def test_rounding_is_unbiased_over_steps(exponent, ratio):
    root = jnp.float32(2.0**exponent)
    round_trip = jax.vmap(
        lambda n: unpack_moments(pack_at_step(ratio * root, root**2, n))
    )
    mu, roots = np.float64(round_trip(jnp.arange(4_096)))
    np.testing.assert_allclose(roots.mean(), root, rtol=1e-4)
    # The ratio's roundings are independent, so four standard errors bound their mean.
    # If no sample of a tiny ratio rounds up to 1/32, use the true standard deviation.
    standard_error = (mu.std() / root if mu.any() else np.sqrt(abs(ratio) / 32)) / 64
    np.testing.assert_allclose(mu.mean() / root, ratio, atol=4 * standard_error + 1e-6)


def test_out_of_range_values_saturate_and_nan_propagates():
    mu = jnp.array([0.0, 1e-20, -1e3, MAX_GRADIENT, jnp.nan, 1.0])
    nu = jnp.array([0.0, -1e-9, 1.0, MAX_GRADIENT**2, jnp.nan, -jnp.nan])
    mu, root = unpack_moments(pack_at_step(mu, nu))
    assert root[:3].tolist() == [2.0**-46, 2.0**-46, 1]
    assert mu[:3].tolist() == [0, 0, -13.75]
    np.testing.assert_allclose([mu[3], root[3]], MAX_GRADIENT, rtol=0.15)
    assert jnp.isnan(jnp.array([mu[4:], root[4:]])).all()
