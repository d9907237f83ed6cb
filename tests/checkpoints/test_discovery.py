import os

import numpy as np
import pytest
import safetensors.numpy
from model_files import INDEX_NAME, make_tensors, save_pretrained, save_with_manager

from emaopt import posthoc, profiles


def save_checkpoint(root, name, value=0):
    tensors = {"w": np.full(2, value, "f")}
    if name.endswith(".safetensors"):
        safetensors.numpy.save_file(tensors, root / name)
    else:
        save_pretrained(root / name, tensors)


@pytest.mark.parametrize(
    "pattern",
    [
        "checkpoint-{}",
        "{}",
        "step_{}.safetensors",
        "gpt2-{:08}.safetensors",
        "epoch=3-step={}-loss=1.25.safetensors",
    ],
)
def test_only_finished_checkpoints_are_found_in_numeric_order(tmp_path, pattern):
    for step in (900, 9_000, 10_000):
        save_checkpoint(tmp_path, pattern.format(step), step)
    save_checkpoint(tmp_path, "checkpoint-best")
    save_checkpoint(tmp_path, "tmp-checkpoint-11000")
    save_checkpoint(tmp_path, "llama2.safetensors")
    (tmp_path / "runs" / "Jan05_12-00").mkdir(parents=True)
    (tmp_path / "checkpoint-12000").mkdir()
    for name in ("notes-1.txt", "events.out.tfevents.17", ".DS_Store"):
        (tmp_path / name).touch()
    run = posthoc.load(tmp_path)
    assert run.steps == [900, 9_000, 10_000]
    assert run.average(profiles.ema(0.0), step=9_000)["w"].tolist() == [9_000] * 2


def test_missing_index_is_skipped_only_in_last_checkpoint(tmp_path):
    for step in (1, 2, 3):
        save_pretrained(tmp_path / f"checkpoint-{step}", make_tensors(step), 1)
    (tmp_path / "checkpoint-3" / INDEX_NAME).unlink()
    assert posthoc.load(tmp_path).steps == [1, 2]
    (tmp_path / "checkpoint-1" / INDEX_NAME).unlink()
    with pytest.raises(ValueError, match=r"checkpoint-1 has shards but no .*index"):
        posthoc.load(tmp_path).average(profiles.polyak())


@pytest.mark.parametrize("prefix", [None, "checkpoint"])
def test_unfinished_orbax_saves_are_skipped(tmp_path, prefix):
    trees = {k: {"w": np.ones(2, "f")} for k in (900, 9_000, 10_000, 11_000, 12_000)}
    save_with_manager(tmp_path, trees, step_prefix=prefix)
    (renamed,), (copied,) = tmp_path.glob("*11000"), tmp_path.glob("*12000")
    os.rename(renamed, f"{renamed}.orbax-checkpoint-tmp")
    # In an object store, an unfinished save already has its final name.
    (copied / "_CHECKPOINT_METADATA").write_text('{"commit_timestamp_nsecs": null}')
    (copied / "commit_success.txt").unlink(missing_ok=True)
    assert posthoc.load(tmp_path).steps == [900, 9_000, 10_000]
    with pytest.raises(ValueError, match="did not finish"):
        posthoc.merge([copied])


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["ema-1", "ema-2", "raw-1", "raw-2"], "several series .* ema-1 and raw-1"),
        (["run-1-100", "run-2-200"], "step number .* is ambiguous"),
        (["step_1", "step_01"], "both have the step 1"),
        (["model.safetensors"], "not a directory of checkpoints"),
    ],
)
def test_ambiguous_names_are_rejected(tmp_path, names, message):
    for name in names:
        save_checkpoint(tmp_path, name)
    with pytest.raises(ValueError, match=message):
        posthoc.load(tmp_path)


def test_pickles_are_rejected_unless_converted(tmp_path):
    for step in (1, 2):
        (tmp_path / f"step_{step}.pt").touch()
    with pytest.raises(ValueError, match="is a pickle"):
        posthoc.load(tmp_path).average(profiles.polyak())
    for step in (1, 2):
        save_checkpoint(tmp_path, f"step_{step}.safetensors", step)
    assert posthoc.load(tmp_path).average(profiles.ema(0.0))["w"].tolist() == [2, 2]
