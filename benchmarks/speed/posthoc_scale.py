"""Measures the time and memory of each stage of post-hoc averaging, on 100M params.

It writes 12 GB to the temporary directory. All reads come from the page cache.
"""

import os
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import torch
from ema_pytorch import PostHocEMA
from harness import (
    compare_candidates,
    get_peak_memory,
    measure_process_memory,
    print_table,
    print_times,
    reset_peak_memory,
    time_cycles,
)
from speed.steps import OptaxStep
from speed.trees import TREES, make_random_tree

import emaopt
from emaopt import posthoc, profiles

SHAPES = [(2_000, 1_000)] * 50
SAVE_PERIOD, SNAPSHOT_COUNT = 5, 8
WIDTHS = np.linspace(0.06, 0.25, 20).tolist()
SWEEP_SCRIPT = """
import sys, numpy
from emaopt import posthoc, profiles
candidates = {w: profiles.power_ema(w) for w in numpy.linspace(0.06, 0.25, 20)}
score = lambda params: params["leaf_0"][0, 0]
posthoc.load(sys.argv[1]).sweep(candidates, score, memory_budget=float(sys.argv[2]))
"""


def make_tracker_candidates(tree_name: str) -> dict[str, Callable]:
    tree, adam = make_random_tree(TREES[tree_name]), emaopt.adam(1e-3)
    averages = map(emaopt.power_ema, (0.08, 0.16))
    return {
        "posthoc.track()": OptaxStep(optax.chain(adam, posthoc.track()), None, tree),
        "its averages alone": OptaxStep(optax.chain(adam, *averages), None, tree),
    }


def record_snapshots(directory: Path) -> None:
    """Saves snapshots to `directory`, and prints the time and memory of a save."""
    tx, params = posthoc.track(), make_random_tree(SHAPES)
    state, update = tx.init(params), jax.jit(tx.update, donate_argnums=1)
    recorder, durations = posthoc.Recorder(directory), []
    for step in range(1, SAVE_PERIOD * SNAPSHOT_COUNT + 1):
        _, state = update(None, state, params)
        params = jax.tree.map(lambda x: x * 0.99, params)
        if step % SAVE_PERIOD == 0:
            jax.block_until_ready((state, params))
            start_time, baseline_bytes = time.perf_counter(), reset_peak_memory()
            recorder.save(state, params)
            durations.append(time.perf_counter() - start_time)
    print(f"\nA save took {np.median(durations):.1f} s.")
    added_megabytes = (get_peak_memory() - baseline_bytes) / 1e6
    print(f"The last save increased peak memory by {added_megabytes:.0f} MB.")


def record_with_ema_pytorch(directory: Path) -> PostHocEMA:
    model = torch.nn.Sequential(
        *(torch.nn.Linear(*shape, bias=False) for shape in SHAPES)
    )
    posthoc_ema = PostHocEMA(
        model,
        sigma_rels=(0.05, 0.1),
        update_every=1,
        checkpoint_every_num_steps=SAVE_PERIOD,
        checkpoint_folder=str(directory),
        checkpoint_dtype=torch.float32,
    )
    for _ in range(SAVE_PERIOD * SNAPSHOT_COUNT):
        posthoc_ema.update()
    return posthoc_ema


def make_average_candidates(
    directory: Path, orbax_directory: Path
) -> dict[str, Callable]:
    """Returns candidates that read the snapshots in `directory`.

    Orbax restores the same bytes from uncompressed copies in `orbax_directory`.
    """
    handler = ocp.PyTreeCheckpointHandler(use_zarr3=True, use_compression=False)
    checkpointer = ocp.Checkpointer(handler)
    for snapshot in directory.iterdir():
        files = snapshot.glob("*.safetensors")
        arrays = {file.stem: np.fromfile(file, np.uint8) for file in files}
        checkpointer.save(orbax_directory / snapshot.name, arrays)
    restore_args = dict.fromkeys(arrays, ocp.RestoreArgs(np.ndarray))
    os.sync()

    def restore_checkpoints() -> None:
        for checkpoint in orbax_directory.iterdir():
            checkpointer.restore(checkpoint, restore_args=restore_args)

    return {
        "load and average": lambda: posthoc.load(directory).average(profiles.ema(0.9)),
        "Orbax restore": restore_checkpoints,
    }


def benchmark_error_estimate(directory: Path) -> None:
    """Measures `Run.error` after 4·10⁷ tracker updates of a scalar param."""
    tx, recorder, previous_step = posthoc.track(), posthoc.Recorder(directory), 0

    @jax.jit
    def run_updates(state: tuple, start: int, stop: int) -> tuple:
        def update_tracker(step: int, state: tuple) -> tuple:
            return tx.update(None, state, jnp.sin(step * 1e-3))[1]

        return jax.lax.fori_loop(start, stop, update_tracker, state)

    state = tx.init(jnp.zeros(()))
    for step in posthoc.snapshot_steps(4 * 10**7):
        state, previous_step = run_updates(state, previous_step, step), step
        recorder.save(state, jnp.sin(step * 1e-3))
    rows = []
    for profile in (profiles.power_ema(0.05), profiles.weighted(lambda k: k)):
        start_time = time.perf_counter()
        posthoc.load(directory).error(profile)
        seconds = time.perf_counter() - start_time
        tracemalloc.start()
        posthoc.load(directory).error(profile)
        megabytes = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
        rows.append((type(profile).__name__, f"{seconds:.2f}", f"{megabytes:.0f}"))
    print_table("Run.error at 4·10⁷ steps", ("Profile", "Seconds", "Peak MB"), rows)


def make_cold_sweep_candidates() -> dict[str, Callable]:
    """Returns a candidate that sweeps 100 profiles with an empty compilation cache."""
    tree = make_random_tree((i, 64) for i in range(1, 21))
    run = posthoc.from_checkpoints(
        {step: optax.tree.scale(step, tree) for step in range(9)}
    )
    candidates = dict(enumerate(map(profiles.power_ema, np.linspace(0.05, 0.25, 100))))

    def run_cold_sweep() -> None:
        jax.clear_caches()
        run.sweep(candidates, lambda _: 0, progress=False)

    return {"with compiling": run_cold_sweep}


def make_sweep_candidates(
    emaopt_directory: Path, peer_directory: Path
) -> dict[str, Callable]:
    run = posthoc.load(emaopt_directory)
    posthoc_ema = record_with_ema_pytorch(peer_directory)
    candidates = {width: profiles.power_ema(width) for width in WIDTHS}
    return {
        "Run.sweep": lambda: (
            run.sweep(
                candidates, lambda params: params["leaf_0"][0, 0], progress=False
            ).best
        ),
        "ema-pytorch": lambda: all(
            posthoc_ema.synthesize_ema_model(sigma_rel=width) for width in WIDTHS
        ),
    }


def main() -> None:
    tree_names = "300 tiny leaves", "ResNet-50", "42M transformer", "GPT-2 small"
    # The trajectory log reads every element once per 32 steps.
    times = {
        name: time_cycles(make_tracker_candidates(name), period=32, min_cycles=7)
        for name in tree_names
    }
    print_times("Adam and the tracker", times)
    compare_candidates(
        "A sweep of 100", {"20 leaf shapes": make_cold_sweep_candidates}, min_rounds=3
    )
    with tempfile.TemporaryDirectory() as root:
        benchmark_error_estimate(Path(root))
    with tempfile.TemporaryDirectory() as root:
        emaopt_directory, case = Path(root, "emaopt"), "100M params, 8 snapshots"
        record_snapshots(emaopt_directory)
        command, rows = (sys.executable, "-c", SWEEP_SCRIPT, emaopt_directory), []
        for budget_gb in (1, 4):
            peak_bytes = measure_process_memory(*command, budget_gb * 1e9)
            rows.append((budget_gb, f"{peak_bytes / 1e9:.2f}"))
        print_table(
            "Peak memory of a sweep process", ("memory_budget, GB", "Peak GB"), rows
        )
        with tempfile.TemporaryDirectory() as orbax_directory:
            cases = {
                case: lambda: make_average_candidates(
                    emaopt_directory, Path(orbax_directory)
                )
            }
            compare_candidates("One post-hoc average", cases, min_rounds=5)
        cases = {
            case: lambda: make_sweep_candidates(
                emaopt_directory, Path(root, "ema_pytorch")
            )
        }
        compare_candidates("A sweep of 20", cases, min_rounds=2)
