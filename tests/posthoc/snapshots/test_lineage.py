"""Restarts, rollbacks and branches in one directory form separate histories."""

import itertools
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from loops import make_random_walk, make_step
from numpy.testing import assert_allclose
from recording import (
    compute_relative_error,
    compute_state_at,
    find_snapshot_directory,
    get_tracker,
    make_branch,
    read_files,
    record_and_load,
    record_snapshots,
)

import emaopt
from emaopt import posthoc, profiles
from emaopt.posthoc._snapshots.store import SnapshotStore

SAVE_STEPS = posthoc.snapshot_steps(1_000)
TRUNK, PROFILE = make_random_walk(1_000, size=100), profiles.power_ema(0.05)


def run_job(directory, thetas, start, stop):
    """Saves what a job would that is restored at `start` and killed after `stop`."""
    steps = [step for step in SAVE_STEPS if start < step <= stop]
    record_snapshots(directory, thetas, steps)


def assert_run_matches(run, thetas):
    assert run.steps == SAVE_STEPS
    assert compute_relative_error(run.average(PROFILE), PROFILE, thetas) < 0.01


def test_job_restored_near_the_end_continues_its_history(tmp_path):
    run_job(tmp_path, TRUNK, 0, 980)
    run_job(tmp_path, TRUNK, 970, 1_000)
    assert_run_matches(posthoc.load(tmp_path), TRUNK)


@pytest.mark.parametrize(
    "other", [-TRUNK, make_branch(TRUNK, 0, seed=1)], ids=["weights", "data"]
)
def test_run_with_another_seed_between_two_jobs_is_excluded(tmp_path, other):
    run_job(tmp_path, TRUNK, 0, 900)
    run_job(tmp_path, other, 0, 1_000)
    run_job(tmp_path, TRUNK, 900, 1_000)
    assert_run_matches(posthoc.load(tmp_path), TRUNK)


def test_branch_between_two_jobs_is_a_separate_history(tmp_path):
    run_job(tmp_path, TRUNK, 0, 900)
    run_job(tmp_path, other := make_branch(TRUNK, 600, seed=1), 600, 1_000)
    before = read_files(tmp_path)
    run_job(tmp_path, TRUNK, 900, 1_000)
    assert_run_matches(posthoc.load(tmp_path), TRUNK)
    assert_run_matches(posthoc.load(tmp_path, history=0), TRUNK)
    assert_run_matches(posthoc.load(tmp_path, history=1), other)
    assert before.items() <= read_files(tmp_path).items()


def test_snapshot_of_a_rolled_back_loss_spike_is_excluded(tmp_path):
    tx = optax.apply_if_finite(optax.chain(optax.sgd(1.0), posthoc.track()), 5)
    step, recorder = jax.jit(make_step(tx)), posthoc.Recorder(tmp_path)
    gradients = -np.diff(TRUNK, axis=0)

    def train(carry, start, stop, scale=1.0):
        for k in range(start, stop):
            if k % 100 == 50:  # so the tracker counts fewer steps than the loop
                carry = step(*carry, gradients[k] * np.nan)
            carry = step(*carry, scale * gradients[k])
            if k + 1 in SAVE_STEPS or (scale > 1 and k + 1 == stop):
                params, state = carry
                recorder.save(state, params)
        return carry

    checkpoint = train((TRUNK[0], tx.init(TRUNK[0])), 0, 900)
    train(checkpoint, 900, 910, scale=1e3)
    train(checkpoint, 900, 1_000)
    assert_run_matches(posthoc.load(tmp_path), TRUNK)


def test_load_is_ambiguous_only_after_a_shorter_branch_saves(tmp_path):
    run_job(tmp_path, TRUNK, 0, 1_000)
    run_job(tmp_path, make_branch(TRUNK, 600, seed=1), 600, 610)
    assert_run_matches(posthoc.load(tmp_path), TRUNK)

    run_job(tmp_path, TRUNK, 600, 700)  # it saves once, on the same trajectory
    assert_run_matches(posthoc.load(tmp_path), TRUNK)

    run_job(tmp_path, make_branch(TRUNK, 600, seed=1), 600, 700)
    with pytest.raises(ValueError, match=r"history=0 has .*1000.*history=1 has .*670"):
        posthoc.load(tmp_path)


def test_tracker_added_during_training_counts_steps_from_zero(tmp_path):
    params, tx = TRUNK[0], optax.chain(emaopt.adam(0.01), posthoc.track())
    state = emaopt.adam(0.01).init(params)
    for _ in range(10):
        params, state = make_step(emaopt.adam(0.01))(params, state, params)
    state, thetas = emaopt.carry_over(state, tx.init(params)), [params]
    step = jax.jit(make_step(tx))
    for k in range(1, 21):
        params, state = step(params, state, params)
        thetas.append(params)
        if k % 10 == 0:
            posthoc.Recorder(tmp_path).save(state, params)
    run, profile = posthoc.load(tmp_path), profiles.power_ema(0.08)
    assert run.steps == [10, 20]
    assert_allclose(run.average(profile), profile.weights(20) @ np.array(thetas), 1e-6)


@pytest.mark.parametrize("step", [SAVE_STEPS[2], 600])
def test_snapshot_copied_from_another_run_is_excluded(tmp_path, step):
    run_job(tmp_path / "run", TRUNK, 0, 1_000)
    record_snapshots(tmp_path / "other", make_branch(TRUNK, 0, seed=1), [step])
    foreign = find_snapshot_directory(tmp_path / "other", step)
    shutil.copytree(foreign, tmp_path / "run" / foreign.name)
    assert_run_matches(posthoc.load(tmp_path / "run"), TRUNK)


@pytest.mark.parametrize("change", ["shape", "every"])
def test_different_shape_or_every_starts_a_new_history(tmp_path, change):
    record_snapshots(tmp_path, TRUNK, [100])
    thetas, every = (TRUNK[:, :50], 1) if change == "shape" else (TRUNK, 2)
    posthoc.Recorder(tmp_path).save(*compute_state_at(thetas, 200, every))
    assert posthoc.load(tmp_path).steps == [200]
    assert posthoc.load(tmp_path, history=0).steps == [100]


def test_runs_that_differ_in_one_unsampled_element_are_separated(tmp_path):
    thetas = np.zeros((201, 5_000), np.float32)
    thetas[:, 1] = TRUNK[:201, 0]
    other = thetas.copy()
    other[51:, 1] += 1
    record_snapshots(tmp_path, other, [40, 60, 100])
    assert record_and_load(tmp_path, thetas, [150, 200]).steps == [40, 150, 200]


def add_frozen_leaves(thetas):
    frozen = np.broadcast_to(TRUNK[0], (len(thetas), 100))
    return {"adapter": thetas[:, :2]} | {f"base_{i}": frozen for i in range(20)}


def shard_columns(thetas):
    mesh = Mesh(np.array(jax.devices("cpu")[:4]), ("x",))
    return jax.device_put(thetas, NamedSharding(mesh, PartitionSpec(None, "x")))


SETUPS = {
    "plain": (lambda x: x, 1),
    "lora": (add_frozen_leaves, 1),
    "every": (lambda x: x, 7),
    "bfloat16": (lambda x: x.astype(jnp.bfloat16), 1),
    "sharded": (shard_columns, 1),
}
LENGTH = 1_500
JOBS = st.lists(
    st.tuples(
        st.sampled_from(["restart", "resume", "branch", "branch just before a save"]),
        st.integers(0, 10**6),
        st.sets(st.integers(1, 500), min_size=1, max_size=4),
    ),
    min_size=2,
    max_size=7,
)


def record_jobs(root, jobs, make_params, every):
    """Returns each save's (thetas, step), and the thetas of each snapshot directory."""
    first_thetas, recorder = make_random_walk(LENGTH, size=32), posthoc.Recorder(root)
    saves, thetas_by_name = [], {}
    for seed, (kind, choice, offsets) in enumerate(jobs, 1):
        thetas, step = saves[choice % len(saves)] if saves else (first_thetas, 0)
        if kind == "restart":
            start = 0
        elif kind == "branch just before a save":
            start = max(step - 1 - choice % 12, 0)
        else:
            start = choice % (step + 1)
        if kind != "resume":
            thetas = make_branch(thetas, start, seed)
        params = jax.device_put(make_params(thetas))
        for step in sorted({min(start + offset, LENGTH) for offset in offsets}):
            recorder.save(*compute_state_at(params, step, every))
            saves.append((thetas, step))
            for directory in root.iterdir():
                thetas_by_name.setdefault(directory.name, thetas)
    return saves, thetas_by_name


def find_last_common_step(thetas, other_thetas):
    differs = (thetas != other_thetas).any(axis=1)
    return differs.argmax() - 1 if differs.any() else LENGTH


@pytest.mark.slow
@pytest.mark.parametrize("setup", SETUPS)
@settings(max_examples=25)
@given(jobs=JOBS)
def test_each_history_has_one_trajectory(tmp_path_factory, setup, jobs):
    root = tmp_path_factory.mktemp("tree")
    saves, thetas_by_name = record_jobs(root, jobs, *SETUPS[setup])

    histories = SnapshotStore(root).list_histories()

    assert histories
    for history in histories.values():
        head = history[-1]
        head_thetas = thetas_by_name[head.directory.name]
        # No snapshot has diverged for more than 1/20 of the gap to the next one.
        for snapshot, later in itertools.pairwise(history):
            thetas = thetas_by_name[snapshot.directory.name]
            diverged_steps = snapshot.step - find_last_common_step(thetas, head_thetas)
            assert diverged_steps <= (later.step - snapshot.step) / 20
        # An ancestor is omitted only if the history has a snapshot of a nearby step.
        ancestor_steps = {
            step
            for thetas, step in saves
            if step <= min(find_last_common_step(thetas, head_thetas), head.step)
        }
        steps = [snapshot.step for snapshot in history]
        gaps = list(itertools.pairwise(steps))
        for step in ancestor_steps - set(steps):
            assert any(abs(start - step) <= (end - start) / 20 for start, end in gaps)


def test_log_hash_is_independent_of_sharding():
    state, _ = compute_state_at(TRUNK, 40)
    sharded_state, _ = compute_state_at(shard_columns(TRUNK), 40)
    assert int(state.track_log.path_hash) == int(sharded_state.track_log.path_hash) != 0


def test_snapshots_under_shard_map_form_one_history(tmp_path):
    thetas, tx = shard_columns(TRUNK), get_tracker()
    specs = jax.tree.map(
        lambda x: PartitionSpec("x") if x.shape == (100,) else PartitionSpec(),
        tx.init(TRUNK[0]),
    )
    update = jax.shard_map(
        lambda state, params: tx.update(None, state, params)[1],
        mesh=thetas.sharding.mesh,
        in_specs=(specs, PartitionSpec("x")),
        out_specs=specs,
    )
    state, update = tx.init(thetas[0]), jax.jit(update)
    for step in range(1, 1_001):
        state = update(state, TRUNK[step - 1])
        if step in SAVE_STEPS:
            posthoc.Recorder(tmp_path).save(state, TRUNK[step])
    assert_run_matches(posthoc.load(tmp_path), TRUNK)
