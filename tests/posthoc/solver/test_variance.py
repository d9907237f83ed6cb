"""`Run.error` is accurate for real training under each learning-rate schedule."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree
from recording import compute_relative_error, record_and_load
from sklearn.datasets import load_digits

from emaopt import posthoc, profiles

STEP_COUNT, LEARNING_RATE = 3_000, 3e-3
SCHEDULES = {
    "cosine": optax.warmup_cosine_decay_schedule(0, LEARNING_RATE, 150, STEP_COUNT),
    "constant": optax.constant_schedule(LEARNING_RATE),
    "linear": optax.linear_schedule(LEARNING_RATE, 0, STEP_COUNT),
    "step": optax.piecewise_constant_schedule(LEARNING_RATE, {1_500: 0.1, 2_250: 0.1}),
    "constant_then_linear": optax.linear_schedule(
        LEARNING_RATE, 0, 600, STEP_COUNT - 600
    ),
}
SUPPORTED_PROFILES = [
    profiles.power_ema(width) for width in (0.02, 0.03, 0.05, 0.1, 0.2)
]
OTHER_PROFILES = [
    *map(profiles.power_ema, (0.005, 0.01)),
    *map(profiles.ema, (0.9, 0.98, 0.99, 0.999)),
    profiles.polyak(start=STEP_COUNT // 2),
]


@pytest.fixture(scope="module", params=SCHEDULES)
def thetas(request):
    """The params of an MLP after each step on digits, with 20% label noise."""
    images, labels = map(jnp.asarray, load_digits(return_X_y=True))
    keys = jax.random.split(jax.random.key(0), STEP_COUNT)
    initial_params, unravel = ravel_pytree(
        [jax.random.normal(keys[0], shape) / 8 for shape in [(64, 16), (16, 10)]]
    )
    tx = optax.adam(SCHEDULES[request.param])

    def compute_loss(flat, rows):
        hidden_kernel, output_kernel = unravel(flat)
        logits = jax.nn.relu((images[rows] / 16 - 0.3) @ hidden_kernel) @ output_kernel
        noisy_labels = jnp.where(rows % 5, labels[rows], rows // 5 % 10)
        return optax.softmax_cross_entropy_with_integer_labels(
            logits, noisy_labels
        ).mean()

    def train_step(carry, key):
        params, state = carry
        rows = jax.random.randint(key, (16,), 0, len(labels))
        updates, state = tx.update(jax.grad(compute_loss)(params, rows), state)
        return (params + updates, state), params + updates

    return np.vstack(
        [
            initial_params,
            jax.lax.scan(train_step, (initial_params, tx.init(initial_params)), keys)[
                1
            ],
        ]
    )


@pytest.mark.parametrize("source", ["default", "float32", "float16", "checkpoints"])
def test_error_estimate_is_near_the_actual_error(tmp_path, thetas, source):
    if source == "checkpoints":
        steps = range(0, STEP_COUNT + 1, 150)
        run = posthoc.from_checkpoints({step: thetas[step] for step in steps})
    else:
        dtype = None if source == "default" else source
        run = record_and_load(tmp_path, thetas, dtype=dtype)
    for profile in SUPPORTED_PROFILES + OTHER_PROFILES:
        result = run.average(profile, max_error=math.inf)
        actual = compute_relative_error(result, profile, thetas)
        estimate = run.error(profile)
        assert actual < 1 or estimate > 0.8, profile
        assert actual < 0.05 or actual < 2 * estimate, profile
        assert estimate < 0.05 or estimate < 3 * actual, profile
        if source == "default" and profile in SUPPORTED_PROFILES:
            assert estimate < 0.8, profile
