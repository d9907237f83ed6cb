"""The traffic counter returns the known byte counts of simple programs."""

import jax
import numpy as np
import optax
import pytest
from costs import Cost, compile_step, make_abstract_params, measure_cost
from h100 import compile_for_h100, make_host_sharding, make_sharding
from hlo_traffic import Program
from jax import lax

pytestmark = pytest.mark.gpu_build

SIZE = 2**22
VECTOR = jax.ShapeDtypeStruct((SIZE,), "float32")


def assert_cost_equals(compiled, expected, size=SIZE):
    np.testing.assert_allclose(measure_cost(compiled, size), expected, atol=0.01)


def test_optax_adamw_reads_four_arrays_and_writes_three():
    params = make_abstract_params("float32")
    compiled = compile_step(optax.adamw(1e-3), params)
    assert_cost_equals(compiled, Cost(16, 28, 28), optax.tree.size(params))


def test_a_stored_intermediate_is_counted():
    def add_twice(x):
        return lax.optimization_barrier(x + 1) + 1

    compiled = compile_for_h100(add_twice, VECTOR, donate_argnums=0)
    assert_cost_equals(compiled, Cost(4, 16, 16))


def test_a_gather_is_charged_only_for_the_entries_that_it_reads():
    def add_entry(x, table, index):
        return x + table[index]

    index = jax.ShapeDtypeStruct((1,), "int32")
    compiled = compile_for_h100(add_entry, VECTOR, VECTOR, index, donate_argnums=0)
    assert_cost_equals(compiled, Cost(8, 8, 8))


def test_a_branch_counts_only_when_due():
    def add_if(is_due, x):
        return lax.cond(is_due, lambda: lax.optimization_barrier(x + 1), lambda: x)

    flag = jax.ShapeDtypeStruct((), bool)
    compiled = compile_for_h100(add_if, flag, VECTOR, donate_argnums=1)
    assert_cost_equals(compiled, Cost(4, 0, 8))
    assert Program(compiled).count_conditionals() == 1


def test_a_transfer_reads_the_host_and_writes_the_device():
    compiled = compile_for_h100(
        lambda x, y: (jax.device_put(x, jax.memory.Space.Device), y + 1),
        VECTOR.update(sharding=make_host_sharding()),
        jax.ShapeDtypeStruct((), "float32"),
    )
    assert_cost_equals(compiled, Cost(4, 4, 4, 4, 4))


def test_an_all_gather_is_listed_with_its_shard_size():
    compiled = compile_for_h100(
        lambda x: x,
        VECTOR.update(sharding=make_sharding("devices", device_count=8)),
        out_shardings=make_sharding(device_count=8),
    )
    assert Program(compiled).list_collective_sizes() == [SIZE // 8]
