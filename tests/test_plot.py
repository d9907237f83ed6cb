"""`emaopt.plot`."""

import itertools

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import emaopt
from emaopt import plot, profiles
from emaopt.posthoc import Sweep

pytestmark = pytest.mark.usefixtures("figures")


def get_texts(labels):
    return [label.get_text() for label in labels]


def make_sweep(scores):
    return Sweep(min(scores, key=scores.get), scores, {}, None)


@pytest.mark.parametrize(
    "wrap",
    [lambda x: x, lambda x: [x], lambda x: {0.5: x}],
    ids=["profile", "list", "dict"],
)
def test_weights_distributes_each_sample_over_its_steps(wrap):
    (line,) = plot.weights(wrap(profiles.polyak()), 4, every=2).lines

    assert_allclose(line.get_data(), [range(5), [0, 0.25, 0.25, 0.25, 0.25]])


def test_weights_draws_swa_on_the_scale_of_other_profiles():
    swa, polyak = profiles.swa(period=50, start=200), profiles.polyak(start=200)

    swa_line, polyak_line = plot.weights([swa, polyak], 1_000).lines

    assert_allclose(swa_line.get_ydata(), polyak_line.get_ydata())


def test_weights_are_zero_after_the_last_sample():
    (line,) = plot.weights(profiles.swa(period=50, start=200), 1_020).lines

    assert line.get_ydata().sum() == pytest.approx(1)
    assert not line.get_ydata()[1_001:].any()


def test_weights_labels_each_profile_with_its_repr():
    ax = plot.weights([profiles.ema(0.999)], steps=10)

    assert get_texts(ax.get_legend().get_texts()) == ["ema(0.999)"]


def test_weights_rejects_a_transformation_before_creating_a_figure():
    with pytest.raises(TypeError, match=r"Use emaopt\.profiles\.ema"):
        plot.weights(emaopt.ema(0.9), 4)

    assert not plt.get_fignums()


def test_sweep_draws_evenly_spread_numbers_on_a_linear_axis():
    ax = plot.sweep(make_sweep({0.4: 3.0, 0.1: 2.0, 0.2: 1.0}))

    curve, best_marker = ax.lines
    assert_array_equal(curve.get_data(), [[0.1, 0.2, 0.4], [2, 1, 3]])
    assert_array_equal(best_marker.get_data(), [[0.2], [1]])
    assert get_texts(ax.get_legend().texts) == ["best: 0.2"]


@pytest.mark.parametrize("keys", [(0.99, 0.999, 0.9999), ("z", None, ("ema", 0.9))])
def test_sweep_draws_decays_and_non_numbers_on_a_categorical_axis(keys):
    scores = dict(zip(keys, (2.0, 1.0, np.nan), strict=True))

    ax = plot.sweep(make_sweep(scores))

    _, best_marker = ax.lines
    assert get_texts(ax.get_xticklabels()) == list(map(str, keys))
    assert best_marker.get_xydata().tolist() == [[1, 1]]


def test_gradient_norms_sorts_the_leaves_of_a_state_or_a_tree_naturally():
    gradients = {f"Dense_{i}": {"w": jnp.full(2, float(i))} for i in (10, 9, 1)}
    tx = optax.chain(emaopt.track_gradient_norms(), emaopt.adam(1.0))
    _, state = tx.update(gradients, tx.init(gradients))

    for norms in (state, emaopt.gradient_norms(state)):
        ax = plot.gradient_norms(norms)

        names = get_texts(ax.get_yticklabels())
        assert names == ["Dense_1/w", "Dense_9/w", "Dense_10/w"]
        assert_array_equal(ax.lines[0].get_xdata(), [1, 9, 10])


@pytest.mark.parametrize(
    ("leaf_count", "has_axes"), [(30, True), (30, False), (100, False)]
)
def test_gradient_norms_labels_do_not_overlap(leaf_count, has_axes):
    norms = {f"Dense_{i}/kernel": 1.0 + i for i in range(leaf_count)}

    ax = plot.gradient_norms(norms, ax=plt.subplots()[1] if has_axes else None)

    ax.figure.canvas.draw()
    extents = [label.get_window_extent() for label in ax.get_yticklabels()]
    assert len(extents) == leaf_count
    assert all(upper.y0 >= lower.y1 for upper, lower in itertools.pairwise(extents))


def test_gradient_norms_marks_zero_and_non_finite_norms_at_the_edges():
    ax = plot.gradient_norms({"a": 1.0, "b": 0.0, "c": np.nan, "d": np.inf})

    _, left_markers, right_markers = ax.lines
    assert left_markers.get_xydata().tolist() == [[0, 1]]
    assert right_markers.get_xydata().tolist() == [[1, 2], [1, 3]]


def test_gradient_norms_draws_a_tree_without_a_positive_norm():
    _, left_markers, _ = plot.gradient_norms({"a": 0.0}).lines

    assert len(left_markers.get_xdata()) == 1


@pytest.mark.parametrize("tx", [optax.sgd(1.0), optax.adam(1.0)], ids=["sgd", "adam"])
def test_gradient_norms_rejects_a_state_without_the_tracker(tx):
    with pytest.raises(ValueError, match="track_gradient_norms"):
        plot.gradient_norms(tx.init(jnp.ones(2)))


def test_each_function_draws_on_ax_and_returns_it():
    weights_ax, sweep_ax, norms_ax = plt.subplots(3)[1]

    assert plot.weights(profiles.ema(0.9), 9, ax=weights_ax) is weights_ax
    assert plot.sweep(make_sweep({1: 1.0}), ax=sweep_ax) is sweep_ax
    for label in "ab":
        assert plot.gradient_norms([1.0, 2.0], label=label, ax=norms_ax) is norms_ax

    assert get_texts(norms_ax.get_legend().texts) == ["a", "b"]
    assert len(plt.get_fignums()) == 1
