import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from loops import compute_averages, count_temporary_copies, make_ramp
from numpy.testing import assert_allclose
from recording import compute_state_at, record_and_load

import emaopt
from emaopt import posthoc
from emaopt.posthoc._tracker.transform import read_trackers


@given(st.integers(1, 40) | st.integers(1, 10**9), st.integers(1, 300))
def test_snapshot_steps_are_distinct_and_end_the_run(total, count):
    steps = posthoc.snapshot_steps(total, count)
    assert len(steps) == min(count, total)
    assert steps[-1] == total
    assert (np.diff([0, *steps]) > 0).all()


def test_gaps_between_snapshot_steps_decrease():
    assert (np.diff([0, *posthoc.snapshot_steps(10_000)], 2) < 0).all()


@pytest.mark.cpu_only
def test_tracker_needs_two_copies_of_the_params():
    params = jnp.ones(10**6)
    state = posthoc.track().init(params)
    assert sum(x.nbytes for x in jax.tree.leaves(state)) < 2.01 * params.nbytes
    assert count_temporary_copies(optax.chain(optax.sgd(0.1), posthoc.track())) < 0.1


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.cpu_only
def test_log_update_gathers_no_sharded_leaf(axis_type):
    devices = np.reshape(jax.devices("cpu"), (4, 2))
    mesh, tx = Mesh(devices, ("x", "y"), axis_types=(axis_type,) * 2), posthoc.track()
    specs = [PartitionSpec("x", "y"), PartitionSpec(None, "x"), PartitionSpec("y")]
    params = [
        jax.device_put(jnp.ones((512, 512)), NamedSharding(mesh, x)) for x in specs
    ]
    program = jax.jit(tx.update).lower(params, tx.init(params), params).compile()
    collectives = re.findall(
        r"= (.*) (all-[-\w]+|collective-[-\w]+)\(", program.as_text()
    )
    shapes = re.findall(r"\[([\d,]+)\]", " ".join(x for x, _ in collectives))
    assert 0 < sum(np.prod(list(map(int, x.split(",")))) for x in shapes) <= 512


def test_log_estimates_the_squared_displacement_of_all_leaves():
    rng, sizes = np.random.default_rng(0), np.geomspace(1, 0.01, 500)[:, None]
    steps = {"a": rng.normal(size=(500, 4_000)), "b": 30 * rng.normal(size=(500, 10))}
    thetas = {k: np.cumsum(sizes * x, axis=0, dtype="f") for k, x in steps.items()}
    log = read_trackers(*compute_state_at(thetas, 499)).trajectory
    expected = (4_000 + 900 * 10) * sizes[np.add(log.block_starts, 1), 0] ** 2
    assert_allclose(np.mean(log.squared_displacements / expected), 1, rtol=0.1)
    lengths, ages = np.diff([*log.block_starts, 499]), 499 - np.array(log.block_starts)
    assert log.block_starts[0] == 0
    assert (lengths <= np.maximum(ages / 31, 1)).all()


def test_averaged_params_prefers_another_average_to_the_tracker():
    tx = optax.chain(posthoc.track(), emaopt.polyak())
    assert compute_averages(tx, make_ramp(4))[-1] == 2.5


def test_averaged_params_falls_back_to_the_trackers_narrow_average():
    result = compute_averages(posthoc.track(), make_ramp(100))[-1]
    expected = emaopt.profiles.power_ema(0.08).weights(100) @ make_ramp(100)
    assert_allclose(result, expected, rtol=1e-6)


def test_switch_to_average_rejects_a_tracker_as_its_average():
    with pytest.raises(ValueError, match="no average"):
        emaopt.switch_to_average(posthoc.track(), 2).init(0.0)


@pytest.mark.parametrize("width", [0.03, 0.08, 0.2])
def test_every_preserves_the_lag_of_the_average(tmp_path, width):
    profile, thetas = emaopt.profiles.power_ema(width), make_ramp(2_003)
    result = record_and_load(tmp_path, thetas, every=10).average(profile)
    assert_allclose(2_003 - result, 2_003 - profile.weights(2_003) @ thetas, rtol=0.01)


def test_zero_counts_are_rejected():
    with pytest.raises(ValueError, match=r"total_steps .* got 0"):
        posthoc.snapshot_steps(0)
    with pytest.raises(ValueError, match=r"count .* got 0"):
        posthoc.snapshot_steps(10, 0)
    with pytest.raises(ValueError, match=r"every .* got 0"):
        posthoc.track(every=0)


def test_trackers_with_different_every_are_rejected(tmp_path):
    trackers = {"a": posthoc.track(), "b": posthoc.track(every=2)}
    params = {"a": 1.0, "b": 1.0}
    state = optax.partition(trackers, {"a": "a", "b": "b"}).init(params)
    with posthoc.Recorder(tmp_path) as recorder:  # noqa: SIM117
        with pytest.raises(ValueError, match=r"differ .*\(0, 1\), \(0, 2\)"):
            recorder.save(state, params)
