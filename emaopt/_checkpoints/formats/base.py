"""The interface that each checkpoint file format implements."""

import abc
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np
from etils import epath

from emaopt._checkpoints.source import Contents
from emaopt._core.trees.paths import KeyPath


class LazyResult(NamedTuple):
    """A tree to write, whose arrays are computed on demand to bound memory.

    Attributes:
        contents: The last source, which supplies the structure, shapes and layout.
        dtypes: The dtype of each array.
        requested_dtype: The caller's `dtype` argument, if there was one.
        compute_arrays: Computes the arrays at some key paths. Request each only once.
    """

    contents: Contents
    dtypes: dict[KeyPath, np.dtype]
    requested_dtype: np.dtype | None
    compute_arrays: Callable[[Collection[KeyPath]], dict[KeyPath, np.ndarray]]


class FileFormat(abc.ABC):
    """A checkpoint file format.

    In each method, `subtree` is the caller's argument that selects the params.

    Attributes:
        name: Identifies the format in error messages.
        suffixes: The suffixes of its files. A step number precedes the suffix.
        output_suffixes: An output path with one of these suffixes selects this format.
        is_fallback: Whether discovery prefers another format's files to this one's.
    """

    name: str
    suffixes: tuple[str, ...] = ()
    output_suffixes: tuple[str, ...] = ()
    is_fallback: bool = False

    @abc.abstractmethod
    def detect(self, path: epath.Path, subtree: str | None) -> bool:
        """Returns whether the file or directory `path` has this format."""

    @abc.abstractmethod
    def open(self, path: epath.Path, subtree: str | None) -> Contents:
        """Reads the metadata of a detected `path`, with `Layout(self, ...)`."""

    @abc.abstractmethod
    def write(self, result: LazyResult, path: epath.Path) -> None:
        """Writes `result` atomically to the new `path`.

        A read-only format delegates to `SafetensorsFormat.write`.
        """

    def is_finished(self, path: epath.Path, subtree: str | None, is_last: bool) -> bool:
        """Returns whether the save of `path` finished. Discovery skips it otherwise.

        `is_last` is true if no other checkpoint in the series has a higher step.
        """
        return True


def get_weights_path(path: epath.Path, subtree: str | None) -> epath.Path:
    """Returns `path / subtree` if that is a directory, and otherwise `path`.

    A diffusers pipeline has one subdirectory for each model, such as `unet`.
    """
    subdirectory = path / (subtree or "").lstrip(
        "/"
    )  # an absolute path replaces `path`
    return subdirectory if subtree and subdirectory.is_dir() else path
