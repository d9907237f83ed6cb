"""Tests that a local path names the same file as it does for the operating system."""

import errno
import grp
import os
import pathlib
import pwd
import shutil

import numpy as np
import orbax.checkpoint as ocp
import pytest
from etils import epath
from loops import make_random_walk
from model_files import save_pretrained
from recording import record_and_load

from emaopt import posthoc, profiles
from emaopt._checkpoints.discovery import open_checkpoint
from emaopt._checkpoints.files import is_remote, resolve_path
from emaopt.cli import main

THETAS, POLYAK = make_random_walk(300, size=100), profiles.polyak()
OUTPUT_NAMES = ["out", "out.safetensors"]


def make_tree(value):
    return {"w": np.full(2, value, "f")}


def read_weights(path, **arguments):
    return posthoc.merge([path], **arguments)["w"].tolist()


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")


@pytest.fixture
def root_named_like_scheme(tmp_path, monkeypatch):
    """Makes etils convert `tmp_path` to a URL, as it converts `/hf/a` to `hf://a`."""

    def get_scheme(path):
        is_inside = path.parts[: len(tmp_path.parts)] == tmp_path.parts
        return path.parts[1] if is_inside else None

    monkeypatch.setattr(type(epath.Path()), "_uri_scheme", property(get_scheme))


@pytest.fixture
def owner_without_passwd_entry(monkeypatch):
    def raise_key_error(owner_id):
        raise KeyError(f"id not found: {owner_id}")

    monkeypatch.setattr(pwd, "getpwuid", raise_key_error)
    monkeypatch.setattr(grp, "getgrgid", raise_key_error)


@pytest.mark.parametrize("path_type", [str, pathlib.Path])
@pytest.mark.parametrize("root", ["/hf", "/gs", "/s3", "/az"])
def test_directory_named_like_scheme_stays_local(root, path_type):
    path = resolve_path(path_type(f"{root}/run"))
    assert not is_remote(path)
    assert os.path.normpath(path / "a") == f"{root}/run/a"
    assert resolve_path(path) == path


@pytest.mark.parametrize(
    "environment", ["root_named_like_scheme", "owner_without_passwd_entry"]
)
class TestContainerVolume:
    @pytest.fixture(autouse=True)
    def apply_environment(self, request, environment):
        request.getfixturevalue(environment)

    def test_snapshots_are_saved_pruned_and_exported(self, tmp_path):
        thetas = {"w": THETAS}
        run = record_and_load(tmp_path / "run", thetas, [100, 200, 300], keep=2)
        run.export(POLYAK, tmp_path / "out")
        assert len(os.listdir(tmp_path / "run")) == 2
        assert read_weights(tmp_path / "out") == run.average(POLYAK)["w"].tolist()
        assert not os.listdir()

    @pytest.mark.parametrize("suffix", ["", ".safetensors"])
    def test_command_averages_saved_checkpoints(self, tmp_path, capsys, suffix):
        for step in (1, 3):
            posthoc.save(make_tree(step), tmp_path / f"run/step_{step}{suffix}")
        main(["average", str(tmp_path / "run"), "-o", "out", "--last", "2"])
        printed_path = capsys.readouterr().out.partition("Wrote ")[2].strip()
        assert os.path.samefile(printed_path, "out")
        assert read_weights(printed_path) == [2, 2]
        assert os.listdir() == ["out"]

    def test_orbax_restores_the_returned_path(self, tmp_path):
        out = posthoc.save(make_tree(1), tmp_path / "out")
        with ocp.StandardCheckpointer() as checkpointer:
            assert checkpointer.restore(out, make_tree(0))["w"].tolist() == [1, 1]
        assert not os.listdir()


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("out", "cwd/out"),
        ("../out", "out"),
        ("~/out", "home/out"),
        ("link/out", "volume/runs/out"),
        ("link/../out", "volume/out"),
        ("/{tmp_path}/out", "out"),
        ("./lr:/[1] #?/out", "cwd/lr:/[1] #?/out"),
    ],
)
def test_output_is_at_the_named_path(tmp_path, monkeypatch, path, expected):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "volume/runs").mkdir(parents=True)
    os.symlink(tmp_path / "volume/runs", "link")
    path = path.format(tmp_path=tmp_path)
    out = posthoc.save(make_tree(1), path)
    assert os.path.samefile(out, tmp_path / expected)
    assert read_weights(path) == [1, 1]


@pytest.mark.parametrize("name", [*OUTPUT_NAMES, "out/child"])
def test_dangling_symlink_is_not_overwritten(name):
    link = name.removesuffix("/child")
    os.symlink("unmounted", link)
    with pytest.raises(FileExistsError, match=f"{link} is a dangling symlink"):
        posthoc.save(make_tree(1), name)
    assert os.readlink(link) == "unmounted"
    assert os.listdir() == [link]


def test_dangling_symlink_created_during_export_is_not_overwritten(monkeypatch):
    # The mode of the temporary file is set just before it is renamed.
    monkeypatch.setattr(os, "chmod", lambda *_: os.symlink("unmounted", name))
    with pytest.raises(FileExistsError, match="dangling symlink"):
        posthoc.save(make_tree(1), name := "out.safetensors")
    assert os.readlink(name) == "unmounted"


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("a\\b", "backslash"),
        ("a\\b/out", "backslash"),
        ("1.orbax-checkpoint-tmp", "unfinished"),
    ],
)
def test_orbax_output_that_cannot_be_read_back_is_rejected(path, message):
    with pytest.raises(ValueError, match=message):
        posthoc.save(make_tree(1), path)
    assert not any(files for _, _, files in os.walk("."))


def test_orbax_input_with_backslash_is_not_reported_as_corrupt():
    os.rename(posthoc.save(make_tree(1), "out"), "a\\b")
    with pytest.raises(ValueError, match=r"^TensorStore .* backslash"):
        read_weights("a\\b")


def test_leaves_with_one_orbax_array_name_are_rejected():
    tree = {"a.w": np.zeros(2, "f"), "a": make_tree(1)}
    with pytest.raises(ValueError, match=r"Two leaves have the array name 'a\.w'"):
        posthoc.save(tree, "out")
    assert not os.listdir()


def test_leaf_key_is_not_used_as_an_absolute_path(tmp_path):
    with pytest.raises(ValueError, match="begins with a slash"):
        posthoc.save({str(tmp_path / "cwd/leaf"): np.zeros(2, "f")}, "out")
    assert not os.listdir()


def test_subtree_is_not_used_as_an_absolute_path(tmp_path):
    checkpoint = save_pretrained(tmp_path / "in", make_tree(1))
    unrelated = save_pretrained(tmp_path / "model", make_tree(2))
    with pytest.raises(ValueError, match="no tensor whose name begins with"):
        read_weights(checkpoint, subtree=str(unrelated))


def test_unreadable_checkpoint_is_not_skipped(tmp_path, monkeypatch):
    def scan_unless_last(path, scandir=os.scandir):
        if str(path).rstrip("/").endswith("checkpoint-2"):
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return scandir(path)

    for step in (1, 2):
        save_pretrained(tmp_path / f"run/checkpoint-{step}", make_tree(step))
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scan_unless_last)  # root ignores file modes
        with pytest.raises(PermissionError, match="checkpoint-2"):
            posthoc.load(tmp_path / "run")


def test_os_error_in_tensorstore_is_not_reported_as_corruption():
    chunk = pathlib.Path(posthoc.save(make_tree(1), "out"), "w", "0")
    chunk.unlink()
    chunk.symlink_to(chunk)
    with pytest.raises(OSError, match=os.strerror(errno.ELOOP)):
        read_weights("out")


@pytest.mark.parametrize("name", OUTPUT_NAMES)
def test_checkpoint_deleted_during_read_is_not_reported_as_corrupt(name):
    source = open_checkpoint(posthoc.save(make_tree(1), f"run/{name}"), None)
    (leaf,) = source.open().leaves.values()
    shutil.rmtree("run")
    with pytest.raises(FileNotFoundError, match=f"{name}.* was deleted or moved"):
        leaf.read_all()
