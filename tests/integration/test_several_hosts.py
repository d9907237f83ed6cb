"""Two processes train one sharded model and record its snapshots.

The test runs this file as the script of each process.
"""

import functools
import os
import socket
import subprocess
import sys
import time

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import emaopt
from emaopt.posthoc._snapshots import writer

PROFILE = emaopt.profiles.polyak()
TX = optax.chain(emaopt.adam(0.05), emaopt.posthoc.track())


def make_initial_params(devices):
    mesh = Mesh(np.array(devices), "x")
    arrays = {"w": np.sin(np.arange(32, dtype="f")).reshape(8, 4), "b": np.ones(4, "f")}
    specs = {"w": PartitionSpec("x"), "b": PartitionSpec()}
    return {
        name: jax.make_array_from_callback(
            x.shape, NamedSharding(mesh, specs[name]), x.__getitem__
        )
        for name, x in arrays.items()
    }


@jax.jit
def take_step(params, state):
    def compute_loss(params):
        return jnp.sum((jnp.tanh(params["w"].sum(axis=0)) + params["b"] - 3) ** 2)

    updates, state = TX.update(jax.grad(compute_loss)(params), state, params)
    return optax.apply_updates(params, updates), state


def train_and_average(directory, devices):
    """Records 40 steps on `devices` in `directory`. Returns the post-hoc average."""
    params = make_initial_params(devices)
    host_local = {"n": jnp.arange(3), "table": np.ones(2, "f")}  # not sharded
    state = jax.jit(TX.init)(params | dict.fromkeys(host_local))
    params |= dict.fromkeys(host_local)
    recorder = emaopt.posthoc.Recorder(directory, keep=3)
    with ocp.CheckpointManager(f"{directory}_checkpoints") as manager:
        for step in range(1, 41):
            params, state = take_step(params, state)
            if step % 10:
                continue
            save_args = ocp.args.StandardSave(params)
            save_functions = [
                functools.partial(recorder.save, state, params | host_local),
                functools.partial(manager.save, step, args=save_args),
            ]
            if step % 20 == 0:  # both orders must work
                save_functions.reverse()
            for save in save_functions:
                time.sleep(0.2 * jax.process_index())  # delay host 1
                save()
    if jax.process_count() > 1:
        assert_write_error_raises_on_all_hosts(recorder, *take_step(params, state))
        assert_nan_on_one_host_warns_on_all_hosts(recorder, *take_step(params, state))
        assert_global_arrays_are_supported(params)
    run = emaopt.posthoc.load(directory)
    if jax.process_index() == 0:  # these calls must not wait for host 1
        np.save(f"{directory}_unsharded.npy", run.average(PROFILE)["w"])
        checkpoint_run = emaopt.posthoc.load(f"{directory}_checkpoints")
        checkpoint_run.export(PROFILE, f"{directory}_export")
    return run.average(PROFILE, like=params | host_local)


def assert_write_error_raises_on_all_hosts(recorder, params, state):
    def raise_disk_full(*_):
        raise OSError("No space left on device")

    with pytest.MonkeyPatch.context() as patch:
        if jax.process_index() == 1:
            patch.setattr(writer, "write_durably", raise_disk_full)
        with pytest.raises(OSError, match="No space"):
            recorder.save(state, params)


def assert_nan_on_one_host_warns_on_all_hosts(recorder, params, state):
    set_last_row_to_nan = jax.jit(
        lambda w: w.at[-1].set(jnp.nan), out_shardings=params["w"].sharding
    )
    with pytest.warns(RuntimeWarning, match="not finite at step 41"):
        recorder.save(state, params | {"w": set_last_row_to_nan(params["w"])})


def assert_global_arrays_are_supported(params):
    def assert_is_scaled_params(actual, factor):
        assert actual["w"].sharding == params["w"].sharding
        assert jnp.allclose(actual["w"], factor * params["w"], rtol=1e-5)

    trees = {step: optax.tree.scale(step + 1.0, params) for step in (0, 10)}
    assert_is_scaled_params(emaopt.posthoc.merge(trees.values()), 6)
    run = emaopt.posthoc.from_checkpoints(trees)
    assert_is_scaled_params(run.average(PROFILE), 6.5)

    layer = nn.BatchNorm(use_running_average=False)
    replicated = params["b"].sharding
    init = jax.jit(layer.init, out_shardings=replicated)
    variables = init(jax.random.key(0), params["w"])
    variables = emaopt.linen.recalibrate(
        lambda v, x: layer.apply(v, x, mutable=True), variables, [params["w"]]
    )
    assert jnp.allclose(variables["batch_stats"]["mean"], params["w"].mean(axis=0))


@pytest.mark.slow
def test_snapshots_of_two_hosts_load_on_another_device_count(tmp_path):
    with socket.socket() as port_socket:
        port_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{port_socket.getsockname()[1]}"
    # A proxy setting would send the coordinator's traffic off this machine.
    environment = {k: v for k, v in os.environ.items() if "proxy" not in k.lower()}
    hosts = [
        subprocess.Popen(
            [sys.executable, __file__, address, str(index), tmp_path / "run"],
            env=environment | {"JAX_PLATFORMS": "cpu"},
        )
        for index in range(2)
    ]
    try:
        assert [host.wait(timeout=240) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()

    devices = jax.devices("cpu")
    expected = jax.device_get(train_and_average(tmp_path / "reference", devices[:1]))
    run = emaopt.posthoc.load(tmp_path / "run")
    like = make_initial_params(devices)
    like |= {name: expected[name] for name in ("n", "table")}
    actual = run.average(PROFILE, like=like)
    assert (len(run.steps), run.steps[-1]) == (3, 40)
    assert emaopt.posthoc.load(tmp_path / "run_checkpoints").steps == [10, 20, 30, 40]
    assert (np.load(tmp_path / "run_unsharded.npy") == actual["w"]).all()
    exported = emaopt.posthoc.merge([tmp_path / "run_export"])
    expected_export = emaopt.posthoc.merge([tmp_path / "reference_export"])
    chex.assert_trees_all_close(exported, expected_export, atol=1e-4)
    assert actual["w"].sharding == like["w"].sharding
    chex.assert_trees_all_close(jax.device_get(actual), expected, atol=1e-4)
    host_shards = [np.load(tmp_path / f"run_{index}.npy") for index in range(2)]
    chex.assert_trees_all_close(np.concatenate(host_shards), expected["w"], atol=1e-4)


if __name__ == "__main__":
    from jax._src.lib import _jax

    address, index, directory = sys.argv[1:]
    # JAX has no setting for gloo's address, which defaults to the host name's.
    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
    )
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=int(index),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    shards = train_and_average(directory, jax.devices())["w"].addressable_shards
    local_rows = np.concatenate([shard.data for shard in shards])
    np.save(f"{directory}_{index}.npy", local_rows)
