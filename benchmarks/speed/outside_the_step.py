"""Times `averaged_params`, `running_average`, `smooth` and `Moments` against peers."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from harness import Candidates, compare_candidates, make_stateful_candidate
from scipy.signal import lfilter
from sklearn.preprocessing import StandardScaler
from speed.trees import TREES, Shapes, make_random_tree

import emaopt


def make_evaluation_candidates(shapes: Shapes, jitted: bool) -> Candidates:
    params, maybe_jit = make_random_tree(shapes), jax.jit if jitted else lambda f: f
    state = emaopt.ema(0.999).init(params)
    return {
        "averaged_params": partial(maybe_jit(emaopt.averaged_params), state, params),
        "a tree copy": partial(maybe_jit(partial(jax.tree.map, jnp.copy)), params),
    }


def make_running_average_candidates(shapes: Shapes) -> Candidates:
    params, running_average = make_random_tree(shapes), emaopt.running_average(0.999)
    return {
        "running_average": make_stateful_candidate(
            running_average.update, running_average.init(params), params
        ),
        "incremental_update": make_stateful_candidate(
            lambda old, new: optax.incremental_update(new, old, 1e-3),
            jax.tree.map(jnp.copy, params),
            params,
        ),
    }


def make_smooth_candidates(shape: tuple[int, int], dtype: str) -> Candidates:
    series = np.random.default_rng(0).standard_normal(shape, np.dtype(dtype))
    dataframe = pd.DataFrame(series)
    return {
        "smooth": lambda: emaopt.smooth(series, 0.99),
        "pandas ewm": lambda: dataframe.ewm(alpha=0.01, ignore_na=True).mean(),
        "scipy lfilter": lambda: lfilter([0.01], [1, -0.99], series, axis=0),
    }


def make_moments_candidates(shape: tuple[int, ...], dtype: str) -> Candidates:
    features = np.random.default_rng(0).uniform(0, 255, shape).astype(dtype)
    return {
        "Moments.of": lambda: emaopt.Moments.of(features),
        "StandardScaler.fit": lambda: StandardScaler().fit(features),
    }


def main() -> None:
    trees = {name: TREES[name] for name in ("300 tiny leaves", "ResNet-50")}
    evaluation_cases = {
        name + ", jit" * jitted: partial(make_evaluation_candidates, shapes, jitted)
        for name, shapes in trees.items()
        for jitted in (False, True)
    }
    compare_candidates(
        "Computing the evaluation params", evaluation_cases, calls_per_round=3
    )
    update_cases = {
        name: partial(make_running_average_candidates, shapes)
        for name, shapes in trees.items()
    }
    compare_candidates(
        "An average outside the optimizer", update_cases, calls_per_round=3
    )
    shapes = [(1_000, 1), (10**7, 1), (10**5, 100)]
    series_cases = {
        str((shape, dtype)): partial(make_smooth_candidates, shape, dtype)
        for dtype in ("float32", "float64")
        for shape in shapes
    }
    compare_candidates("Smoothing a series", series_cases, calls_per_round=3)
    feature_specs = [
        ((200, 10), "float32"),
        ((10**6, 30), "float32"),
        ((20_000, 784), "float64"),
        ((10**7, 3), "uint8"),
    ]
    compare_candidates(
        "The moments of features",
        {str(spec): partial(make_moments_candidates, *spec) for spec in feature_specs},
    )
