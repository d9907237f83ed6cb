"""Compares each schedule with its formula, eagerly and under `jit` and `vmap`."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from emaopt import profiles, schedules

STEPS = [0, 1, 9, 10, 11, 25, 1_000]


def make_epoch_cases(make_schedule, arguments, formula):
    """Returns a continuous and a staircase case for `formula` of the epoch."""
    arguments = arguments | {"steps_per_epoch": 10}
    make_continuous = functools.partial(make_schedule, staircase=False)
    make_staircase = functools.partial(make_schedule, staircase=True)
    return [
        (make_continuous, arguments, lambda step: formula(step / 10)),
        (make_staircase, arguments, lambda step: formula(step // 10)),
    ]


DECAY_ARGUMENTS = {"init_value": 0.5, "decay_rate": 0.9}
CASES = [
    *make_epoch_cases(
        schedules.inverse_time, DECAY_ARGUMENTS, lambda e: 0.5 / (1 + 0.9 * e)
    ),
    *make_epoch_cases(schedules.exponential, DECAY_ARGUMENTS, lambda e: 0.5 * 0.9**e),
    *make_epoch_cases(
        schedules.inverse_sqrt, {"init_value": 2}, lambda e: 2 / (1 + e) ** 0.5
    ),
    (
        schedules.swa_cycle,
        {"high": 0.5, "low": 0.1, "period": 4, "start": 10},
        lambda n: 0.5 if n < 10 else 0.5 - 0.4 * ((n - 10) % 4 + 1) / 4,
    ),
    (schedules.ema_warmup, {"max_decay": 0.9}, lambda n: min(0.9, (1 + n) / (10 + n))),
    (
        schedules.ema_power_warmup,
        {"max_decay": 0.9, "power": 0.75, "inv_gamma": 2.0},
        lambda n: min(0.9, 1 - (1 + n / 2) ** -0.75),
    ),
]


@pytest.mark.parametrize(("make_schedule", "arguments", "formula"), CASES)
def test_schedule_matches_formula_eagerly_and_under_vmap(
    make_schedule, arguments, formula
):
    expected = [formula(n) for n in STEPS]
    schedule = make_schedule(**arguments)
    assert_allclose([schedule(n) for n in STEPS], expected, rtol=1e-5)

    stacked = {name: jnp.full(len(STEPS), value) for name, value in arguments.items()}
    mapped = jax.jit(jax.vmap(lambda arguments, n: make_schedule(**arguments)(n)))
    assert_allclose(mapped(stacked, jnp.array(STEPS)), expected, rtol=1e-5)


@pytest.mark.parametrize(("make_schedule", "arguments", "formula"), CASES)
def test_last_int32_step_does_not_overflow(make_schedule, arguments, formula):
    last_step = 2**31 - 1
    schedule = make_schedule(**arguments)
    assert_allclose(schedule(jnp.int32(last_step)), formula(last_step), rtol=1e-5)


def test_exponential_is_accurate_for_a_decay_rate_near_one():
    schedule = schedules.exponential(1.0, 0.999999, steps_per_epoch=1)
    assert_allclose(schedule(10**6), 0.999999**10**6, rtol=1e-6)


def test_swa_cycle_is_low_on_the_updates_that_swa_samples():
    learning_rates = schedules.swa_cycle(0.3, 0.01, period=5, start=7)(jnp.arange(40))
    is_sampled = profiles.swa(period=5, start=7).weights(40)[1:] > 0
    assert_array_equal(learning_rates == jnp.float32(0.01), is_sampled)


def test_weight_halves_after_the_half_life():
    decay = schedules.decay_from_half_life(1_000)
    assert math.isclose(decay**1_000, 0.5)


def test_rescaling_divides_the_half_life_by_the_batch_ratio():
    decay = schedules.decay_from_half_life(1_000)
    assert math.isclose(schedules.rescale_decay(decay, 4) ** 250, 0.5)


def test_half_life_and_batch_ratio_can_be_vmapped():
    def compute_rescaled_decay(n):
        return schedules.rescale_decay(schedules.decay_from_half_life(n), n)

    decays = jax.vmap(compute_rescaled_decay)(jnp.array([2.0, 8.0]))

    assert_allclose(decays, 0.5, rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: schedules.inverse_time(1, -1, 10),
            r"decay_rate .* \[0, inf\), got -1",
        ),
        (lambda: schedules.exponential(1, 0.5, 0), "steps_per_epoch .* got 0"),
        (lambda: schedules.inverse_sqrt(np.inf, 1), "init_value .* got inf"),
        (lambda: schedules.swa_cycle(1, 0, 0), "period .* got 0"),
        (lambda: schedules.ema_warmup(1.5), r"max_decay .* \[0, 1\], got 1.5"),
        (lambda: schedules.ema_power_warmup(0.9, power=0), "power .* got 0"),
        (lambda: schedules.decay_from_half_life(0), "steps .* got 0"),
        (lambda: schedules.rescale_decay(0.9, -2), "batch_ratio .* got -2"),
    ],
)
def test_invalid_arguments_are_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call()
