"""Times AdamW with weight averaging on one GPU or TPU, against Optax and PyTorch.

Calls are dispatched asynchronously, as in a training loop, so a host synchronization
inside a step increases its time. Only one candidate holds device memory at a time.
"""

import gc
import importlib.util
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
from speed.steps import (
    DECAY,
    ON_GPU,
    OptaxStep,
    Transformation,
    Tree,
    make_torch_step,
    update_incrementally,
)
from speed.trees import GPU_TREES, TREES, Shapes, make_random_tree

import emaopt

BASELINE_LABEL = "Optax `adamw` and `incremental_update`"
# Bytes per param: 6 for the gradients in two dtypes, 20 for the largest candidate, and
# a margin for the temporaries of its `init`.
REQUIRED_BYTES_PER_PARAM = 40
CALL_COUNT = 32  # a multiple of `every`, and of the period of the tracker's hash
ROUND_COUNT = 7


def select_trees() -> dict[str, Shapes]:
    """Returns the shapes of the two largest trees that fit in device memory."""
    memory_limit = jax.devices()[0].memory_stats()["bytes_limit"]
    trees = [
        (name, shapes)
        for name in ("ResNet-50", "GPT-2 small", "700M transformer")
        for shapes in [(TREES | GPU_TREES)[name]]
        if sum(map(math.prod, shapes)) * REQUIRED_BYTES_PER_PARAM <= memory_limit
    ]
    return dict(trees[-2:])


def compile_steps(gradients: Tree) -> dict[str, OptaxStep]:
    """Compiles the JAX candidates in parallel, without allocating their state."""
    bfloat16_gradients = optax.tree.cast(gradients, jnp.bfloat16)

    def make_float32_args(averaging_tx: Transformation) -> tuple:
        return optax.chain(emaopt.adamw(1e-3), averaging_tx), None, gradients

    def make_8_byte_args(every: int) -> tuple:
        tx = optax.chain(
            emaopt.adamw(1e-3, state_dtype="8bit"),
            emaopt.ema(DECAY, every=every, state_dtype="bfloat16"),
        )
        return tx, None, bfloat16_gradients

    arguments = {
        BASELINE_LABEL: (optax.adamw(1e-3), update_incrementally, gradients),
        "emaopt, float32": make_float32_args(emaopt.ema(DECAY)),
        "emaopt, float32, `every=8`": make_float32_args(emaopt.ema(DECAY, every=8)),
        "emaopt, 8 bytes": make_8_byte_args(every=1),
        "emaopt, 8 bytes, `every=8`": make_8_byte_args(every=8),
        "emaopt, float32, `posthoc.track()`": make_float32_args(emaopt.posthoc.track()),
    }
    with ThreadPoolExecutor() as executor:
        futures = {
            label: executor.submit(OptaxStep, *args)
            for label, args in arguments.items()
        }
    return {label: future.result() for label, future in futures.items()}


def time_step(step: Callable[[], object]) -> float:
    """Returns the median duration of a call to `step`, in milliseconds."""
    durations = []
    for _ in range(1 + ROUND_COUNT):  # the first round is the warm-up
        start_time = time.perf_counter()
        for _ in range(CALL_COUNT):
            result = step()
        jax.block_until_ready(result)
        durations.append(time.perf_counter() - start_time)
    return float(np.median(durations[1:])) / CALL_COUNT * 1e3


def time_candidates(shapes: Shapes) -> Iterator[tuple[str, float]]:
    """Yields each candidate's label and milliseconds per step on a tree of `shapes`."""
    gradients = make_random_tree(shapes)
    steps = compile_steps(gradients)
    for label in list(steps):
        yield label, time_step(steps.pop(label))
        gc.collect()  # frees the step's state before the next allocates its own
    if ON_GPU and importlib.util.find_spec("torch"):
        import torch

        step = make_torch_step(
            lambda params: torch.optim.AdamW(params, fused=True), True, gradients
        )
        yield "PyTorch fused `AdamW` and `_foreach_lerp_`", time_step(step)
        del step
        torch.cuda.empty_cache()


def measure_rows(trees: dict[str, Shapes]) -> list[list[str]]:
    """Returns a row per candidate: its label, then its time and speed-up per tree."""
    columns = [dict(time_candidates(shapes)) for shapes in trees.values()]

    def format_cell(times: dict[str, float], label: str) -> str:
        return f"{times[label]:.3g} ms, {times[BASELINE_LABEL] / times[label]:.2f}x"

    return [
        [label, *(format_cell(times, label) for times in columns)]
        for label in columns[0]
    ]
