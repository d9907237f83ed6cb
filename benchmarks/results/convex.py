"""Measures averaging, learning-rate decay and standardization on convex problems."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from harness import print_table
from results import experiments, fashion_mnist
from results.experiments import (
    SEEDS,
    VALIDATION_LOSS,
    Trainer,
    format_test_metrics,
    select_setting,
)
from results.fashion_mnist import Splits

import emaopt

SOFTMAX_MODEL = nn.Sequential([fashion_mnist.flatten_images, nn.Dense(10)])
RATES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0)
STEPS = 10_000
EVAL_STEPS = range(100, STEPS + 1, 100)


def benchmark_batch_sizes(data: Splits) -> None:
    """Compares raw and averaged weights for softmax regression, by batch size."""

    def make_sgd_with_average(rate: float) -> optax.GradientTransformation:
        return optax.chain(emaopt.sgd(rate), emaopt.power_ema())

    rows = []
    for batch_size, steps in ((1, 50_000), (64, 5_000), (None, 300)):
        trainer = Trainer(SOFTMAX_MODEL, make_sgd_with_average, data, batch_size)
        raw, averaged = {}, {}
        for rate in RATES:
            raw_curves, averaged_curves = [], []
            for seed in SEEDS:
                step, params, state = next(trainer.train_model(rate, seed, [steps]))
                average = emaopt.averaged_params(state, params)
                raw_curves.append([trainer.evaluate_model(step, params)])
                averaged_curves.append([trainer.evaluate_model(step, average)])
            raw[rate], averaged[rate] = np.array(raw_curves), np.array(averaged_curves)
        raw_rate, averaged_rate = (
            select_setting(x, VALIDATION_LOSS) for x in (raw, averaged)
        )
        for name, rate, curves in (
            ("raw", raw_rate, raw),
            ("averaged, at raw's rate", raw_rate, averaged),
            ("averaged, at its own", averaged_rate, averaged),
        ):
            metrics = format_test_metrics(curves[rate])
            rows.append((batch_size or "all", steps, name, rate, *metrics))
    header = ("Batch", "Steps", "Weights", "Rate", "Test loss", "Test accuracy")
    print_table("Softmax regression, raw and averaged", header, rows)


def benchmark_decay_and_standardization(data: Splits) -> None:
    """Compares a fixed rate with a decaying rate and with standardized features."""

    def make_decaying_sgd(rate: float) -> optax.GradientTransformation:
        return emaopt.sgd(emaopt.schedules.inverse_time(rate, 1.0, 1_000))

    moments = emaopt.Moments.of(data.train[0])
    standardized_data = Splits(
        *((moments.standardize(images), labels) for images, labels in data)
    )
    trainers = {
        "pixels in [0, 1], fixed rate": Trainer(SOFTMAX_MODEL, emaopt.sgd, data),
        "pixels in [0, 1], `inverse_time`": Trainer(
            SOFTMAX_MODEL, make_decaying_sgd, data
        ),
        "standardized, fixed rate": Trainer(
            SOFTMAX_MODEL, emaopt.sgd, standardized_data
        ),
    }
    rows, target_loss = [], None
    for name, trainer in trainers.items():
        final_curves = {rate: trainer.compute_curves(rate, [STEPS]) for rate in RATES}
        rate = select_setting(final_curves, VALIDATION_LOSS)
        runs = (trainer.train_model(rate, seed, EVAL_STEPS) for seed in SEEDS)
        train_data = trainer.data.train
        losses = np.array(
            [
                [trainer.compute_metrics(params, train_data)[0] for _, params, _ in run]
                for run in runs
            ]
        )
        target_loss = target_loss or losses[:, -1].mean()
        rows.append(
            (
                name,
                rate,
                experiments.format_mean_and_range(losses[:, -1], ".3f"),
                *format_test_metrics(final_curves[rate]),
                experiments.format_first_steps(losses <= target_loss, EVAL_STEPS),
            )
        )
    header = ("Run", "Rate", "Training loss", "Test loss", "Test accuracy")
    print_table(
        f"Softmax regression after {STEPS} steps",
        (*header, "Steps to the first row's training loss"),
        rows,
    )


def benchmark_least_squares(steps: int = 100_000, problem_count: int = 100) -> None:
    """Runs SGD on y = x·w + noise, with 10 standard normal features and noise."""

    def compute_errors(rate: optax.ScalarOrSchedule) -> jax.Array:
        """Returns the squared errors of the iterate and its Polyak mean, by step."""
        tx = optax.chain(emaopt.sgd(rate), emaopt.polyak())

        def train_step(carry: tuple, key: jax.Array) -> tuple:
            w, state = carry
            samples = jax.random.normal(key, (11, problem_count))
            x, noise = samples[:-1], samples[-1:]
            residual = jnp.sum(x * (w - 1), axis=0, keepdims=True) - noise
            updates, state = tx.update(residual * x, state, w)
            w = optax.apply_updates(w, updates)
            iterate_and_mean = jnp.stack([w, emaopt.averaged_params(state, w)])
            errors = jnp.sum((iterate_and_mean - 1) ** 2, axis=(1, 2)) / problem_count
            return (w, state), errors

        w = jnp.zeros((10, problem_count))
        keys = jax.random.split(jax.random.key(0), steps)
        return jax.lax.scan(train_step, (w, tx.init(w)), keys)[1].T

    fixed_errors = compute_errors(0.05)
    decaying_errors = compute_errors(emaopt.schedules.inverse_time(0.05, 0.05, 1))
    curves = {
        "fixed rate": fixed_errors[0],
        "its Polyak mean": fixed_errors[1],
        "inverse_time rate": decaying_errors[0],
    }
    plot_steps, rows = np.unique(np.geomspace(1, steps, 200).astype(int)), []
    figure, ax = plt.subplots(figsize=(6, 3.5), layout="tight")
    for name, curve in curves.items():
        ax.loglog(plot_steps, curve[plot_steps - 1], label=name)
        fit_steps = plot_steps[plot_steps >= 1_000]
        slope = np.polyfit(np.log(fit_steps), np.log(curve[fit_steps - 1]), 1)[0]
        rows.append((name, f"{curve[999]:.2g}", f"{curve[-1]:.2g}", f"{slope:.2f}"))
    ax.set(xlabel="step", ylabel="squared distance from the minimum")
    ax.legend()
    experiments.save_figure(figure, "least_squares")
    header = ("Iterate", "At step 1,000", f"At step {steps:,}", "Power of t")
    print_table("The squared error on noisy least squares", header, rows)


def main() -> None:
    benchmark_least_squares()
    data = fashion_mnist.load_splits()
    benchmark_batch_sizes(data)
    benchmark_decay_and_standardization(data)
