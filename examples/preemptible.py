"""A preemptible training job: rerun the same command to resume after it is killed.

Afterwards, try `emaopt info DIRECTORY/snapshots`.
"""

import argparse

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
from etils import epath

import emaopt
from emaopt import posthoc, profiles

STEPS, CHECKPOINT_PERIOD = 2_000, 100
tx = optax.chain(emaopt.adam(0.05), posthoc.track())


@jax.jit
def train_step(params: dict, opt_state: tuple, step: int) -> tuple:
    # Derive the batch from `step`, so that a resumed job has the same trajectory.
    x, noise = jax.random.normal(jax.random.key(step), (2, 32, 100))
    y = x.sum(axis=1) + noise[:, 0]
    grads = jax.grad(lambda p: jnp.mean((x @ p["w"] - y) ** 2))(params)
    updates, opt_state = tx.update(grads, opt_state, params)
    return optax.apply_updates(params, updates), opt_state


def train_model(output_directory: epath.Path) -> None:
    params = {"w": jnp.zeros(100)}
    state = {"params": params, "opt_state": tx.init(params)}
    recorder = posthoc.Recorder(output_directory / "snapshots")
    save_steps = posthoc.snapshot_steps(STEPS)
    options = ocp.CheckpointManagerOptions(
        save_interval_steps=CHECKPOINT_PERIOD,
        max_to_keep=2,
        cleanup_tmp_directories=True,
    )
    checkpoint_directory = output_directory / "checkpoints"
    with ocp.CheckpointManager(checkpoint_directory, options=options) as manager:
        if last_step := manager.latest_step() or 0:
            state = manager.restore(last_step, args=ocp.args.StandardRestore(state))
        print(f"Training from step {last_step}", flush=True)
        params, opt_state = state["params"], state["opt_state"]
        for step in range(last_step + 1, STEPS + 1):
            params, opt_state = train_step(params, opt_state, step)
            # Save the snapshot first: a job resumed from this checkpoint skips `step`.
            if step in save_steps:
                recorder.save(opt_state, params)
            state = {"params": params, "opt_state": opt_state}
            manager.save(step, args=ocp.args.StandardSave(state))

    run = posthoc.load(output_directory / "snapshots")
    averaged = run.average(profiles.power_ema(0.1))
    print(run)
    for name, tree in {"raw": params, "averaged": averaged}.items():
        print(f"{name} weights: {jnp.abs(tree['w'] - 1).mean():.4f} from the truth")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "output_directory",
        metavar="DIRECTORY",
        help="directory for checkpoints and snapshots",
    )
    train_model(epath.Path(parser.parse_args().output_directory).resolve())
