"""Plots of profiles, sweeps and gradient norms. They need the `plot` extra, matplotlib.

Each function draws on `ax`, or on a new figure, and returns the axes.
"""

from __future__ import annotations

import importlib
import numbers
import re
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from emaopt._core.trees.leaves import is_inexact
from emaopt._core.trees.paths import KeyPath, PyTree, flatten_by_path
from emaopt._statistics.gradient_norms import gradient_norms as read_gradient_norms
from emaopt.profiles import Profile, check_profile

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from emaopt.posthoc import Sweep

__all__ = ["gradient_norms", "sweep", "weights"]


def weights(
    profiles: Profile | Mapping[Any, Profile] | Iterable[Profile],
    steps: int,
    *,
    every: int = 1,
    ax: Axes | None = None,
) -> Axes:
    """Draws the weight that each step has in an average.

    If an average skips steps, as `swa` does, each sample's weight is spread over the
    steps since the one before. All curves then have the same area.

    Args:
        profiles: A profile, a list of them, or a dict of them by label.
        steps: The number of updates after which the average is read.
        every: For an average that is updated on one step in `every`.
        ax: The axes to draw on.
    """
    if not isinstance(profiles, Mapping):
        # A transformation passed by mistake is a named tuple, not a list of profiles.
        is_list = isinstance(profiles, Iterable) and not hasattr(profiles, "_fields")
        profile_list: Any = profiles if is_list else [profiles]
        profiles = {repr(profile): profile for profile in profile_list}
    curves = {
        str(label): check_profile(profile).weights(steps, every=every)
        for label, profile in profiles.items()
    }
    ax = ax or _create_axes()
    for label, curve in curves.items():
        ax.plot(_compute_weight_density(curve), label=label)
    ax.set(xlabel="step", ylabel=f"weight per step, at step {steps:,}")
    ax.legend()
    return ax


def sweep(result: Sweep, *, label: str | None = None, ax: Axes | None = None) -> Axes:
    """Draws the score of each candidate of a post-hoc sweep, and marks the best.

    Args:
        result: The result of `Run.sweep`.
        label: The curve's name in the legend.
        ax: The axes to draw on.
    """
    keys = list(result.scores)
    convert_key: Any = str  # strings give a categorical axis, and floats a linear one
    if all(isinstance(key, numbers.Real) for key in keys):
        keys.sort()
        gaps = np.diff(keys)
        # Decays such as 0.99, 0.999 and 0.9999 would overlap on a linear axis.
        convert_key = str if len(gaps) and gaps.max() > 8 * gaps.min() else float
    ax = ax or _create_axes()
    scores = [result.scores[key] for key in keys]
    (line,) = ax.plot(list(map(convert_key, keys)), scores, "o-", label=label)
    best = f"{result.best:g}" if isinstance(result.best, float) else result.best
    x, y = convert_key(result.best), result.scores[result.best]
    ax.plot([x], [y], "*", color=line.get_color(), markersize=16, label=f"best: {best}")
    ax.set(xlabel="candidate", ylabel="score")
    ax.legend()
    return ax


def gradient_norms(
    norms: PyTree, *, label: str | None = None, ax: Axes | None = None
) -> Axes:
    """Draws the RMS of each leaf's gradient on a log scale, with the leaves by name.

    A norm of 0 is an arrow at the left edge, and a non-finite one at the right.

    Args:
        norms: An optimizer state that includes `track_gradient_norms`, or the result of
            `emaopt.gradient_norms`, or a subtree of that result.
        label: The curve's name in the legend.
        ax: The axes to draw on.
    """
    if not _is_norm_tree(norms):
        norms = read_gradient_norms(norms)
    leaves = flatten_by_path(norms)
    paths = sorted(leaves, key=_make_natural_sort_key)
    names = np.array(["/".join(path) for path in paths])
    values = np.array([float(leaves[path]) for path in paths])
    ax = ax or _create_axes(height=max(3.5, 1 + 0.2 * len(paths)))
    ax.set(xscale="log", xlabel="RMS of the gradient")
    is_zero, is_finite = values == 0, np.isfinite(values)
    plottable_values = np.where(is_finite & ~is_zero, values, np.nan)
    (line,) = ax.plot(plottable_values, names, "o-", label=label)
    color, transform = line.get_color(), ax.get_yaxis_transform()
    for edge, marker, is_off_scale in ((0, "<", is_zero), (1, ">", ~is_finite)):
        y = ax.yaxis.convert_units(names)[is_off_scale]
        x = np.full(len(y), edge)  # in axes coordinates
        ax.plot(x, y, marker, color=color, transform=transform, clip_on=False)
    row_count = len(ax.get_yticks())
    ax.set_ylim(row_count - 0.5, -0.5)  # the first leaf at the top
    points_per_row = 72 * ax.bbox.height / ax.figure.dpi / row_count
    font_size = _import_pyplot().rcParams["font.size"]
    ax.tick_params("y", labelsize=min(font_size, 0.7 * points_per_row))
    if label is not None:
        ax.legend()
    return ax


def _compute_weight_density(weights: np.ndarray) -> np.ndarray:
    """Distributes each nonzero of `weights` over the steps since the previous one."""
    steps = np.flatnonzero(weights)
    gaps = np.diff(steps)
    # The first sample covers as many steps as the second, not all the steps before it.
    gaps = np.insert(gaps, 0, min(gaps[0], steps[0] + 1) if len(gaps) else 1)
    density = np.repeat(weights[steps] / gaps, gaps)
    return np.pad(density, (steps[0] + 1 - gaps[0], len(weights) - 1 - steps[-1]))


def _create_axes(height: float = 3.5) -> Axes:
    """Returns the axes of a new figure, `height` inches tall."""
    return _import_pyplot().subplots(figsize=(6, height), layout="constrained")[1]


def _import_pyplot() -> ModuleType:
    # Imported lazily: `help(emaopt)` imports this module even without the `plot` extra.
    return importlib.import_module("matplotlib.pyplot")


def _is_norm_tree(tree: PyTree) -> bool:
    """Returns whether `tree` has only float scalars, unlike an optimizer state."""
    leaves = flatten_by_path(tree).values()
    return bool(leaves) and all(is_inexact(x) and np.ndim(x) == 0 for x in leaves)


def _make_natural_sort_key(path: KeyPath) -> list[str | int]:
    """Parses the numbers in `path`, so that Dense_10 sorts after Dense_9."""
    tokens = re.split(r"(\d+)", "/".join(path))
    return [int(token) if i % 2 else token for i, token in enumerate(tokens)]
