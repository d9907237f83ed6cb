"""`track_gradient_norms` and `gradient_norms`."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from loops import count_temporary_copies
from numpy.testing import assert_allclose

import emaopt

MESH = Mesh(np.array(jax.devices("cpu")[:2]), "model")
TRACKED_ADAM = optax.chain(emaopt.track_gradient_norms(), emaopt.adam(0.1))


def compute_smoothed_norms(*gradients):
    """Tracks `gradients` with decay 0.9, and asserts that they pass through."""
    tx = emaopt.track_gradient_norms(0.9)
    state = tx.init(gradients[0])
    for gradient in gradients:
        updates, state = tx.update(gradient, state)
        assert updates is gradient
    return emaopt.gradient_norms(state)


def test_norm_is_the_debiased_ema_of_each_leafs_rms():
    first = {"w": jnp.array([[10.0, -10.0]]), "b": jnp.array([3.0, 4.0])}
    second = first | {"w": 2 * first["w"]}

    norms = compute_smoothed_norms(first, second)

    assert_allclose([norms["w"], norms["b"]], [2.9 / 0.19, 12.5**0.5], rtol=1e-6)


@pytest.mark.parametrize(
    ("magnitude", "dtype"),
    [(1e-30, "float32"), (1e30, "float32"), (0, "float32"), (2**15, "float16")],
)
def test_norm_neither_underflows_nor_overflows(magnitude, dtype):
    norm = compute_smoothed_norms(jnp.full(100, magnitude, dtype))

    assert_allclose(norm, magnitude, rtol=1e-6)


def test_non_finite_norm_is_reported_until_the_next_finite_gradient():
    finite, infinite = jnp.ones(2), jnp.array([1, np.inf])

    assert compute_smoothed_norms(finite, infinite) == np.inf
    assert compute_smoothed_norms(finite, infinite, finite) == 1


def test_norms_of_integer_empty_and_complex_leaves():
    tree = {"n": jnp.arange(2), "empty": jnp.zeros(0), "z": jnp.array([3 + 4j])}

    assert compute_smoothed_norms(tree) == {"n": None, "empty": 0, "z": 5}


@pytest.mark.parametrize("tracker_count", [0, 2])
def test_state_without_exactly_one_tracker_raises(tracker_count):
    tx = optax.chain(optax.sgd(1.0), *[emaopt.track_gradient_norms()] * tracker_count)

    with pytest.raises(ValueError, match=f"exactly one .* got {tracker_count}"):
        emaopt.gradient_norms(tx.init(1.0))


@pytest.mark.cpu_only
def test_donated_step_needs_no_full_size_temporary():
    assert count_temporary_copies(TRACKED_ADAM) < 0.25


def test_decay_argument_sets_the_ema_decay():
    tx = emaopt.track_gradient_norms(0.5)

    _, state = tx.update(1.0, tx.init(0.0))
    _, state = tx.update(4.0, state)

    assert_allclose(emaopt.gradient_norms(state), 3, rtol=1e-6)


@pytest.mark.cpu_only
def test_norms_of_partitioned_nnx_params_can_be_sharded():
    init = nnx.with_partitioning(nnx.initializers.ones, (None, "model"))
    with jax.set_mesh(MESH):
        model = nnx.Linear(2, 4, use_bias=False, kernel_init=init, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, TRACKED_ADAM, wrt=nnx.Param)
        state = nnx.state(optimizer)
        jax.device_put(state, nnx.get_named_sharding(state, MESH))
        optimizer.update(model, nnx.grad(lambda m: 3 * m.kernel[...].sum())(model))

    assert jax.tree.leaves(emaopt.gradient_norms(optimizer.opt_state)) == [3]


@pytest.mark.cpu_only
def test_norms_of_partitioned_linen_params_can_be_sharded():
    params = {"w": nn.Partitioned(jnp.full((2, 4), 3.0), (None, "model"))}
    shardings = nn.get_sharding(jax.eval_shape(TRACKED_ADAM.init, params), MESH)
    state = jax.jit(TRACKED_ADAM.init, out_shardings=shardings)(params)

    _, state = jax.jit(TRACKED_ADAM.update)(params, state)

    assert nn.unbox(emaopt.gradient_norms(state)) == {"w": 3}


@pytest.mark.cpu_only
def test_tree_map_params_gives_valid_shardings_for_the_norms():
    params = {"w": jnp.full((2, 4), 3.0)}
    shardings = optax.tree_map_params(
        TRACKED_ADAM,
        lambda _, sharding: sharding,
        jax.eval_shape(TRACKED_ADAM.init, params),
        {"w": NamedSharding(MESH, PartitionSpec(None, "model"))},
        transform_non_params=lambda _: NamedSharding(MESH, PartitionSpec()),
    )
    state = jax.jit(TRACKED_ADAM.init, out_shardings=shardings)(params)

    _, state = jax.jit(TRACKED_ADAM.update)(params, state)

    assert emaopt.gradient_norms(state) == {"w": 3}
