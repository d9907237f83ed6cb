"""NNX and Equinox models go through the post-hoc API without filtering by hand."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from model_files import save_with_manager
from numpy.testing import assert_allclose

import emaopt
from emaopt import posthoc

INPUTS = jnp.sin(jnp.arange(24.0)).reshape(8, 3)
TRACKED = emaopt.profiles.power_ema(0.08)
TX = optax.chain(optax.sgd(0.05), posthoc.track())
STEPS = [10, 20, 30]


class Network(nnx.Module):
    """Has statistics, RNG state, a bare array, and a kernel at two key paths."""

    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.encoder = nnx.Linear(3, 3, rngs=rngs)
        self.norm = nnx.BatchNorm(3, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.decoder = nnx.Linear(3, 3, rngs=rngs)
        self.decoder.kernel = self.encoder.kernel
        self.offset = jnp.arange(3.0)[None]

    def __call__(self, x):
        return self.decoder(self.dropout(self.norm(self.encoder(x)))) + self.offset


def make_equinox_model(seed):
    mlp = eqx.nn.MLP(3, 3, 4, 1, activation=jnp.tanh, key=jax.random.key(seed))
    return eqx.nn.Sequential([eqx.nn.Lambda(jnp.sin), mlp, eqx.nn.Dropout(0.25)])


def compute_loss(model, x):
    return jnp.mean(model(x) ** 2)


def get_arrays(model):
    """Returns the state of the NNX `model` as a dict, with the data of each key."""

    def convert_leaf(x):
        is_key = jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        return jax.random.key_data(x) if is_key else x

    return jax.tree.map(convert_leaf, nnx.to_pure_dict(nnx.state(model)))


def assert_networks_match(actual, expected):
    assert type(actual) is Network
    assert actual.decoder.kernel is actual.encoder.kernel
    assert actual.dropout.rngs.key.dtype == expected.dropout.rngs.key.dtype
    chex.assert_trees_all_close(get_arrays(actual), get_arrays(expected), atol=1e-5)


@pytest.fixture(scope="module")
def nnx_history():
    """Returns copies of the model and the optimizer at each of `STEPS`."""
    model, history = Network(0), {}
    optimizer = nnx.Optimizer(model, TX, wrt=nnx.Param)

    @nnx.jit
    def take_step(model, optimizer):
        optimizer.update(model, nnx.grad(compute_loss)(model, INPUTS))

    for step in range(1, STEPS[-1] + 1):
        take_step(model, optimizer)
        if step in STEPS:
            history[step] = nnx.clone((model, optimizer))
    return history


@pytest.fixture(scope="module")
def nnx_average(nnx_history):
    return emaopt.nnx.averaged_model(*nnx_history[STEPS[-1]])


@pytest.fixture(scope="module")
def nnx_run(nnx_history, tmp_path_factory):
    directory = tmp_path_factory.mktemp("snapshots")
    for model, optimizer in nnx_history.values():
        posthoc.Recorder(directory).save(optimizer, model)
    return posthoc.load(directory)


def test_manager_checkpoints_of_nnx_states_are_snapshots(
    tmp_path, nnx_history, nnx_average
):
    trees = {
        step: {"model": nnx.state(model), "optimizer": nnx.state(optimizer)}
        for step, (model, optimizer) in nnx_history.items()
    }
    run = posthoc.load(save_with_manager(tmp_path, trees))
    assert run.steps == STEPS
    assert run.error(TRACKED) < 0.005
    assert_networks_match(run.average(TRACKED, like=Network(1)), nnx_average)


@pytest.mark.parametrize("is_abstract", [False, True])
def test_recorded_nnx_model_is_restored_with_like(nnx_run, nnx_average, is_abstract):
    like = nnx.eval_shape(lambda: Network(1)) if is_abstract else Network(1)
    assert nnx_run.steps == STEPS
    assert_networks_match(nnx_run.average(TRACKED, like=like), nnx_average)


def test_recorded_nnx_model_is_restored_as_a_state(nnx_run, nnx_average):
    for like in (None, nnx.state(Network(2))):
        nnx.update(model := Network(1), nnx_run.average(TRACKED, like=like))
        assert_networks_match(model, nnx_average)


@pytest.mark.parametrize("option", ["hijax", "ref"])
def test_like_may_have_mutable_variables(nnx_run, nnx_average, option):
    with nnx.var_defaults(**{option: True}):
        like = Network(1)
    assert_networks_match(nnx_run.average(TRACKED, like=like), nnx_average)


def test_sweep_scores_nnx_models_and_leaves_like_unchanged(nnx_run, nnx_average):
    like = Network(1)
    sweep = nnx_run.sweep(
        {"tracked": TRACKED}, lambda m: compute_loss(m, INPUTS), like=like
    )
    assert_allclose(
        sweep.scores["tracked"], compute_loss(nnx.clone(nnx_average), INPUTS), 1e-4
    )
    assert_networks_match(like, Network(1))


def test_tune_keeps_the_shared_kernel_of_an_nnx_model(nnx_run):
    (like := Network(1)).eval()
    tuned = nnx_run.tune(compute_loss, [INPUTS] * 2, like=like)
    assert tuned.decoder.kernel is tuned.encoder.kernel
    start = nnx_run.average(
        emaopt.profiles.power_ema(0.01), like=like, max_error=np.inf
    )
    assert compute_loss(tuned, INPUTS) < compute_loss(start, INPUTS)


def test_variable_types_that_were_not_recorded_come_from_like(
    tmp_path, nnx_history, nnx_average
):
    model, optimizer = nnx_history[STEPS[-1]]
    posthoc.Recorder(tmp_path).save(optimizer, nnx.state(model, nnx.Param))
    run = posthoc.load(tmp_path)
    result = run.average(TRACKED, like=model)
    assert_networks_match(result, nnx_average)
    assert result.norm.mean.get_value() is not model.norm.mean.get_value()
    with pytest.raises(ValueError, match="like has a leaf 'dropout/rngs/count'"):
        run.average(TRACKED, like=nnx.eval_shape(lambda: Network(1)))
    (larger := Network(1)).head = nnx.Param(jnp.ones(3))
    with pytest.raises(ValueError, match="like has a leaf 'head'"):
        run.average(TRACKED, like=larger)


def test_variable_that_two_modules_share_is_averaged_in_both(tmp_path):
    models = {name: nnx.Linear(1, 1, rngs=nnx.Rngs(0)) for name in ("a", "b")}
    models["b"].bias = models["a"].bias
    params = nnx.state(models)
    state, history = TX.init(params), [0.0]
    for _ in range(20):
        updates, state = TX.update(optax.tree.ones_like(params), state, params)
        params = optax.apply_updates(params, updates)
        history.append(params["a"]["bias"][0])
    nnx.update(models, params)
    posthoc.Recorder(tmp_path).save(state, models)
    result = posthoc.load(tmp_path).average(TRACKED, like=models)
    for model in result.values():
        assert_allclose(model.bias[0], TRACKED.weights(20) @ np.array(history), 1e-5)


@pytest.mark.parametrize("suffix", [None, "", ".safetensors"])
def test_nnx_models_merge_from_memory_and_files(tmp_path, suffix):
    trees, expected, like = [Network(0), Network(1)], Network(1), None
    expected.encoder.kernel[...] = sum(x.encoder.kernel[...] for x in trees) / 2
    if suffix is not None:
        trees = [
            posthoc.save(x, tmp_path / f"{i}{suffix}") for i, x in enumerate(trees)
        ]
        like = Network(2)
    assert_networks_match(posthoc.merge(trees, like=like), expected)


@pytest.fixture(scope="module")
def equinox_history():
    """Returns the model and the optimizer state at each of `STEPS`."""
    model, history = make_equinox_model(0), {}
    state = TX.init(eqx.filter(model, eqx.is_array))

    @eqx.filter_jit
    def take_step(model, state):
        loss_fn = lambda m: compute_loss(jax.vmap(eqx.nn.inference_mode(m)), INPUTS)  # noqa: E731
        updates, state = TX.update(eqx.filter_grad(loss_fn)(model), state, model)
        return eqx.apply_updates(model, updates), state

    for step in range(1, STEPS[-1] + 1):
        model, state = take_step(model, state)
        if step in STEPS:
            history[step] = model, state
    return history


@pytest.mark.parametrize("storage", ["recorder", "manager", "orbax", "safetensors"])
def test_equinox_leaves_that_are_not_arrays_come_from_like(
    tmp_path, equinox_history, storage
):
    like = eqx.nn.inference_mode(make_equinox_model(1))
    model, state = equinox_history[STEPS[-1]]
    if storage == "manager":
        tree = {"model": eqx.filter(model, eqx.is_array), "opt_state": state}
        save_with_manager(tmp_path / "run", {STEPS[-1]: tree})
    else:
        posthoc.Recorder(tmp_path / "run").save(state, model)
    run = posthoc.load(tmp_path / "run")
    if storage in ("recorder", "manager"):
        result = run.average(TRACKED, like=like)
    else:
        path = run.export(TRACKED, tmp_path / f"average.{storage}")
        result = posthoc.merge([path], like=like)
    expected = eqx.nn.inference_mode(emaopt.averaged_params(state, model))
    assert eqx.tree_equal(result, expected, atol=1e-5)


def test_equinox_model_is_swept_and_tuned(tmp_path, equinox_history):
    for model, state in equinox_history.values():
        posthoc.Recorder(tmp_path).save(state, model)
    run, like = posthoc.load(tmp_path), eqx.nn.inference_mode(make_equinox_model(1))

    def loss_fn(model, x=INPUTS):
        return compute_loss(jax.vmap(model), x)

    score = run.sweep({"tracked": TRACKED}, loss_fn, like=like).scores["tracked"]
    expected = eqx.nn.inference_mode(emaopt.averaged_params(state, model))
    assert_allclose(score, loss_fn(expected), 1e-4)
    assert loss_fn(run.tune(loss_fn, [INPUTS] * 2, like=like)) < score


def test_like_supplies_flags_and_functions_but_not_counters():
    trees = [{"w": 1.0, "step": 7, "inference": False, "f": jnp.sin, "g": jnp.sin}]
    like = {"w": 0.0, "step": 0, "inference": True, "f": jnp.cos, "g": None}
    assert posthoc.merge(trees, like=like) == like | {"w": 1.0, "step": 7}


class OpaqueNetwork(nnx.Module, pytree=False):
    def __init__(self):
        self.layer = nnx.Linear(3, 3, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return self.layer(x)


@pytest.mark.parametrize("interface", ["save", "like", "merge", "averaged_params"])
def test_module_that_is_not_a_pytree_raises_with_the_remedy(tmp_path, interface):
    optimizer = nnx.Optimizer(model := OpaqueNetwork(), TX, wrt=nnx.Param)
    call = {
        "save": lambda x: posthoc.Recorder(tmp_path).save(optimizer, x),
        "like": lambda x: posthoc.merge([nnx.state(model)], like=x),
        "merge": lambda x: posthoc.merge([x, x]),
        "averaged_params": lambda x: emaopt.averaged_params(optimizer.opt_state, x),
    }[interface]
    with pytest.raises(TypeError, match=r"pytree=False.*nnx.state\(model\)"):
        call(model)
    call(nnx.state(model))
