"""`running_average` averages any pytree, independently of an optimizer."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import emaopt

POLYAK = emaopt.running_average(emaopt.profiles.polyak())


def accumulate_values(average, initial, values):
    """Returns the state of `average` after one update for each of `values`."""
    return functools.reduce(average.update, values, average.init(initial))


@pytest.mark.parametrize("initial", [0, 0.0, np.float64(0), jnp.bfloat16(0)])
def test_read_includes_the_last_update(initial):
    state = accumulate_values(POLYAK, initial, [1, 2, 3, 4])
    assert POLYAK.read(state) == 2.5


def test_decay_argument_selects_a_debiased_ema():
    average = emaopt.running_average(0.9)
    state = accumulate_values(average, 0.0, [10, 20])
    assert_allclose(average.read(state), 2.9 / 0.19, rtol=1e-6)


def test_integers_beyond_int32_do_not_overflow():
    state = accumulate_values(POLYAK, 0.0, [2**32, np.int64(3 * 2**32)])
    assert POLYAK.read(state) == 2.0**33


def test_non_float_leaves_keep_their_latest_value():
    trees = [{"x": float(k), "n": jnp.int32(k), "none": None} for k in range(4)]
    result = POLYAK.read(accumulate_values(POLYAK, trees[0], trees[1:]))
    assert result == {"x": 2, "n": 3, "none": None}
    assert result["n"].dtype == jnp.int32


def test_non_finite_values_are_skipped():
    state = accumulate_values(POLYAK, 0.0, [np.nan, 5.0, np.inf, 5.0])
    assert POLYAK.read(state) == 5


def test_read_returns_float32_unless_dtype_is_passed():
    average = emaopt.running_average(0.5, state_dtype="bfloat16")
    state = accumulate_values(average, jnp.float16(0), [jnp.float16(1)])
    assert state.running_mean.dtype == jnp.bfloat16
    assert average.read(state).dtype == jnp.float32
    assert average.read(state, dtype="float16").dtype == jnp.float16


def test_donating_the_state_preserves_inputs_and_earlier_results():
    tree = {"x": jnp.ones(2), "n": jnp.arange(2)}
    update = jax.jit(POLYAK.update, donate_argnums=0)
    state = update(POLYAK.init(tree), tree)
    earlier_result = POLYAK.read(state)
    update(state, tree)
    chex.assert_trees_all_equal(earlier_result, tree)


def test_decay_can_be_vmapped_and_differentiated():
    def compute_average(decay):
        average = emaopt.running_average(decay)
        state = accumulate_values(average, 0.0, [1.0, 2.0])
        return average.read(state)  # (d + 2) / (d + 1)

    decays = jnp.array([0.25, 0.9])
    values, derivatives = jax.jit(jax.vmap(jax.value_and_grad(compute_average)))(decays)
    assert_allclose(values, (decays + 2) / (decays + 1), rtol=1e-6)
    assert_allclose(derivatives, -1 / (decays + 1) ** 2, rtol=1e-5)


@given(st.lists(st.floats(-1e3, 1e3), max_size=8), st.integers(0, 8))
def test_resumed_average_equals_uninterrupted_average(values, save_step):
    saved = serialization.to_bytes(accumulate_values(POLYAK, 0.0, values[:save_step]))
    state = serialization.from_bytes(POLYAK.init(0.0), saved)
    resumed = functools.reduce(POLYAK.update, values[save_step:], state)
    assert POLYAK.read(resumed) == POLYAK.read(accumulate_values(POLYAK, 0.0, values))


def test_tree_with_a_missing_leaf_is_rejected():
    with pytest.raises(ValueError, match="tree has no leaf 'loss'"):
        accumulate_values(POLYAK, {"loss": 0.0}, [{"los": 1.0}])


def test_float_for_an_integer_leaf_is_rejected():
    message = "leaf 'loss' is float32, but the state has int"
    with pytest.raises(TypeError, match=message):
        accumulate_values(POLYAK, {"loss": 0}, [{"loss": 1.5}])


@pytest.mark.cpu_only
def test_bfloat16_state_does_not_stall():
    profile = emaopt.profiles.ema(0.9999, init="initial_params")
    average = emaopt.running_average(profile, state_dtype="bfloat16")
    state = jax.lax.fori_loop(
        0, 10**5, lambda _, s: average.update(s, 1.25), average.init(1.0)
    )
    assert average.read(state) == 1.25


def test_read_reports_an_out_of_range_decay():
    average = emaopt.running_average(lambda n: 0.5 + n)
    state = jax.jit(lambda: accumulate_values(average, 0.0, [1.0, 2.0]))()
    assert np.isnan(jax.jit(average.read)(state))
    with pytest.raises(ValueError, match="profile produced an out-of-range value"):
        average.read(state)


def test_read_under_jit_makes_no_copy():
    average, weights = emaopt.running_average(0.99), [jnp.ones((256, 256))] * 4

    def compute_outputs(state, x):
        return functools.reduce(jnp.matmul, average.read(state), x)

    lowered = jax.jit(compute_outputs).lower(average.init(weights), jnp.ones((2, 256)))
    compiled = lowered.compile()

    assert compiled.memory_analysis().temp_size_in_bytes < weights[0].nbytes / 4
