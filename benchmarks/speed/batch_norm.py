"""Times BatchNorm against its peers, and recalibration against forward passes."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from flax import nnx
from harness import compare_candidates, make_stateful_candidate

import emaopt


def make_norm_factories(emaopt_class: type, flax_class: type) -> dict[str, Callable]:
    stable_class = functools.partial(flax_class, use_fast_variance=False)
    return {"emaopt": emaopt_class, "Flax": flax_class, "Flax, stable": stable_class}


LINEN_NORMS = make_norm_factories(emaopt.linen.BatchNorm, nn.BatchNorm)
NNX_NORMS = make_norm_factories(emaopt.nnx.BatchNorm, nnx.BatchNorm)
IMAGES = jax.random.normal(jax.random.key(0), (64, 32, 32, 3))
WIDTHS = (16, 16, 32, 32)


def make_layer_candidates(
    shape: tuple[int, ...],
    axis: int = -1,
    dtype: str = "float32",
    masked: bool = False,
    train: bool = True,
) -> dict[str, Callable]:
    """Returns candidates that run one layer forward, and also backward if `train`."""
    x, cotangent = (jax.random.normal(jax.random.key(i), shape, dtype) for i in (0, 1))
    mask = x[..., :1] > -1 if masked else None

    def make_candidate(make_norm: Callable) -> Callable:
        layer = make_norm(not train, axis=axis, dtype=dtype)
        variables = layer.init(jax.random.key(0), x)

        def run_layer(
            variables: dict, x: jax.Array, mask: jax.Array, cotangent: jax.Array
        ) -> tuple:
            def apply_layer(params: dict, x: jax.Array) -> tuple:
                all_variables = variables | {"params": params}
                return layer.apply(all_variables, x, mask=mask, mutable=["batch_stats"])

            params = variables["params"]
            y, vjp_fn, stats = jax.vjp(apply_layer, params, x, has_aux=True)
            return (y, stats, vjp_fn(cotangent)) if train else (y,)

        # Donate the previous outputs, or page faults would dominate the time.
        inputs = variables, x, mask, cotangent
        return make_stateful_candidate(
            lambda _, *inputs: run_layer(*inputs), jax.jit(run_layer)(*inputs), *inputs
        )

    candidates = {name: make_candidate(norm) for name, norm in LINEN_NORMS.items()}
    if masked:  # PyTorch's layer takes no mask
        return candidates
    return candidates | {"PyTorch": make_torch_candidate(x, cotangent, axis, train)}


def make_torch_candidate(
    x: jax.Array, cotangent: jax.Array, axis: int, train: bool
) -> Callable:
    inputs, grad_outputs = (
        torch.from_numpy(np.array(array, np.float32))
        .to(getattr(torch, array.dtype.name))
        .movedim(axis, 1)
        for array in (x, cotangent)
    )
    layer_class = torch.nn.BatchNorm2d if x.ndim == 4 else torch.nn.BatchNorm1d
    layer = layer_class(x.shape[axis]).train(train).requires_grad_(train)
    inputs.requires_grad_(train)

    def run_layer() -> None:
        y = layer(inputs)
        if train:
            torch.autograd.grad(y, (inputs, *layer.parameters()), grad_outputs)

    return run_layer


class LinenResNet(nn.Module):
    norm: Callable

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for width in WIDTHS:
            x = y = nn.Conv(width, (1, 1))(x)
            for _ in range(2):
                y = nn.Conv(width, (3, 3))(nn.relu(self.norm(False)(y)))
            x += y
        return nn.Dense(10)(x.mean(axis=(1, 2)))


class NnxBlock(nnx.Module):
    def __init__(
        self, norm: Callable, in_channels: int, width: int, rngs: nnx.Rngs
    ) -> None:
        self.project = nnx.Conv(in_channels, width, (1, 1), rngs=rngs)
        self.body = nnx.Sequential(
            *(
                norm(width, rngs=rngs),
                nnx.relu,
                nnx.Conv(width, width, (3, 3), rngs=rngs),
            ),
            *(
                norm(width, rngs=rngs),
                nnx.relu,
                nnx.Conv(width, width, (3, 3), rngs=rngs),
            ),
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.project(x)
        return x + self.body(x)


def make_nnx_resnet(norm: Callable) -> nnx.Module:
    rngs = nnx.Rngs(0)
    channel_pairs = zip((3, *WIDTHS), WIDTHS, strict=False)
    return nnx.Sequential(
        *(
            NnxBlock(norm, in_channels, width, rngs)
            for in_channels, width in channel_pairs
        ),
        lambda x: x.mean(axis=(1, 2)),
        nnx.Linear(WIDTHS[-1], 10, rngs=rngs),
    )


def make_linen_step(norm: Callable) -> Callable:
    model = LinenResNet(norm)

    def train_step(variables: dict, x: jax.Array) -> dict:
        def compute_loss(params: dict) -> tuple:
            y, new_stats = model.apply(
                variables | {"params": params}, x, mutable="batch_stats"
            )
            return jnp.mean(y**2), new_stats

        gradients, new_stats = jax.grad(compute_loss, has_aux=True)(variables["params"])
        return new_stats | {
            "params": optax.tree.add_scale(variables["params"], -0.01, gradients)
        }

    return make_stateful_candidate(
        train_step, model.init(jax.random.key(0), IMAGES), IMAGES
    )


def make_nnx_step(norm: Callable) -> Callable:
    model = make_nnx_resnet(norm)
    optimizer = nnx.Optimizer(model, optax.sgd(0.01), wrt=nnx.Param)

    @nnx.jit
    def train_step(
        model: nnx.Module, optimizer: nnx.Optimizer, x: jax.Array
    ) -> jax.Array:
        def compute_loss(model: nnx.Module) -> jax.Array:
            return jnp.mean(model(x) ** 2)

        loss, gradients = nnx.value_and_grad(compute_loss)(model)
        optimizer.update(model, gradients)
        return loss

    return lambda: train_step(model, optimizer, IMAGES)


def make_linen_recalibration_candidates(
    batches: list[jax.Array],
) -> dict[str, Callable]:
    model = LinenResNet(nn.BatchNorm)
    variables = model.init(jax.random.key(0), batches[0])
    apply_model = jax.jit(functools.partial(model.apply, mutable="batch_stats"))
    return {
        "recalibrate": lambda: emaopt.linen.recalibrate(
            apply_model, variables, batches, progress=False
        ),
        "forward passes": lambda: [apply_model(variables, x) for x in batches],
    }


def make_nnx_recalibration_candidates(batches: list[jax.Array]) -> dict[str, Callable]:
    model = make_nnx_resnet(nnx.BatchNorm)
    apply_model = nnx.jit(lambda model, x: model(x))
    return {
        "recalibrate": lambda: emaopt.nnx.recalibrate(model, batches, progress=False),
        "forward passes": lambda: [apply_model(model, x) for x in batches],
    }


def main() -> None:
    large_shape = (128, 32, 32, 64)
    layer_cases = {
        "NHWC 128x32x32x64": lambda: make_layer_candidates(large_shape),
        "NCHW 128x64x32x32": lambda: make_layer_candidates((128, 64, 32, 32), axis=1),
        "NHWC 48x56x56x96": lambda: make_layer_candidates((48, 56, 56, 96)),
        "NCHW 48x96x56x56": lambda: make_layer_candidates((48, 96, 56, 56), axis=1),
        "masked": lambda: make_layer_candidates(large_shape, masked=True),
        "bfloat16": lambda: make_layer_candidates(large_shape, dtype="bfloat16"),
        "small, 64x128": lambda: make_layer_candidates((64, 128)),
        "inference": lambda: make_layer_candidates(large_shape, train=False),
    }
    compare_candidates(
        "BatchNorm, forward and backward", layer_cases, calls_per_round=5
    )
    step_cases = {
        "Linen": lambda: {
            name: make_linen_step(norm) for name, norm in LINEN_NORMS.items()
        },
        "NNX": lambda: {name: make_nnx_step(norm) for name, norm in NNX_NORMS.items()},
    }
    compare_candidates("A ResNet's training step", step_cases)
    recalibration_cases = {
        "Linen": lambda: make_linen_recalibration_candidates([IMAGES] * 10),
        "NNX": lambda: make_nnx_recalibration_candidates([IMAGES] * 10),
    }
    compare_candidates(
        "Recalibrating that ResNet on 10 batches", recalibration_cases, min_rounds=7
    )
