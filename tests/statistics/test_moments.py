"""`Moments`: computing, merging and standardizing."""

import functools

import chex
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

from emaopt import Moments


def merge_batches(batches):
    return functools.reduce(Moments.merge, map(Moments.of, batches))


def double_count(moments, times):
    """Merges `moments` with itself, to multiply its count by 2**`times`."""
    for _ in range(times):
        moments = moments.merge(moments)
    return moments


def assert_moments(moments, count, mean, variance):
    for actual, expected in zip(moments[:3], (count, mean, variance), strict=True):
        assert_allclose(actual, expected, rtol=1e-6)


def test_merge_weights_batches_by_their_counts():
    moments = merge_batches([[0, 2], [10, 10, 12, 12]])

    assert_moments(moments, 6, 23 / 3, 209 / 9)


@pytest.mark.parametrize("row_count", [1_000, 300_001])
@pytest.mark.parametrize("splits", [[], [1, 2, 2, 700]], ids=["one_batch", "merged"])
def test_moments_and_z_scores_match_standard_scaler(row_count, splits):
    rng = np.random.default_rng(0)
    means, stds = [0, 1e3, 0.1, -5], [1, 10, 0, 1e-2]
    x = rng.normal(means, stds, (row_count, 4)).astype(np.float32)
    x[rng.random(x.shape) < 0.1] = np.nan

    moments = merge_batches(np.split(x, splits))
    z_scores = moments.standardize(x)

    scaler = StandardScaler().fit(x.astype(float))
    assert_array_equal(moments.count, scaler.n_samples_seen_)
    assert_allclose(moments.mean, scaler.mean_, rtol=1e-6, atol=1e-7)
    assert_allclose(moments.variance, scaler.var_, rtol=1e-5, atol=1e-20)
    assert_allclose(z_scores, scaler.transform(x.astype(float)), atol=1e-4)
    assert_allclose(moments.unstandardize(z_scores), x, rtol=1e-6, atol=1e-6)


@given(st.floats(-(2.0**100), 2.0**100, width=32), st.sampled_from([1, 3, 1_001]))
def test_constant_feature_standardizes_to_zero(constant, row_count):
    x = np.full(row_count, constant, np.float32)

    moments = merge_batches([x, x[:1], x])

    assert moments.variance == 0
    assert not moments.standardize(x).any()


@given(st.permutations(range(5)))
def test_merge_is_independent_of_batch_order(order):
    batches = [[], [np.nan], [-3], [1, 2, 4], np.linspace(0, 50, 1_000)]

    moments = merge_batches(batches[i] for i in order)

    values = np.concatenate(batches[2:])
    assert_moments(moments, len(values), values.mean(), values.var())


def test_count_exceeds_the_int32_range():
    zeros = double_count(Moments.of(np.full(2**10, 0, np.uint8)), times=23)
    twos = double_count(Moments.of(np.full(2**10, 2, np.uint8)), times=23)

    assert_moments(zeros.merge(twos), 2.0**34, 1, 1)


def test_merging_single_values_into_a_large_count_does_not_stall():
    large = double_count(Moments.of(jnp.ones(1)), times=30)
    single = Moments.of(jnp.full(1, 2.0))

    moments = jax.lax.fori_loop(0, 2**20, lambda _, m: m.merge(single), large)

    fraction = 1 / (2**10 + 1)
    assert moments.count == 2**30 + 2**20
    assert_allclose(moments.mean, 1 + fraction, rtol=1e-6)
    assert_allclose(moments.variance, fraction * (1 - fraction), rtol=1e-3)


def test_merge_carries_the_count_error_of_its_second_operand():
    single = Moments.of(jnp.ones(1))
    large = double_count(single, times=25)

    moments = jax.lax.fori_loop(0, 64, lambda _, m: single.merge(m), large)

    assert moments.count == 2**25 + 64


@pytest.mark.parametrize("axis", [0, -1, (0, 1, 2), (0, 2, 3), (3, 1), None])
def test_moments_of_uint8_images_match_numpy_for_any_axes(axis):
    images = np.random.default_rng(0).integers(0, 256, (64, 6, 5, 4), np.uint8)

    moments = Moments.of(images, axis)

    mean, std = images.mean(axis, keepdims=True), images.std(axis, keepdims=True)
    count = images.size / mean.size
    assert_moments(moments, count, images.mean(axis), images.var(axis))
    assert_allclose(moments.standardize(images), (images - mean) / std, atol=1e-5)


def test_variance_over_several_axes_keeps_float32_precision():
    images = np.random.default_rng(0).integers(0, 256, (300, 32, 32, 3), np.uint8)
    axes = (0, 1, 2)

    moments = Moments.of(images, axes)

    assert_moments(moments, images.size / 3, images.mean(axes), images.var(axes))


def test_single_example_standardizes_as_in_its_batch():
    images = np.random.default_rng(0).normal(size=(8, 3, 3, 3))
    moments = Moments.of(images, (0, 2, 3))

    z_scores = moments.standardize(images[0])

    assert_allclose(z_scores, moments.standardize(images)[0], rtol=1e-6)


def test_masked_and_missing_values_are_excluded():
    x = pd.DataFrame({"a": [1, 3, np.inf], "b": [2, None, 9], "c": [None, None, 1]})

    moments = Moments.of(x, mask=[[True], [True], [False]])

    assert_moments(moments, [2, 1, 0], [2, 2, np.nan], [1, 0, np.nan])
    assert_array_equal(moments.standardize([4, 4, 4]), [2, 2, np.nan])


@pytest.mark.parametrize("mask_shape", [(600_000, 1), (2,)])
def test_mask_applies_to_every_chunk_of_a_large_array(mask_shape):
    x = np.random.default_rng(0).uniform(size=(600_000, 2))
    mask = x[:, :1] > 0.5 if len(mask_shape) == 2 else np.array([True, True])

    moments = Moments.of(x, mask=mask)

    rows = x[np.broadcast_to(mask, x.shape)[:, 0]]
    assert_moments(moments, len(rows), rows.mean(0), rows.var(0))


def test_infinite_value_makes_the_variance_non_finite():
    moments = merge_batches([[1, 2, 3], [np.inf], [4]])

    assert not np.isfinite(moments.variance)


def test_integers_beyond_int32_do_not_overflow():
    assert_moments(Moments.of([2**40, 3 * 2**40]), 2, 2.0**41, 2.0**80)


def test_complex_values_have_a_complex_mean_and_a_real_variance():
    assert_moments(merge_batches([[1j], [2 + 3j]]), 2, 1 + 2j, 2)


def test_moments_pass_through_scan_vmap_and_serialization():
    batches = jnp.arange(24.0).reshape(4, 3, 2)
    empty = Moments.of(batches[0, :0])

    moments, _ = jax.lax.scan(
        lambda m, x: (m.merge(Moments.of(x)), None), empty, batches
    )
    per_batch = jax.vmap(Moments.of)(batches)
    restored = serialization.from_bytes(moments, serialization.to_bytes(moments))

    assert_moments(moments, 12, [11, 12], 143 / 3)
    assert_allclose(per_batch.mean, batches.mean(axis=1))
    chex.assert_trees_all_equal(restored.merge(moments), moments.merge(moments))


def test_gradient_of_merged_variance_matches_the_formula():
    x = jnp.array([1.0, 2.0, np.nan, 6.0])

    gradient = jax.grad(lambda x: merge_batches([x[:1], x[1:]]).variance)(x)

    # 2·(x − mean) / count, and 0 at the missing value.
    assert_allclose(gradient, [-4 / 3, -2 / 3, 0, 2], rtol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": [1], "axis": 1}, ValueError, "axis 1 is out of bounds"),
        ({"x": ["a"]}, TypeError, "x must hold numbers"),
        ({"x": [[1], [2]], "mask": [1, 0]}, ValueError, "mask must broadcast"),
    ],
)
def test_of_rejects_invalid_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        Moments.of(**arguments)


def test_merge_rejects_an_array():
    batch = np.ones((3, 2))

    with pytest.raises(TypeError, match=r"Moments\.of\(batch\)"):
        Moments.of(batch).merge(batch)


def test_merge_rejects_another_feature_shape():
    moments, other = Moments.of(np.ones((3, 2))), Moments.of([[1]])

    with pytest.raises(ValueError, match=r"\(2,\) .* \(1,\)"):
        moments.merge(other)


def test_standardize_rejects_another_feature_shape():
    moments = Moments.of(np.ones((3, 2)))

    with pytest.raises(ValueError, match=r"\(2,\).* \(2, 1\)"):
        moments.standardize(np.ones((2, 1)))
