"""`averaged_params` and `carry_over` support any state type that is registered."""

import subprocess
import sys
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import serialization
from loops import make_random_tree, make_step

import emaopt
from emaopt._averaging import registry

PARAMS = make_random_tree(0)
SCHEDULE_FREE = optax.contrib.schedule_free(optax.sgd(0.1), 0.1)

for_each_restore = pytest.mark.parametrize(
    "restore",
    [lambda x: x, lambda x: serialization.msgpack_restore(serialization.to_bytes(x))],
    ids=["live", "restored"],
)


class SumState(NamedTuple):
    total: jax.Array
    inner_state: optax.OptState


class NegatedSumState(NamedTuple):
    negated_total: jax.Array
    inner_state: optax.OptState


@pytest.fixture(autouse=True)
def temporary_registry(monkeypatch):
    averages = {k: dict(x) for k, x in registry.AVERAGES_BY_PRIORITY.items()}
    for getters in averages.values():  # the tests below register it themselves
        getters.pop(optax.contrib.ScheduleFreeState, None)
    monkeypatch.setattr(registry, "AVERAGES_BY_PRIORITY", averages)
    monkeypatch.setattr(registry, "MIGRATIONS", list(registry.MIGRATIONS))


def register_schedule_free(priority):
    def evaluate_leaf(z, y, b1, dtype):
        return ((y - (1 - b1) * z) / b1).astype(dtype)

    def get_average(state):
        return registry.StoredAverage(state.z, state.b1, evaluate_leaf)

    registry.register_average(optax.contrib.ScheduleFreeState, get_average, priority)


def train(tx):
    params, state = PARAMS, tx.init(PARAMS)
    for seed in range(1, 4):
        params, state = make_step(tx)(params, state, make_random_tree(seed))
    return params, state


@for_each_restore
def test_averaged_params_evaluates_a_registered_state(restore):
    register_schedule_free(priority=50)
    params, state = train(SCHEDULE_FREE)

    actual = emaopt.averaged_params(restore(state), params)

    expected = optax.contrib.schedule_free_eval_params(state, params)
    chex.assert_trees_all_close(actual, expected, atol=1e-6)


@pytest.mark.parametrize(("priority", "expected_index"), [(50, 1), (150, 0)])
def test_average_with_the_highest_priority_is_evaluated(priority, expected_index):
    register_schedule_free(priority)
    params, state = train(optax.chain(SCHEDULE_FREE, emaopt.ema(0.1)))

    actual = emaopt.averaged_params(state, params)

    expected = emaopt.averaged_params(state[expected_index], params)
    chex.assert_trees_all_equal(actual, expected)


def test_overlapping_averages_with_equal_priority_raise():
    register_schedule_free(priority=100)
    state = optax.chain(SCHEDULE_FREE, emaopt.ema(0.1)).init(PARAMS)
    with pytest.raises(ValueError, match="Two averages cover the leaf 'bias'"):
        emaopt.averaged_params(state, PARAMS)


@for_each_restore
def test_carry_over_applies_a_registered_converter(restore):
    def negate_total(source, target):
        return {"negated_total": {path: -x for path, x in source["total"].items()}}

    registry.register_migration(SumState, NegatedSumState, convert=negate_total)
    old = SumState(jnp.array(3.0), optax.ScaleByScheduleState(jnp.array(7)))
    new = NegatedSumState(jnp.array(0.0), optax.ScaleByScheduleState(jnp.array(0)))

    state = emaopt.carry_over(restore(old), new)

    assert (state.negated_total, state.inner_state.count) == (-3, 7)


def test_restored_tracker_is_evaluated_without_importing_posthoc(tmp_path):
    state_file = tmp_path / "state.msgpack"
    state_file.write_bytes(serialization.to_bytes(emaopt.posthoc.track().init(0.0)))
    script = f"""
import pathlib, sys, emaopt
from flax import serialization
state = serialization.msgpack_restore(pathlib.Path({str(state_file)!r}).read_bytes())
print(emaopt.averaged_params(state, 2.0), "emaopt.posthoc" in sys.modules)
"""

    output = subprocess.check_output([sys.executable, "-c", script], text=True)

    assert output.split() == ["2.0", "False"]
