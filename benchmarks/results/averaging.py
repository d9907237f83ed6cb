"""Compares raw weights with each profile, a post-hoc sweep and a cosine schedule."""

import collections
import math
import tempfile

import matplotlib.pyplot as plt
import numpy as np
import optax
from harness import print_table
from results import experiments, fashion_mnist
from results.experiments import SEEDS, Trainer

import emaopt
from emaopt import posthoc, profiles

STEPS = 15_000
EVAL_STEPS = range(500, STEPS + 1, 500)
SNAPSHOT_STEPS = posthoc.snapshot_steps(STEPS)
RATES = (1e-4, 3e-4, 1e-3, 3e-3)
MODEL = fashion_mnist.MODELS["MLP"]
PROFILES = {
    **{("ema", f"{d}"): profiles.ema(d) for d in (0.99, 0.999, 0.9999)},
    **{("power_ema", f"{w}"): profiles.power_ema(w) for w in (0.05, 0.1, 0.2)},
    **{("polyak", f"start={s}"): profiles.polyak(start=s) for s in (0, 7_500)},
    **{
        ("swa", f"period=250, start={s}"): profiles.swa(period=250, start=s)
        for s in (0, 7_500)
    },
}
SWEEP_PROFILES = {
    w: profiles.power_ema(w) for w in (0.02, 0.05, 0.075, 0.1, 0.15, 0.2, 0.25)
}


def make_adam_with_averages(rate: float) -> optax.GradientTransformation:
    averages = map(emaopt.average, PROFILES.values())
    return optax.chain(emaopt.adam(rate), posthoc.track(), *averages)


def make_cosine_adam(rate: float) -> optax.GradientTransformation:
    return emaopt.adam(optax.cosine_decay_schedule(rate, STEPS))


def compute_run_curves(
    trainer: Trainer, rate: float, seed: int
) -> dict[tuple[str, str], list]:
    """Trains once, and returns the learning curve of each (method, setting)."""

    def compute_validation_accuracy(variables: dict) -> float:
        return trainer.compute_metrics(variables, trainer.data.validation)[1]

    curves = collections.defaultdict(list)
    with tempfile.TemporaryDirectory() as directory:
        with posthoc.Recorder(directory) as recorder:
            for step, params, state in trainer.train_model(
                rate, seed, sorted({*EVAL_STEPS, *SNAPSHOT_STEPS})
            ):
                if step in SNAPSHOT_STEPS:
                    recorder.save(state, params)
                if step in EVAL_STEPS:
                    curves["raw", ""].append(trainer.evaluate_model(step, params))
                    for key, average_state in zip(PROFILES, state[2:], strict=True):
                        averaged = emaopt.averaged_params(average_state, params)
                        curves[key].append(trainer.evaluate_model(step, averaged))
        for step in SNAPSHOT_STEPS:
            sweep = posthoc.load(directory).sweep(
                SWEEP_PROFILES,
                compute_validation_accuracy,
                maximize=True,
                step=step,
                max_error=math.inf,
                progress=False,
            )
            curves["post-hoc", ""].append(trainer.evaluate_model(step, sweep.params))
    return curves


def main() -> None:
    data = fashion_mnist.load_splits()
    constant_trainer, cosine_trainer = (
        Trainer(MODEL, make_tx, data)
        for make_tx in (make_adam_with_averages, make_cosine_adam)
    )
    curves_by_method = collections.defaultdict(dict)
    for rate in RATES:
        runs = [compute_run_curves(constant_trainer, rate, seed) for seed in SEEDS]
        for method, setting in runs[0]:
            curves = np.array([run[method, setting] for run in runs])
            curves_by_method[method][rate, setting] = curves
    for rate in (*RATES, 1e-2):
        curves_by_method["cosine, no average"][rate, ""] = (
            cosine_trainer.compute_curves(rate, EVAL_STEPS)
        )

    best_settings = {
        name: experiments.select_setting(by_setting)
        for name, by_setting in curves_by_method.items()
    }
    best_curves = {
        name: curves_by_method[name][setting] for name, setting in best_settings.items()
    }
    print_table(
        f"An MLP after {STEPS} steps of Adam",
        (
            "Weights",
            "Rate",
            "Setting",
            "Test loss",
            "Test accuracy",
            "Steps to raw's best",
        ),
        [
            (
                name,
                *best_settings[name],
                *experiments.format_test_metrics(curves),
                experiments.format_steps_to_accuracy(
                    experiments.get_best_accuracy(best_curves["raw"]), curves
                ),
            )
            for name, curves in best_curves.items()
        ],
    )
    figure, ax = plt.subplots(figsize=(7, 4), layout="tight")
    plotted_methods = ("raw", "power_ema", "post-hoc", "cosine, no average")
    experiments.plot_accuracy(
        ax, {name: best_curves[name] for name in plotted_methods}, ylim=(84, 90)
    )
    experiments.save_figure(figure, "averaging")
