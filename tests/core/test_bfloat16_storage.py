"""`state_dtype="bfloat16"` halves the state's memory, and no mean stalls."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from loops import make_step

import emaopt


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("every", [1, 8])
@pytest.mark.cpu_only
def test_compiled_step_uses_six_bytes_of_state_per_param(dtype, every):
    tx = optax.chain(
        emaopt.adam(0.1, state_dtype="bfloat16"),
        emaopt.ema(0.999, every=every, state_dtype="bfloat16"),
    )
    with jax.default_device(jax.devices("cpu")[0]):
        params = [jnp.ones((256, 256), dtype) for _ in range(4)]
        step = jax.jit(make_step(tx), donate_argnums=(0, 1))
        memory = step.lower(params, tx.init(params), params).compile().memory_analysis()
    peak_bytes = (
        memory.argument_size_in_bytes
        + memory.output_size_in_bytes
        - memory.alias_size_in_bytes
        + memory.temp_size_in_bytes
    )
    param_and_gradient_bytes = 2 * dtype.dtype.itemsize
    assert 6 <= peak_bytes / (4 * 256**2) - param_and_gradient_bytes < 6.01


def test_slow_average_tracks_a_random_walk():
    decay = 0.9999
    tx = emaopt.ema(decay, state_dtype="bfloat16")
    noise = np.random.default_rng(0).standard_normal((30_001, 500), np.float32)
    thetas = 0.05 * noise[0] + 3e-4 * noise.cumsum(axis=0)

    state, _ = jax.lax.scan(
        lambda state, x: (tx.update(x, state, x)[1], None),
        tx.init(thetas[0]),
        thetas[:-1],
    )

    expected = emaopt.profiles.ema(decay).weights(30_000) @ thetas
    error = emaopt.averaged_params(state, thetas[-1]) - expected
    assert np.linalg.norm(error) < 0.15 * np.linalg.norm(thetas[-1] - expected)


def test_adam_second_moment_tracks_a_tenfold_change_in_gradient_scale():
    scales = np.repeat([1, 10, 1], [3_000, 3_000, 8_000]).astype(np.float32)
    noise = np.random.default_rng(0).standard_normal((len(scales), 200), np.float32)

    def compute_second_moments(state_dtype):
        tx = emaopt.scale_by_adam(state_dtype=state_dtype)

        def update_state(state, gradient):
            state = tx.update(gradient, state)[1]
            return state, state.nu.astype(jnp.float32)

        return jax.lax.scan(update_state, tx.init(noise[0]), scales[:, None] * noise)[1]

    actual = compute_second_moments("bfloat16")

    relative_errors = abs(actual / compute_second_moments(None) - 1)
    assert relative_errors.mean() < 0.05
    assert relative_errors[-1].mean() < 0.05


@pytest.mark.parametrize("bits", [0x7FC00000, 0x7FFFFFFF, 0xFFFFFFFF])
def test_rounding_preserves_nan_of_any_payload(bits):
    nans, zeros = np.full(64, bits, np.uint32).view(np.float32), jnp.zeros(64)
    tx = emaopt.scale_by_momentum(0.0, state_dtype="bfloat16")
    assert jnp.isnan(tx.update(nans, tx.init(zeros))[1].mu).all()

    average = emaopt.running_average(0.9, state_dtype="bfloat16")
    assert jnp.isnan(average.update(average.init(zeros), nans).running_mean).all()

    tx, params = (
        emaopt.stochastic_rounding(optax.identity()),
        jnp.ones(64, jnp.bfloat16),
    )
    assert jnp.isnan(tx.update(nans, tx.init(params), params)[0]).all()


@pytest.mark.parametrize(
    ("tx", "field", "expected"),
    [
        (emaopt.sgd(1.0, 0.999, state_dtype="bfloat16"), "trace", 1_000),
        (emaopt.momentum(1.0, 0.999, state_dtype="bfloat16"), "mu", 1),
        (emaopt.rmsprop(1.0, 0.999, state_dtype="bfloat16"), "nu", 1),
    ],
)
def test_optimizer_moment_converges_for_a_constant_gradient(tx, field, expected):
    ones = jnp.ones(100)

    state = jax.lax.fori_loop(
        0, 10**4, lambda _, s: tx.update(ones, s)[1], tx.init(ones)
    )

    moment = np.asarray(optax.tree.get(state, field), float)
    np.testing.assert_allclose(moment.mean(), expected, rtol=0.01)
