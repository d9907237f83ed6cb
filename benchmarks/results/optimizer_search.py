"""Trains, tunes and evaluates optimizers on a task, in the same way for all of them."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

import emaopt

TUNING_SEED, WEIGHT_DECAYS = 0, (0.1, 0.0, 0.03, 0.3)

type Transformation = optax.GradientTransformation
# (learning rate, weight decay)
type Hyperparams = tuple[float, float]


@dataclasses.dataclass(frozen=True)
class Task:
    """A model and its data.

    Attributes:
        name: Its label.
        init_params: Returns the initial params for a seed.
        make_batches: Returns the training batches for a seed and a number of steps.
        compute_loss: The training loss of the params on a batch.
        evaluate_params: Returns the loss of the params on "validation" or "test".
        select_matrices: The `muon_weight_dimension_numbers`.
    """

    name: str
    init_params: Callable[[int], optax.Params]
    make_batches: Callable[[int, int], Any]
    compute_loss: Callable[[optax.Params, Any], jax.Array]
    evaluate_params: Callable[[optax.Params, str], float]
    select_matrices: Callable[[optax.Params], Any]


class Method(NamedTuple):
    """An optimizer, which `make_tx(task, rate, weight_decay)` builds."""

    name: str
    make_tx: Callable[[Task, float, float], Transformation]
    get_eval_params: Callable = emaopt.averaged_params
    dtype: str = "float32"


def make_clipped_tx(
    task: Task, method: Method, hyperparams: Hyperparams
) -> Transformation:
    tx = method.make_tx(task, *hyperparams)
    return optax.chain(optax.clip_by_global_norm(1.0), tx)


def init_carry(
    task: Task, method: Method, hyperparams: Hyperparams, seed: int
) -> tuple:
    params = optax.tree.cast(task.init_params(seed), method.dtype)
    return params, make_clipped_tx(task, method, hyperparams).init(params)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=3)
def train_step(
    task: Task, method: Method, hyperparams: Hyperparams, carry: tuple, batch: Any
) -> tuple:
    (params, state), tx = carry, make_clipped_tx(task, method, hyperparams)
    gradients = jax.grad(task.compute_loss)(params, batch)
    updates, state = tx.update(gradients, state, params)
    return optax.apply_updates(params, updates), state


def train_model(
    task: Task,
    method: Method,
    hyperparams: Hyperparams,
    seed: int,
    eval_steps: Sequence[int],
) -> Iterator[tuple]:
    """Yields (state of `method`'s optimizer, params) at each of `eval_steps`."""
    carry = init_carry(task, method, hyperparams, seed)
    for step, batch in enumerate(task.make_batches(seed, eval_steps[-1]), 1):
        params, (_, state) = carry = train_step(task, method, hyperparams, carry, batch)
        if step in eval_steps:
            yield state, params


@functools.cache
def compute_losses(
    task: Task,
    method: Method,
    hyperparams: Hyperparams,
    eval_steps: tuple[int, ...],
    seed: int = TUNING_SEED,
    split: str = "validation",
) -> np.ndarray:
    """Returns one run's loss on `split` at each of `eval_steps`."""
    results = train_model(task, method, hyperparams, seed, eval_steps)
    losses = [task.evaluate_params(method.get_eval_params(*x), split) for x in results]
    return np.nan_to_num(losses, nan=np.inf)


def tune_rate(
    task: Task, method: Method, start: Hyperparams, eval_steps: tuple[int, ...]
) -> Hyperparams:
    """Doubles or halves the rate in `start` until both neighbours are worse.

    The objective is the validation loss, averaged over `eval_steps`.
    """
    rate, weight_decay = start

    def run_trial(rate: float) -> float:
        return compute_losses(task, method, (rate, weight_decay), eval_steps).mean()

    for factor in (2, 0.5):
        while run_trial(rate * factor) < run_trial(rate):
            rate *= factor
    return rate, weight_decay


def tune_hyperparams(
    task: Task, method: Method, initial_rate: float, eval_steps: tuple[int, ...]
) -> Hyperparams:
    """Tunes the rate, and then selects the best of `WEIGHT_DECAYS`."""
    rate, _ = tune_rate(task, method, (initial_rate, WEIGHT_DECAYS[0]), eval_steps)
    return min(
        ((rate, weight_decay) for weight_decay in WEIGHT_DECAYS),
        key=lambda trial: compute_losses(task, method, trial, eval_steps).mean(),
    )
