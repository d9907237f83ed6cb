"""Rounding and non-finite values, in the lerp and in the averages that use it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from loops import average_constant_params, compute_averages, make_step
from numpy.testing import assert_allclose, assert_array_equal

import emaopt
from emaopt._core.stochastic_rounding import generate_rounding_noise
from emaopt._core.storage import update_stored_mean

AVERAGES = {
    "ema": emaopt.ema(0.9),
    "every": emaopt.ema(0.9, init="first_update", every=3),
    "polyak": emaopt.polyak(),
    "swa": emaopt.swa(period=2),
    "power": emaopt.power_ema(),
}
compute_averages_jitted = jax.jit(compute_averages, static_argnums=0)
FLOATS = st.floats(-(2.0**100), 2.0**100, width=32).map(
    lambda x: x if abs(x) > 1e-25 else 0.0  # XLA flushes subnormal differences
)


def test_bfloat16_params_move_the_average():
    tx = emaopt.ema(0.9999, init="initial_params")
    result = average_constant_params(tx, jnp.bfloat16(1), jnp.bfloat16(2), 10**4)
    assert_allclose(result, 2 - 0.9999**10**4, atol=1e-4)


def test_constant_bfloat16_params_average_exactly():
    tx = emaopt.ema(0.9999)
    result = average_constant_params(tx, jnp.bfloat16(1), jnp.bfloat16(1), 10**4)
    assert result == 1


@pytest.mark.parametrize("target", [1.005, 1.0005, 0.9995, 0.995])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.cpu_only
def test_float32_state_does_not_stall(target, sign):
    tx = emaopt.ema(0.99999, init="initial_params")
    initial, final = jnp.float32(sign), jnp.float32(sign * target)
    result = average_constant_params(tx, initial, final, 10**6)
    assert_allclose(result, sign * target, atol=1e-6, rtol=0)


@pytest.mark.parametrize("target", [1.2, 0.8, -1.2])
def test_bfloat16_state_does_not_stall(target):
    tx = emaopt.ema(0.9999, init="initial_params", state_dtype="bfloat16")
    initial, final = jnp.float32(np.sign(target)), jnp.float32(target)
    result = average_constant_params(tx, initial, final, 10**5)
    assert_allclose(result, target, rtol=2**-8)


@pytest.mark.cpu_only
def test_polyak_mean_of_a_slow_ramp_is_accurate():
    thetas = np.linspace(1, 1.02, 2 * 10**6 + 1, dtype=np.float32)
    tx = emaopt.polyak()
    # Not `compute_averages`: in jaxlib 0.11.1, a scan's outputs take quadratic time.
    state, _ = jax.lax.scan(
        lambda state, x: (tx.update(x, state, x)[1], None),
        tx.init(thetas[0]),
        thetas[:-1],
    )
    assert_allclose(emaopt.averaged_params(state, thetas[-1]), 1.01, atol=1e-5, rtol=0)


def test_updates_lost_to_rounding_are_not_averaged():
    tx = optax.chain(optax.sgd(1.0), emaopt.ema(0.9))
    params = jnp.bfloat16(1)
    state, step = tx.init(params), jax.jit(make_step(tx))
    for _ in range(20):
        params, state = step(params, state, jnp.bfloat16(-0.003))
    assert emaopt.averaged_params(state, params, dtype=jnp.float32) == 1


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("mean", [1.0, 1.5, -2.0, 1.9921875])
@pytest.mark.parametrize("ulps", [0.01, 0.3, 0.7, 2.4, -0.01, -0.3, -0.7, -2.4])
def test_stochastically_rounded_increments_are_unbiased(dtype, mean, ulps):
    weight = 2 * abs(ulps) * float(jnp.finfo(dtype).eps)
    value = mean + np.sign(ulps) / 2
    noises = generate_rounding_noise(jnp.arange(100_000))

    results = jax.vmap(
        lambda noise: update_stored_mean(dtype(mean), dtype(value), weight, noise)
    )(noises)

    expected = weight * (float(dtype(value)) - mean)
    assert_allclose(np.mean(np.asarray(results, float) - mean), expected, rtol=0.01)


@given(FLOATS, FLOATS, st.floats(0, 1, width=32), st.integers(0, 2**30))
def test_lerp_result_is_between_the_mean_and_the_value(mean, value, weight, count):
    noise = generate_rounding_noise(count)
    result = update_stored_mean(jnp.float32(mean), value, weight, noise)
    assert min(mean, value) <= float(result) <= max(mean, value)


@pytest.mark.parametrize("name", AVERAGES)
@given(thetas=arrays(np.float32, 12, elements=FLOATS))
def test_average_stays_within_the_range_of_its_inputs(name, thetas):
    result = compute_averages_jitted(AVERAGES[name], thetas)
    assert (result >= np.minimum.accumulate(thetas[1:])).all()
    assert (result <= np.maximum.accumulate(thetas[1:])).all()


@pytest.mark.parametrize(
    "tx", [*AVERAGES.values(), emaopt.ema(0.9, state_dtype="bfloat16")]
)
@given(constant=FLOATS)
def test_average_of_a_constant_is_exact(tx, constant):
    thetas = np.full(50, constant, np.float32)
    assert_array_equal(compute_averages_jitted(tx, thetas), thetas[1:])


@pytest.mark.parametrize("name", AVERAGES)
@pytest.mark.parametrize("non_finite", [np.nan, np.inf, -np.inf])
def test_non_finite_params_affect_only_their_own_step(name, non_finite):
    thetas = np.full((12, 6), 5, np.float32)
    np.fill_diagonal(thetas, non_finite)  # column k at step k, from k = 0
    assert_array_equal(compute_averages(AVERAGES[name], thetas), thetas[1:])


def test_rolling_back_after_divergence_recovers_the_average():
    thetas = np.array([0, 1, 2, 3, np.nan, np.nan, 2], np.float32)
    assert compute_averages(emaopt.polyak(), thetas)[-1] == 2


def test_average_of_constant_minus_infinity_is_minus_infinity():
    thetas = np.full(5, -np.inf, np.float32)
    assert_array_equal(compute_averages(emaopt.ema(0.9), thetas), thetas[1:])


def test_complex_leaves_are_averaged_as_complex():
    thetas = np.arange(5, dtype=np.complex64) * (1 - 2j)
    result = compute_averages(emaopt.polyak(), thetas)
    assert result.dtype == jnp.complex64
    assert_allclose(result[-1], 2.5 - 5j, rtol=1e-6)


@pytest.mark.parametrize("state_dtype", [None, "bfloat16"])
def test_rounding_does_not_affect_derivatives(state_dtype):
    tx = emaopt.ema(0.75, state_dtype=state_dtype)
    thetas = jnp.linspace(1, 1.001, 6)

    gradient = jax.grad(lambda x: compute_averages(tx, x)[-1])(thetas)

    tolerance = 2**-6 if state_dtype else 1e-6
    assert_allclose(gradient, emaopt.profiles.ema(0.75).weights(5), rtol=tolerance)


def test_derivative_is_correct_after_a_skipped_nan():
    thetas = [0, 1, 2, np.nan, 4, 5]

    def compute_reference(decay):
        mean = 0.0
        for k, theta in enumerate(thetas[1:], 1):
            if np.isfinite(theta):
                mean += (1 - decay) / (1 - decay**k) * (theta - mean)
        return mean

    def compute_final_average(decay):
        return compute_averages(emaopt.ema(decay), np.float32(thetas))[-1]

    derivative = jax.grad(compute_final_average)(0.9)

    expected = (compute_reference(0.9 + 1e-6) - compute_reference(0.9 - 1e-6)) / 2e-6
    assert_allclose(derivative, expected, rtol=1e-4)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("value", [1.03125, 0.96875])
def test_16_bit_mean_accumulates_increments_below_float32_precision(dtype, value):
    weight, means = 5e-7, jnp.ones(2**12, dtype)
    assert np.float32(1) + np.float32(weight * (value - 1)) == 1

    def compute_increment(count):
        values, noise = jnp.full_like(means, value), generate_rounding_noise(count)
        result = update_stored_mean(means, values, weight, noise)
        return jnp.mean(result.astype(jnp.float32) - 1)

    increments = jax.lax.map(compute_increment, jnp.arange(2**18), batch_size=64)

    assert_allclose(np.mean(increments, dtype=float), weight * (value - 1), rtol=0.05)


def test_tiny_weight_has_exact_derivatives_in_16_bits():
    def update_mean(value, weight):
        mean, noise = jnp.bfloat16(1), generate_rounding_noise(0)
        return update_stored_mean(mean, value, weight, noise).astype("float32")

    gradients = jax.grad(update_mean, argnums=(0, 1))(3.0, 1e-6)

    assert_allclose(gradients, (1e-6, 2), rtol=1e-6)
