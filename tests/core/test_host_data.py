"""Results for NumPy and pandas data match those of scikit-learn and pandas."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from flax import serialization
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.preprocessing import StandardScaler

import emaopt
from emaopt import Moments

NOISE = np.random.default_rng(0).normal(size=(600, 2))
SECONDS = 1.7e9 + np.arange(60)
NANOSECONDS = np.linspace(1.4e18, 1.4e18 + 10 * 3.156e16, 100_000).astype(np.int64)
TIMES_WITH_NAT = np.array([1, "NaT", 3], "datetime64[s]")


@pytest.fixture(params=["x32", "x64"])
def x32_and_x64(request):
    if request.param == "x64":
        request.getfixturevalue("x64")


def compute_z_scores(x):
    matrix = np.asarray(x, float).reshape(len(x), -1)
    return StandardScaler().fit_transform(matrix).reshape(np.shape(x))


@pytest.mark.usefixtures("x32_and_x64")
@pytest.mark.parametrize(
    "x",
    [
        SECONDS,
        SECONDS.astype(np.int32),
        SECONDS.astype(np.uint32),
        SECONDS.tolist(),
        pd.Series(SECONDS),
        NANOSECONDS,
        NANOSECONDS.astype("datetime64[ns]"),
        1e-20 * NOISE,
        1e30 * NOISE,
    ],
    ids=range(9),
)
def test_moments_match_scikit_learn(x):
    values = np.asarray(x).astype(float)
    moments = Moments.of(x[:20]).merge(Moments.of(x[20:]))
    assert_allclose(moments.variance, values.var(axis=0), rtol=1e-7)
    assert_allclose(moments.standardize(x), compute_z_scores(values), atol=1e-7)
    restored = moments.unstandardize(moments.standardize(x))
    assert_allclose(restored, values, atol=1e-7 * values.std(), rtol=0)


@given(st.floats(-1e9, 1e9), st.integers(-100, 100))
def test_float64_results_are_accurate_at_any_offset_and_scale(offset, exponent):
    x = (offset + NOISE) * 10.0**exponent
    moments = Moments.of(x[:100]).merge(Moments.of(x[100:]))
    assert_allclose(moments.standardize(x), compute_z_scores(NOISE), atol=1e-5)
    expected = pd.DataFrame(x).ewm(alpha=0.1).mean()
    for row_count in (100, 600):  # a single scan, and the blocked algorithm
        error = emaopt.smooth(x[:row_count], 0.9) - expected[:row_count].to_numpy()
        assert np.abs(error).max() < 1e-5 * 10.0**exponent


@given(st.integers(-30, 30), st.sampled_from([NOISE, np.array([[-1.0, 0], [1, 0]])]))
def test_float32_standardizes_at_any_scale(exponent, values):
    x = np.float32(values * 10.0**exponent)
    assert_allclose(Moments.of(x).standardize(x), compute_z_scores(values), atol=1e-5)


def test_subnormal_float32_standardizes():
    x = np.float32([1e-42, 3e-42])
    assert_allclose(Moments.of(x).standardize(x), [-1, 1])


def test_variance_of_int32_device_array_is_accurate():
    assert_allclose(Moments.of(jnp.int32(SECONDS.astype(int))).variance, 3599 / 12)


@pytest.mark.usefixtures("x32_and_x64")
def test_smooth_resolves_small_changes_at_a_large_offset():
    series = 1.7e9 + np.arange(100.0)
    expected = pd.Series(series).ewm(alpha=0.1).mean()
    assert_allclose(emaopt.smooth(series, 0.9), expected, atol=1e-5, rtol=0)


def test_float64_moments_standardize_device_arrays():
    moments, batch = Moments.of(1e30 * NOISE), jnp.float32(1e30 * NOISE)
    for standardize in (moments.standardize, jax.jit(moments.standardize)):
        assert isinstance(standardize(batch), jax.Array)
        assert_allclose(standardize(batch), compute_z_scores(NOISE), atol=1e-5)
    assert Moments.of(SECONDS).unstandardize(jnp.zeros(())) == 1.7e9 + 29.5


def test_overflowed_variance_standardizes_to_nan():
    batch = jnp.float32(1e30 * NOISE)
    assert np.isnan(jax.jit(lambda x: Moments.of(x).standardize(x))(batch)).all()


def test_host_data_keeps_its_precision_inside_jit():
    z_scores = jax.jit(lambda: Moments.of(SECONDS).standardize(SECONDS))()
    assert_allclose(z_scores, compute_z_scores(SECONDS), atol=1e-6)


def test_traced_int32_gives_accurate_results_or_nan():
    moments, x = Moments.of(SECONDS), SECONDS.astype(np.int32)
    z_scores = jax.jit(moments.standardize)(x)
    assert_allclose(z_scores, compute_z_scores(SECONDS), atol=1e-6)
    assert_allclose(jax.jit(Moments.of)(x).variance, 3599 / 12, rtol=1e-5)
    # `jit` rounds the mean of an argument by more than the standard deviation.
    assert np.isnan(jax.jit(Moments.standardize)(moments, x)).all()
    decade_seconds = np.linspace(1.4e9, 1.7e9, 60).astype(np.int32)
    z_scores = jax.jit(Moments.standardize)(Moments.of(decade_seconds), decade_seconds)
    assert_allclose(z_scores, compute_z_scores(decade_seconds), atol=1e-5)


def test_schedule_may_close_over_a_traced_value():
    def compute_last_value(decay):
        return emaopt.smooth([1.0, 2.0], lambda _: decay)[-1]  # (d + 2) / (d + 1)

    value = jax.jit(compute_last_value)(0.25)
    derivative = jax.grad(compute_last_value)(0.25)

    assert_allclose([value, derivative], [1.8, -0.64], rtol=1e-6)


@pytest.mark.parametrize(
    "convert", [np.asarray, pd.DataFrame, lambda x: pd.Series(x).dt.tz_localize("UTC")]
)
def test_datetimes_in_another_unit_are_rejected(convert):
    moments = Moments.of(convert(np.array([1, 3], "datetime64[s]")))
    assert moments.standardize(convert(np.array([1], "datetime64[s]"))) == -1
    with pytest.raises(ValueError, match=r"time in \['ms'\].* in \['s'\]"):
        moments.standardize(convert(np.array([1_000], "datetime64[ms]")))


def test_float64_moments_round_trip_through_a_checkpoint():
    moments = Moments.of(SECONDS)

    serialized = serialization.to_bytes(moments)
    restored = serialization.from_bytes(Moments.of([0]), serialized)

    assert_array_equal(restored.standardize(SECONDS), moments.standardize(SECONDS))


@pytest.mark.parametrize(
    "values",
    [
        TIMES_WITH_NAT,
        TIMES_WITH_NAT - np.datetime64(0, "s"),
        pd.Series(TIMES_WITH_NAT).dt.tz_localize("UTC"),
        pd.DataFrame({"t": TIMES_WITH_NAT, "x": [1.0, np.nan, 3.0]}),
        pd.DataFrame({"a": pd.array([1, pd.NA, 3]), "b": [1.0, pd.NA, 3.0]}),
        [1, pd.NA, 3],
        [1, pd.NaT, 3],
        list(jnp.array([1, np.nan, 3], jnp.bfloat16)),
    ],
    ids=range(8),
)
def test_missing_values_of_each_type_are_skipped(values):
    moments = Moments.of(values)
    smoothed = emaopt.smooth(values, emaopt.profiles.polyak())

    assert_array_equal([moments.count, moments.mean], 2)
    assert (np.array([1, 1, 2]) == smoothed.T).all()


class TestColumns:
    FRAME = pd.DataFrame({"age": [20.0, 40.0], "income": [1e4, 3e4]})
    MOMENTS = Moments.of(FRAME)

    @pytest.mark.parametrize(
        "round_trip",
        [
            lambda m: m,
            lambda m: Moments.of(np.zeros((0, 2))).merge(m),
            jax.jit(lambda m: m.merge(m)),
            lambda m: pickle.loads(pickle.dumps(m)),
            lambda m: serialization.from_bytes(m, serialization.to_bytes(m)),
        ],
        ids=["identity", "merge", "jit", "pickle", "checkpoint"],
    )
    def test_reordered_columns_are_rejected(self, round_trip):
        moments, reordered = round_trip(self.MOMENTS), self.FRAME[["income", "age"]]
        assert_allclose(moments.standardize(self.FRAME), [[-1, -1], [1, 1]])
        for call in (
            lambda: moments.standardize(reordered),
            lambda: moments.standardize(reordered.iloc[0]),
            lambda: moments.unstandardize(reordered),
            lambda: moments.merge(Moments.of(reordered)),
        ):
            with pytest.raises(ValueError, match=r"\['income', 'age'\].*\['age', "):
                call()

    def test_unnamed_columns_match_by_index(self):
        for x in (self.FRAME.to_numpy(), pd.DataFrame(self.FRAME.to_numpy())):
            assert_allclose(self.MOMENTS.standardize(x), [[-1, -1], [1, 1]])
