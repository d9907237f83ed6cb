"""Trains a small language model twice, with no learning-rate decay.

One run is schedule-free. The other has AdamW, and selects an average afterwards. The
model predicts the next byte of Python's standard library. An optional integer argument
sets the seed.
"""

import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path

import flax.linen as nn
import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
from tqdm import trange

import emaopt
from emaopt import posthoc, profiles

STEPS, BATCH_SIZE, CONTEXT_LENGTH, STEPS_PER_EVALUATION = 6_000, 128, 8, 200
WIDTHS = [0.01, 0.02, 0.04, 0.07, 0.1, 0.15, 0.2, 0.25]
PLOT_PATH = "quickstart.png"

seed = int(sys.argv[1]) if sys.argv[1:] else 0
rng = np.random.default_rng(seed)
files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))


def sample_rows(files: list[Path], count: int) -> np.ndarray:
    """Samples `count` rows of `files`: `CONTEXT_LENGTH` bytes and a target byte."""
    text = np.frombuffer(
        b" ".join(b" ".join(file.read_bytes().split()) for file in files), "B"
    )
    rows = np.lib.stride_tricks.sliding_window_view(text, CONTEXT_LENGTH + 1)
    return rows[rng.choice(len(rows), count)]


train = sample_rows(files[0::5] + files[1::5] + files[2::5], STEPS * BATCH_SIZE)
validation, test = sample_rows(files[3::5], 10_000), sample_rows(files[4::5], 50_000)

model = nn.Sequential(
    [
        nn.Embed(256, 16),
        lambda x: x.reshape(len(x), -1),
        nn.Dense(256),
        nn.relu,
        nn.Dense(256),
    ]
)


def compute_loss(params: optax.Params, rows: np.ndarray) -> jax.Array:
    logits = model.apply(params, rows[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, -1]).mean()


@jax.jit
def compute_validation_loss(params: optax.Params) -> jax.Array:
    return compute_loss(params, validation)


def train_model(tx: optax.GradientTransformation, label: str) -> Iterator[tuple]:
    """Yields the step, the params and the optimizer's state after each update."""

    @jax.jit
    def take_step(
        params: optax.Params, state: optax.OptState, rows: np.ndarray
    ) -> tuple:
        updates, state = tx.update(jax.grad(compute_loss)(params, rows), state, params)
        return optax.apply_updates(params, updates), state

    params = model.init(jax.random.key(seed), train[:1, :-1])
    state, batches = tx.init(params), np.split(train, STEPS)
    for step in trange(1, STEPS + 1, desc=label):
        params, state = take_step(params, state, batches[step - 1])
        yield step, params, state


tx, schedule_free_losses = emaopt.schedule_free_adamw(1e-2, warmup_steps=100), {}
for step, params, state in train_model(tx, "Schedule-free"):
    if step % STEPS_PER_EVALUATION == 0:
        schedule_free_params = emaopt.averaged_params(state, params)
        schedule_free_losses[step] = compute_validation_loss(schedule_free_params)

tx = optax.chain(emaopt.adamw(1e-2, weight_decay=0.1), posthoc.track())
save_steps, raw_losses = posthoc.snapshot_steps(STEPS), {}
with tempfile.TemporaryDirectory() as directory:
    recorder = posthoc.Recorder(directory)
    for step, params, state in train_model(tx, "AdamW"):
        if step in save_steps:
            recorder.save(state, params)
        if step % STEPS_PER_EVALUATION == 0:
            raw_losses[step] = compute_validation_loss(params)

    candidates = {width: profiles.power_ema(width) for width in WIDTHS}
    result = posthoc.load(directory).sweep(candidates, compute_validation_loss)

print(f"Of {len(WIDTHS)} averages, validation chose power_ema({result.best}).")
for name, weights in {
    "AdamW, raw": params,
    "AdamW, averaged": result.params,
    "schedule-free": schedule_free_params,
}.items():
    predictions = model.apply(weights, test[:, :-1]).argmax(axis=1)
    print(
        f"{name:>15}: test loss {compute_loss(weights, test):.3f}, "
        f"{np.mean(predictions == test[:, -1]):.1%} of bytes right"
    )

figure, (training_ax, sweep_ax) = plt.subplots(
    1, 2, figsize=(9, 3.2), sharey=True, layout="constrained"
)
for losses, color, label in (
    (raw_losses, "gray", "AdamW, raw weights"),
    (schedule_free_losses, "C2", "schedule-free"),
):
    training_ax.plot(list(losses), list(losses.values()), color, label=label)
training_ax.plot(
    STEPS, result.scores[result.best], "*", markersize=16, label="AdamW, best average"
)
training_ax.set(title="Train with no decay", xlabel="step", ylabel="validation loss")
training_ax.legend()
sweep_ax.axhline(raw_losses[STEPS], color="gray", linestyle="--", label="raw weights")
emaopt.plot.sweep(result, label="averages", ax=sweep_ax)
sweep_ax.set(
    title="Choose AdamW's average afterwards", xlabel="width of the average", ylabel=""
)
figure.savefig(PLOT_PATH, dpi=100)
print(f"The plot is in {PLOT_PATH}.")
