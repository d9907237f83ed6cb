"""The trees that a snapshot restores, and the detection of corrupt files."""

import collections
import json
import os
import shutil

import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from loops import make_random_tree, make_random_walk
from numpy.testing import assert_allclose
from recording import find_snapshot_directory, record_and_load

import emaopt
from emaopt import posthoc, profiles
from emaopt._checkpoints.formats.safetensors import SafetensorsFile
from emaopt.posthoc._snapshots.format_1 import compute_checksum

TRACKED = profiles.power_ema(0.08)
TRACK_AND_AVERAGE = optax.chain(posthoc.track(), emaopt.average(TRACKED))


def shift_floats(tree, k):
    return jax.tree.map(lambda x: x + k if eqx.is_inexact_array(x) else x, tree)


def record_run(directory, tree, tx=TRACK_AND_AVERAGE, filter_params=lambda tree: tree):
    """Records 6 steps. Returns the run, and the average from the live state."""
    state = tx.init(filter_params(tree))
    with posthoc.Recorder(directory) as recorder:
        for k in range(1, 7):
            params = filter_params(shift_floats(tree, k - 1))
            _, state = tx.update(params, state, params)
            if k % 3 == 0:
                recorder.save(state, shift_floats(tree, k))
    return posthoc.load(directory), emaopt.averaged_params(state, shift_floats(tree, 6))


def assert_trees_match(result, expected):
    assert jax.tree.structure(result) == jax.tree.structure(expected)
    leaf_pairs = zip(jax.tree.leaves(result), jax.tree.leaves(expected), strict=True)
    for actual_leaf, expected_leaf in leaf_pairs:
        if eqx.is_inexact_array(expected_leaf):
            assert actual_leaf.dtype == expected_leaf.dtype
            assert actual_leaf.shape == expected_leaf.shape
            assert_allclose(
                actual_leaf.astype(expected_leaf.dtype), expected_leaf, rtol=1e-5
            )
        else:
            assert np.all(actual_leaf == expected_leaf)


def test_every_leaf_type_is_restored_without_like(tmp_path):
    tree = {
        "layers": [{"w": jnp.ones((2, 3))}, ({3: jnp.float16(1)}, None, {})],
        "a/b.c": jnp.ones(2, jnp.bfloat16),
        "complex": jnp.array([1j]),
        "empty": jnp.zeros((0, 2)),
        "int": jnp.array([2**31 - 1, -1]),
        "bool": np.array([True, False]),
        "key": jax.random.split(jax.random.key(0, impl="rbg")),
        "constants": [7, True, "relu"],
    }
    run, expected = record_run(tmp_path, tree)
    assert_trees_match(run.average(TRACKED), expected)


def test_disjoint_trackers_and_untracked_leaves_are_restored(tmp_path):
    tree = {"a": jnp.ones(2), "b": jnp.ones(3), "c": jnp.ones(4)}
    tx = optax.partition(
        {"a": TRACK_AND_AVERAGE, "b": TRACK_AND_AVERAGE, "c": optax.identity()},
        {k: k for k in tree},
    )
    run, expected = record_run(tmp_path, tree, tx)
    assert_trees_match(run.average(TRACKED), expected)
    assert expected["c"].tolist() == [7] * 4


def test_save_accepts_a_state_restored_without_a_target(tmp_path):
    params = make_random_tree(0)
    _, state = TRACK_AND_AVERAGE.update(params, TRACK_AND_AVERAGE.init(params), params)
    with posthoc.Recorder(tmp_path) as recorder:
        recorder.save(serialization.to_state_dict(state), make_random_tree(1))
    assert_trees_match(posthoc.load(tmp_path).average(TRACKED), make_random_tree(1))


def test_linen_boxes_are_restored_only_with_like(tmp_path):
    init = nn.with_partitioning(nn.initializers.ones, ("in", "out"))
    variables = nn.Dense(2, kernel_init=init).init(jax.random.key(0), jnp.ones(3))
    run, expected = record_run(tmp_path, variables)
    assert_trees_match(run.average(TRACKED, like=variables), expected)
    assert_trees_match(run.average(TRACKED), nn.unbox(expected))


def test_nnx_state_is_restored_with_and_without_like(tmp_path):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(2, 2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    run, expected = record_run(tmp_path, nnx.state(model))
    assert_trees_match(run.average(TRACKED, like=nnx.state(model)), expected)
    nnx.update(model, run.average(TRACKED))
    assert_trees_match(nnx.state(model), expected)


def test_equinox_model_is_restored_with_like(tmp_path):
    mlp = eqx.nn.MLP(2, 2, 3, 1, key=jax.random.key(0))
    model = eqx.nn.Sequential([mlp, eqx.nn.Dropout(0.25)])
    run, expected = record_run(
        tmp_path, model, filter_params=lambda m: eqx.filter(m, eqx.is_array)
    )
    result = run.average(TRACKED, like=model)
    assert_trees_match(result, expected)
    assert type(result.layers[1].p) is float


def test_like_sets_dtypes_and_sharding(tmp_path):
    run, expected = record_run(tmp_path, {"w": jnp.ones((4, 2)), "n": jnp.arange(4)})
    sharding = NamedSharding(
        Mesh(np.array(jax.devices("cpu")[:4]), ("x",)), PartitionSpec("x")
    )
    like = {
        "w": jax.ShapeDtypeStruct((4, 2), jnp.float16, sharding=sharding),
        "n": jax.device_put(jnp.zeros(4, int), sharding),
    }
    result = run.average(TRACKED, like=like)
    assert all(x.sharding.is_equivalent_to(sharding, x.ndim) for x in result.values())
    assert_trees_match(result, expected | {"w": expected["w"].astype("float16")})
    assert run.average(TRACKED, dtype="bfloat16")["w"].dtype == jnp.bfloat16
    with pytest.raises(ValueError, match=r"leaf 'w' has shape \(2,\)"):
        run.average(TRACKED, like=like | {"w": jnp.ones(2)})


def test_float64_is_kept_and_never_silently_rounded(tmp_path, x64):
    run, expected = record_run(tmp_path, jnp.array([1 + 1e-10]))
    chex.assert_trees_all_close(run.average(TRACKED), expected, rtol=1e-13)
    jax.config.update("jax_enable_x64", False)
    assert_allclose(run.average(TRACKED), np.asarray(expected), rtol=1e-13)


def find_largest_file(directory):
    files = (file for file in directory.rglob("*") if file.is_file())
    return max(files, key=lambda file: file.stat().st_size)


def flip_one_bit(snapshot):
    content = bytearray(find_largest_file(snapshot).read_bytes())
    content[len(content) // 2] ^= 1
    find_largest_file(snapshot).write_bytes(content)


def edit_manifest(snapshot, **changes):
    file = snapshot / "manifest.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def swap_two_blocks(snapshot):
    content = bytearray(find_largest_file(snapshot).read_bytes())
    a, b = slice(-2_048, -1_024), slice(-1_024, None)
    content[a], content[b] = content[b], content[a]
    find_largest_file(snapshot).write_bytes(content)


def copy_arrays_of_another_snapshot(snapshot):
    shutil.copy(
        find_largest_file(find_snapshot_directory(snapshot.parent, 10)), snapshot
    )


CORRUPTIONS = {
    "flipped": flip_one_bit,
    "swapped": swap_two_blocks,
    "foreign": copy_arrays_of_another_snapshot,
    "zeroed": lambda snapshot: find_largest_file(snapshot).write_bytes(b"\0" * 100),
    "truncated": lambda snapshot: os.truncate(find_largest_file(snapshot), 10_000),
    "lost_file": lambda snapshot: find_largest_file(snapshot).unlink(),
    "no_manifest": lambda snapshot: (snapshot / "manifest.json").unlink(),
    "edited_manifest": lambda snapshot: edit_manifest(snapshot, every=2),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_error_names_the_corrupt_snapshot(tmp_path, corruption):
    record_and_load(tmp_path / "run", make_random_walk(30, size=5_000), [10, 20, 30])
    snapshot = find_snapshot_directory(tmp_path / "run", 20)
    CORRUPTIONS[corruption](snapshot)
    with pytest.raises(ValueError, match=f"{snapshot.name} is corrupt"):
        posthoc.load(tmp_path / "run").average(TRACKED)

    snapshot.rename(tmp_path / "elsewhere")
    assert np.isfinite(posthoc.load(tmp_path / "run").average(TRACKED)).all()


def test_renamed_snapshot_is_rejected(tmp_path):
    record_and_load(tmp_path, make_random_walk(30), [10, 30])
    snapshot = find_snapshot_directory(tmp_path, 10)
    snapshot.rename(tmp_path / snapshot.name.replace("step_10", "step_20"))
    with pytest.raises(ValueError, match=f"renamed. Rename it to {snapshot.name},"):
        posthoc.load(tmp_path)


def test_read_timeout_is_not_reported_as_corruption(tmp_path, monkeypatch):
    run = record_and_load(tmp_path, make_random_walk(10), [10])

    def raise_timeout(*_):
        raise TimeoutError("the store is slow")

    monkeypatch.setattr(SafetensorsFile, "read", raise_timeout)
    with pytest.raises(TimeoutError, match=r"^the store is slow$"):
        run.average(TRACKED)


def test_newer_format_version_is_rejected(tmp_path):
    record_and_load(tmp_path, make_random_walk(10), [10])
    edit_manifest(find_snapshot_directory(tmp_path, 10), format_version=4)
    with pytest.raises(ValueError, match=r"has format version 4.*Upgrade"):
        posthoc.load(tmp_path)


def test_like_accepts_eval_shape_of_a_sharded_nnx_model(tmp_path):
    def make_model():
        init = nnx.with_partitioning(nnx.initializers.ones, (None, "x"))
        return nnx.Linear(2, 8, kernel_init=init, rngs=nnx.Rngs(0))

    with jax.set_mesh(Mesh(np.array(jax.devices("cpu")), ("x",))):
        state, like = nnx.state(make_model()), nnx.state(nnx.eval_shape(make_model))
        run, expected = record_run(tmp_path, state)
        result_under_mesh = run.average(TRACKED, like=like)
    for result in (result_under_mesh, run.average(TRACKED, like=like)):
        chex.assert_trees_all_close(
            *map(jax.tree.leaves, (result, expected)), rtol=1e-5
        )


def test_leaf_of_many_chunks_may_change_sharding_between_saves(tmp_path):
    mesh = Mesh(np.array(jax.devices("cpu")), ("x",))
    thetas = make_random_walk(4, size=2**21 + 64).reshape(5, 8, -1)
    tx, recorder = posthoc.track(), posthoc.Recorder(tmp_path)
    state = tx.init(thetas[0])
    for k, spec in enumerate([(), ("x",), (None, "x"), ()]):
        params = jax.device_put(
            thetas[k + 1], NamedSharding(mesh, PartitionSpec(*spec))
        )
        _, state = tx.update(None, state, thetas[k])
        recorder.save(state, params)
    result = posthoc.load(tmp_path).average(profiles.polyak())
    assert_allclose(result, thetas[1:].mean(axis=0), atol=1e-4)


@pytest.mark.parametrize("other", [1 + 3j, 2 + 2j])
def test_format_1_checksum_covers_real_and_imaginary_parts(other):
    checksum = compute_checksum(np.complex64([1 + 2j]))
    assert checksum != compute_checksum(np.complex64([other]))


@pytest.mark.parametrize("with_like", [False, True])
def test_untracked_64_bit_leaves_are_restored_exactly(tmp_path, with_like):
    extras = {"seen": np.int64(2**40 + 5), "times": 1e9 + np.arange(2)}
    params = {"w": jnp.ones(2), **extras}
    with posthoc.Recorder(tmp_path) as recorder:
        recorder.save(posthoc.track().init(params | dict.fromkeys(extras)), params)
    like = params if with_like else None
    result = posthoc.load(tmp_path).average(TRACKED, like=like)
    assert int(result["seen"]) == 2**40 + 5
    assert result["times"].tolist() == [1e9, 1e9 + 1]


def test_leaf_named_value_is_averaged_and_keeps_its_name(tmp_path):
    head_type = collections.namedtuple("Head", "value")
    tree = {"head": head_type(jnp.ones(2)), "inner": nnx.Param({"value": jnp.ones(2)})}
    run, expected = record_run(tmp_path, tree)
    assert_trees_match(run.average(TRACKED, like=tree), expected)
    assert_allclose(run.average(TRACKED)["head"]["value"], expected["head"].value, 1e-6)


def test_like_may_have_a_value_field_that_format_1_omitted(tmp_path):
    head_type = collections.namedtuple("Head", "value")
    run, expected = record_run(tmp_path, {"head": jnp.ones(2)})
    result = run.average(TRACKED, like={"head": head_type(jnp.ones(2))})
    assert_trees_match(result, {"head": head_type(expected["head"])})
