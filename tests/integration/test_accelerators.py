"""All code of a training step lowers for TPUs and GPUs, without slow operations."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import export
from layers import sample_normal
from loops import make_random_tree
from test_contract import TRANSFORMATIONS

import emaopt

# float64, host callbacks, dynamic shapes, and matmuls, which may round.
FORBIDDEN_PATTERN = re.compile(
    r"[<x]f64>|callback|<\?|dynamic_broadcast|dot_general|convolution"
)

pytestmark = pytest.mark.parametrize("platform", ["tpu", "cuda"])


def lower_and_check(function, platform, *arguments, expected_patterns=frozenset()):
    """Returns the StableHLO of `function`, and checks its forbidden patterns."""
    exported = export.export(jax.jit(function), platforms=[platform])(*arguments)
    text = re.sub(r"^#loc.*", "", exported.mlir_module(), flags=re.MULTILINE)
    assert set(FORBIDDEN_PATTERN.findall(text)) == expected_patterns
    return text


def list_branch_result_types(text):
    """Returns the result types of each `case` operation in the StableHLO `text`.

    JAX's platform selection is a `case` too, but it returns no array.
    """
    return re.findall(r"\}, \{.*?\}\) : .*?-> (.*?) loc", text, re.DOTALL)


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_transformation_lowers(name, platform):
    tx, params = TRANSFORMATIONS[name], make_random_tree(0)
    lower_and_check(tx.init, platform, params)
    expected = {"dot_general"} if "muon" in name else set()  # Newton–Schulz iterations
    arguments = params, tx.init(params), params
    lower_and_check(tx.update, platform, *arguments, expected_patterns=expected)


@pytest.mark.parametrize(("every", "expects_branch"), [(1, False), (8, True)])
def test_average_branches_only_if_every_exceeds_1(platform, every, expects_branch):
    tx, params = emaopt.ema(0.9, every=every), make_random_tree(0)
    text = lower_and_check(tx.update, platform, params, tx.init(params), params)
    has_branch = any("xf32" in types for types in list_branch_result_types(text))
    assert has_branch == expects_branch
    lower_and_check(emaopt.averaged_params, platform, tx.init(params), params)


def test_8_bit_adam_does_not_branch(platform):
    tx = emaopt.adamw(0.1, state_dtype="8bit")
    params = jax.tree.map(jnp.bfloat16, make_random_tree(0))
    text = lower_and_check(tx.update, platform, params, tx.init(params), params)
    assert "xui16" in text
    assert not any("xui16" in types for types in list_branch_result_types(text))


@pytest.mark.parametrize("train", [True, False])
def test_batch_norm_gradient_lowers(make_layer, platform, train):
    def compute_loss(x, mask):
        layer = make_layer(4, renorm=True, dtype=jnp.bfloat16)
        y, stats = layer(x, mask=mask, train=train)
        return y.sum(), stats

    x = sample_normal(0, 8, 4).astype(jnp.bfloat16)
    lower_and_check(jax.grad(compute_loss, has_aux=True), platform, x, x > 0)


def test_running_average_moments_and_smooth_lower(platform):
    def compute_statistics(x):
        average, moments = emaopt.running_average(0.9), emaopt.Moments.of(x)
        return (
            average.read(average.update(average.init(x), x)),
            moments.merge(moments).standardize(x),
            emaopt.smooth(x, emaopt.profiles.power_ema()),
        )

    lower_and_check(compute_statistics, platform, sample_normal(0, 8, 4))
