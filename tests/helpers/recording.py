"""Records snapshots of a trajectory, for the post-hoc tests.

The trajectory `thetas` is a pytree whose leaves have the step as their first axis.
"""

import functools

import jax
import numpy as np

from emaopt import posthoc


@functools.cache
def get_tracker(every=1):
    """Returns a cached tracker, so that `advance_tracker` reuses its compilation."""
    return posthoc.track(every=every)


@functools.partial(jax.jit, static_argnums=0)
def advance_tracker(tx, state, thetas, start, stop):
    """Updates `state` with the params of each step in `range(start, stop)`."""

    def update_state(step, state):
        return tx.update(None, state, get_params_at(thetas, step))[1]

    return jax.lax.fori_loop(start, stop, update_state, state)


def get_params_at(thetas, index):
    return jax.tree.map(lambda x: x[index], thetas)


def compute_state_at(thetas, step, every=1):
    """Returns `(state, params)` at `step`: the arguments of `Recorder.save`."""
    tx = get_tracker(every)
    initial_state = tx.init(get_params_at(thetas, 0))
    state = advance_tracker(tx, initial_state, thetas, 0, step)
    return state, get_params_at(thetas, step)


def record_snapshots(directory, thetas, steps, *, every=1, **arguments):
    """Saves a snapshot of `thetas` at each of `steps`, with one `Recorder`."""
    tx, recorder = get_tracker(every), posthoc.Recorder(directory, **arguments)
    state, previous_step = tx.init(get_params_at(thetas, 0)), 0
    for step in steps:
        state = advance_tracker(tx, state, thetas, previous_step, step)
        recorder.save(state, get_params_at(thetas, step))
        previous_step = step


def record_and_load(directory, thetas, steps=None, **arguments):
    """Records `thetas` and returns its `Run`. `steps` defaults to `snapshot_steps`."""
    step_count = len(jax.tree.leaves(thetas)[0]) - 1
    steps = steps or posthoc.snapshot_steps(step_count)
    record_snapshots(directory, thetas, steps, **arguments)
    return posthoc.load(directory)


def make_branch(thetas, step, seed):
    """Returns `thetas` up to and including `step`, continued by a new random walk."""
    noise = np.random.default_rng(seed).normal(size=thetas[step + 1 :].shape)
    continuation = thetas[step] + 0.01 * noise.cumsum(axis=0)
    return np.concatenate([thetas[: step + 1], continuation.astype(thetas.dtype)])


def find_snapshot_directory(root, step):
    (directory,) = root.glob(f"save_*_step_{step}_*")
    return directory


def read_files(directory):
    """Returns the bytes of every file under `directory`, by path."""
    return {file: file.read_bytes() for file in directory.rglob("*") if file.is_file()}


def compute_relative_error(result, profile, thetas):
    """Measures the relative error of `result`, which `Run.error` only estimates."""
    expected = profile.weights(len(thetas) - 1) @ thetas.astype(float)
    return np.linalg.norm(result - expected) / np.linalg.norm(expected - thetas[-1])
