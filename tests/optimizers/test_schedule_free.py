"""`schedule_free` against Optax's, and against a float64 reference of z, x and y."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from loops import make_random_tree, make_step
from numpy.testing import assert_allclose
from round_trips import round_trip_orbax

import emaopt
from emaopt import posthoc, profiles

PARAMS = make_random_tree(0)
RATE, WEIGHT_DECAY = 0.05, 0.1
SGD = optax.chain(optax.add_decayed_weights(WEIGHT_DECAY), optax.sgd(RATE))


def make_targets(step_count, size=8):
    noise = np.random.default_rng(0).normal(size=(step_count, size))
    return (1 + noise).astype(np.float32)


def fit_targets(tx, targets, dtype="float32"):
    """Returns the params and the state after descending ½‖params − target‖²."""

    def take_step(carry, target):
        gradient = (carry[0] - target).astype(dtype)
        return make_step(tx)(*carry, gradient), None

    params = jnp.full(targets.shape[1:], 2, dtype)
    return lax.scan(take_step, (params, tx.init(params)), targets)[0]


def compute_reference(targets, compute_weight, compute_beta):
    """Returns y and x for `SGD`. `compute_weight(k)` is the k-th iterate's in x."""
    x = y = z = np.full(targets.shape[1:], 2.0)
    for count, target in enumerate(targets):
        z = z - RATE * (y - target + WEIGHT_DECAY * z)
        x = x + compute_weight(count + 1) * (z - x)
        y = z + compute_beta(count) * (x - z)
    return y, x


def train(tx, step_count=6, params=PARAMS):
    state = tx.init(params)
    for _ in range(step_count):
        gradients = jax.tree.map(jnp.sin, params)
        params, state = make_step(tx)(params, state, gradients)
    return params, state


@pytest.mark.parametrize("inner", [optax.sgd(RATE), optax.adam(RATE, b1=0.0)])
def test_polyak_profile_equals_optax(inner):
    targets = make_targets(1_000)
    tx = emaopt.schedule_free(inner, profiles.polyak(), interpolation=0.9)
    params, state = fit_targets(tx, targets)
    peer = optax.contrib.schedule_free(inner, RATE, b1=0.9)
    expected_params, peer_state = fit_targets(peer, targets)
    expected = optax.contrib.schedule_free_eval_params(peer_state, expected_params)
    assert_allclose(params, expected_params, rtol=1e-4)
    assert_allclose(emaopt.averaged_params(state, params), expected, rtol=1e-4)


LERP_WEIGHTS = {
    "power": (profiles.power_ema((1 / 18) ** 0.5), lambda k: 1 - (1 - 1 / k) ** 2),
    "polyak": (profiles.polyak(start=100), lambda k: 1 / max(k - 100, 1)),
    "ema": (profiles.ema(0.999), lambda k: 0.001 / (1 - 0.999**k)),
    "initial": (profiles.ema(0.99, init="initial_params"), lambda k: 0.01),
    "swa": (profiles.swa(period=7), lambda k: 1 if k < 7 else (k % 7 == 0) * 7 / k),
}


@pytest.mark.parametrize(
    ("profile", "compute_weight"), LERP_WEIGHTS.values(), ids=LERP_WEIGHTS
)
@pytest.mark.parametrize(
    "beta",
    [0.0, 0.8, 1.0, lambda count: 0.95 - 0.4 / (1 + count % 50)],
    ids=["0", "0.8", "1", "scheduled"],
)
@pytest.mark.usefixtures("x64")
def test_sequences_match_the_reference(profile, compute_weight, beta):
    targets = make_targets(200)
    tx = emaopt.schedule_free(SGD, profile, interpolation=beta)
    params, state = fit_targets(tx, targets, "float64")
    compute_beta = beta if callable(beta) else lambda _: beta
    y, x = compute_reference(targets, compute_weight, compute_beta)
    assert_allclose(params, y, rtol=1e-10)
    assert_allclose(emaopt.averaged_params(state, params), x, rtol=1e-10)


@pytest.mark.parametrize("name", ["power", "polyak", "ema"])
def test_float32_matches_the_reference_over_a_long_run(name):
    def compute_beta(count):
        return 1 - 0.3 * (1 + count / 200) ** -0.3

    (profile, compute_weight), targets = LERP_WEIGHTS[name], make_targets(100_000)
    tx = emaopt.schedule_free(SGD, profile, interpolation=compute_beta)
    params, state = fit_targets(tx, targets)
    y, x = compute_reference(targets, compute_weight, compute_beta)
    assert_allclose(params, y, rtol=1e-4)
    assert_allclose(emaopt.averaged_params(state, params), x, rtol=1e-4)


@pytest.mark.parametrize("state_dtype", [None, "bfloat16"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_params_take_steps_below_their_spacing(dtype, state_dtype):
    tx = emaopt.schedule_free(
        optax.sgd(1e-4), profiles.polyak(), state_dtype=state_dtype
    )
    params = jnp.full(1_024, 1.5, dtype)
    params, state = lax.fori_loop(
        0,
        1_000,
        lambda _, carry: make_step(tx)(*carry, jnp.ones_like(params)),
        (params, tx.init(params)),
    )
    average = emaopt.averaged_params(state, params, dtype="float32")
    assert 1.5 - average.mean() == pytest.approx(0.05, abs=0.001)


def test_optimizer_receives_float32_iterates_and_the_extra_args():
    calls = []

    def update(updates, state, params, *, value):
        calls.append((updates, params))
        return value * updates, state

    inner = optax.GradientTransformationExtraArgs(lambda _: (), update)
    tx = emaopt.schedule_free(inner, profiles.polyak(), interpolation=0.5)
    params = jnp.zeros((), jnp.bfloat16)
    state = tx.init(params)
    for _ in range(4):
        params, state = make_step(tx)(params, state, jnp.ones_like(params), value=2)
    assert [float(iterate) for _, iterate in calls] == pytest.approx([0, 2, 4, 6])
    assert {leaf.dtype for leaf in jax.tree.leaves(calls)} == {np.dtype("float32")}


def test_complex_params_follow_their_real_and_imaginary_parts():
    tx, targets = emaopt.schedule_free(optax.sgd(RATE)), make_targets(20)
    params, state = fit_targets(tx, targets + 1j * (targets - 2), "complex64")
    expected = emaopt.averaged_params(*fit_targets(tx, targets)[::-1])
    average = emaopt.averaged_params(state, params)
    assert_allclose(average, expected + 1j * (expected - 2), atol=1e-5)


@pytest.mark.parametrize(
    "tx",
    [
        emaopt.schedule_free(optax.adam(0.1)),
        emaopt.schedule_free_adamw(0.1, weight_decay=0.1),
        emaopt.schedule_free_muon(0.1, weight_decay=0.1),
    ],
    ids=["wrapper", "adamw", "muon"],
)
def test_equinox_model_needs_no_filter(tx):
    model = eqx.nn.MLP(2, 1, 3, 1, key=jax.random.key(0))

    def train_model(select_params):
        trained, state = model, tx.init(select_params(model))
        for _ in range(3):
            gradients = eqx.filter_grad(lambda m: m(jnp.ones(2)).sum())(trained)
            updates, state = tx.update(gradients, state, select_params(trained))
            trained = eqx.apply_updates(trained, updates)
        return emaopt.averaged_params(state, trained)

    expected = train_model(lambda m: eqx.filter(m, eqx.is_array))
    assert eqx.tree_equal(train_model(lambda m: m), expected)
    assert not eqx.tree_equal(expected, model)


def test_integer_leaf_is_copied_and_none_gradient_leaves_a_param_unchanged():
    tx = emaopt.schedule_free_adamw(0.1)
    params = {"w": jnp.ones(2), "frozen": jnp.ones(2), "n": jnp.arange(2)}
    gradients = {"w": jnp.ones(2), "frozen": None, "n": None}
    updates, state = tx.update(gradients, tx.init(params), params)
    assert updates["frozen"] is updates["n"] is None
    average = emaopt.averaged_params(state, params)
    chex.assert_trees_all_equal(average, params)


WRAPPER = emaopt.schedule_free(optax.adam(0.1))
COMPOSITIONS = {
    "chain": optax.chain(optax.clip(10.0), WRAPPER, optax.clip(10.0)),
    "named_chain": optax.named_chain(("optimizer", WRAPPER)),
    "apply_if_finite": optax.apply_if_finite(WRAPPER, 3),
    "stochastic_rounding": emaopt.stochastic_rounding(WRAPPER),
    "tracker_before": optax.chain(posthoc.track(), WRAPPER),
    "tracker_after": optax.chain(WRAPPER, posthoc.track()),
    "partition": optax.partition(
        {"a": WRAPPER, "b": WRAPPER}, {"kernel": "a", "bias": "b"}
    ),
}


@pytest.mark.parametrize("tx", COMPOSITIONS.values(), ids=COMPOSITIONS)
def test_average_is_found_in_a_composition_and_its_checkpoint(tx, tmp_path):
    expected = emaopt.averaged_params(*train(WRAPPER)[::-1])
    params, state = train(tx)
    assert not np.allclose(params["bias"], expected["bias"], rtol=1e-3)
    for stored in (state, round_trip_orbax(state, None, tmp_path)):
        actual = emaopt.averaged_params(stored, params)
        chex.assert_trees_all_close(actual, expected, rtol=1e-6)


def test_leaves_outside_its_partition_may_have_another_average():
    averaged_sgd = optax.chain(optax.sgd(0.1), emaopt.polyak())
    transforms = {"kernel": WRAPPER, "bias": averaged_sgd}
    tx = optax.partition(transforms, {name: name for name in PARAMS})
    actual = emaopt.averaged_params(*train(tx)[::-1])
    for name, part in transforms.items():
        expected = emaopt.averaged_params(*train(part)[::-1])
        assert_allclose(actual[name], expected[name], rtol=1e-6)


def test_second_average_of_the_same_leaves_must_be_selected():
    params, state = train(optax.chain(WRAPPER, emaopt.polyak()))
    with pytest.raises(ValueError, match=r"Two averages cover"):
        emaopt.averaged_params(state, params)
    expected = emaopt.averaged_params(*train(WRAPPER)[::-1])
    chex.assert_trees_all_close(emaopt.averaged_params(state[0], params), expected)


def test_tracker_records_averages_of_the_params(tmp_path):
    profile = profiles.power_ema(0.08)
    params, state = train(
        optax.chain(WRAPPER, posthoc.track(), emaopt.average(profile))
    )
    posthoc.Recorder(tmp_path).save(state, params)
    expected = emaopt.averaged_params(state[2], params)
    actual = posthoc.load(tmp_path).average(profile)
    chex.assert_trees_all_close(actual, expected, rtol=1e-5)


@pytest.mark.parametrize("average", [emaopt.polyak(), posthoc.track(), WRAPPER])
def test_average_inside_the_wrapper_is_rejected(average):
    tx = emaopt.schedule_free(optax.chain(optax.sgd(0.1), average))
    with pytest.raises(ValueError, match="chain it after schedule_free"):
        tx.init(PARAMS)


@pytest.mark.parametrize("is_restored", [False, True])
def test_averaged_params_reads_the_state_of_optax(is_restored, tmp_path):
    peer = optax.contrib.schedule_free_adamw(0.1)
    params, state = train(optax.chain(optax.clip(1.0), peer))
    expected = optax.contrib.schedule_free_eval_params(state[1], params)
    stored = round_trip_orbax(state, None, tmp_path) if is_restored else state
    actual = emaopt.averaged_params(stored, params)
    chex.assert_trees_all_close(actual, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"interpolation": 1.5}, ValueError, r"interpolation must be .* got 1.5"),
        ({"profile": 0.999}, TypeError, "profile must come from emaopt.profiles"),
        ({"state_dtype": "8bit"}, TypeError, "only for Adam"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, error, message):
    with pytest.raises(error, match=message):
        emaopt.schedule_free(SGD, **arguments)


def test_update_without_params_raises():
    with pytest.raises(ValueError, match="params is None"):
        WRAPPER.update(PARAMS, WRAPPER.init(PARAMS))
