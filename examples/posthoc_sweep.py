"""Trains once, then selects the width of a post-hoc average on a validation set."""

import tempfile

import digits
import jax
import optax
from convnet_nnx import make_conv_net, train_step
from flax import nnx

import emaopt

STEPS = 1_000
WIDTHS = [0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.2, 0.25]
PLOT_PATH = "posthoc_sweep.png"

train, validation, test = digits.load_splits()
model = make_conv_net(nnx.Rngs(0))
tx = optax.chain(emaopt.adam(1e-2), emaopt.posthoc.track())
optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)


def make_recalibrated_model(params: nnx.State) -> nnx.Module:
    """Returns a copy of `model` with `params` and recalibrated BatchNorm statistics."""
    candidate = nnx.clone(model)
    nnx.update(candidate, params)
    images = (batch.images for batch in digits.sample_batches(train, 30))
    emaopt.nnx.recalibrate(candidate, images, progress=False)
    candidate.eval()
    return candidate


def compute_validation_loss(params: nnx.State) -> jax.Array:
    logits = make_recalibrated_model(params)(validation.images)
    return digits.compute_loss(logits, validation)


with tempfile.TemporaryDirectory() as directory:
    save_steps = emaopt.posthoc.snapshot_steps(STEPS)
    with emaopt.posthoc.Recorder(directory) as recorder:
        for step, batch in enumerate(digits.sample_batches(train, STEPS), 1):
            train_step(model, optimizer, batch)
            if step in save_steps:
                recorder.save(optimizer.opt_state, nnx.state(model, nnx.Param))

    candidates = {width: emaopt.profiles.power_ema(width) for width in WIDTHS}
    result = emaopt.posthoc.load(directory).sweep(candidates, compute_validation_loss)

for width, score in result.scores.items():
    print(
        f"width {width:<5}: loss {score:.4f}, expected error {result.errors[width]:.4f}"
    )
raw_params = nnx.state(model, nnx.Param)
for name, params in {"raw": raw_params, f"width {result.best}": result.params}.items():
    digits.print_metrics(name, make_recalibrated_model(params)(test.images), test)

axes = emaopt.plot.sweep(result, label="averaged weights")
raw_loss = compute_validation_loss(raw_params)
axes.axhline(raw_loss, color="gray", linestyle="--", label="raw weights")
axes.set(xlabel="width of the average (sigma_rel)", ylabel="validation loss")
axes.legend()
axes.figure.savefig(PLOT_PATH, dpi=120)
print(f"The curve is in {PLOT_PATH}.")
