"""Adam, which divides the gradient's running mean by its running root mean square."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from emaopt._core.decay import Rate, convert_decay_to_rate, evaluate_rate
from emaopt._core.lerp import lerp
from emaopt._core.stochastic_rounding import generate_rounding_noise
from emaopt._core.trees.paths import PyTree
from emaopt._core.validation import Scalar, check_numbers
from emaopt._optimizers import codecs, moments


def scale_by_adam(
    b1: optax.ScalarOrSchedule = 0.9,
    b2: optax.ScalarOrSchedule = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    state_dtype: DTypeLike | None = None,
) -> optax.GradientTransformation:
    """Computes Adam's direction, `m / (√(v + eps_root) + eps)`, with no learning rate.

    m and v are the debiased running means of the gradient and of its square (Kingma and
    Ba, arXiv:1412.6980). For 16-bit params, wrap the chain in `stochastic_rounding`.

    Args:
        b1: The decay of m, in [0, 1), or a schedule.
        b2: The decay of v, in [0, 1), or a schedule.
        eps: Keeps the step finite. With `"8bit"` it must be at least 1e-12.
        eps_root: Keeps the step's own derivative finite, for meta-learning.
        mu_dtype: The dtype of m alone, if it is not `state_dtype`.
        nesterov: Whether to look one step ahead in m (NAdam).
        state_dtype: The dtype of both moments. By default the params', and at least
            float32. `"bfloat16"` halves the memory, and `"8bit"` halves it again.

    Examples:
        >>> tx = scale_by_adam(state_dtype="8bit")
        >>> print(f"{tx.update(-64.0, tx.init(0.0))[0]:.4f}")
        -1.0000
    """
    adam = build_adam(b1, b2, eps, eps_root, mu_dtype, nesterov, state_dtype)
    return moments.keep_dtypes(adam)


def build_adam(
    b1: optax.ScalarOrSchedule,
    b2: optax.ScalarOrSchedule,
    eps: Scalar,
    eps_root: Scalar,
    mu_dtype: DTypeLike | None,
    nesterov: bool,
    state_dtype: DTypeLike | None,
) -> optax.GradientTransformation:
    """Builds `scale_by_adam` with updates of at least float32, for `upcast_chain`."""
    b1_rate, b2_rate = convert_decay_to_rate("b1", b1), convert_decay_to_rate("b2", b2)
    eps, eps_root = check_numbers("eps", eps, 0), check_numbers("eps_root", eps_root, 0)
    codec = codecs.make_codec(mu_dtype, state_dtype)
    eps = codec.check_eps(eps, eps_root)
    max_ratio = _compute_max_ratio(b1_rate, b2_rate)

    def init(params: PyTree) -> optax.OptState:
        count = jnp.zeros((), jnp.int32)
        weights = moments.init_total_weight(params), moments.init_total_weight(params)
        return codec.state_type(count, *codec.init(params), *weights)

    def update(updates: PyTree, state: Any, params: PyTree = None) -> tuple:
        count = state.count
        mu_rate = evaluate_rate("b1", b1_rate, count, state.mu_weight.dtype)
        nu_rate = evaluate_rate("b2", b2_rate, count, state.nu_weight.dtype)
        noise = generate_rounding_noise(count)
        mu_weight = moments.update_total_weight(state.mu_weight, mu_rate, count, noise)
        nu_weight = moments.update_total_weight(state.nu_weight, nu_rate, count, noise)

        def compute_direction(g: jax.Array, m: jax.Array, root: jax.Array) -> jax.Array:
            if nesterov:
                m *= mu_weight / lerp(mu_weight, 1, mu_rate)
                m = lerp(m, g / mu_weight, mu_rate)
            return m / (root + eps)

        rates, weights = (mu_rate, nu_rate), (mu_weight, nu_weight)
        step = codecs.AdamStep(
            rates, weights, noise, eps_root, max_ratio, compute_direction
        )
        new_count = optax.safe_increment(count)
        updates, *fields = codecs.get_codec(state._fields).update(updates, state, step)
        return updates, type(state)(new_count, *fields, *weights)

    return optax.GradientTransformation(init, update)


def _compute_max_ratio(b1_rate: Rate, b2_rate: Rate) -> float:
    """Returns the Cauchy–Schwarz bound on `|m| / √v`; infinity for unknown decays."""
    if not (isinstance(b1_rate, float) and isinstance(b2_rate, float)):
        return math.inf
    b1, b2 = 1 - b1_rate, 1 - b2_rate
    if b1**2 >= b2:
        return math.inf
    return b1_rate / math.sqrt(b2_rate * (1 - b1**2 / b2))
