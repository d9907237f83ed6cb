"""BatchNorm's memory traffic on an H100, in passes over its input."""

import math

import jax
import pytest
from costs import measure_cost
from h100 import compile_for_h100

pytestmark = pytest.mark.gpu_build

SHAPE = 128, 32, 32, 64


def count_passes(layer, dtype, train):
    def run_forward_and_backward(variables, x, cotangent):
        stats, params = variables
        y, backward, stats = jax.vjp(
            lambda x, params: layer(x, stats, params, train=train),
            x,
            params,
            has_aux=True,
        )
        return (y, stats, backward(cotangent)) if train else y

    x = jax.ShapeDtypeStruct(SHAPE, dtype)
    vector = jax.ShapeDtypeStruct(SHAPE[-1:], "float32")
    variables = {"mean": vector, "var": vector}, {"scale": vector, "bias": vector}
    compiled = compile_for_h100(run_forward_and_backward, variables, x, x)
    return measure_cost(compiled, math.prod(SHAPE) * x.dtype.itemsize).moved


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("train", "budget"), [(True, 9), (False, 2)])
def test_passes_are_within_budget(make_layer, dtype, train, budget, record_property):
    layer = make_layer(SHAPE[-1], dtype=dtype)
    flax_layer = make_layer(SHAPE[-1], use_flax=True, dtype=dtype)
    pass_count = count_passes(layer, dtype, train)
    flax_pass_count = count_passes(flax_layer, dtype, train)
    record_property(
        "measurements", f"{pass_count:.2f} passes, and {flax_pass_count:.2f} for Flax"
    )
    assert round(pass_count) <= budget  # partial sums add a fraction of a pass
