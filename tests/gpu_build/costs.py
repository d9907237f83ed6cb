"""Measures the cost of a step in XLA's GPU build, in bytes per parameter."""

from typing import NamedTuple

import jax
from h100 import compile_for_h100, make_host_sharding
from hlo_traffic import Program
from loops import make_step

# Scalars and the tracker's log add a little to each count of bytes per parameter.
SCALAR_ALLOWANCE = 0.05


class Cost(NamedTuple):
    """Bytes per parameter, with the params and the gradients.

    Attributes:
        peak: The most device memory in use at once.
        moved: Read and written in device memory on every step.
        moved_when_due: The same on a step that also does all periodic work.
        transferred: Read and written in host memory on every step.
        transferred_when_due: The same on a step that does all periodic work.
    """

    peak: float
    moved: float
    moved_when_due: float
    transferred: float = 0
    transferred_when_due: float = 0


def measure_cost(compiled, param_count):
    program = Program(compiled)
    every_step, when_due = program.count_traffic(min), program.count_traffic(max)
    totals = Cost(
        peak=program.peak_bytes,
        moved=every_step.device_bytes,
        moved_when_due=when_due.device_bytes,
        transferred=every_step.host_bytes,
        transferred_when_due=when_due.host_bytes,
    )
    return Cost._make(total / param_count for total in totals)


def make_abstract_params(dtype):
    """Returns the abstract matrices of four transformer blocks of width 768."""
    shapes = [(768, 2304), (768, 768), (768, 3072), (3072, 768)] * 4
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


def make_abstract_state(init, params):
    """Returns `jax.eval_shape(init, params)`, with offloaded leaves in host memory."""
    jaxpr, state = jax.make_jaxpr(init, return_shape=True)(params)
    leaves = [
        jax.ShapeDtypeStruct(
            x.shape,
            x.dtype,
            sharding=make_host_sharding()
            if x.memory_space == jax.memory.Space.Host
            else None,
        )
        for x in jaxpr.out_avals
    ]
    return jax.tree.structure(state).unflatten(leaves)


def compile_step(tx, params):
    """Compiles `tx.update` and `apply_updates`, with `params` and the state donated."""
    arguments = params, make_abstract_state(tx.init, params), params
    return compile_for_h100(make_step(tx), *arguments, donate_argnums=(0, 1))
