"""Training works with Linen, NNX and Equinox models, and `import emaopt` is lazy."""

import subprocess
import sys

import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from loops import compute_tree_mean

import emaopt

pytestmark = pytest.mark.slow

INPUTS = jnp.sin(jnp.arange(24.0)).reshape(8, 3)
CHAIN = optax.chain(emaopt.track_gradient_norms(), emaopt.adamw(0.1), emaopt.polyak())
parametrize_optimizers = pytest.mark.parametrize(
    "tx", [CHAIN, emaopt.switch_to_average(CHAIN, 5)], ids=["chain", "switch"]
)


def assert_is_mean(averaged, history):
    assert jax.tree.structure(averaged) == jax.tree.structure(history[-1])
    chex.assert_trees_all_close(averaged, compute_tree_mean(history), atol=1e-6)


@parametrize_optimizers
def test_linen_train_state_averages_partitioned_params(tx):
    kernel_init = nn.with_partitioning(nn.initializers.lecun_normal(), ("in", "out"))
    model = nn.Dense(2, kernel_init=kernel_init)
    params = model.init(jax.random.key(0), INPUTS)
    state = TrainState.create(apply_fn=model.apply, params=params, tx=tx)
    history = []

    @jax.jit
    def take_step(state):
        compute_gradients = jax.grad(lambda p: jnp.sum(model.apply(p, INPUTS) ** 2))
        return state.apply_gradients(grads=compute_gradients(state.params))

    for _ in range(4):
        state = take_step(state)
        history.append(state.params)
    averaged = emaopt.averaged_params(state.opt_state, state.params)
    assert averaged["params"]["kernel"].names == ("in", "out")
    assert_is_mean(averaged, history)


@parametrize_optimizers
def test_nnx_optimizer_averages_a_model_with_dropout(tx):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(3, 4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    history = []

    @nnx.jit
    def take_step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda m: jnp.sum(m(INPUTS) ** 2))(model))

    for _ in range(4):
        take_step(model, optimizer)
        history.append(jax.tree.map(jnp.copy, nnx.state(model, nnx.Param)))
    averaged = emaopt.averaged_params(optimizer.opt_state, history[-1])
    assert_is_mean(averaged, history)
    norms = jax.tree.leaves(emaopt.gradient_norms(optimizer.opt_state))
    assert [norm > 0 for norm in norms] == [True, True]


@parametrize_optimizers
def test_equinox_model_is_averaged_and_keeps_its_activation(tx):
    model = eqx.nn.MLP(3, 2, 4, 1, key=jax.random.key(0))
    state = tx.init(eqx.filter(model, eqx.is_array))
    history = []

    @eqx.filter_jit
    def take_step(model, state):
        gradients = eqx.filter_grad(lambda m: jnp.sum(jax.vmap(m)(INPUTS) ** 2))(model)
        updates, state = tx.update(gradients, state, model)
        return eqx.apply_updates(model, updates), state

    for _ in range(4):
        model, state = take_step(model, state)
        history.append(eqx.filter(model, eqx.is_array))
    averaged = emaopt.averaged_params(state, model)
    assert averaged.activation is model.activation
    assert_is_mean(eqx.filter(averaged, eqx.is_array), history)


def test_running_average_of_nnx_model_averages_statistics_and_copies_rng_state():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    average = emaopt.running_average(emaopt.profiles.polyak())
    state = average.init(nnx.state(model))
    means = []
    for shift in range(3):
        model(INPUTS + shift)
        means.append(model.layers[0].mean[...])
        state = average.update(state, nnx.state(model))
    averaged_model = nnx.merge(nnx.graphdef(model), average.read(state))
    assert_is_mean(averaged_model.layers[0].mean[...], means)
    chex.assert_trees_all_equal(
        averaged_model.layers[1](INPUTS), model.layers[1](INPUTS)
    )


def test_import_loads_no_framework_and_starts_no_backend():
    script = """
import sys, jax, emaopt
assert not {"flax", "orbax", "matplotlib"} & set(sys.modules)
emaopt.power_ema(), emaopt.adam(1e-3)
jax.config.update("jax_num_cpu_devices", 3)  # raises once a backend has started
print(jax.device_count("cpu"))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "3\n"


def test_lazy_submodules_are_listed_and_other_names_are_not_found():
    script = "import emaopt; print(*dir(emaopt)); print(hasattr(emaopt, 'tensorflow'))"
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    *names, has_unknown_name = output.split()
    assert {"adam", "linen", "nnx", "plot", "posthoc"} <= set(names)
    assert has_unknown_name == "False"
