"""Timing, memory measurement and table output for the benchmarks.

Candidates are timed in interleaved rounds, so that system noise affects them equally.
"""

import collections
import itertools
import random
import subprocess
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import jax
import numpy as np

# The functions to time, by label. The first is emaopt's, and the others are its peers.
type Candidates = dict[str, Callable[[], object]]

MIN_DURATION_SECONDS = 5

# Maps (table title, peer) to emaopt's time divided by the peer's, for each case.
TIME_RATIOS: dict[tuple[str, str], list[float]] = collections.defaultdict(list)


def time_interleaved(
    candidates: Candidates, calls_per_round: int, min_rounds: int
) -> dict[str, np.ndarray]:
    """Returns each candidate's milliseconds per call in each round, after a warm-up.

    Rounds continue past `min_rounds` until `MIN_DURATION_SECONDS` have elapsed, so that
    one latency spike cannot dominate a fast case.
    """
    times: dict[str, list[float]] = {name: [] for name in candidates}
    for candidate in candidates.values():
        jax.block_until_ready(candidate())
    deadline, rng = time.perf_counter() + MIN_DURATION_SECONDS, random.Random(0)
    for round_index in itertools.count():
        if round_index >= min_rounds and time.perf_counter() > deadline:
            break
        # Shuffle, so that no candidate always runs after the same predecessor.
        for name, candidate in rng.sample(list(candidates.items()), len(candidates)):
            if calls_per_round > 1:  # warm up caches and threads for this candidate
                jax.block_until_ready(candidate())
            start_time = time.perf_counter()
            for _ in range(calls_per_round):
                jax.block_until_ready(candidate())
            seconds = time.perf_counter() - start_time
            times[name].append(seconds / calls_per_round * 1e3)
    return {name: np.array(values) for name, values in times.items()}


def time_cycles(
    candidates: Candidates, period: int, min_cycles: int
) -> dict[str, np.ndarray]:
    """Returns each candidate's mean milliseconds per call in each cycle.

    A cycle is `period` calls. Use this for steps that do extra work once per `period`.
    """
    # Interleave single calls, or changes in machine speed would hide small differences.
    times = time_interleaved(
        candidates, calls_per_round=1, min_rounds=period * min_cycles
    )
    return {
        name: values[: len(values) // period * period].reshape(-1, period).mean(axis=1)
        for name, values in times.items()
    }


def measure_process_memory(*command: object, memory_limit: int | None = None) -> int:
    """Runs `command` to completion, and returns its peak resident set size in bytes.

    `memory_limit` limits the size of its data segment, in bytes.
    """
    prlimit = [] if memory_limit is None else ["prlimit", f"--data={memory_limit}"]
    # Launch through GNU time: a direct child would inherit this process's large peak.
    full_command = ["/usr/bin/time", "--format=%M", *prlimit, *map(str, command)]
    process = subprocess.run(full_command, capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(process.stderr)
    return 1024 * int(process.stderr.split()[-1])


def get_peak_memory() -> int:
    """Returns this process's peak resident bytes since `reset_peak_memory` (Linux)."""
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def reset_peak_memory() -> int:
    """Resets the peak to the current resident set size, and returns it in bytes."""
    Path("/proc/self/clear_refs").write_text("5")
    return get_peak_memory()


def make_stateful_candidate(
    step: Callable, state: object, *inputs: object
) -> Callable[[], object]:
    """Returns a candidate that runs `state = step(state, *inputs)` on each call.

    `step` is jitted, and `state` is donated.
    """
    jitted_step = jax.jit(step, donate_argnums=0, keep_unused=True)

    def run_step() -> object:
        nonlocal state
        state = jitted_step(state, *inputs)
        return state

    return run_step


def compare_candidates(
    title: str,
    cases: dict[str, Callable[[], Candidates]],
    *,
    calls_per_round: int = 1,
    min_rounds: int = 15,
) -> None:
    """Times the candidates of each case, and prints a table with a row per case.

    Each value of `cases` is a factory, which is called just before its case is timed.
    """
    times = {
        name: time_interleaved(make_candidates(), calls_per_round, min_rounds)
        for name, make_candidates in cases.items()
    }
    print_times(title, times)


def print_times(title: str, times: dict[str, dict[str, np.ndarray]]) -> None:
    """Prints `times[case][candidate]` as a table, and appends to `TIME_RATIOS`."""
    names = list(max(times.values(), key=len))
    rows = []
    for case, case_times in times.items():
        cells = {name: format_quartiles(values) for name, values in case_times.items()}
        for peer in list(case_times)[1:]:
            emaopt_time = np.median(case_times[names[0]])
            peer_time = np.median(case_times[peer])
            if min(emaopt_time, peer_time) > 0:  # a time difference can be negative
                TIME_RATIOS[title, peer].append(emaopt_time / peer_time)
                cells[peer] += f" **{emaopt_time / peer_time:.2f}**"
        rows.append((case, *(cells.get(name, "") for name in names)))
    print_table(title, ("Case", *names), rows)


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence]) -> None:
    """Prints `title`, then `header` and `rows` as a Markdown table."""
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def format_quartiles(times: np.ndarray) -> str:
    """Formats `times` as "median (first quartile to third quartile)"."""
    low, median, high = np.percentile(times, [25, 50, 75])
    spec = ".3g" if high < 990 else ".0f"
    return f"{median:{spec}} ({low:{spec}} to {high:{spec}})"
