"""Measures the effect of BatchNorm on training, and of recalibration on an average."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
from harness import print_table
from results import experiments, fashion_mnist
from results.experiments import SEEDS, Trainer, format_test_metrics, select_setting
from results.fashion_mnist import BATCH_SIZE, Splits, flatten_images

import emaopt

STEPS = 6_000
EVAL_STEPS = range(250, STEPS + 1, 250)
RATE_FACTORS = (1, 5, 30)


class BatchNorm(nn.Module):
    """A BatchNorm that is in training mode whenever `batch_stats` is mutable."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return emaopt.linen.BatchNorm(not self.is_mutable_collection("batch_stats"))(x)


# Each value maps an activation function to the layers that follow a linear layer.
NORMS = {
    "none": lambda activation: [activation],
    "BatchNorm": lambda activation: [BatchNorm(), activation],
    "BatchNorm after the activation": lambda activation: [activation, BatchNorm()],
    "LayerNorm": lambda activation: [nn.LayerNorm(), activation],
    "GroupNorm": lambda activation: [nn.GroupNorm(4), activation],
}


def make_trainers(depth: int, activation: Callable, data: Splits) -> dict[str, Trainer]:
    """Returns a trainer of an MLP with `depth` hidden layers for each of `NORMS`."""

    def make_network(make_layers: Callable) -> nn.Module:
        hidden_layers = [
            layer
            for _ in range(depth)
            for layer in (nn.Dense(64), *make_layers(activation))
        ]
        return nn.Sequential([flatten_images, *hidden_layers, nn.Dense(10)])

    return {
        name: Trainer(make_network(make_layers), emaopt.sgd, data)
        for name, make_layers in NORMS.items()
    }


def benchmark_relu_network(data: Splits, ax: plt.Axes) -> float:
    """Reports on 5 ReLU layers, and returns the best rate without normalization."""
    relu_trainers = make_trainers(5, nn.relu, data)
    base_rate = select_setting(
        {
            rate: relu_trainers["none"].compute_curves(rate, [STEPS])
            for rate in (0.01, 0.03, 0.1, 0.3)
        }
    )
    results = {
        (name, factor): trainer.compute_curves(base_rate * factor, EVAL_STEPS)
        for name, trainer in relu_trainers.items()
        for factor in RATE_FACTORS
    }
    baseline_accuracy = experiments.get_best_accuracy(results["none", 1])
    target_accuracies = {
        "Steps to 80%": 0.8,
        "to 85%": 0.85,
        "to the first row's best": baseline_accuracy,
    }
    print_table(
        f"Five ReLU layers after {STEPS} steps of SGD at a multiple of {base_rate}",
        ("Normalization", "Rate", "Test loss", "Test accuracy", *target_accuracies),
        [
            (
                name,
                f"{factor}x",
                *format_test_metrics(curves),
                *(
                    experiments.format_steps_to_accuracy(accuracy, curves)
                    for accuracy in target_accuracies.values()
                ),
            )
            for (name, factor), curves in results.items()
        ],
    )
    plotted_curves = {
        f"{name}, {factor}x": curves
        for (name, factor), curves in results.items()
        if name == "BatchNorm" or (name, factor) == ("none", 1)
    }
    experiments.plot_accuracy(ax, plotted_curves, title="5 ReLU layers", ylim=(70, 90))
    return base_rate


def benchmark_sigmoid_network(data: Splits, base_rate: float, ax: plt.Axes) -> None:
    """Reports on 10 sigmoid layers, each norm at its best multiple of `base_rate`."""
    rows, plotted_curves = [], {}
    for name, trainer in make_trainers(10, nn.sigmoid, data).items():
        curves_by_factor = {
            factor: trainer.compute_curves(base_rate * factor, EVAL_STEPS)
            for factor in (0.1, 0.3, *RATE_FACTORS)
        }
        factor = select_setting(curves_by_factor)
        plotted_curves[name] = curves_by_factor[factor]
        rows.append((name, f"{factor}x", *format_test_metrics(plotted_curves[name])))
    header = ("Normalization", "Best rate", "Test loss", "Test accuracy")
    print_table("Ten sigmoid layers", header, rows)
    experiments.plot_accuracy(ax, plotted_curves, title="10 sigmoid layers")


def benchmark_recalibration(data: Splits, steps: int = 4_000) -> None:
    """Compares live, averaged and recalibrated BatchNorm statistics."""
    averages = {"power_ema()": emaopt.power_ema(), "polyak()": emaopt.polyak()}
    blocks = [
        (nn.Conv(width, (3, 3), strides=2), BatchNorm(), nn.relu) for width in (8, 16)
    ]
    head = flatten_images, nn.Dense(64), BatchNorm(), nn.relu, nn.Dense(10)
    model = nn.Sequential([*blocks[0], *blocks[1], *head])
    trainer = Trainer(
        model, lambda rate: optax.chain(emaopt.adam(rate), *averages.values()), data
    )
    apply_model = functools.partial(model.apply, mutable="batch_stats")
    batches = np.split(np.asarray(data.train[0][: 100 * BATCH_SIZE]), 100)

    def make_variants(raw: dict, state: optax.OptState) -> dict[tuple[str, str], dict]:
        """Returns the variables for each combination of (weights, statistics)."""
        variants = {("raw", "live"): raw}
        for name, substate in zip(averages, state[1:], strict=True):
            averaged = emaopt.averaged_params(substate, raw)
            variants[name, "live"] = averaged | {"batch_stats": raw["batch_stats"]}
            variants[name, "averaged too"] = averaged
        for name in ("raw", *averages):
            variants[name, "recalibrated"] = emaopt.linen.recalibrate(
                apply_model, variants[name, "live"], batches, progress=False
            )
        return variants

    rate = select_setting(
        {rate: trainer.compute_curves(rate, [steps]) for rate in (1e-3, 3e-3, 1e-2)}
    )
    runs = [
        make_variants(*next(trainer.train_model(rate, seed, [steps]))[1:])
        for seed in SEEDS
    ]
    rows = []
    for key in sorted(runs[0], key=lambda key: key[0], reverse=True):
        curves = np.array([[trainer.evaluate_model(steps, run[key])] for run in runs])
        rows.append((*key, *format_test_metrics(curves)))
    print_table(
        f"A ConvNet with BatchNorm after {steps} steps of Adam at {rate}",
        ("Weights", "Statistics", "Test loss", "Test accuracy"),
        rows,
    )


def main() -> None:
    data = fashion_mnist.load_splits()
    figure, (relu_ax, sigmoid_ax) = plt.subplots(1, 2, figsize=(10, 4), layout="tight")
    base_rate = benchmark_relu_network(data, relu_ax)
    benchmark_sigmoid_network(data, base_rate, sigmoid_ax)
    experiments.save_figure(figure, "normalization")
    benchmark_recalibration(data)
