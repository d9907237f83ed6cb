"""`emaopt.linen.recalibrate`."""

import weakref

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.core import FrozenDict, freeze
from layers import (
    BATCHES,
    assert_pooled_statistics,
    compute_hidden_activations,
    make_column,
)
from numpy.testing import assert_allclose

import emaopt
from emaopt.linen import recalibrate

# emaopt's layer tracks the unbiased variance, and Flax's the biased one.
parametrize_layer_class = pytest.mark.parametrize(
    ("layer_class", "ddof"),
    [(emaopt.linen.BatchNorm, 1), (nn.BatchNorm, 0)],
    ids=["emaopt", "flax"],
)
HIDDEN_BATCHES = [compute_hidden_activations(x) for x in BATCHES]


def make_forward(model, **arguments):
    def forward(variables, x):
        return model.apply(variables, x, mutable=["batch_stats"], **arguments)

    return forward


def compute_recalibrated_stats(model, batches=BATCHES):
    feature_count = np.shape(batches[0])[-1]
    variables = model.init(jax.random.key(0), BATCHES[0][:, :feature_count])
    return recalibrate(make_forward(model), variables, batches)["batch_stats"]


@parametrize_layer_class
def test_batches_are_weighted_by_their_sizes(layer_class, ddof):
    batches = [make_column(0, 2), make_column(10, 10, 12, 12)]

    stats = compute_recalibrated_stats(layer_class(use_running_average=False), batches)

    expected = [7.6667, 27.8667 if ddof else 23.2222]
    assert_allclose([stats["mean"][0], stats["var"][0]], expected, atol=1e-4)


@parametrize_layer_class
def test_each_layer_pools_its_own_input(layer_class, ddof):
    first = layer_class(use_running_average=False)
    second = layer_class(use_running_average=False)

    stats = compute_recalibrated_stats(nn.Sequential([first, nn.tanh, second]))

    assert_pooled_statistics(stats["layers_0"], BATCHES, ddof)
    assert_pooled_statistics(stats["layers_2"], HIDDEN_BATCHES, ddof)


@parametrize_layer_class
def test_layer_called_twice_pools_both_inputs(layer_class, ddof):
    layer = layer_class(use_running_average=False)

    stats = compute_recalibrated_stats(nn.Sequential([layer, nn.tanh, layer]))

    assert_pooled_statistics(stats["layers_0"], BATCHES + HIDDEN_BATCHES, ddof)


def test_renormalization_is_disabled_during_recalibration():
    first = emaopt.linen.BatchNorm(use_running_average=False, renorm=True)
    second = nn.BatchNorm(use_running_average=False)

    stats = compute_recalibrated_stats(nn.Sequential([first, nn.tanh, second]))

    assert_pooled_statistics(stats["layers_2"], HIDDEN_BATCHES, ddof=0)


@parametrize_layer_class
def test_overridden_call_of_a_subclass_runs(layer_class, ddof):
    class DoublingNorm(layer_class):
        def __call__(self, x):
            return super().__call__(2 * x, use_running_average=False)

    stats = compute_recalibrated_stats(DoublingNorm())

    assert_pooled_statistics(stats, [2 * x for x in BATCHES], ddof)


@parametrize_layer_class
@pytest.mark.parametrize("transform", [nn.remat, nn.jit])
def test_each_scanned_layer_pools_its_own_input(layer_class, ddof, transform):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.tanh(layer_class(use_running_average=False, name="norm")(x)), None

    axes = {"params": 0, "batch_stats": 0}
    model = nn.scan(transform(Block), axes, split_rngs={"params": True}, length=2)()

    stats = compute_recalibrated_stats(model)["norm"]

    for index, inputs in enumerate([BATCHES, HIDDEN_BATCHES]):
        layer_stats = {name: stacked[index] for name, stacked in stats.items()}
        assert_pooled_statistics(layer_stats, inputs, ddof)


@parametrize_layer_class
def test_jitted_forward_is_retraced_once_per_batch_shape(layer_class, ddof):
    model, traced_sizes = layer_class(use_running_average=False), []
    variables = model.init(jax.random.key(0), BATCHES[0])

    @jax.jit
    def forward(variables, x):
        traced_sizes.append(len(x))
        return make_forward(model)(variables, x)

    forward(variables, BATCHES[0])

    for _ in range(2):
        result = recalibrate(forward, variables, iter(BATCHES))

    assert_pooled_statistics(result["batch_stats"], BATCHES, ddof)
    assert traced_sizes == [8, 8, 5, 1]
    _, updated_variables = forward(variables, BATCHES[0])
    assert set(updated_variables["batch_stats"]) == {"mean", "var"}


@parametrize_layer_class
def test_masked_values_and_non_finite_batches_are_excluded(layer_class, ddof):
    model = layer_class(use_running_average=False)
    variables = model.init(jax.random.key(0), make_column(0))
    batches = [
        (make_column(1, np.nan, 2), make_column(1, 0, 1)),
        (make_column(1, 2, 3), make_column(0, 0, 0)),
        (make_column(1, np.inf, 3), make_column(1, 1, 1)),
        (make_column(6, 7, 8), make_column(1, 0, 0)),
    ]

    def forward(variables, batch):
        x, mask = batch
        return make_forward(model, mask=mask)(variables, x)

    result = recalibrate(forward, variables, batches)

    assert_pooled_statistics(result["batch_stats"], [make_column(1, 2, 6)], ddof)


@parametrize_layer_class
def test_statistics_are_pooled_across_a_named_axis(layer_class, ddof):
    model = layer_class(use_running_average=False, axis_name="shards")
    forward = jax.vmap(make_forward(model), (None, 0), (0, None), axis_name="shards")
    variables = model.init(jax.random.key(0), BATCHES[0])

    result = recalibrate(forward, variables, [x.reshape(2, 4, 4) for x in BATCHES[:2]])

    assert_pooled_statistics(result["batch_stats"], BATCHES[:2], ddof)


def test_only_statistics_of_layers_in_training_mode_change():
    frozen_layer = nn.BatchNorm(use_running_average=True)
    training_layer = nn.BatchNorm(use_running_average=False)
    dropout = nn.Dropout(0.5, deterministic=False)
    model = nn.Sequential([frozen_layer, dropout, training_layer])
    variables = model.init(jax.random.key(0), BATCHES[0]) | {"other": {"n": 3}}
    variables = freeze(jax.device_get(variables))
    forward = make_forward(model, rngs={"dropout": jax.random.key(1)})

    result = recalibrate(forward, variables, BATCHES)

    assert isinstance(result, FrozenDict)
    assert jax.tree.structure(result) == jax.tree.structure(variables)
    changed = jax.tree.map(lambda a, b: bool(np.any(a != b)), result, variables)
    assert changed["batch_stats"]["layers_2"] == {"mean": True, "var": True}
    assert sum(jax.tree.leaves(changed)) == 2
    chex.assert_trees_all_equal_shapes_and_dtypes(result["params"], variables["params"])


def test_batches_are_streamed_with_a_progress_bar(capsys):
    model = nn.BatchNorm(use_running_average=False)
    variables = model.init(jax.random.key(0), BATCHES[0])
    references = []

    def generate_batches():
        for _ in range(50):
            live_batch_count = sum(ref() is not None for ref in references)
            assert live_batch_count <= 2
            batch = BATCHES[0] + 0
            references.append(weakref.ref(batch))
            yield batch

    recalibrate(make_forward(model), variables, generate_batches())

    assert "Recalibrating: 50batch" in capsys.readouterr().err


def test_progress_false_prints_nothing(capsys):
    model = nn.BatchNorm(use_running_average=False)
    variables = model.init(jax.random.key(0), BATCHES[0])

    recalibrate(make_forward(model), variables, BATCHES[:1], progress=False)

    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("model", "batches", "message"),
    [
        (nn.BatchNorm(use_running_average=False), [], "batches is empty"),
        (nn.Dense(2), BATCHES, "no BatchNorm statistics"),
        (nn.BatchNorm(use_running_average=True), BATCHES, "use_running_average=False"),
        (nn.BatchNorm(use_running_average=False), [BATCHES[0] * np.nan], "finite"),
        (
            nn.BatchNorm(use_running_average=False),
            list(BATCHES[0]),
            "one value per feature from every batch",
        ),
    ],
    ids=["no_batches", "no_batch_norm", "evaluation_mode", "nan", "single_examples"],
)
def test_invalid_model_or_batches_raise(model, batches, message):
    variables = model.init(jax.random.key(0), BATCHES[0])

    with pytest.raises(ValueError, match=message):
        recalibrate(make_forward(model), variables, batches)


def test_forward_that_returns_no_variables_raises():
    model = nn.BatchNorm(use_running_average=False)
    variables = model.init(jax.random.key(0), BATCHES[0])

    def forward(variables, x):
        y, _ = make_forward(model)(variables, x)
        return y

    with pytest.raises(ValueError, match="forward must return the updated variables"):
        recalibrate(forward, variables, BATCHES)


def test_single_array_as_batches_raises_before_forward_runs():
    model, images = nn.BatchNorm(use_running_average=False), jnp.ones((256, 4, 4, 3))
    variables = model.init(jax.random.key(0), images)

    with pytest.raises(TypeError, match=r"one array .*Split it into batches"):
        recalibrate(pytest.fail, variables, images)
