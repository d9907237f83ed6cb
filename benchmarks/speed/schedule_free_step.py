"""Times a step of the schedule-free aliases, against Optax's."""

from functools import partial

import optax
from harness import Candidates, compare_candidates, print_table
from speed.steps import OptaxStep, TrainStateStep, Tree, make_nnx_step
from speed.trees import make_tree_cases

import emaopt

ARGUMENTS = {"learning_rate": 1e-3, "warmup_steps": 100, "weight_decay": 0.03}
EMAOPT_TX = emaopt.schedule_free_adamw(**ARGUMENTS)
PACKED_TX = emaopt.schedule_free_adamw(**ARGUMENTS, state_dtype="8bit")
OPTAX_TX = optax.contrib.schedule_free_adamw(**ARGUMENTS)
TREE_NAMES = "300 tiny leaves", "ResNet-50", "42M transformer"


def main() -> None:
    cost_rows = []

    def make_optax_candidates(tree: Tree) -> Candidates:
        steps = {
            "emaopt": OptaxStep(EMAOPT_TX, None, tree),
            "Optax": OptaxStep(OPTAX_TX, None, tree),
            "emaopt, 8 bytes": OptaxStep(
                PACKED_TX, None, optax.tree.cast(tree, "bfloat16")
            ),
        }
        cost_rows.append(
            [
                f"{x.get_peak_bytes_per_param():.2f} bytes, {x.compile_seconds:.1f} s"
                for x in steps.values()
            ]
        )
        return steps

    def make_linen_candidates(tree: Tree) -> Candidates:
        return {
            "emaopt": TrainStateStep(EMAOPT_TX, None, tree),
            "Optax": TrainStateStep(OPTAX_TX, None, tree),
        }

    def make_nnx_candidates(tree: Tree) -> Candidates:
        return {
            "emaopt": make_nnx_step(EMAOPT_TX, False, tree),
            "Optax": make_nnx_step(OPTAX_TX, False, tree),
        }

    compare_steps = partial(compare_candidates, calls_per_round=4, min_rounds=7)
    compare_steps(
        "Schedule-free AdamW", make_tree_cases(make_optax_candidates, TREE_NAMES)
    )
    print_table(
        "Peak bytes per param, and compile time",
        ("Case", "emaopt", "Optax", "emaopt, 8 bytes"),
        [(name, *row) for name, row in zip(TREE_NAMES, cost_rows, strict=True)],
    )
    compare_steps(
        "Schedule-free AdamW through TrainState",
        make_tree_cases(make_linen_candidates, TREE_NAMES[-1:]),
    )
    compare_steps(
        "Schedule-free AdamW through nnx.Optimizer",
        make_tree_cases(make_nnx_candidates, TREE_NAMES[-1:]),
    )
