"""Adam with `state_dtype="8bit"` matches Adam with float32 state."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from jax import lax
from layers import SingleParamModel
from loops import compute_updates, make_step
from round_trips import round_trip_orbax

import emaopt

SIZE = 2_048
adam_8bit = functools.partial(emaopt.adam, state_dtype="8bit")


def generate_noise(n, size=SIZE):
    return jax.random.normal(jax.random.fold_in(jax.random.key(0), n), (size,))


def run_optimizer(tx, compute_gradient, step_count):
    """Returns the sum of the updates, and the state with float32 moments."""
    params, step = jnp.zeros(SIZE), make_step(tx)
    params, state = lax.fori_loop(
        0,
        step_count,
        lambda n, carry: step(*carry, compute_gradient(n)),
        (params, tx.init(params)),
    )
    float32_state = emaopt.carry_over(state, emaopt.adam(1.0).init(params))
    return np.float64(params), float32_state[0]


@pytest.mark.parametrize("is_noisy", [True, False])
def test_second_moment_tracks_a_decrease_in_gradient_scale(is_noisy):
    is_reduced = jnp.arange(SIZE) % 2 == 0

    def compute_gradient(n):
        scale = jnp.where(is_reduced & (n >= 2_000), 0.3, 1)
        return scale * (generate_noise(n) if is_noisy else 1 + generate_noise(0) / 10)

    _, actual = run_optimizer(adam_8bit(1.0), compute_gradient, 10_000)
    _, expected = run_optimizer(emaopt.adam(1.0), compute_gradient, 10_000)
    for mask in (is_reduced, ~is_reduced):
        assert abs(actual.nu[mask].mean() / expected.nu[mask].mean() - 1) < 0.1


SCALES = jnp.repeat(10.0 ** jnp.arange(-10, 5, 2), SIZE // 8)
GRADIENT_SEQUENCES = {
    "from 1e-10 to 1e4": (lambda n: SCALES * (1 + generate_noise(n)), 2_000),
    "once in 1,000 steps": (
        lambda n: (n % 1_000 == 7) * (3 + generate_noise(n)),
        5_000,
    ),
    "zero at first": (lambda n: (n >= 3_000) * (3 + generate_noise(n)), 3_050),
    "the first steps": (lambda n: 3 + generate_noise(n), 5),
    "mostly noise": (lambda n: 0.05 + generate_noise(n), 4_000),
}


@pytest.mark.parametrize(
    ("compute_gradient", "step_count"),
    GRADIENT_SEQUENCES.values(),
    ids=GRADIENT_SEQUENCES,
)
@pytest.mark.parametrize(
    "arguments",
    [{}, {"b2": 0.95}, {"b2": 0.9999}, {"nesterov": True, "b1": 0.5}, {"eps_root": 4}],
    ids=str,
)
def test_displacement_matches_float32_state(compute_gradient, step_count, arguments):
    actual, _ = run_optimizer(adam_8bit(1.0, **arguments), compute_gradient, step_count)
    expected, _ = run_optimizer(
        emaopt.adam(1.0, **arguments), compute_gradient, step_count
    )
    actual, expected = (x.reshape(8, -1).mean(axis=1) for x in (actual, expected))
    np.testing.assert_allclose(actual, expected, rtol=0.05)


def test_a_scheduled_decay_is_debiased():
    def b2(n):
        return 1 - (n + 2.0) ** -0.8

    updates = compute_updates(adam_8bit(1.0, b2=b2), jnp.full((50, SIZE), 0.3))
    np.testing.assert_allclose(updates.mean(axis=1), -1, rtol=0.02)


@pytest.mark.parametrize("b1", [1.0, 1.5, -0.5])
def test_invalid_scheduled_b1_gives_nan_as_with_float32_state(b1):
    for make_adam in (emaopt.adam, adam_8bit):
        tx = make_adam(1.0, b1=optax.constant_schedule(b1))
        assert jnp.isnan(compute_updates(tx, jnp.ones(3))).all()


def test_scheduled_b1_of_1_after_the_first_update_freezes_the_first_moment():
    tx = adam_8bit(1.0, b1=lambda n: jnp.where(n > 0, 1.0, 0.5))
    updates = compute_updates(tx, jnp.ones((3, SIZE)).at[1:].set(-1))
    np.testing.assert_allclose(updates.mean(axis=1), -1, rtol=0.02)


@pytest.mark.parametrize("eps", [1e-8, 1e-12])
def test_zero_gradient_gives_a_zero_update(eps):
    assert not compute_updates(adam_8bit(1.0, eps=eps), jnp.zeros((100, 8))).any()


def test_sparse_gradients_without_momentum_give_the_displacement_of_optax():
    def compute_gradient(n):
        return jnp.full(SIZE, n % 1_000 == 999, jnp.float32)

    actual, _ = run_optimizer(adam_8bit(1.0, b1=0.0), compute_gradient, 5_000)
    expected, _ = run_optimizer(optax.adam(1.0, b1=0.0), compute_gradient, 5_000)
    assert expected.mean() == pytest.approx(-125.7, abs=0.05)
    assert actual.mean() == pytest.approx(expected.mean(), rel=0.03)


@pytest.mark.parametrize(
    "arguments",
    [
        {"b1": 0.2},
        {"b1": 0.2, "nesterov": True},
        {"b1": optax.constant_schedule(0.0)},
        {"b1": 0.5, "b2": 0.9999},
        {"b2": 0.9999},
    ],
    ids=["b1=0.2", "nesterov", "schedule", "b1=0.5", "b2=0.9999"],
)
@pytest.mark.parametrize("duration", [1, 40])
def test_ratio_beyond_the_code_range_preserves_the_displacement(arguments, duration):
    def compute_gradient(n):
        return jnp.full(SIZE, (n >= 9_000) & (n < 9_000 + duration), jnp.float32)

    actual, _ = run_optimizer(adam_8bit(1.0, **arguments), compute_gradient, 9_100)
    expected, _ = run_optimizer(emaopt.adam(1.0, **arguments), compute_gradient, 9_100)
    assert actual.mean() == pytest.approx(expected.mean(), rel=0.05)


@pytest.mark.parametrize("eps", [1e-15, 0.0, np.array([1e-8, 1e-13])], ids=str)
def test_eps_below_the_code_range_is_rejected(eps):
    with pytest.raises(ValueError, match=r"eps .* at least 1e-12, got (1e-1[35]|0)"):
        adam_8bit(1.0, eps=eps)


def test_traced_eps_below_the_code_range_gives_nan():
    updates = jax.vmap(lambda eps: compute_updates(adam_8bit(1.0, eps=eps), [1.0]))(
        jnp.array([1e-15, 1e-12])
    )
    np.testing.assert_array_equal(updates[:, 0], [np.nan, -1])


@pytest.mark.parametrize("gradient", [1e-15, 1e-12])
@pytest.mark.parametrize(
    "arguments", [{"eps": 1e-12}, {"eps": 0.0, "eps_root": 1e-24}], ids=str
)
def test_smallest_eps_gives_the_displacement_of_optax(arguments, gradient):
    def compute_gradient(n):
        return jnp.full(SIZE, gradient)

    actual, _ = run_optimizer(adam_8bit(1.0, **arguments), compute_gradient, 500)
    expected, _ = run_optimizer(optax.adam(1.0, **arguments), compute_gradient, 500)
    assert actual.mean() == pytest.approx(expected.mean(), rel=0.05)


@pytest.mark.parametrize("nesterov", [False, True])
def test_gradients_beyond_the_code_range_give_unit_updates(nesterov):
    gradients = jnp.broadcast_to(jnp.array([1e6, -1e20, 3e38])[:, None], (300, 3, SIZE))
    updates = compute_updates(adam_8bit(1.0, nesterov=nesterov), gradients)
    np.testing.assert_allclose(updates[50:].mean((0, 2)), [-1, 1, -1], rtol=0.02)


@pytest.mark.parametrize("value", [jnp.nan, jnp.inf, -jnp.inf])
def test_non_finite_gradient_propagates_as_in_optax(value):
    gradients = jnp.ones((3, 2)).at[1, 0].set(value)
    actual = compute_updates(adam_8bit(1.0), gradients)
    expected = compute_updates(optax.adam(1.0), gradients)
    np.testing.assert_array_equal(jnp.isnan(actual), jnp.isnan(expected))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float32])
def test_scale_by_adam_keeps_the_gradient_dtype_and_skips_other_leaves(dtype):
    tx = emaopt.scale_by_adam(state_dtype="8bit")
    params = {
        "w": np.ones(3, dtype),
        "frozen": jnp.ones(2),
        "f": len,
        "none": np.ones(0),
    }
    state = tx.init(params)
    updates, new_state = tx.update(params | {"frozen": None, "f": None}, state)
    assert (updates["w"].dtype, updates["frozen"]) == (dtype, None)
    assert updates["w"].tolist() == [1, 1, 1]
    assert new_state.moments["frozen"] is state.moments["frozen"]
    assert new_state.moments["w"].dtype == jnp.uint16


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: adam_8bit(0.1).init({"z": jnp.ones(2, "complex64")}),
            "complex leaf 'z'",
        ),
        (lambda: adam_8bit(0.1, mu_dtype="bfloat16"), "mu_dtype must be None"),
        (lambda: emaopt.rmsprop(0.1, state_dtype="8bit"), "only for Adam"),
        (lambda: emaopt.ema(0.9, state_dtype="8bit"), "only for Adam"),
        (lambda: emaopt.adam(0.1, state_dtype="int8"), '"8bit"'),
        (
            lambda: jax.grad(lambda g: compute_updates(adam_8bit(0.1), g).sum())(
                jnp.ones(2)
            ),
            "no derivative",
        ),
    ],
)
def test_unsupported_use_of_8_bit_state_raises(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize(("every", "limit"), [(None, 6.1), (1, 8.1), (8, 8.1)])
@pytest.mark.cpu_only
def test_peak_bytes_per_param_stay_within_the_limit(every, limit):
    tx = emaopt.adamw(1e-3, state_dtype="8bit")
    if every:
        tx = optax.chain(tx, emaopt.ema(0.99, every=every, state_dtype="bfloat16"))
    with jax.default_device(jax.devices("cpu")[0]):
        params = [jnp.ones((256, 256), jnp.bfloat16) for _ in range(4)]
        step = jax.jit(make_step(tx), donate_argnums=(0, 1))
        memory = step.lower(params, tx.init(params), params).compile().memory_analysis()
    peak = memory.argument_size_in_bytes + memory.output_size_in_bytes
    peak += memory.temp_size_in_bytes - memory.alias_size_in_bytes
    assert peak / optax.tree.size(params) <= limit


@jax.jit
def compute_noisy_gradient(params, n):
    return jnp.logspace(-3, 2, SIZE) * (params - 1 + generate_noise(n))


def train(tx, params, state, start, stop):
    """Runs the steps from `start` to `stop` on a noisy quadratic."""

    def run_step(n, carry):
        return make_step(tx)(*carry, compute_noisy_gradient(carry[0], n))

    return lax.fori_loop(start, stop, run_step, (params, state))


@pytest.mark.parametrize("make_adam", [emaopt.adam, optax.adam])
@pytest.mark.parametrize("start", [0, 12, 200])
def test_carry_over_round_trip_preserves_the_loss_curve(make_adam, start):
    def compute_loss(params):
        return float(jnp.mean((params - 1) ** 2))

    float32_tx, zeros = make_adam(3e-3), jnp.zeros(SIZE)
    params, state = expected = train(
        float32_tx, zeros, float32_tx.init(zeros), 0, start
    )
    for tx in (adam_8bit(3e-3), float32_tx):
        restored = serialization.msgpack_restore(serialization.to_bytes(state))
        state = emaopt.carry_over(restored, tx.init(params))
        for _ in range(3):
            losses_before = compute_loss(params), compute_loss(expected[0])
            params, state = train(tx, params, state, start, start + 4)
            expected = train(float32_tx, *expected, start, start + 4)
            start += 4
            losses_after = compute_loss(params), compute_loss(expected[0])
            decrease, expected_decrease = np.subtract(losses_before, losses_after)
            assert decrease == pytest.approx(expected_decrease, rel=0.02)
        assert state[0].count == start


def test_carry_over_of_moments_beyond_the_code_range_preserves_the_update():
    gradients = jnp.repeat(jnp.array([1e8, 1e30]), SIZE).reshape(2, -1)
    old, new = emaopt.adam(1.0), adam_8bit(1.0)
    _, state = old.update(gradients, old.init(gradients))
    updates, _ = new.update(gradients, emaopt.carry_over(state, new.init(gradients)))
    assert updates[0].mean() == pytest.approx(-1, rel=0.02)
    assert jnp.isfinite(updates).all()


@pytest.mark.parametrize("old_dtype", [None, "bfloat16", "8bit"])
def test_carry_over_pads_the_moments_of_a_grown_nnx_model(old_dtype):
    def make_optimizer(row_count, state_dtype):
        model = SingleParamModel(jnp.ones(row_count))
        tx = emaopt.adam(0.1, state_dtype=state_dtype)
        return model, nnx.Optimizer(model, tx, wrt=nnx.Param)

    model, old = make_optimizer(2, old_dtype)
    old.update(model, nnx.state(model))
    packed = emaopt.carry_over(old, make_optimizer(3, "8bit")[1])
    unpacked = emaopt.carry_over(packed, make_optimizer(3, None)[1])
    mu = unpacked.opt_state[0].mu["w"][...]
    np.testing.assert_allclose(mu, [0.1, 0.1, 0], rtol=0.15)


def test_8_byte_recipe_resumes_bit_for_bit(tmp_path):
    tx = optax.chain(adam_8bit(3e-3), emaopt.ema(0.9, state_dtype="bfloat16"))
    params = jnp.zeros(SIZE, jnp.bfloat16)
    initial = params, tx.init(params)
    restored = round_trip_orbax(train(tx, *initial, 0, 7), initial, tmp_path)
    resumed = train(tx, *restored, 7, 20)
    chex.assert_trees_all_equal(resumed, train(tx, *initial, 0, 20))
