"""Training, evaluation, hyperparameter selection and reporting on Fashion-MNIST."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
from results.fashion_mnist import BATCH_SIZE, Splits, compute_metrics, make_train_step

SEEDS = (0, 1, 2)
FIGURE_DIRECTORY = Path(__file__).parents[2] / "docs" / "figures"

# Indices into the last axis of `curves`, which has shape (seeds, evaluations, 5).
STEP, VALIDATION_LOSS, VALIDATION_ACCURACY, TEST_LOSS, TEST_ACCURACY = range(5)


class Trainer:
    """Trains `model` with `make_tx(rate)`, compiling once for all rates and seeds."""

    def __init__(
        self,
        model: nn.Module,
        make_tx: Callable[[float], optax.GradientTransformation],
        data: Splits,
        batch_size: int | None = BATCH_SIZE,
    ) -> None:
        # Jit a single step: XLA's CPU convolutions are much slower in a `fori_loop`.
        @functools.partial(jax.jit, donate_argnums=0)
        def train_step(carry: tuple, rate: float, *inputs: Any) -> tuple:
            return make_train_step(model, make_tx(rate), batch_size)(carry, *inputs)

        self.model, self.make_tx, self.data = model, make_tx, data
        self._train_step = train_step
        self.compute_metrics = jax.jit(
            lambda variables, split: compute_metrics(
                model.apply(variables, split[0]), split[1]
            )
        )

    def train_model(
        self, rate: float, seed: int, eval_steps: Iterable[int]
    ) -> Iterator[tuple]:
        """Yields (step, variables, optimizer state) at each of `eval_steps`."""
        variables = self.model.init(jax.random.key(seed), self.data.train[0][:2])
        carry, start = (variables, self.make_tx(rate).init(variables)), 0
        for stop in eval_steps:
            for step in range(start, stop):
                carry = self._train_step(carry, rate, self.data.train, seed, step)
            yield (start := stop), *carry

    def evaluate_model(self, step: int, variables: dict) -> list[float]:
        """Returns `step`, then the loss and accuracy on validation and on test data."""
        metrics = (self.compute_metrics(variables, split) for split in self.data[1:])
        return [step, *np.ravel(list(metrics))]

    def compute_curves(self, rate: float, eval_steps: Iterable[int]) -> np.ndarray:
        """Returns the learning curves of the raw weights, for each of `SEEDS`."""
        runs = (self.train_model(rate, seed, eval_steps) for seed in SEEDS)
        return np.array(
            [
                [self.evaluate_model(step, variables) for step, variables, _ in run]
                for run in runs
            ]
        )


def select_setting(
    curves_by_setting: dict[Any, np.ndarray], metric: int = VALIDATION_ACCURACY
) -> Any:
    """Returns the setting with the best final `metric`, averaged over seeds."""
    sign = 1 if metric == VALIDATION_ACCURACY else -1
    scores = [
        sign * curves[:, -1, metric].mean() for curves in curves_by_setting.values()
    ]
    return list(curves_by_setting)[np.nanargmax(scores)]


def format_mean_and_range(values: np.ndarray, spec: str) -> str:
    return f"{values.mean():{spec}} ({values.min():{spec}} to {values.max():{spec}})"


def format_test_metrics(curves: np.ndarray) -> tuple[str, str]:
    """Formats the final test loss, and the final test accuracy in percent."""
    loss, accuracy = curves[:, -1, TEST_LOSS], 100 * curves[:, -1, TEST_ACCURACY]
    return f"{loss.mean():.3f}", format_mean_and_range(accuracy, ".1f")


def get_best_accuracy(curves: np.ndarray) -> np.ndarray:
    """Returns each seed's maximum test accuracy, with shape (seeds, 1)."""
    return curves[..., TEST_ACCURACY].max(axis=1, keepdims=True)


def format_steps_to_accuracy(accuracy: float | np.ndarray, curves: np.ndarray) -> str:
    """Formats each seed's first step with a test accuracy of at least `accuracy`."""
    return format_first_steps(
        curves[..., TEST_ACCURACY] >= accuracy, curves[0, :, STEP]
    )


def format_first_steps(
    is_reached: np.ndarray, steps: Sequence[int] | np.ndarray
) -> str:
    """Formats, for each seed, the first of `steps` where `is_reached[seed]` is true."""
    first_steps = (
        f"{steps[row.argmax()]:,.0f}" if row.any() else "never" for row in is_reached
    )
    return " / ".join(first_steps)


def plot_accuracy(
    ax: plt.Axes, curves_by_label: dict[str, np.ndarray], **axes_properties: Any
) -> None:
    """Plots the mean and the range over seeds of the test accuracy, for each label."""
    for label, curves in curves_by_label.items():
        steps, accuracy = curves[0, :, STEP], 100 * curves[..., TEST_ACCURACY]
        ax.plot(steps, accuracy.mean(axis=0), label=label)
        ax.fill_between(steps, accuracy.min(axis=0), accuracy.max(axis=0), alpha=0.15)
    ax.set(xlabel="step", ylabel="test accuracy (%)", **axes_properties)
    ax.legend()


def save_figure(figure: plt.Figure, name: str) -> None:
    FIGURE_DIRECTORY.mkdir(exist_ok=True)
    figure.savefig(FIGURE_DIRECTORY / f"{name}.png", dpi=100)
