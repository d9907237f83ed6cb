"""Measures the loss that each 16-bit or 8-bit part adds, on a stiff quadratic."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from harness import print_table

import emaopt

SIZE, STEPS = 256, 3_000
LEARNING_RATES, WEIGHT_SCALES = (0.001, 0.01, 0.1, 1.0), (0.1, 1.0, 10.0)
# The params' dtype, and Adam's `state_dtype`.
SETUPS = {
    "Float32": ("float32", None),
    "8-bit moments": ("float32", "8bit"),
    "bfloat16 params": ("bfloat16", None),
    "Both": ("bfloat16", "8bit"),
}


def measure_loss(
    learning_rate: jax.Array, scale: jax.Array, dtype: str, state_dtype: str | None
) -> jax.Array:
    """Returns the mean loss of the last third of a run toward weights of `scale`."""
    rng = np.random.default_rng(0)
    optimum = scale * rng.normal(size=SIZE)
    rotation = jnp.asarray(np.linalg.qr(rng.normal(size=(SIZE, SIZE)))[0])
    curvatures = jnp.logspace(0, 4, SIZE)
    tx = emaopt.adam(learning_rate, state_dtype=state_dtype)

    def compute_loss(params: jax.Array) -> jax.Array:
        return jnp.mean(curvatures * (rotation @ (params - optimum)) ** 2)

    def take_step(carry: tuple, _: None) -> tuple:
        params, state = carry
        loss, gradients = jax.value_and_grad(compute_loss)(params)
        updates, state = tx.update(gradients, state, params)
        return (optax.apply_updates(params, updates), state), loss

    params = (optimum + 0.1).astype(dtype)
    _, losses = jax.lax.scan(take_step, (params, tx.init(params)), length=STEPS)
    return losses[-STEPS // 3 :].mean()


def main() -> None:
    measure = jax.jit(measure_loss, static_argnums=(2, 3))
    rows = []
    for rate, scale in itertools.product(LEARNING_RATES, WEIGHT_SCALES):
        losses = [measure(rate, scale, *setup) for setup in SETUPS.values()]
        rows.append([f"{rate:g}", f"{scale:g}", *(f"{x:.2g}" for x in losses)])
    print_table("Loss on a stiff quadratic", ["Rate", "Weights", *SETUPS], rows)
