"""A small byte-level transformer, trained on the source of SciPy and scikit-learn."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy
import sklearn

CONTEXT_LENGTH, BATCH_SIZE, WIDTH, DEPTH = 64, 16, 64, 2


class Splits(NamedTuple):
    """Rows of `CONTEXT_LENGTH + 1` bytes. Each file belongs to one split."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(256, WIDTH)(tokens) + nn.Embed(CONTEXT_LENGTH, WIDTH)(
            jnp.arange(CONTEXT_LENGTH)
        )
        mask = nn.make_causal_mask(tokens)
        for _ in range(DEPTH):
            x += nn.MultiHeadAttention(2)(nn.LayerNorm()(x), mask=mask)
            x += nn.Dense(WIDTH)(nn.relu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x))))
        return nn.Dense(256)(nn.LayerNorm()(x))


def load_splits() -> Splits:
    roots = (Path(package.__file__).parent for package in (scipy, sklearn))
    files = sorted(
        path
        for root in roots
        for path in root.rglob("*.py")
        if "tests" not in path.parts
    )

    def read_rows(remainders: range) -> np.ndarray:
        """Returns shuffled rows of the files whose index % 10 is in `remainders`."""
        paths = (path for i, path in enumerate(files) if i % 10 in remainders)
        text = np.frombuffer(b"".join(path.read_bytes() for path in paths), np.uint8)
        rows = text[: len(text) - len(text) % (CONTEXT_LENGTH + 1)].reshape(
            -1, CONTEXT_LENGTH + 1
        )
        return np.random.default_rng(0).permutation(rows).astype(np.int32)

    return Splits(read_rows(range(8)), read_rows(range(8, 9)), read_rows(range(9, 10)))


def sample_batches(rows: np.ndarray, count: int, seed: int = 0) -> np.ndarray:
    """Returns `count` batches, sampled from `rows` without replacement."""
    indices = np.random.default_rng(seed).choice(len(rows), (count, BATCH_SIZE), False)
    return rows[indices]


def init_params(seed: int) -> optax.Params:
    return Transformer().init(jax.random.key(seed), jnp.zeros((1, CONTEXT_LENGTH), int))


@jax.jit
def compute_loss(params: optax.Params, batch: jax.Array) -> jax.Array:
    """Returns the loss in nats per byte, in float32 for any dtype of `params`."""
    logits = Transformer().apply(optax.tree.cast(params, jnp.float32), batch[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()


def compute_mean_loss(params: optax.Params, batches: np.ndarray) -> float:
    return float(np.mean([compute_loss(params, batch) for batch in batches]))


def make_train_step(
    tx: optax.GradientTransformation, loss_fn: Callable = compute_loss
) -> Callable:
    """Returns a jitted function that updates `carry = (params, state)` on a batch."""

    def train_step(carry: tuple, batch: jax.Array) -> tuple:
        params, state = carry
        updates, state = tx.update(jax.grad(loss_fn)(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    return jax.jit(train_step, donate_argnums=0)
