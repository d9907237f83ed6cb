"""In a whole training step, a transformation adds no more than its budget.

Its gradients come from matrix products and a scatter, which changes what XLA fuses.
"""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from budgets import CASES
from costs import Cost, measure_cost
from flax import nnx
from flax.training import train_state
from h100 import compile_for_h100

pytestmark = pytest.mark.gpu_build

VOCABULARY_SIZE, WIDTH, HEAD_COUNT, DEPTH = 4_096, 512, 8, 2
OPTAX_ADAMW = optax.adamw(1e-3)
TOKENS = jax.ShapeDtypeStruct((8, 32), "int32")


class LinenTransformer(nn.Module):
    dtype: str

    @nn.compact
    def __call__(self, tokens):
        dtypes = {"dtype": self.dtype, "param_dtype": self.dtype}
        x = nn.Embed(VOCABULARY_SIZE, WIDTH, **dtypes)(tokens)
        for _ in range(DEPTH):
            x += nn.MultiHeadAttention(HEAD_COUNT, **dtypes)(nn.LayerNorm(**dtypes)(x))
            hidden = nn.gelu(nn.Dense(4 * WIDTH, **dtypes)(nn.LayerNorm(**dtypes)(x)))
            x += nn.Dense(WIDTH, **dtypes)(hidden)
        return nn.Dense(VOCABULARY_SIZE, **dtypes)(x)


class NnxBlock(nnx.Module):
    def __init__(self, **options):
        self.attention = nnx.Sequential(
            nnx.LayerNorm(WIDTH, **options),
            nnx.MultiHeadAttention(HEAD_COUNT, WIDTH, decode=False, **options),
        )
        self.mlp = nnx.Sequential(
            nnx.LayerNorm(WIDTH, **options),
            nnx.Linear(WIDTH, 4 * WIDTH, **options),
            nnx.gelu,
            nnx.Linear(4 * WIDTH, WIDTH, **options),
        )

    def __call__(self, x):
        x += self.attention(x)
        return x + self.mlp(x)


def compute_loss(logits, tokens):
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens).mean()


class TrainStateProgram:
    """The abstract state of a run, and its step."""

    def __init__(self, tx, dtype):
        model = LinenTransformer(dtype)

        def create_state():
            params = model.init(jax.random.key(0), jnp.zeros_like(TOKENS))
            return train_state.TrainState.create(
                apply_fn=model.apply, params=params, tx=tx
            )

        self.state = jax.eval_shape(create_state)
        self.param_count = optax.tree.size(self.state.params)

    def take_step(self, state, tokens):
        differentiate = jax.grad(
            lambda p: compute_loss(state.apply_fn(p, tokens), tokens)
        )
        return state.apply_gradients(grads=differentiate(state.params))


class NnxOptimizerProgram:
    def __init__(self, tx, dtype):
        def create_objects():
            options = {"dtype": dtype, "param_dtype": dtype, "rngs": nnx.Rngs(0)}
            model = nnx.Sequential(
                nnx.Embed(VOCABULARY_SIZE, WIDTH, **options),
                *(NnxBlock(**options) for _ in range(DEPTH)),
                nnx.Linear(WIDTH, VOCABULARY_SIZE, **options),
            )
            return model, nnx.Optimizer(model, tx, wrt=nnx.Param)

        objects = nnx.eval_shape(create_objects)
        self.graph, self.state = nnx.split(objects)
        self.param_count = optax.tree.size(nnx.state(objects[0], nnx.Param))

    def take_step(self, state, tokens):
        model, optimizer = nnx.merge(self.graph, state)
        gradients = nnx.grad(lambda model: compute_loss(model(tokens), tokens))(model)
        optimizer.update(model, gradients)
        return nnx.state((model, optimizer))


@functools.cache
def measure_training_step(program_class, tx, dtype):
    program = program_class(tx, dtype)
    compiled = compile_for_h100(
        program.take_step, program.state, TOKENS, donate_argnums=0
    )
    return measure_cost(compiled, program.param_count)


@pytest.mark.parametrize("name", ["ema", "ema, every=8", "track", "8 bytes"])
@pytest.mark.parametrize("program_class", [TrainStateProgram, NnxOptimizerProgram])
def test_training_step_adds_only_the_budget(program_class, name, assert_within_budget):
    tx, budget, dtype = CASES[name]
    total = measure_training_step(program_class, tx, dtype)
    # The model's part is what remains of a step with Optax's AdamW, which writes 3
    # arrays and reads 4. Not all gradients need be live at once, so its peak is left
    # with 3 arrays removed, not 4.
    baseline = measure_training_step(program_class, OPTAX_ADAMW, dtype)
    itemsize = jnp.dtype(dtype).itemsize
    model_cost = np.subtract(baseline, np.multiply(Cost(3, 7, 7), itemsize))
    assert_within_budget(Cost._make(total - model_cost), budget)
