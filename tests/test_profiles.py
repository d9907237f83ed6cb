"""Compares each profile with worked examples and with float64 reference loops."""

import doctest

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from loops import compute_averages, make_ramp, make_random_walk
from numpy.testing import assert_allclose

import emaopt
from emaopt import profiles
from emaopt._profile_base import register_profile
from emaopt.schedules import ema_power_warmup, ema_warmup

EXAMPLE_PARAMS = np.array([0, 10, 20, 10, 0, 10, 20, 30, 5, 0], np.float32)


def test_ema_from_initial_params_matches_worked_example():
    expected = [1, 2.9, 3.61, 3.249, 3.9241, 5.53169, 7.978521, 7.6806689, 6.91260201]
    result = compute_averages(emaopt.ema(0.9, init="initial_params"), EXAMPLE_PARAMS)
    assert_allclose(result, expected, rtol=1e-6)


def test_debiased_ema_matches_worked_example():
    expected = [10, 15.2632, 13.321, 9.4475, 9.5824, 11.8057, 15.2932, 13.4859, 11.2844]
    result = compute_averages(emaopt.ema(0.9), EXAMPLE_PARAMS)
    assert_allclose(result, expected, atol=6e-5, rtol=0)


CONVENTIONS = {
    "tensorflow": (emaopt.ema(0.9, init="initial_params"), 0.9049),
    "num_updates": (emaopt.ema(ema_warmup(0.9), init="initial_params"), 3.6),
    "pytorch": (emaopt.ema(0.9, init="first_update"), 1.561),
    "diffusers": (emaopt.ema(ema_warmup(0.9), init="first_update"), 3.601399),
    "timm": (emaopt.ema(ema_power_warmup(0.9)), 2.967774),
    "haiku": (emaopt.ema(0.9), 2.631288),
    "pytorch_swa": (emaopt.polyak(), 2.5),
    "power": (emaopt.power_ema((1 / 18) ** 0.5), 3.125),
}


@pytest.mark.parametrize("name", CONVENTIONS)
def test_average_matches_conventions_of_other_libraries(name):
    tx, expected = CONVENTIONS[name]
    assert_allclose(compute_averages(tx, make_ramp(4))[-1], expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("sigma_rel", "gamma"), [(0.05, 16.972199), (0.1, 6.937204), (12**-0.5, 0)]
)
def test_power_ema_solves_sigma_rel_for_gamma(sigma_rel, gamma):
    first_weight = profiles.power_ema(sigma_rel).weights(2)[1]
    assert_allclose(-np.log2(first_weight) - 1, gamma, atol=1e-6)


def make_ema_reference(get_decay, init):
    def generate_averages(thetas):
        mean, total = (thetas[0], 1.0) if init == "initial_params" else (0.0, 0.0)
        for k, theta in enumerate(thetas[1:], 1):
            d = 0.0 if (init, k) == ("first_update", 1) else get_decay(k - 1)
            mean, total = d * mean + (1 - d) * theta, d * total + (1 - d)
            yield mean / total

    return generate_averages


def make_weighted_reference(get_weight):
    def generate_averages(thetas):
        weighted_sum, total = 0.0, 0.0
        for k, theta in enumerate(thetas[1:], 1):
            weighted_sum = weighted_sum + get_weight(k) * theta
            total += get_weight(k)
            yield weighted_sum / total if total else theta

    return generate_averages


def compute_warmup_decay(n):
    return min(0.99, (1 + n) / (10 + n))


REFERENCES = {
    **{
        f"ema-{name}-{init}": (
            lambda start, d=decay, i=init: profiles.ema(d, init=i, start=start),
            make_ema_reference(get_decay, init),
        )
        for init in ("debias", "initial_params", "first_update")
        for name, decay, get_decay in [
            ("constant", 0.9999, lambda _: 0.9999),
            ("schedule", ema_warmup(0.99), compute_warmup_decay),
        ]
    },
    "polyak": (profiles.polyak, make_weighted_reference(lambda _: 1)),
    "swa": (
        lambda start: profiles.swa(period=7, start=start),
        make_weighted_reference(lambda k: k % 7 == 0),
    ),
    "power": (
        lambda start: profiles.power_ema(0.1, start=start),
        make_ema_reference(lambda n: (n / (n + 1)) ** 7.937204, "debias"),
    ),
    "quadratic": (
        lambda start: profiles.weighted(lambda k: k**2, start=start),
        make_weighted_reference(lambda k: k**2),
    ),
    "window": (
        lambda start: profiles.weighted(lambda k: (k > 20) & (k < 900), start=start),
        make_weighted_reference(lambda k: 20 < k < 900),
    ),
}


@pytest.mark.parametrize("start", [0, 13])
@pytest.mark.parametrize("name", REFERENCES)
def test_cumulative_is_the_running_sum_of_the_weights(name, start):
    make_profile, _ = REFERENCES[name]
    profile = make_profile(start=start)
    for t in (0, 1, 14, 30, 300_000):
        steps = np.unique(
            np.clip([0, 1, 12, 13, 14, 500, t // 2, t - 9, t - 1, t], 0, t)
        )
        expected = profile.weights(t).cumsum()[steps]
        assert_allclose(profile.cumulative(steps, t), expected, atol=1e-9)
        assert profile.cumulative(np.array([t + 5]), t) == 1


@pytest.mark.parametrize("init", ["debias", "initial_params", "first_update"])
@pytest.mark.parametrize("t", [1, 14, 10**15])
def test_cumulative_of_zero_decay_jumps_at_the_last_step(t, init):
    cumulative = profiles.ema(0.0, init=init).cumulative(np.array([0, t - 1, t]), t)
    assert cumulative.tolist() == [0, 0, 1]


@pytest.mark.parametrize("start", [0, 13])
@pytest.mark.parametrize("name", REFERENCES)
def test_every_interface_matches_float64_over_10_000_steps(name, start):
    make_profile, generate_averages = REFERENCES[name]
    profile, thetas = make_profile(start=start), make_random_walk(10_000)
    thetas_float64 = thetas.astype(np.float64)
    expected = np.array(
        [*thetas_float64[1 : start + 1], *generate_averages(thetas_float64[start:])]
    )

    # Unbiased rounding errors add up to about √10,000 half-ulps of float32.
    tolerance = {"atol": 2e-5, "rtol": 0}
    transformed = compute_averages(emaopt.average(profile), thetas)
    assert_allclose(transformed, expected, **tolerance)

    smoothed = emaopt.smooth(thetas[1:], profile, initial=thetas[0])
    assert_allclose(smoothed, expected, **tolerance)

    average = emaopt.running_average(profile)

    def update_and_read(state, theta):
        state = average.update(state, theta)
        return state, average.read(state)

    _, averages = jax.lax.scan(update_and_read, average.init(thetas[0]), thetas[1:])
    assert_allclose(averages, expected, **tolerance)

    for t in (1, 14, 30, 10_000):
        weighted_sum = profile.weights(t) @ thetas_float64[: t + 1]
        assert_allclose(weighted_sum, expected[t - 1], atol=1e-6)


@pytest.mark.parametrize("start", [0, 3])
@pytest.mark.parametrize("name", [name for name in REFERENCES if name != "swa"])
def test_weights_with_every_match_the_transformation(name, start):
    make_profile, _ = REFERENCES[name]
    profile, step_count = make_profile(start=start), 40
    one_hot_params = np.eye(step_count + 1, dtype="float32")

    averages = compute_averages(emaopt.average(profile, every=4), one_hot_params)

    for t in range(1, step_count + 1):
        expected = profile.weights(t, every=4)
        assert_allclose(averages[t - 1, : t + 1], expected, atol=1e-6)


@pytest.mark.usefixtures("x64")
def test_float64_params_get_float64_accuracy():
    thetas = make_random_walk(2_000).astype(np.float64)
    expected = list(make_ema_reference(lambda _: 0.999, "debias")(thetas))
    result = compute_averages(emaopt.ema(0.999), thetas)
    assert_allclose(result, expected, atol=1e-13, rtol=0)


def test_initial_params_have_all_weight_before_any_update():
    assert profiles.ema(0.9).weights(0).tolist() == [1]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: profiles.ema(1.5), ValueError, r"decay .* \[0, 1\), got 1.5"),
        (lambda: profiles.ema(-0.1), ValueError, r"decay .* \[0, 1\), got -0.1"),
        (lambda: profiles.ema(np.nan), ValueError, "decay .* got nan"),
        (lambda: profiles.ema(1.0), ValueError, "decay .* got 1.0"),
        (lambda: profiles.ema("0.9"), TypeError, "decay .* got '0.9'"),
        (lambda: profiles.ema(np.ones(2) / 2), ValueError, "decay .* jax.vmap"),
        (lambda: profiles.ema(0.9, init="zero"), ValueError, "init .*debias.* 'zero'"),
        (lambda: profiles.polyak(start=-1), ValueError, r"start .* \[0, .* got -1"),
        (lambda: profiles.swa(period=0), ValueError, r"period .* \[1, .* got 0"),
        (lambda: profiles.swa(period=2.5), ValueError, "period .* integer .* got 2.5"),
        (lambda: profiles.power_ema(0.3), ValueError, r"sigma_rel .*0.288.* got 0.3"),
        (lambda: profiles.power_ema(0), ValueError, r"sigma_rel .* \(0, .* got 0"),
        (lambda: profiles.weighted([1, 2]), TypeError, r"weight_fn .* got \[1, 2\]"),
        (lambda: profiles.polyak().weights(-1), ValueError, "t .* got -1"),
        (lambda: profiles.swa(period=2).weights(4, every=2), ValueError, "every .* 2"),
    ],
)
def test_invalid_arguments_are_rejected(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("profile", "message"),
    [
        (profiles.ema(lambda n: jnp.where(n < 3, 0.5, 1.5)), "decay .* got 1.5"),
        (profiles.weighted(lambda k: 3 - k), "weight_fn .* got -1"),
    ],
)
def test_out_of_range_function_value_is_reported(profile, message):
    with pytest.raises(ValueError, match=message):
        profile.weights(5)

    tx = emaopt.average(profile)
    state = tx.init(1.0)
    for _ in range(6):
        _, state = jax.jit(tx.update)(0.0, state, 1.0)
    with pytest.raises(ValueError, match="profile produced an out-of-range value"):
        emaopt.averaged_params(state, 1.0)
    assert np.isnan(jax.jit(emaopt.averaged_params)(state, 1.0))
    assert state.lagged_average == 1
    with pytest.raises(ValueError, match="profile produced an out-of-range value"):
        emaopt.smooth(np.ones(6), profile)


def test_transformation_or_decay_is_rejected_as_a_profile():
    for make_average in (emaopt.average, emaopt.running_average):
        with pytest.raises(TypeError, match=r"emaopt\.profiles\.ema\(decay\)"):
            make_average(emaopt.ema(0.9))
    with pytest.raises(TypeError, match=r"profile .* got 0\.9"):
        emaopt.average(0.9)


@pytest.mark.parametrize(
    "call",
    [
        "ema(0.999)",
        "ema(0.1, init='first_update', start=5)",
        "ema(compute_warmup_decay)",
        "polyak()",
        "swa(period=4, start=100)",
        "power_ema(0.05)",
        "weighted(compute_warmup_decay)",
    ],
)
def test_repr_is_the_factory_call(call):
    namespace = vars(profiles) | {"compute_warmup_decay": compute_warmup_decay}
    assert repr(eval(call, namespace)) == call


def test_new_profile_needs_only_its_terms_and_repr():
    @register_profile
    class Power(profiles.Profile):
        exponent: float

        def _compute_terms(self, k, phase, dtype):
            return 1 / k.astype(dtype), k.astype(dtype) ** self.exponent

        def _get_repr_parts(self):
            return ["power", str(self.exponent)]

    profile = Power(1.0, start=0)

    assert repr(profile) == "power(1.0)"
    assert jax.tree.leaves(profile) == [0, 1.0]
    assert_allclose(profile.weights(4), [0, 0.1, 0.2, 0.3, 0.4])
    assert_allclose(profile.cumulative(np.array([2, 4]), 4), [0.3, 1])
    averages = compute_averages(emaopt.average(profile), make_ramp(4))
    assert_allclose(averages[-1], 3, rtol=1e-6)


@pytest.mark.parametrize("name", ["weights", "cumulative"])
def test_doctest_of_profile_method_passes(name):
    """pytest skips these, since a method's `__module__` is not that of its class."""
    method = getattr(profiles.Profile, name)
    (example,) = doctest.DocTestFinder().find(method, globs=method.__globals__)

    failed_count, attempted_count = doctest.DocTestRunner().run(example)

    assert failed_count == 0 < attempted_count
