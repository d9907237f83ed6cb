"""An optimizer step on precomputed gradients stays within its budget on an H100."""

import jax
import optax
import pytest
from budgets import AVERAGES, CASES, OPTIMIZERS, make_8_byte_recipe
from costs import (
    SCALAR_ALLOWANCE,
    Cost,
    compile_step,
    make_abstract_params,
    measure_cost,
)
from h100 import compile_for_h100, list_kernel_launches
from hlo_traffic import Program
from loops import make_step

import emaopt

pytestmark = pytest.mark.gpu_build


@pytest.mark.parametrize("name", CASES)
def test_step_is_within_budget(name, assert_within_budget):
    tx, budget, dtype = CASES[name]
    params = make_abstract_params(dtype)
    cost = measure_cost(compile_step(tx, params), optax.tree.size(params))
    assert_within_budget(cost, budget)


@pytest.mark.parametrize("name", OPTIMIZERS | AVERAGES)
def test_embedding_step_does_not_load_the_zeros_of_its_gradient(name):
    tx, budget, dtype = CASES[name]

    def take_step(table, state, tokens):
        gradient = jax.grad(lambda x: (x[tokens] ** 2).sum())(table)
        return make_step(tx)(table, state, gradient)

    table = jax.ShapeDtypeStruct((32_768, 512), dtype)
    arguments = table, jax.eval_shape(tx.init, table), jax.ShapeDtypeStruct((8,), "i4")
    compiled = compile_for_h100(take_step, *arguments, donate_argnums=(0, 1))
    # The zeros are written, and the scatter is charged for reading and writing them.
    gradient_bytes = 3 * table.dtype.itemsize
    moved = measure_cost(compiled, table.size).moved - gradient_bytes
    assert moved <= budget.moved + SCALAR_ALLOWANCE


@pytest.mark.parametrize("name", ["ema", "8 bytes", "switch"])
def test_step_without_periodic_work_has_no_conditional(name):
    tx, _, dtype = CASES[name]
    compiled = compile_step(tx, make_abstract_params(dtype))
    assert Program(compiled).count_conditionals() == 0


@pytest.mark.parametrize(
    ("state_dtype", "budget"), [(None, Cost(8, 12, 12)), ("bfloat16", Cost(6, 8, 8))]
)
def test_running_average_is_within_budget(state_dtype, budget, assert_within_budget):
    average = emaopt.running_average(0.999, state_dtype=state_dtype)
    tree = make_abstract_params("float32")
    state = jax.eval_shape(average.init, tree)
    compiled = compile_for_h100(average.update, state, tree, donate_argnums=0)
    assert_within_budget(measure_cost(compiled, optax.tree.size(tree)), budget)


@pytest.mark.parametrize("copy_count", [1, 3])
def test_muon_in_8_bytes_has_work_space_for_one_matrix(copy_count, record_property):
    tx = emaopt.schedule_free_muon(1e-3, 100, weight_decay=0.1, state_dtype="8bit")
    params = copy_count * make_abstract_params("bfloat16")
    peak_bytes = Program(compile_step(tx, params)).peak_bytes
    matrix_bytes = 4 * max(leaf.size for leaf in params)
    matrix_count = (peak_bytes - 8 * optax.tree.size(params)) / matrix_bytes
    record_property("measurements", f"work space of {matrix_count:.2f} matrices")
    assert matrix_count <= 3


def test_averaged_params_makes_one_pass(assert_within_budget):
    params = make_abstract_params("float32")
    state = jax.eval_shape(emaopt.ema(0.999).init, params)
    compiled = compile_for_h100(emaopt.averaged_params, state, params)
    cost = measure_cost(compiled, optax.tree.size(params))
    assert_within_budget(cost, Cost(12, 12, 12))


def test_8_byte_kernels_have_at_most_110_instructions(tmp_path, record_property):
    tx, params = make_8_byte_recipe(), make_abstract_params("bfloat16")
    arguments = params, jax.eval_shape(tx.init, params), params
    launches = list_kernel_launches(
        make_step(tx), *arguments, dump_directory=tmp_path, donate_argnums=(0, 1)
    )
    total = sum(x.thread_count * x.instruction_count for x in launches)
    instructions_per_element = total / optax.tree.size(params)
    register_count = max(x.register_count for x in launches)
    record_property(
        "measurements",
        f"{instructions_per_element:.1f} instructions, {register_count} registers",
    )
    # Each leaf has a separate kernel, and an H100 is fully occupied at 32 registers.
    assert sum(x.thread_count > 1_024 for x in launches) == len(params)
    assert register_count <= 32
    assert instructions_per_element <= 110
