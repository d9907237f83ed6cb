"""With `offload=True`, averages stay in the host's pinned memory."""

import warnings

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from loops import make_random_tree, make_step
from round_trips import round_trip_flax, round_trip_orbax

import emaopt

PROFILE = emaopt.profiles.ema(0.9)
WRAPPERS = {
    "plain": lambda tx: tx,
    "switch": lambda tx: emaopt.switch_to_average(tx, 4),
    "apply_if_finite": lambda tx: optax.apply_if_finite(tx, 3),
}


def make_chain(offload, every=1):
    return optax.chain(
        optax.sgd(0.1),
        emaopt.average(PROFILE, every=every, offload=offload),
        emaopt.posthoc.track(every=every, offload=offload),
    )


def train(tx, params, state=None, wrap=jax.jit):
    step = wrap(make_step(tx))
    state = wrap(tx.init)(params) if state is None else state
    for _ in range(9):
        params, state = step(params, state, jax.tree.map(jnp.sin, params))
    return params, state


def get_memory_kinds(tree):
    leaves = jax.tree.leaves_with_path(tree)
    means = (x for path, x in leaves if x.ndim and "track_log" not in str(path))
    return {x.sharding.memory_kind for x in means}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("every", [1, 3])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_offloaded_average_stays_on_the_host_and_matches_the_device_average(
    wrapper, every, wrap
):
    tx = WRAPPERS[wrapper](make_chain(offload=True, every=every))
    device_tx = WRAPPERS[wrapper](make_chain(offload=False, every=every))
    params, state = train(tx, make_random_tree(0), wrap=wrap)
    device_params, device_state = train(device_tx, make_random_tree(0), wrap=wrap)
    stored = (
        optax.tree.get(state, "lagged_average"),
        optax.tree.get(state, "wide_track"),
    )
    assert get_memory_kinds(stored) == {"pinned_host"}
    result = wrap(emaopt.averaged_params)(state, params)
    assert get_memory_kinds((params, result)) == {"device"}
    expected = wrap(emaopt.averaged_params)(device_state, device_params)
    chex.assert_trees_all_equal(result, expected)


@pytest.mark.parametrize("restore", [round_trip_orbax, round_trip_flax])
def test_average_returns_to_the_host_after_a_restore(restore, tmp_path):
    tx = make_chain(offload=True, every=4)
    params, state = train(tx, make_random_tree(0))
    _, resumed = train(tx, params, restore(state, tx.init(params), tmp_path))
    assert get_memory_kinds(resumed) == {"pinned_host"}
    _, expected = train(tx, params, state)
    chex.assert_trees_all_equal(*jax.device_get((resumed, expected)))


@pytest.mark.cpu_only
def test_sharded_donated_state_records_the_same_snapshot_when_offloaded(tmp_path):
    mesh = Mesh(np.array(jax.devices("cpu")), "x")
    sharding = NamedSharding(mesh, PartitionSpec("x"))
    results = []
    for offload in (True, False):
        tx, params = (
            make_chain(offload, every=2),
            jax.device_put(jnp.arange(8.0), sharding),
        )
        state, step = tx.init(params), jax.jit(make_step(tx), donate_argnums=(0, 1))
        for _ in range(9):
            params, state = step(params, state, jnp.sin(params))
        kind = "pinned_host" if offload else "device"
        assert state[1].lagged_average.sharding == sharding.with_memory_kind(kind)
        with emaopt.posthoc.Recorder(tmp_path) as recorder:
            recorder.save(state, params)
        results.append(emaopt.posthoc.load(tmp_path).average(PROFILE))
    chex.assert_trees_all_equal(*results)


def test_transfers_occur_only_in_the_branch_that_updates_the_average():
    def count_transfers(jaxpr):
        """Counts `device_put`s in the branches that run when no update is due."""
        total = 0
        for equation in jaxpr.eqns:
            false_branch = equation.params.get("branches", [None])[0]
            if inner := equation.params.get("jaxpr") or false_branch:
                total += count_transfers(inner)
            else:
                total += equation.primitive.name == "device_put"
        return total

    tx, params = make_chain(offload=True, every=4), make_random_tree(0)
    jaxpr = jax.make_jaxpr(tx.update)(params, tx.init(params), params)
    assert str(jaxpr).count("device_put") > 0
    assert count_transfers(jaxpr) == 0


def test_average_returns_to_the_host_from_an_eval_shape_target(tmp_path):
    tx = make_chain(offload=True, every=4)
    params, state = train(tx, make_random_tree(0))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sharding info not provided")
        restored = round_trip_orbax(state, jax.eval_shape(tx.init, params), tmp_path)
    _, new_state = jax.jit(make_step(tx))(params, restored, params)
    assert get_memory_kinds(new_state) == {"pinned_host"}
    assert get_memory_kinds(emaopt.carry_over(restored, tx.init(params))) == {
        "pinned_host"
    }


def test_tree_map_params_raises_for_an_offloaded_average():
    tx, params = make_chain(offload=True), make_random_tree(0)
    with pytest.raises(ValueError, match=r"tree_map_params .* without out_shardings"):
        optax.tree_map_params(tx, lambda x: x.sharding, tx.init(params))


def test_offloaded_average_inside_multi_steps_matches_the_device_average():
    tx = optax.MultiSteps(make_chain(offload=True), 2)
    device_tx = optax.MultiSteps(make_chain(offload=False), 2)
    params, state = train(tx, make_random_tree(0))
    device_params, device_state = train(device_tx, make_random_tree(0))
    expected = emaopt.averaged_params(device_state, device_params)
    chex.assert_trees_all_equal(emaopt.averaged_params(state, params), expected)


def test_rescaled_average_after_multi_steps_matches_the_average_inside():
    def train_and_average(tx):
        params = make_random_tree(0)
        state, step = tx.init(params), jax.jit(make_step(tx))
        for _ in range(12):
            params, state = step(params, state, jax.tree.map(jnp.sin, params))
        return emaopt.averaged_params(state, params)

    profile = emaopt.profiles.ema(0.9 ** (1 / 3), init="initial_params")
    after = emaopt.average(profile, every=3, offload=True)
    inside = optax.chain(optax.sgd(0.1), emaopt.ema(0.9, init="initial_params"))
    chex.assert_trees_all_close(
        train_and_average(optax.chain(optax.MultiSteps(optax.sgd(0.1), 3), after)),
        train_and_average(optax.MultiSteps(inside, 3)),
        atol=1e-6,
    )


@pytest.mark.parametrize("offload", [True, False])
@pytest.mark.cpu_only
def test_carry_over_moves_the_average_between_host_and_device(offload):
    params = jax.device_put(make_random_tree(0), jax.devices("cpu")[1])
    params, old = train(make_chain(not offload), params)
    state = emaopt.carry_over(old, make_chain(offload).init(params))
    assert get_memory_kinds(state) == {"pinned_host" if offload else "device"}
    chex.assert_trees_all_equal(*jax.device_get((state, old)))
