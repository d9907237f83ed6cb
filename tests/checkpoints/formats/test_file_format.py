"""Tests that a subclass of `FileFormat` and an entry in `FORMATS` add a format."""

import os

import numpy as np
import pytest
from model_files import load_pretrained

from emaopt import posthoc, profiles
from emaopt._checkpoints.files import is_file_with_suffix
from emaopt._checkpoints.formats import FORMATS
from emaopt._checkpoints.formats.base import FileFormat
from emaopt._checkpoints.formats.hugging_face import SafetensorsFormat
from emaopt._checkpoints.formats.memory import make_memory_source
from emaopt._checkpoints.source import Layout


class NpzFormat(FileFormat):
    """A read-only format."""

    name, suffixes = "npz", (".npz",)

    def detect(self, path, subtree):
        return is_file_with_suffix(path, self.suffixes)

    def open(self, path, subtree):
        with np.load(path) as arrays:
            contents = make_memory_source(dict(arrays), str(path)).open()
        return contents._replace(layout=Layout(self, has_dotted_names=True))

    def write(self, result, path):
        SafetensorsFormat().write(result, path)


@pytest.fixture
def npz_format():
    FORMATS.append(NpzFormat())
    yield
    FORMATS.pop()


@pytest.mark.usefixtures("npz_format")
def test_added_format_is_discovered_and_exported_as_safetensors(tmp_path):
    for step in (10, 20):
        np.savez(tmp_path / f"{step}.npz", **{"head.w": np.full(2, step, "f")})

    run = posthoc.load(tmp_path)
    out = run.export(profiles.ema(0.0), tmp_path / "out")

    assert run.steps == [10, 20]
    assert os.listdir(out) == ["model.safetensors"]
    assert load_pretrained(out)["head.w"].tolist() == [20, 20]


@pytest.mark.usefixtures("npz_format")
def test_added_format_merges_with_nested_tree(tmp_path):
    np.savez(tmp_path / "a.npz", **{"head.w": np.full(2, 1, "f")})

    result = posthoc.merge([tmp_path / "a.npz", {"head": {"w": np.full(2, 3, "f")}}])

    assert result["head"]["w"].tolist() == [2, 2]
