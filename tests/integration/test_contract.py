"""Every transformation works under JAX's transforms, Optax's wrappers and a restore.

A factory, `make_tx`, takes `(learning_rate, decay)` and returns a transformation.
A reader, `read_result`, takes `(state, params)` and returns the value to compare.
"""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from loops import make_random_tree, make_step
from round_trips import round_trip_flax, round_trip_orbax

import emaopt


def make_switch(learning_rate, decay):
    chain = optax.chain(emaopt.adam(learning_rate), emaopt.ema(decay))
    return emaopt.switch_to_average(chain, period=3)


def chain_after_sgd(make_tx_from_decay):
    """Returns a factory that chains SGD and then `make_tx_from_decay(decay)`."""
    return lambda learning_rate, decay: optax.chain(
        optax.sgd(learning_rate), make_tx_from_decay(decay)
    )


def chain_before_sgd(make_tx_from_decay):
    """Returns a factory that chains `make_tx_from_decay(decay)` and then SGD."""
    return lambda learning_rate, decay: optax.chain(
        make_tx_from_decay(decay), optax.sgd(learning_rate)
    )


def make_alias_factory(optimizer, decay_name, **options):
    """Returns a factory that passes `decay` to `optimizer` as `decay_name`."""
    return lambda learning_rate, decay: optimizer(
        learning_rate, **{decay_name: decay}, **options
    )


def wrap_with_bfloat16_params(make_tx):
    """Wraps a factory to pass bfloat16 params, which enables stochastic rounding."""

    def cast_to_bfloat16(tree):
        return jax.tree.map(
            lambda x: lax.reduce_precision(x, 8, 7).astype(jnp.bfloat16), tree
        )

    def make_wrapped_tx(learning_rate, decay):
        tx = make_tx(learning_rate, decay)
        return optax.GradientTransformation(
            lambda params: tx.init(cast_to_bfloat16(params)),
            lambda updates, state, params: tx.update(
                updates, state, cast_to_bfloat16(params)
            ),
        )

    return make_wrapped_tx


def read_average(state, params):
    return emaopt.averaged_params(state, params, differentiable=True)


def read_norms(state, _):
    return emaopt.gradient_norms(state)


def read_tracker(state, _):
    return jax.tree.map(jnp.copy, optax.tree.get(state, "wide_track").tracked_average)


def read_params(_, params):
    return params


AVERAGES = {
    "ema": chain_after_sgd(emaopt.ema),
    "ema_every": chain_after_sgd(functools.partial(emaopt.ema, every=3, start=1)),
    "ema_schedule": chain_after_sgd(
        lambda decay: emaopt.ema(lambda n: decay * (n + 1) / (n + 2))
    ),
    "polyak": chain_after_sgd(lambda _: emaopt.polyak()),
    "swa": chain_after_sgd(lambda _: emaopt.swa(period=2)),
    "power_ema": chain_after_sgd(lambda decay: emaopt.power_ema(decay / 4)),
    "weighted": chain_after_sgd(
        lambda decay: emaopt.average(emaopt.profiles.weighted(lambda k: k**decay))
    ),
    "switch": make_switch,
    "schedule_free": lambda learning_rate, decay: emaopt.schedule_free(
        optax.sgd(learning_rate), interpolation=decay
    ),
    "schedule_free_adamw": make_alias_factory(
        emaopt.schedule_free_adamw, "b1", warmup_steps=3, weight_decay=0.1
    ),
    "schedule_free_muon": make_alias_factory(emaopt.schedule_free_muon, "momentum"),
}
OPTIMIZERS = {
    "sgd": make_alias_factory(emaopt.sgd, "momentum"),
    "momentum": make_alias_factory(
        emaopt.momentum, "decay", nesterov=True, debias=True
    ),
    "rmsprop": make_alias_factory(emaopt.rmsprop, "decay"),
    "rmsprop_centered": make_alias_factory(
        emaopt.rmsprop, "decay", centered=True, momentum=0.5
    ),
    "adam": make_alias_factory(emaopt.adam, "b1"),
    "adamw": make_alias_factory(emaopt.adamw, "b2", nesterov=True),
    "scale_by_momentum": chain_before_sgd(emaopt.scale_by_momentum),
    "scale_by_rms": chain_before_sgd(emaopt.scale_by_rms),
    "scale_by_adam": chain_before_sgd(emaopt.scale_by_adam),
    "rounding_on_float32": lambda learning_rate, decay: emaopt.stochastic_rounding(
        emaopt.adam(learning_rate, decay)
    ),
}
# Each value is a pair of a factory and a reader.
CASES = {
    **{name: (make_tx, read_average) for name, make_tx in AVERAGES.items()},
    **{name: (make_tx, read_params) for name, make_tx in OPTIMIZERS.items()},
    "gradient_norms": (chain_before_sgd(emaopt.track_gradient_norms), read_norms),
    "track": (chain_after_sgd(lambda _: emaopt.posthoc.track(every=2)), read_tracker),
}
# Finite differences do not apply to the stochastically rounded cases below.
DIFFERENTIABLE_CASES = dict(CASES)
STOCHASTICALLY_ROUNDED = {
    "8bit": make_alias_factory(emaopt.adamw, "b1", state_dtype="8bit"),
    "8bit_on_bfloat16": wrap_with_bfloat16_params(
        make_alias_factory(emaopt.adam, "b2", state_dtype="8bit")
    ),
    "sgd_on_bfloat16": wrap_with_bfloat16_params(
        lambda learning_rate, decay: emaopt.sgd(learning_rate)
    ),
    "rounding": wrap_with_bfloat16_params(
        lambda learning_rate, decay: emaopt.stochastic_rounding(
            optax.sgd(learning_rate, decay)
        )
    ),
    "rounding_8bit": wrap_with_bfloat16_params(
        lambda learning_rate, decay: emaopt.stochastic_rounding(
            optax.chain(
                emaopt.adam(learning_rate, decay, state_dtype="8bit"), optax.clip(0.05)
            )
        )
    ),
}
CASES |= {
    name: (make_tx, read_params) for name, make_tx in STOCHASTICALLY_ROUNDED.items()
}
CASES["schedule_free_8bit"] = (
    wrap_with_bfloat16_params(
        make_alias_factory(emaopt.schedule_free_adamw, "b1", state_dtype="8bit")
    ),
    read_average,
)
BFLOAT16_STATE_CHAIN = optax.chain(
    emaopt.adam(0.1, state_dtype="bfloat16"), emaopt.ema(0.8, state_dtype="bfloat16")
)
TRANSFORMATIONS = {name: make_tx(0.1, 0.8) for name, (make_tx, _) in CASES.items()}
TRANSFORMATIONS["bfloat16_state"] = BFLOAT16_STATE_CHAIN
TARGETS = [make_random_tree(seed) for seed in range(1, 9)]

parametrize_cases = pytest.mark.parametrize(
    ("make_tx", "read_result"), CASES.values(), ids=CASES
)
parametrize_transformations = pytest.mark.parametrize(
    "tx", TRANSFORMATIONS.values(), ids=TRANSFORMATIONS
)
assert_close = functools.partial(chex.assert_trees_all_close, rtol=1e-5, atol=1e-6)


def make_descent_step(tx):
    """Returns a step on `(params, state)` for the loss ½‖params − target‖²."""

    def take_step(carry, target):
        params, state = carry
        return make_step(tx)(params, state, optax.tree.sub(params, target))

    return take_step


def init_carry(tx):
    params = make_random_tree(0)
    return params, tx.init(params)


def run_scan(tx, read_result, targets=TARGETS):
    """Takes one step for each of `targets` in `lax.scan`, and reads the result."""
    stacked_targets = jax.tree.map(lambda *xs: jnp.stack(xs), *targets)
    take_step = make_descent_step(tx)
    (params, state), _ = lax.scan(
        lambda carry, target: (take_step(carry, target), None),
        init_carry(tx),
        stacked_targets,
    )
    return read_result(state, params)


def clear_hashes(carry):
    """Zeroes a tracker's hashes, which depend on the last bits of the params."""
    if optax.tree.get(carry, "path_hash") is None:
        return carry
    return optax.tree.set(carry, path_hash=0, block_hashes=0)


@parametrize_cases
def test_eager_jit_and_scan_agree(make_tx, read_result):
    tx = make_tx(0.1, 0.8)
    eager = functools.reduce(make_descent_step(tx), TARGETS, init_carry(tx))
    jitted = functools.reduce(jax.jit(make_descent_step(tx)), TARGETS, init_carry(tx))
    eager_params, eager_state = clear_hashes(eager)
    jitted_params, jitted_state = clear_hashes(jitted)

    assert_close((jitted_params, jitted_state), (eager_params, eager_state))
    expected = read_result(eager_state, eager_params)
    assert_close(jax.jit(read_result)(jitted_state, jitted_params), expected)
    assert_close(run_scan(tx, read_result), expected)


@parametrize_cases
def test_vmap_over_hyperparameters_matches_separate_runs(make_tx, read_result):
    learning_rates, decays = [0.1, 0.3], [0.8, 0.5]

    def run_training(learning_rate, decay):
        tx = make_tx(learning_rate, decay)
        return run_scan(tx, lambda state, params: (state, params))

    run_sweep = jax.jit(jax.vmap(run_training))
    states, params = run_sweep(jnp.array(learning_rates), jnp.array(decays))

    separate_results = [
        run_scan(make_tx(learning_rate, decay), read_result)
        for learning_rate, decay in zip(learning_rates, decays, strict=True)
    ]
    expected = jax.tree.map(lambda *xs: jnp.stack(xs), *separate_results)
    assert_close(jax.vmap(read_result)(states, params), expected)
    assert_close(read_result(states, params), expected)


@pytest.mark.parametrize(
    ("make_tx", "read_result"), DIFFERENTIABLE_CASES.values(), ids=DIFFERENTIABLE_CASES
)
@pytest.mark.usefixtures("x64")
def test_gradients_match_finite_differences(make_tx, read_result):
    def compute_objective(x):
        learning_rate, decay, shift = x
        tx = make_tx(learning_rate, decay)
        params = jnp.array([0.5, -1.0]) + shift
        (params, state), _ = lax.scan(
            lambda carry, target: (make_descent_step(tx)(carry, target), None),
            (params, tx.init(params)),
            jnp.sin(jnp.arange(16.0)).reshape(8, 2),
        )
        return jnp.sum(read_result(state, params) ** 2)

    x = jnp.array([0.1, 0.8, 0.0])
    evaluate = jax.jit(jax.value_and_grad(compute_objective))

    _, gradient = evaluate(x)

    perturbations = 1e-6 * jnp.eye(3)
    expected = [(evaluate(x + h)[0] - evaluate(x - h)[0]) / 2e-6 for h in perturbations]
    np.testing.assert_allclose(gradient, expected, rtol=1e-6, atol=1e-8)


@parametrize_cases
def test_donated_steps_match_scan_and_keep_earlier_results_valid(make_tx, read_result):
    tx = make_tx(0.1, 0.8)
    take_step = jax.jit(make_descent_step(tx), donate_argnums=0)
    first_params, first_state = take_step(init_carry(tx), TARGETS[0])
    first_result = read_result(first_state, jax.tree.map(jnp.copy, first_params))

    params, state = functools.reduce(
        take_step, TARGETS[1:], (first_params, first_state)
    )

    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(first_params))
    assert_close(first_result, run_scan(tx, read_result, TARGETS[:1]))
    assert_close(read_result(state, params), run_scan(tx, read_result))


@parametrize_cases
def test_inject_hyperparams_does_not_change_the_result(make_tx, read_result):
    injected = optax.inject_hyperparams(make_tx)(learning_rate=0.1, decay=0.8)
    actual = run_scan(injected, read_result)
    assert_close(actual, run_scan(make_tx(0.1, 0.8), read_result))


@parametrize_cases
def test_multi_steps_on_repeated_gradients_matches_single_steps(make_tx, read_result):
    tx = make_tx(0.1, 0.8)
    repeated_targets = [target for target in TARGETS for _ in range(2)]
    actual = run_scan(optax.MultiSteps(tx, 2), read_result, repeated_targets)
    assert_close(actual, run_scan(tx, read_result))


@parametrize_transformations
@pytest.mark.parametrize("use_x64", [False, True], ids=["x32", "x64"])
def test_update_traces_once_and_preserves_shapes_and_dtypes(tx, use_x64, request):
    if use_x64:
        request.getfixturevalue("x64")
    params = {"weak": 1.0, "bf16": jnp.ones(2, jnp.bfloat16), "f32": jnp.float32(1)}
    traces = []

    @jax.jit
    def update_state(state):
        traces.append(state)
        return tx.update(params, state, params)[1]

    initial_state = tx.init(params)
    final_state = update_state(update_state(update_state(initial_state)))
    assert len(traces) == 1
    chex.assert_trees_all_equal_shapes_and_dtypes(initial_state, final_state)


@parametrize_transformations
def test_training_resumes_bit_for_bit(tx, tmp_path):
    take_step = jax.jit(make_descent_step(tx))
    checkpoint = functools.reduce(take_step, TARGETS[:5], init_carry(tx))
    expected = functools.reduce(take_step, TARGETS[5:], checkpoint)
    for save_and_restore in (round_trip_orbax, round_trip_flax):
        restored = save_and_restore(checkpoint, init_carry(tx), tmp_path)
        resumed = functools.reduce(take_step, TARGETS[5:], restored)
        chex.assert_trees_all_equal(resumed, expected)


def test_every_state_class_is_exported():
    def iterate_tuple_classes(node):
        if isinstance(node, tuple):
            yield type(node)
            for child in node:
                yield from iterate_tuple_classes(child)

    states = tuple(tx.init(0.0) for tx in TRANSFORMATIONS.values())
    state_classes = {
        cls
        for cls in iterate_tuple_classes(states)
        if cls.__module__.startswith("emaopt")
    }
    state_classes.add(type(emaopt.running_average(0.9)))
    modules = emaopt, emaopt.posthoc
    exported = {
        name: getattr(module, name) for module in modules for name in module.__all__
    }
    assert len(state_classes) == 16
    assert all(issubclass(cls, exported[cls.__name__]) for cls in state_classes)
