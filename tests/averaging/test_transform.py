"""The `average` transformation: its timing, its inputs and its state."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from loops import compute_averages, count_temporary_copies, make_ramp, make_random_tree
from numpy.testing import assert_allclose, assert_array_equal

import emaopt


@pytest.mark.parametrize("init", ["debias", "initial_params", "first_update"])
def test_average_ignores_the_params_passed_to_init(init):
    tx, loaded = emaopt.ema(0.999, init=init), jnp.full(2, 7.0)
    state = tx.init(jnp.zeros(2))
    for _ in range(3):
        assert_array_equal(emaopt.averaged_params(state, loaded), loaded)
        _, state = tx.update(jnp.zeros(2), state, loaded)


def test_average_equals_the_current_params_before_start():
    assert compute_averages(emaopt.ema(0.999, start=1000), make_ramp(100))[-1] == 100


@pytest.mark.parametrize("every", [1, 20, 100])
def test_every_preserves_the_window_length(every):
    """Each step's weight goes to the next update, `(every - 1) / 2` steps later."""
    steps = np.arange(2_001)
    weights = np.diff((steps / 2_000) ** 7.937204, prepend=0)  # sigma_rel = 0.1
    averages = compute_averages(emaopt.power_ema(0.1, every=every), make_ramp(2_000))
    lag = 2_000 - averages[-1]
    assert_allclose(lag, 2_000 - weights @ (np.ceil(steps / every) * every), atol=0.01)


def test_every_does_not_delay_the_first_sample():
    is_first_step = make_ramp(300) == 1
    tx = emaopt.ema(0.999, init="first_update", every=100)
    averages = compute_averages(tx, is_first_step.astype(np.float32))
    assert_allclose(averages[-1], 0.999**299, rtol=1e-5)


def test_every_updates_the_stored_average_on_one_step_in_k():
    tx = emaopt.ema(0.9, start=2, every=4)
    state, updated_steps = tx.init(0.0), []
    for k in range(16):
        _, new_state = tx.update(0.0, state, float(k))
        if new_state.lagged_average != state.lagged_average:
            updated_steps.append(k)
        state = new_state
    assert updated_steps == [3, 6, 10, 14]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_non_float_leaves_and_all_updates_pass_through(wrap):
    def make_params(k):
        return {
            "int": jnp.int32(2**24 + k),
            "bool": jnp.bool_(k % 2),
            "key": jax.random.key(k),
            "old_key": jax.random.PRNGKey(k),
            "none": None,
            "empty": jnp.zeros((0, 3)),
            "python_int": k,
            "python_float": 0.5,
            "numpy": np.full(2, k, np.float64),
            "list": [float(k), jnp.float16(k)],
        }

    tx = emaopt.polyak()
    updates = jax.tree.map(lambda _: jnp.float32(-0.0), make_params(0))
    updates["int"] = np.zeros((), jax.dtypes.float0)
    state = tx.init(make_params(0))
    for k in range(3):
        new_updates, state = wrap(tx.update)(updates, state, make_params(k))
    assert new_updates["int"].dtype == jax.dtypes.float0
    assert np.signbit(new_updates["numpy"])

    result = wrap(emaopt.averaged_params)(state, make_params(3))
    expected = make_params(3) | {"numpy": np.full(2, 2.0), "list": [2, 2]}
    assert result.pop("key") == expected.pop("key")
    jax.tree.map(assert_array_equal, result, expected)
    assert result["int"].dtype == jnp.int32
    assert result["list"][1].dtype == jnp.float16


@pytest.mark.parametrize(
    ("dtype", "state_dtype", "stored"),
    [
        ("float16", None, "float32"),
        ("bfloat16", None, "float32"),
        ("float64", None, "float64"),
        ("complex128", None, "complex128"),
        ("complex64", "bfloat16", "complex64"),
        ("float32", jnp.bfloat16, "bfloat16"),
        ("float32", "float64", "float64"),
    ],
)
@pytest.mark.usefixtures("x64")
def test_stored_dtype_follows_the_params_and_state_dtype(dtype, state_dtype, stored):
    tx, params = emaopt.ema(0.9, state_dtype=state_dtype), jnp.ones(2, dtype)
    _, state = tx.update(params, tx.init(params), params)
    assert state.lagged_average.dtype == stored
    assert emaopt.averaged_params(state, params).dtype == dtype


@pytest.mark.parametrize(
    "tx",
    [
        emaopt.ema(0.9, every=4),
        emaopt.ema(emaopt.schedules.ema_warmup(0.9), every=4),
        emaopt.power_ema(every=4),
        emaopt.polyak(every=4),
        emaopt.swa(period=4),
    ],
)
def test_average_keeps_updating_after_the_counter_saturates(tx):
    step = jax.jit(tx.update)
    state = tx.init(0.0)
    for _ in range(8):
        _, state = step(0.0, state, 0.0)
    state = optax.tree.set(state, step=jnp.int32(2**31 - 3), pending_weight=0.0)
    stored = []
    for _ in range(24):
        _, state = step(0.0, state, 1.0)
        stored.append(float(state.lagged_average))
    assert state.average_clock.step == 2**31 - 1
    assert (np.diff([0, *stored[4::4], 1]) > 0).all()


def test_tree_get_and_tree_map_params_support_the_state():
    tx, params = optax.chain(optax.adam(0.1), emaopt.ema(0.9)), make_random_tree(0)
    _, state = tx.update(params, tx.init(params), params)
    assert optax.tree.get(state, "count") == 1
    marked = optax.tree_map_params(tx, lambda _: "param", state)
    assert jax.tree.leaves(marked).count("param") == 3 * len(params)


@pytest.mark.parametrize("every", [1, 8])
@pytest.mark.cpu_only
def test_a_donated_step_needs_no_full_size_temporary(every):
    tx = optax.chain(emaopt.adam(0.1), emaopt.ema(0.9, every=every))
    assert count_temporary_copies(tx) < 0.25


def test_the_accelerator_path_gives_the_same_average(monkeypatch):
    trajectory = np.array([0, 1, np.nan, 3, 4, 8, 2], np.float32)
    expected = compute_averages(emaopt.ema(0.9, start=1), trajectory)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda cpu, default: default())
    with jax.disable_jit():
        result = compute_averages(emaopt.ema(0.9, start=1), trajectory)
    assert_allclose(result, expected, rtol=1e-6)


class TestInjectHyperparams:
    @pytest.mark.parametrize(
        ("factory", "arguments"),
        [
            (emaopt.ema, {"decay": 0.9, "every": 3, "start": 2}),
            (emaopt.swa, {"period": 3, "start": 2}),
            (emaopt.power_ema, {"sigma_rel": 0.2, "every": 2}),
            (emaopt.polyak, {"every": 2, "state_dtype": "float32"}),
        ],
    )
    def test_counts_may_be_tracers(self, factory, arguments):
        injected = optax.inject_hyperparams(factory)(**arguments)
        expected = compute_averages(factory(**arguments), make_ramp(20))
        assert_allclose(compute_averages(injected, make_ramp(20)), expected, rtol=1e-5)

    @pytest.mark.parametrize(
        ("factory", "arguments"),
        [(emaopt.ema, {"decay": 0.999}), (emaopt.adam, {"learning_rate": 0.1})],
    )
    def test_bfloat16_hyperparameters_raise(self, factory, arguments):
        params = jnp.ones(2, jnp.bfloat16)
        with pytest.raises(TypeError, match="hyperparam_dtype"):
            optax.inject_hyperparams(factory)(**arguments).init(params)
        tx = optax.inject_hyperparams(factory, hyperparam_dtype="float32")(**arguments)
        chex.assert_tree_all_finite(jax.jit(tx.update)(params, tx.init(params), params))

    def test_dtype_class_called_as_a_schedule_raises(self):
        tx = optax.inject_hyperparams(emaopt.ema)(0.9, state_dtype=jnp.bfloat16)
        with pytest.raises(TypeError, match=r'state_dtype="bfloat16".*static_args'):
            tx.init(jnp.ones(2))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"every": 0}, ValueError, r"every .* \[1, .* got 0"),
        ({"every": None}, TypeError, "every .* got None"),
        ({"state_dtype": "int8"}, ValueError, "state_dtype .*bfloat16.* got 'int8'.$"),
        ({"state_dtype": "float16"}, ValueError, "state_dtype .* got 'float16'"),
        (
            {"state_dtype": "complex64"},
            ValueError,
            "'complex64'. The state of a complex",
        ),
        ({"state_dtype": "small"}, TypeError, "state_dtype .* got 'small'"),
    ],
)
def test_invalid_argument_raises(arguments, error, message):
    with pytest.raises(error, match=message):
        emaopt.ema(0.9, **arguments)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        (None, "params is None"),
        ({"a": {"w": jnp.ones(3)}}, r"leaf 'a/w' has shape \(3,\).* \(2,\)"),
        ({"a": {"w": jnp.ones(1)}}, r"leaf 'a/w' has shape \(1,\)"),
        ({"a": {"v": jnp.ones(2)}}, "no leaf 'a/w'"),
        ({"a": {"w": jnp.ones(2), "b": 1.0}}, "a leaf 'a/b'"),
    ],
)
def test_params_that_mismatch_the_state_raise(params, message):
    tx, valid_params = emaopt.ema(0.9), {"a": {"w": jnp.ones(2)}}
    state = tx.init(valid_params)
    with pytest.raises(ValueError, match=message):
        tx.update(valid_params, state, params)
    with pytest.raises(ValueError, match=message):
        emaopt.averaged_params(state, params)


def test_pending_weight_near_one_does_not_trigger_an_early_update():
    tx = emaopt.ema(0.01, every=10)
    state = tx.init(0.0)
    for k in range(29):
        _, state = tx.update(0.0, state, float(k))
    assert state.fold_index == 3  # θ₁, θ₁₀ and θ₂₀


def test_fold_index_wraps_instead_of_saturating():
    tx = emaopt.polyak()
    _, state = tx.update(0.0, tx.init(0.0), 0.0)
    _, state = tx.update(0.0, state._replace(fold_index=jnp.int32(2**30 - 1)), 0.0)
    assert state.fold_index == 0


@pytest.mark.cpu_only
def test_total_weight_does_not_stall_below_one():
    tx = emaopt.ema(0.99999)
    state = jax.lax.fori_loop(
        0, 10**6, lambda _, s: tx.update(0.0, s, 0.0)[1], tx.init(0.0)
    )
    assert_allclose(state.average_clock.total_weight, 1 - 0.99999**10**6, atol=1e-6)
