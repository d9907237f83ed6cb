import math
import tracemalloc

import numpy as np
import pytest
from loops import make_random_walk
from numpy.testing import assert_allclose
from recording import compute_relative_error, record_and_load

from emaopt import posthoc, profiles
from emaopt.posthoc._solver.basis import Basis
from emaopt.posthoc._solver.solver import Solver
from emaopt.posthoc._solver.summary import SourceSummary, Term
from emaopt.posthoc._tracker.trajectory import Trajectory


def make_basis(steps, every=1, term_count=3):
    # A large displacement disables the path-length bound on short windows.
    log = Trajectory([0], [0], [1e12], None)
    errors = [0] * term_count
    return Basis(
        [SourceSummary(x, every, storage_errors=errors, trajectory=log) for x in steps]
    )


def compute_term_weights(step, every, term_count):
    """Returns the weights of θ₀…θ₂₀₀ in each `Term` of the source at `step`."""
    params = np.eye(201)[step]
    if every is None:
        return [params, 0 * params, 0 * params]
    narrow, wide = (
        np.pad(profiles.power_ema(w).weights(step, every=every), (0, 200 - step))
        for w in (0.08, 0.16)
    )
    return [narrow, wide - narrow, (params - narrow) * (term_count == 3)]


@pytest.mark.parametrize(("term_count", "every"), [(3, 1), (2, 1), (2, 7), (1, None)])
@pytest.mark.parametrize(
    "steps", [[60, 130, 200], [0, 1, 2, 199, 200], [200], range(0, 201, 10)], ids=str
)
def test_fit_matches_dense_least_squares(steps, term_count, every):
    profile = profiles.ema(0.95)
    target = profile.weights(200)
    weights = np.array([compute_term_weights(x, every, term_count) for x in steps])
    last_base = weights[-1, Term.BASE]
    unconstrained = weights.copy()
    unconstrained[:, Term.BASE] -= last_base
    design = unconstrained.reshape(-1, 201).cumsum(axis=1).T
    right_side = (target - last_base).cumsum()
    solution = np.linalg.lstsq(design, right_side, 1e-10)[0]
    expected_residual = np.linalg.norm(design @ solution - right_side)

    solver = Solver(make_basis(steps, every, term_count), 200)
    fit = solver.fit(lambda j: profile.cumulative(j, 200))

    fitted = np.tensordot(fit.coefficients, weights)
    assert_allclose(fitted.sum(), 1)
    assert_allclose(np.linalg.norm((fitted - target).cumsum()), expected_residual)
    assert_allclose(fit.error, expected_residual / np.linalg.norm(target.cumsum()[:-1]))


@pytest.mark.parametrize("term_count", [2, 3])
def test_fit_with_rounding_errors_matches_dense_ridge_regression(term_count):
    steps, profile = range(5, 201, 5), profiles.ema(0.95)
    storage_errors, tracker_error = [1e-4, 1e-5, 1e-3][:term_count], 1e-6
    summaries = [
        x._replace(storage_errors=storage_errors, tracker_error=tracker_error)
        for x in make_basis(steps).summaries
    ]
    weights = np.array([compute_term_weights(x, 1, term_count) for x in steps])
    curves = weights[:, :term_count].reshape(-1, 201).cumsum(axis=1)
    averages = np.array([[1, -1, -1], [0, 1, 0]])[:, :term_count]
    covariance = np.diag(storage_errors) + tracker_error * averages.T @ averages
    ridge = np.kron(np.eye(len(steps)), covariance)
    target, is_base = profile.weights(200).cumsum(), curves[:, -1:].round()
    # The normal equations, with a Lagrange multiplier for the sum of the bases.
    system = np.block([[curves @ curves.T + ridge, is_base], [is_base.T, 0]])
    expected = np.linalg.solve(system, np.append(curves @ target, 1))[:-1]
    residual = np.sum((expected @ curves - target) ** 2) + expected @ ridge @ expected

    fit = Solver(Basis(summaries), 200).fit(lambda j: profile.cumulative(j, 200))

    assert_allclose(fit.coefficients[:, :term_count].ravel(), expected, atol=1e-7)
    assert_allclose(fit.error, np.sqrt(residual) / np.linalg.norm(target[:-1]))


def measure_fit(summaries, profile):
    """Returns the `Fit` at the last step, and the peak bytes to compute it."""
    step = summaries[-1].step
    tracemalloc.start()
    fit = Solver(Basis(summaries), step).fit(lambda j: profile.cumulative(j, step))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return fit, peak


def make_summaries(kind, count):
    """Returns `count` sources of a random walk, 1,000 steps apart."""
    steps = range(1_000, 1_000 * count + 1, 1_000)
    if kind == "checkpoints":
        return [SourceSummary(x, None, 1e3) for x in steps]
    log = Trajectory([0], [0], [1.0], None) if kind == "snapshots" else None
    errors = [0, 1e-8, 1e-4] if log else [1e-6, 1e-8]
    return [SourceSummary(x, 1, x / 50, errors, 1e-8, log) for x in steps]


@pytest.mark.parametrize("kind", ["snapshots", "format_1", "checkpoints"])
def test_memory_is_linear_in_the_source_count(kind):
    profile = profiles.power_ema(0.05)
    _, small_peak = measure_fit(make_summaries(kind, 70), profile)
    fit, large_peak = measure_fit(make_summaries(kind, 700), profile)
    assert fit.error < 0.05
    assert large_peak < min(11 * small_peak, 700 * 100e3)


def test_2_000_snapshots_need_under_200_megabytes():
    fit, peak = measure_fit(
        make_summaries("snapshots", 2_000), profiles.power_ema(0.05)
    )
    assert fit.error < 1e-3
    assert peak < 200e6


@pytest.mark.parametrize(
    "profile", [profiles.ema(1 - 1e-6), profiles.weighted(lambda k: k)], ids=repr
)
def test_memory_is_independent_of_the_step_count(profile):
    steps = posthoc.snapshot_steps(4 * 10**7, 20)
    fit, peak = measure_fit(make_basis(steps).summaries, profile)
    assert fit.error < 0.02
    assert peak < 50e6


@pytest.mark.parametrize("profile", [profiles.ema(0.999), profiles.swa(period=100)])
def test_error_estimate_is_accurate_on_a_subsampled_grid(tmp_path, profile):
    thetas = make_random_walk(40_000, size=200)
    run = record_and_load(tmp_path, thetas)
    result = run.average(profile, max_error=math.inf)
    actual_error = compute_relative_error(result, profile, thetas)
    assert_allclose(run.error(profile), actual_error, rtol=0.3)
