"""Fashion-MNIST (Zalando Research, MIT licence), and two small networks for it.

The files come from Debian's `dataset-fashion-mnist` package, or from the directory in
the environment variable FASHION_MNIST.
"""

import gzip
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

DATA_DIRECTORY = Path(
    os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist")
)
BATCH_SIZE = 64

type Data = tuple[jax.Array, jax.Array]


class Splits(NamedTuple):
    train: Data
    validation: Data
    test: Data


def flatten_images(x: jax.Array) -> jax.Array:
    return x.reshape(len(x), -1)


MODELS = {
    "MLP": nn.Sequential(
        [flatten_images, nn.Dense(128), nn.relu, nn.Dense(128), nn.relu, nn.Dense(10)]
    ),
    "ConvNet": nn.Sequential(
        [
            *(nn.Conv(8, (3, 3), strides=2), nn.relu),
            *(nn.Conv(16, (3, 3), strides=2), nn.relu),
            *(flatten_images, nn.Dense(64), nn.relu, nn.Dense(10)),
        ]
    ),
}


def load_split(split: str = "train") -> Data:
    """Returns the images and labels of `split`, which is "train" or "t10k"."""

    def read_idx_file(file_type: str, header_bytes: int) -> np.ndarray:
        path = DATA_DIRECTORY / f"{split}-{file_type}-ubyte.gz"
        content = gzip.decompress(path.read_bytes())
        return np.frombuffer(content, np.uint8, offset=header_bytes)

    images = read_idx_file("images-idx3", 16).reshape(-1, 28, 28, 1)
    return jnp.asarray(images / np.float32(255)), jnp.asarray(
        read_idx_file("labels-idx1", 8)
    )


def load_splits() -> Splits:
    """Loads the data, holding out the last 10,000 training images for validation."""
    train, validation = zip(
        *(jnp.split(x, [50_000]) for x in load_split()), strict=True
    )
    return Splits(train, validation, load_split("t10k"))


def compute_metrics(logits: jax.Array, labels: jax.Array) -> tuple:
    """Returns the mean cross-entropy loss and the accuracy."""
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return loss.mean(), (logits.argmax(axis=1) == labels).mean()


def make_train_step(
    model: nn.Module,
    tx: optax.GradientTransformation,
    batch_size: int | None = BATCH_SIZE,
) -> Callable:
    """Returns a jitted function that updates `carry = (variables, state)` by one step.

    Its `seed` and `step` select a batch of `data`. `batch_size=None` uses all rows.
    """

    def compute_loss(variables: dict, images: jax.Array, labels: jax.Array) -> tuple:
        logits, new_stats = model.apply(variables, images, mutable="batch_stats")
        return compute_metrics(logits, labels)[0], new_stats

    def train_step(carry: tuple, data: Data, seed: int, step: int) -> tuple:
        variables, state = carry
        if batch_size:
            key = jax.random.fold_in(jax.random.key(seed), step)
            indices = jax.random.randint(key, (batch_size,), 0, len(data[0]))
            data = data[0][indices], data[1][indices]
        gradients, new_stats = jax.grad(compute_loss, has_aux=True)(variables, *data)
        updates, state = tx.update(gradients, state, variables)
        return optax.apply_updates(variables, updates) | new_stats, state

    return jax.jit(train_step, donate_argnums=0)
