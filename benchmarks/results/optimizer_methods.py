"""The optimizers that `any_length` and `schedule_free_defaults` compare."""

import functools
from collections.abc import Callable

import optax
from results.optimizer_search import Method, Task, Transformation

import emaopt

WARMUP_STEPS, B2, CONSISTENT_RMS = 200, 0.99, 0.2
# Optax's wrapper has an interpolation of its own, so Muon needs less than its 0.95.
WRAPPED_MUON_MOMENTUM = 0.8


def add_warmup(rate: float, schedule: optax.Schedule) -> optax.Schedule:
    """Returns `rate` times a linear warm-up that `schedule` follows."""
    warmup = optax.linear_schedule(0, 1, WARMUP_STEPS)
    scale = optax.join_schedules([warmup, schedule], [WARMUP_STEPS])
    return lambda step: rate * scale(step)


def make_adamw(task: Task, rate: optax.Schedule, weight_decay: float) -> Transformation:
    return emaopt.adamw(rate, b2=B2, weight_decay=weight_decay)


def make_muon(
    task: Task, rate: optax.Schedule, weight_decay: float, **options: float
) -> Transformation:
    return optax.contrib.muon(
        rate,
        weight_decay=weight_decay,
        adam_weight_decay=weight_decay,
        adam_b2=B2,
        consistent_rms=CONSISTENT_RMS,
        muon_weight_dimension_numbers=task.select_matrices,
        **options,
    )


@functools.cache
def make_cosine_method(name: str, make_optimizer: Callable, length: int) -> Method:
    def make_tx(task: Task, rate: float, weight_decay: float) -> Transformation:
        cosine = optax.cosine_decay_schedule(1.0, length - WARMUP_STEPS)
        return make_optimizer(task, add_warmup(rate, cosine), weight_decay)

    return Method(f"{name}, cosine over {length:,}", make_tx, lambda _, params: params)


def make_optax_adamw(task: Task, rate: float, weight_decay: float) -> Transformation:
    return optax.contrib.schedule_free_adamw(
        rate, WARMUP_STEPS, b2=B2, weight_decay=weight_decay
    )


def make_optax_muon(task: Task, rate: float, weight_decay: float) -> Transformation:
    schedule = add_warmup(rate, optax.constant_schedule(1.0))
    momenta = dict.fromkeys(("beta", "adam_b1"), WRAPPED_MUON_MOMENTUM)
    muon = make_muon(task, schedule, weight_decay, **momenta)
    return optax.contrib.schedule_free(muon, schedule)


def make_alias_method(
    name: str, alias: Callable, dtype: str = "float32", **options: object
) -> Method:
    """Returns the method of one of emaopt's schedule-free aliases."""

    def make_tx(task: Task, rate: float, weight_decay: float) -> Transformation:
        is_muon = alias is emaopt.schedule_free_muon
        matrices = {"muon_weight_dimension_numbers": task.select_matrices}
        arguments = options | (matrices if is_muon else {})
        return alias(rate, WARMUP_STEPS, weight_decay=weight_decay, **arguments)

    return Method(name, make_tx, dtype=dtype)


OPTAX_ADAMW = Method("Optax's schedule-free AdamW", make_optax_adamw)
OPTAX_MUON = Method("Optax's schedule-free Muon", make_optax_muon)
ADAMW = make_alias_method("`schedule_free_adamw`", emaopt.schedule_free_adamw)
MUON = make_alias_method("`schedule_free_muon`", emaopt.schedule_free_muon)
ADAMW_8_BYTES, MUON_8_BYTES = (
    make_alias_method(
        f"`{alias.__name__}`, 8 bytes", alias, "bfloat16", state_dtype="8bit"
    )
    for alias in (emaopt.schedule_free_adamw, emaopt.schedule_free_muon)
)
