"""Kills and restarts `examples/preemptible.py` repeatedly.

The test runs this file as a script, which forks and kills the jobs.
"""

import os
import random
import runpy
import signal
import subprocess
import sys
import threading
from pathlib import Path

import orbax.checkpoint as ocp
import pytest

from emaopt import posthoc, profiles

EXAMPLE_PATH = Path(__file__).parents[2] / "examples" / "preemptible.py"
SNAPSHOT_STEPS = posthoc.snapshot_steps(2_000)
KILL_COUNT = 30


@pytest.mark.slow
def test_run_killed_30_times_has_the_averages_of_an_uninterrupted_run(tmp_path):
    environment = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }

    subprocess.run([sys.executable, __file__, tmp_path], env=environment, check=True)

    killed = posthoc.load(tmp_path / "killed" / "snapshots")
    uninterrupted = posthoc.load(tmp_path / "uninterrupted" / "snapshots")
    assert killed.steps == uninterrupted.steps == SNAPSHOT_STEPS
    for profile in (profiles.power_ema(0.03), profiles.polyak()):
        expected = uninterrupted.average(profile)["w"]
        assert (killed.average(profile)["w"] == expected).all()


def run_job(directory, kill_step=None, delay_seconds=0.0):
    """Runs the example in a child process, and returns its exit code.

    If `kill_step` is set, the child gets SIGKILL `delay_seconds` after that step.
    """
    if child_pid := os.fork():  # a forked child does not repeat the imports
        return os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
    kill_timer = threading.Timer(delay_seconds, os.kill, (os.getpid(), signal.SIGKILL))
    original_save = ocp.CheckpointManager.save

    def start_timer_and_save(self, step, **arguments):
        if kill_step and step >= kill_step and not kill_timer.is_alive():
            kill_timer.start()
        if kill_step and step == SNAPSHOT_STEPS[-1]:
            kill_timer.join()  # only the job without a kill_step may finish
        return original_save(self, step, **arguments)

    ocp.CheckpointManager.save = start_timer_and_save
    sys.argv[1] = directory
    runpy.run_path(str(EXAMPLE_PATH), run_name="__main__")
    os._exit(0)


def run_all_jobs(root):
    assert run_job(f"{root}/uninterrupted") == 0

    rng = random.Random(0)
    # One third of the kills each: at any step, near a snapshot, and near a checkpoint.
    candidate_steps = (
        range(1, 2_000),
        [step - 1 for step in SNAPSHOT_STEPS],
        range(100, 2_000, 100),
    )
    kill_steps = sorted(rng.choice(candidate_steps[i % 3]) for i in range(KILL_COUNT))
    for kill_step in kill_steps:
        delay_seconds = 10 ** rng.uniform(-3, -0.7)
        assert run_job(f"{root}/killed", kill_step, delay_seconds) == -signal.SIGKILL
    assert run_job(f"{root}/killed") == 0


if __name__ == "__main__":
    run_all_jobs(sys.argv[1])
