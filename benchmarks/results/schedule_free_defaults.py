"""Selects the defaults of the schedule-free aliases on two tasks, and checks them."""

import functools
from collections.abc import Callable

from harness import print_table
from results import optimizer_methods as methods
from results import optimizer_search as search
from results import optimizer_tasks as tasks
from results.any_length import HYPERPARAMS, LENGTHS
from results.optimizer_search import Method, Task

import emaopt
from emaopt import profiles, schedules

# For each alias, the setting from which the others differ in one argument.
BASE_SETTINGS = {
    emaopt.schedule_free_adamw: {"inv_gamma": 4, "momentum": 0.5, "width": 0.16},
    emaopt.schedule_free_muon: {"inv_gamma": 10, "momentum": 0.8, "width": 0.16},
}
MOMENTA = {
    emaopt.schedule_free_adamw: (0.0, 0.8),
    emaopt.schedule_free_muon: (0.5, 0.9),
}
WIDTHS, CONSTANT_B1, WEIGHT_DECAY = (0.1, 0.22), 0.8, 0.03
SELECTION_STEPS, TEXT_RATE = (1_000, 2_000, 4_000), 0.016


@functools.cache
def make_variant(
    alias: Callable, inv_gamma: int | None, momentum: float, width: float
) -> Method:
    """Returns `alias` with an annealed β, or a constant one for `inv_gamma=None`."""
    b1 = CONSTANT_B1
    if inv_gamma:
        b1 = schedules.ema_power_warmup(1.0, power=0.3, inv_gamma=inv_gamma)
    label = "annealed" if inv_gamma else CONSTANT_B1
    return methods.make_alias_method(
        f"{alias.__name__} | {label} | {momentum} | {width}",
        alias,
        b1=b1,
        momentum=momentum,
        profile=profiles.power_ema(width),
    )


def list_variants(alias: Callable) -> list[Method]:
    changes = [
        {},
        {"inv_gamma": None},
        *({"momentum": momentum} for momentum in MOMENTA[alias]),
        *({"width": width} for width in WIDTHS),
    ]
    return [make_variant(alias, **BASE_SETTINGS[alias] | x) for x in changes]


def print_selection() -> None:
    """Prints each variant's validation loss, as the mean over `SELECTION_STEPS`."""
    convnet, rows = tasks.make_convnet_task(), []
    for alias in BASE_SETTINGS:
        variants, start = list_variants(alias), (0.008, WEIGHT_DECAY)
        hyperparams = {
            tasks.LANGUAGE_MODEL: (TEXT_RATE, WEIGHT_DECAY),
            convnet: search.tune_rate(convnet, variants[0], start, SELECTION_STEPS),
        }
        for variant in variants:
            losses = (
                search.compute_losses(task, variant, x, SELECTION_STEPS).mean()
                for task, x in hyperparams.items()
            )
            rows.append((variant.name, *(f"{loss:.4f}" for loss in losses)))
    print_table(
        "Validation loss of each setting",
        ("Optimizer", "β", "Momentum", "Width", "Language model", "ConvNet"),
        rows,
    )


def list_checked_methods(length: int) -> list[Method]:
    cosine = methods.make_cosine_method("AdamW", methods.make_adamw, length)
    return [methods.MUON, methods.ADAMW, methods.OPTAX_ADAMW, cosine]


def check_with_tuned_rates(task: Task, length: int, initial_rate: float) -> list[str]:
    """Returns each method's test loss and rate. Only the rate is tuned."""
    cells = []
    for method in list_checked_methods(length):
        start = initial_rate, WEIGHT_DECAY
        hyperparams = search.tune_rate(task, method, start, (length,))
        cells.append(check_method(task, method, hyperparams, length))
    return cells


def check_without_tuning(task: Task, length: int) -> list[str]:
    """Returns each method's test loss and rate, with the settings of `any_length`."""
    cells = []
    for method in list_checked_methods(length):
        name = method.name.replace(f"{length:,}", f"{LENGTHS[-1]:,}")
        hyperparams = HYPERPARAMS[name]
        if method in (methods.ADAMW, methods.MUON):
            hyperparams = hyperparams[0], WEIGHT_DECAY
        cells.append(check_method(task, method, hyperparams, length))
    return cells


def check_method(
    task: Task, method: Method, hyperparams: search.Hyperparams, length: int
) -> str:
    (loss,) = search.compute_losses(task, method, hyperparams, (length,), 1, "test")
    return f"{loss:.3f} at {hyperparams[0]:g}"


def main() -> None:
    print_selection()
    autoencoder = tasks.make_autoencoder_task()
    large_batch = tasks.make_text_task("Large batch", batch_factor=8)
    long_length = 4 * SELECTION_STEPS[-1]
    print_table(
        "Test loss and rate, with the defaults",
        ("Check", *(method.name for method in list_checked_methods(1)[:3]), "Cosine"),
        [
            ("Autoencoder", *check_with_tuned_rates(autoencoder, 4_000, 0.004)),
            ("8 times the batch", *check_without_tuning(large_batch, 1_000)),
            (
                "4 times as long",
                *check_without_tuning(tasks.LANGUAGE_MODEL, long_length),
            ),
        ],
    )
