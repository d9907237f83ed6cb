"""Tests and times emaopt on this machine's GPU or TPU, and prints one table."""

import argparse
import os
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[1]
# Tests of code that runs on the device. One case of each runs, unless it is `cpu_only`.
QUICK_TESTS = """
    tests/averaging
    tests/core/test_bfloat16_storage.py
    tests/core/test_lerp.py
    tests/optimizers/test_packing.py
    tests/integration/test_stored_formats.py
    tests/normalization/test_batch_norm.py
    tests/statistics/test_moments.py
    tests/optimizers/test_aliases.py
    tests/statistics/test_gradient_norms.py
    tests/statistics/test_smooth.py
    tests/optimizers/test_codecs.py
    tests/optimizers/test_mixed_precision.py
    tests/posthoc/snapshots/test_recorder.py
    tests/posthoc/tracker
    tests/test_linen.py
    tests/test_nnx.py
""".split()  # noqa: SIM905
# All cases of this test run, to cover buffer donation for every transformation.
CONTRACT_TEST = (
    "tests/integration/test_contract.py::"
    "test_donated_steps_match_scan_and_keep_earlier_results_valid"
)


def get_platform() -> str:
    """Returns JAX's default backend: "cpu", "gpu" or "tpu"."""
    # Query it in a subprocess: a process that initializes a TPU locks it until exit.
    script = "import jax; print(jax.default_backend())"
    return subprocess.check_output([sys.executable, "-c", script], text=True).strip()


def run_tests(platform: str, pytest_options: list[str]) -> bool:
    """Runs pytest with `pytest_options`, and returns whether all tests passed."""
    # A GPU supports several worker processes, but a TPU supports only one process.
    worker_count = 0 if platform == "tpu" else min(os.cpu_count(), 8)
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *pytest_options]
    command += ["-n", str(worker_count), "-m", "not cpu_only"]
    exit_codes = [
        subprocess.run([*command, *selection], cwd=REPOSITORY_ROOT).returncode
        for selection in (["--quick", *QUICK_TESTS], [CONTRACT_TEST])
    ]
    return not any(exit_codes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="check this script on any device: collect the tests, and time a tiny tree",
    )
    is_dry_run, start_time = parser.parse_args().dry_run, time.perf_counter()
    # Preallocation would leave no device memory for other test workers or PyTorch.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    platform = get_platform()
    if platform == "cpu" and not is_dry_run:
        sys.exit(
            f"JAX found no GPU or TPU under {sys.executable}. Set PYTHON= to select "
            "another environment, or change the runtime type on Colab."
        )
    has_passed = run_tests(platform, ["--collect-only", "-q"] if is_dry_run else [])

    # These imports initialize the device, so they must run after the tests exit.
    import jax
    from harness import print_table
    from speed.accelerator_steps import measure_rows, select_trees

    trees = {"2 tiny leaves": [(16, 16), (16,)]} if is_dry_run else select_trees()
    rows = measure_rows(trees)
    outcome = "FAILED" if not has_passed else "not run" if is_dry_run else "passed"
    print_table(
        f"{jax.devices()[0].device_kind}, jax {jax.__version__}, optax "
        f"{metadata.version('optax')}. Tests: {outcome}. "
        f"In all {time.perf_counter() - start_time:.0f} s.",
        ("Time of a step, and speed-up over Optax", *trees),
        rows,
    )
    sys.exit(not has_passed)


if __name__ == "__main__":
    main()
