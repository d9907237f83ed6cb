"""`averaged_params`, with the average at each position in an Optax state."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from loops import compute_tree_mean, make_random_tree, make_step
from numpy.testing import assert_array_equal

import emaopt

SGD, POLYAK = optax.sgd(0.1), emaopt.polyak()
AVERAGED_SGD = optax.chain(SGD, POLYAK)
ONLY_KERNEL = {"kernel": True, "bias": False}


def train(tx, step_count=6, project=lambda params: params, **extra_args):
    """Returns the params after each step, and the final state."""
    params, history = make_random_tree(0), []
    state, step = tx.init(params), jax.jit(make_step(tx))
    for k in range(1, step_count + 1):
        params, state = step(params, state, make_random_tree(k), **extra_args)
        history.append(params := project(params))
    return history, state


def assert_average_equals(state, params, expected):
    result = emaopt.averaged_params(state, params)
    chex.assert_trees_all_close(result, expected, atol=1e-6)


COMPOSITIONS = {
    "last": AVERAGED_SGD,
    "first": optax.chain(POLYAK, SGD),
    "before_freeze": optax.chain(SGD, POLYAK, optax.freeze(ONLY_KERNEL)),
    "before_plateau": optax.chain(
        SGD, POLYAK, optax.contrib.reduce_on_plateau(patience=1, factor=0.5)
    ),
    "named_chain": optax.named_chain(("sgd", SGD), ("mean", POLYAK)),
    "injected": optax.chain(SGD, optax.inject_hyperparams(emaopt.polyak)()),
    "partition": optax.partition(
        {"a": AVERAGED_SGD, "b": optax.chain(emaopt.adam(0.1), POLYAK)},
        {"kernel": "a", "bias": "b"},
    ),
    "frozen_partition": optax.partition(
        {True: AVERAGED_SGD, False: optax.set_to_zero()}, ONLY_KERNEL
    ),
    "schedule_free": optax.contrib.schedule_free(AVERAGED_SGD, 0.1),
}


@pytest.mark.parametrize("composition", COMPOSITIONS)
def test_average_is_the_mean_of_the_params_in_each_composition(composition):
    history, state = train(
        optax.with_extra_args_support(COMPOSITIONS[composition]), value=1.0
    )
    assert_average_equals(state, history[-1], compute_tree_mean(history))


def test_average_uses_params_projected_after_the_update():
    history, state = train(
        AVERAGED_SGD, project=lambda p: optax.tree.clip(p, -0.1, 0.1)
    )
    assert_average_equals(state, history[-1], compute_tree_mean(history))


def test_masked_leaves_come_from_the_params():
    history, state = train(optax.chain(SGD, optax.masked(POLYAK, ONLY_KERNEL)))
    expected = compute_tree_mean(history) | {"bias": history[-1]["bias"]}
    assert_average_equals(state, history[-1], expected)


def test_average_inside_multi_steps_skips_micro_steps():
    history, state = train(optax.MultiSteps(AVERAGED_SGD, 4), step_count=14)
    assert_average_equals(state, history[-1], compute_tree_mean(history[3::4]))


def test_apply_if_finite_counts_accepted_steps():
    tx, params, accepted = optax.apply_if_finite(AVERAGED_SGD, 9), jnp.zeros(()), []
    state, step = tx.init(params), jax.jit(make_step(tx))
    for gradient in (1.0, np.nan, np.inf, 2.0, np.nan, 3.0):
        params, state = step(params, state, gradient)
        if np.isfinite(gradient):
            accepted.append(params)
    assert_average_equals(state, params, compute_tree_mean(accepted))


def test_average_inside_lookahead_covers_the_fast_params():
    tx = optax.lookahead(AVERAGED_SGD, sync_period=2, slow_step_size=0.5)
    params, history = optax.LookaheadParams.init_synced(make_random_tree(0)), []
    state = tx.init(params)
    for k in range(5):
        params, state = make_step(tx)(params, state, make_random_tree(k))
        history.append(params.fast)
    assert_average_equals(state, params.fast, compute_tree_mean(history))


def test_average_accepts_the_extra_arguments_of_lbfgs():
    def compute_loss(params):
        return jnp.sum(params["kernel"] ** 4) + jnp.sum(params["bias"] ** 2)

    tx, params, history = optax.chain(optax.lbfgs(), POLYAK), make_random_tree(0), []

    @jax.jit
    def step(params, state):
        value, grad = jax.value_and_grad(compute_loss)(params)
        extra_args = {"value": value, "grad": grad, "value_fn": compute_loss}
        return make_step(tx)(params, state, grad, **extra_args)

    state = tx.init(params)
    for _ in range(3):
        params, state = step(params, state)
        history.append(params)
    assert_average_equals(state, params, compute_tree_mean(history))


def test_state_without_an_average_raises():
    with pytest.raises(ValueError, match=r"no average.*optax\.ema smooths"):
        emaopt.averaged_params(optax.ema(0.9).init(1.0), 1.0)


def test_two_averages_of_one_leaf_raise_unless_one_is_selected():
    tx = optax.named_chain(("sgd", SGD), ("fast", emaopt.ema(0.5)), ("slow", POLYAK))
    history, state = train(tx)
    with pytest.raises(ValueError, match=r"opt_state\['fast'\] and opt_state\['slow'"):
        emaopt.averaged_params(state, history[-1])
    assert_average_equals(state["slow"], history[-1], compute_tree_mean(history))


def test_dtype_applies_to_real_floats_only():
    params = {"w": jnp.ones(2), "frozen": 1.0, "n": jnp.int32(3), "z": jnp.array(1j)}
    tx = optax.masked(POLYAK, {"w": True, "frozen": False, "n": True, "z": True})
    result = emaopt.averaged_params(tx.init(params), params, dtype="bfloat16")
    dtypes = {name: leaf.dtype.name for name, leaf in result.items()}
    assert dtypes == {
        "w": "bfloat16",
        "frozen": "bfloat16",
        "n": "int32",
        "z": "complex64",
    }
    with pytest.raises(TypeError, match=r"dtype .* got 'int32'"):
        emaopt.averaged_params(tx.init(params), params, dtype="int32")


def test_result_aliases_no_buffer_of_the_params():
    params = make_random_tree(0) | {"n": jnp.arange(3)}
    tx = optax.masked(POLYAK, ONLY_KERNEL | {"n": True})
    expected = jax.tree.map(np.array, params)
    result = emaopt.averaged_params(tx.init(params), params)
    jax.tree.map(lambda leaf: leaf.delete(), params)
    chex.assert_trees_all_equal(result, expected)


@pytest.mark.cpu_only
def test_result_has_the_sharding_of_the_params():
    history, state = train(AVERAGED_SGD)
    mesh = Mesh(np.array(jax.devices("cpu")[:2]), ("x",))
    specs = {"kernel": PartitionSpec(None, "x"), "bias": PartitionSpec("x")}
    shardings = {name: NamedSharding(mesh, spec) for name, spec in specs.items()}
    result = emaopt.averaged_params(state, jax.device_put(history[-1], shardings))
    assert {name: leaf.sharding for name, leaf in result.items()} == shardings
    chex.assert_trees_all_close(result, compute_tree_mean(history), atol=1e-6)


@pytest.mark.filterwarnings("ignore:Sharding info not provided")
@pytest.mark.parametrize("composition", ["last", "partition", "injected"])
def test_average_is_found_in_a_state_restored_without_a_target(composition, tmp_path):
    history, state = train(COMPOSITIONS[composition])
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", {"state": state, "params": history[-1]})
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "run")
    assert_average_equals(
        restored["state"], restored["params"], compute_tree_mean(history)
    )

    flax_restored = serialization.msgpack_restore(serialization.to_bytes(state))
    assert_average_equals(flax_restored, history[-1], compute_tree_mean(history))


def test_leaves_named_value_are_not_mistaken_for_flax_boxes():
    params = {"value": jnp.ones(2), "head": {"value": {"value": 2.0, "kernel": 3.0}}}
    result = emaopt.averaged_params(POLYAK.init(params), params)
    jax.tree.map(assert_array_equal, result, params)


@pytest.mark.parametrize(("differentiable", "expected"), [(False, 50), (True, 0)])
def test_result_is_constant_unless_differentiable(differentiable, expected):
    tx = optax.chain(SGD, emaopt.ema(0.999, start=1000))

    def step(_, carry):
        def compute_loss(p):
            teacher = emaopt.averaged_params(carry[1], p, differentiable=differentiable)
            return (p - teacher - 1) ** 2 / 2

        return make_step(tx)(*carry, jax.grad(compute_loss)(carry[0]))

    params, _ = jax.lax.fori_loop(0, 500, step, (0.0, tx.init(0.0)))
    assert abs(params - expected) < 1e-3


def test_no_gradient_flows_through_a_masked_leaf():
    params = make_random_tree(0)
    state = optax.masked(POLYAK, ONLY_KERNEL).init(params)
    compute_grad = jax.grad(lambda p: optax.tree.sum(emaopt.averaged_params(state, p)))
    chex.assert_trees_all_equal(compute_grad(params), optax.tree.zeros_like(params))
