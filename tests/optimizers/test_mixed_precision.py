"""16-bit params receive the updates that rounding to nearest would drop."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training import train_state
from jax import lax
from layers import SingleParamModel
from loops import make_step

import emaopt

for_each_16_bit_dtype = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
SIZE = 1_024
ROUNDING = emaopt.stochastic_rounding(optax.identity())


def train(tx, params, gradients, step_count):
    """Returns the params after `step_count` steps with the constant `gradients`."""
    step = make_step(tx)
    initial = params, tx.init(params)
    return lax.fori_loop(0, step_count, lambda _, c: step(*c, gradients), initial)[0]


def compute_mean(array):
    return np.asarray(array, np.float64).mean()


@for_each_16_bit_dtype
@pytest.mark.parametrize("state_dtype", [None, "bfloat16", "8bit"])
def test_adam_applies_updates_smaller_than_an_ulp(dtype, state_dtype):
    ones = jnp.ones(SIZE, dtype)
    params = train(emaopt.adam(1e-3, state_dtype=state_dtype), ones, ones, 500)
    assert params.dtype == dtype
    assert compute_mean(params) == pytest.approx(0.5, abs=0.003)


@for_each_16_bit_dtype
@pytest.mark.parametrize("state_dtype", [None, "8bit"])
def test_weight_decay_does_not_vanish(dtype, state_dtype):
    tx = emaopt.adamw(1e-3, weight_decay=0.1, state_dtype=state_dtype)
    ones = jnp.ones(SIZE, dtype)
    params = np.float64(train(tx, ones, 0 * ones, 5_000))
    assert params.mean() == pytest.approx(0.6065, abs=0.002)
    assert params.std() < 0.02  # independent roundings would give 0.03


OPTIMIZERS_WITH_STEP_1E_4 = {
    "sgd": emaopt.sgd(1e-4),
    "sgd_schedule": emaopt.sgd(optax.constant_schedule(1e-4)),
    "sgd_momentum": emaopt.sgd(5e-5, 0.5),
    "momentum": emaopt.momentum(1e-4, debias=True),
    "rmsprop": emaopt.rmsprop(1e-4, bias_correction=True),
    "injected": optax.inject_hyperparams(emaopt.sgd, hyperparam_dtype=jnp.float32)(
        1e-4
    ),
    "optax_sgd": emaopt.stochastic_rounding(optax.sgd(1e-4)),
    "twice": emaopt.stochastic_rounding(emaopt.adam(1e-4)),
    "scaled_later": emaopt.stochastic_rounding(
        optax.chain(emaopt.adam(1e-3), optax.scale(0.1))
    ),
    "no_rate": emaopt.stochastic_rounding(
        optax.chain(emaopt.adam(None), optax.scale(-1e-4))
    ),
    "apply_if_finite": optax.apply_if_finite(
        emaopt.stochastic_rounding(optax.sgd(1e-4)), 3
    ),
}


@pytest.mark.parametrize(
    "tx", OPTIMIZERS_WITH_STEP_1E_4.values(), ids=OPTIMIZERS_WITH_STEP_1E_4
)
@pytest.mark.parametrize("gradient_dtype", [jnp.bfloat16, jnp.float32])
def test_small_updates_accumulate_in_every_element(tx, gradient_dtype):
    gradients = jnp.ones(SIZE, gradient_dtype)
    params = np.float64(train(tx, jnp.ones(SIZE, jnp.bfloat16), gradients, 2_000))
    assert params.mean() == pytest.approx(0.8, abs=0.002)
    assert params.max() < 0.92


def test_small_updates_accumulate_in_float16_subnormals():
    start = jnp.array([2e-5, -2e-5] * SIZE, jnp.float16)
    params = train(emaopt.sgd(1e-8), start, jnp.sign(start), 1_000)
    assert compute_mean(abs(params)) == pytest.approx(
        compute_mean(abs(start)) - 1e-5, rel=0.01
    )


@for_each_16_bit_dtype
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_updated_param_is_within_one_ulp_of_the_exact_sum(dtype, wrap):
    rng = np.random.default_rng(0)
    params = jnp.asarray(rng.normal(size=10_000), dtype)
    steps = params * jnp.asarray(rng.uniform(-0.1, 0.1, 10_000), dtype)
    tx = ROUNDING
    result, _ = wrap(make_step(tx))(params, tx.init(params), steps)
    exact = np.float64(params) + np.float64(steps)
    ulps = 2.0 ** (np.floor(np.log2(abs(exact))) - jnp.finfo(dtype).nmant)
    errors = (np.float64(result) - exact) / np.maximum(ulps, 2.0**-24)
    assert 0.9 < abs(errors).max() < 1
    assert abs(errors.mean()) < 0.01


def enumerate_floats(dtype):
    floats = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        # A CPU flushes float32's subnormals, and adding 0 turns -0 into +0.
        return jnp.asarray(floats[np.abs(np.float32(floats)) >= 2.0**-126])


@for_each_16_bit_dtype
@pytest.mark.parametrize("tx", [ROUNDING, emaopt.adam(0.1, state_dtype="8bit")])
def test_zero_update_leaves_params_bit_identical(dtype, tx):
    params = enumerate_floats(dtype)
    assert jnp.isinf(params).sum() == 2
    result = train(tx, params, jnp.zeros_like(params), 20)
    chex.assert_trees_all_equal(result, params)


def test_frozen_and_masked_leaves_stay_bit_identical():
    params = dict.fromkeys("abc", jnp.linspace(0.1, 3, SIZE, dtype=jnp.bfloat16))
    chain = optax.chain(
        optax.partition(
            {"on": emaopt.adamw(1e-3), "off": optax.set_to_zero()},
            {"a": "on", "b": "off", "c": "on"},
        ),
        optax.transforms.freeze({"a": False, "b": False, "c": True}),
    )
    result = train(emaopt.stochastic_rounding(chain), params, params, 100)
    assert [bool((result[k] == params[k]).all()) for k in "abc"] == [False, True, True]


@pytest.mark.parametrize(
    "inner", [emaopt.adamw(1e-3), emaopt.stochastic_rounding(optax.adamw(1e-3))]
)
def test_micro_steps_leave_params_bit_identical(inner):
    ones = jnp.ones(SIZE, jnp.bfloat16)
    tx = optax.MultiSteps(inner, 4)
    step, carry, has_changed = jax.jit(make_step(tx)), (ones, tx.init(ones)), []
    for _ in range(40):
        before, carry = carry[0], step(*carry, ones)
        has_changed.append(bool((carry[0] != before).any()))
    assert has_changed == [False, False, False, True] * 10
    assert compute_mean(carry[0]) == pytest.approx(0.99, abs=5e-4)


def test_step_skipped_by_apply_if_finite_has_no_effect():
    ones = jnp.ones(SIZE, jnp.bfloat16)
    tx = optax.apply_if_finite(emaopt.stochastic_rounding(optax.adamw(1e-3)), 3)
    step = jax.jit(make_step(tx))
    skipped, _ = step(*step(ones, tx.init(ones), ones * jnp.nan), ones)
    chex.assert_trees_all_equal(skipped, step(ones, tx.init(ones), ones)[0])


@for_each_16_bit_dtype
def test_non_finite_update_propagates_to_the_params(dtype):
    ones, updates = jnp.ones(3, dtype), jnp.array([jnp.nan, jnp.inf, -jnp.inf], dtype)
    result = train(ROUNDING, ones, updates, 1)
    np.testing.assert_array_equal(np.float32(result), np.float32(updates))


def test_updates_of_other_dtypes_pass_through_unchanged():
    params = {"half": jnp.ones(3, jnp.bfloat16), "full": jnp.ones(3), "n": 1, "f": len}
    gradients = {"half": params["half"], "full": jnp.full(3, 1e-9), "n": 0, "f": None}
    tx = ROUNDING
    updates, _ = tx.update(gradients, tx.init(params), params)
    chex.assert_trees_all_equal(updates, gradients)


@pytest.mark.parametrize("learning_rate", [0.1, None])
def test_sgd_keeps_no_counter_for_float32_params(learning_rate):
    tx = emaopt.sgd(learning_rate)
    assert tx.init(jnp.ones(3)) == optax.sgd(0.1).init(jnp.ones(3))


def test_update_is_not_rounded_without_learning_rate():
    params, gradient = jnp.full(SIZE, 1e3, jnp.bfloat16), jnp.ones(SIZE, jnp.bfloat16)
    tx = emaopt.adam(None)
    assert (tx.update(gradient, tx.init(params), params)[0] == 1).all()


@for_each_16_bit_dtype
@pytest.mark.parametrize("name", ["sgd", "momentum", "rmsprop", "adam", "adamw"])
def test_16_bit_gradients_without_params_raise(name, dtype):
    tx, params = getattr(emaopt, name)(1e-4), jnp.full(4, 1.5, dtype)
    with pytest.raises(ValueError, match=r"params is None.*16-bit gradients"):
        tx.update(jnp.ones_like(params), tx.init(params))


@for_each_16_bit_dtype
@pytest.mark.parametrize("gradient", [0.0, 1.0])
def test_weight_decay_of_float32_params_acts_with_16_bit_gradients(dtype, gradient):
    params, gradients = jnp.full(4, 0.1), jnp.full(4, gradient, dtype)
    actual = train(emaopt.adamw(1e-4, weight_decay=1e-3), params, gradients, 1_000)
    expected, undecayed = (
        train(optax.adamw(1e-4, weight_decay=x), params, np.float32(gradients), 1_000)
        for x in (1e-3, 0.0)
    )
    np.testing.assert_array_less(abs(actual - expected), abs(undecayed - expected) / 2)


@pytest.mark.parametrize(
    "tx",
    [
        emaopt.sgd(0.1),
        emaopt.adam(0.1),
        emaopt.adam(None),
        emaopt.scale_by_adam(state_dtype="8bit"),
        emaopt.scale_by_rms(),
        emaopt.scale_by_momentum(),
        ROUNDING,
        emaopt.switch_to_average(emaopt.polyak(), 2),
    ],
    ids=["sgd", "adam", "no_rate", "8bit", "rms", "momentum", "rounding", "switch"],
)
@pytest.mark.parametrize(
    ("param_dtype", "gradient_dtype", "expected"),
    [
        ("float32", "float16", "float32"),
        ("float32", "bfloat16", "float32"),
        ("bfloat16", "float16", "float32"),
        ("float16", "bfloat16", "float32"),
        ("bfloat16", "float32", "float32"),
        ("bfloat16", "bfloat16", "bfloat16"),
    ],
)
def test_update_dtype_is_never_narrower_than_the_param_dtype(
    tx, param_dtype, gradient_dtype, expected
):
    params, gradients = jnp.ones(2, param_dtype), jnp.ones(2, gradient_dtype)
    updates, _ = jax.eval_shape(tx.update, gradients, tx.init(params), params)
    assert updates.dtype == expected


def test_stochastic_rounding_without_params_raises():
    tx = ROUNDING
    with pytest.raises(ValueError, match="needs the current params"):
        tx.update(1.0, tx.init(1.0))


@pytest.mark.parametrize(
    "tx",
    [
        emaopt.sgd(optax.constant_schedule(1e-3)),
        emaopt.sgd(1e-3, momentum=0.0),
    ],
    ids=["schedule", "momentum"],
)
def test_sgd_rounds_identically_with_each_of_its_counters(tx):
    ones = jnp.ones(SIZE, jnp.bfloat16)
    expected = train(emaopt.sgd(1e-3), ones, ones, 20)
    chex.assert_trees_all_equal(train(tx, ones, ones, 20), expected)


def test_sgd_state_without_a_counter_requires_carry_over():
    ones, tx = jnp.ones(SIZE, jnp.bfloat16), emaopt.sgd(1e-3)
    old = optax.sgd(1e-3).init(ones)
    with pytest.raises(ValueError, match=r"no counter.*carry_over"):
        tx.update(ones, old, ones)
    params, _ = make_step(tx)(ones, emaopt.carry_over(old, tx.init(ones)), ones)
    assert compute_mean(params) == pytest.approx(0.999, abs=1e-4)


def test_train_state_nnx_and_equinox_give_identical_params():
    tx, ones = emaopt.adamw(1e-3, state_dtype="8bit"), jnp.ones((32, 32), jnp.bfloat16)
    expected = train(tx, ones, ones, 3)
    assert compute_mean(expected) == pytest.approx(0.997, abs=3e-4)

    state = train_state.TrainState.create(apply_fn=None, params={"w": ones}, tx=tx)
    model = SingleParamModel(ones)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    layers = [ones, jax.nn.relu]
    opt_state = tx.init(layers)
    for _ in range(3):
        state = state.apply_gradients(grads={"w": ones})
        gradients = nnx.state(SingleParamModel(ones))
        nnx.jit(lambda o, m, g: o.update(m, g))(optimizer, model, gradients)
        updates, opt_state = tx.update([ones, None], opt_state, layers)
        layers = eqx.apply_updates(layers, updates)
    chex.assert_trees_all_equal(expected, state.params["w"], model.w[...], layers[0])
