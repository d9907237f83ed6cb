"""Every release loads the files of all earlier releases. Never rewrite a fixture.

To add a format, run this file with `tests/helpers` on PYTHONPATH and a new directory's
path as its argument, and add that directory to FORMAT_DIRECTORIES.
"""

import shutil
import sys
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from loops import make_step
from round_trips import load_old_pickle

import emaopt

FIXTURES = Path(__file__).parents[1] / "fixtures"
FORMAT_1 = FIXTURES / "format_1"
FORMAT_DIRECTORIES = [FORMAT_1, FIXTURES / "format_2", FIXTURES / "format_3"]
PROFILE = emaopt.profiles.power_ema(0.08)
TX = optax.chain(
    emaopt.average(PROFILE),
    emaopt.track_gradient_norms(),
    emaopt.scale_by_momentum(),
    emaopt.rmsprop(1.0, centered=True, momentum=0.5),
    emaopt.switch_to_average(optax.chain(emaopt.adam(0.1), emaopt.polyak()), 7),
    emaopt.posthoc.track(),
)


# Explicit, so that the fixture does not depend on the defaults.
SCHEDULE_FREE_OPTIONS = {"b1": 0.8, "profile": emaopt.profiles.power_ema(0.16)}
SCHEDULE_FREE_TX = optax.partition(
    {
        "adamw": emaopt.schedule_free_adamw(0.1, 3, **SCHEDULE_FREE_OPTIONS),
        "muon": emaopt.schedule_free_muon(0.1, 3, **SCHEDULE_FREE_OPTIONS),
        "8bit": emaopt.schedule_free_muon(
            0.1, 3, state_dtype="8bit", **SCHEDULE_FREE_OPTIONS
        ),
    },
    lambda params: {name: name for name in params},
)


def run_schedule_free(step_count, carry=None):
    """Returns `(params, state)` after `step_count` steps from `carry` or from init."""
    layer = {"kernel": jnp.cos(jnp.arange(6.0) ** 2).reshape(2, 3), "bias": jnp.ones(3)}
    params = dict.fromkeys(("adamw", "muon", "8bit"), layer)
    carry = carry or (params, SCHEDULE_FREE_TX.init(params))
    take_step = jax.jit(make_step(SCHEDULE_FREE_TX))
    for _ in range(step_count):
        carry = take_step(*carry, jax.tree.map(jnp.sin, carry[0]))
    return carry


def run_training(step_count, carry=None):
    """Returns `(params, state)` after `step_count` steps from `carry` or from init."""
    params = {"w": jnp.array([1.0, -2.0]), "n": jnp.arange(2)}
    params, state = carry or (params, TX.init(params))
    for _ in range(step_count):
        gradients = {"w": jnp.sin(params["w"]), "n": jnp.zeros(2, int)}
        params, state = make_step(TX)(params, state, gradients)
    return params, state


def compute_adam_state(state_dtype, steps, state=None):
    """Returns AdamW's state after the step indices in `steps`.

    The params are bfloat16, and the gradients span 14 orders of magnitude.
    """
    tx = emaopt.stochastic_rounding(emaopt.adamw(0.1, state_dtype=state_dtype))
    params = jnp.ones(64, jnp.bfloat16)
    state = state or tx.init(params)
    for step in steps:
        gradient = np.logspace(-10, 4, 64) * np.sin(np.arange(64) + step / 8)
        _, state = tx.update(gradient.astype(np.float32), state, params)
    return state


def write_fixtures(directory):
    snapshot_directory = directory / "snapshots"
    params, state = run_training(5)
    emaopt.posthoc.Recorder(snapshot_directory, dtype="float16").save(state, params)
    params, state = run_training(10)
    emaopt.posthoc.Recorder(snapshot_directory, keep=2).save(state, params)
    (directory / "state.msgpack").write_bytes(serialization.to_bytes(run_training(10)))
    packed = compute_adam_state("8bit", range(10))
    (directory / "8bit.msgpack").write_bytes(serialization.to_bytes(packed))
    schedule_free = serialization.to_bytes(run_schedule_free(10))
    (directory / "schedule_free.msgpack").write_bytes(schedule_free)


def copy_snapshots(format_directory, target_directory):
    return shutil.copytree(format_directory / "snapshots", target_directory)


def restore_params_and_state(directory):
    stored = serialization.msgpack_restore((directory / "state.msgpack").read_bytes())
    return stored["0"], emaopt.carry_over(stored["1"], run_training(0)[1])


def assert_close_ignoring_log(actual, expected):
    """Compares two `(params, state)` pairs, except for the tracker's `track_log`."""

    def list_leaves(params, state):
        return jax.tree.leaves((params, state[:-1], state[-1]._replace(track_log=None)))

    chex.assert_trees_all_close(
        list_leaves(*actual), list_leaves(*expected), rtol=1e-4, atol=1e-6
    )


@pytest.mark.parametrize("directory", FORMAT_DIRECTORIES, ids=lambda path: path.name)
def test_training_and_recording_continue_from_a_stored_format(directory, tmp_path):
    params, state = run_training(5, restore_params_and_state(directory))
    assert_close_ignoring_log((params, state), run_training(15))

    snapshot_directory = copy_snapshots(directory, tmp_path / "snapshots")
    emaopt.posthoc.Recorder(snapshot_directory).save(state, params)
    run = emaopt.posthoc.load(snapshot_directory)
    assert run.steps == [5, 10, 15]
    for step in run.steps:
        params, state = run_training(step)
        expected = emaopt.averaged_params(state[0], params)
        actual = run.average(PROFILE, step=step)
        chex.assert_trees_all_close(actual, expected, rtol=np.finfo("float16").eps)


def test_state_of_the_current_format_needs_no_carry_over():
    stored = (FORMAT_DIRECTORIES[-1] / "state.msgpack").read_bytes()
    carry = serialization.from_bytes(run_training(0), stored)
    assert_close_ignoring_log(carry, run_training(10))


@pytest.mark.parametrize(
    "directory", FORMAT_DIRECTORIES[1:], ids=lambda path: path.name
)
def test_training_continues_from_a_stored_8_bit_state(directory):
    stored = (directory / "8bit.msgpack").read_bytes()
    state = serialization.from_bytes(compute_adam_state("8bit", []), stored)
    state = compute_adam_state("8bit", [10], state)
    state = emaopt.carry_over(state, compute_adam_state(None, []))
    (actual, *_), rounding_state = state
    (expected, *_), _ = compute_adam_state(None, range(11))
    assert actual.count == rounding_state.rounding_index == 11
    expected_rms = np.sqrt(expected.nu)
    assert np.median(abs(np.sqrt(actual.nu) / expected_rms - 1)) < 0.05
    correlations = np.corrcoef(actual.mu / expected_rms, expected.mu / expected_rms)
    assert correlations[0, 1] > 0.98


@pytest.mark.parametrize(
    ("directory", "expected_steps"),
    list(zip(FORMAT_DIRECTORIES, [[5, 10, 15], [5, 10, 15], [5, 15]], strict=True)),
    ids=[path.name for path in FORMAT_DIRECTORIES],
)
def test_keep_prunes_only_snapshots_that_record_it(directory, expected_steps, tmp_path):
    snapshot_directory = copy_snapshots(directory, tmp_path / "snapshots")
    params, state = run_training(5, restore_params_and_state(directory))
    emaopt.posthoc.Recorder(snapshot_directory, keep=1).save(state, params)
    assert emaopt.posthoc.load(snapshot_directory).steps == expected_steps


@pytest.mark.parametrize(
    "directory", FORMAT_DIRECTORIES[2:], ids=lambda path: path.name
)
def test_training_continues_from_a_stored_schedule_free_state(directory):
    stored = (directory / "schedule_free.msgpack").read_bytes()
    carry = serialization.from_bytes(run_schedule_free(0), stored)
    actual = emaopt.averaged_params(*run_schedule_free(5, carry)[::-1])
    expected = emaopt.averaged_params(*run_schedule_free(15)[::-1])
    # Another machine may round a 16-bit state the other way.
    chex.assert_trees_all_close(actual.pop("8bit"), expected.pop("8bit"), atol=0.01)
    chex.assert_trees_all_close(actual, expected, rtol=1e-4, atol=1e-5)


def test_corrupt_manifest_of_format_1_does_not_stop_a_save(tmp_path):
    snapshot_directory = copy_snapshots(FORMAT_1, tmp_path / "snapshots")
    (snapshot_directory / "history_0/5/manifest/manifest.json").write_text("{")
    params, state = run_training(5, restore_params_and_state(FORMAT_1))
    emaopt.posthoc.Recorder(snapshot_directory, keep=1).save(state, params)
    shutil.rmtree(snapshot_directory / "history_0" / "5")
    assert emaopt.posthoc.load(snapshot_directory).steps == [10, 15]


def test_new_run_does_not_inherit_snapshots_of_format_1(tmp_path):
    snapshot_directory = copy_snapshots(FORMAT_1, tmp_path / "snapshots")
    params, state = run_training(15)
    emaopt.posthoc.Recorder(snapshot_directory).save(state, params)
    assert emaopt.posthoc.load(snapshot_directory).steps == [15]
    assert emaopt.posthoc.load(snapshot_directory, history=1).steps == [5, 10]


def test_format_1_loads_from_a_path_with_brackets_and_raises_if_corrupt(tmp_path):
    snapshot_directory = copy_snapshots(FORMAT_1, tmp_path / "hidden=[64,64]")
    params, state = run_training(10)
    actual = emaopt.posthoc.load(snapshot_directory).average(PROFILE)
    expected = emaopt.averaged_params(state[0], params)
    chex.assert_trees_all_close(actual, expected, rtol=np.finfo("float16").eps)
    shutil.rmtree(snapshot_directory / "history_0" / "5" / "arrays")
    with pytest.raises(ValueError, match=r"history_0.5 is corrupt"):
        emaopt.posthoc.load(snapshot_directory).average(PROFILE)


def test_changelog_unpickler_loads_a_pickle_of_format_1():
    carry, average_state, moments = load_old_pickle("format_1_pickled/state.pickle")
    with pytest.raises(ValueError, match=r"format 1.*carry_over"):
        run_training(1, carry)
    carry = carry[0], emaopt.carry_over(carry[1], run_training(0)[1])
    assert_close_ignoring_log(run_training(5, carry), run_training(15))
    assert emaopt.running_average(0.9).read(average_state) == 3
    assert moments.merge(emaopt.Moments.of([4.0, 6.0])).variance == 5


if __name__ == "__main__":
    write_fixtures(Path(sys.argv[1]))
