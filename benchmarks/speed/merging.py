"""Times checkpoint merging end to end in subprocesses, with a warm page cache.

It writes up to 13 GB to the temporary directory, and requires GNU time and `prlimit`.
"""

import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import torch
import transformers
from harness import compare_candidates, measure_process_memory, print_table

MODEL_NAME, CHECKPOINT_COUNT = "distilbert/distilgpt2", 8
EMAOPT_PATH = Path(sys.executable).with_name("emaopt")
MERGEKIT_PATH = Path(__file__).parents[2] / ".venv-mergekit" / "bin" / "mergekit-yaml"
TORCH_MERGE_SCRIPT = """
import sys, pathlib, torch
from safetensors.torch import load_file, save_file
files, total = list(pathlib.Path(sys.argv[1]).glob("*/model.safetensors")), {}
for file in files:
    for name, x in load_file(file).items():
        total[name] = total[name].add_(x) if name in total else x.float()
pathlib.Path(sys.argv[2]).mkdir()
mean = {name: x.div_(len(files)).bfloat16() for name, x in total.items()}
save_file(mean, sys.argv[2] + "/model.safetensors")
"""
ORBAX_MERGE_SCRIPT = """
import sys, jax, orbax.checkpoint as ocp
manager, total = ocp.CheckpointManager(sys.argv[1]), None
for step in (steps := manager.all_steps()):
    tree = manager.restore(step, args=ocp.args.StandardRestore())
    tree = jax.tree.map(lambda x: x.astype("float32"), tree)
    total = tree if total is None else jax.tree.map(lambda a, b: a + b, total, tree)
mean = jax.tree.map(lambda x: (x / len(steps)).astype("bfloat16"), total)
with ocp.StandardCheckpointer() as checkpointer:
    checkpointer.save(sys.argv[2], mean)
"""
# Maps (file format, tool) to the peak resident bytes of its last run.
PEAK_BYTES: dict[tuple[str, str], int] = {}


def write_distilgpt2_checkpoints(root: Path) -> None:
    """Writes noisy copies of the model in both formats, and a mergekit config."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        MODEL_NAME, dtype="bfloat16"
    )
    with torch.no_grad(), ocp.CheckpointManager(root / "orbax") as manager:
        for step in range(1, CHECKPOINT_COUNT + 1):
            tree = {}
            for name, param in model.named_parameters():
                param.add_(1e-3 * torch.randn_like(param))
                tree[name] = jnp.asarray(param.float().numpy(), jnp.bfloat16)
            model.save_pretrained(root / "safetensors" / f"checkpoint-{step}")
            manager.save(step, args=ocp.args.StandardSave(tree))
    models = [{"model": str(path)} for path in (root / "safetensors").iterdir()]
    config = {"merge_method": "linear", "models": models, "parameters": {"weight": 1}}
    (root / "mergekit.yaml").write_text(
        json.dumps(config | {"dtype": "float32", "out_dtype": "bfloat16"})
    )


def make_merge_candidates(root: Path, file_format: str) -> dict[str, Callable]:
    """Returns a candidate for each tool that merges checkpoints in `file_format`."""
    input_directory, output_directory = root / file_format, root / "out"
    options = "-o", output_directory, "--last", CHECKPOINT_COUNT
    script = ORBAX_MERGE_SCRIPT if file_format == "orbax" else TORCH_MERGE_SCRIPT
    commands = {
        "emaopt": [EMAOPT_PATH, "average", input_directory, *options],
        "a loop": [sys.executable, "-c", script, input_directory, output_directory],
    }
    if file_format != "orbax":
        arguments = root / "mergekit.yaml", output_directory, "--no-copy-tokenizer"
        commands["mergekit"] = [MERGEKIT_PATH, *arguments]

    def run_merge(tool: str) -> None:
        PEAK_BYTES[file_format, tool] = measure_process_memory(*commands[tool])
        shutil.rmtree(output_directory)

    os.sync()
    return {tool: lambda tool=tool: run_merge(tool) for tool in commands}


def benchmark_large_model(root: Path) -> None:
    """Merges checkpoints of a model of 4.9 GB in float32, under a 2 GB memory limit."""
    config = transformers.GPT2Config(n_embd=2_048, n_layer=22, n_head=16)
    with torch.device("meta"):
        model = transformers.GPT2LMHeadModel(config).bfloat16()
    model.to_empty(device="cpu").tie_weights()
    for step in range(1, 5):
        for param in model.parameters():
            param.data.copy_(torch.randn(param.shape[-1]))
        model.save_pretrained(root / f"run/checkpoint-{step}", max_shard_size="500MB")
    title = f"Merging {model.num_parameters() / 1e9:.2f}B bfloat16 params"
    del model
    os.sync()
    rows = []
    for count in (2, 4, 32):
        paths = [root / f"run/checkpoint-{1 + i % 4}" for i in range(count)]
        start_time = time.perf_counter()
        peak_bytes = measure_process_memory(
            EMAOPT_PATH, "merge", *paths, "-o", root / "out", memory_limit=2 * 10**9
        )
        seconds = time.perf_counter() - start_time
        rows.append((count, f"{seconds:.1f}", f"{peak_bytes / 1e9:.2f}"))
        shutil.rmtree(root / "out")
    print_table(title, ("Checkpoints", "Seconds", "Peak GB"), rows)


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        write_distilgpt2_checkpoints(root := Path(directory))
        cases = {
            file_format: partial(make_merge_candidates, root, file_format)
            for file_format in ("safetensors", "orbax")
        }
        compare_candidates("Eight bfloat16 distilgpt2 checkpoints", cases, min_rounds=5)
    rows = [
        (*key, np.round(peak_bytes / 1e9, 2)) for key, peak_bytes in PEAK_BYTES.items()
    ]
    print_table("Peak memory of each merge", ("Files", "Tool", "GB"), rows)
    with tempfile.TemporaryDirectory() as directory:
        benchmark_large_model(Path(directory))
