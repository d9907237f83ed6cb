"""Fine-tunes distilgpt2 on Python's language reference, in 20 and 8 bytes per param."""

from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
import transformers
from harness import print_table
from results import language_model
from results.low_precision import make_configs, train_model

MODEL_NAME, STEPS, RATE, BATCH_SHAPE = "distilbert/distilgpt2", 300, 2e-5, (2, 49)
HEAD_COUNT, DEPTH = 12, 6


@jax.jit
def compute_loss(params: dict, batch: jax.Array) -> jax.Array:
    """Returns GPT-2's loss on `batch`, in float32 for any dtype of `params`."""
    params, tokens = optax.tree.cast(params, jnp.float32), batch[:, :-1]

    def apply_dense(name: str, x: jax.Array) -> jax.Array:
        return x @ params[f"{name}.weight"] + params[f"{name}.bias"]

    def apply_layer_norm(name: str, x: jax.Array) -> jax.Array:
        return jax.nn.standardize(x) * params[f"{name}.weight"] + params[f"{name}.bias"]

    x = params["wte.weight"][tokens] + params["wpe.weight"][: tokens.shape[1]]
    for block in (f"h.{i}" for i in range(DEPTH)):
        qkv = apply_dense(f"{block}.attn.c_attn", apply_layer_norm(f"{block}.ln_1", x))
        heads = jnp.split(qkv.reshape(*tokens.shape, 3 * HEAD_COUNT, -1), 3, axis=2)
        attended = jax.nn.dot_product_attention(*heads, is_causal=True)
        x += apply_dense(f"{block}.attn.c_proj", attended.reshape(x.shape))
        hidden = apply_dense(f"{block}.mlp.c_fc", apply_layer_norm(f"{block}.ln_2", x))
        x += apply_dense(f"{block}.mlp.c_proj", jax.nn.gelu(hidden))
    logits = apply_layer_norm("ln_f", x) @ params["wte.weight"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()


def load_batches() -> tuple[np.ndarray, np.ndarray]:
    """Returns the training batches and the held-out batches."""
    # Deduplicate paragraphs that topics repeat, so that none is in both splits.
    paragraphs = (x.split() for text in topics.values() for x in text.split("\n\n"))
    text = "\n".join(dict.fromkeys(" ".join(words) for words in paragraphs))
    tokens = np.array(
        transformers.AutoTokenizer.from_pretrained(MODEL_NAME).encode(text)
    )
    rows = tokens[: len(tokens) // BATCH_SHAPE[1] * BATCH_SHAPE[1]]
    rows = np.random.default_rng(0).permutation(rows.reshape(-1, BATCH_SHAPE[1]))
    batches = rows[: (STEPS + 40) * BATCH_SHAPE[0]].reshape(-1, *BATCH_SHAPE)
    return batches[:STEPS], batches[STEPS:]


def main() -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL_NAME)
    initial_params = {
        name: param.detach().numpy()
        for name, param in model.transformer.named_parameters()
    }
    train_batches, held_out_batches = load_batches()
    batch = torch.from_numpy(held_out_batches[0])
    torch_loss = model(batch, labels=batch).loss.item()
    np.testing.assert_allclose(
        compute_loss(initial_params, held_out_batches[0]), torch_loss, rtol=1e-4
    )

    def compute_held_out_loss(params: dict) -> float:
        return float(
            np.mean([compute_loss(params, batch) for batch in held_out_batches])
        )

    initial_loss, losses = compute_held_out_loss(initial_params), {}
    schedule = optax.linear_schedule(0, RATE, 20)
    for name, (dtype, tx) in make_configs(schedule, weight_decay=0.01).items():
        train_step = language_model.make_train_step(tx, compute_loss)
        results = train_model(
            train_step, tx, optax.tree.cast(initial_params, dtype), train_batches
        )
        losses[name] = np.array([compute_held_out_loss(x) for x in results])
    float32_gains = initial_loss - losses["Optax, float32"]

    def format_cell(loss: float, float32_gain: float) -> str:
        return f"{loss:.3f}, {(initial_loss - loss) / float32_gain:.1%}"

    print_table(
        f"Held-out loss, from {initial_loss:.3f}, and the fraction of float32's gain",
        ("Setup", "Raw", "Averaged"),
        [
            (name, *map(format_cell, pair, float32_gains))
            for name, pair in losses.items()
        ],
    )
