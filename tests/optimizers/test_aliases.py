"""The optimizers match Optax's, and handle low precision and invalid arguments."""

import functools
import inspect

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from loops import compute_updates, make_random_tree, make_step
from numpy.testing import assert_allclose

import emaopt

COSINE_SCHEDULE = optax.cosine_decay_schedule(0.01, 1_000)
OPTAX_PARITY_CASES = [
    ("sgd", {}),
    ("sgd", {"momentum": 0.9}),
    ("sgd", {"momentum": 0.0}),
    ("sgd", {"momentum": 1.0}),
    ("sgd", {"momentum": 0.9, "nesterov": True, "learning_rate": COSINE_SCHEDULE}),
    ("rmsprop", {}),
    ("rmsprop", {"eps": 0.1, "eps_in_sqrt": False, "initial_scale": 1.0}),
    ("rmsprop", {"centered": True}),
    ("rmsprop", {"centered": True, "initial_scale": 1.0, "eps_in_sqrt": False}),
    ("rmsprop", {"centered": True, "bias_correction": True, "eps": 0.1}),
    ("rmsprop", {"bias_correction": True, "decay": 0.99}),
    ("rmsprop", {"momentum": 0.9, "nesterov": True, "learning_rate": COSINE_SCHEDULE}),
    ("adam", {}),
    ("adam", {"b1": 0.0, "b2": 0.9, "eps": 0.1, "eps_root": 0.1}),
    ("adam", {"nesterov": True, "learning_rate": COSINE_SCHEDULE}),
    ("adamw", {}),
    ("sgd", {"momentum": -0.5}),
    ("sgd", {"momentum": 0.9, "accumulator_dtype": "float32"}),
    ("adam", {"mu_dtype": jnp.float32}),
    ("adamw", {"weight_decay": 0.5, "mask": {"kernel": True, "bias": False}}),
    ("adamw", {"weight_decay": COSINE_SCHEDULE, "nesterov": True}),
]


def compute_trajectory(tx, dtype=jnp.float32):
    """Returns the params after each of 1,000 steps on a noisy quadratic."""
    params = optax.tree.cast(make_random_tree(0), dtype)

    def step(carry, key):
        noise = optax.tree.random_like(key, params)
        carry = make_step(tx)(*carry, optax.tree.add(carry[0], noise))
        return carry, carry[0]

    keys = jax.random.split(jax.random.key(0), 1_000)
    return jax.lax.scan(step, (params, tx.init(params)), keys)[1]


@pytest.mark.parametrize(("name", "arguments"), OPTAX_PARITY_CASES)
def test_optimizer_matches_optax_over_1_000_steps(name, arguments):
    arguments = {"learning_rate": 0.01} | arguments
    actual = compute_trajectory(getattr(emaopt, name)(**arguments))
    expected = compute_trajectory(getattr(optax, name)(**arguments))
    chex.assert_trees_all_close(actual, expected, rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("name", ["sgd", "rmsprop", "adam"])
def test_complex_params_match_optax(name):
    actual = compute_trajectory(getattr(emaopt, name)(0.01), jnp.complex64)
    expected = compute_trajectory(getattr(optax, name)(0.01), jnp.complex64)
    chex.assert_trees_all_close(actual, expected, rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("debias", [False, True])
def test_momentum_is_optax_ema_of_the_gradient(debias):
    actual = compute_trajectory(emaopt.momentum(0.01, debias=debias))
    expected = compute_trajectory(
        optax.chain(optax.ema(0.9, debias), optax.scale(-0.01))
    )
    chex.assert_trees_all_close(actual, expected, rtol=1e-5, atol=2e-5)


def test_nesterov_momentum_is_sgd_with_a_smaller_rate():
    actual = compute_trajectory(emaopt.momentum(0.1, nesterov=True))
    expected = compute_trajectory(optax.sgd(0.01, 0.9, nesterov=True))
    chex.assert_trees_all_close(actual, expected, rtol=1e-5, atol=2e-5)


def test_debiased_nesterov_momentum_takes_full_steps_from_the_start():
    debiased = emaopt.momentum(1.0, nesterov=True, debias=True)
    assert_allclose(compute_updates(debiased, jnp.ones(5)), -1, rtol=1e-6)


@pytest.mark.parametrize(
    "name", ["sgd", "rmsprop", "adam", "adamw", "scale_by_rms", "scale_by_adam"]
)
def test_signature_starts_with_the_optax_parameters(name):
    def get_parameters(library):
        parameters = inspect.signature(getattr(library, name)).parameters.values()
        return [(p.name, p.default, p.kind) for p in parameters]

    expected = get_parameters(optax)
    assert get_parameters(emaopt)[: len(expected)] == expected


def test_sgd_on_a_linear_unit_is_the_delta_rule():
    inputs, targets = np.array([[1.0, 2.0], [3.0, -1.0], [0.5, 4.0]]), np.arange(3.0)
    weights = jnp.array([0.25, -0.5])
    gradient = jax.grad(lambda w: jnp.sum((targets - inputs @ w) ** 2) / 2)(weights)
    expected = 0.1 * (targets - inputs @ weights) @ inputs
    updates = compute_updates(emaopt.sgd(0.1), [gradient])
    assert_allclose(updates[0], expected, rtol=1e-6)


def test_float16_adam_is_within_one_ulp_for_zero_and_tiny_gradients():
    tx, gradient = emaopt.adam(1e-3), jnp.array([0, 1e-4], jnp.float16)
    params = jnp.zeros_like(gradient)
    update, _ = tx.update(gradient, tx.init(params), params)
    assert update.dtype == jnp.float16
    assert update[0] == 0
    expected = -1e-3 * 1e-4 / (1e-4 + 1e-8)
    assert abs(float(update[1]) - expected) < np.spacing(np.float16(1e-3))


@pytest.mark.parametrize("state_dtype", [None, "bfloat16"])
def test_bfloat16_adam_keeps_its_step_size(state_dtype):
    tx = emaopt.adam(1e-3, state_dtype=state_dtype)
    updates = compute_updates(tx, jnp.ones(5_000, jnp.bfloat16))
    assert updates.dtype == jnp.bfloat16
    assert_allclose(float(updates[-1]), -1e-3, rtol=0.01)


def test_a_float16_momentum_sum_does_not_overflow():
    updates = compute_updates(emaopt.sgd(1e-3, 0.9), jnp.full(200, 30_000, jnp.float16))
    assert updates[-1] == -300


@pytest.mark.parametrize(("eps_in_sqrt", "expected"), [(True, -0.99504), (False, -5)])
def test_eps_in_sqrt_selects_the_rmsprop_denominator(eps_in_sqrt, expected):
    tx = emaopt.rmsprop(1.0, decay=0.99, eps=0.01, eps_in_sqrt=eps_in_sqrt)
    assert_allclose(compute_updates(tx, [0.1]), [expected], rtol=1e-5)


def test_centered_rmsprop_stays_finite_for_a_constant_gradient():
    tx = emaopt.rmsprop(1.0, centered=True, bias_correction=True)
    gradients = jnp.tile(jnp.linspace(0.1, 100, 50), (500, 1))
    updates = compute_updates(tx, gradients)
    assert np.isfinite(updates).all()
    assert (updates < 0).all()


def test_adam_with_decay_schedules_matches_a_float64_loop():
    def b1(n):
        return 0.9 * (n + 1) / (n + 5)

    def b2(n):
        return 1 - 1 / (n + 2)

    gradients = np.random.default_rng(0).normal(size=300).astype(np.float32)
    m = v = m_total = v_total = 0.0
    expected = []
    for n, g in enumerate(gradients.tolist()):
        m, m_total = b1(n) * m + (1 - b1(n)) * g, b1(n) * m_total + 1 - b1(n)
        v, v_total = b2(n) * v + (1 - b2(n)) * g**2, b2(n) * v_total + 1 - b2(n)
        expected.append(-m / m_total / (np.sqrt(v / v_total) + 1e-8))
    updates = compute_updates(emaopt.adam(1.0, b1, b2), gradients)
    assert_allclose(updates, expected, atol=1e-5)


STATEFUL_OPTIMIZERS = {
    "sgd": lambda **kwargs: emaopt.sgd(0.1, 0.9, **kwargs),
    "momentum": lambda **kwargs: emaopt.momentum(0.1, **kwargs),
    "rmsprop": lambda **kwargs: emaopt.rmsprop(
        0.1, centered=True, momentum=0.9, **kwargs
    ),
    "adam": lambda **kwargs: emaopt.adam(0.1, **kwargs),
    "adamw": lambda **kwargs: emaopt.adamw(0.1, **kwargs),
}


@pytest.mark.parametrize("name", STATEFUL_OPTIMIZERS)
def test_bfloat16_state_halves_every_moment(name):
    tx, params = STATEFUL_OPTIMIZERS[name](state_dtype="bfloat16"), jnp.ones(4)
    updates, state = tx.update(params, tx.init(params), params)
    assert {x.dtype.name for x in jax.tree.leaves(state) if x.ndim} == {"bfloat16"}
    assert updates.dtype == jnp.float32
    float32_tx = STATEFUL_OPTIMIZERS[name]()
    expected, _ = float32_tx.update(params, float32_tx.init(params), params)
    assert_allclose(updates, expected, rtol=2**-7)


@pytest.mark.parametrize("name", STATEFUL_OPTIMIZERS)
def test_leaves_without_a_gradient_pass_through(name):
    params = {"w": np.ones(2), "n": jnp.arange(2), "key": jax.random.key(0), "no": None}
    gradients = jax.grad(lambda p: jnp.sum(p["w"]), allow_int=True)(params)
    tx = STATEFUL_OPTIMIZERS[name]()
    updates, _ = jax.jit(tx.update)(gradients, tx.init(params), params)
    assert updates["n"].dtype == updates["key"].dtype == jax.dtypes.float0
    assert updates["no"] is None
    assert (updates["w"] < 0).all()


@pytest.mark.parametrize("name", STATEFUL_OPTIMIZERS)
def test_nan_gradient_propagates_to_the_update(name):
    assert np.isnan(compute_updates(STATEFUL_OPTIMIZERS[name](), [1.0, np.nan])[-1])


def test_saturated_count_does_not_change_the_update():
    tx = emaopt.adam(1.0)
    state = optax.tree.set(tx.update(2.0, tx.init(0.0))[1], count=jnp.int32(2**31 - 2))
    for _ in range(3):
        update, state = tx.update(2.0, state)
    assert optax.tree.get(state, "count") == 2**31 - 1
    assert_allclose(update, -1, rtol=1e-6)


@pytest.mark.parametrize(
    ("make_optimizer", "error", "message"),
    [
        (lambda: emaopt.adam(0.1, b1=1.0), ValueError, r"b1 .* \[0, 1\), got 1.0"),
        (lambda: emaopt.adam(0.1, b2=-1), ValueError, r"b2 .* \[0, 1\), got -1"),
        (lambda: emaopt.adam(0.1, eps=-1), ValueError, r"eps .* \[0, inf\), got -1"),
        (lambda: emaopt.adam("1e-3"), TypeError, "learning_rate .* got '1e-3'"),
        (lambda: emaopt.sgd(np.nan), ValueError, "learning_rate .* got nan"),
        (lambda: emaopt.sgd(0.1, 1.5), ValueError, r"momentum .* \[-1, 1\], got 1.5"),
        (lambda: emaopt.sgd(0.1, state_dtype=int), ValueError, "state_dtype"),
        (lambda: emaopt.adam(0.1, mu_dtype=int), ValueError, "mu_dtype .* 'int64'"),
        (lambda: emaopt.adam(0.1, eps=np.array([1, -1])), ValueError, "eps .* got -1"),
        (lambda: emaopt.momentum(0.1, 2), ValueError, "decay .* got 2"),
        (lambda: emaopt.rmsprop(1, initial_scale=-1), ValueError, "initial_scale"),
        (lambda: emaopt.adamw(1, weight_decay=None), TypeError, "weight_decay"),
    ],
)
def test_invalid_argument_raises(make_optimizer, error, message):
    with pytest.raises(error, match=message):
        make_optimizer()


def test_gradient_with_a_mismatched_shape_raises():
    tx = emaopt.adam(0.1)
    with pytest.raises(ValueError, match=r"updates leaf 'w' has shape \(1,\)"):
        tx.update({"w": jnp.ones(1)}, tx.init({"w": jnp.ones(2)}))


def test_a_momentum_schedule_begins_at_step_zero():
    tx = emaopt.sgd(1.0, momentum=lambda n: n / 4)
    assert compute_updates(tx, jnp.ones(3)).tolist() == [-1, -1.25, -1.625]


@pytest.mark.parametrize("name", ["sgd", "rmsprop", "adam", "adamw"])
@pytest.mark.parametrize("rate", [None, jnp.array([0.1, 0.5]), np.array([0.1, 0.5])])
def test_none_or_array_learning_rate_matches_optax(name, rate):
    arguments = {} if name == "sgd" else {"eps": jnp.array([0.1, 1.0])}
    gradients, params = jnp.sin(jnp.arange(10.0)).reshape(5, 2), jnp.ones(2)
    actual, expected = (
        compute_updates(getattr(library, name)(rate, **arguments), gradients, params)
        for library in (emaopt, optax)
    )
    assert_allclose(actual, expected, rtol=1e-4)


@pytest.mark.parametrize("dtype", ["bfloat16", jnp.float16])
@pytest.mark.parametrize(
    "make_optimizer",
    [
        lambda library, dtype: library.adam(0.1, mu_dtype=dtype),
        lambda library, dtype: library.adamw(0.1, 0.9, 0.999, 1e-8, 0.0, dtype),
        lambda library, dtype: library.sgd(0.1, 0.9, accumulator_dtype=dtype),
    ],
)
def test_moment_dtype_arguments_affect_the_same_moments_as_in_optax(
    make_optimizer, dtype
):
    def get_moment_dtypes(tx):
        return [x.dtype for x in jax.tree.leaves(tx.init(jnp.ones(2))) if x.ndim]

    tx, optax_tx = make_optimizer(emaopt, dtype), make_optimizer(optax, dtype)
    assert get_moment_dtypes(tx) == get_moment_dtypes(optax_tx)
    gradients = 2 + jnp.sin(jnp.arange(10.0)).reshape(5, 2)
    expected = compute_updates(optax_tx, gradients)
    assert_allclose(compute_updates(tx, gradients), expected, rtol=0.02)


def test_mask_function_receives_the_original_param_dtypes():
    def select_bfloat16(tree):
        return jax.tree.map(lambda x: x.dtype == jnp.bfloat16, tree)

    params = [jnp.ones((), jnp.bfloat16), jnp.ones(())]
    tx = emaopt.adamw(1.0, weight_decay=0.5, mask=select_bfloat16)
    updates, _ = tx.update(optax.tree.zeros_like(params), tx.init(params), params)
    assert updates == [-0.5, 0]
    marked = optax.tree_map_params(tx, lambda _: "param", tx.init(params))
    assert marked[0].nu[0] == "param"


@pytest.mark.parametrize("centered", [False, True])
def test_tree_get_selects_the_schedule_count_of_rmsprop_by_state_name(centered):
    tx = emaopt.rmsprop(COSINE_SCHEDULE, centered=centered)
    scale_state, schedule_state, trace_state = tx.init(0.0)
    state = scale_state, schedule_state._replace(count=jnp.int32(7)), trace_state

    _, state = jax.jit(tx.update)(1.0, state)

    with pytest.raises(KeyError, match="multiple values for 'count'"):
        optax.tree.get(state, "count")
    assert optax.tree.get(state, "ScaleByScheduleState").count == 8
    assert optax.tree.get(state, "ScaleByRmsState").count == 1
    assert serialization.to_state_dict(state)["0"]["count"] == 1


@pytest.mark.parametrize("bias_correction", [False, True])
def test_rmsprop_state_is_a_plain_scale_by_rms_state(bias_correction):
    tx = emaopt.scale_by_rms(bias_correction=bias_correction)
    _, state = tx.update(1.0, initial_state := tx.init(0.0))
    assert type(initial_state) is type(state) is emaopt.ScaleByRmsState


@pytest.mark.parametrize("state_dtype", [None, "bfloat16"])
@pytest.mark.parametrize("magnitude", [1e20, -1e30])
@pytest.mark.parametrize(
    "make_optimizer",
    [
        emaopt.adam,
        emaopt.rmsprop,
        functools.partial(emaopt.rmsprop, centered=True),
        functools.partial(emaopt.rmsprop, centered=True, bias_correction=True),
    ],
)
def test_overflowing_squared_gradient_zeroes_the_updates(
    make_optimizer, magnitude, state_dtype
):
    gradients = [1.0, magnitude, 1.0, 1.0]
    updates = compute_updates(make_optimizer(0.1, state_dtype=state_dtype), gradients)
    expected = compute_updates(optax.adam(0.1), gradients)
    assert_allclose(updates[1:], expected[1:])
