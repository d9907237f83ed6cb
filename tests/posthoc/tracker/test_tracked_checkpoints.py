"""A tracker in an Orbax checkpoint is used, or the error says why it cannot be."""

import jax
import numpy as np
import optax
import pytest
from loops import make_random_walk
from model_files import save_with_manager
from numpy.testing import assert_allclose
from recording import compute_state_at

from emaopt import posthoc, profiles

TRACKED = profiles.power_ema(0.08)
THETAS = make_random_walk(50, size=6)
OTHER = {"layer": {"w": np.zeros(6, "f")}}


@pytest.fixture(scope="module")
def arguments():
    """Returns the params, and an optimizer state with other trees of their shapes."""
    tracker, params = compute_state_at({"layer": {"w": THETAS}}, 50)
    inner_state = optax.adam(1).init(params), {"params": OTHER}, tracker
    return params, {"acc_grads": OTHER, "inner_opt_state": inner_state}


@pytest.mark.parametrize(
    ("layout", "subtree"),
    [
        (lambda p, s: {"params": p, "target_params": OTHER, "opt": s}, None),
        (lambda p, s: {"model": {"params": p, "stats": OTHER}, "opt": s}, None),
        (lambda p, s: {"model": {"params": p}, "opt": s}, "model/params"),
        (lambda p, s: {"state": {"params": p}, "opt": s}, None),
        (lambda p, s: {"params": p, "opt": s}, "params/layer"),
        (lambda p, s: {"weights": p, "opt": s}, "weights"),
        (lambda p, s: {"g": {"params": p, "opt": s}, "params": OTHER}, "g/params"),
    ],
    ids=["sibling", "variables", "inner", "nested", "part", "other_name", "nearest"],
)
def test_tracker_is_used_in_each_layout(tmp_path, arguments, layout, subtree):
    run = posthoc.load(save_with_manager(tmp_path, {50: layout(*arguments)}), subtree)
    assert run.error(TRACKED) < 0.005
    result = jax.tree.leaves(run.average(TRACKED))[0]
    assert_allclose(result, TRACKED.weights(50) @ THETAS, atol=1e-5)


@pytest.mark.parametrize(
    ("layout", "subtree", "reason"),
    [
        (
            lambda p, s: {"params": p, "target": OTHER, "opt": s},
            "target",
            "'opt/inner_opt_state/2' tracks no leaf of 'target', but matches 'params'",
        ),
        (
            lambda p, s: {"online": p, "target": OTHER, "opt": s},
            "target",
            "the averages in .* match each of 'online', 'target'",
        ),
        (
            lambda p, s: {
                "params": {"layer": {"w": np.ones(2)}},
                "opt": s["inner_opt_state"][2],
            },
            None,
            "no subtree has the key paths and shapes of the averages in 'opt'",
        ),
        (
            lambda p, s: {"params": p, "a": s, "b": s},
            None,
            "Two averages cover the leaf 'layer/w'",
        ),
        (
            lambda p, s: {
                "params": {
                    "actor": {"v": np.ones(2, "f")},
                    "critic": p,
                    "target": OTHER,
                },
                "opt": [posthoc.track().init({"v": np.ones(2, "f")}), s],
            },
            None,
            "the averages in .* match each of 'params/critic', 'params/target'",
        ),
    ],
    ids=["other_subtree", "ambiguous", "other_shape", "two_trackers", "one_of_two"],
)
def test_unusable_tracker_is_an_error(tmp_path, arguments, layout, subtree, reason):
    save_with_manager(tmp_path, {50: layout(*arguments)})
    with pytest.raises(ValueError, match=f"50 cannot be used: {reason}"):
        posthoc.load(tmp_path, subtree)


def test_tracker_in_a_safetensors_file_is_an_error(tmp_path, arguments):
    params, state = arguments
    posthoc.save({"params": params, "opt": state}, tmp_path / "step_50.safetensors")
    with pytest.raises(ValueError, match="cannot be used: only an Orbax checkpoint"):
        posthoc.load(tmp_path, "params")


def test_tracker_in_only_some_checkpoints_is_an_error(tmp_path, arguments):
    params, state = arguments
    trees = {10: {"params": params}, 50: {"params": params, "opt_state": state}}
    with pytest.raises(ValueError, match=r"1 of the 2 checkpoints have no .*'10'"):
        posthoc.load(save_with_manager(tmp_path, trees))
    run = posthoc.from_checkpoints({step: tmp_path / str(step) for step in trees})
    assert_allclose(run.average(profiles.polyak())["layer"]["w"], THETAS[50])
