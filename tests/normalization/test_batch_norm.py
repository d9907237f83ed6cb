"""BatchNorm's outputs, statistics and gradients, in Linen and in NNX."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec
from layers import make_column, make_stats, sample_normal
from numpy.testing import assert_allclose

INITIAL_STATS = make_stats(0, 1)
TRAINED_STATS = make_stats(3, 4)


def assert_stats(stats, mean, var):
    assert_allclose([stats["mean"][0], stats["var"][0]], [mean, var], rtol=1e-6)


def wrap_in_vmap(function):
    return jax.vmap(function, axis_name="devices")


def wrap_in_pmap(function):
    return lambda *xs: jax.pmap(function, "devices", backend="cpu")(*xs)


def wrap_in_shard_map(function):
    mesh = Mesh(np.array(jax.devices("cpu")[:2]), ("devices",))
    spec = PartitionSpec("devices")
    return jax.jit(
        jax.shard_map(jax.vmap(function), mesh=mesh, in_specs=spec, out_specs=spec)
    )


def test_variance_is_accurate_for_a_large_mean(make_layer):
    y, _ = make_layer()(make_column(9999, 10001))

    assert_allclose(y, make_column(-1, 1), rtol=1e-5)


def test_evaluation_before_training_uses_the_initial_statistics(make_layer):
    y, stats = make_layer()(make_column(1), train=False)

    assert_allclose(y, make_column(0.999995), rtol=2e-7)  # 1 / √(1 + epsilon)
    assert_stats(stats, 0, 1)


@pytest.mark.parametrize(("unbiased", "expected_var"), [(True, 1.1), (False, 1.0)])
def test_unbiased_applies_bessels_correction(make_layer, unbiased, expected_var):
    layer = make_layer(momentum=0.9, warm_start=False, unbiased=unbiased)

    _, stats = layer(make_column(1, 3))

    assert_stats(stats, 0.2, expected_var)


def test_trained_statistics_move_by_one_minus_momentum(make_layer):
    _, stats = make_layer()(make_column(1, 3), TRAINED_STATS)

    assert_stats(stats, 2.99, 3.98)


class TestWarmStart:
    @pytest.mark.parametrize("step_count", [1, 10])
    def test_evaluation_is_accurate_from_the_first_step(self, make_layer, step_count):
        layer, stats = make_layer(), None
        for step in range(step_count):
            _, stats = layer(5 + 0.1 * sample_normal(step, 10_000, 1), stats)

        y, _ = layer(5 + 0.1 * sample_normal(99, 10_000, 1), stats, train=False)

        assert_allclose([y.mean(), y.std()], [0, 1], atol=0.05)

    def test_momentum_of_one_freezes_the_initial_statistics(self, make_layer):
        _, stats = make_layer(momentum=1.0)(make_column(1, 3))

        assert_stats(stats, 0, 1)

    @pytest.mark.parametrize(("mean", "var"), [(0, 4), (3, 1)])
    def test_requires_both_statistics_to_be_initial(self, make_layer, mean, var):
        _, stats = make_layer(momentum=0.5)(make_column(1, 3), make_stats(mean, var))

        assert_stats(stats, (mean + 2) / 2, (var + 2) / 2)

    @pytest.mark.parametrize("step_count", [1, 10])
    @pytest.mark.parametrize("constant", [1.0, 0.0, 0.1])
    def test_constant_first_batch_is_ignored(self, make_layer, constant, step_count):
        layer = make_layer(4)

        _, stats = layer(jnp.full((77, 4), constant))
        assert_allclose(stats["var"], 1)

        for seed in range(step_count):
            _, stats = layer(5 + 3 * sample_normal(seed, 512, 4), stats)
        y, _ = layer(5 + 3 * sample_normal(99, 4_096, 4), stats, train=False)
        assert_allclose(y.std(axis=0), 1, atol=0.15)
        assert_allclose(y.mean(axis=0), 0, atol=0.15)

    def test_constant_feature_is_initialized_when_it_first_varies(self, make_layer):
        layer = make_layer(2)

        _, stats = layer([[1.0, 7.0], [3.0, 7.0]])
        y, _ = layer([[2.0, 7.0]], stats, train=False)
        assert_allclose(y, 0)

        _, stats = layer([[1.0, 4.0], [3.0, 8.0]], stats)
        assert_allclose([stats["mean"], stats["var"]], [[2, 6], [2, 8]])


@pytest.mark.parametrize("train", [True, False])
@pytest.mark.parametrize("padding", [np.nan, np.inf, 1e200])
@pytest.mark.usefixtures("x64")
def test_masked_padding_does_not_affect_gradients(make_layer, padding, train):
    def compute_loss(x, params, mask):
        y, _ = make_layer()(x, TRAINED_STATS, params, mask=mask, train=train)
        return jnp.sum(y[:3] ** 3)

    compute_gradients = jax.grad(compute_loss, (0, 1))
    params = {"scale": jnp.ones(1), "bias": jnp.ones(1)}
    x, mask = make_column(1, 2, 5, padding), make_column(1, 1, 1, 0)

    x_gradient, param_gradients = compute_gradients(x, params, mask)

    expected = compute_gradients(make_column(1, 2, 5), params, None)
    chex.assert_trees_all_close((x_gradient[:3], param_gradients), expected)
    assert x_gradient[3] == 0


@pytest.mark.parametrize(
    "stats", [INITIAL_STATS, TRAINED_STATS], ids=["initial", "trained"]
)
@pytest.mark.parametrize(
    ("x", "mask"),
    [
        (make_column(1, 3), make_column(0, 0)),
        (make_column(1, 3), make_column(0, 1)),
        (make_column(1, np.inf), None),
        (make_column(1, np.nan), None),
        (make_column(-1e30, 1e30), None),
    ],
    ids=["empty", "one_value", "inf", "nan", "overflow"],
)
def test_invalid_batch_does_not_update_the_statistics(make_layer, stats, x, mask):
    y, new_stats = make_layer()(x, stats, mask=mask)

    chex.assert_trees_all_equal(new_stats, stats)
    if mask is not None:
        assert np.isfinite(y).all()


def test_mask_may_differ_by_feature(make_layer):
    x, mask = jnp.array([[1.0, 1.0], [3.0, 3.0]]), [True, False]

    _, stats = make_layer(2)(x, mask=mask)

    assert (stats["mean"].tolist(), stats["var"].tolist()) == ([2, 0], [2, 1])


def test_next_batch_replaces_non_finite_statistics(make_layer):
    _, stats = make_layer()(make_column(1, 3), make_stats(np.nan, np.inf))

    assert_stats(stats, 2, 2)


def test_bfloat16_output_applies_the_statistics_in_float32(make_layer):
    layer = make_layer(dtype=jnp.bfloat16)
    x = make_column(1000).astype(jnp.bfloat16)

    y, _ = layer(x, make_stats(1001, 1), train=False)

    assert y.dtype == jnp.bfloat16
    assert y == -1


def test_bfloat16_statistics_do_not_stall(make_layer):
    def run_step(stats, x):
        return make_layer(momentum=0.999)(x, stats)[1], None

    batches = 1.5 + 0.1 * sample_normal(0, 10_000, 64, 1)

    stats, _ = jax.lax.scan(run_step, make_stats(1, 0.5, jnp.bfloat16), batches)

    assert stats["mean"].dtype == jnp.bfloat16
    actual = [float(stats["mean"][0]), float(stats["var"][0])]
    assert_allclose(actual, [1.5, 0.01], rtol=0.05)


def test_uint8_input_does_not_overflow(make_layer):
    y, stats = make_layer()(np.array([[253], [255]], np.uint8))

    assert_allclose(y, make_column(-1, 1), rtol=1e-5)
    assert_stats(stats, 254, 2)


class TestRenormalization:
    def test_training_matches_evaluation_within_the_limits(self, make_layer):
        y, _ = make_layer(renorm=True)(make_column(1, 3))

        assert_allclose(y, make_column(1, 3), rtol=1e-4)

    def test_limits_clip_r_and_d_and_may_be_traced(self, make_layer):
        layer, x = make_layer(renorm=True), make_column(10, 30)  # r = 10, d = 20
        apply_with_limits = jax.jit(lambda r, d: layer(x, r_max=r, d_max=d)[0])

        assert_allclose(layer(x)[0], make_column(2, 8), rtol=1e-5)
        assert_allclose(apply_with_limits(1.0, 0.0), make_column(-1, 1), rtol=1e-5)
        assert_allclose(layer(x, r_max=np.inf, d_max=np.inf)[0], x, rtol=1e-5)
        assert_allclose(layer(x / 100, d_max=0)[0], make_column(-1, 1) / 3, rtol=1e-3)

    def test_limits_clip_r_and_d_from_below(self, make_layer):
        layer = make_layer(renorm=True, r_max=2.0, d_max=1.0, epsilon=0.0)

        y, _ = layer(make_column(-1, 1), make_stats(100, 100))  # r = 0.1, d = -10

        assert_allclose(y, make_column(-1.5, -0.5), rtol=1e-6)

    def test_no_gradient_flows_through_r_and_d(self, make_layer):
        x = make_column(1, 2, 6)

        def compute_gradient(layer):
            return jax.grad(lambda x: layer(x, TRAINED_STATS)[0][0, 0])(x)

        gradient = compute_gradient(make_layer(renorm=True))

        expected = compute_gradient(make_layer()) * x.std() / 2  # r = std / √4
        assert_allclose(gradient, expected, rtol=1e-5)


@pytest.mark.parametrize("wrap", [wrap_in_vmap, wrap_in_pmap, wrap_in_shard_map])
@pytest.mark.cpu_only
class TestAcrossDevices:
    @pytest.mark.parametrize(
        ("includes_10", "mean", "var"), [(1, 4, 12.5), (0, 2, 2 / 3)]
    )
    def test_values_have_equal_weight(self, make_layer, wrap, includes_10, mean, var):
        layer = make_layer(axis_name="devices", unbiased=False)
        x = jnp.stack([make_column(1, 2, 3), make_column(10, np.nan, np.nan)])
        mask = jnp.stack([make_column(1, 1, 1), make_column(includes_10, 0, 0)])

        y, stats = wrap(lambda x, mask: layer(x, mask=mask))(x, mask)

        assert_allclose(stats["mean"], make_column(mean, mean), rtol=1e-6)
        assert_allclose(stats["var"], make_column(var, var), rtol=1e-6)
        assert_allclose(np.asarray(y)[0], (x[0] - mean) / var**0.5, rtol=1e-5)

    def test_training_accepts_one_value_per_device(self, make_layer, wrap):
        layer = make_layer(axis_name="devices")

        _, stats = wrap(layer)(jnp.stack([make_column(1), make_column(3)]))

        assert_allclose(stats["var"], 2)

    def test_gradients_match_those_of_a_single_device(self, make_layer, wrap):
        x, weights = sample_normal(0, 2, 3, 1), np.asarray(sample_normal(1, 2, 3, 1))

        def compute_gradient(layer):
            return jax.grad(lambda x: jnp.sum(layer(x)[0] * weights))(x)

        gradient = compute_gradient(wrap(make_layer(axis_name="devices")))

        assert_allclose(gradient, compute_gradient(make_layer()), atol=1e-6)


def test_each_axis_index_group_has_its_own_statistics(make_layer):
    layer = make_layer(axis_name="devices", axis_index_groups=[[0, 1], [2, 3]])

    _, stats = wrap_in_pmap(layer)(make_column(1, 3, 10, 20)[:, None])

    assert_allclose(stats["mean"], make_column(2, 2, 15, 15))
    assert_allclose(stats["var"], make_column(2, 2, 50, 50))


def test_vmap_without_axis_name_keeps_statistics_independent(make_layer):
    batches = jnp.stack([make_column(1, 3), make_column(1, np.inf)])

    _, stats = jax.vmap(make_layer())(batches)

    assert_allclose(stats["mean"], make_column(2, 0))


def sample_inputs(seed):
    """Returns a random batch and random params, with two features."""
    params = {"scale": sample_normal(seed + 1, 2), "bias": sample_normal(seed + 2, 2)}
    return sample_normal(seed, 5, 2), params


def assert_directional_derivative(function, point, direction):
    """Checks `jvp` and `grad` of `function` against a central finite difference."""

    def evaluate_at(t):
        return function(*jax.tree.map(lambda x, dx: x + t * dx, point, direction))

    @jax.jit
    def compute_value_and_derivatives(t):
        value, forward_derivative = jax.jvp(evaluate_at, (t,), (1.0,))
        return value, (forward_derivative, jax.grad(evaluate_at)(t))

    _, derivatives = compute_value_and_derivatives(0.0)

    right_value, _ = compute_value_and_derivatives(1e-6)
    left_value, _ = compute_value_and_derivatives(-1e-6)
    assert_allclose(derivatives, (right_value - left_value) / 2e-6, rtol=1e-6)


@pytest.mark.parametrize(
    "mask", [None, make_column(1, 1, 0, 1, 1)], ids=["unmasked", "masked"]
)
@pytest.mark.parametrize("mode", ["jit", "remat", "scan", "vmap", "evaluation"])
@pytest.mark.usefixtures("x64")
def test_first_and_second_derivatives_match_finite_differences(make_layer, mode, mask):
    layer = make_layer(2, axis_name="devices" if mode == "vmap" else None)

    def apply_layer(x, params):
        y, _ = layer(x, None, params, mask=mask, train=mode != "evaluation")
        return jnp.sin(y)

    def apply_in_scan(x, params):
        return jax.lax.scan(lambda x, _: (apply_layer(x, params), 0), x, length=2)[0]

    def apply_in_vmap(x, params):
        return wrap_in_vmap(lambda x: apply_layer(x, params))(jnp.stack([x, x**2]))

    apply_model = {
        "remat": jax.checkpoint(apply_layer),
        "scan": apply_in_scan,
        "vmap": apply_in_vmap,
    }.get(mode, apply_layer)

    def compute_loss(x, params):
        return apply_model(x, params).sum()

    def compute_gradient_penalty(x, params):
        return jnp.sum(jax.grad(compute_loss)(x, params) ** 2)

    for function in (compute_loss, compute_gradient_penalty):
        assert_directional_derivative(function, sample_inputs(0), sample_inputs(3))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(
    "mask", [None, jnp.ones((64, 1, 1))], ids=["unmasked", "masked"]
)
def test_backward_pass_saves_one_copy_of_the_input(make_layer, dtype, mask):
    x, layer = sample_normal(0, 64, 32, 4).astype(dtype), make_layer(4, renorm=True)
    params = {"scale": jnp.ones(4), "bias": jnp.ones(4)}

    _, backward = jax.vjp(lambda x, p: layer(x, None, p, mask=mask)[0], x, params)

    residual_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(backward))
    assert x.nbytes <= residual_bytes < 1.1 * x.nbytes


@pytest.mark.parametrize("has_mask", [False, True])
def test_training_exports_with_a_symbolic_batch_size(make_layer, has_mask):
    def train_layer(x):
        return make_layer(4)(x, mask=jnp.arange(4) < 3 if has_mask else None)

    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 4"), jnp.float32)
    x = sample_normal(0, 5, 4)

    exported = jax.export.export(jax.jit(train_layer))(shape)

    chex.assert_trees_all_close(exported.call(x), train_layer(x), atol=1e-6)


@pytest.mark.parametrize(
    ("layer_arguments", "call_arguments", "message"),
    [
        ({"momentum": 1.5}, {}, r"momentum .* \[0, 1\], got 1.5"),
        ({"epsilon": -1}, {}, "epsilon .* got -1"),
        ({"axis": 2}, {}, "axis 2 is out of bounds"),
        ({"renorm": True, "r_max": 0.5}, {}, r"r_max .* \[1, .* got 0.5"),
        ({"renorm": True}, {"d_max": -1}, "d_max .* got -1"),
        ({}, {"r_max": 2}, "renorm=True"),
        ({}, {"mask": [True, False]}, r"mask .* \(2, 1\), got \(2,\)"),
    ],
)
def test_invalid_arguments_raise(make_layer, layer_arguments, call_arguments, message):
    with pytest.raises(ValueError, match=message):
        make_layer(**layer_arguments)(make_column(1, 3), **call_arguments)


def test_training_rejects_one_value_per_feature(make_layer):
    message = "more than one value per feature to train, got 1"

    with pytest.raises(ValueError, match=message):
        make_layer()(make_column(1))


def test_training_rejects_one_value_across_the_named_axis(make_layer):
    with pytest.raises(ValueError, match="more than one value"):
        wrap_in_vmap(make_layer(axis_name="devices"))(make_column(1)[None])
