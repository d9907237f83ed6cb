"""Weight averaging, moving-average optimizers and schedules for JAX and Optax."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from emaopt import profiles, schedules
from emaopt._averaging.clock import Clock
from emaopt._averaging.evaluation import averaged_params
from emaopt._averaging.running_average import (
    RunningAverage,
    RunningAverageState,
    running_average,
)
from emaopt._averaging.switch import SwitchState, switch_to_average
from emaopt._averaging.transform import (
    AverageState,
    average,
    ema,
    polyak,
    power_ema,
    swa,
)
from emaopt._core.exports import set_public_module
from emaopt._migration.carry_over import carry_over
from emaopt._optimizers.adam import scale_by_adam
from emaopt._optimizers.aliases import adam, adamw, momentum, rmsprop, sgd
from emaopt._optimizers.codecs import PackedAdamState, ScaleByAdamState
from emaopt._optimizers.mixed_precision import (
    StochasticRoundingState,
    stochastic_rounding,
)
from emaopt._optimizers.momentum import (
    ScaleByMomentumState,
    TraceState,
    scale_by_momentum,
)
from emaopt._optimizers.rmsprop import ScaleByRmsState, scale_by_rms
from emaopt._optimizers.schedule_free import ScheduleFreeState, schedule_free
from emaopt._optimizers.schedule_free_aliases import (
    schedule_free_adamw,
    schedule_free_muon,
)
from emaopt._statistics.gradient_norms import (
    GradientNormsState,
    gradient_norms,
    track_gradient_norms,
)
from emaopt._statistics.moments import Moments
from emaopt._statistics.smooth import smooth

# These import Flax, matplotlib or the file formats, so they load on first use.
_LAZY_SUBMODULES = "linen", "nnx", "plot", "posthoc"

if TYPE_CHECKING:
    from emaopt import linen as linen
    from emaopt import nnx as nnx
    from emaopt import plot as plot
    from emaopt import posthoc as posthoc
else:  # a type checker that saw `__getattr__` would accept any attribute

    def __getattr__(name: str) -> ModuleType:
        if name not in _LAZY_SUBMODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(f"{__name__}.{name}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LAZY_SUBMODULES})


__all__ = [
    "AverageState",
    "Clock",
    "GradientNormsState",
    "Moments",
    "PackedAdamState",
    "RunningAverage",
    "RunningAverageState",
    "ScaleByAdamState",
    "ScaleByMomentumState",
    "ScaleByRmsState",
    "ScheduleFreeState",
    "StochasticRoundingState",
    "SwitchState",
    "TraceState",
    "adam",
    "adamw",
    "average",
    "averaged_params",
    "carry_over",
    "ema",
    "gradient_norms",
    "momentum",
    "polyak",
    "power_ema",
    "profiles",
    "rmsprop",
    "running_average",
    "scale_by_adam",
    "scale_by_momentum",
    "scale_by_rms",
    "schedule_free",
    "schedule_free_adamw",
    "schedule_free_muon",
    "schedules",
    "sgd",
    "smooth",
    "stochastic_rounding",
    "swa",
    "switch_to_average",
    "track_gradient_norms",
]

set_public_module(__name__)
