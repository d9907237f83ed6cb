"""Tests URLs against an in-memory file system, without network access."""

import io
import os
import pathlib
import sys

import fsspec
import numpy as np
import pytest
import safetensors.numpy
import tensorstore
from etils.epath import backend
from loops import make_random_walk
from recording import read_files, record_and_load, record_snapshots

from emaopt import posthoc, profiles
from emaopt._checkpoints.discovery import find_numbered_checkpoints
from emaopt._checkpoints.files import resolve_path
from emaopt._checkpoints.formats import orbax_writer
from emaopt.cli import main

THETAS, PROFILE = make_random_walk(300, size=100), profiles.polyak()
TREE = {"w": np.ones(2, "f")}


class FakeBucket(fsspec.AbstractFileSystem):
    """An object store without directories or renames. Closing a file commits it."""

    protocol, cachable = ("gs", "s3", "az", "hf"), False

    def __init__(self):
        super().__init__()
        self.objects = {}

    def ls(self, path, detail=True, **_):
        prefix, entries = f"{self._strip_protocol(path)}/".lstrip("/"), {}
        for key, content in self.objects.items():
            if key.startswith(prefix):
                name = prefix + key.removeprefix(prefix).partition("/")[0]
                entry_type = "file" if name == key else "directory"
                entries[name] = {"name": name, "type": entry_type, "size": len(content)}
        if not entries:
            raise FileNotFoundError(path)
        return list(entries.values() if detail else entries)

    def _open(self, path, mode, **_):
        if "r" in mode:
            self.info(path)
            return io.BytesIO(self.objects[path])
        stream = io.BytesIO()
        stream.close = lambda: self.objects.setdefault(path, stream.getvalue())
        return stream

    def rm_file(self, path):
        self.objects.pop(self._strip_protocol(path), None)


@pytest.fixture
def objects(monkeypatch, tmp_path):
    bucket = FakeBucket()
    monkeypatch.setenv("EPATH_USE_TF", "false")
    monkeypatch.setattr(backend.fsspec_backend, "fs", lambda _: bucket)
    monkeypatch.chdir(tmp_path)
    return bucket.objects


@pytest.mark.parametrize("path_type", [str, pathlib.Path])
def test_url_is_not_converted_to_local_path(objects, tmp_path, path_type):
    steps = [100, 150, 200, 300]
    run = record_and_load(path_type("gs://bucket/run"), THETAS, steps, keep=3)
    assert not os.listdir(tmp_path)
    assert len(objects) == 3 * 3
    assert all(key.startswith("bucket/run/save_") for key in objects)
    local = record_and_load(tmp_path, THETAS, steps, keep=3)
    assert (run.average(PROFILE) == local.average(PROFILE)).all()


def test_url_with_brackets_loads_but_rejects_keep(objects):
    run = record_and_load("gs://bucket/[64,64]", THETAS, [100, 200])
    assert run.steps == [100, 200]
    with pytest.raises(ValueError, match="keep cannot delete"):
        posthoc.Recorder("gs://bucket/[64,64]", keep=1)


def test_snapshot_without_commit_marker_is_skipped(objects):
    record_snapshots("gs://bucket/run", THETAS, [100, 200])
    del objects[max(key for key in objects if key.endswith("finished.txt"))]
    assert posthoc.load("gs://bucket/run").steps == [100]
    assert record_and_load("gs://bucket/run", THETAS, [200]).steps == [100, 200]


def test_orbax_save_without_commit_marker_is_skipped(objects):
    for step in (100, 200):
        objects[f"bucket/run/{step}/default/_METADATA"] = b"{}"
    objects["bucket/run/100/commit_success.txt"] = b""
    paths = find_numbered_checkpoints(resolve_path("gs://bucket/run"), None)
    assert list(paths) == [100]


def test_safetensors_are_read_remotely_but_written_only_locally(objects):
    for step in (1, 3):
        content = safetensors.numpy.save({"w": np.full(3, step, "f")})
        objects[f"bucket/run/step_{step}.safetensors"] = content
    run = posthoc.load("gs://bucket/run")
    out = run.export(profiles.ema(0.0), "last.safetensors")
    assert safetensors.numpy.load_file(out)["w"].tolist() == [3, 3, 3]
    with pytest.raises(ValueError, match="must be a local path"):
        run.export(profiles.ema(0.0), "gs://bucket/last.safetensors")


@pytest.mark.parametrize("scheme", ["s3", "az", "hf"])
def test_snapshots_are_read_back_from_other_schemes(objects, tmp_path, scheme):
    run = record_and_load(f"{scheme}://bucket/run", THETAS, [100, 200])
    assert not os.listdir(tmp_path)
    local = record_and_load(tmp_path, THETAS, [100, 200])
    assert (run.average(PROFILE) == local.average(PROFILE)).all()


@pytest.mark.parametrize("scheme", ["s3", "az", "hf"])
def test_orbax_output_to_other_schemes_is_rejected(objects, tmp_path, scheme):
    with pytest.raises(ValueError, match=f"Cannot write to {scheme}://bucket/out"):
        posthoc.save(TREE, f"{scheme}://bucket/out")
    assert not objects
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("name", ["trial#1", "best?"])
def test_orbax_output_url_that_orbax_truncates_is_rejected(objects, monkeypatch, name):
    monkeypatch.delattr(orbax_writer.ocp, "Checkpointer")  # it would bypass the fake
    with pytest.raises(ValueError, match=r"truncates a URL at # or \?"):
        posthoc.save(TREE, f"gs://bucket/{name}/out")


@pytest.fixture
def uploaded_checkpoint(objects, tmp_path, monkeypatch):
    """Copies an Orbax checkpoint, without its commit marker, to `bucket/run/100`."""
    posthoc.save(TREE, tmp_path / "run" / "100")
    for file, content in read_files(tmp_path).items():
        if file.name != "commit_success.txt":
            objects[f"bucket/{file.relative_to(tmp_path)}"] = content
    monkeypatch.delattr(tensorstore, "open")  # it would bypass the fake


@pytest.mark.usefixtures("uploaded_checkpoint")
@pytest.mark.parametrize("scheme", ["az", "hf"])
def test_orbax_input_without_tensorstore_driver_is_rejected(scheme):
    with pytest.raises(ValueError, match=f"^TensorStore has no driver for {scheme}://"):
        posthoc.load(f"{scheme}://bucket/run")


@pytest.mark.usefixtures("uploaded_checkpoint")
def test_orbax_checkpoint_uploaded_to_s3_needs_no_commit_marker():
    paths = find_numbered_checkpoints(resolve_path("s3://bucket/run"), None)
    assert list(paths) == [100]


@pytest.mark.parametrize(("scheme", "driver"), [("gs", "gcs"), ("s3", "s3")])
def test_orbax_arrays_are_requested_from_the_bucket(
    objects, tmp_path, monkeypatch, scheme, driver
):
    def open_local_copy(spec, open_array=tensorstore.open, **options):
        store = spec["kvstore"]
        assert store == {"driver": driver, "bucket": "bucket", "path": "100/w"}
        local_store = {"driver": "file", "path": str(tmp_path / store["path"])}
        return open_array(spec | {"kvstore": local_store}, **options)

    posthoc.save(TREE, tmp_path / "100")
    for file, content in read_files(tmp_path).items():
        objects[f"bucket/{file.relative_to(tmp_path)}"] = content
    monkeypatch.setattr(tensorstore, "open", open_local_copy)
    assert posthoc.merge([f"{scheme}://bucket/100"])["w"].tolist() == [1, 1]


@pytest.mark.parametrize(("scheme", "package"), [("s3", "s3fs"), ("az", "adlfs")])
def test_missing_fsspec_driver_is_named_in_one_line(monkeypatch, scheme, package):
    monkeypatch.setenv("EPATH_USE_TF", "false")
    monkeypatch.setitem(sys.modules, package, None)
    # Only import the driver's class, so that no client can be constructed.
    monkeypatch.setattr(
        backend.fsspec_backend, "fs", lambda _: fsspec.get_filesystem_class(scheme)
    )
    with pytest.raises(SystemExit, match=rf"\Aemaopt: Install {package} .*\Z"):
        main(["info", f"{scheme}://bucket/run"])
    with pytest.raises(ImportError, match=package):
        record_snapshots(f"{scheme}://bucket/run", THETAS, [100])


@pytest.mark.parametrize("path_type", [str, pathlib.Path])
@pytest.mark.parametrize("scheme", ["file", "gcs", "git+ssh", "simplecache::s3"])
def test_unsupported_scheme_is_rejected(path_type, scheme):
    with pytest.raises(ValueError, match="unsupported URL scheme"):
        resolve_path(path_type(f"{scheme}://bucket/run"))
