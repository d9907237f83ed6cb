"""Trains, averages, recalibrates and evaluates a Linen network with BatchNorm."""

import digits
import flax.linen as nn
import jax
import optax

import emaopt


class ConvNet(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        for width in (16, 32):
            x = nn.Conv(width, (3, 3), use_bias=False)(x)
            x = nn.relu(emaopt.linen.BatchNorm(use_running_average=not train)(x))
        return nn.Dense(10)(x.mean(axis=(1, 2)))


model = ConvNet()
tx = optax.chain(emaopt.adam(1e-2), emaopt.power_ema())


def apply_model(variables: dict, batch: digits.Batch) -> tuple[jax.Array, dict]:
    return model.apply(variables, batch.images, train=True, mutable=["batch_stats"])


@jax.jit
def train_step(
    variables: dict, state: optax.OptState, batch: digits.Batch
) -> tuple[dict, optax.OptState]:
    def compute_loss(params: optax.Params) -> tuple[jax.Array, dict]:
        logits, new_stats = apply_model(variables | {"params": params}, batch)
        return digits.compute_loss(logits, batch), new_stats

    params = variables["params"]
    gradients, new_stats = jax.grad(compute_loss, has_aux=True)(params)
    updates, state = tx.update(gradients, state, params)
    return new_stats | {"params": optax.apply_updates(params, updates)}, state


train, _, test = digits.load_splits()
raw_variables = model.init(jax.random.key(0), train.images[:1], train=False)
state = tx.init(raw_variables["params"])
for batch in digits.sample_batches(train, 600):
    raw_variables, state = train_step(raw_variables, state, batch)

averaged_params = emaopt.averaged_params(state, raw_variables["params"])
averaged = raw_variables | {"params": averaged_params}
batches = digits.sample_batches(train, 50)
recalibrated = emaopt.linen.recalibrate(apply_model, averaged, batches)

for name, variables in {
    "raw": raw_variables,
    "averaged, live statistics": averaged,
    "averaged and recalibrated": recalibrated,
}.items():
    digits.print_metrics(name, model.apply(variables, test.images, train=False), test)
