"""Trains, averages, recalibrates and evaluates an NNX network with BatchNorm."""

import digits
import jax
import optax
from flax import nnx

import emaopt


def make_conv_net(rngs: nnx.Rngs) -> nnx.Module:
    return nnx.Sequential(
        nnx.Conv(1, 16, (3, 3), use_bias=False, rngs=rngs),
        emaopt.nnx.BatchNorm(16, rngs=rngs),
        nnx.relu,
        nnx.Conv(16, 32, (3, 3), use_bias=False, rngs=rngs),
        emaopt.nnx.BatchNorm(32, rngs=rngs),
        nnx.relu,
        compute_spatial_mean,
        nnx.Linear(32, 10, rngs=rngs),
    )


def compute_spatial_mean(x: jax.Array) -> jax.Array:
    return x.mean(axis=(1, 2))


@nnx.jit
def train_step(
    model: nnx.Module, optimizer: nnx.Optimizer, batch: digits.Batch
) -> None:
    def compute_loss(model: nnx.Module) -> jax.Array:
        return digits.compute_loss(model(batch.images), batch)

    gradients = nnx.grad(compute_loss)(model)
    optimizer.update(model, gradients)


if __name__ == "__main__":
    train, _, test = digits.load_splits()
    model = make_conv_net(nnx.Rngs(0))
    tx = optax.chain(emaopt.adam(1e-2), emaopt.power_ema())
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    for batch in digits.sample_batches(train, 600):
        train_step(model, optimizer, batch)

    model.eval()
    digits.print_metrics("raw", model(test.images), test)
    averaged = emaopt.nnx.averaged_model(model, optimizer)
    digits.print_metrics("averaged, live statistics", averaged(test.images), test)
    images = (batch.images for batch in digits.sample_batches(train, 50))
    emaopt.nnx.recalibrate(averaged, images)
    digits.print_metrics("averaged and recalibrated", averaged(test.images), test)
