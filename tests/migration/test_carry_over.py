"""`carry_over` migrates states between optimizers, dtypes and model sizes."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from flax.training.train_state import TrainState
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from loops import make_random_tree, make_step
from numpy.testing import assert_allclose, assert_array_equal

import emaopt
from emaopt import carry_over

pytestmark = pytest.mark.filterwarnings("ignore:Sharding info not provided")

COSINE_SCHEDULE = optax.cosine_decay_schedule(0.01, 300)
PARAMS = make_random_tree(0)
LABELS = {"kernel": "a", "bias": "b"}


def train(tx, step_count, carry=None):
    """Returns the params and the state after training on a noisy quadratic."""

    def step(carry, key):
        noise = optax.tree.random_like(key, carry[0])
        return make_step(tx)(*carry, optax.tree.add(carry[0], noise)), None

    keys = jax.random.split(jax.random.key(0), step_count)
    return jax.lax.scan(step, carry or (PARAMS, tx.init(PARAMS)), keys)[0]


def keep_live(state, _):
    return state


def restore_with_orbax(state, directory):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(directory / "state", state)
        checkpointer.wait_until_finished()
        return checkpointer.restore(directory / "state")


def restore_with_flax(state, _):
    return serialization.msgpack_restore(serialization.to_bytes(state))


for_each_restore = pytest.mark.parametrize(
    "restore", [keep_live, restore_with_orbax, restore_with_flax]
)
OPTIMIZERS = {
    "adamw": lambda library: library.adamw(COSINE_SCHEDULE),
    "sgd": lambda library: library.sgd(0.01, 0.9, nesterov=True),
    "rmsprop": lambda library: library.rmsprop(COSINE_SCHEDULE, momentum=0.5),
    "corrected": lambda library: library.rmsprop(0.01, 0.99, bias_correction=True),
    "centered": lambda library: library.rmsprop(0.01, centered=True),
    "centered_corrected": lambda library: library.rmsprop(
        0.01, 0.99, 0.1, centered=True, bias_correction=True
    ),
    "momentum": lambda library: (
        emaopt.momentum(0.01, 0.99, debias=True)
        if library is emaopt
        else optax.chain(optax.ema(0.99), optax.sgd(0.01))
    ),
    "partition": lambda library: optax.partition(
        {"a": library.adam(0.01), "b": library.adam(0.1, b1=0.5)}, LABELS
    ),
    "wrapped": lambda library: optax.MultiSteps(
        optax.apply_if_finite(library.adam(0.01), 3), 3
    ),
    "injected": lambda library: optax.inject_hyperparams(library.adam)(COSINE_SCHEDULE),
}


@for_each_restore
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_matches_optax_after_migration_from_optax(name, restore, tmp_path):
    optax_tx = OPTIMIZERS[name](optax)
    tx = optax.chain(OPTIMIZERS[name](emaopt), emaopt.ema(0.9))
    params, old = train(optax_tx, 100)
    state = carry_over(restore(old, tmp_path), tx.init(params))
    chex.assert_trees_all_equal_shapes_and_dtypes(state, tx.init(params))
    actual, (_, average_state) = train(tx, 100, (params, state))
    expected, _ = train(optax_tx, 100, (params, old))
    chex.assert_trees_all_close(actual, expected, atol=1e-5)
    assert average_state.average_clock.step == 100


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_matches_emaopt_after_migration_to_optax(name):
    optax_tx, tx = OPTIMIZERS[name](optax), OPTIMIZERS[name](emaopt)
    params, old = train(tx, 100)
    state = carry_over(old, optax_tx.init(params))
    actual, _ = train(optax_tx, 100, (params, state))
    expected, _ = train(tx, 100, (params, old))
    chex.assert_trees_all_close(actual, expected, atol=1e-5)


def test_total_weights_are_reconstructed_for_manually_copied_optax_fields():
    params, (old, _) = train(optax.adam(0.01), 100)
    state = emaopt.scale_by_adam().init(params)._replace(**old._asdict())
    result = emaopt.scale_by_adam().update(params, state)[0]
    expected = optax.scale_by_adam().update(params, old)[0]
    chex.assert_trees_all_close(result, expected, rtol=1e-4)


def test_moment_without_a_count_gets_no_bias_correction():
    params, old = train(optax.rmsprop(0.01), 100)
    tx = emaopt.rmsprop(0.01, bias_correction=True)
    result = tx.update(params, carry_over(old, tx.init(params)))[0]
    expected = optax.rmsprop(0.01).update(params, old)[0]
    chex.assert_trees_all_close(result, expected, rtol=1e-5)


ALL_TRANSFORMATIONS = optax.chain(
    emaopt.track_gradient_norms(),
    optax.add_noise(0.1, 0.5, key=0),
    emaopt.switch_to_average(
        optax.chain(emaopt.adam(COSINE_SCHEDULE), emaopt.ema(0.9)), 7
    ),
    *[optax.identity()] * 6,
    optax.masked(emaopt.polyak(every=3), {"kernel": True, "bias": False}),
    emaopt.swa(period=2),
    emaopt.posthoc.track(),
)


@pytest.mark.parametrize("restore", [keep_live, restore_with_orbax])
def test_migration_to_the_same_optimizer_preserves_the_state(restore, tmp_path):
    params, old = train(ALL_TRANSFORMATIONS, 10)
    state = carry_over(restore(old, tmp_path), ALL_TRANSFORMATIONS.init(params))
    chex.assert_trees_all_equal(*map(optax.tree.unwrap_random_key_data, (state, old)))


def test_state_dtype_converts_to_bfloat16_and_back():
    float32_tx, bfloat16_tx = (
        optax.chain(emaopt.adam(0.01, state_dtype=x), emaopt.ema(0.9, state_dtype=x))
        for x in (None, "bfloat16")
    )
    params, old = train(float32_tx, 50)
    bfloat16_state = carry_over(old, bfloat16_tx.init(params))
    chex.assert_trees_all_equal_dtypes(bfloat16_state, bfloat16_tx.init(params))
    float32_state = carry_over(bfloat16_state, float32_tx.init(params))
    chex.assert_trees_all_equal_dtypes(float32_state, old)
    chex.assert_trees_all_close(float32_state, old, rtol=2**-8)


@pytest.mark.parametrize("axis_type", [None, AxisType.Auto, AxisType.Explicit])
def test_grown_and_added_leaves_keep_old_values_and_initialize_the_rest(axis_type):
    tx = optax.chain(emaopt.adam(0.1), emaopt.polyak())
    params = {"table": jnp.ones((4, 2))}
    params, old = train(tx, 20, (params, tx.init(params)))
    rows = jnp.concatenate([params["table"], jnp.full((2, 2), 5.0)])
    grown = {"table": rows, "head": jnp.full(2, 7.0)}
    if axis_type:
        mesh = Mesh(np.array(jax.devices("cpu")[:2]), "x", axis_types=(axis_type,))
        grown = jax.device_put(grown, NamedSharding(mesh, PartitionSpec("x")))
    state = carry_over(old, tx.init(grown))
    sharding = state[1].lagged_average["table"].sharding
    assert sharding.is_equivalent_to(grown["table"].sharding, 2)

    result = jax.device_get(emaopt.averaged_params(state, grown))
    old_average = emaopt.averaged_params(old, params)
    assert_array_equal(result["table"][:4], old_average["table"])
    assert_array_equal(result["table"][4:], 5)
    assert_array_equal(result["head"], 7)
    expected = np.pad(old[0][0].nu["table"], [(0, 2), (0, 0)])
    assert_array_equal(state[0][0].nu["table"], expected)
    chex.assert_tree_all_finite(jax.jit(make_step(tx))(grown, state, grown))


def test_names_disambiguate_states_of_the_same_type():
    old_tx = optax.named_chain(("sgd", optax.sgd(0.1)), ("slow", emaopt.ema(0.99)))
    tx = optax.named_chain(("fast", emaopt.ema(0.5)), ("slow", emaopt.ema(0.99)))
    params, old = train(old_tx, 10)
    state = carry_over(old, optax.MultiSteps(tx, 2).init(params)).inner_opt_state
    chex.assert_trees_all_equal(state["slow"], old["slow"])
    assert state["fast"].average_clock.step == 0


def test_injected_hyperparams_come_from_the_new_state():
    params, old = train(optax.inject_hyperparams(optax.adam)(0.5), 10)
    state = carry_over(old, optax.inject_hyperparams(emaopt.adam)(0.25).init(params))
    assert (state.count, state.hyperparams["learning_rate"]) == (10, 0.25)


@pytest.mark.parametrize(("size", "expected_steps"), [(2, 5), (3, 0)])
def test_tracker_log_is_reset_only_if_the_model_has_grown(size, expected_steps):
    tx, params = emaopt.posthoc.track(), jnp.ones(2)
    _, old = train(tx, 5, (params, tx.init(params)))
    state = carry_over(old, tx.init(jnp.ones(size)))
    assert state.track_log.logged_steps == expected_steps
    assert state.narrow_track.tracked_clock.step == 5


def test_train_state_migrates_with_its_step():
    old = TrainState.create(apply_fn=None, params=PARAMS, tx=optax.adam(0.1))
    old = old.apply_gradients(grads=PARAMS)
    tx = optax.chain(emaopt.adam(0.1), emaopt.ema(0.9))
    state = carry_over(old, TrainState.create(apply_fn=None, params=old.params, tx=tx))
    assert state.step == 1
    result, expected = (x.apply_gradients(grads=PARAMS).params for x in (state, old))
    chex.assert_trees_all_close(result, expected, rtol=1e-4)


@pytest.mark.parametrize("is_restored", [False, True])
def test_average_can_be_added_to_a_trained_nnx_optimizer(is_restored, tmp_path):
    @nnx.jit
    def step(model, optimizer):
        gradients = nnx.grad(lambda m: jnp.sin(m(jnp.ones(2))).sum())(model)
        optimizer.update(model, gradients)

    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    old = nnx.Optimizer(model, optax.adam(COSINE_SCHEDULE), wrt=nnx.Param)
    for _ in range(5):
        step(model, old)
    reference_model, kernels = nnx.clone(model), []
    tx = optax.chain(emaopt.adam(COSINE_SCHEDULE), emaopt.polyak())
    source = restore_with_orbax(nnx.state(old), tmp_path) if is_restored else old
    optimizer = carry_over(source, nnx.Optimizer(model, tx, wrt=nnx.Param))
    assert optimizer.step[...] == 5
    for _ in range(3):
        step(model, optimizer)
        step(reference_model, old)
        kernels.append(reference_model.kernel[...])
    assert_allclose(model.kernel[...], kernels[-1], atol=1e-6)
    averaged = emaopt.nnx.averaged_model(model, optimizer)
    assert_allclose(averaged.kernel[...], np.mean(kernels, axis=0), atol=1e-6)


ADAM, EMA = emaopt.adam(0.1), emaopt.ema(0.9)
TWO_AVERAGES = optax.chain(EMA, emaopt.polyak())


@for_each_restore
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (optax.chain(ADAM, EMA), ADAM, "no state that matches .*lagged_average"),
        (optax.adam(COSINE_SCHEDULE), ADAM, r"no state that matches .*\(count\) at 1"),
        (optax.lion(0.1), ADAM, "no state that matches .*(mu|count)"),
        (ADAM, emaopt.rmsprop(0.1, centered=True), "no state that matches .*mu_weight"),
        (EMA, TWO_AVERAGES, "at 0 and .* at 1 in new is ambiguous"),
        (TWO_AVERAGES, EMA, "at 0 and .* at 1 in old .* ambiguous"),
        (ADAM, OPTIMIZERS["partition"](emaopt), "ambiguous"),
        (
            ADAM,
            optax.masked(ADAM, {"kernel": True, "bias": False}),
            "bias.* new has no leaf at that path",
        ),
    ],
    ids=range(8),
)
def test_unmatched_or_ambiguous_state_raises(old, new, message, restore, tmp_path):
    with pytest.raises(ValueError, match=message):
        carry_over(restore(old.init(PARAMS), tmp_path), new.init(PARAMS))


def test_state_with_the_same_fields_but_another_class_raises():
    with pytest.raises(ValueError, match=r"no state that matches .*ScaleByBeliefState"):
        carry_over(optax.adabelief(0.1).init(PARAMS), ADAM.init(PARAMS))


@pytest.mark.parametrize(
    ("old", "message"),
    [
        (jnp.ones(3), r"'0/(mu|nu)/w' with shape \(3,\).* \(2,\)"),
        (jnp.ones((1, 1)), r"with shape \(1, 1\)"),
        (jnp.ones(2, jnp.complex64), "'0/mu/w' as complex"),
    ],
)
def test_leaf_with_an_incompatible_shape_or_dtype_raises(old, message):
    with pytest.raises(ValueError, match=message):
        carry_over(ADAM.init({"w": old}), ADAM.init({"w": jnp.ones(2)}))


def test_new_without_concrete_arrays_raises():
    with pytest.raises(TypeError, match="concrete arrays"):
        carry_over(ADAM.init(PARAMS), jax.eval_shape(ADAM.init, PARAMS))
    with pytest.raises(TypeError, match="concrete arrays"):
        carry_over(ADAM.init(PARAMS), ADAM)
