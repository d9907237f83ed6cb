"""Compares the time, compile time and peak memory of an optimizer step with peers."""

from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from harness import (
    Candidates,
    compare_candidates,
    format_quartiles,
    make_stateful_candidate,
    print_table,
    print_times,
    time_cycles,
    time_interleaved,
)
from speed.steps import (
    DECAY,
    OptaxStep,
    TrainStateStep,
    Transformation,
    Tree,
    copy_tree,
    make_nnx_step,
    make_torch_step,
    update_conditionally,
    update_incrementally,
    update_periodically,
)
from speed.trees import TREES, get_transformer_shapes, make_random_tree, make_tree_cases

import emaopt

ADAM = optax.adam(1e-3)
FUSED_ADAM = partial(torch.optim.Adam, fused=True)
# Each value is (emaopt transformation, Optax transformation, PyTorch factory or None).
OPTIMIZERS = {
    "adam": (emaopt.adam(1e-3), ADAM, FUSED_ADAM),
    "adamw": (
        emaopt.adamw(1e-3),
        optax.adamw(1e-3),
        partial(torch.optim.AdamW, fused=True),
    ),
    "rmsprop": (
        emaopt.rmsprop(1e-3),
        optax.rmsprop(1e-3),
        partial(torch.optim.RMSprop, foreach=True),
    ),
    "sgd": (
        emaopt.sgd(1e-3, 0.9),
        optax.sgd(1e-3, 0.9),
        partial(torch.optim.SGD, momentum=0.9, fused=True),
    ),
    "momentum": (
        emaopt.momentum(1e-3),
        optax.chain(optax.ema(0.9, False), optax.sgd(1e-3)),
        None,
    ),
}
TREE_NAMES = ("300 tiny leaves", "ResNet-50", "GPT-2 small")


def make_adam_with_ema(
    every: int = 1, dtype: str | None = None
) -> optax.GradientTransformation:
    return optax.chain(
        emaopt.adam(1e-3, state_dtype=dtype),
        emaopt.ema(DECAY, every=every, state_dtype=dtype),
    )


def get_extra_bytes_per_param(step: OptaxStep) -> float:
    """Returns the peak memory of `step`, excluding the float32 params and gradients."""
    return step.get_peak_bytes_per_param() - 8


def format_costs(step: OptaxStep) -> str:
    """Formats the extra peak bytes per param and the compile time of `step`."""
    return f"{get_extra_bytes_per_param(step):.2f} B, {step.compile_seconds:.1f} s"


def benchmark_adam_with_ema() -> None:
    cost_rows = []

    def make_candidates(tree: Tree) -> Candidates:
        steps = {
            "emaopt": OptaxStep(make_adam_with_ema(), None, tree),
            "Optax": OptaxStep(ADAM, update_incrementally, tree),
            "emaopt, bfloat16 state": OptaxStep(
                make_adam_with_ema(dtype="bfloat16"), None, tree
            ),
        }
        cost_rows.append([format_costs(step) for step in steps.values()])
        return steps | {"PyTorch": make_torch_step(FUSED_ADAM, True, tree)}

    compare_candidates(
        "Adam and an average",
        make_tree_cases(make_candidates, TREES),
        calls_per_round=3,
        min_rounds=21,
    )
    print_table(
        "Adam and an average: peak bytes per param, and compile time",
        ("Case", "emaopt", "Optax", "emaopt, bfloat16 state"),
        [(name, *row) for name, row in zip(TREES, cost_rows, strict=True)],
    )


def benchmark_periodic_averaging() -> None:
    def measure_overhead(tree: Tree) -> dict[str, np.ndarray]:
        steps = {
            "emaopt": OptaxStep(make_adam_with_ema(every=8), None, tree),
            "no average": OptaxStep(ADAM, None, tree),
            "incremental_update": OptaxStep(ADAM, update_incrementally, tree),
            "periodic_update": OptaxStep(ADAM, update_periodically, tree),
            "lax.cond by hand": OptaxStep(ADAM, update_conditionally, tree),
        }
        times = time_cycles(steps, period=8, min_cycles=15)
        baseline_times = times.pop("no average")
        return {name: values - baseline_times for name, values in times.items()}

    times = {
        name: measure_overhead(make_random_tree(shapes))
        for name, shapes in TREES.items()
    }
    print_times("Added to optax.adam by an average with every=8", times)


def benchmark_flax_interfaces() -> None:
    def make_linen_candidates(tree: Tree) -> Candidates:
        return {
            "emaopt": TrainStateStep(make_adam_with_ema(), None, tree),
            "incremental_update": TrainStateStep(ADAM, update_incrementally, tree),
        }

    def make_nnx_candidates(tree: Tree) -> Candidates:
        return {
            "emaopt": make_nnx_step(make_adam_with_ema(), False, tree),
            "nnx.EMA": make_nnx_step(ADAM, True, tree),
        }

    compare_candidates(
        "Through TrainState",
        make_tree_cases(make_linen_candidates, TREE_NAMES),
        calls_per_round=3,
    )
    compare_candidates(
        "Through nnx.Optimizer",
        make_tree_cases(make_nnx_candidates, TREE_NAMES),
        calls_per_round=3,
    )


def benchmark_optimizers() -> None:
    def make_candidates(optimizer_name: str, tree_name: str) -> Candidates:
        tree = make_random_tree(TREES[tree_name])
        emaopt_tx, optax_tx, torch_factory = OPTIMIZERS[optimizer_name]
        steps = {
            "emaopt": OptaxStep(emaopt_tx, None, tree),
            "Optax": OptaxStep(optax_tx, None, tree),
        }
        if torch_factory:
            return steps | {"PyTorch": make_torch_step(torch_factory, False, tree)}
        return steps

    cases = {
        f"{optimizer_name}, {tree_name}": partial(
            make_candidates, optimizer_name, tree_name
        )
        for optimizer_name in OPTIMIZERS
        for tree_name in TREE_NAMES
    }
    compare_candidates("Each optimizer alone", cases, calls_per_round=3, min_rounds=11)


def benchmark_other_transformations() -> None:
    transformations = {
        "power_ema()": emaopt.power_ema(),
        "swa(period=8)": emaopt.swa(period=8),
        "posthoc.track()": emaopt.posthoc.track(),
        "posthoc.track(every=8)": emaopt.posthoc.track(every=8),
        "track_gradient_norms(), last": emaopt.track_gradient_norms(),
    }
    chains = {name: optax.chain(ADAM, tx) for name, tx in transformations.items()}
    chains["track_gradient_norms(), first"] = optax.chain(
        emaopt.track_gradient_norms(), ADAM
    )
    chains["power_ema(), switched to"] = emaopt.switch_to_average(
        chains["power_ema()"], period=8
    )
    columns = []
    for tree_name in TREE_NAMES[:2]:
        tree = make_random_tree(TREES[tree_name])
        steps = {
            "nothing": OptaxStep(ADAM, None, tree),
            "optax.incremental_update": OptaxStep(ADAM, update_incrementally, tree),
        } | {name: OptaxStep(tx, None, tree) for name, tx in chains.items()}
        times = time_interleaved(steps, calls_per_round=8, min_rounds=11)
        columns.append(map(format_quartiles, times.values()))
    peaks = (f"{get_extra_bytes_per_param(step):.2f}" for step in steps.values())
    print_table(
        "optax.adam with each of the other transformations",
        ("With", *TREE_NAMES[:2], "Peak bytes per param"),
        zip(steps, *columns, peaks, strict=True),
    )


def benchmark_target_network() -> None:
    """Times a full training step, which is memory-bound when the batch is small."""
    profile = emaopt.profiles.ema(0.995, init="initial_params")
    chain = optax.chain(ADAM, emaopt.average(profile))
    running_average = emaopt.running_average(profile)

    def train_step(
        tx: Transformation, params: Tree, state: Any, target: Tree, x: jax.Array
    ) -> tuple:
        def apply_network(params: Tree, x: jax.Array) -> jax.Array:
            return reduce(lambda x, w: jnp.tanh(x @ w / 32), params.values(), x)

        def compute_loss(params: Tree) -> jax.Array:
            return optax.l2_loss(apply_network(params, x), labels).mean()

        labels = 1 + apply_network(target, x[::-1])
        grads = jax.grad(compute_loss)(params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    def step_with_running_average(carry: tuple, x: jax.Array) -> tuple:
        params, state, average_state = carry
        target = running_average.read(average_state)
        params, state = train_step(ADAM, params, state, target, x)
        return params, state, running_average.update(average_state, params)

    def step_with_incremental_update(carry: tuple, x: jax.Array) -> tuple:
        params, state, target = carry
        params, state = train_step(ADAM, params, state, target, x)
        return params, state, optax.incremental_update(params, target, 0.005)

    def step_with_averaged_params(carry: tuple, x: jax.Array) -> tuple:
        params, state = carry
        target = emaopt.averaged_params(state, params)
        return train_step(chain, params, state, target, x)

    times, memory_rows = {}, []
    for size_label, width, depth, batch_size in (
        ("8M", 1_024, 8, 8),
        ("0.4M", 256, 6, 256),
    ):
        tree = make_random_tree([(width, width)] * depth)
        x = make_random_tree([(batch_size, width)])["leaf_0"]
        steps = {
            "running_average": (
                step_with_running_average,
                ADAM.init(tree),
                running_average.init(tree),
            ),
            "incremental_update": (
                step_with_incremental_update,
                ADAM.init(tree),
                copy_tree(tree),
            ),
            "averaged_params": (step_with_averaged_params, chain.init(tree)),
        }
        case = f"{size_label} params, batch {batch_size}"
        temp_sizes, candidates = [], {}
        for label, (step, *states) in steps.items():
            carry = copy_tree(tree), *states
            compiled = jax.jit(step, donate_argnums=0).lower(carry, x).compile()
            temp_bytes = compiled.memory_analysis().temp_size_in_bytes
            temp_sizes.append(f"{temp_bytes / 1e6:.1f}")
            candidates[label] = make_stateful_candidate(step, carry, x)
        times[case] = time_interleaved(candidates, calls_per_round=3, min_rounds=41)
        memory_rows.append((case, *temp_sizes))
    print_times("An MLP's step with a target network", times)
    print_table("Temporary buffers of that step, in MB", ("Case", *steps), memory_rows)


def benchmark_compilation() -> None:
    tree = make_random_tree(get_transformer_shapes(16, 83, 100))
    pairs = {
        "Adam": ((emaopt.adam(1e-3), None), (ADAM, None)),
        "Adam and an average": (
            (make_adam_with_ema(), None),
            (ADAM, update_incrementally),
        ),
    }
    times = {}
    for name, pair in pairs.items():
        seconds = [
            [OptaxStep(*args, tree).compile_seconds for args in pair] for _ in range(5)
        ]
        times[name] = dict(
            zip(("emaopt", "Optax"), 1e3 * np.transpose(seconds), strict=True)
        )
    print_times(f"Tracing and compiling for {len(tree)} leaves", times)


def main() -> None:
    benchmark_adam_with_ema()
    benchmark_periodic_averaging()
    benchmark_flax_interfaces()
    benchmark_optimizers()
    benchmark_other_transformations()
    benchmark_target_network()
    benchmark_compilation()
