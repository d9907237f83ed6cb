"""Pickles of format 2 load, and new pickles name no private module."""

import pickle

import chex
import jax.numpy as jnp
import optax
import pandas as pd
import pytest
from loops import make_step
from round_trips import load_old_pickle

import emaopt
from emaopt import profiles

TRANSFORMATIONS = {
    "rmsprop": emaopt.rmsprop(0.1),
    "tracker": optax.chain(optax.sgd(0.1), emaopt.posthoc.track()),
    "adam_8bit": emaopt.adam(0.1, state_dtype="8bit"),
}
FRAME = pd.DataFrame({"height": [0.0, 2.0], "width": [1.0, 3.0]})


def train(tx, step_count):
    """Returns `(params, state)`. The fixtures hold the result for `step_count=10`."""
    params = jnp.array([1.0, -2.0])
    state = tx.init(params)
    for _ in range(step_count):
        params, state = make_step(tx)(params, state, jnp.sin(params))
    return params, state


@pytest.mark.parametrize("name", ["rmsprop", "tracker"])
def test_training_continues_from_an_old_pickle(name):
    tx = TRANSFORMATIONS[name]
    params, state = load_old_pickle(f"format_2_pickled/{name}.pickle")

    params, state = make_step(tx)(params, state, jnp.sin(params))

    expected_params, expected_state = train(tx, 11)
    chex.assert_trees_all_equal_structs(state, expected_state)
    chex.assert_trees_all_close(params, expected_params, rtol=1e-5)
    if name == "tracker":
        chex.assert_trees_all_close(
            emaopt.averaged_params(state, params),
            emaopt.averaged_params(expected_state, expected_params),
            rtol=1e-5,
        )


def test_old_pickle_of_8_bit_adam_keeps_its_codes():
    params, state = load_old_pickle("format_2_pickled/adam_8bit.pickle")

    chex.assert_trees_all_equal_structs(
        state, TRANSFORMATIONS["adam_8bit"].init(params)
    )
    assert state[0].count == 10
    assert state[0].moments.tolist() == [46225, 47026]


def test_old_pickle_of_moments_keeps_its_columns():
    moments = load_old_pickle("format_2_pickled/labelled_moments.pickle")

    assert moments.mean.tolist() == [1, 2]
    with pytest.raises(ValueError, match=r"'width', 'height'.*'height', 'width'"):
        moments.standardize(FRAME[["width", "height"]])


def test_old_pickle_of_profiles_equals_new_profiles():
    assert load_old_pickle("format_2_pickled/profiles.pickle") == [
        profiles.ema(0.9, init="first_update"),
        profiles.polyak(start=2),
        profiles.swa(period=3),
        profiles.power_ema(0.1),
    ]


@pytest.mark.parametrize("name", [*TRANSFORMATIONS, "moments", "profile"])
def test_new_pickle_names_no_private_module(name):
    values = {key: tx.init(jnp.ones(2)) for key, tx in TRANSFORMATIONS.items()}
    values |= {"moments": emaopt.Moments.of(FRAME), "profile": profiles.ema(0.9)}

    content = pickle.dumps(values[name])

    assert b"emaopt._" not in content
    assert b"emaopt.posthoc._" not in content
    assert type(pickle.loads(content)) is type(values[name])
