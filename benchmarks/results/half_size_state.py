"""Compares bfloat16 state with float32 state, on an MLP trained on Fashion-MNIST."""

import jax
import numpy as np
import optax
from harness import print_table
from results import fashion_mnist

import emaopt

STEPS, DECAY, SEEDS = 30_000, 0.9999, (0, 1, 2)
MODEL = fashion_mnist.MODELS["MLP"]


def make_adam_with_ema(state_dtype: str | None) -> optax.GradientTransformation:
    return optax.chain(
        emaopt.adam(1e-3, state_dtype=state_dtype),
        emaopt.ema(DECAY, state_dtype=state_dtype),
    )


def measure_run(
    state_dtype: str | None, seed: int, train_data: tuple, test_data: tuple
) -> list[str]:
    """Trains, and formats the raw and averaged accuracy and the average's error."""
    # A float32 average of the same run is the reference.
    tx = optax.chain(make_adam_with_ema(state_dtype), emaopt.ema(DECAY))
    train_step = fashion_mnist.make_train_step(MODEL, tx)
    params = MODEL.init(jax.random.key(seed), test_data[0][:1])
    params, state = jax.lax.fori_loop(
        0,
        STEPS,
        lambda step, carry: train_step(carry, train_data, seed, step),
        (params, tx.init(params)),
    )
    averaged, reference = (
        emaopt.averaged_params(substate, params) for substate in state
    )

    def format_accuracy(params: optax.Params) -> str:
        predictions = MODEL.apply(params, test_data[0]).argmax(axis=1)
        return f"{np.mean(predictions == test_data[1]):.2%}"

    error, distance = (
        optax.tree.norm(optax.tree.sub(x, reference)) for x in (averaged, params)
    )
    return [
        format_accuracy(params),
        format_accuracy(averaged),
        f"{error / distance:.1%}",
    ]


def main() -> None:
    train_data, test_data = fashion_mnist.load_split(), fashion_mnist.load_split("t10k")
    print_table(
        f"An MLP on Fashion-MNIST after {STEPS} steps",
        ("State", "Seed", "Raw accuracy", "Averaged accuracy", "Error of the average"),
        [
            (dtype or "float32", seed, *measure_run(dtype, seed, train_data, test_data))
            for dtype in (None, "bfloat16")
            for seed in SEEDS
        ],
    )
