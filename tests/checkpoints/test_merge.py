import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from emaopt import posthoc, profiles


def test_merge_computes_weighted_mean():
    trees = [
        {"w": np.full(2, k, np.float16), "n": np.int32(k), "name": str(k)}
        for k in (1, 5)
    ]
    result = posthoc.merge(iter(trees))
    assert (result["w"].tolist(), result["n"], result["name"]) == ([3, 3], 5, "5")
    assert result["w"].dtype == jnp.float16
    assert posthoc.merge(trees, [3, 1])["w"].tolist() == [2, 2]
    assert posthoc.merge(trees, [-1, 2])["w"].tolist() == [9, 9]


def test_bfloat16_trees_are_summed_in_float32():
    assert posthoc.merge([jnp.bfloat16(1 + k % 2) for k in range(1_000)]) == 1.5


def test_callable_model_is_merged_as_tree():
    models = [eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(i)) for i in range(2)]
    merged = posthoc.merge(models)
    assert merged.activation is models[0].activation
    expected = (models[0].layers[0].weight + models[1].layers[0].weight) / 2
    assert_allclose(merged.layers[0].weight, expected, atol=1e-7)


def test_loaders_are_called_one_at_a_time():
    loaded = []

    def load_checkpoint(step):
        assert sum(ref() is not None for ref in loaded) <= 2
        loaded.append(weakref.ref(array := jnp.full(3, float(step))))
        return {"w": array}

    run = posthoc.from_checkpoints(
        {t: lambda t=t: load_checkpoint(t) for t in range(100, -1, -10)}
    )
    assert run.steps == list(range(0, 101, 10))
    assert not loaded
    assert_allclose(run.average(profiles.polyak())["w"], 50.5, rtol=1e-6)
    assert run.nbytes == 11 * 12


def test_zero_decay_returns_last_checkpoint_exactly():
    run = posthoc.from_checkpoints({5: 1.0, 10: 2.0})
    assert run.error(profiles.ema(0.0)) == 0
    assert run.average(profiles.ema(0.0)) == 2


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: posthoc.merge([]), ValueError, "trees is empty"),
        (lambda: posthoc.merge({"w": 1.0}), TypeError, "sequence of trees"),
        (lambda: posthoc.merge(["a.npz"]), FileNotFoundError, "a.npz does not exist"),
        (lambda: posthoc.merge([{"a": 1}]), TypeError, r"trees\[0\] must be a tree"),
        (
            lambda: posthoc.merge([1.0], subtree="a"),
            ValueError,
            "subtree='a' applies only to paths",
        ),
        (
            lambda: posthoc.merge([1.0], like=1.0, out="a"),
            ValueError,
            "Omit like or out",
        ),
        (lambda: posthoc.merge([1.0, 2.0], [1]), ValueError, "weights must have 2"),
        (lambda: posthoc.merge([1.0, np.nan]), ValueError, r"trees\[1\] contains NaN"),
        (lambda: posthoc.merge([{"a": 1.0}, {"b": 1.0}]), ValueError, r"'a'.*trees\[0"),
        (lambda: posthoc.merge([np.ones(1), np.ones(2)]), ValueError, "has shape"),
        (
            lambda: posthoc.merge([{"w": 1.0, "b": None}, {"w": 3.0, "b": 1.0}]),
            ValueError,
            r"Leaf 'b' is missing from trees\[0\], but is in trees\[1\]",
        ),
        (
            lambda: posthoc.merge([{"w": 1.0, "b": 0.5}, {"w": 3.0, "b": 1}]),
            ValueError,
            r"Leaf 'b' .* float64 in trees\[0\], but .* int64",
        ),
        (lambda: posthoc.from_checkpoints({}), ValueError, "checkpoints is empty"),
        (lambda: posthoc.from_checkpoints([1.0]), TypeError, "use merge"),
        (lambda: posthoc.from_checkpoints({-1: 1.0}), ValueError, "step .* got -1"),
    ],
)
def test_invalid_arguments_are_rejected(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_default_max_error_is_0_8():
    run = posthoc.from_checkpoints({0: 0.0, 100: 1.0})
    accepted, rejected = profiles.polyak(start=45), profiles.polyak(start=60)
    assert 0.7 < run.error(accepted) < 0.8 < run.error(rejected) < 0.9
    assert 0 < run.average(accepted) < 1
    with pytest.raises(ValueError, match="cannot support"):
        run.average(rejected)


@pytest.mark.parametrize("scalar_type", [np.array, np.float64, float])
def test_float64_leaves_are_merged_in_float64(scalar_type):
    trees = [{"t": scalar_type(1e9 + k), "n": np.int64(2**40 + k)} for k in (1, 3)]
    result = posthoc.merge(trees)
    assert result == {"t": 1e9 + 2, "n": 2**40 + 3}
    assert type(result["t"]) is type(trees[0]["t"])
