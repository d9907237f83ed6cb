"""Every entry point converts a leaf that contains numbers, or rejects it by path."""

import collections
import dataclasses
import decimal
import functools
import tempfile
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from flax import nnx, serialization
from flax.linen import Partitioned
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import emaopt
from emaopt import posthoc


class Tensor:
    """An array of another library, with the `__array__` protocol."""

    def __init__(self, value):
        self.value = value

    def __array__(self, dtype=None, copy=None):
        return np.full(2, self.value, np.float32)


class GpuTensor(Tensor):
    def __array__(self, dtype=None, copy=None):
        raise TypeError("it is on a GPU")


@dataclasses.dataclass(slots=True)
class Unregistered:
    weights: object


SUPPORTED_LEAVES = {
    "jax": lambda x: jnp.full(2, x),
    "bfloat16": lambda x: jnp.full(2, x, jnp.bfloat16),
    "numpy": lambda x: np.full(2, x),
    "scalar": np.float32,
    "python": float,
    "array_protocol": Tensor,
    "pandas": lambda x: pd.Series([x, x]),
    "ref": lambda x: jax.new_ref(jnp.full(2, x)),
    "nnx": lambda x: nnx.Param(jnp.full(2, x)),
    "linen": lambda x: Partitioned(jnp.full(2, x), ("model",)),
}
UNSUPPORTED_LEAVES = {
    "gpu": GpuTensor,
    "object": lambda x: Unregistered({"inner": np.full(2, x)}),
    "module": lambda x: types.SimpleNamespace(layers=[Unregistered(Tensor(x))]),
    "mapping": lambda x: collections.UserDict(w=x),
    "objects": lambda x: np.array([x, None]),
    "decimal": decimal.Decimal,
}
CONSTANTS = [
    "relu",
    jax.nn.relu,
    functools.partial(jax.nn.leaky_relu, negative_slope=0.1),
    jnp.float32,
    Unregistered(0.5),
    {"a", "b"},
]


def average_with_ema(first, second):
    tx = emaopt.ema(0.5, init="initial_params")
    return emaopt.averaged_params(tx.update(None, tx.init(first), first)[1], second)


def average_with_running_average(first, second):
    average = emaopt.running_average(emaopt.profiles.ema(0.5, init="initial_params"))
    return average.read(average.update(average.init(first), second))


def average_with_merge(first, second):
    return posthoc.merge([first, second])


def average_with_checkpoints(first, second):
    return posthoc.from_checkpoints({0: first, 1: second}).average([1, 1])


AVERAGE_FUNCTIONS = [
    average_with_ema,
    average_with_running_average,
    average_with_merge,
    average_with_checkpoints,
]
KEY_PATHS = st.lists(st.sampled_from(["value", "query", "0", "a/b"]), max_size=3)


def make_nested_tree(keys, leaf):
    tree = functools.reduce(lambda tree, key: {key: tree}, reversed(keys), leaf)
    return {"weights": tree, "loss": 0.5}


@pytest.mark.parametrize("compute_average", AVERAGE_FUNCTIONS)
@given(keys=KEY_PATHS, leaf_type=st.sampled_from(list(SUPPORTED_LEAVES)))
def test_convertible_leaves_are_averaged(compute_average, keys, leaf_type):
    make_leaf = SUPPORTED_LEAVES[leaf_type]
    first, second = (make_nested_tree(keys, make_leaf(x)) for x in (0.0, 10.0))

    result = compute_average(first, second)

    leaf = functools.reduce(dict.get, keys, result["weights"])
    (array,) = jax.tree.leaves(leaf)
    assert_allclose(np.asarray(array, float), 5, rtol=1e-6)


def init_adam(first, _):
    emaopt.adam(0.1).init(first)


def init_gradient_norms(first, _):
    emaopt.track_gradient_norms().init(first)


def save_with_recorder(first, _):
    state = posthoc.track().init({"weights": None, "loss": 0.5})
    with (
        tempfile.TemporaryDirectory() as directory,
        posthoc.Recorder(directory) as recorder,
    ):
        recorder.save(state, first)


@pytest.mark.parametrize(
    "entry_point",
    [*AVERAGE_FUNCTIONS, init_adam, init_gradient_norms, save_with_recorder],
)
@settings(max_examples=25)
@given(keys=KEY_PATHS, leaf_type=st.sampled_from(list(UNSUPPORTED_LEAVES)))
def test_unconvertible_leaves_are_rejected_with_their_full_path(
    entry_point, keys, leaf_type
):
    make_leaf = UNSUPPORTED_LEAVES[leaf_type]
    first, second = (make_nested_tree(keys, make_leaf(x)) for x in (0.0, 10.0))
    path = "/".join(["weights", *keys])

    with pytest.raises(TypeError, match=f"leaf '{path}' is a .*Convert it"):
        entry_point(first, second)


def test_unconvertible_leaf_is_rejected_where_the_state_has_an_integer():
    with pytest.raises(TypeError, match=r"tree leaf 'n' is a .*GpuTensor"):
        average_with_running_average({"n": 0}, {"n": GpuTensor(1.0)})


@pytest.mark.parametrize("compute_average", AVERAGE_FUNCTIONS)
def test_constants_pass_through_unchanged(compute_average):
    result = compute_average([0.0, *CONSTANTS], [10.0, *CONSTANTS])
    assert result[0] == 5
    assert all(a is b for a, b in zip(result[1:], CONSTANTS, strict=True))


@pytest.mark.parametrize("tx", [emaopt.adam(0.1), emaopt.scale_by_rms()])
def test_gradient_that_cannot_be_scaled_is_rejected(tx):
    state = tx.init({"w": jnp.zeros(2), "frozen": None})
    with pytest.raises(ValueError, match="updates has a leaf 'frozen'"):
        tx.update({"w": jnp.ones(2), "frozen": jnp.ones(2)}, state)
    with pytest.raises(TypeError, match=r"updates leaf 'w' is a .*GpuTensor"):
        tx.update({"w": GpuTensor(1.0), "frozen": None}, state)


@pytest.mark.parametrize(
    "tx",
    [
        emaopt.adamw(0.1, state_dtype="bfloat16"),
        emaopt.rmsprop(0.1, centered=True, momentum=0.5),
        emaopt.switch_to_average(emaopt.ema(0.9), 2),
        emaopt.track_gradient_norms(),
        posthoc.track(),
        emaopt.running_average(0.9),
    ],
)
def test_init_accepts_abstract_params(tx):
    params = {"w": jnp.zeros((2, 3), jnp.bfloat16), "z": jnp.zeros(2, jnp.complex64)}

    state = tx.init(jax.eval_shape(lambda: params))

    assert_equal = functools.partial(np.testing.assert_array_equal, strict=True)
    jax.tree.map(assert_equal, state, tx.init(params))


def test_initial_params_rejects_abstract_params():
    average = emaopt.running_average(emaopt.profiles.ema(0.9, init="initial_params"))
    with pytest.raises(TypeError, match="needs values"):
        average.init(jax.ShapeDtypeStruct((), float))


class TestKeyNamedValue:
    def test_none_gradient_does_not_make_sibling_leaves_optional(self):
        tx = emaopt.adam(0.1)
        with pytest.raises(ValueError, match="no leaf 'query'"):
            tx.update({"value": None}, tx.init({"query": 1.0, "value": 1.0}))

    @pytest.mark.parametrize("siblings", [{}, {"query": 1.0}])
    def test_error_path_includes_the_key(self, siblings):
        tx = emaopt.polyak()
        state = tx.init({"attn": {"value": jnp.ones(2), **siblings}})
        with pytest.raises(ValueError, match="leaf 'attn/value' has shape"):
            emaopt.averaged_params(state, {"attn": {"value": jnp.ones(3), **siblings}})

    def test_named_tuple_is_not_treated_as_a_restored_box(self):
        head_type = collections.namedtuple("Head", "value")
        state = emaopt.polyak().init({"head": head_type(1.0)})
        with pytest.raises(ValueError, match="no leaf 'head/value'"):
            emaopt.averaged_params(state, {"head": 1.0})

    @pytest.mark.parametrize("restored", ["state", "params", "both"])
    @given(keys=KEY_PATHS)
    def test_restored_boxes_match_flax_boxes(self, restored, keys):
        make_box = SUPPORTED_LEAVES["linen"]
        first, second = (
            make_nested_tree(keys, make_box(x)) | {"frozen": make_box(x)}
            for x in (0.0, 10.0)
        )
        mask = jax.tree.map(lambda _: True, first)
        mask["frozen"] = jax.tree.map(lambda _: False, first["frozen"])
        tx = optax.masked(emaopt.ema(0.5, init="initial_params"), mask)
        _, state = tx.update(first, tx.init(first), first)
        if restored != "params":
            state = serialization.to_state_dict(state)
        if restored != "state":
            second = serialization.to_state_dict(second)

        result = emaopt.averaged_params(state, second)

        assert_allclose(jax.tree.leaves(result["weights"]), 5)
        assert_allclose(jax.tree.leaves(result["frozen"]), 10)
