"""Profiles, which define the weight of each step's params in an average.

θ₀ is the params passed to the first update, and θₖ the params after k updates. Pass a
profile to `emaopt.average`, `emaopt.running_average` or `emaopt.smooth`.

With `start=1000`, averaging begins after step 1,000: that step is θ₀, and a schedule
counts from there. Before its first sample, an average equals the current params.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial

from emaopt._core import decay as decays
from emaopt._core.exports import set_public_module
from emaopt._core.validation import Count, Scalar, check_count, check_number, is_traced
from emaopt._profile_base import Profile, register_profile

__all__ = ["Profile", "ema", "polyak", "power_ema", "swa", "weighted"]

EmaInit = Literal["debias", "initial_params", "first_update"]

_MAX_SIGMA_REL = 12**-0.5  # the relative standard deviation of uniform weights


def ema(
    decay: optax.ScalarOrSchedule, *, init: EmaInit = "debias", start: Count = 0
) -> Profile:
    """The exponential moving average, `a ← d·a + (1 − d)·θₖ`.

    Its averaging window is about `1 / (1 − d)` steps.

    Args:
        decay: The fraction d of the previous average that is retained, in [0, 1), or a
            schedule, which is called with k − 1. Without debiasing it may also be 1.
        init: How the average is initialized. `"debias"` starts at zero and divides by
            the total weight so far. `"initial_params"` starts at θ₀, as TensorFlow
            does. `"first_update"` starts at θ₁, as PyTorch and Keras do.
        start: The step after which averaging begins.

    Examples:
        >>> ema(0.5, init="initial_params").weights(2)
        array([0.25, 0.25, 0.5 ])
        >>> ema(0.5).weights(2).round(3)
        array([0.   , 0.333, 0.667])
    """
    if not isinstance(init, str) or init not in get_args(EmaInit):
        raise ValueError(f"init must be one of {get_args(EmaInit)}, got {init!r}.")
    ends = "[)" if init == "debias" else "[]"
    rate = decays.convert_decay_to_rate("decay", decay, ends=ends)
    return Ema(rate, init, start=check_count("start", start, 0))


def polyak(*, start: Count = 0) -> Profile:
    """The uniform mean of θ₁…θₜ (Polyak and Juditsky, 1992).

    Args:
        start: The step after which averaging begins.

    Examples:
        >>> polyak(start=2).weights(4)
        array([0. , 0. , 0. , 0.5, 0.5])
    """
    return Polyak(start=check_count("start", start, 0))


def swa(*, period: Count, start: Count = 0) -> Profile:
    """Stochastic weight averaging: the uniform mean of θ at `period`, `2·period`, …

    It is from Izmailov et al. (arXiv:1803.05407).

    Args:
        period: The number of steps between samples. `emaopt.schedules.swa_cycle` gives
            a learning rate that is lowest at each sample.
        start: The step after which averaging begins. It is not a sample.

    Examples:
        >>> swa(period=2).weights(5)
        array([0. , 0. , 0.5, 0. , 0.5, 0. ])
    """
    return Swa(check_count("period", period, 1), start=check_count("start", start, 0))


def power_ema(sigma_rel: Scalar = 0.1, *, start: Count = 0) -> Profile:
    """An average whose window grows with the run, so one setting suits any length.

    The decay at step k is `(1 − 1/k)^(γ+1)`, where
    `sigma_rel² = (γ+1) / ((γ+2)²·(γ+3))` (Karras et al., arXiv:2312.02696).

    Args:
        sigma_rel: The window's standard deviation as a fraction of the run, in
            (0, 12^−½]. The upper bound, about 0.289, is the uniform mean.
        start: The step after which averaging begins.

    Examples:
        >>> power_ema((1 / 18) ** 0.5).weights(4).round(4)  # γ = 1
        array([0.    , 0.0625, 0.1875, 0.3125, 0.4375])
    """
    upper_bound = _MAX_SIGMA_REL * (1 + 1e-7)  # allows for the caller's rounding
    sigma_rel = check_number("sigma_rel", sigma_rel, 0, upper_bound, ends="(]")
    return PowerEma(_solve_for_gamma(sigma_rel), start=check_count("start", start, 0))


def weighted(weight_fn: Callable[[jax.Array], Any], *, start: Count = 0) -> Profile:
    """The weighted mean of θ₁…θₜ, with weights proportional to `weight_fn(k)`.

    Args:
        weight_fn: A JAX function of k, which is passed as a float scalar. Its values
            must be at least 0 and finite in float32.
        start: The step after which averaging begins.

    Examples:
        >>> weighted(lambda k: k).weights(4)
        array([0. , 0.1, 0.2, 0.3, 0.4])
    """
    if not callable(weight_fn):
        raise TypeError(f"weight_fn must be a function of the step, got {weight_fn!r}.")
    return Weighted(Partial(weight_fn), start=check_count("start", start, 0))


# The names below are internal. A docstring would add them to the API reference.


def check_profile(profile: Any) -> Profile:
    if isinstance(profile, optax.GradientTransformation):
        raise TypeError(
            "profile must come from emaopt.profiles, got an Optax transformation. Use "
            "emaopt.profiles.ema(decay) instead of emaopt.ema(decay), and so on."
        )
    if not isinstance(profile, Profile):
        raise TypeError(
            "profile must come from emaopt.profiles, as in "
            f"emaopt.profiles.ema(0.999), got {profile!r}."
        )
    return profile


def convert_to_profile(profile_or_decay: Profile | optax.ScalarOrSchedule) -> Profile:
    if isinstance(profile_or_decay, Profile | optax.GradientTransformation):
        return check_profile(profile_or_decay)
    return ema(profile_or_decay)


@register_profile
class Ema(Profile):
    rate: decays.Rate
    # The `init` argument. Pickles store this field name.
    begins_at: EmaInit = dataclasses.field(metadata={"static": True})

    def _compute_terms(self, k: Any, phase: Any, dtype: np.dtype) -> tuple[Any, Any]:
        rate = decays.evaluate_rate("decay", self.rate, k - 1, dtype)
        if self.begins_at == "first_update":
            rate = k.__array_namespace__().where(k == 1, 1, rate)
        return rate, 1

    def get_initial_sample_weight(self) -> float:
        return float(self.begins_at == "initial_params")

    def _sum_raw_weights(self, k: np.ndarray, last_k: int) -> np.ndarray:
        if callable(self.rate):
            return super()._sum_raw_weights(k, last_k)
        if self.rate == 1:
            return (k == last_k).astype(float)
        log_decay = np.log1p(-self.rate)
        retained = np.exp((last_k - k) * log_decay)
        if self.begins_at == "debias":
            return retained * -np.expm1(k * log_decay)
        return retained * ((k > 0) | (self.begins_at == "initial_params"))

    def _get_repr_parts(self) -> list[str]:
        decay = _format_argument(self.rate if callable(self.rate) else 1 - self.rate)
        init = [] if self.begins_at == "debias" else [f"init={self.begins_at!r}"]
        return ["ema", decay, *init]


@register_profile
class Polyak(Profile):
    def _compute_terms(self, k: Any, phase: Any, dtype: np.dtype) -> tuple[Any, Any]:
        return 1 / k.astype(dtype), 1

    def _sum_raw_weights(self, k: np.ndarray, last_k: int) -> np.ndarray:
        return k

    def _get_repr_parts(self) -> list[str]:
        return ["polyak"]


@register_profile
class Swa(Profile):
    period: Count

    def _compute_terms(self, k: Any, phase: Any, dtype: np.dtype) -> tuple[Any, Any]:
        xp = k.__array_namespace__()
        sample_count = xp.maximum(k // self.period, 1)
        return xp.where(phase == 0, 1 / sample_count.astype(dtype), 0), 1

    def _sum_raw_weights(self, k: np.ndarray, last_k: int) -> np.ndarray:
        return k // int(self.period)

    def get_update_period(self, every: Count = 1) -> Count:
        if not is_traced(every := super().get_update_period(every)) and every != 1:
            raise ValueError(
                f"every must be 1 with swa, got {every}: it would sample in mid-cycle. "
                "swa already skips the work between samples."
            )
        return self.period

    def _get_repr_parts(self) -> list[str]:
        return ["swa", f"period={self.period}"]


@register_profile
class PowerEma(Profile):
    gamma: Scalar

    def _compute_terms(self, k: Any, phase: Any, dtype: np.dtype) -> tuple[Any, Any]:
        xp = k.__array_namespace__()
        # Exclude k = 1 from the logarithm, whose derivative would be NaN there.
        log_decay = (self.gamma + 1) * xp.log1p(-1 / xp.maximum(k, 2).astype(dtype))
        return xp.where(k == 1, 1, -xp.expm1(log_decay)), 1

    def _sum_raw_weights(self, k: np.ndarray, last_k: int) -> np.ndarray:
        return (k / last_k) ** float(self.gamma + 1)

    def _get_repr_parts(self) -> list[str]:
        variance = (self.gamma + 1) / ((self.gamma + 2) ** 2 * (self.gamma + 3))
        return ["power_ema", _format_argument(variance**0.5)]


@register_profile
class Weighted(Profile):
    weight_fn: Partial

    def _compute_terms(self, k: Any, phase: Any, dtype: np.dtype) -> tuple[Any, Any]:
        xp = k.__array_namespace__()
        k = k.astype(dtype)
        weight = xp.asarray(jnp.vectorize(self.weight_fn)(k), dtype=dtype)
        is_valid = (weight >= 0) & xp.isfinite(weight)
        message = "weight_fn must stay in [0, inf)"
        return 1 / k, decays.check_or_mask_invalid(weight, is_valid, message, weight)

    def _get_repr_parts(self) -> list[str]:
        return ["weighted", _format_argument(self.weight_fn)]


def _format_argument(argument: Any) -> str:
    """Formats a number, or a function by its name, for `repr`."""
    if isinstance(argument, Partial):
        return getattr(argument.func, "__name__", repr(argument.func))
    # Twelve digits hide the rounding error of `1 - (1 - decay)`.
    return f"{argument:.12g}" if isinstance(argument, float) else str(argument)


def _solve_for_gamma(sigma_rel: Scalar) -> Scalar:
    """Returns x − 2, for the largest root x of x³ + x² − (x − 1)/`sigma_rel`² = 0."""
    xp: Any = jnp if is_traced(sigma_rel) else np
    inverse_variance = xp.asarray(sigma_rel, dtype=float) ** -2
    # The trigonometric solution, which unlike `roots` is differentiable on any device.
    radius = xp.sqrt(3 * inverse_variance + 1)
    angle = xp.arccos(-(18 * inverse_variance + 1) / radius**3) / 3
    gamma = (2 * radius * xp.cos(angle) - 1) / 3 - 2
    if is_traced(gamma):
        return jnp.where((sigma_rel > 0) & (gamma > -1e-3), gamma, jnp.nan)
    return max(float(gamma), 0.0)


set_public_module(__name__)
