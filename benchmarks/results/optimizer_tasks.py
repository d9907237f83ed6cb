"""The tasks on which `any_length` and `schedule_free_defaults` compare optimizers."""

import functools
from collections.abc import Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from optax.contrib import MuonDimensionNumbers
from results import fashion_mnist, language_model
from results.optimizer_search import Task

import emaopt

# A shorter run sees the first batches of a run of this length.
BASE_LENGTH = 8_000

load_text = functools.cache(language_model.load_splits)
load_images = functools.cache(fashion_mnist.load_splits)


def select_hidden_kernels(params: optax.Params, excluded_layers: set[str]) -> Any:
    """Returns Muon's axes for each kernel that is not in `excluded_layers`."""

    def select_leaf(path: tuple, leaf: jax.Array) -> MuonDimensionNumbers | None:
        *_, layer, name = (entry.key for entry in path)
        if name != "kernel" or layer in excluded_layers:
            return None
        if layer in ("query", "key", "value"):
            return MuonDimensionNumbers(0, (1, 2))
        return MuonDimensionNumbers(tuple(range(leaf.ndim - 1)), -1)

    return jax.tree.map_with_path(select_leaf, params)


@functools.cache
def get_text_batches(split: str) -> list[np.ndarray]:
    return list(language_model.sample_batches(getattr(load_text(), split), 200))


def make_text_task(name: str, batch_factor: int = 1) -> Task:
    """Returns the language model, with `batch_factor` times its usual batch size."""

    def make_batches(seed: int, step_count: int) -> np.ndarray:
        count = step_count * batch_factor
        # Each block of `BASE_LENGTH` batches is sampled without replacement.
        blocks = [
            language_model.sample_batches(load_text().train, BASE_LENGTH, seed + start)
            for start in range(0, count, BASE_LENGTH)
        ]
        batches = np.concatenate(blocks)[:count]
        return batches.reshape(step_count, -1, batches.shape[-1])

    def evaluate_params(params: optax.Params, split: str) -> float:
        return language_model.compute_mean_loss(params, get_text_batches(split))

    head = f"Dense_{2 * language_model.DEPTH}"
    return Task(
        name,
        language_model.init_params,
        make_batches,
        language_model.compute_loss,
        evaluate_params,
        functools.partial(select_hidden_kernels, excluded_layers={head}),
    )


def make_image_batches(seed: int, step_count: int) -> Iterator[tuple]:
    images, labels = map(np.asarray, load_images().train)
    shape = step_count, fashion_mnist.BATCH_SIZE
    for indices in np.random.default_rng(seed).integers(len(images), size=shape):
        yield images[indices], labels[indices]


class ConvNet(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, *, is_training: bool) -> jax.Array:
        for width in (8, 16):
            x = nn.Conv(width, (3, 3), strides=2, use_bias=False)(x)
            x = nn.relu(emaopt.linen.BatchNorm(not is_training)(x))
        return nn.Dense(10)(nn.relu(nn.Dense(64)(x.reshape(len(x), -1))))


def make_convnet_task() -> Task:
    model, example = ConvNet(), jnp.zeros((2, 28, 28, 1))

    def init_variables(seed: int) -> dict:
        return model.init(jax.random.key(seed), example, is_training=True)

    def apply_training(variables: dict, images: jax.Array) -> tuple:
        return model.apply(variables, images, is_training=True, mutable="batch_stats")

    def compute_loss(params: optax.Params, batch: tuple) -> jax.Array:
        logits, _ = apply_training(init_variables(0) | {"params": params}, batch[0])
        return fashion_mnist.compute_metrics(logits, batch[1])[0]

    def evaluate_params(params: optax.Params, split: str) -> float:
        variables = emaopt.linen.recalibrate(
            apply_training,
            init_variables(0) | {"params": params},
            jnp.split(load_images().train[0][:10_000], 10),
            progress=False,
        )
        images, labels = getattr(load_images(), split)
        logits = model.apply(variables, images, is_training=False)
        return float(fashion_mnist.compute_metrics(logits, labels)[0])

    return Task(
        "ConvNet",
        lambda seed: init_variables(seed)["params"],
        make_image_batches,
        compute_loss,
        evaluate_params,
        functools.partial(select_hidden_kernels, excluded_layers={"Conv_0", "Dense_1"}),
    )


class Autoencoder(nn.Module):
    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = images.reshape(len(images), -1)
        x = nn.Dense(16)(nn.gelu(nn.Dense(128)(nn.gelu(nn.Dense(128)(x)))))
        x = nn.gelu(nn.Dense(128)(nn.gelu(nn.Dense(128)(x))))
        return nn.sigmoid(nn.Dense(28 * 28)(x)).reshape(images.shape)


def make_autoencoder_task() -> Task:
    model, example = Autoencoder(), jnp.zeros((2, 28, 28, 1))

    @jax.jit
    def compute_loss(params: optax.Params, batch: tuple) -> jax.Array:
        errors = model.apply(params, batch[0]) - batch[0]
        return jnp.sum(errors**2) / len(errors)

    def evaluate_params(params: optax.Params, split: str) -> float:
        return float(compute_loss(params, getattr(load_images(), split)))

    return Task(
        "Autoencoder",
        lambda seed: model.init(jax.random.key(seed), example),
        make_image_batches,
        compute_loss,
        evaluate_params,
        functools.partial(
            select_hidden_kernels, excluded_layers={"Dense_0", "Dense_5"}
        ),
    )


LANGUAGE_MODEL = make_text_task("Language model")
