"""Measures the error of post-hoc averages against exact ones, on real training runs.

The baseline is the method of Karras et al. (arXiv:2312.02696, appendix C), implemented
from its formulas. It stores 64 bytes per parameter; nine emaopt snapshots take 63.
"""

import math
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import optax
from harness import print_table
from results import fashion_mnist

import emaopt
from emaopt import posthoc, profiles

STEPS, BUFFER_STEPS = 8_000, 100
WIDTHS = [percent / 100 for percent in range(1, 26)]
PAPER_WIDTHS, TRACKER_WIDTHS = (0.05, 0.1), (0.08, 0.16)
UNTRACKED_WIDTHS = [w for w in WIDTHS if w not in PAPER_WIDTHS + TRACKER_WIDTHS]
PAPER_SAVE_STEPS = [STEPS * i // 8 for i in range(1, 9)]
NON_POWER_PROFILES = {
    **{f"ema({d})": profiles.ema(d) for d in (0.9, 0.98, 0.99, 0.999, 0.9999)},
    "polyak()": profiles.polyak(),
    "polyak(start=T/2)": profiles.polyak(start=STEPS // 2),
}
PROFILES = {w: profiles.power_ema(w) for w in [0.005, *WIDTHS]} | NON_POWER_PROFILES
# Maps a recorder's name to (its save steps, its keyword arguments).
RECORDER_CONFIGS = {
    "9 snapshots": (posthoc.snapshot_steps(STEPS, 9), {}),
    "default": (posthoc.snapshot_steps(STEPS), {}),
    "float32": (posthoc.snapshot_steps(STEPS), {"dtype": "float32"}),
    "float16": (posthoc.snapshot_steps(STEPS), {"dtype": "float16"}),
}
# At each of `STOP_STEPS`, recorders that prune are compared with one planned for it.
STOP_STEPS, PRUNING_WIDTHS = (
    (1_000, 2_300, 3_700, 5_900, STEPS),
    (0.02, 0.03, 0.05, 0.1, 0.2),
)
SAVE_PERIODS = 20, 100
PRUNING_CONFIGS = {
    **{
        f"every {period}": (range(period, STEPS + 1, period), {"keep": 8})
        for period in SAVE_PERIODS
    },
    **{str(stop): (posthoc.snapshot_steps(stop), {}) for stop in STOP_STEPS},
}
SOURCES = "default", "float32", "float16", "21 checkpoints"
SCHEDULES = {
    "constant": optax.constant_schedule,
    "cosine": lambda rate: optax.warmup_cosine_decay_schedule(
        0, rate, STEPS // 20, STEPS
    ),
    "linear": lambda rate: optax.linear_schedule(rate, 0, STEPS),
    "step": lambda rate: optax.piecewise_constant_schedule(
        rate, {4_000: 0.1, 6_000: 0.1}
    ),
    "cooldown": lambda rate: optax.linear_schedule(rate, 0, STEPS // 5, STEPS * 4 // 5),
}
OPTIMIZERS = {
    "MLP": lambda make_schedule: optax.adam(make_schedule(1e-3)),
    "ConvNet": lambda make_schedule: optax.sgd(make_schedule(0.03), 0.9),
}


class Errors(NamedTuple):
    """The errors of one training run.

    Attributes:
        actual: The measured error, by source and profile.
        predicted: `Run.error`, by source and profile.
        pruning_ratios: The error with `keep=8` divided by that of planned snapshots, by
            (save period, stop step).
    """

    actual: dict[str, dict]
    predicted: dict[str, dict]
    pruning_ratios: dict[tuple[int, int], float]


def flatten_params(params: optax.Params) -> np.ndarray:
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(params)], dtype=float)


def compute_paper_average(
    snapshots: dict[tuple[int, float], np.ndarray], width: float
) -> np.ndarray:
    """Returns the baseline's average for `width`, from `snapshots[step, width]`."""

    def compute_gamma(width: float) -> float:
        return np.roots([1, 7, 16 - width**-2, 12 - width**-2]).real.max()

    def compute_inner_product(a: tuple[int, float], b: tuple[int, float]) -> float:
        """Integrates the product of the continuous power profiles `a` and `b`."""
        (t_early, g_early), (t_late, g_late) = sorted(
            (t, compute_gamma(w)) for t, w in (a, b)
        )
        overlap = (t_early / t_late) ** g_late / t_late
        return (g_early + 1) * (g_late + 1) * overlap / (g_early + g_late + 1)

    gram = [[compute_inner_product(a, b) for b in snapshots] for a in snapshots]
    solution = np.linalg.solve(
        gram, [compute_inner_product(a, (STEPS, width)) for a in snapshots]
    )
    return solution / solution.sum() @ np.array(list(snapshots.values()))


def compute_geometric_mean(values: Iterable[float]) -> float:
    return float(np.exp(np.mean(np.log(list(values)))))


def measure_errors(
    model_name: str, optimizer: object, data: tuple, directory: Path
) -> Errors:
    """Trains `model_name` with snapshots in `directory`, and measures each source."""
    model, with_pruning = fashion_mnist.MODELS[model_name], model_name == "MLP"
    configs = RECORDER_CONFIGS | PRUNING_CONFIGS if with_pruning else RECORDER_CONFIGS
    tx = optax.chain(optimizer, posthoc.track(), *map(emaopt.power_ema, PAPER_WIDTHS))
    train_step = fashion_mnist.make_train_step(model, tx)
    params = model.init(jax.random.key(0), data[0][:1])
    state = tx.init(params)
    recorders = {
        name: posthoc.Recorder(directory / name, **arguments)
        for name, (_, arguments) in configs.items()
    }
    # The (stop step, profile key) of each row of `weights` and `exact_averages`.
    targets = [(STEPS, key) for key in PROFILES]
    targets += [(stop, width) for stop in STOP_STEPS[:-1] for width in PRUNING_WIDTHS]
    weights = np.array(
        [
            np.pad(PROFILES[key].weights(stop), (0, STEPS - stop))
            for stop, key in targets
        ]
    )
    exact_averages = np.zeros((len(targets), len(flatten_params(params))))
    buffer, paper_snapshots, pruning_ratios = [], {}, {}
    checkpoints = {0: flatten_params(params).astype("f")}

    def compute_error(average: np.ndarray, key: object) -> float:
        """Returns the relative error of `average` for `PROFILES[key]` at this step."""
        exact = exact_averages[targets.index((step, key))]
        return np.linalg.norm(average - exact) / np.linalg.norm(
            flatten_params(params) - exact
        )

    def compute_run_errors(run: posthoc.Run, keys: Iterable) -> dict:
        return {
            key: compute_error(
                flatten_params(run.average(PROFILES[key], max_error=math.inf)), key
            )
            for key in keys
        }

    def compute_mean_error(recorder_name: str) -> float:
        run = posthoc.load(directory / recorder_name)
        return compute_geometric_mean(compute_run_errors(run, PRUNING_WIDTHS).values())

    for step in range(1, STEPS + 1):
        params, state = train_step((params, state), data, 0, step)
        buffer.append(flatten_params(params))
        if step % BUFFER_STEPS == 0:
            exact_averages += weights[:, step - BUFFER_STEPS + 1 : step + 1] @ np.array(
                buffer
            )
            buffer = []
        for name, (save_steps, _) in configs.items():
            if step in save_steps:
                recorders[name].save(state, params)
        if step % (STEPS // 20) == 0:
            checkpoints[step] = flatten_params(params).astype("f")
        for width, average_state in zip(PAPER_WIDTHS, state[2:], strict=True):
            if step in PAPER_SAVE_STEPS:
                paper_snapshots[step, width] = flatten_params(
                    emaopt.averaged_params(average_state, params)
                )
        if step in STOP_STEPS and with_pruning:
            planned_error = compute_mean_error(str(step))
            for period in SAVE_PERIODS:
                pruned_error = compute_mean_error(f"every {period}")
                pruning_ratios[period, step] = pruned_error / planned_error

    runs = {
        name: posthoc.load(directory / name) for name in ("9 snapshots", *SOURCES[:3])
    }
    runs["21 checkpoints"] = posthoc.from_checkpoints(checkpoints)
    actual = {name: compute_run_errors(run, PROFILES) for name, run in runs.items()}
    actual["paper"] = {
        w: compute_error(compute_paper_average(paper_snapshots, w), w) for w in WIDTHS
    }
    predicted = {
        source: {key: runs[source].error(profile) for key, profile in PROFILES.items()}
        for source in SOURCES
    }
    return Errors(actual, predicted, pruning_ratios)


def format_baseline_ratios(errors: Errors) -> list[str]:
    """Formats the baseline's error divided by emaopt's: three means and a minimum."""

    def compute_ratios(source: str) -> list[float]:
        return [
            errors.actual["paper"][w] / errors.actual[source][w]
            for w in UNTRACKED_WIDTHS
        ]

    sources = "9 snapshots", "default", "float16"
    return [
        *(
            f"{compute_geometric_mean(compute_ratios(source)):.1f}"
            for source in sources
        ),
        f"{min(compute_ratios('9 snapshots')):.1f}",
    ]


def format_prediction_accuracy(results: Iterable[Errors], source: str) -> list[str]:
    """Formats how accurately `Run.error` predicts the actual errors of `source`."""
    actual, predicted = np.array(
        [
            (errors.actual[source][key], errors.predicted[source][key])
            for errors in results
            for key in PROFILES
        ]
    ).T
    ratios, is_accepted = (actual / predicted)[actual > 0.05], predicted <= 0.8
    return [
        f"{ratios.min():.2f} to {ratios.max():.2f}",
        f"{is_accepted.sum()} of {len(actual)}",
        f"{actual[is_accepted].max():.2f}",
    ]


def main() -> None:
    data, results = fashion_mnist.load_split(), {}
    for model_name, make_optimizer in OPTIMIZERS.items():
        for schedule_name, make_schedule in SCHEDULES.items():
            with tempfile.TemporaryDirectory() as directory:
                results[model_name, schedule_name] = measure_errors(
                    model_name, make_optimizer(make_schedule), data, Path(directory)
                )
    print_table(
        "The paper's error divided by emaopt's, as a geometric mean over widths",
        ("Run", "63 bytes", "56 bytes", "32 bytes", "Least at 63"),
        [
            (", ".join(key), *format_baseline_ratios(errors))
            for key, errors in results.items()
        ],
    )
    ratios_by_run = [
        errors.pruning_ratios for errors in results.values() if errors.pruning_ratios
    ]
    print_table(
        "Maximum error with keep=8 relative to 8 planned snapshots, by stop step",
        ("Steps between saves", *STOP_STEPS),
        [
            (
                period,
                *(
                    f"{max(x[period, stop] for x in ratios_by_run):.2f}"
                    for stop in STOP_STEPS
                ),
            )
            for period in SAVE_PERIODS
        ],
    )
    print_table(
        "The accuracy of Run.error",
        ("Source", "Real / expected", "Accepted", "Worst accepted"),
        [
            (source, *format_prediction_accuracy(results.values(), source))
            for source in SOURCES
        ],
    )

    def format_max_error(schedule_name: str, key: object) -> str:
        errors = (results[name, schedule_name].actual["default"] for name in OPTIMIZERS)
        return f"{max(by_profile[key] for by_profile in errors):.2g}"

    print_table(
        "The actual error of default snapshots, as the maximum over both models",
        ("Profile", *SCHEDULES),
        [
            (key, *(format_max_error(name, key) for name in SCHEDULES))
            for key in [0.01, 0.02, 0.05, 0.1, 0.2, *list(NON_POWER_PROFILES)[2:]]
        ],
    )
