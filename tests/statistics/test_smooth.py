"""`smooth`, on both of its code paths: one scan, and parallel blocks."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import emaopt
from emaopt import profiles


@pytest.mark.parametrize("length", [400, 5_000], ids=["one_scan", "blocks"])
@pytest.mark.parametrize("decay", [0.0, 0.5, 0.98, 0.999])
@pytest.mark.parametrize(
    ("init", "adjust"), [("debias", True), ("first_update", False)]
)
def test_ema_matches_pandas_ewm(decay, init, adjust, length):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(length, 4)).astype(np.float32)
    values[rng.random(values.shape) < [0, 0.1, 0.9, 1]] = np.nan
    values[7, 0] = np.inf
    frame = pd.DataFrame(values)

    result = emaopt.smooth(frame, profiles.ema(decay, init=init))

    expected = frame.ewm(alpha=1 - decay, adjust=adjust, ignore_na=True).mean()
    assert_allclose(result, expected, atol=2e-6)


@pytest.mark.parametrize("as_array", [np.asarray, jnp.asarray])
@pytest.mark.parametrize("gap_fraction", [0, 0.3])
@pytest.mark.parametrize(
    "profile",
    [
        profiles.ema(0.99999),
        profiles.ema(0.999, init="initial_params", start=170_000),
        profiles.swa(period=70_001, start=3),
        profiles.power_ema(0.05),
        profiles.weighted(lambda k: (k > 200_000) / k),
    ],
)
def test_series_of_several_chunks_matches_the_profile_weights(
    profile, gap_fraction, as_array
):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(3, 400_003)).cumsum(axis=1).astype(np.float32) / 600
    values[rng.random(values.shape) < gap_fraction] = np.nan

    result = np.asarray(emaopt.smooth(as_array(values), profile, axis=1))

    # Blocks end at multiples of 50, and chunks at multiples of 166,650.
    for series, averages in zip(values, result, strict=True):
        for end in (49, 50, 51, 166_650, 166_651, 333_333, 400_003):
            thetas = np.array([0, *series[:end][~np.isnan(series[:end])].tolist()])
            expected = profile.weights(len(thetas) - 1) @ thetas
            assert_allclose(averages[end - 1], expected, atol=1e-5)


@pytest.mark.parametrize("column_count", [1, 2], ids=["one_scan", "blocks"])
def test_large_early_values_leave_no_rounding_error(column_count):
    losses = np.append(np.full(70, 1e8), np.full(600, 1e-3))
    losses = pd.DataFrame(dict.fromkeys(range(column_count), losses), dtype=np.float32)

    result = emaopt.smooth(losses, 0.9)

    assert_allclose(result, losses.ewm(alpha=0.1).mean(), rtol=1e-5)


@pytest.mark.parametrize("length", [90_000, 2_000_000], ids=["one_scan", "blocks"])
def test_average_of_a_slow_ramp_does_not_stall(length):
    ramp = np.linspace(1, 1 + 1e-8 * length, length, dtype=np.float32)

    result = emaopt.smooth(ramp, profiles.polyak())

    assert_allclose(result, (1 + ramp) / 2, atol=2e-6)


@pytest.mark.parametrize("shape", [1_000, (1_000, 2)], ids=["one_scan", "blocks"])
def test_average_of_a_constant_is_exact(shape):
    result = emaopt.smooth(np.full(shape, 0.1, np.float32), 0.99)

    assert (result == np.float32(0.1)).all()


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_axis_selects_the_time_axis(axis):
    values = np.random.default_rng(0).normal(size=(3, 4, 5))

    result = emaopt.smooth(values, profiles.polyak(), axis=axis)

    expected = values.cumsum(axis) / np.ones_like(values).cumsum(axis)
    assert_allclose(result, expected, atol=1e-6)


def test_initial_is_theta_zero_of_each_series():
    profile = profiles.ema(0.5, init="initial_params")

    result = emaopt.smooth([[2, np.nan], [4, 4]], profile, initial=[0, 8])

    assert_array_equal(result, [[1, 8], [2.5, 6]])


@pytest.mark.parametrize(
    "series",
    [
        [1, None, 3],
        (1.0, np.nan, 3.0),
        [jnp.float32(1), jnp.float32(np.nan), jnp.float32(3)],
        jnp.array([1, np.nan, 3], jnp.bfloat16),
        np.ma.array([1, 99, 3], mask=[0, 1, 0]),
        pd.Series([1, None, 3], dtype="Int64", index=[5, 6, 7]),
    ],
)
def test_missing_value_is_a_gap_in_each_container_type(series):
    result = emaopt.smooth(series, profiles.polyak())

    is_jax_input = isinstance(jax.tree.leaves(series)[0], jax.Array)
    assert result.dtype == (np.float32 if is_jax_input else np.float64)
    assert result.tolist() == [1, 1, 2]


def test_series_may_be_a_list_with_traced_values():
    result = jax.jit(lambda x: emaopt.smooth([x, 3.0], profiles.polyak()))(1.0)

    assert result[-1] == 2


@pytest.mark.parametrize(
    ("series", "expected"),
    [
        ([True, False], [1, 0.5]),
        (np.array([255, 1], np.uint8), [255, 128]),
        ([2**40, 3 * 2**40], [2**40, 2**41]),
        ([1j, 1], [1j, 0.5 + 0.5j]),
        ([], []),
    ],
)
def test_bool_integer_complex_and_empty_series_are_averaged_exactly(series, expected):
    assert emaopt.smooth(series, profiles.polyak()).tolist() == expected


@pytest.mark.parametrize("length", [4, 600], ids=["one_scan", "blocks"])
def test_gradients_across_gaps_match_the_formula_under_jit_and_vmap(length):
    def compute_last_average(decay, first):
        """Equals (decay·first + 2) / (decay + 1)."""
        series = jnp.full((length, 2), np.nan).at[1].set(first).at[-1].set(2.0)
        return emaopt.smooth(series, decay)[-1, 0]

    decays, first_values = jnp.array([0.25, 0.9]), jnp.ones(2)

    compute_gradients = jax.jit(jax.vmap(jax.grad(compute_last_average, (0, 1))))
    gradients = compute_gradients(decays, first_values)

    expected = [-1 / (decays + 1) ** 2, decays / (decays + 1)]
    assert_allclose(gradients, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"series": 1.0}, ValueError, "axis 0 is out of bounds"),
        ({"series": [1.0], "axis": 1}, ValueError, "axis 1 is out of bounds"),
        ({"series": ["a"]}, TypeError, "series must hold numbers"),
        (
            {"series": np.ones((2, 3)), "initial": [1, 2]},
            ValueError,
            r"initial.*\(3,\)",
        ),
    ],
)
def test_invalid_arguments_raise(arguments, error, message):
    with pytest.raises(error, match=message):
        emaopt.smooth(profile_or_decay=0.9, **arguments)
