"""Compares runs that need no length with a separate cosine run for each length.

With the environment variable RETUNE set, it searches for `HYPERPARAMS` again.
"""

import functools
import os
import tempfile
from collections.abc import Iterator

import matplotlib.pyplot as plt
import numpy as np
import optax
from harness import make_stateful_candidate, print_table, time_interleaved
from results import language_model
from results import optimizer_methods as methods
from results import optimizer_search as search
from results.experiments import format_mean_and_range, save_figure
from results.optimizer_search import Hyperparams, Method, Task, Transformation
from results.optimizer_tasks import LANGUAGE_MODEL, get_text_batches
from results.tuning import SWEEP_PROFILES

import emaopt
from emaopt import posthoc

LENGTHS, SEEDS, SAVE_PERIOD = (2_000, 4_000, 8_000), (1, 2, 3), 250
CURVE_STEPS = 750, 1_000, 1_250, 1_500, 2_000, 2_500, 3_000, 4_000, 5_000, 6_000, 8_000

SCHEDULES = {
    "Constant": optax.constant_schedule(1.0),
    "Inverse root": emaopt.schedules.inverse_sqrt(1.0, steps_per_epoch=1_000),
}
COSINE_OPTIMIZERS = {"AdamW": methods.make_adamw, "Muon": methods.make_muon}
# Each 8-byte run takes the hyperparameters of its float32 run.
ALIASES = {methods.ADAMW: methods.ADAMW_8_BYTES, methods.MUON: methods.MUON_8_BYTES}
# The results of `search.tune_hyperparams`, by method.
HYPERPARAMS = {
    "Constant": (0.004, 0.0),
    "Inverse root": (0.004, 0.03),
    "AdamW, cosine over 2,000": (0.008, 0.1),
    "AdamW, cosine over 4,000": (0.008, 0.1),
    "AdamW, cosine over 8,000": (0.008, 0.1),
    "Muon, cosine over 2,000": (0.016, 0.1),
    "Muon, cosine over 4,000": (0.008, 0.03),
    "Muon, cosine over 8,000": (0.008, 0.03),
    methods.OPTAX_ADAMW.name: (0.016, 0.03),
    methods.OPTAX_MUON.name: (0.032, 0.03),
    methods.ADAMW.name: (0.008, 0.03),
    methods.MUON.name: (0.016, 0.03),
}


def get_hyperparams(method: Method, lengths: tuple[int, ...] = LENGTHS) -> Hyperparams:
    hyperparams = HYPERPARAMS[method.name]
    if os.environ.get("RETUNE"):
        initial_rate, _ = hyperparams
        hyperparams = search.tune_hyperparams(
            LANGUAGE_MODEL, method, initial_rate, lengths
        )
        print(f"{method.name}: the rate and the weight decay are {hyperparams}.")
    return hyperparams


def compute_test_losses(
    method: Method, hyperparams: Hyperparams, steps: tuple[int, ...]
) -> np.ndarray:
    """Returns the test losses, with shape (steps, seeds)."""
    arguments = LANGUAGE_MODEL, method, hyperparams, steps
    return np.transpose([search.compute_losses(*arguments, x, "test") for x in SEEDS])


def evaluate_cosine_schedules(name: str) -> np.ndarray:
    """Returns the test losses of a separate run for each of `LENGTHS`."""
    losses = []
    for length in LENGTHS:
        method = methods.make_cosine_method(name, COSINE_OPTIMIZERS[name], length)
        hyperparams = get_hyperparams(method, (length,))
        losses.append(compute_test_losses(method, hyperparams, (length,)))
    return np.concatenate(losses)


def evaluate_posthoc_averages(name: str) -> dict[str, np.ndarray]:
    """Returns test losses under a schedule by label, with shape (lengths, seeds)."""

    def make_method(average: Transformation) -> Method:
        def make_tx(task: Task, rate: float, weight_decay: float) -> Transformation:
            schedule = methods.add_warmup(rate, SCHEDULES[name])
            return optax.chain(
                methods.make_adamw(task, schedule, weight_decay), average
            )

        return Method(name, make_tx)

    hyperparams = get_hyperparams(make_method(emaopt.power_ema()))
    arguments = LANGUAGE_MODEL, make_method(posthoc.track()), hyperparams
    save_steps = range(SAVE_PERIOD, LENGTHS[-1] + 1, SAVE_PERIOD)

    def evaluate_seed(seed: int) -> Iterator[list[float]]:
        with tempfile.TemporaryDirectory() as directory:
            recorder = posthoc.Recorder(directory, keep=8)
            results = search.train_model(*arguments, seed, save_steps)
            for step, (state, params) in zip(save_steps, results, strict=True):
                recorder.save(state, params)
                if step in LENGTHS:
                    yield evaluate_run(posthoc.load(directory), params)

    losses = np.transpose([list(evaluate_seed(seed)) for seed in SEEDS])
    labels = "raw", "`power_ema()`", "best swept", "`tune`"
    return {f"{name}, {label}": x for label, x in zip(labels, losses, strict=True)}


def evaluate_run(run: posthoc.Run, raw_params: optax.Params) -> list[float]:
    """Returns the test losses of `raw_params` and of three averages from `run`."""
    evaluate = LANGUAGE_MODEL.evaluate_params
    default = run.average(emaopt.profiles.power_ema())
    sweep = run.sweep(
        SWEEP_PROFILES,
        lambda params: evaluate(params, "validation"),
        max_error=np.inf,
        progress=False,
    )
    tuned = run.tune(language_model.compute_loss, get_text_batches("validation"))
    return [evaluate(x, "test") for x in (raw_params, default, sweep.params, tuned)]


def measure_step_times(timed_methods: list[Method]) -> list[float]:
    """Returns the median milliseconds of a whole training step of each method."""
    (batch,), candidates = LANGUAGE_MODEL.make_batches(0, 1), {}
    for method in timed_methods:
        arguments = LANGUAGE_MODEL, method, HYPERPARAMS[method.name]
        step = functools.partial(search.train_step, *arguments)
        carry = search.init_carry(*arguments, seed=0)
        candidates[method.name] = make_stateful_candidate(step, carry, batch)
    times = time_interleaved(candidates, calls_per_round=10, min_rounds=30)
    return [float(np.median(x)) for x in times.values()]


def print_speedups(curves: dict[Method, np.ndarray], cosine_losses: np.ndarray) -> None:
    """Prints when the mean of each of `curves` reaches the cosine runs' mean losses."""
    cosine = methods.make_cosine_method("AdamW", methods.make_adamw, LENGTHS[-1])
    cosine_time, *times = measure_step_times([cosine, *curves])
    rows = []
    for (method, curve), step_time in zip(curves.items(), times, strict=True):
        log_steps = np.interp(
            -cosine_losses.mean(axis=1),
            -curve.mean(axis=1),
            np.log(CURVE_STEPS),
            left=np.nan,
            right=np.nan,
        )
        for length, steps in zip(LENGTHS, np.exp(log_steps), strict=True):
            seconds = steps * step_time / 1e3, length * cosine_time / 1e3
            cells = f"{length:,}", f"{steps:,.0f}", f"{length / steps:.2f}"
            rows.append((method.name, *cells, *(f"{x:.0f}" for x in seconds)))
    print_table(
        "Steps and seconds to the loss of a tuned cosine AdamW run",
        ("Run", "Cosine's steps", "Steps", "Speed-up", "Seconds", "Cosine's seconds"),
        rows,
    )


def plot_losses(curves: dict[Method, np.ndarray], losses: dict) -> None:
    figure, ax = plt.subplots(figsize=(6.4, 3.4), layout="constrained")
    for method, curve in curves.items():
        ax.plot(CURVE_STEPS, curve.mean(axis=1), label=method.name.strip("`"))
    for name, label, style in (
        (methods.OPTAX_ADAMW.name, methods.OPTAX_ADAMW.name, ".C7"),
        ("AdamW, cosine", "three tuned cosine runs of AdamW", "xC0"),
        ("Muon, cosine", "three tuned cosine runs of Muon", "xC1"),
    ):
        ax.plot(LENGTHS, losses[name].mean(axis=1), style, label=label, markersize=8)
    ax.set(xlabel="training steps", ylabel="test loss", xticks=LENGTHS)
    ax.legend()
    save_figure(figure, "any_length")


def main() -> None:
    losses, curves = {}, {}
    for name in SCHEDULES:
        losses |= evaluate_posthoc_averages(name)
    for name in COSINE_OPTIMIZERS:
        losses[f"{name}, cosine"] = evaluate_cosine_schedules(name)
    for method in (methods.OPTAX_ADAMW, methods.OPTAX_MUON):
        losses[method.name] = compute_test_losses(
            method, get_hyperparams(method), LENGTHS
        )
    for method, small_method in ALIASES.items():
        hyperparams = get_hyperparams(method)
        curves[method] = compute_test_losses(method, hyperparams, CURVE_STEPS)
        losses[method.name] = curves[method][np.isin(CURVE_STEPS, LENGTHS)]
        losses[small_method.name] = compute_test_losses(
            small_method, hyperparams, LENGTHS
        )
    print_table(
        "Test loss, as the mean and the range of three seeds",
        ("Run", *(f"{length:,} steps" for length in LENGTHS)),
        [
            (name, *(format_mean_and_range(x, ".3f") for x in run_losses))
            for name, run_losses in losses.items()
        ],
    )
    print_speedups(curves, losses["AdamW, cosine"])
    plot_losses(curves, losses)
