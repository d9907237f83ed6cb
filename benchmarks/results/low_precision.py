"""Compares the test loss of training in 8 bytes per param with training in float32."""

from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from harness import print_table
from results import language_model

import emaopt

STEPS, SEEDS = 2_000, range(3)


def make_configs(schedule: optax.Schedule, **adamw_kwargs: float) -> dict[str, tuple]:
    """Returns (param dtype, AdamW with an average) for each configuration, by label."""
    optax_tx = optax.chain(
        optax.adamw(schedule, **adamw_kwargs), emaopt.power_ema(every=8)
    )
    emaopt_tx = optax.chain(
        emaopt.adamw(schedule, **adamw_kwargs, state_dtype="8bit"),
        emaopt.power_ema(every=8, state_dtype="bfloat16"),
    )
    return {
        "Optax, float32": (jnp.float32, optax_tx),
        "emaopt, 8 bytes": (jnp.bfloat16, emaopt_tx),
        "Optax, bfloat16": (jnp.bfloat16, optax_tx),
    }


def train_model(
    train_step: Callable,
    tx: optax.GradientTransformation,
    params: dict,
    batches: Iterable,
) -> tuple[dict, dict]:
    """Trains a copy of `params` on `batches`; returns the raw and averaged params."""
    carry = jax.tree.map(jnp.copy, params), tx.init(params)
    for batch in batches:
        carry = jax.block_until_ready(train_step(carry, batch))
    params, state = carry
    return params, emaopt.averaged_params(state, params)


def main() -> None:
    data, rows = language_model.load_splits(), []
    test_batches = language_model.sample_batches(data.test, 200)
    schedule = optax.warmup_cosine_decay_schedule(0, 5e-3, 100, STEPS, end_value=5e-4)
    for b2 in (0.95, 0.999):
        configs = make_configs(schedule, b2=b2, weight_decay=0.1)
        for name, (dtype, tx) in configs.items():
            train_step, losses = language_model.make_train_step(tx), []
            for seed in SEEDS:
                initial_params = optax.tree.cast(
                    language_model.init_params(seed), dtype
                )
                batches = language_model.sample_batches(data.train, STEPS, seed)
                results = train_model(train_step, tx, initial_params, batches)
                losses.append(
                    [language_model.compute_mean_loss(x, test_batches) for x in results]
                )
            cells = (
                " / ".join(f"{x:.3f}" for x in by_seed)
                for by_seed in np.transpose(losses)
            )
            rows.append((b2, name, *cells))
    print_table(
        "Test loss of a transformer trained from scratch, by seed",
        ("b2", "Setup", "Raw", "Averaged"),
        rows,
    )
