"""`stochastic_rounding(optimizer)` runs `optimizer` in float32 and rounds once."""

from pathlib import Path

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from jax import lax
from layers import SingleParamModel
from loops import make_step
from round_trips import round_trip_flax, round_trip_orbax

import emaopt

PARAMS = jnp.full((32, 32), 1.5, jnp.bfloat16)
ONES = jnp.ones_like(PARAMS)
ULP = 2.0**-7  # of bfloat16, between 1 and 2
SCHEDULE_FREE = optax.contrib.schedule_free_adamw(1e-4)


def train(tx, step_count, params=PARAMS, state=None, gradients=ONES):
    """Returns the params and the state after `step_count` constant `gradients`."""
    carry = params, tx.init(params) if state is None else state
    return lax.fori_loop(
        0, step_count, lambda _, c: make_step(tx)(*c, gradients), carry
    )


def compute_displacement(params):
    return 1.5 - np.asarray(params, np.float64).mean()


def make_chained_state(optimizer, step_count):
    """Returns a state of the former `optax.chain(optimizer, stochastic_rounding())`."""
    counter = emaopt.StochasticRoundingState(jnp.int32(step_count))
    return train(optimizer, step_count)[1], counter


@pytest.mark.parametrize(
    "clip",
    [
        optax.clip(2e-4),
        optax.clip_by_block_rms(2e-4),
        optax.clip_by_global_norm(32 * 2e-4),
    ],
    ids=["elementwise", "block_rms", "global_norm"],
)
@pytest.mark.parametrize("state_dtype", [None, "8bit"])
def test_clip_above_the_true_step_has_no_effect(clip, state_dtype):
    adam = emaopt.adam(1e-4, state_dtype=state_dtype)
    params, _ = train(emaopt.stochastic_rounding(optax.chain(adam, clip)), 1_000)
    assert compute_displacement(params) == pytest.approx(0.1, abs=0.001)


@pytest.mark.parametrize(("step_count", "expected"), [(1_000, 0.05), (4_000, 0.2)])
def test_evaluation_params_of_schedule_free_adamw_move(step_count, expected):
    params, (state, _) = train(emaopt.stochastic_rounding(SCHEDULE_FREE), step_count)
    evaluation_params = optax.contrib.schedule_free_eval_params(state, params)
    # This optimizer's steps depend on earlier rounding errors, which leaves a bias of
    # about 0.3 ulps. It does not grow with the displacement.
    assert compute_displacement(evaluation_params) == pytest.approx(
        expected, abs=ULP / 2
    )
    assert np.std(evaluation_params) < ULP


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adamw(1e-3),
        optax.contrib.muon(1e-2),
        optax.contrib.schedule_free_adamw(2e-3),
    ],
    ids=["adamw", "muon", "schedule_free_adamw"],
)
def test_bfloat16_run_follows_float32_run(optimizer):
    target = 1.5 + np.random.default_rng(0).normal(size=PARAMS.shape).astype("float32")

    def compute_loss(params):
        return jnp.mean((params - target) ** 2)

    def compute_loss_decreases(tx, params):
        def take_step(carry, _):
            carry = make_step(tx)(*carry, jax.grad(compute_loss)(carry[0]))
            return carry, compute_loss(params) - compute_loss(carry[0])

        return lax.scan(take_step, (params, tx.init(params)), length=400)[1][99::100]

    expected = compute_loss_decreases(optimizer, PARAMS.astype("float32"))
    actual = compute_loss_decreases(emaopt.stochastic_rounding(optimizer), PARAMS)
    np.testing.assert_allclose(actual, expected, rtol=0.02)
    assert compute_loss_decreases(optimizer, PARAMS)[-1] < expected[-1] / 2


def test_optimizer_receives_float32_and_the_extra_args():
    calls = []

    def init(params):
        calls.append(params)
        return optax.EmptyState()

    def update(updates, state, params, *, value):
        calls.extend([updates, params])
        return optax.tree.scale(value, updates), state

    tx = emaopt.stochastic_rounding(optax.GradientTransformationExtraArgs(init, update))
    params = [jnp.ones(2, dtype) for dtype in ("bfloat16", "float16", "int32")]
    updates, _ = tx.update(params, tx.init(params), params, value=2)
    dtypes = [[leaf.dtype for leaf in tree] for tree in calls]
    assert dtypes == [["float32", "float32", "int32"]] * 3
    chex.assert_trees_all_equal(updates, optax.tree.scale(2, params))


def test_float32_params_get_the_updates_of_the_optimizer():
    params, optimizer = PARAMS.astype("float32"), optax.adamw(1e-3)
    actual = train(emaopt.stochastic_rounding(optimizer), 5, params, gradients=params)
    expected = train(optimizer, 5, params, gradients=params)
    chex.assert_trees_all_equal((actual[0], actual[1][0]), expected)


def test_call_without_an_optimizer_raises_with_the_replacement():
    with pytest.raises(TypeError, match=r"by emaopt.stochastic_rounding\(optimizer\)"):
        emaopt.stochastic_rounding()


def test_init_accepts_abstract_params_and_tree_map_params():
    tx = emaopt.stochastic_rounding(optax.adam(1e-3))
    state = tx.init(jax.ShapeDtypeStruct(PARAMS.shape, PARAMS.dtype))
    chex.assert_trees_all_equal_shapes_and_dtypes(state, tx.init(PARAMS))
    assert optax.tree_map_params(tx, lambda _: "param", state)[0][0].nu == "param"


SGD = optax.sgd(1e-4)
COMPOSITIONS = {
    "multi_steps_inside": (emaopt.stochastic_rounding(optax.MultiSteps(SGD, 4)), 0.025),
    "multi_steps_outside": (
        optax.MultiSteps(emaopt.stochastic_rounding(SGD), 4),
        0.025,
    ),
    "finite_inside": (emaopt.stochastic_rounding(optax.apply_if_finite(SGD, 3)), 0.1),
    "masked_inside": (emaopt.stochastic_rounding(optax.masked(SGD, True)), 0.1),
    "masked_outside": (optax.masked(emaopt.stochastic_rounding(SGD), True), 0.1),
    "injected": (
        emaopt.stochastic_rounding(optax.inject_hyperparams(emaopt.adam)(1e-4)),
        0.1,
    ),
    "nested": (emaopt.stochastic_rounding(emaopt.stochastic_rounding(SGD)), 0.1),
}


@pytest.mark.parametrize(("tx", "expected"), COMPOSITIONS.values(), ids=COMPOSITIONS)
def test_composition_with_optax_wrappers_preserves_the_displacement(tx, expected):
    assert compute_displacement(train(tx, 1_000)[0]) == pytest.approx(
        expected, rel=0.02
    )


@pytest.mark.parametrize(
    "average",
    [
        emaopt.ema(0.9),
        emaopt.ema(0.9, every=3, state_dtype="bfloat16"),
        emaopt.posthoc.track(),
    ],
    ids=["ema", "bfloat16_state", "track"],
)
def test_average_is_the_same_inside_and_outside(average):
    inside = emaopt.stochastic_rounding(optax.chain(SGD, average))
    outside = optax.chain(emaopt.stochastic_rounding(SGD), average)
    params, ((_, actual), _) = train(inside, 100)
    expected_params, (_, expected) = train(outside, 100)
    chex.assert_trees_all_equal((params, actual), (expected_params, expected))


def test_recorder_saves_a_tracker_inside(tmp_path):
    tx = emaopt.stochastic_rounding(optax.chain(SGD, emaopt.posthoc.track()))
    params, state = PARAMS, None
    for _ in range(2):
        params, state = train(tx, 50, params, state)
        emaopt.posthoc.Recorder(tmp_path).save(state, params)
    run = emaopt.posthoc.load(tmp_path)
    assert run.steps == [50, 100]
    actual = run.average(emaopt.profiles.power_ema(0.08))
    np.testing.assert_allclose(
        np.float32(actual),
        np.float32(emaopt.averaged_params(state, params)),
        atol=ULP,
    )


@pytest.mark.parametrize("is_inside", [False, True])
def test_switch_moves_the_params_to_the_average(is_inside):
    chain = optax.chain(SGD, emaopt.polyak())
    if is_inside:
        tx = emaopt.stochastic_rounding(emaopt.switch_to_average(chain, 1_000))
    else:
        tx = emaopt.switch_to_average(emaopt.stochastic_rounding(chain), 1_000)
    params, state = train(tx, 1_000)
    assert compute_displacement(params) == pytest.approx(0.05, abs=0.001)
    average = emaopt.averaged_params(state, params, dtype="float32")
    assert abs(average - params).max() < ULP


def test_nnx_and_equinox_give_the_params_of_a_plain_array():
    tx = emaopt.stochastic_rounding(emaopt.adamw(1e-3, state_dtype="bfloat16"))
    model, layers = SingleParamModel(PARAMS), [PARAMS, jax.nn.relu]
    optimizer, state = nnx.Optimizer(model, tx, wrt=nnx.Param), tx.init(layers)
    for _ in range(3):
        optimizer.update(model, nnx.state(SingleParamModel(ONES)))
        updates, state = tx.update([ONES, None], state, layers)
        layers = eqx.apply_updates(layers, updates)
    chex.assert_trees_all_equal(train(tx, 3)[0], model.w[...], layers[0], strict=True)


def test_stored_state_of_the_former_chain_restores():
    stored = (Path(__file__).parents[1] / "fixtures/format_2/8bit.msgpack").read_bytes()
    tx = emaopt.stochastic_rounding(emaopt.adamw(0.1, state_dtype="8bit"))
    params = jnp.ones(64, jnp.bfloat16)
    state = serialization.from_bytes(tx.init(params), stored)
    gradients = np.logspace(-10, 4, 64, dtype=np.float32)
    _, ((actual, *_), counter) = tx.update(gradients, state, params)
    _, (expected, *_) = emaopt.adamw(0.1, state_dtype="8bit").update(
        gradients, state[0], params
    )
    assert actual.count == counter.rounding_index == 11
    chex.assert_trees_all_equal(actual, expected)


@pytest.mark.parametrize("round_trip", [round_trip_flax, round_trip_orbax])
@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [(optax.adamw(1e-4), 0.1), (SCHEDULE_FREE, 0.055)],
    ids=["adamw", "schedule_free"],
)
def test_bfloat16_state_of_the_former_chain_continues_in_float32(
    optimizer, expected, round_trip, tmp_path
):
    tx = emaopt.stochastic_rounding(optimizer)
    state = round_trip(make_chained_state(optimizer, 3), tx.init(PARAMS), tmp_path)
    params, state = jax.jit(make_step(tx))(PARAMS, state, ONES)
    chex.assert_trees_all_equal_dtypes(state, tx.init(PARAMS))
    params, _ = train(tx, 999, params, state)
    assert compute_displacement(params) == pytest.approx(expected, abs=ULP / 2)


@pytest.mark.parametrize(
    "optimizer", [emaopt.sgd(1e-4), optax.adamw(1e-4)], ids=["sgd", "adamw"]
)
@pytest.mark.parametrize("is_restored", [False, True])
def test_carry_over_migrates_the_former_chain(optimizer, is_restored):
    old = make_chained_state(optimizer, 3)
    if is_restored:
        old = serialization.msgpack_restore(serialization.to_bytes(old))
    tx = emaopt.stochastic_rounding(optimizer)
    params, (_, counter) = train(
        tx, 1_000, state=emaopt.carry_over(old, tx.init(PARAMS))
    )
    assert counter.rounding_index == 1_003
    assert compute_displacement(params) == pytest.approx(0.1, rel=0.02)


def test_carry_over_migrates_a_former_chain_of_three():
    adam_state, counter = make_chained_state(emaopt.adam(1e-4), 3)
    tx = emaopt.stochastic_rounding(optax.chain(emaopt.adam(1e-4), optax.clip(1.0)))
    state = emaopt.carry_over(
        (adam_state, optax.EmptyState(), counter), tx.init(PARAMS)
    )
    chex.assert_trees_all_equal(state, ((adam_state, optax.EmptyState()), counter))
