"""Times a step in 8 bytes per param, against Optax and PyTorch in 20 bytes."""

from functools import partial

import jax.numpy as jnp
import optax
import torch
from harness import Candidates, compare_candidates, print_table
from speed.steps import (
    DECAY,
    ON_GPU,
    OptaxStep,
    TrainStateStep,
    Tree,
    make_nnx_step,
    make_torch_step,
    update_incrementally,
)
from speed.trees import make_tree_cases

import emaopt

PACKED_ADAMW = emaopt.adamw(1e-3, state_dtype="8bit")
EMAOPT_TX = optax.chain(
    PACKED_ADAMW, emaopt.ema(DECAY, every=8, state_dtype="bfloat16")
)
OPTAX_TX = optax.adamw(1e-3)
TREE_NAMES = "300 tiny leaves", "ResNet-50", "42M transformer", "GPT-2 small"
if ON_GPU:  # launch overhead dominates the step time of smaller trees
    TREE_NAMES = "GPT-2 small", "700M transformer"

cast_to_bfloat16 = partial(optax.tree.cast, dtype=jnp.bfloat16)


def format_costs(step: OptaxStep) -> str:
    """Formats the peak and accessed bytes per param, and the compile time of `step`."""
    accessed_bytes = step.compiled.cost_analysis()["bytes accessed"]
    accessed_bytes /= optax.tree.size(step.gradients)
    peak_bytes = step.get_peak_bytes_per_param()
    return f"{peak_bytes:.2f}, {accessed_bytes:.0f}, {step.compile_seconds:.1f} s"


def main() -> None:
    cost_rows = []

    def make_optax_candidates(tree: Tree) -> Candidates:
        steps = {
            "emaopt": OptaxStep(EMAOPT_TX, None, cast_to_bfloat16(tree)),
            "Optax": OptaxStep(OPTAX_TX, update_incrementally, tree),
            "emaopt, no average": OptaxStep(PACKED_ADAMW, None, cast_to_bfloat16(tree)),
        }
        cost_rows.append([format_costs(step) for step in steps.values()])
        fused_adamw = partial(torch.optim.AdamW, fused=True)
        return steps | {"PyTorch": make_torch_step(fused_adamw, True, tree)}

    def make_linen_candidates(tree: Tree) -> Candidates:
        return {
            "emaopt": TrainStateStep(EMAOPT_TX, None, cast_to_bfloat16(tree)),
            "Optax": TrainStateStep(OPTAX_TX, update_incrementally, tree),
        }

    def make_nnx_candidates(tree: Tree) -> Candidates:
        return {
            "emaopt": make_nnx_step(EMAOPT_TX, False, cast_to_bfloat16(tree)),
            "Optax": make_nnx_step(OPTAX_TX, True, tree),
        }

    compare_steps = partial(compare_candidates, calls_per_round=8, min_rounds=7)
    compare_steps(
        "AdamW and an average in 8 bytes",
        make_tree_cases(make_optax_candidates, TREE_NAMES),
    )
    print_table(
        "Peak bytes per param, accessed bytes per param, and compile time",
        ("Case", "emaopt", "Optax", "emaopt, no average"),
        [(name, *row) for name, row in zip(TREE_NAMES, cost_rows, strict=True)],
    )
    compare_steps(
        "8 bytes through TrainState",
        make_tree_cases(make_linen_candidates, TREE_NAMES[::2]),
    )
    compare_steps(
        "8 bytes through nnx.Optimizer",
        make_tree_cases(make_nnx_candidates, TREE_NAMES[::2]),
    )
