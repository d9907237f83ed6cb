"""emaopt's BatchNorm is a drop-in replacement for Flax's."""

import functools
import inspect

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from layers import make_column, sample_normal
from numpy.testing import assert_allclose
from round_trips import round_trip_flax, round_trip_orbax

import emaopt

FLAX_BEHAVIOUR = {"warm_start": False, "unbiased": False}
X = 2 + 3 * sample_normal(0, 4, 3, 3, 3)

# A value other than the default for each argument of `nnx.BatchNorm` that has one.
NNX_ARGUMENTS = {
    "use_running_average": True,
    "axis": 1,
    "momentum": 0.5,
    "epsilon": 0.1,
    "dtype": jnp.bfloat16,
    "param_dtype": jnp.bfloat16,
    "use_bias": False,
    "use_scale": False,
    "bias_init": nnx.initializers.normal(),
    "scale_init": nnx.initializers.normal(),
    "axis_name": "devices",
    "axis_index_groups": ((0, 1), (2, 3)),
    "use_fast_variance": False,
    "promote_dtype": lambda arrays, dtype: arrays,
    "bias_metadata": {"role": "shift"},
    "scale_metadata": {"role": "gain"},
}


def get_parameters(method):
    """Returns the name, kind and default of each parameter of `method`."""
    parameters = inspect.signature(method).parameters.values()
    return [(p.name, p.kind, p.default) for p in parameters]


def get_attributes(layer):
    """Returns the public attributes of an NNX `layer`, in a form that supports `==`."""
    return {
        name: (value[...].tolist(), value.dtype, dict(value.get_metadata()))
        if isinstance(value, nnx.Variable)
        else value
        for name, value in vars(layer).items()
        if not name.startswith("_")
    }


@pytest.mark.parametrize(
    ("method", "flax_method"),
    [
        (emaopt.linen.BatchNorm.__init__, nn.BatchNorm.__init__),
        (emaopt.linen.BatchNorm.__call__, nn.BatchNorm.__call__),
        (emaopt.nnx.BatchNorm.__call__, nnx.BatchNorm.__call__),
    ],
)
def test_signature_extends_flax_signature(method, flax_method):
    added_names = {"warm_start", "unbiased", "renorm", "r_max", "d_max"}

    inherited = [p for p in get_parameters(method) if p[0] not in added_names]

    assert inherited == get_parameters(flax_method)


def test_nnx_arguments_cover_flax_signature():
    names = {name for name, _, _ in get_parameters(nnx.BatchNorm.__init__)}

    assert names == {"self", "num_features", "rngs", *NNX_ARGUMENTS}


@pytest.mark.parametrize("name", NNX_ARGUMENTS)
def test_nnx_constructor_applies_each_flax_argument(name):
    arguments = {"num_features": 3, name: NNX_ARGUMENTS[name]}

    actual = get_attributes(emaopt.nnx.BatchNorm(**arguments, rngs=nnx.Rngs(1)))

    expected = get_attributes(nnx.BatchNorm(**arguments, rngs=nnx.Rngs(1)))
    assert {key: actual[key] for key in expected} == expected
    # The argument has a visible effect, so the comparison above can fail.
    assert expected != get_attributes(nnx.BatchNorm(3, rngs=nnx.Rngs(1)))


@pytest.mark.parametrize("axis", [0, 1, -2, -1])
@pytest.mark.parametrize(
    "mask", [None, sample_normal(1, 4, 3, 3, 3) > -1], ids=["unmasked", "masked"]
)
@pytest.mark.parametrize("train", [True, False])
def test_outputs_gradients_and_statistics_match_flax(make_layer, axis, mask, train):
    n = X.shape[axis]
    params = {"scale": sample_normal(2, n), "bias": sample_normal(3, n)}
    stats = {"mean": sample_normal(4, n), "var": 1 + sample_normal(5, n) ** 2}

    def run_forward_and_backward(**arguments):
        layer = make_layer(n, axis=axis, momentum=0.9, epsilon=0.1, **arguments)

        def apply_layer(x, params):
            return layer(x, stats, params, mask=mask, train=train)

        y, backward, new_stats = jax.vjp(apply_layer, X, params, has_aux=True)
        return y, backward(sample_normal(6, *X.shape)), new_stats

    actual = run_forward_and_backward(**FLAX_BEHAVIOUR)

    expected = run_forward_and_backward(use_flax=True)
    chex.assert_trees_all_close(actual, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "x"),
    [
        ({"axis": (1, -1)}, X),
        ({"use_scale": False}, X),
        ({"use_bias": False, "scale_init": nn.initializers.normal()}, X),
        ({"bias_init": nn.initializers.normal(), "use_fast_variance": False}, X),
        ({"dtype": jnp.bfloat16}, X),
        ({}, X.astype(jnp.bfloat16)),
        ({"param_dtype": jnp.bfloat16}, X.astype(jnp.bfloat16)),
        ({}, X + 1j * X[::-1]),
    ],
)
def test_linen_options_match_flax(arguments, x):
    def init_and_apply(layer_class):
        model = nn.Sequential([layer_class(use_running_average=False, **arguments)])
        variables = model.init(jax.random.key(0), x)
        return variables, model.apply(variables, x, mutable=["batch_stats"])

    actual = init_and_apply(functools.partial(emaopt.linen.BatchNorm, **FLAX_BEHAVIOUR))

    expected = init_and_apply(nn.BatchNorm)
    chex.assert_trees_all_equal_shapes_and_dtypes(actual, expected)
    chex.assert_trees_all_close(actual, expected, atol=1e-5)


def test_linen_init_accepts_one_sample_outside_the_named_axis():
    layer = emaopt.linen.BatchNorm(use_running_average=False, axis_name="devices")

    variables = layer.init(jax.random.key(0), make_column(7))

    assert variables["batch_stats"] == {"mean": 0, "var": 1}


def test_nnx_train_and_eval_switch_the_mode():
    model = nnx.Sequential(emaopt.nnx.BatchNorm(1, rngs=nnx.Rngs(0)))

    model.eval()
    assert_allclose(model(make_column(1, 3)), make_column(1, 3), rtol=1e-5)

    model.train()
    assert_allclose(model(make_column(1, 3)), make_column(-1, 1), rtol=1e-5)


def test_nnx_views_set_the_mode_and_use_the_same_statistics():
    layer = emaopt.nnx.BatchNorm(1, use_running_average=None, rngs=nnx.Rngs(0))
    evaluation_view = nnx.view(layer, use_running_average=True)
    training_view = nnx.view(layer, use_running_average=False)

    training_view(make_column(0, 2, 4))

    assert_allclose(evaluation_view(make_column(4)), 1, rtol=1e-5)
    with pytest.raises(ValueError, match="use_running_average is None"):
        layer(make_column(1, 3))


def test_nnx_applies_metadata_and_a_custom_promote_dtype():
    def negate_input(arrays, dtype):
        return -arrays[0], *arrays[1:]

    layer = emaopt.nnx.BatchNorm(
        1, promote_dtype=negate_input, scale_metadata={"role": "gain"}, rngs=nnx.Rngs(0)
    )

    assert layer.scale.role == "gain"
    assert_allclose(layer(make_column(1, 3)), make_column(1, -1), rtol=1e-5)


def test_nnx_rejects_an_input_with_another_feature_count():
    with pytest.raises(ValueError, match=r"features of shape \(1,\).* has \(3,\)"):
        emaopt.nnx.BatchNorm(1, rngs=nnx.Rngs(0))(X)


@pytest.mark.parametrize(
    ("source_class", "target_class"),
    [(emaopt.linen.BatchNorm, nn.BatchNorm), (nn.BatchNorm, emaopt.linen.BatchNorm)],
    ids=["to_flax", "from_flax"],
)
def test_linen_checkpoints_are_interchangeable(source_class, target_class, tmp_path):
    def make_network(layer_class):
        class Network(nn.Module):
            @nn.compact
            def __call__(self, x, train=False):
                return layer_class(not train)(nn.Dense(2)(x))

        return Network()

    source, target = make_network(source_class), make_network(target_class)
    saved = source.init(jax.random.key(0), X)
    saved |= source.apply(saved, X, train=True, mutable=["batch_stats"])[1]
    target_variables = target.init(jax.random.key(1), X)

    for round_trip in (round_trip_orbax, round_trip_flax):
        restored = round_trip(saved, target_variables, tmp_path)

        assert_allclose(target.apply(restored, X), source.apply(saved, X), atol=1e-6)


@pytest.mark.parametrize(
    ("source_class", "target_class"),
    [(emaopt.nnx.BatchNorm, nnx.BatchNorm), (nnx.BatchNorm, emaopt.nnx.BatchNorm)],
    ids=["to_flax", "from_flax"],
)
def test_nnx_checkpoints_are_interchangeable(source_class, target_class, tmp_path):
    source = source_class(3, rngs=nnx.Rngs(0))
    source(X)
    saved = nnx.state(source)
    graphdef, target = nnx.split(target_class(3, rngs=nnx.Rngs(0)))

    for restored in (
        saved,
        round_trip_orbax(saved, target, tmp_path),
        round_trip_flax(nnx.to_pure_dict(saved), nnx.to_pure_dict(target), tmp_path),
    ):
        y = nnx.merge(graphdef, restored)(X, use_running_average=True)

        assert_allclose(y, source(X, use_running_average=True), atol=1e-6)
