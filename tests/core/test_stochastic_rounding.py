"""Rounding noise is uniform, and does not alias with a periodic input."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import emaopt
from emaopt._core.stochastic_rounding import generate_rounding_noise

STEP_COUNT, DECAY = 30_000, 0.9999
SCALES = np.linspace(1, 1.4, 200, dtype=np.float32)


@pytest.mark.parametrize("start", [0, 2**10, 2**29])
def test_each_aligned_block_of_noise_is_stratified(start):
    gain, bits = generate_rounding_noise(start + np.arange(2**10))
    assert sorted(np.asarray(bits) >> 22) == list(range(2**10))
    assert np.abs(np.sort(0.5 / gain) - np.arange(1, 2**10 + 1) / 2**10).max() < 2**-10
    assert abs(np.corrcoef(0.5 / gain, np.asarray(bits, float))[0, 1]) < 0.1


@jax.jit
def compute_bfloat16_average(signal, scales):
    tx = emaopt.ema(DECAY, state_dtype="bfloat16")
    state, _ = jax.lax.scan(
        lambda state, sample: (tx.update(None, state, sample * scales)[1], None),
        tx.init(scales),
        signal[:-1],
    )
    return emaopt.averaged_params(state, signal[-1] * scales)


def assert_sinusoid_average_is_accurate(period, phase, scales):
    signal = 1 + 0.05 * np.sin(2 * np.pi * np.arange(STEP_COUNT + 1) / period + phase)
    expected = emaopt.profiles.ema(DECAY).weights(STEP_COUNT) @ signal * scales
    actual = compute_bfloat16_average(np.float32(signal), scales)
    relative_errors = np.asarray(actual) / expected - 1
    assert abs(relative_errors.mean()) < 0.003, period
    assert np.sqrt(np.mean(relative_errors**2)) < 0.015, period


@pytest.mark.parametrize(
    "scales", [SCALES, np.ones_like(SCALES)], ids=["distinct", "equal"]
)
def test_bfloat16_average_is_unbiased_for_integer_periods_up_to_150(scales):
    for period in range(2, 151):
        assert_sinusoid_average_is_accurate(period, 1.0, scales)


@given(st.floats(2, 150), st.floats(0, 2 * np.pi), st.floats(-20, 20))
@example(55, 0, 0)
def test_bfloat16_average_is_unbiased_for_any_period_phase_and_scale(
    period, phase, exponent
):
    assert_sinusoid_average_is_accurate(period, phase, SCALES * np.float32(2**exponent))


@pytest.mark.parametrize(("period", "b2"), [(5, 0.999), (8, 0.9999)])
def test_adam_second_moment_is_unbiased_for_a_periodic_sparse_gradient(period, b2):
    def compute_second_moment(tx):
        def update_state(step, state):
            return tx.update(SCALES * (step % period == 0), state)[1]

        state = jax.lax.fori_loop(0, STEP_COUNT, update_state, tx.init(SCALES))
        return np.asarray(state.nu, float)

    actual = compute_second_moment(emaopt.scale_by_adam(b2=b2, state_dtype="bfloat16"))

    expected = compute_second_moment(optax.scale_by_adam(b2=b2))
    assert abs(np.mean(actual / expected) - 1) < 0.02
    # One bfloat16 in 128 is a power of two, and stalled entries accumulate there.
    assert np.mean(np.log2(actual) % 1 == 0) < 0.05


def test_float32_state_of_float64_params_does_not_stall(x64):
    tx = emaopt.ema(0.99999, init="initial_params", state_dtype="float32")
    _, state = tx.update(None, tx.init(jnp.ones(())), jnp.ones(()))
    params = jnp.asarray(1.005)
    state = jax.lax.fori_loop(
        1, 10**6, lambda _, s: tx.update(None, s, params)[1], state
    )
    assert abs(emaopt.averaged_params(state, params) - 1.005) < 1e-6
