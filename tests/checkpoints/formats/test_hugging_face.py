import json
import os
import tracemalloc

import chex
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from loops import compute_tree_mean
from model_files import INDEX_NAME, load_pretrained, make_tensors, save_pretrained

from emaopt import posthoc

FIRST_SHARD = "model-00001-of-00002.safetensors"
SHARD_BYTES = 2**26


@pytest.fixture
def directories(tmp_path):
    return [
        save_pretrained(tmp_path / f"checkpoint-{k}", make_tensors(k), split_index)
        for k, split_index in enumerate([None, 2, 1])
    ]


def test_differently_sharded_checkpoints_are_merged_by_tensor_name(
    directories, tmp_path
):
    expected = compute_tree_mean([make_tensors(k) for k in range(3)])
    chex.assert_trees_all_close(posthoc.merge(directories), expected, atol=1e-6)
    out = posthoc.merge(map(str, directories), out=tmp_path / "out")
    chex.assert_trees_all_close(load_pretrained(tmp_path / "out"), expected, atol=1e-6)
    assert sorted(os.listdir(out)) == sorted(os.listdir(directories[-1]))
    output_index = json.loads((out / INDEX_NAME).read_text())
    input_index = json.loads((directories[-1] / INDEX_NAME).read_text())
    assert output_index == input_index | {"metadata": {"total_size": 4 * 40}}
    with safetensors.safe_open(out / FIRST_SHARD, "numpy") as file:
        assert file.metadata() == {"format": "pt"}


@pytest.mark.parametrize("count", [10, 40])
@pytest.mark.parametrize(
    ("dtype", "mean", "std"),
    [(jnp.bfloat16, 0, 1), (jnp.bfloat16, 1, 0.01), (np.float16, 60_000, 500)],
)
def test_16_bit_mean_is_correctly_rounded(tmp_path, dtype, mean, std, count):
    arrays = np.random.default_rng(0).normal(mean, std, (count, 100_000))
    arrays, paths = arrays.astype(dtype), []
    for k, array in enumerate(arrays):
        paths.append(tmp_path / f"{k}.safetensors")
        safetensors.numpy.save_file({"w": array}, paths[-1])
    result = posthoc.merge([posthoc.merge(paths, out=tmp_path / "out.safetensors")])
    exact = arrays.astype(float).mean(axis=0)
    assert result["w"].dtype == dtype
    distance = np.abs(np.asarray(result["w"], float) - exact)
    assert (distance <= np.abs(exact.astype(dtype).astype(float) - exact) + 1e-9).all()


def test_integers_and_booleans_come_from_last_checkpoint(tmp_path):
    def make_extras(k):
        return {"seen": np.array(2**40 + k), "mask": np.arange(3) < k, "e": np.ones(0)}

    paths = [
        save_pretrained(tmp_path / str(k), make_tensors(k) | make_extras(k))
        for k in (1, 2)
    ]
    posthoc.merge(paths, out=tmp_path / "out", dtype="float16")
    result = load_pretrained(tmp_path / "out")
    assert (result["seen"], result["mask"].tolist()) == (2**40 + 2, [True, True, False])
    assert result.keys() == (make_tensors(0) | make_extras(0)).keys()
    assert result["wte.weight"].dtype == np.float16
    assert json.loads((tmp_path / "out/config.json").read_text())["dtype"] == "float16"


def test_lora_export_copies_auxiliary_files_but_not_trainer_state(tmp_path):
    auxiliary_names = ["adapter_config.json", "merges.txt", "tokenizer.json"]
    for k in (1, 3):
        (directory := tmp_path / f"checkpoint-{k}").mkdir()
        weights = {"q.lora_A.weight": np.full(2, k, "f")}
        safetensors.numpy.save_file(weights, directory / "adapter_model.safetensors")
        for name in [
            *auxiliary_names,
            "trainer_state.json",
            "optimizer.pt",
            "training_args.bin",
        ]:
            (directory / name).write_text(str(k))
    out = posthoc.merge(sorted(tmp_path.iterdir()), out=tmp_path / "out")
    assert load_pretrained(tmp_path / "out")["q.lora_A.weight"].tolist() == [2, 2]
    assert sorted(os.listdir(out)) == sorted(
        [*auxiliary_names, "adapter_model.safetensors"]
    )
    assert (out / "tokenizer.json").read_text() == "3"


def test_subtree_selects_name_prefix_or_subdirectory(tmp_path):
    flat = save_pretrained(tmp_path / "flat", make_tensors(0))
    assert list(posthoc.merge([flat], subtree="h/0")) == ["attn.bias", "attn.weight"]
    save_pretrained(tmp_path / "pipeline" / "unet", make_tensors(0))
    assert len(posthoc.merge([tmp_path / "pipeline"], subtree="unet")) == 3
    with pytest.raises(ValueError, match=r"\['unet'\].*subtree="):
        posthoc.merge([tmp_path / "pipeline"])


def test_dotted_names_match_nested_tree(directories):
    tensors = make_tensors(0)
    like = {
        "wte": {"weight": tensors["wte.weight"]},
        "h": [{"attn": {x: tensors[f"h.0.attn.{x}"] for x in ("weight", "bias")}}],
    }
    chex.assert_trees_all_close(posthoc.merge(directories[:1], like=like), like)
    chex.assert_trees_all_close(posthoc.merge([directories[0], like]), like)


def replace_embedding(directory, array):
    """Replaces `wte.weight` in the first shard. `None` deletes it."""
    file = directory / FIRST_SHARD
    tensors = safetensors.numpy.load_file(file) | {"wte.weight": array}
    if array is None:
        del tensors["wte.weight"]
    safetensors.numpy.save_file(tensors, file)


def edit_index(directory, shard_name):
    """Maps `wte.weight` to `shard_name` in the index. `None` deletes the entry."""
    index = json.loads((directory / INDEX_NAME).read_text())
    index["weight_map"]["wte.weight"] = shard_name
    if shard_name is None:
        del index["weight_map"]["wte.weight"]
    (directory / INDEX_NAME).write_text(json.dumps(index))


def truncate_shard(directory):
    file = directory / FIRST_SHARD
    os.truncate(file, file.stat().st_size - 1)


CORRUPTIONS = {
    "not_in_index": lambda x: edit_index(x, None),
    "not_in_shard": lambda x: replace_embedding(x, None),
    "wrong_shape": lambda x: replace_embedding(x, np.ones((6, 4), "f")),
    "nan": lambda x: replace_embedding(x, np.full((5, 4), np.nan, "f")),
    "missing_shard": lambda x: (x / FIRST_SHARD).unlink(),
    "truncated": truncate_shard,
    "parent_path": lambda x: edit_index(x, "../checkpoint-0/model.safetensors"),
    "absolute_path": lambda x: edit_index(
        x, f"{x.parent}/checkpoint-0/model.safetensors"
    ),
}


@pytest.mark.parametrize("index", [1, -1], ids=["middle", "last"])
@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corruption_error_names_file_and_tensor(
    directories, tmp_path, corruption, index
):
    CORRUPTIONS[corruption](directories[1])
    directories[1], directories[index] = directories[index], directories[1]
    with pytest.raises((ValueError, FileNotFoundError), match=r"wte\.weight") as raised:
        posthoc.merge(directories, out=tmp_path / "out")
    assert "checkpoint-1" in str(raised.value)
    assert len(os.listdir(tmp_path)) == 3


@pytest.mark.parametrize("name", ["model.pt", "pytorch_model.bin"])
def test_pickle_is_rejected_with_conversion_advice(tmp_path, name):
    (tmp_path / name).write_bytes(b"\x80\x02.")
    for path in (tmp_path, tmp_path / name):
        with pytest.raises(ValueError, match=rf"{name} is a pickle.*save_file"):
            posthoc.merge([path])


def test_git_lfs_pointer_is_rejected_with_advice(tmp_path):
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com")
    with pytest.raises(ValueError, match="git lfs pull"):
        posthoc.merge([tmp_path])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_index_with_windows_encoding_is_read(directories, encoding):
    expected, index = posthoc.merge(directories), directories[1] / INDEX_NAME
    index.write_text(index.read_text().replace(",", ",\r\n"), encoding)
    chex.assert_trees_all_equal(posthoc.merge(directories), expected)


def measure_peak_memory(paths, out):
    tracemalloc.start()
    try:
        posthoc.merge(paths, out=out)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.fixture
def large_checkpoint(tmp_path):
    """Two shards of `SHARD_BYTES` each."""
    tensors = {name: np.ones(2**22, "f") for name in "abcdefgh"}
    return save_pretrained(tmp_path / "in", tensors, 4)


@pytest.mark.parametrize("count", [16, 33])
def test_peak_memory_is_one_shard_plus_tiles(large_checkpoint, tmp_path, count):
    peak = measure_peak_memory([large_checkpoint] * count, tmp_path / "out")
    tile_bytes = min(os.cpu_count(), 8) * 45e6
    assert peak < SHARD_BYTES + tile_bytes


def test_peak_memory_is_independent_of_checkpoint_count(
    large_checkpoint, tmp_path, monkeypatch
):
    # With several threads, the peak depends on how their reads overlap.
    monkeypatch.setattr(os, "cpu_count", lambda: 1)
    # Checkpoints are read in groups of 16, so both counts have two full groups.
    peak_of_33 = measure_peak_memory([large_checkpoint] * 33, tmp_path / "33")
    peak_of_49 = measure_peak_memory([large_checkpoint] * 49, tmp_path / "49")
    tile_bytes = 2**21
    assert peak_of_49 < peak_of_33 + tile_bytes
