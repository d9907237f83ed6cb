"""An Orbax checkpoint of format 1 restores, and training continues from it.

The fixture was written by running this file on format 1's code, with the checkpoint's
path as its argument.
"""

import sys
from pathlib import Path

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import emaopt

FIXTURES = Path(__file__).parents[1] / "fixtures"
CHECKPOINT_DIRECTORY = FIXTURES / "format_1_orbax" / "checkpoint"
COSINE_SCHEDULE = optax.cosine_decay_schedule(0.1, 100)
BFLOAT16_STATE = {"state_dtype": "bfloat16"}
# The keys are stored in the fixture.
CHAINS = {
    "rmsprop": optax.chain(emaopt.rmsprop(COSINE_SCHEDULE), emaopt.swa(period=2)),
    "half": optax.chain(
        emaopt.adamw(COSINE_SCHEDULE, **BFLOAT16_STATE),
        emaopt.ema(0.9, every=2, **BFLOAT16_STATE),
    ),
    "norms": optax.chain(
        emaopt.track_gradient_norms(), emaopt.sgd(0.1, 0.5), emaopt.polyak()
    ),
}


def run_training(name, step_count, carry=None):
    """Returns `(params, state)` after `step_count` steps of `CHAINS[name]`."""
    tx = CHAINS[name]
    params = {
        "linen": nn.Partitioned(jnp.array([1.0, -2.0]), ("model",)),
        "nnx": nnx.Param(jnp.array([3.0, 0.5])),
    }

    def take_step(_, carry):
        params, state = carry
        updates, state = tx.update(jax.tree.map(jnp.sin, params), state, params)
        return optax.apply_updates(params, updates), state

    carry = carry or (params, tx.init(params))
    return jax.lax.fori_loop(0, step_count, take_step, carry)


def make_checkpoint_tree(step_count, values):
    moments = emaopt.Moments.of(values)
    carries = {name: run_training(name, step_count) for name in CHAINS}
    return carries | {"moments": moments}


@pytest.mark.filterwarnings("ignore:Sharding info not provided")
@pytest.mark.parametrize("restore_method", ["target", "carry_over"])
def test_training_continues_from_a_format_1_checkpoint(restore_method):
    target = make_checkpoint_tree(0, [0.0])
    if restore_method == "target":
        with ocp.StandardCheckpointer() as checkpointer:
            restored = checkpointer.restore(CHECKPOINT_DIRECTORY, target)
    else:
        # Restore NumPy arrays, since versions of JAX name the same device differently.
        checkpointer = ocp.PyTreeCheckpointer()
        restore_args = jax.tree.map(
            lambda _: ocp.RestoreArgs(restore_type=np.ndarray),
            checkpointer.metadata(CHECKPOINT_DIRECTORY).item_metadata.tree,
        )
        untyped_tree = checkpointer.restore(
            CHECKPOINT_DIRECTORY, restore_args=restore_args
        )
        restored = emaopt.carry_over(untyped_tree, target)
    for name in CHAINS:
        params, state = run_training(name, 5, restored[name])
        expected_params, expected_state = run_training(name, 15)
        chex.assert_trees_all_close(
            emaopt.averaged_params(state, params),
            emaopt.averaged_params(expected_state, expected_params),
            atol=2**-6 if name == "half" else 1e-5,  # 1 ulp of bfloat16 in [2, 4)
        )
    assert restored["moments"].merge(emaopt.Moments.of([4.0, 6.0])).variance == 5


if __name__ == "__main__":
    with ocp.StandardCheckpointer() as checkpointer:
        tree = make_checkpoint_tree(10, [0.0, 2.0])
        checkpointer.save(Path(sys.argv[1]).resolve(), tree)
