"""Each transformation, and the bytes per parameter that its step may take.

Unless a comment says otherwise, a budget is the minimum that the step needs: each
array is held once, each input is read once, and each output is written once. Float32
AdamW holds the params, the gradients and two moments, 16 bytes, and writes all but the
gradients, so it moves 28.
"""

from typing import NamedTuple

import optax
from costs import Cost

import emaopt
from emaopt import posthoc, profiles


class Case(NamedTuple):
    tx: optax.GradientTransformation
    budget: Cost
    dtype: str = "float32"


ADAMW, ADAMW_8_BIT = emaopt.adamw(1e-3), emaopt.adamw(1e-3, state_dtype="8bit")
CLIPPED_8_BIT = emaopt.stochastic_rounding(optax.chain(ADAMW_8_BIT, optax.clip(1.0)))
EMA = emaopt.ema(0.999)
OFFLOADED_EMA = emaopt.average(profiles.ema(0.999), every=16, offload=True)


def chain_after_adamw(tx):
    return optax.chain(ADAMW, tx)


def make_8_byte_recipe(every=1):
    average = emaopt.power_ema(every=every, state_dtype="bfloat16")
    return optax.chain(ADAMW_8_BIT, average)


OPTIMIZERS = {
    "sgd": Case(emaopt.sgd(1e-3), Cost(8, 12, 12)),
    "sgd, bfloat16 params": Case(emaopt.sgd(1e-3), Cost(4, 6, 6), "bfloat16"),
    "sgd with momentum": Case(emaopt.sgd(1e-3, 0.9), Cost(12, 20, 20)),
    "momentum": Case(emaopt.momentum(1e-3, nesterov=True), Cost(12, 20, 20)),
    "rmsprop": Case(emaopt.rmsprop(1e-3), Cost(12, 20, 20)),
    "rmsprop, centered, with momentum": Case(
        emaopt.rmsprop(1e-3, centered=True, momentum=0.9, bias_correction=True),
        Cost(20, 36, 36),
    ),
    "adam": Case(emaopt.adam(1e-3, nesterov=True), Cost(16, 28, 28)),
    "adamw": Case(ADAMW, Cost(16, 28, 28)),
    "adamw, bfloat16 state": Case(
        emaopt.adamw(1e-3, state_dtype="bfloat16"), Cost(12, 20, 20)
    ),
    "adamw, 8-bit": Case(ADAMW_8_BIT, Cost(6, 10, 10), "bfloat16"),
    "adamw, 8-bit, b1=0.5": Case(
        emaopt.adamw(1e-3, b1=0.5, state_dtype="8bit"), Cost(6, 10, 10), "bfloat16"
    ),
    "stochastic_rounding, optax.adamw": Case(
        emaopt.stochastic_rounding(optax.adamw(1e-3)), Cost(12, 22, 22), "bfloat16"
    ),
    "stochastic_rounding, 8-bit": Case(CLIPPED_8_BIT, Cost(6, 10, 10), "bfloat16"),
}
# A periodic update is a separate kernel, which reads the params a second time.
AVERAGES = {
    "ema": Case(chain_after_adamw(EMA), Cost(20, 36, 36)),
    "ema, after optax.adamw": Case(
        optax.chain(optax.adamw(1e-3), EMA), Cost(20, 36, 36)
    ),
    "polyak": Case(chain_after_adamw(emaopt.polyak()), Cost(20, 36, 36)),
    "power_ema": Case(chain_after_adamw(emaopt.power_ema()), Cost(20, 36, 36)),
    "ema, every=8": Case(
        chain_after_adamw(emaopt.ema(0.999, every=8)), Cost(20, 28, 40)
    ),
    "swa": Case(chain_after_adamw(emaopt.swa(period=8)), Cost(20, 28, 40)),
    "8 bytes": Case(make_8_byte_recipe(), Cost(8, 14, 14), "bfloat16"),
    "8 bytes, every=8": Case(make_8_byte_recipe(8), Cost(8, 10, 16), "bfloat16"),
    "stochastic_rounding, 8 bytes": Case(
        optax.chain(CLIPPED_8_BIT, emaopt.power_ema(state_dtype="bfloat16")),
        Cost(8, 14, 14),
        "bfloat16",
    ),
    "schedule_free": Case(emaopt.schedule_free(optax.sgd(1e-3)), Cost(12, 20, 20)),
    "schedule_free_adamw": Case(
        emaopt.schedule_free_adamw(1e-3, 100, weight_decay=0.1), Cost(20, 36, 36)
    ),
    "schedule_free_adamw, 8 bytes": Case(
        emaopt.schedule_free_adamw(1e-3, 100, weight_decay=0.1, state_dtype="8bit"),
        Cost(8, 14, 14),
        "bfloat16",
    ),
    "switch": Case(
        emaopt.switch_to_average(chain_after_adamw(EMA), 64), Cost(20, 36, 36)
    ),
    "switch, 8 bytes": Case(
        emaopt.switch_to_average(make_8_byte_recipe(), 64), Cost(8, 14, 14), "bfloat16"
    ),
    "switch, bfloat16 state": Case(
        emaopt.switch_to_average(
            chain_after_adamw(emaopt.polyak(state_dtype="bfloat16")), 64
        ),
        Cost(18, 32, 32),
    ),
    # The minimum is 28, but skipping the switch would store the updates and take 40.
    "switch, every=8": Case(
        emaopt.switch_to_average(chain_after_adamw(emaopt.ema(0.999, every=8)), 64),
        Cost(20, 36, 48),
    ),
}
# The hash of all params is periodic too.
TRACKERS = {
    "track": Case(chain_after_adamw(posthoc.track()), Cost(24, 44, 48)),
    "track, every=8": Case(chain_after_adamw(posthoc.track(every=8)), Cost(24, 28, 56)),
    "track, every=16, 8-bit": Case(
        optax.chain(ADAMW_8_BIT, posthoc.track(every=16)), Cost(14, 10, 32), "bfloat16"
    ),
    # The minimum is 28. An overflow-free norm reads its input twice.
    "gradient norms, first": Case(
        optax.chain(emaopt.track_gradient_norms(), ADAMW), Cost(16, 32, 32)
    ),
    # For those two reads, XLA stores the updates, one leaf at a time.
    "gradient norms, last": Case(
        chain_after_adamw(emaopt.track_gradient_norms()), Cost(16.5, 40, 40)
    ),
}
# Two of the 16 leaves are on the device at a time, and transfers count there too.
OFFLOADED = {
    "offload": Case(chain_after_adamw(OFFLOADED_EMA), Cost(16.7, 28, 48, 0, 8)),
    "offload, track": Case(
        chain_after_adamw(posthoc.track(every=16, offload=True)),
        Cost(16.7, 28, 72, 0, 16),
    ),
    # The switch must be skipped here, so XLA stores the updates.
    "offload, switch": Case(
        emaopt.switch_to_average(chain_after_adamw(OFFLOADED_EMA), 64),
        Cost(20.7, 40, 88, 0, 16),
    ),
}
# MultiSteps adds a float32 accumulator, and runs the inner step on every micro-step.
WRAPPED = {
    "MultiSteps": Case(optax.MultiSteps(chain_after_adamw(EMA), 4), Cost(24, 44, 44)),
    "MultiSteps, 8 bytes": Case(
        optax.MultiSteps(make_8_byte_recipe(), 4), Cost(12, 22, 22), "bfloat16"
    ),
    "MultiSteps, then an average": Case(
        optax.chain(optax.MultiSteps(ADAMW, 4), emaopt.ema(0.999, every=32)),
        Cost(24, 36, 48),
    ),
    # It may discard the new state, so a periodic update cannot be made in place.
    "MultiSteps, 8 bytes, every=8": Case(
        optax.MultiSteps(make_8_byte_recipe(8), 4), Cost(14, 28, 30), "bfloat16"
    ),
    # It reads the gradients first, and its `cond` stores the updates.
    "apply_if_finite, 8 bytes": Case(
        optax.apply_if_finite(make_8_byte_recipe(), 3), Cost(10, 12, 22), "bfloat16"
    ),
}
CASES = OPTIMIZERS | AVERAGES | TRACKERS | OFFLOADED | WRAPPED
