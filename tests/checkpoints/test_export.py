import os
import signal
import subprocess
import sys

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
from flax import nnx
from loops import compute_tree_mean, make_random_walk
from model_files import (
    load_pretrained,
    make_tensors,
    save_pretrained,
    save_with_manager,
)
from recording import read_files, record_and_load

from emaopt import posthoc, profiles

POLYAK = profiles.polyak()


def restore_checkpoint(path, target):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(path, target)


def test_orbax_export_restores_into_linen(tmp_path):
    model, x = nn.Sequential([nn.Dense(3), nn.Dense(2)]), jnp.ones(4)
    trees = {k: model.init(jax.random.key(k), x) for k in (0, 10, 20)}
    run = posthoc.load(save_with_manager(tmp_path / "run", trees))
    out = run.export(POLYAK, tmp_path / "out[1]")
    params = restore_checkpoint(out, trees[0]["params"])
    chex.assert_trees_all_equal(params, run.average(POLYAK))
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(params))
    assert model.apply({"params": params}, x).shape == (2,)


@pytest.mark.parametrize("source", ["checkpoints", "snapshots", "save"])
def test_orbax_export_restores_into_nnx(tmp_path, source):
    def make_model(seed):
        rngs = nnx.Rngs(seed)
        return nnx.Sequential(nnx.Linear(2, 2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    state, out = nnx.state(make_model(0)), tmp_path / "out"
    if source == "checkpoints":
        save_with_manager(tmp_path / "run", {0: state, 9: state})
        posthoc.load(tmp_path / "run").export(POLYAK, out)
    elif source == "snapshots":
        posthoc.Recorder(tmp_path / "run").save(posthoc.track().init(state), state)
        posthoc.load(tmp_path / "run").export(POLYAK, out)
    else:
        posthoc.save(state, out)
    graph, target = nnx.split(make_model(1))
    model = nnx.merge(graph, restore_checkpoint(out, target))
    inputs = jnp.ones((9, 2))
    chex.assert_trees_all_equal(model(inputs), make_model(0)(inputs))


def test_snapshots_export_to_safetensors_at_earlier_step(tmp_path):
    thetas = {"layers": [{"w": make_random_walk(100)}]}
    run = record_and_load(tmp_path / "run", thetas, [50, 100])
    out = run.export(POLYAK, f"{tmp_path}/a/b.safetensors", step=50, dtype="float16")
    expected = run.average(POLYAK, step=50, dtype="float16")["layers"][0]["w"]
    chex.assert_trees_all_equal(
        safetensors.numpy.load_file(out), {"layers.0.w": np.asarray(expected)}
    )
    with pytest.raises(ValueError, match="cannot support"):
        run.export(profiles.ema(0.1), tmp_path / "short", max_error=0.1)


def test_single_files_export_to_model_directory(tmp_path):
    paths = [
        posthoc.save(make_tensors(k), tmp_path / f"{k}.safetensors") for k in (1, 2)
    ]
    out = posthoc.merge(paths, out=tmp_path / "out")
    assert os.listdir(out) == ["model.safetensors"]
    expected = compute_tree_mean([make_tensors(1), make_tensors(2)])
    chex.assert_trees_all_close(load_pretrained(tmp_path / "out"), expected, atol=1e-6)


def test_export_calls_each_loader_once(tmp_path):
    calls = []
    loaders = [lambda k=k: calls.append(k) or make_tensors(k) for k in range(3)]
    result = posthoc.merge([posthoc.merge(loaders, out=tmp_path / "out")])
    assert sorted(calls) == [0, 1, 2]
    expected = compute_tree_mean([make_tensors(k) for k in range(3)])
    chex.assert_trees_all_close(result, expected, atol=1e-6)


@pytest.mark.parametrize("name", ["in", "in/model.safetensors", "empty"])
def test_existing_output_path_is_not_overwritten(tmp_path, name):
    directory = save_pretrained(tmp_path / "in", make_tensors(0))
    (tmp_path / "empty").mkdir()
    before = read_files(tmp_path)
    with pytest.raises(FileExistsError, match="never overwritten"):
        posthoc.merge([directory], out=tmp_path / name)
    assert read_files(tmp_path) == before


@pytest.mark.parametrize("name", ["out", "out.safetensors"])
def test_failed_export_leaves_no_files(tmp_path, name):
    trees = [{"a": np.ones(2, "f"), "b": np.full(2, x, "f")} for x in (np.nan, 1)]
    with pytest.raises(ValueError, match=r"'b' of trees\[0\] contains NaN"):
        posthoc.merge(trees, out=tmp_path / name)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("tree", "name", "message"),
    [
        ({"a.b": 1.0, "a": {"b": 1.0}}, "out.safetensors", "the tensor name 'a.b'"),
        ({"z": np.ones(2, complex)}, "out.safetensors", "complex128 leaf 'z'"),
        (np.ones(2), "out", "bare array"),
    ],
)
def test_tree_unsupported_by_format_is_rejected(tmp_path, tree, name, message):
    with pytest.raises((TypeError, ValueError), match=message):
        posthoc.save(tree, tmp_path / name)


def test_overflow_of_output_dtype_is_rejected(tmp_path):
    with pytest.raises(ValueError, match="'w' overflows float16"):
        posthoc.merge([{"w": np.float32(1e6)}], out=tmp_path / "out", dtype="float16")


# Exports argv[1] to argv[2], and kills itself before the second shard or array.
KILLED_EXPORT_SCRIPT = """
import os, signal, sys
from emaopt import posthoc
from emaopt._checkpoints.tiling import TileScheduler

compute_sums, call_indices = TileScheduler.compute_sums, iter(range(9))

def compute_sums_or_kill(*arguments):
    if next(call_indices) > 0:
        os.kill(os.getpid(), signal.SIGKILL)
    return compute_sums(*arguments)

TileScheduler.compute_sums = compute_sums_or_kill
posthoc.merge([sys.argv[1]], out=sys.argv[2])
"""


@pytest.mark.slow
@pytest.mark.parametrize("is_orbax_checkpoint", [False, True])
def test_killed_export_leaves_no_output_and_can_be_repeated(
    tmp_path, is_orbax_checkpoint
):
    checkpoint, out = tmp_path / "in", tmp_path / "out"
    if is_orbax_checkpoint:
        posthoc.save(make_tensors(0), checkpoint)
    else:
        save_pretrained(checkpoint, make_tensors(0), 1)
    child = subprocess.run(
        [sys.executable, "-c", KILLED_EXPORT_SCRIPT, checkpoint, out]
    )
    assert child.returncode == -signal.SIGKILL
    assert len(os.listdir(tmp_path)) == 2
    assert not out.exists()
    result = posthoc.merge([posthoc.merge([checkpoint], out=out)])
    chex.assert_trees_all_equal(jax.device_get(result), make_tensors(0))
