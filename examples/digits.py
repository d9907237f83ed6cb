"""The UCI set of 8 x 8 digits (Alpaydin and Kaynak) that scikit-learn ships."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import emaopt


class Batch(NamedTuple):
    images: np.ndarray
    labels: np.ndarray


def load_splits() -> tuple[Batch, Batch, Batch]:
    """Returns the train, validation and test sets, standardized by train statistics."""
    digits = load_digits()
    all_indices = np.arange(len(digits.target))
    train, held_out = train_test_split(all_indices, test_size=0.4, random_state=0)
    images = digits.images[..., None]
    moments = emaopt.Moments.of(images[train], axis=(0, 1, 2))
    images = np.asarray(moments.standardize(images))
    train, validation, test = (
        Batch(images[indices], digits.target[indices])
        for indices in (train, *np.array_split(held_out, 2))
    )
    return train, validation, test


def sample_batches(data: Batch, count: int, batch_size: int = 32) -> Iterator[Batch]:
    """Yields `count` random batches of `data`, the same ones on every call."""
    rng = np.random.default_rng(0)
    for _ in range(count):
        indices = rng.choice(len(data.labels), batch_size, replace=False)
        yield Batch(data.images[indices], data.labels[indices])


def compute_loss(logits: jax.Array, batch: Batch) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels).mean()


def print_metrics(name: str, logits: jax.Array, batch: Batch) -> None:
    accuracy = np.mean(logits.argmax(axis=-1) == batch.labels)
    loss = compute_loss(logits, batch)
    print(f"{name:>28}: test loss {loss:.3f}, accuracy {accuracy:.1%}")
