"""`emaopt.nnx.recalibrate` and `averaged_model`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from layers import (
    BATCHES,
    assert_pooled_statistics,
    compute_hidden_activations,
    make_column,
)
from numpy.testing import assert_allclose

import emaopt
from emaopt.nnx import averaged_model, recalibrate

# emaopt's layer tracks the unbiased variance, and Flax's the biased one.
parametrize_layer_class = pytest.mark.parametrize(
    ("layer_class", "ddof"),
    [(emaopt.nnx.BatchNorm, 1), (nnx.BatchNorm, 0)],
    ids=["emaopt", "flax"],
)
HIDDEN_BATCHES = [compute_hidden_activations(x) for x in BATCHES]


def create_layer(layer_class, feature_count=4, **arguments):
    return layer_class(feature_count, rngs=nnx.Rngs(0), **arguments)


def get_stats(layer, index=...):
    return {"mean": layer.mean[index], "var": layer.var[index]}


def copy_state(model, *filters):
    return jax.tree.map(jnp.copy, nnx.to_pure_dict(nnx.state(model, *filters)))


@parametrize_layer_class
def test_batches_are_weighted_by_their_sizes(layer_class, ddof):
    layer = create_layer(layer_class, 1)

    recalibrate(layer, [make_column(0, 2), make_column(10, 10, 12, 12)])

    expected = [7.6667, 27.8667 if ddof else 23.2222]
    assert_allclose([layer.mean[0], layer.var[0]], expected, atol=1e-4)


@parametrize_layer_class
def test_each_layer_pools_its_own_input_in_eval_mode(layer_class, ddof):
    first = create_layer(emaopt.nnx.BatchNorm, renorm=True)
    second = create_layer(layer_class)
    model = nnx.Sequential(first, jnp.tanh, nnx.Dropout(0.5, rngs=nnx.Rngs(0)), second)
    model.eval()
    graphdef = nnx.graphdef(model)

    recalibrate(model, BATCHES)

    assert_pooled_statistics(get_stats(first), BATCHES, ddof=1)
    assert_pooled_statistics(get_stats(second), HIDDEN_BATCHES, ddof)
    assert nnx.graphdef(model) == graphdef


@parametrize_layer_class
def test_layer_called_twice_pools_both_inputs(layer_class, ddof):
    layer = create_layer(layer_class)

    recalibrate(nnx.Sequential(layer, jnp.tanh, layer), BATCHES)

    assert_pooled_statistics(get_stats(layer), BATCHES + HIDDEN_BATCHES, ddof)


@parametrize_layer_class
def test_subclass_may_override_call_and_add_a_variable(layer_class, ddof):
    class DoublingNorm(layer_class):
        def __call__(self, x, train=False):
            self.last_input = nnx.Intermediate(x)
            return super().__call__(2 * x, use_running_average=not train)

    layer = create_layer(DoublingNorm)

    recalibrate(layer, BATCHES)

    assert_pooled_statistics(get_stats(layer), [2 * x for x in BATCHES], ddof)
    assert type(layer) is DoublingNorm


@parametrize_layer_class
def test_each_scanned_layer_pools_its_own_input(layer_class, ddof):
    stack = nnx.vmap(lambda _: create_layer(layer_class))(jnp.arange(2))
    apply_block = nnx.remat(lambda layer, x: jnp.tanh(layer(x)))
    forward = nnx.scan(apply_block, in_axes=(0, nnx.Carry), out_axes=nnx.Carry)

    recalibrate(stack, BATCHES, forward)

    assert_pooled_statistics(get_stats(stack, 0), BATCHES, ddof)
    assert_pooled_statistics(get_stats(stack, 1), HIDDEN_BATCHES, ddof)


@parametrize_layer_class
def test_jitted_forward_is_retraced_once_per_batch_shape(layer_class, ddof):
    layer, traced_sizes = create_layer(layer_class), []

    @nnx.jit
    def forward(model, batch):
        traced_sizes.append(len(batch["x"]))
        return model(batch["x"])

    forward(layer, {"x": BATCHES[0]})

    for _ in range(2):
        recalibrate(layer, ({"x": x} for x in BATCHES), forward)

    assert_pooled_statistics(get_stats(layer), BATCHES, ddof)
    assert traced_sizes == [8, 8, 5, 1]


@parametrize_layer_class
@pytest.mark.parametrize("frozen_by", ["attribute", "call"])
def test_layer_in_eval_mode_is_frozen_if_another_is_training(
    layer_class, ddof, frozen_by
):
    first = create_layer(layer_class, use_running_average=frozen_by == "attribute")
    nnx.update(first, {"mean": jnp.full(4, 3.0), "var": jnp.full(4, 4.0)})
    second = create_layer(layer_class)
    model = nnx.Sequential(first, second)
    initial_state = copy_state(first)

    def forward(model, x):
        use_running_average = True if frozen_by == "call" else None
        return model.layers[1](model.layers[0](x, use_running_average))

    # The second layer skips the NaN batch, but must still count as training.
    recalibrate(model, [jnp.full((2, 4), np.nan), *BATCHES], forward)

    chex.assert_trees_all_equal(copy_state(first), initial_state)
    second_inputs = [(x - 3) / np.sqrt(4 + 1e-5) for x in BATCHES]
    assert_pooled_statistics(get_stats(second), second_inputs, ddof)


def test_dropout_stays_active_and_its_rng_state_is_unchanged():
    norm = create_layer(nnx.BatchNorm)
    model = nnx.Sequential(nnx.Dropout(0.5, rngs=nnx.Rngs(0)), norm)
    initial_state = copy_state(model, nnx.Not(nnx.BatchStat))

    recalibrate(model, [jnp.ones((2, 4))] * 1_000)

    # Every feature reaches these values only if each batch has its own dropout mask.
    assert_allclose([norm.mean[...], norm.var[...]], 1, atol=0.1)
    chex.assert_trees_all_equal(
        copy_state(model, nnx.Not(nnx.BatchStat)), initial_state
    )


def test_exception_from_batches_leaves_the_model_unchanged():
    def generate_batches():
        yield BATCHES[0]
        raise OSError("disk")

    layer = create_layer(nnx.BatchNorm)
    initial_state = copy_state(layer)

    with pytest.raises(OSError, match="disk"):
        recalibrate(layer, generate_batches())

    chex.assert_trees_all_equal(copy_state(layer), initial_state)


def test_empty_batches_raise():
    with pytest.raises(ValueError, match="batches is empty"):
        recalibrate(create_layer(nnx.BatchNorm), [])


def test_single_array_as_batches_raises():
    with pytest.raises(TypeError, match=r"one array .*Split it into batches"):
        recalibrate(create_layer(nnx.BatchNorm), np.ones((256, 8, 8, 4)))


def test_model_without_batch_norm_raises():
    with pytest.raises(ValueError, match="no BatchNorm"):
        recalibrate(create_layer(nnx.LayerNorm), BATCHES)


def test_forward_that_does_not_run_the_model_raises():
    with pytest.raises(ValueError, match="runs the model that it receives"):
        recalibrate(create_layer(nnx.BatchNorm), BATCHES, lambda model, x: x)


@pytest.mark.parametrize("wrt", [nnx.Param, nnx.PathContains("kernel")])
def test_averaged_model_has_the_mean_weights_and_its_own_buffers(wrt):
    rngs = nnx.Rngs(0)
    linear, norm = nnx.Linear(4, 4, rngs=rngs), create_layer(emaopt.nnx.BatchNorm)
    model = nnx.Sequential(linear, norm, nnx.Dropout(0.5, rngs=rngs))
    tx = optax.chain(emaopt.adam(0.1), emaopt.polyak())
    optimizer, kernels = nnx.Optimizer(model, tx, wrt=wrt), []

    def compute_loss(model):
        return jnp.sin(model(BATCHES[0])).sum()

    @nnx.jit(donate_argnums=(0, 1))
    def run_step(model, optimizer):
        gradients = nnx.grad(compute_loss, argnums=nnx.DiffState(0, wrt))(model)
        optimizer.update(model, gradients)

    for _ in range(3):
        run_step(model, optimizer)
        kernels.append(np.array(linear.kernel[...]))

    averaged = averaged_model(model, optimizer)

    # A step that donates `model` does not affect `averaged`.
    untrained_state = copy_state(model, nnx.Not(wrt))
    run_step(model, optimizer)
    assert_allclose(averaged.layers[0].kernel[...], np.mean(kernels, 0), atol=1e-6)
    chex.assert_trees_all_equal(copy_state(averaged, nnx.Not(wrt)), untrained_state)

    # Recalibrating `averaged` does not affect `model`.
    model_state = copy_state(model)
    recalibrate(averaged, BATCHES)
    chex.assert_trees_all_equal(copy_state(model), model_state)


def test_averaged_model_selects_the_average_by_name_and_casts_to_dtype():
    model = nnx.Linear(1, 1, use_bias=False, rngs=nnx.Rngs(0))
    model.kernel[...] = jnp.zeros((1, 1))
    chain = optax.named_chain(
        ("sgd", optax.sgd(1.0)), ("last", emaopt.ema(0.0)), ("mean", emaopt.polyak())
    )
    optimizer = nnx.Optimizer(model, optax.apply_if_finite(chain, 1), wrt=nnx.Param)
    for _ in range(4):  # the kernel becomes 1, 2, 3, 4
        optimizer.update(model, nnx.grad(lambda m: -m.kernel[...].sum())(model))

    last = averaged_model(model, optimizer, name="last").kernel[...]
    mean = averaged_model(model, optimizer, name="mean", dtype="bfloat16").kernel[...]

    assert last == 4
    assert (mean, mean.dtype) == (2.5, jnp.bfloat16)
    with pytest.raises(ValueError, match="named_chain with the name 'slow'"):
        averaged_model(model, optimizer, name="slow")


@parametrize_layer_class
@pytest.mark.parametrize("flags", ["hijax", "ref", "hijax ref"])
def test_hijax_and_ref_variables_train_average_and_recalibrate(
    layer_class, ddof, flags
):
    gradients = nnx.State({"layers": {0: {"kernel": nnx.Param(jnp.full((4, 4), 1e3))}}})
    tx = optax.chain(emaopt.track_gradient_norms(), emaopt.adam(0.1), emaopt.polyak())
    with nnx.var_defaults(**dict.fromkeys(flags.split(), True)):
        linear = nnx.Linear(
            4, 4, use_bias=False, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0)
        )
        norm = create_layer(layer_class, use_scale=False, use_bias=False)
        model = nnx.Sequential(linear, norm)
        source = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
        optimizer = emaopt.carry_over(source, nnx.Optimizer(model, tx, wrt=nnx.Param))

        for _ in range(3):
            optimizer.update(model, gradients)
        assert_allclose(linear.kernel[...], -0.3, rtol=1e-5)
        assert jax.tree.leaves(emaopt.gradient_norms(optimizer.opt_state)) == [1e3]

        averaged = averaged_model(model, optimizer)
        kernel = averaged.layers[0].kernel
        assert all(getattr(kernel, flag) for flag in flags.split())
        assert_allclose(kernel[...], -0.2, rtol=1e-5)

        recalibrate(averaged, BATCHES)
        norm_inputs = [x @ kernel[...] for x in BATCHES]
        assert_pooled_statistics(get_stats(averaged.layers[1]), norm_inputs, ddof)

        # The statistics of `model` are unchanged, and training still updates them.
        assert_allclose(norm.var[...], 1)
        model(BATCHES[0])
        assert (norm.var[...] != 1).all()
