"""Runs the benchmark modules, or directories of modules, named on the command line."""

import importlib
import os
import platform
import sys
from importlib import metadata

import jax
from harness import TIME_RATIOS, print_table

MODULES_BY_DIRECTORY = {
    "speed": [
        "step_cost",
        "eight_bytes",
        "schedule_free_step",
        "outside_the_step",
        "batch_norm",
        "posthoc_scale",
        "merging",
    ],
    "results": [
        "any_length",
        "schedule_free_defaults",
        "averaging",
        "convex",
        "normalization",
        "half_size_state",
        "low_precision",
        "rounding_noise",
        "fine_tuning",
        "posthoc_fidelity",
        "tuning",
    ],
}
PACKAGES = "jax optax flax orbax-checkpoint torch ema-pytorch pandas scipy scikit-learn"

module_paths = {
    name: f"{directory}.{name}"
    for directory in MODULES_BY_DIRECTORY
    for name in MODULES_BY_DIRECTORY[directory]
}
selected_names = [
    name for arg in sys.argv[1:] for name in MODULES_BY_DIRECTORY.get(arg, [arg])
]
if not selected_names or set(selected_names) - set(module_paths):
    sys.exit(
        f"Expected one or more of {', '.join([*MODULES_BY_DIRECTORY, *module_paths])}; "
        f"got {sys.argv[1:]}."
    )

print(", ".join(f"{name} {metadata.version(name)}" for name in PACKAGES.split()))
print(
    f"Python {platform.python_version()}, {os.cpu_count()} {platform.machine()} cores"
)
print(f"JAX runs on {jax.devices()[0].device_kind}, as do PyTorch's steps.")
print(
    "Times are medians in ms, with the quartiles in brackets and emaopt/peer in bold."
)
for name in selected_names:
    importlib.import_module(module_paths[name]).main()
    jax.clear_caches()
if TIME_RATIOS:
    print_table(
        "emaopt's time divided by the peer's",
        ("Work", "Peer", "Best case", "Worst case"),
        [
            (*key, f"{min(ratios):.2f}", f"{max(ratios):.2f}")
            for key, ratios in TIME_RATIOS.items()
        ],
    )
