import itertools

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from loops import make_random_walk
from recording import record_and_load

from emaopt import posthoc, profiles

# The optimum of one leaf is a narrow average, and that of the other a wide one.
THETAS = {
    "fast": make_random_walk(400, size=50),
    "slow": -make_random_walk(400, size=60),
}
WIDTHS = {"fast": 0.02, "slow": 0.25}
TARGET = {k: profiles.power_ema(w).weights(400) @ THETAS[k] for k, w in WIDTHS.items()}
CANDIDATES = {
    w: profiles.power_ema(w) for w in (0.01, 0.02, 0.04, 0.07, 0.11, 0.17, 0.25)
}


def compute_loss(params, target):
    return sum(jnp.sum((params[name] - target[name]) ** 2) for name in THETAS)


@pytest.fixture(scope="module", params=["snapshots", "checkpoints"])
def run(request, tmp_path_factory):
    if request.param == "snapshots":
        return record_and_load(tmp_path_factory.mktemp("run"), THETAS)
    trees = {t: {k: x[t] for k, x in THETAS.items()} for t in range(0, 401, 5)}
    return posthoc.from_checkpoints(trees)


def find_best_single_width(run, target):
    return run.sweep(
        CANDIDATES, lambda x: compute_loss(x, target), progress=False
    ).params


def test_tuned_loss_is_below_that_of_every_single_width(run):
    tuned = run.tune(compute_loss, itertools.repeat(TARGET))
    assert compute_loss(tuned, TARGET) < 0.2 * compute_loss(
        find_best_single_width(run, TARGET), TARGET
    )


def test_start_is_returned_if_tuning_raises_the_held_out_loss(run):
    start = find_best_single_width(run, TARGET)
    tuned = run.tune(compute_loss, [TARGET, start, TARGET, TARGET])
    chex.assert_trees_all_equal(tuned, start)


def test_like_sets_the_structure_and_dtype_of_the_params(tmp_path):
    def make_model(seed):
        mlp = eqx.nn.MLP(2, 1, 3, 1, key=jax.random.key(seed), dtype=jnp.bfloat16)
        return {"mlp": mlp, "index": jnp.arange(2)}

    run = posthoc.from_checkpoints({10 * k: make_model(k) for k in range(5)})
    tuned = run.tune(
        lambda model, x: model["mlp"](x[model["index"]]).sum() ** 2,
        [jnp.ones(2, jnp.bfloat16)] * 2,
        step=30,
        like=make_model(0),
    )
    assert jax.tree.structure(tuned) == jax.tree.structure(make_model(0))
    assert tuned["mlp"].layers[0].weight.dtype == jnp.bfloat16


def test_compiled_code_grows_only_by_the_loss_with_the_leaf_count(tmp_path):
    def count_compiled_operations(leaf_count):
        """Returns the number of StableHLO operations that `tune` compiles."""
        thetas = make_random_walk(100, size=leaf_count * 3).reshape(101, -1, 3)
        run = posthoc.from_checkpoints({t: list(thetas[t]) for t in range(0, 101, 25)})
        output_directory = tmp_path / str(leaf_count)
        previous_directory = jax.config.read("jax_dump_ir_to")
        jax.config.update("jax_dump_ir_to", str(output_directory))
        try:
            run.tune(lambda params, x: jnp.sum(params[0] * x), [1.0, 1.0])
        finally:
            jax.config.update("jax_dump_ir_to", previous_directory)
        return sum(
            x.read_text().count("stablehlo.") for x in output_directory.iterdir()
        )

    # This compiles the functions that all leaves of one shape share.
    count_compiled_operations(1)
    growth = count_compiled_operations(12) - count_compiled_operations(2)
    # An unused leaf has a zero gradient. Mixing it would take over 6 operations.
    assert 0 < growth / 10 < 6


def test_python_floats_are_averaged_but_not_tuned():
    run = posthoc.from_checkpoints({0: 0.0, 5: 5.0, 10: 10.0})
    tuned = run.tune(lambda params, x: x * params, [1.0, 1.0])
    assert tuned == pytest.approx(run.average(CANDIDATES[0.01], max_error=np.inf))


@pytest.mark.parametrize(
    ("loss_fn", "batches", "error", "message"),
    [
        (compute_loss, [TARGET], ValueError, "at least 2"),
        (compute_loss, TARGET, TypeError, "got one dict"),
        (lambda x, _: x["fast"], [TARGET] * 2, TypeError, "must return one number"),
        (
            lambda *x: compute_loss(*x) * np.nan,
            [TARGET] * 2,
            ValueError,
            "no finite loss",
        ),
    ],
)
def test_tune_rejects_invalid_arguments(run, loss_fn, batches, error, message):
    with pytest.raises(error, match=message):
        run.tune(loss_fn, batches)
