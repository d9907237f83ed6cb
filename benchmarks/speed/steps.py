"""One optimizer step on fixed gradients, through Optax, Linen, NNX and PyTorch."""

import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from flax.training import train_state

DECAY = 0.999
ON_GPU = jax.default_backend() == "gpu"

type Tree = dict[str, jax.Array]
type Transformation = optax.GradientTransformation
# Updates an average outside the optimizer: (params, average, step count) -> average.
type AverageUpdate = Callable[[Tree, Tree, jax.Array], Tree]


def update_incrementally(
    params: Tree, average: Tree, count: jax.Array, every: int = 1
) -> Tree:
    return optax.incremental_update(params, average, 1 - DECAY**every)


def update_periodically(params: Tree, average: Tree, count: jax.Array) -> Tree:
    return optax.periodic_update(
        update_incrementally(params, average, count, 8), average, count, 8
    )


def update_conditionally(params: Tree, average: Tree, count: jax.Array) -> Tree:
    return jax.lax.cond(
        count % 8 == 0,
        lambda: update_incrementally(params, average, count, 8),
        lambda: average,
    )


def copy_tree(tree: Tree) -> Tree:
    return jax.tree.map(jnp.copy, tree)


class OptaxStep:
    """A compiled step of `tx`, then of `update_average` if any, with donated buffers.

    Each call runs one step. The first call allocates the params and the state.
    """

    def __init__(
        self, tx: Transformation, update_average: AverageUpdate | None, gradients: Tree
    ) -> None:
        def run_step(carry: tuple, gradients: Tree) -> tuple:
            state, average, count = carry
            params, state = self.apply_gradients(tx, state, gradients)
            average = update_average and update_average(params, average, count)
            return state, average, count + 1

        def create_carry() -> tuple:
            average = update_average and copy_tree(gradients)
            return self.create_state(tx, copy_tree(gradients)), average, jnp.int32(0)

        self.create_carry, self.carry, self.gradients = create_carry, None, gradients
        abstract_carry = jax.eval_shape(create_carry)
        start_time = time.perf_counter()
        lowered = jax.jit(run_step, donate_argnums=0).lower(abstract_carry, gradients)
        self.compiled = lowered.compile()
        self.compile_seconds = time.perf_counter() - start_time

    def __call__(self) -> object:
        self.carry = self.compiled(self.carry or self.create_carry(), self.gradients)
        return self.carry

    def create_state(self, tx: Transformation, params: Tree) -> Any:
        """Returns the training state, which holds `params` and the state of `tx`."""
        return params, tx.init(params)

    def apply_gradients(
        self, tx: Transformation, state: Any, gradients: Tree
    ) -> tuple[Tree, Any]:
        """Returns the updated params and the updated training `state`."""
        params, opt_state = state
        updates, opt_state = tx.update(gradients, opt_state, params)
        params = optax.apply_updates(params, updates)
        return params, (params, opt_state)

    def get_peak_bytes_per_param(self) -> float:
        """Returns the compiled step's peak memory, including params and gradients."""
        memory = self.compiled.memory_analysis()
        peak_bytes = memory.argument_size_in_bytes + memory.output_size_in_bytes
        peak_bytes += memory.temp_size_in_bytes - memory.alias_size_in_bytes
        return peak_bytes / optax.tree.size(self.gradients)


class TrainStateStep(OptaxStep):
    """An `OptaxStep` whose training state is Flax's `TrainState`."""

    def create_state(self, tx: Transformation, params: Tree) -> Any:
        state = train_state.TrainState.create(apply_fn=None, params=params, tx=tx)
        return state.replace(step=jnp.int32(0))

    def apply_gradients(
        self, tx: Transformation, state: Any, gradients: Tree
    ) -> tuple[Tree, Any]:
        state = state.apply_gradients(grads=gradients)
        return state.params, state


def make_nnx_step(
    tx: Transformation, with_ema: bool, gradients: Tree
) -> Callable[[], object]:
    """Returns a step of `nnx.Optimizer`, followed by one of `nnx.EMA` if `with_ema`."""

    def make_model(tree: Tree) -> nnx.Module:
        return nnx.Dict(jax.tree.map(nnx.Param, copy_tree(tree)))

    @nnx.jit(donate_argnums=(0, 1, 2))
    def run_step(
        model: Any, optimizer: Any, ema: Any, gradients: nnx.State
    ) -> jax.Array:
        optimizer.update(model, gradients)
        if ema is not None:
            ema.update(model)
        return optimizer.step[...]

    model, gradient_state = make_model(gradients), nnx.state(make_model(gradients))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    ema = nnx.EMA(make_model(gradients), DECAY) if with_ema else None
    return lambda: run_step(model, optimizer, ema, gradient_state)


def make_torch_step(
    make_optimizer: Callable, with_ema: bool, gradients: Tree
) -> Callable[[], object]:
    """Returns a PyTorch optimizer step, followed by an EMA update if `with_ema`."""
    import torch  # optional for `make test-accelerator`

    device = "cuda" if ON_GPU else "cpu"
    params = [torch.tensor(np.asarray(x), device=device) for x in gradients.values()]
    for param in params:
        param.grad = param.clone()
    averages = [param.clone() for param in params if with_ema]
    optimizer = make_optimizer(params)

    # `jax.block_until_ready` calls this method on any object that has it.
    result = SimpleNamespace(block_until_ready=torch.cuda.synchronize)

    def run_step() -> object:
        optimizer.step()
        if with_ema:
            torch._foreach_lerp_(averages, params, 1 - DECAY)
        return result if ON_GPU else None

    return run_step
