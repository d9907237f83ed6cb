"""`Run`: the accuracy of reconstructed averages, error estimates and sweeps."""

import math
import tracemalloc

import numpy as np
import pytest
from loops import compute_averages, make_random_walk
from numpy.testing import assert_allclose, assert_array_equal
from recording import compute_relative_error, record_and_load

import emaopt
from emaopt import posthoc, profiles
from emaopt._checkpoints.formats.safetensors import SafetensorsFile

THETAS = make_random_walk(2_000, size=400)
PROFILES = {
    "narrow": profiles.power_ema(0.02),
    "default": profiles.power_ema(),
    "wide": profiles.power_ema(0.25),
    "ema": profiles.ema(0.99),
    "warm_up": profiles.ema(emaopt.schedules.ema_warmup(0.999), init="initial_params"),
    "polyak": profiles.polyak(start=1_000),
    "swa": profiles.swa(period=50),
    "weighted": profiles.weighted(lambda k: k),
}
TOO_SHORT = profiles.ema(0.5)
RAW_PARAMS_PROFILES = {
    "zero_decay": profiles.ema(0.0),
    "negligible_decay": profiles.ema(1e-12),
    "underflowing_width": profiles.power_ema(1e-6),
    "one_sample": profiles.swa(period=2_000),
    "not_started": profiles.polyak(start=5_000),
    "one_hot": np.arange(2_001) // 2_000,
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return record_and_load(tmp_path_factory.mktemp("run"), THETAS)


@pytest.fixture(scope="module")
def float16_run(tmp_path_factory):
    return record_and_load(tmp_path_factory.mktemp("float16"), THETAS, dtype="float16")


@pytest.fixture(scope="module")
def checkpoint_run():
    return posthoc.from_checkpoints({t: THETAS[t] for t in range(0, 2_001, 50)})


@pytest.mark.parametrize("name", PROFILES)
@pytest.mark.parametrize("kind", ["run", "float16_run", "checkpoint_run"])
def test_error_is_small_and_matches_the_estimate(request, kind, name):
    run, profile = request.getfixturevalue(kind), PROFILES[name]
    actual_error = compute_relative_error(run.average(profile), profile, THETAS)
    assert actual_error < (0.5 if kind == "checkpoint_run" else 0.1)
    assert_allclose(run.error(profile), actual_error, rtol=0.3, atol=1e-5)


@pytest.mark.parametrize("name", ["ema", "wide", "polyak"])
@pytest.mark.parametrize("factor", [0.05, 20])
def test_error_estimate_accounts_for_a_change_in_step_size(tmp_path, factor, name):
    sizes = np.where(np.arange(2_000) < 1_400, 1, factor)[:, None]
    thetas = np.cumsum([THETAS[0], *(sizes * np.diff(THETAS, axis=0))], 0, "f")
    run = record_and_load(tmp_path, thetas, range(200, 2_001, 200))
    profile = PROFILES[name]
    actual_error = compute_relative_error(run.average(profile), profile, thetas)
    assert_allclose(run.error(profile), actual_error, rtol=0.3)


def test_error_estimate_includes_the_trackers_rounding_error(tmp_path):
    thetas = 1 + (THETAS - 1) * np.float32(3e-5)  # steps of about 3 ULP
    run, profile = record_and_load(tmp_path, thetas), profiles.power_ema(0.08)
    actual_error = compute_relative_error(run.average(profile), profile, thetas)
    assert actual_error / 2 < run.error(profile) < 2 * actual_error


@pytest.mark.parametrize("width", [0.08, 0.16])
def test_tracked_profile_equals_the_live_average_at_every_snapshot(
    tmp_path, float16_run, width
):
    run = record_and_load(tmp_path, THETAS, dtype="float32")
    profile = profiles.power_ema(width)
    live = compute_averages(emaopt.average(profile), THETAS)
    for step in run.steps:
        assert_allclose(run.average(profile, step=step), live[step - 1], atol=1e-6)
        assert_allclose(
            float16_run.average(profile, step=step), live[step - 1], atol=2e-3
        )


def test_error_estimate_is_accurate_between_snapshots(run):
    step, profile = run.steps[4] - 50, profiles.polyak()
    result = run.average(profile, step=step)
    actual_error = compute_relative_error(result, profile, THETAS[: step + 1])
    assert_allclose(run.error(profile, step=step), actual_error, rtol=0.3)


def test_step_after_the_last_snapshot_is_rejected(run):
    message = "step 2001 is past the last snapshot, at 2000"
    with pytest.raises(ValueError, match=message):
        run.average(profiles.polyak(), step=2_001)


def test_array_of_weights_equals_the_weighted_profile(run):
    expected = run.average(profiles.weighted(lambda k: k))
    assert_allclose(run.average(list(range(2_001))), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (np.ones(2_000), r"2001 entries.* \(2000,\)"),
        (np.zeros(2_001), "positive, finite sum"),
        (np.full(2_001, np.nan), "positive, finite sum"),
    ],
)
def test_invalid_array_of_weights_is_rejected(run, weights, message):
    with pytest.raises(ValueError, match=message):
        run.average(weights)


def test_transformation_is_rejected_as_a_profile(run):
    with pytest.raises(TypeError, match=r"emaopt\.profiles\.ema\(decay\)"):
        run.average(emaopt.ema(0.9))


@pytest.mark.parametrize("steps", [[300], [0, 1, 100, 300]])
@pytest.mark.parametrize("dtype", [None, "float16"])
def test_constant_params_are_reconstructed_exactly(tmp_path, steps, dtype):
    constant = np.array([0.1, -7e5, 1e-9, -np.inf], np.float32)
    run = record_and_load(tmp_path, np.tile(constant, (301, 1)), steps, dtype=dtype)
    for profile in (profiles.polyak(), profiles.ema(0.9), TOO_SHORT):
        assert_array_equal(run.average(profile, max_error=math.inf), constant)


def test_too_short_a_window_is_rejected_unless_max_error_allows_it(run):
    assert run.error(TOO_SHORT) > 0.9
    with pytest.raises(ValueError, match=r"cannot support.*too short.*max_error"):
        run.average(TOO_SHORT)
    assert_allclose(run.average(TOO_SHORT, max_error=math.inf), THETAS[-1], atol=0.2)


def assert_equal_to_stored_params(actual, step):
    """Allows for rounding the params minus the narrow average to int8."""
    delta = THETAS[step] - profiles.power_ema(0.08).weights(step) @ THETAS[: step + 1]
    assert_allclose(actual, THETAS[step], rtol=0, atol=abs(delta).max() / 254 + 1e-6)


@pytest.mark.parametrize("name", RAW_PARAMS_PROFILES)
def test_profile_equal_to_the_last_params_returns_them(run, checkpoint_run, name):
    profile = RAW_PARAMS_PROFILES[name]
    assert_equal_to_stored_params(run.average(profile), 2_000)
    assert_array_equal(checkpoint_run.average(profile), THETAS[-1])
    assert run.error(profile) == checkpoint_run.error(profile) == 0


def test_zero_decay_returns_the_params_of_every_snapshot(run):
    for step in run.steps:
        assert_equal_to_stored_params(run.average(profiles.ema(0.0), step=step), step)


@pytest.mark.parametrize(
    ("kind", "step"),
    [("float16_run", 2_000), ("run", 1_999), ("checkpoint_run", 1_999)],
)
def test_raw_params_that_are_not_stored_are_rejected(request, kind, step):
    run = request.getfixturevalue(kind)
    assert run.error(profiles.ema(0.0), step=step) == math.inf
    with pytest.raises(ValueError, match="equals the raw params, and no snapshot"):
        run.average(profiles.ema(0.0), step=step)


@pytest.mark.parametrize("step", [0, 1])
def test_first_params_need_no_params_term(tmp_path, step):
    run = record_and_load(tmp_path, THETAS, [0, 1, 100], dtype="float16")
    assert_array_equal(run.average(profiles.ema(0.0), step=step), THETAS[step])


def test_snapshot_takes_7_bytes_per_parameter_or_4_in_float16(run, float16_run):
    assert [x.nbytes / 8 / THETAS[0].size for x in (run, float16_run)] == [7, 4]


def test_integer_deltas_add_little_error(tmp_path, run):
    exact = record_and_load(tmp_path, THETAS, dtype="float32")
    for profile in PROFILES.values():
        error = compute_relative_error(run.average(profile), profile, THETAS)
        exact_error = compute_relative_error(exact.average(profile), profile, THETAS)
        assert error < 1.1 * exact_error + 1e-4


def test_coefficients_reproduce_the_average(checkpoint_run):
    weights = checkpoint_run.coefficients(PROFILES["default"])
    mixed = sum(x * THETAS[step].astype(float) for step, x in weights.items())
    assert_allclose(checkpoint_run.average(PROFILES["default"]), mixed, atol=1e-6)
    assert list(checkpoint_run.coefficients(PROFILES["ema"], step=90)) == [0, 50, 100]


@pytest.mark.parametrize("scale", [1e5, 1e-9])
def test_float16_snapshots_handle_params_outside_its_range(tmp_path, scale):
    thetas, profile = THETAS * np.float32(scale), profiles.power_ema()
    result = record_and_load(tmp_path, thetas, dtype="float16").average(profile)
    assert compute_relative_error(result, profile, thetas) < 0.01


def test_float16_snapshots_of_nearly_constant_params_are_rejected(tmp_path):
    run = record_and_load(tmp_path, THETAS[0] + THETAS / 2_000, dtype="float16")
    with pytest.raises(ValueError, match="dtype is too coarse"):
        run.average(profiles.power_ema())


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_diverged_params_are_reported(tmp_path, value):
    thetas = {"w": THETAS[:301].copy()}
    thetas["w"][200, 3] = value
    with pytest.warns(RuntimeWarning, match="not finite"):
        run = record_and_load(tmp_path, thetas, [100, 200, 300])
    assert run.steps == [100, 300]
    profile = profiles.power_ema(0.08)
    earlier = run.average(profile, step=100)["w"]
    assert compute_relative_error(earlier, profile, THETAS[:101]) < 1e-3


def measure_peak_bytes(function):
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


class TestSweep:
    TRUE_AVERAGE = PROFILES["ema"].weights(2_000) @ THETAS

    def compute_distance(self, params):
        return np.linalg.norm(params - self.TRUE_AVERAGE)

    @pytest.mark.parametrize(("sign", "maximize"), [(1, False), (-1, True)])
    def test_returns_the_best_candidate_and_all_scores(
        self, run, sign, maximize, capsys
    ):
        result = run.sweep(
            PROFILES, lambda p: sign * self.compute_distance(p), maximize=maximize
        )
        assert result.best == "ema"
        assert_allclose(result.params, run.average(PROFILES["ema"]), atol=1e-6)
        assert result.errors == {key: run.error(x) for key, x in PROFILES.items()}
        expected = [
            sign * self.compute_distance(run.average(x)) for x in PROFILES.values()
        ]
        assert_allclose(list(result.scores.values()), expected, atol=1e-5)
        assert "8/8" in capsys.readouterr().err

    @pytest.mark.parametrize(
        ("budget_in_copies", "pass_count"), [(100, 1), (4, 2), (3.5, 3), (0, 8)]
    )
    def test_reads_the_snapshots_once_per_batch(
        self, run, monkeypatch, budget_in_copies, pass_count
    ):
        read, reads = SafetensorsFile.read, []
        monkeypatch.setattr(
            SafetensorsFile, "read", lambda *a: reads.append(0) or read(*a)
        )
        budget = budget_in_copies * THETAS[0].nbytes
        assert (
            run.sweep(PROFILES, self.compute_distance, memory_budget=budget).best
            == "ema"
        )
        assert len(reads) == pass_count * 3 * len(run.steps)

    def test_peak_memory_respects_memory_budget(self, tmp_path):
        thetas = {str(i): np.tile(THETAS[:21], 250) for i in range(40)}
        run, copy_nbytes = record_and_load(tmp_path, thetas, [10, 20]), 40 * 400_000
        candidates = {w: profiles.power_ema(w) for w in np.linspace(0.1, 0.2, 12)}

        def run_sweep():
            run.sweep(candidates, lambda x: x["0"][0], memory_budget=4 * copy_nbytes)

        assert 4 * copy_nbytes < measure_peak_bytes(run_sweep) < 6 * copy_nbytes + 2e7

    @pytest.mark.parametrize("maximize", [False, True])
    def test_nan_score_is_never_the_best(self, run, maximize):
        scores = iter([np.nan, np.inf, np.nan])
        candidates = dict.fromkeys([0, None, 2], profiles.polyak())
        assert (
            run.sweep(candidates, lambda _: next(scores), maximize=maximize).best
            is None
        )
        with pytest.raises(ValueError, match="NaN for every one"):
            run.sweep(candidates, lambda _: np.nan, maximize=maximize)

    def test_zero_decay_is_a_candidate(self, run):
        candidates = {decay: profiles.ema(decay) for decay in (0.99, 0.0, 0.999)}
        result = run.sweep(candidates, lambda x: np.linalg.norm(x - THETAS[-1]))
        assert result.best == result.errors[0.0] == 0
        assert_equal_to_stored_params(result.params, 2_000)

    def test_rejects_invalid_arguments(self, run):
        with pytest.raises(ValueError, match=r"cannot support profiles\['short'\]"):
            run.sweep(PROFILES | {"short": TOO_SHORT}, pytest.fail)
        with pytest.raises(TypeError, match="profiles must be a dict"):
            run.sweep(list(PROFILES.values()), self.compute_distance)
        with pytest.raises(TypeError, match="score_fn must return one number"):
            run.sweep(PROFILES, lambda _: (1.0, 2.0))

    def test_averages_at_an_earlier_step(self, run):
        step, profile = run.steps[3], profiles.power_ema()
        result = run.sweep({"only": profile}, self.compute_distance, step=step)
        assert_array_equal(result.params, run.average(profile, step=step))
