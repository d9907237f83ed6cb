"""`schedule_free_adamw` and `schedule_free_muon`: steps, masks, memory and Flax."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from loops import make_random_tree, make_step
from numpy.testing import assert_allclose
from optax.contrib import MuonDimensionNumbers

import emaopt

PARAMS = make_random_tree(0)
ALIASES = {"adamw": emaopt.schedule_free_adamw, "muon": emaopt.schedule_free_muon}
WARMUP = optax.warmup_constant_schedule(0, 0.1, 5)

parametrize_aliases = pytest.mark.parametrize("alias", ALIASES.values(), ids=ALIASES)


def compute_average(tx, params=PARAMS, step_count=30):
    def take_step(carry, step):
        gradients = jax.tree.map(lambda x: jnp.sin(3 * x + step), carry[0])
        return make_step(tx)(*carry, gradients), None

    carry = params, tx.init(params)
    params, state = lax.scan(take_step, carry, jnp.arange(step_count))[0]
    return emaopt.averaged_params(state, params)


def assert_close(actual, expected):
    chex.assert_trees_all_close(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("mask", [None, {"kernel": True, "bias": False}])
def test_adamw_equals_the_wrapper_around_optax(mask):
    adamw = optax.adamw(WARMUP, 0.5, 0.99, weight_decay=0.03, mask=mask)
    peer = emaopt.schedule_free(adamw, interpolation=lambda n: 1 - (1 + n / 4) ** -0.3)
    actual = compute_average(emaopt.schedule_free_adamw(0.1, 5, mask=mask))
    assert_close(actual, compute_average(peer))


def test_adamw_with_the_settings_of_optax_equals_optax():
    options = {"b1": 0.9, "b2": 0.999, "weight_decay": 0.0}
    profile = emaopt.profiles.polyak()
    tx = emaopt.schedule_free_adamw(0.1, **options, momentum=0.0, profile=profile)
    expected = compute_average(optax.contrib.schedule_free_adamw(0.1, **options))
    assert_close(compute_average(tx), expected)


@pytest.mark.parametrize(
    "dimension_numbers",
    [
        None,
        {"layer": None, "heads": MuonDimensionNumbers(0, [1, 2])},
        lambda params: {
            "layer": {"kernel": MuonDimensionNumbers(), "bias": None},
            "heads": MuonDimensionNumbers(1, 2),
        },
    ],
    ids=["default", "prefix", "function"],
)
def test_muon_without_momentum_equals_the_wrapper_around_optax(dimension_numbers):
    params = {"layer": PARAMS, "heads": jnp.cos(jnp.arange(24.0) ** 2).reshape(4, 2, 3)}
    options = {"muon_weight_dimension_numbers": dimension_numbers, "weight_decay": 0.1}
    muon = optax.contrib.muon(
        WARMUP,
        beta=0.0,
        adam_b1=0.0,
        adam_b2=0.99,
        adam_weight_decay=0.1,
        consistent_rms=0.2,
        **options,
    )
    peer = emaopt.schedule_free(muon, interpolation=lambda n: 1 - (1 + n / 10) ** -0.3)
    tx = emaopt.schedule_free_muon(0.1, 5, momentum=0.0, **options)
    assert_close(compute_average(tx, params), compute_average(peer, params))


def test_muon_steps_along_the_nesterov_momentum():
    tx = emaopt.schedule_free_muon(1.0, b1=0.0, weight_decay=0.0)
    params = jnp.zeros((1, 2))
    _, state = tx.update(jnp.array([[1.0, 0.0]]), tx.init(params), params)
    update, _ = tx.update(jnp.array([[0.0, 1.0]]), state, params)
    assert update[0, 0] / update[0, 1] == pytest.approx(0.8**2 / (1 + 0.8), rel=1e-5)


@parametrize_aliases
def test_mask_function_receives_the_dtypes_of_the_params(alias):
    params = {"low": jnp.ones((2, 2), jnp.bfloat16), "full": jnp.ones((2, 2))}

    def is_float32(params):
        return jax.tree.map(lambda x: x.dtype == jnp.float32, params)

    tx = alias(1.0, weight_decay=0.5, mask=is_float32)
    updates, _ = tx.update(optax.tree.zeros_like(params), tx.init(params), params)
    assert_allclose(updates["full"], -0.5)
    assert_allclose(updates["low"].astype("float32"), 0)


@parametrize_aliases
def test_injected_hyperparameters_give_the_same_average(alias):
    tx = optax.inject_hyperparams(alias)(0.1, 5)
    assert_close(compute_average(tx), compute_average(alias(0.1, 5)))


@parametrize_aliases
def test_masked_leaf_is_returned_as_it_is(alias):
    mask = {"kernel": True, "bias": False}
    tx = optax.chain(
        optax.masked(alias(0.1), mask), optax.freeze({"kernel": False, "bias": True})
    )
    actual = compute_average(tx)
    assert_close(actual["kernel"], compute_average(alias(0.1))["kernel"])
    assert_allclose(actual["bias"], PARAMS["bias"], rtol=0)


def test_tree_map_params_reaches_the_offset_and_the_moments():
    tx = emaopt.schedule_free_adamw(0.1)
    state = optax.tree_map_params(tx, lambda _: "param", tx.init(PARAMS))
    expected = dict.fromkeys(PARAMS, "param")
    assert state.lagged_offset == optax.tree.get(state, "nu") == expected


@parametrize_aliases
def test_8_bytes_reach_the_loss_of_float32(alias):
    rng = np.random.default_rng(0)
    target = rng.normal(size=(32, 32)).astype("float32")
    noisy_targets = target + rng.normal(size=(1_000, 32, 32)).astype("float32")

    def compute_loss(dtype, state_dtype):
        tx = alias(0.05, weight_decay=0.0, state_dtype=state_dtype)

        def take_step(carry, noisy_target):
            gradient = (carry[0] - noisy_target).astype(dtype)
            return make_step(tx)(*carry, gradient), None

        params = jnp.zeros_like(target, dtype)
        params, state = lax.scan(take_step, (params, tx.init(params)), noisy_targets)[0]
        average = emaopt.averaged_params(state, params, dtype="float32")
        return float(np.mean((average - target) ** 2))

    expected = compute_loss("float32", None)
    assert expected < 0.05
    assert compute_loss("bfloat16", "8bit") == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize(("name", "max_matrix_count"), [("adamw", 1), ("muon", 7)])
def test_8_byte_step_on_a_cpu_has_work_space_for_one_matrix(name, max_matrix_count):
    tx = ALIASES[name](0.1, 5, state_dtype="8bit")
    params = [jax.ShapeDtypeStruct((512, 512), jnp.bfloat16)] * 16
    with jax.default_device(jax.devices("cpu")[0]):
        take_step = jax.jit(make_step(tx), donate_argnums=(0, 1))
        lowered = take_step.lower(params, jax.eval_shape(tx.init, params), params)
        memory = lowered.compile().memory_analysis()
    assert memory.argument_size_in_bytes / optax.tree.size(params) < 8.01
    assert memory.temp_size_in_bytes / (4 * params[0].size) < max_matrix_count + 0.1


@parametrize_aliases
def test_nnx_model_is_averaged_and_recalibrated(alias):
    rngs, inputs = nnx.Rngs(0), jnp.sin(jnp.arange(24.0) ** 2).reshape(8, 3)
    model = nnx.Sequential(nnx.Linear(3, 2, rngs=rngs), nnx.BatchNorm(2, rngs=rngs))
    tx = optax.chain(optax.clip(10.0), alias(0.1))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    params = nnx.to_pure_dict(nnx.state(model, nnx.Param))
    state = tx.init(params)
    for _ in range(4):
        optimizer.update(model, jax.tree.map(jnp.cos, nnx.state(model, nnx.Param)))
        params, state = make_step(tx)(params, state, jax.tree.map(jnp.cos, params))

    averaged = emaopt.nnx.averaged_model(model, optimizer)
    emaopt.nnx.recalibrate(averaged, [inputs], progress=False)

    expected = emaopt.averaged_params(state, params)
    assert_close(nnx.to_pure_dict(nnx.state(averaged, nnx.Param)), expected)
    linear = expected["layers"][0]
    expected_mean = (inputs @ linear["kernel"]).mean(axis=0) + linear["bias"]
    assert_close(averaged.layers[1].mean[...], expected_mean)


def test_muon_selects_partitioned_params():
    boxed = PARAMS | {"kernel": nn.Partitioned(PARAMS["kernel"], ("x", None))}

    def select_matrices(params):
        return jax.tree.map(
            lambda x: MuonDimensionNumbers() if x.ndim == 2 else None, params
        )

    tx = emaopt.schedule_free_muon(0.1, muon_weight_dimension_numbers=select_matrices)
    expected = compute_average(emaopt.schedule_free_muon(0.1))
    assert_close(nn.unbox(compute_average(tx, boxed)), expected)


@pytest.mark.parametrize(
    ("dimension_numbers", "error", "message"),
    [
        ({"kernel": True}, TypeError, "leaf 'kernel' must be .* got True"),
        ({"weight": MuonDimensionNumbers()}, ValueError, "'weight' matches no float"),
        (MuonDimensionNumbers(), ValueError, r"'bias', whose shape \(2,\) has fewer"),
    ],
)
def test_invalid_matrix_selection_is_rejected(dimension_numbers, error, message):
    tx = emaopt.schedule_free_muon(0.1, muon_weight_dimension_numbers=dimension_numbers)
    with pytest.raises(error, match=message):
        tx.init(PARAMS)


@parametrize_aliases
@pytest.mark.parametrize(
    ("name", "value"),
    [("b1", 1.5), ("b2", 1.0), ("momentum", 1.0), ("warmup_steps", -1), ("eps", -1.0)],
)
def test_invalid_argument_is_named(alias, name, value):
    with pytest.raises(ValueError, match=f"^{name} must be .* got {value}"):
        alias(0.1, **{name: value})
