"""Saving compiles no program over all leaves, and leaves no host copy behind."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from emaopt import posthoc
from emaopt.posthoc._tracker.transform import read_trackers

TRACK = posthoc.track()


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_live_hash_equals_the_hash_that_the_next_update_logs(axis_type):
    mesh = Mesh(np.array(jax.devices()), ("x",), axis_types=(axis_type,))
    rng, sharding = np.random.default_rng(0), NamedSharding(mesh, PartitionSpec("x"))

    def make_params():
        return {
            "sharded": jax.device_put(rng.normal(size=(64, 5)).astype("f"), sharding),
            "bfloat16": jnp.asarray(rng.normal(size=7), jnp.bfloat16),
            "complex": (rng.normal(size=3) + 1j).astype(np.complex64),
            "non_finite": np.float32([np.nan, np.inf, -0.0]),
            "empty": jnp.zeros((0, 2)),
            "scalar": float(rng.normal()),
        }

    update = jax.jit(lambda state, params: TRACK.update(None, state, params)[1])
    state = TRACK.init(params := make_params())
    # Steps 0 and 32 hash every element, and so does a step with unchanged params.
    for step in range(34):
        params = params if step == 5 else make_params()
        live_hash = read_trackers(state, params).trajectory.live_hash
        state = update(state, params)
        assert live_hash == int(state.track_log.path_hash) % 2**32


def test_first_save_compiles_no_more_for_ten_times_the_leaves(tmp_path):
    def count_compiled_lines(leaf_count):
        params = [jnp.ones(3)] * leaf_count
        state, directory = TRACK.init(params), tmp_path / f"dump_{leaf_count}"
        jax.clear_caches()
        jax.config.update("jax_dump_ir_to", str(directory))
        try:
            posthoc.Recorder(tmp_path / str(leaf_count)).save(state, params)
        finally:
            jax.config.update("jax_dump_ir_to", "")
        return sum(len(x.read_text().splitlines()) for x in directory.iterdir())

    assert 0 < count_compiled_lines(200) <= count_compiled_lines(20)


@pytest.mark.cpu_only
@pytest.mark.parametrize("spec", [None, PartitionSpec(), PartitionSpec("x")])
@pytest.mark.parametrize("function", ["Recorder.save", "save", "merge"])
def test_no_host_copy_outlives_the_call(tmp_path, function, spec):
    mesh, shape = Mesh(np.array(jax.devices()[:2]), ("x",)), (24, 10)

    def transpose_layout(x):
        """Makes the CPU copy `x` to read it, and cache that, as accelerators do."""
        if x.shape != shape:
            return x
        sharding = x.sharding if spec is None else NamedSharding(mesh, spec)
        return jax.device_put(x, Format(Layout((1, 0)), sharding))

    def count_host_copies():
        arrays = [x for x in gc.get_objects() if type(x) is type(params["w"])]
        arrays += [
            y.data
            for x in jax.tree.leaves((state, params))
            for y in x.addressable_shards
        ]
        return sum(x._npy_value is not None and x.shape[-1:] == (10,) for x in arrays)  # noqa: SLF001

    params = {"w": jnp.arange(240.0).reshape(shape)}
    state, params = jax.tree.map(transpose_layout, (TRACK.init(params), params))
    gc.collect()
    count_before = count_host_copies()
    if function == "Recorder.save":
        posthoc.Recorder(tmp_path).save(state, params)
    elif function == "save":
        posthoc.save(params, tmp_path / "params.safetensors")
    else:
        assert (posthoc.merge([params] * 2)["w"] == params["w"]).all()
    assert count_host_copies() == count_before
    np.asarray(params["w"].addressable_shards[0].data)
    assert count_host_copies() > count_before  # the cache is observable
