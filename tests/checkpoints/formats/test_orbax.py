import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from loops import compute_tree_mean, make_random_tree, make_random_walk
from model_files import save_with_manager
from recording import (
    compute_relative_error,
    compute_state_at,
    make_branch,
    record_and_load,
)

from emaopt import posthoc, profiles

PARAMS = [make_random_tree(seed) for seed in range(3)]
MEAN = compute_tree_mean(PARAMS)


def merge_all_steps(root, **arguments):
    return posthoc.merge(sorted(root.glob("[0-9]*")), **arguments)


def init_adam_state(params):
    return optax.adam(0.1).init({"params": params})


LAYOUTS = {
    "bare": lambda x: x,
    "params": lambda x: {"params": x, "opt_state": init_adam_state(x), "step": 3},
    "model": lambda x: {"model": x, "optimizer": init_adam_state(x)},
    "train_state": lambda x: TrainState.create(
        apply_fn=None, params=x, tx=optax.adam(1)
    ),
    "composite": lambda x: ocp.args.Composite(
        state=ocp.args.StandardSave({"params": x, "opt_state": init_adam_state(x)}),
        config=ocp.args.JsonSave({"rate": 0.1}),
    ),
    "items": lambda x: ocp.args.Composite(
        params=ocp.args.StandardSave(x),
        opt_state=ocp.args.PyTreeSave(init_adam_state(x)),
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_params_are_found_in_each_layout(tmp_path, layout):
    save_with_manager(tmp_path, dict(enumerate(map(LAYOUTS[layout], PARAMS))))
    chex.assert_trees_all_close(merge_all_steps(tmp_path), MEAN, atol=1e-6)


def test_module_that_contains_a_list_is_merged(tmp_path):
    models = [nnx.Sequential(nnx.Linear(2, 3, rngs=nnx.Rngs(seed))) for seed in (0, 1)]
    save_with_manager(tmp_path, dict(enumerate(models)))
    merged = merge_all_steps(tmp_path, like=models[0])
    expected = compute_tree_mean([nnx.state(model) for model in models])
    chex.assert_trees_all_close(nnx.state(merged), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("layout", "choices"),
    [
        (
            lambda x: {"g": {"params": x}, "d": {"params": MEAN}},
            "'d/params', 'g/params'",
        ),
        (lambda x: {"g": {"params": x}, "model": MEAN}, "'model', ''"),
    ],
)
def test_ambiguous_params_error_lists_subtrees(tmp_path, layout, choices):
    save_with_manager(tmp_path, dict(enumerate(map(layout, PARAMS))))
    with pytest.raises(ValueError, match=f"subtree=.*{choices}"):
        merge_all_steps(tmp_path)
    chex.assert_trees_all_close(
        merge_all_steps(tmp_path, subtree="g/params"), MEAN, atol=1e-6
    )
    with pytest.raises(ValueError, match=r"no subtree 'h'. Pass one of .*'g'"):
        merge_all_steps(tmp_path, subtree="h")


@pytest.mark.parametrize("device_count", [None, 2])
def test_checkpoints_of_8_devices_merge_on_other_device_counts(tmp_path, device_count):
    def make_sharding(count, *spec):
        mesh = Mesh(np.array(jax.devices("cpu")[:count]), ("x",))
        return NamedSharding(mesh, PartitionSpec(*spec))

    thetas = make_random_walk(2, size=128).reshape(3, 8, 16)
    shardings = make_sharding(8, "x"), make_sharding(8, None, "x"), make_sharding(8)
    trees = [{"w": jax.device_put(*x)} for x in zip(thetas, shardings, strict=True)]
    save_with_manager(tmp_path, dict(enumerate(map(LAYOUTS["params"], trees))))
    target = jax.ShapeDtypeStruct((8, 16), "f", sharding=make_sharding(2, "x"))
    like = {"w": target} if device_count else None
    result = merge_all_steps(tmp_path, like=like)
    chex.assert_trees_all_close(result, {"w": thetas.mean(axis=0)})
    assert len(result["w"].devices()) == (device_count or 1)


@pytest.mark.parametrize("use_ocdbt", [True, False])
@pytest.mark.parametrize("use_zarr3", [True, False])
def test_all_leaf_types_are_read_with_each_storage_option(
    tmp_path, use_ocdbt, use_zarr3
):
    def make_tree(k):
        floats = {"half": jnp.full(2, k, jnp.bfloat16), "zeros": np.zeros(2, "f")}
        return {"layers": [floats] * 11, "n": k, "name": str(k), "none": None}

    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=use_ocdbt, use_zarr3=use_zarr3)
    with ocp.Checkpointer(handler) as checkpointer:
        for k in (1, 3):
            checkpointer.save(tmp_path / "plain" / str(k), make_tree(k))
    result = merge_all_steps((tmp_path / "plain").rename(tmp_path / "[1]"))
    chex.assert_trees_all_equal(result.pop("layers"), make_tree(2)["layers"])
    assert result == {"n": 3, "name": "3", "none": None}


def test_nnx_state_with_prng_keys_merges_as_in_memory(tmp_path):
    def make_model(seed):
        rngs = nnx.Rngs(seed)
        return nnx.Sequential(nnx.Linear(2, 2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    states = [nnx.state(make_model(seed)) for seed in range(2)]
    save_with_manager(tmp_path, dict(enumerate(states)))
    expected = posthoc.merge(states)
    model = make_model(2)
    nnx.update(model, merge_all_steps(tmp_path, like=states[0]))
    is_equal = jax.tree.map(lambda x, y: (x == y).all(), nnx.state(model), expected)
    assert jax.tree.all(is_equal)


def test_missing_chunk_is_reported_as_corruption(tmp_path):
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False)) as checkpointer:
        checkpointer.save(tmp_path / "1", PARAMS[0])
    (tmp_path / "1" / "kernel" / "0.0").unlink()
    with pytest.raises(ValueError, match=r"1 is corrupt: cannot read 'kernel'"):
        merge_all_steps(tmp_path)


def test_checkpoints_with_tracker_are_as_accurate_as_snapshots(tmp_path):
    thetas, steps = make_random_walk(600, size=200), [200, 300, 400, 500, 600]
    profile = profiles.power_ema(0.05)

    def make_checkpoint(thetas, step):
        state, params = compute_state_at({"w": thetas}, step)
        return {"params": params, "opt_state": (init_adam_state(params), state)}

    trees = {step: make_checkpoint(thetas, step) for step in steps}
    # This step was saved before a rollback to step 400.
    trees[450] = make_checkpoint(make_branch(thetas, 400, seed=1), 450)
    directory = save_with_manager(tmp_path / "orbax", dict(sorted(trees.items())))
    run = posthoc.load(directory)
    recorded = record_and_load(tmp_path / "recorded", thetas, steps)
    assert run.steps == steps
    actual = compute_relative_error(run.average(profile)["w"], profile, thetas)
    expected = compute_relative_error(recorded.average(profile), profile, thetas)
    assert actual == pytest.approx(expected, rel=0.1)
    assert run.error(profile) == pytest.approx(recorded.error(profile), rel=0.1)
