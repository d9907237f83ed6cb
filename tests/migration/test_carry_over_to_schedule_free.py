"""`carry_over` moves a run to a schedule-free optimizer without a jump in the loss."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from loops import make_random_tree, make_step

import emaopt

PARAMS, TARGET = make_random_tree(0), make_random_tree(1)
OPTAX_ADAMW = optax.contrib.schedule_free_adamw(0.05, 5)

parametrize_restore = pytest.mark.parametrize(
    "restore",
    [lambda x: x, lambda x: serialization.msgpack_restore(serialization.to_bytes(x))],
    ids=["live", "restored"],
)


def compute_loss(params):
    return optax.tree.norm(optax.tree.sub(params, TARGET), squared=True)


def train(tx, step_count, params=PARAMS, state=None):
    carry, take_step = (params, state or tx.init(params)), jax.jit(make_step(tx))
    for _ in range(step_count):
        carry = take_step(*carry, jax.grad(compute_loss)(carry[0]))
    return carry


def assert_loss_falls_smoothly(tx, params, state, initial_loss):
    losses = [initial_loss]
    for _ in range(10):
        params, state = train(tx, 1, params, state)
        losses.append(compute_loss(emaopt.averaged_params(state, params)))
    ratios = np.divide(losses[1:], losses[:-1])
    assert 0.8 < ratios.min() <= ratios.max() < 1


@parametrize_restore
@pytest.mark.parametrize("state_dtype", [None, "8bit"])
@pytest.mark.parametrize(
    "old_tx",
    [optax.adamw(0.02), emaopt.adamw(optax.cosine_decay_schedule(0.02, 100))],
    ids=["optax", "emaopt"],
)
def test_run_moves_from_adamw(old_tx, state_dtype, restore):
    params, old = train(old_tx, 20)
    tx = emaopt.schedule_free_adamw(0.02, state_dtype=state_dtype)
    state = emaopt.carry_over(restore(old), tx.init(params))
    assert state.inner_state[0].count == 20
    chex.assert_trees_all_equal(emaopt.averaged_params(state, params), params)
    assert_loss_falls_smoothly(tx, params, state, compute_loss(params))


@parametrize_restore
@pytest.mark.parametrize(("state_dtype", "atol"), [(None, 1e-6), ("8bit", 1e-3)])
def test_run_moves_from_schedule_free_adamw_of_optax(state_dtype, atol, restore):
    params, old = train(OPTAX_ADAMW, 20)
    expected = optax.contrib.schedule_free_eval_params(old, params)
    tx = emaopt.schedule_free_adamw(0.05, 5, state_dtype=state_dtype)
    state = emaopt.carry_over(restore(old), tx.init(params), params=params)
    assert state.iterate_clock.step == state.inner_state[0].count == 20
    actual = emaopt.averaged_params(state, params)
    chex.assert_trees_all_close(actual, expected, atol=atol)
    assert_loss_falls_smoothly(tx, params, state, compute_loss(expected))


def test_same_settings_continue_the_trajectory_of_optax():
    inner = optax.adam(0.05, b1=0.0)
    old_tx = optax.chain(optax.clip(1.0), optax.contrib.schedule_free(inner, 0.05))
    wrapper = emaopt.schedule_free(inner, emaopt.profiles.polyak(), interpolation=0.9)
    tx = optax.chain(optax.clip(1.0), wrapper)
    params, old = train(old_tx, 20)
    state = emaopt.carry_over(old, tx.init(params), params=params)
    actual, _ = train(tx, 20, params, state)
    chex.assert_trees_all_close(actual, train(old_tx, 40)[0], atol=1e-5)


def test_nnx_optimizer_moves_from_optax():
    model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    old = nnx.Optimizer(model, OPTAX_ADAMW, wrt=nnx.Param)
    for _ in range(8):
        old.update(model, nnx.grad(lambda m: m(jnp.ones(3)).sum())(model))
    expected = emaopt.nnx.averaged_model(model, old)
    assert not np.allclose(expected.bias[...], model.bias[...], atol=1e-3)
    new = nnx.Optimizer(model, emaopt.schedule_free_adamw(0.05, 5), wrt=nnx.Param)
    new = emaopt.carry_over(old, new, params=nnx.state(model, nnx.Param))
    actual = emaopt.nnx.averaged_model(model, new)
    chex.assert_trees_all_close(nnx.state(actual), nnx.state(expected), atol=1e-6)


@parametrize_restore
@pytest.mark.parametrize(
    "alias", [emaopt.schedule_free_adamw, emaopt.schedule_free_muon]
)
def test_run_changes_its_state_dtype(alias, restore):
    params, old = train(alias(0.05), 20)
    state = emaopt.carry_over(
        restore(old), alias(0.05, state_dtype="8bit").init(params)
    )
    assert state.lagged_offset["bias"].dtype == jnp.bfloat16
    expected = emaopt.averaged_params(old, params)
    actual = emaopt.averaged_params(state, params)
    chex.assert_trees_all_close(actual, expected, atol=1e-3)


def test_state_of_optax_without_params_raises():
    params, old = train(OPTAX_ADAMW, 1)
    with pytest.raises(ValueError, match=r"carry_over\(old, new, params=params\)"):
        emaopt.carry_over(old, emaopt.schedule_free_adamw(0.05).init(params))
