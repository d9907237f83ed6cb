"""Results on 8 virtual devices equal the results on one device."""

import functools
import re

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from layers import sample_normal
from loops import make_step

import emaopt

pytestmark = pytest.mark.slow

DEVICES = np.array(jax.devices("cpu"))
SPECS = {"kernel": P("x", "y"), "bias": P("y"), "gain": P()}
PARAMS = {
    "kernel": sample_normal(0, 8, 4),
    "bias": sample_normal(1, 4),
    "gain": sample_normal(2, 3),
}
BFLOAT16_STATE = {"state_dtype": "bfloat16"}
TRANSFORMATIONS = {
    "adamw": optax.chain(emaopt.adamw(0.1), emaopt.ema(0.9)),
    "rmsprop": optax.chain(
        emaopt.rmsprop(0.1, centered=True, momentum=0.5, initial_scale=1.0),
        emaopt.power_ema(every=2),
    ),
    "bfloat16_state": optax.chain(
        emaopt.adam(0.1, **BFLOAT16_STATE), emaopt.polyak(**BFLOAT16_STATE)
    ),
    "8bit": optax.chain(emaopt.adamw(0.1, state_dtype="8bit"), emaopt.ema(0.9)),
    "schedule_free": emaopt.schedule_free_adamw(0.1, warmup_steps=2),
    "switch": emaopt.switch_to_average(
        optax.chain(emaopt.momentum(0.1), emaopt.swa(period=2), emaopt.posthoc.track()),
        3,
    ),
}
COLLECTIVE_PATTERN = re.compile("all-(reduce|gather|to-all)|collective-|reduce-scatter")

parametrize_transformations = pytest.mark.parametrize(
    "tx", TRANSFORMATIONS.values(), ids=TRANSFORMATIONS
)


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def mesh(request):
    return Mesh(DEVICES.reshape(4, 2), ("x", "y"), axis_types=(request.param,) * 2)


def shard_tree(tree, mesh, specs):
    return jax.device_put(tree, jax.tree.map(lambda s: NamedSharding(mesh, s), specs))


def assert_close(actual, expected):
    chex.assert_trees_all_close(
        *jax.device_get((actual, expected)), rtol=1e-5, atol=1e-5
    )


def assert_equal(actual, expected):
    chex.assert_trees_all_equal(*jax.device_get((actual, expected)))


def assert_sharded_like(tree, params):
    """Asserts that each array in `tree` is sharded like the param of the same shape.

    The tracker's log must be replicated instead.
    """
    sharding_by_shape = {x.shape: x.sharding for x in jax.tree.leaves(params)}
    for path, leaf in jax.tree.leaves_with_path(tree):
        if "track_log" in jax.tree_util.keystr(path):
            assert leaf.sharding.is_fully_replicated
        elif leaf.ndim:
            expected = sharding_by_shape[leaf.shape]
            assert leaf.sharding.is_equivalent_to(expected, leaf.ndim)


def make_descent_step(tx):
    """Returns a step on `params` and `state` whose gradient is `sin(params)`."""
    return lambda params, state: make_step(tx)(
        params, state, jax.tree.map(jnp.sin, params)
    )


def train_and_average(tx, params):
    """Returns the averaged params after 7 steps of `tx` from `params`."""

    def take_step(carry, _):
        return make_descent_step(tx)(*carry), None

    (params, state), _ = jax.lax.scan(take_step, (params, tx.init(params)), length=7)
    return emaopt.averaged_params(state, params)


@parametrize_transformations
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_state_is_sharded_like_params_and_step_has_no_collective(tx, mesh, wrap):
    params = shard_tree(PARAMS, mesh, SPECS)
    state = wrap(tx.init)(params)
    assert_sharded_like(state, params)

    take_step = jax.jit(make_descent_step(tx))
    hlo_text = take_step.lower(params, state).compile().as_text()
    if optax.tree.get(state, "TrackerLog") is None:
        assert not COLLECTIVE_PATTERN.search(hlo_text)
    new_params = params
    for _ in range(7):
        new_params, state = take_step(new_params, state)
    actual = wrap(emaopt.averaged_params)(state, new_params)
    assert_sharded_like((new_params, state, actual), params)
    assert_close(actual, train_and_average(tx, PARAMS))


def test_bfloat16_state_is_bitwise_independent_of_sharding(mesh):
    tx = optax.chain(
        emaopt.adam(0.1, **BFLOAT16_STATE), emaopt.polyak(**BFLOAT16_STATE)
    )

    @jax.jit
    def compute_final_state(params):
        def update_state(index, state):
            scaled = optax.tree.scale(index + 1.0, params)
            return tx.update(scaled, state, scaled)[1]

        return jax.lax.fori_loop(0, 20, update_state, tx.init(params))

    actual = compute_final_state(shard_tree(PARAMS, mesh, SPECS))
    assert_equal(actual, compute_final_state(PARAMS))


@pytest.mark.parametrize(
    "tx",
    [
        emaopt.adamw(1e-3, state_dtype="8bit"),
        emaopt.sgd(1e-3),
        emaopt.stochastic_rounding(optax.sgd(1e-3, momentum=0.5)),
        emaopt.schedule_free_adamw(3e-3, state_dtype="8bit"),
    ],
    ids=["8bit", "sgd", "rounding", "schedule_free"],
)
def test_bfloat16_params_are_bitwise_independent_of_sharding(tx, mesh):
    unsharded = optax.tree.cast(
        PARAMS | {"kernel": sample_normal(0, 64, 64)}, jnp.bfloat16
    )
    sharded = shard_tree(unsharded, mesh, SPECS)
    take_step = jax.jit(make_step(tx))
    hlo_text = take_step.lower(sharded, tx.init(sharded), sharded).compile().as_text()
    assert not COLLECTIVE_PATTERN.search(hlo_text)

    def run_training(initial_params):
        params, state = initial_params, tx.init(initial_params)
        for _ in range(30):
            params, state = take_step(params, state, initial_params)
        return params, state

    params, state = run_training(sharded)

    assert_sharded_like((params, state), sharded)
    assert (params["kernel"] != sharded["kernel"]).mean() > 0.9
    assert_equal((params, state), run_training(unsharded))


@pytest.mark.parametrize("name", ["bfloat16_state", "8bit"])
def test_low_precision_state_under_shard_map_and_pmap_matches_each_block(name, mesh):
    tx, kernel = TRANSFORMATIONS[name], PARAMS["kernel"]
    compute_average = functools.partial(train_and_average, tx)

    mapped = jax.shard_map(
        compute_average, mesh=mesh, in_specs=P("x"), out_specs=P("x")
    )
    actual = jax.jit(mapped)(shard_tree(kernel, mesh, P("x")))
    expected_blocks = jax.vmap(compute_average)(kernel.reshape(4, 2, 4))
    assert_close(actual, expected_blocks.reshape(8, 4))

    replicas = jax.pmap(lambda _: compute_average(kernel), backend="cpu")(jnp.arange(8))
    assert_close(replicas, np.stack([compute_average(kernel)] * 8))


@pytest.mark.parametrize("name", ["adamw", "rmsprop", "switch", "schedule_free"])
def test_average_under_shard_map_and_pmap_matches_one_device(name, mesh):
    compute_average = functools.partial(train_and_average, TRANSFORMATIONS[name])
    expected = compute_average(PARAMS)
    mapped = jax.shard_map(
        compute_average, mesh=mesh, in_specs=(SPECS,), out_specs=SPECS
    )
    assert_close(jax.jit(mapped)(shard_tree(PARAMS, mesh, SPECS)), expected)
    rows = jax.pmap(compute_average, backend="cpu")(PARAMS["kernel"])
    assert_close(rows, expected["kernel"])


@pytest.mark.parametrize("state_dtype", [None, "8bit"])
def test_muon_on_sharded_matrices_matches_one_device(mesh, state_dtype):
    tx = emaopt.schedule_free_muon(0.1, state_dtype=state_dtype)
    params = shard_tree(PARAMS, mesh, SPECS)
    with jax.set_mesh(mesh):
        actual = jax.jit(functools.partial(train_and_average, tx))(params)
    assert_sharded_like(actual, params)
    assert_close(actual, train_and_average(tx, PARAMS))


def test_carry_over_to_8_bits_and_back_keeps_the_sharding(mesh):
    def convert_to_8_bits_and_back(params):
        adam, adam_8_bit = emaopt.adam(0.1), emaopt.adam(0.1, state_dtype="8bit")
        _, source_state = adam.update(params, adam.init(params))
        packed_state = emaopt.carry_over(source_state, adam_8_bit.init(params))
        return packed_state, emaopt.carry_over(packed_state, adam.init(params))

    params = shard_tree(PARAMS, mesh, SPECS)
    states = convert_to_8_bits_and_back(params)
    assert_sharded_like(states, params)
    assert_equal(states, convert_to_8_bits_and_back(PARAMS))


def test_running_average_and_gradient_norms_keep_the_sharding(mesh):
    average, tracker = emaopt.running_average(0.9), emaopt.track_gradient_norms()

    def compute_outputs(params):
        state = average.update(average.init(params), params)
        _, norm_state = tracker.update(params, tracker.init(params))
        return state, emaopt.gradient_norms(norm_state)

    params = shard_tree(PARAMS, mesh, SPECS)
    actual = jax.jit(compute_outputs)(params)
    assert_sharded_like(actual, params)
    assert_close(actual, compute_outputs(PARAMS))


def test_post_hoc_average_and_merge_keep_the_sharding(mesh, tmp_path):
    def record_and_average(initial_params, directory):
        tx = TRANSFORMATIONS["switch"]
        take_step = jax.jit(make_descent_step(tx))
        params, state = initial_params, tx.init(initial_params)
        with emaopt.posthoc.Recorder(directory, dtype="float16") as recorder:
            for _ in range(3):
                params, state = take_step(*take_step(params, state))
                recorder.save(state, params)
        run = emaopt.posthoc.load(directory)
        return run.average(emaopt.profiles.polyak(), like=initial_params)

    params = shard_tree(PARAMS, mesh, SPECS)
    actual = record_and_average(params, tmp_path / "sharded")
    assert_sharded_like(actual, params)
    assert_close(actual, record_and_average(PARAMS, tmp_path / "unsharded"))
    assert_sharded_like(emaopt.posthoc.merge([params, actual]), params)


X, MASK = 3 + sample_normal(3, 16, 5, 4), sample_normal(4, 16, 5, 1) > -1
parametrize_data_specs = pytest.mark.parametrize(
    "spec", [P(("x", "y")), P("x", None, "y")]
)


@parametrize_data_specs
@pytest.mark.parametrize("masked", [False, True])
def test_batch_norm_on_sharded_data_matches_one_device(make_layer, mesh, spec, masked):
    @jax.jit
    def compute_outputs(x, mask):
        def compute_loss(x, params):
            y, stats = make_layer(4)(x, None, params, mask=mask if masked else None)
            return jnp.sin(y).mean(), (y, stats)

        params = {"scale": jnp.ones(4), "bias": jnp.ones(4)}
        return jax.grad(compute_loss, (0, 1), has_aux=True)(x, params)

    expected = compute_outputs(X, MASK)
    with jax.set_mesh(mesh):
        actual = compute_outputs(*shard_tree((X, MASK), mesh, (spec, P(spec[0]))))
    assert_close(actual, expected)


@parametrize_data_specs
def test_moments_of_sharded_data_match_one_device(mesh, spec):
    def compute_outputs(x):
        moments = emaopt.Moments.of(x, (0, 1)).merge(emaopt.Moments.of(2 * x, (0, 1)))
        return moments, moments.standardize(x)

    sharded, expected = shard_tree(X, mesh, spec), compute_outputs(X)
    assert_close(compute_outputs(sharded), expected)
    assert_close(jax.jit(compute_outputs)(sharded), expected)


def test_moments_merge_across_devices_under_shard_map_and_pmap():
    def compute_pooled_variance(x):
        device_moments = jax.lax.all_gather(emaopt.Moments.of(x, (0, 1)), "x")
        total = jax.tree.map(lambda leaf: leaf[0], device_moments)
        for i in range(1, 8):
            total = total.merge(jax.tree.map(lambda leaf, i=i: leaf[i], device_moments))
        return total.variance

    expected = np.tile(X.var((0, 1)), (8, 1))
    pmapped = jax.pmap(compute_pooled_variance, "x", backend="cpu")
    assert_close(pmapped(X.reshape(8, 2, 5, 4)), expected)
    mapped = jax.shard_map(
        compute_pooled_variance,
        mesh=Mesh(DEVICES, "x"),
        in_specs=P("x"),
        out_specs=P("x"),
    )
    assert_close(jax.jit(mapped)(X), expected.ravel())


EXPECTED_STATS = {
    "mean": jnp.concatenate([X, 2 * X]).mean((0, 1)),
    "var": jnp.concatenate([X, 2 * X]).var((0, 1)),
}


def make_forward_function(model):
    return lambda variables, x: model.apply(variables, x, mutable=["batch_stats"])


@parametrize_data_specs
def test_recalibrate_pools_statistics_of_sharded_data(mesh, spec):
    batches = [shard_tree(x, mesh, spec) for x in (X, 2 * X)]
    model = nn.BatchNorm(False)
    variables = model.init(jax.random.key(0), X)
    actual = emaopt.linen.recalibrate(make_forward_function(model), variables, batches)
    assert_close(actual["batch_stats"], EXPECTED_STATS)

    layer = nnx.BatchNorm(4, rngs=nnx.Rngs(0))
    emaopt.nnx.recalibrate(layer, batches)
    assert_close({"mean": layer.mean[...], "var": layer.var[...]}, EXPECTED_STATS)


@pytest.mark.filterwarnings("ignore:The .*function .* includes a pmap")
def test_recalibrate_pools_statistics_under_shard_map_and_pmap():
    model = nn.BatchNorm(False, axis_name="x")
    variables = model.init(jax.random.key(0), X)
    specs = {"in_specs": (P(), P("x")), "out_specs": (P("x"), P())}
    mapped = jax.shard_map(
        make_forward_function(model), mesh=Mesh(DEVICES, "x"), **specs
    )
    actual = emaopt.linen.recalibrate(mapped, variables, [X, 2 * X])
    assert_close(actual["batch_stats"], EXPECTED_STATS)

    def run_forward(variables, x):
        pmapped = jax.pmap(make_forward_function(model), "x", in_axes=(None, 0))
        return jax.tree.map(lambda leaf: leaf[0], pmapped(variables, x))

    batches = [x.reshape(8, 2, 5, 4) for x in (X, 2 * X)]
    actual = emaopt.linen.recalibrate(run_forward, variables, batches)
    assert_close(actual["batch_stats"], EXPECTED_STATS)

    layer = nnx.BatchNorm(4, axis_name="x", rngs=nnx.Rngs(0))
    mapped = nnx.shard_map(
        lambda m, x: m(x),
        mesh=Mesh(DEVICES, "x"),
        in_specs=(P(), P("x")),
        out_specs=P("x"),
    )
    emaopt.nnx.recalibrate(layer, [X, 2 * X], mapped)
    assert_close({"mean": layer.mean[...], "var": layer.var[...]}, EXPECTED_STATS)
