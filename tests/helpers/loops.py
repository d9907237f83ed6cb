"""Training loops and parameter trajectories that several test files use."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import emaopt


def compute_averages(tx, trajectory, dtype=None):
    """Returns `averaged_params` at θ₁, θ₂, … for the `trajectory` θ₀, θ₁, θ₂, …"""
    trajectory = jax.tree.map(jnp.asarray, trajectory)

    def update_average(state, consecutive_params):
        params, next_params = consecutive_params
        _, state = tx.update(params, state, params)
        arguments = {"dtype": dtype, "differentiable": True}
        return state, emaopt.averaged_params(state, next_params, **arguments)

    initial_params, params_before, params_after = (
        jax.tree.map(lambda x, index=index: x[index], trajectory)
        for index in (0, slice(-1), slice(1, None))
    )
    initial_state = tx.init(initial_params)
    return lax.scan(update_average, initial_state, (params_before, params_after))[1]


def average_constant_params(tx, first, then, steps):
    """Returns the float32 average at step `steps` for θ₀ = `first`, θₖ = `then`."""
    _, state = tx.update(first, tx.init(first), first)
    state = lax.fori_loop(1, steps, lambda _, s: tx.update(then, s, then)[1], state)
    return emaopt.averaged_params(state, then, dtype=jnp.float32)


def make_step(tx):
    """Returns a function that calls `tx.update` and applies the updates."""

    def take_step(params, state, gradients, **extra_args):
        updates, state = tx.update(gradients, state, params, **extra_args)
        return optax.apply_updates(params, updates), state

    return take_step


def compute_updates(tx, gradients, params=None):
    """Returns the updates of `tx` for the stacked `gradients`, at constant `params`."""
    gradients = jnp.asarray(gradients)
    params = jnp.zeros_like(gradients[0]) if params is None else params

    def compute_update(state, gradient):
        update, state = tx.update(gradient, state, params)
        return state, update

    return lax.scan(compute_update, tx.init(params), gradients)[1]


def make_ramp(steps):
    """Returns the trajectory θₖ = k for k = 0, …, `steps`."""
    return np.arange(steps + 1, dtype=np.float32)


def make_random_walk(steps, size=8):
    """Returns a seeded float32 trajectory of shape `(steps + 1, size)`, near 1."""
    noise = np.random.default_rng(0).normal(size=(steps + 1, size))
    return (1 + 0.01 * noise.cumsum(axis=0)).astype(np.float32)


def make_random_tree(seed):
    rng = np.random.default_rng(seed)
    return {
        "kernel": jnp.asarray(rng.normal(size=(3, 2)), jnp.float32),
        "bias": jnp.asarray(rng.normal(size=2), jnp.float32),
    }


def compute_tree_mean(trees):
    """Returns the elementwise mean of `trees`, in float64."""
    return jax.tree.map(lambda *xs: np.mean(np.array(xs, np.float64), axis=0), *trees)


def count_temporary_copies(tx):
    """Returns a donated step's temporary memory on a CPU, in copies of the params."""
    with jax.default_device(jax.devices("cpu")[0]):
        params = [jnp.ones((256, 256)) for _ in range(4)]
        take_step = jax.jit(make_step(tx), donate_argnums=(0, 1))
        compiled = take_step.lower(params, tx.init(params), params).compile()
    return compiled.memory_analysis().temp_size_in_bytes / (4 * params[0].nbytes)
