"""`switch_to_average` periodically sets the params to their average."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from loops import count_temporary_copies, make_step
from numpy.testing import assert_allclose, assert_array_equal

import emaopt


def run_training(tx, params, gradients):
    """Returns the params and the averaged params after each step."""

    def run_step(carry, gradient):
        params, state = make_step(tx)(*carry, gradient)
        return (params, state), (params, emaopt.averaged_params(state, params))

    return jax.lax.scan(run_step, (params, tx.init(params)), gradients)[1]


def make_switched_sgd(average, period):
    return emaopt.switch_to_average(optax.chain(optax.sgd(1.0), average), period)


def test_swa_switches_to_the_mean_of_its_samples():
    tx = make_switched_sgd(emaopt.swa(period=5), 10)
    params, averages = run_training(tx, 0.0, -jnp.ones(11))
    assert params[8:].tolist() == [9, 7.5, 8.5]
    assert averages[9] == 7.5


def test_params_and_average_match_a_float64_reference():
    gradients = np.random.default_rng(0).normal(size=200).astype(np.float32)
    param, mean, expected = 0.0, 0.0, []
    for k, gradient in enumerate(gradients.tolist(), 1):
        param -= gradient
        mean = 0.9 * mean + 0.1 * param
        param = mean if k % 7 == 0 else param
        expected.append((param, mean))

    tx = make_switched_sgd(emaopt.ema(0.9, init="initial_params"), 7)
    result = run_training(tx, 0.0, gradients)
    assert_allclose(np.transpose(result), expected, atol=2e-5)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("every", [1, 3])
def test_params_equal_the_average_after_a_switch(dtype, every):
    gradients = jnp.asarray(np.random.default_rng(0).normal(size=(20, 500)), dtype)
    tx = make_switched_sgd(emaopt.ema(0.9, every=every), 5)
    params, averages = run_training(tx, jnp.zeros(500, dtype), gradients)
    assert_array_equal(params[4::5], averages[4::5])
    assert (params[3] != averages[3]).mean() > 0.9


def test_float32_params_switch_exactly_with_float16_updates():
    tx = make_switched_sgd(emaopt.polyak(), 3)
    params, _ = run_training(tx, jnp.zeros(()), -jnp.array([1, 1, 2], jnp.float16))
    assert_allclose(params[-1], 7 / 3, rtol=1e-6)


def test_leaves_masked_out_of_the_average_are_not_switched():
    tx = make_switched_sgd(optax.masked(emaopt.polyak(), [True, False]), 4)
    (averaged, masked_out), _ = run_training(tx, [0.0, 0.0], [-jnp.ones(4)] * 2)
    assert (averaged[-1], masked_out[-1]) == (2.5, 4)


def test_switch_before_the_first_sample_changes_nothing():
    tx = make_switched_sgd(emaopt.polyak(start=6), 2)
    params, _ = run_training(tx, 0.0, -jnp.ones(8))
    assert params.tolist() == [1, 2, 3, 4, 5, 6, 7, 7.5]


def test_switch_preserves_nan_params():
    tx = make_switched_sgd(emaopt.polyak(), 3)
    params, _ = run_training(tx, 0.0, jnp.array([1, 1, jnp.nan]))
    assert np.isnan(params[-1])


def test_zero_period_is_rejected():
    with pytest.raises(ValueError, match=r"period .* got 0"):
        make_switched_sgd(emaopt.polyak(), 0)


def test_optimizer_without_an_average_is_rejected():
    with pytest.raises(ValueError, match="no average"):
        emaopt.switch_to_average(optax.sgd(1.0), 2).init(0.0)


@pytest.mark.cpu_only
def test_donated_step_allocates_only_the_updates():
    chain = optax.chain(emaopt.adam(0.1), emaopt.ema(0.9))
    assert count_temporary_copies(emaopt.switch_to_average(chain, period=8)) < 1.25


def test_out_of_range_decay_disables_the_switch():
    tx = make_switched_sgd(emaopt.ema(lambda n: 0.5 + n), 3)
    params, _ = run_training(tx, 0.0, -jnp.ones(4))
    assert params.tolist() == [1, 2, 3, 4]


def test_switch_increments_fold_index():
    tx = make_switched_sgd(emaopt.ema(0.9, every=100), 2)
    params, state = 0.0, tx.init(0.0)
    for _ in range(6):
        params, state = make_step(tx)(params, state, 1.0)
    assert optax.tree.get(state, "fold_index") == 4  # θ₁, and three switches
