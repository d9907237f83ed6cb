"""The accelerator and CPU branches of `lax.platform_dependent` have equal results."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from loops import make_step

import emaopt

ADAM_8_BIT = emaopt.adam(0.125, state_dtype="8bit")
# With these powers of two, the CPU's fused multiply-adds change no result.
SGD, PROFILE = optax.sgd(0.125), emaopt.profiles.ema(0.75, init="initial_params")
HALVING = emaopt.profiles.ema(0.5, init="initial_params")


def make_switch(**options):
    chain = optax.chain(SGD, emaopt.average(PROFILE, **options))
    return emaopt.switch_to_average(chain, period=3)


CASES = {
    "8-bit Adam": (ADAM_8_BIT, "bfloat16"),
    "average": (optax.chain(SGD, emaopt.swa(period=1, start=3)), "float32"),
    "schedule_free": (emaopt.schedule_free(SGD, HALVING, interpolation=0.5), "float32"),
    "switch": (make_switch(), "float32"),
    "switch, bfloat16 params": (make_switch(), "bfloat16"),
    "switch, bfloat16 state": (make_switch(state_dtype="bfloat16"), "float32"),
    "switch, offload": (make_switch(offload=True), "float32"),
}


def train_with_branch(tx, dtype, branch_name, monkeypatch):
    """Takes 8 steps, in which `lax.platform_dependent` always calls `branch_name`."""

    call_count = 0

    def call_branch(*arguments, **branches):
        nonlocal call_count
        call_count += 1
        return branches[branch_name](*arguments)

    gradients = np.random.default_rng(0).normal(size=(8, 2, 64))
    gradients[4, 0, :3] = np.inf, np.nan, 1e30
    gradients = [tuple(jnp.asarray(pair, dtype)) for pair in gradients]
    with monkeypatch.context() as patch:
        patch.setattr(lax, "platform_dependent", call_branch)
        jax.clear_caches()  # discard traces of the other branch
        take_step, params = jax.jit(make_step(tx)), gradients[0]
        carry = params, tx.init(params)
        for gradient in gradients:
            carry = take_step(*carry, gradient)
        jax.clear_caches()  # later tests must not reuse the patched traces
    assert call_count > 0
    return jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), carry)


@pytest.mark.parametrize("name", CASES)
def test_default_branch_equals_cpu_branch(name, monkeypatch):
    with jax.default_device(jax.devices("cpu")[0]):
        actual = train_with_branch(*CASES[name], "default", monkeypatch)
        expected = train_with_branch(*CASES[name], "cpu", monkeypatch)
    chex.assert_trees_all_equal(actual, expected)
