"""Compares `Run.tune` with the best average from `Run.sweep`, on held-out test data."""

import functools
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from harness import get_peak_memory, print_table, reset_peak_memory
from results import fashion_mnist, language_model

import emaopt
from emaopt import posthoc, profiles

SEEDS = range(3)
SWEEP_PROFILES = {w: profiles.power_ema(w) for w in np.geomspace(0.01, 0.28, 14)}


class Task(NamedTuple):
    """A workload. `train_model(seed)` yields (params, state) after each step."""

    step_count: int
    train_model: Callable[[int], Iterator[tuple]]
    compute_loss: Callable[[Any, Any], jax.Array]
    validation_batches: Sequence
    test_batches: Sequence


def make_text_task() -> Task:
    data, step_count = language_model.load_splits(), 2_000
    schedule = optax.linear_schedule(0, 5e-3, 100)
    tx = optax.chain(emaopt.adamw(schedule, weight_decay=0.1), posthoc.track())
    train_step = language_model.make_train_step(tx)

    def train_model(seed: int) -> Iterator[tuple]:
        carry = (params := language_model.init_params(seed)), tx.init(params)
        for batch in language_model.sample_batches(data.train, step_count, seed):
            yield (carry := train_step(carry, batch))

    held_out = (language_model.sample_batches(rows, 100) for rows in data[1:])
    return Task(
        step_count, train_model, language_model.compute_loss, *map(list, held_out)
    )


def make_image_task() -> Task:
    data, step_count = fashion_mnist.load_splits(), 8_000
    model = fashion_mnist.MODELS["MLP"]
    tx = optax.chain(emaopt.adam(1e-3), posthoc.track())
    train_step = fashion_mnist.make_train_step(model, tx)

    def train_model(seed: int) -> Iterator[tuple]:
        params = model.init(jax.random.key(seed), data.train[0][:1])
        carry = params, tx.init(params)
        for step in range(step_count):
            yield (carry := train_step(carry, data.train, seed, step))

    @jax.jit
    def compute_loss(params: Any, batch: tuple) -> jax.Array:
        images, labels = batch
        return fashion_mnist.compute_metrics(model.apply(params, images), labels)[0]

    held_out = (
        zip(*(np.split(x, 40) for x in split), strict=True) for split in data[1:]
    )
    return Task(step_count, train_model, compute_loss, *map(list, held_out))


def compute_mean_loss(task: Task, batches: Sequence, params: Any) -> float:
    return float(np.mean([task.compute_loss(params, batch) for batch in batches]))


def measure_rows(task: Task, seed: int) -> Iterator[list]:
    """Trains `task` with `seed`; yields a row for snapshots and one for checkpoints."""
    with tempfile.TemporaryDirectory() as directory:
        recorder, checkpoints = posthoc.Recorder(directory), {}
        save_steps = posthoc.snapshot_steps(task.step_count)
        for step, (params, state) in enumerate(task.train_model(seed), 1):
            if step in save_steps:
                recorder.save(state, params)
            if step % (task.step_count // 20) == 0:
                checkpoints[step] = jax.tree.map(np.array, params)
        runs = {
            "8 snapshots": posthoc.load(directory),
            "20 checkpoints": posthoc.from_checkpoints(checkpoints),
        }
        for name, run in runs.items():
            score_fn = functools.partial(
                compute_mean_loss, task, task.validation_batches
            )
            swept = run.sweep(
                SWEEP_PROFILES, score_fn, max_error=np.inf, progress=False
            ).params
            start_time, baseline_bytes = time.perf_counter(), reset_peak_memory()
            tuned = jax.block_until_ready(
                run.tune(task.compute_loss, task.validation_batches)
            )
            seconds = time.perf_counter() - start_time
            added_bytes = get_peak_memory() - baseline_bytes
            losses = [
                compute_mean_loss(task, task.test_batches, x)
                for x in (params, swept, tuned)
            ]
            cost_cells = f"{seconds:.1f}", f"{added_bytes / 1e6:.0f}"
            yield [name, seed, *(f"{loss:.4f}" for loss in losses), *cost_cells]


def main() -> None:
    tasks = {"a language model": make_text_task(), "a classifier": make_image_task()}
    for name, task in tasks.items():
        print_table(
            f"Test loss of {name}",
            ("From", "Seed", "Raw", "Best swept", "Tuned", "Seconds", "Added MB"),
            sorted(row for seed in SEEDS for row in measure_rows(task, seed)),
        )
