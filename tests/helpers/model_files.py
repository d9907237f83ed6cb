"""Writes and reads checkpoints in the formats of Hugging Face and Orbax."""

import json

import numpy as np
import orbax.checkpoint as ocp
import safetensors.numpy

INDEX_NAME = "model.safetensors.index.json"


def make_tensors(step, dtype=np.float32):
    """Returns tensors with GPT-2's names, and random values seeded by `step`."""
    rng = np.random.default_rng(step)
    shapes = {"wte.weight": (5, 4), "h.0.attn.weight": (4, 4), "h.0.attn.bias": (4,)}
    return {
        name: rng.normal(size=shape).astype(dtype) for name, shape in shapes.items()
    }


def save_pretrained(directory, tensors, first_shard_size=None):
    """Saves `tensors` in one file, or in two shards if `first_shard_size` is set."""
    directory.mkdir(parents=True)
    (directory / "config.json").write_text('{"dtype": "float32"}')
    names = list(tensors)
    names_by_stem = {"model": names}
    if first_shard_size:
        names_by_stem = {
            "model-00001-of-00002": names[:first_shard_size],
            "model-00002-of-00002": names[first_shard_size:],
        }
        weight_map = {
            name: f"{stem}.safetensors"
            for stem, shard_names in names_by_stem.items()
            for name in shard_names
        }
        index = {"metadata": {}, "weight_map": weight_map}
        (directory / INDEX_NAME).write_text(json.dumps(index))
    for stem, shard_names in names_by_stem.items():
        shard = {name: tensors[name] for name in shard_names}
        shard_path = directory / f"{stem}.safetensors"
        safetensors.numpy.save_file(shard, shard_path, {"format": "pt"})
    return directory


def load_pretrained(directory):
    """Loads the tensors of all safetensors files in `directory` into one dict."""
    shards = map(safetensors.numpy.load_file, sorted(directory.glob("*.safetensors")))
    return {name: array for shard in shards for name, array in shard.items()}


def save_with_manager(directory, trees, **options):
    """Saves `trees`, a dict from step to tree, with Orbax's `CheckpointManager`."""
    options = ocp.CheckpointManagerOptions(**options)
    with ocp.CheckpointManager(directory, options=options) as manager:
        for step, tree in trees.items():
            is_args = isinstance(tree, ocp.args.CheckpointArgs)
            manager.save(step, args=tree if is_args else ocp.args.StandardSave(tree))
    return directory
