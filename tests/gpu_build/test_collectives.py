"""A step sharded over 8 GPUs communicates no array, and meets its budget per device."""

import jax
import optax
import pytest
from budgets import AVERAGES, CASES, OPTIMIZERS, TRACKERS
from costs import SCALAR_ALLOWANCE, measure_cost
from h100 import compile_for_h100, make_sharding
from hlo_traffic import Program
from loops import make_step
from test_transformer import TOKENS, TrainStateProgram

pytestmark = pytest.mark.gpu_build

DEVICE_COUNT = 8
# The 256 entries that the tracker samples, and a few scalars for each leaf.
MAX_TRACKER_ELEMENTS = 512


def shard_largest_axis(tree):
    """Shards each matrix along its largest axis, as FSDP does."""

    def shard_leaf(leaf):
        spec = [None] * leaf.ndim
        if leaf.size > 2**16:
            spec[leaf.shape.index(max(leaf.shape))] = "devices"
        return leaf.update(sharding=make_sharding(*spec, device_count=DEVICE_COUNT))

    return jax.tree.map(shard_leaf, tree)


@pytest.mark.parametrize("name", OPTIMIZERS | AVERAGES | TRACKERS)
def test_sharded_step_has_no_unexpected_collective(name):
    tx, budget, dtype = CASES[name]
    shapes = [(4_096, 2_048), (2_048, 4_096)]
    params = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    arguments = shard_largest_axis((params, jax.eval_shape(tx.init, params), params))
    compiled = compile_for_h100(make_step(tx), *arguments, donate_argnums=(0, 1))
    element_count = sum(Program(compiled).list_collective_sizes())
    assert element_count <= (MAX_TRACKER_ELEMENTS if name in TRACKERS else 0)
    cost = measure_cost(compiled, optax.tree.size(params) / DEVICE_COUNT)
    assert cost.moved <= budget.moved + SCALAR_ALLOWANCE


def count_communicated_elements(tx, dtype):
    program = TrainStateProgram(tx, dtype)
    state = shard_largest_axis(program.state)
    tokens = TOKENS.update(sharding=make_sharding("devices", device_count=DEVICE_COUNT))
    shardings = jax.tree.map(lambda leaf: leaf.sharding, state)
    compiled = compile_for_h100(
        program.take_step, state, tokens, donate_argnums=0, out_shardings=shardings
    )
    return sum(Program(compiled).list_collective_sizes())


def test_sharded_transformer_step_communicates_no_more_than_with_optax():
    tx, _, dtype = CASES["8 bytes, every=8"]
    expected = count_communicated_elements(optax.adamw(1e-3), dtype)
    assert 0 < count_communicated_elements(tx, dtype) <= expected
