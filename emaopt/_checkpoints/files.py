"""File system helpers for local paths and for URLs of object stores."""

import contextlib
import glob
import os
import re
import tempfile
from collections.abc import Iterator
from typing import Any

from etils import epath

type Json = Any
type PathLike = str | os.PathLike[str]

_SCHEMES = "gs", "s3", "az", "hf"
# `pathlib` turns gs://bucket into gs:/bucket, so match one slash too.
_URL = re.compile(r"([a-zA-Z][\w+.:-]+):/+(.*)")


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def resolve_path(path: PathLike) -> epath.Path:
    """Converts `path` to an absolute local path, or to a URL with a known scheme."""
    text = os.fspath(path)
    if not (url := _URL.fullmatch(text)):
        return _resolve_local_path(text)
    if url[1] not in _SCHEMES:
        raise ValueError(
            f"{text} has the unsupported URL scheme {url[1]}://. Use an absolute local "
            f"path, or one of the schemes {_SCHEMES}."
        )
    return epath.Path(f"{url[1]}://{url[2]}")


def _resolve_local_path(text: str) -> epath.Path:
    text = os.path.expanduser(text)
    # `abspath` alone is wrong for symlink/.., which is the parent of the link's target.
    text = re.sub(r"^.*/\.\.(?=/|$)", lambda match: os.path.realpath(match[0]), text)
    text = re.sub("^//", "/", os.path.abspath(text))  # TensorStore rejects //
    # etils interprets /hf/a as hf://a. /../hf/a is the same local file.
    return epath.Path(f"/..{text}" if is_remote(epath.Path(text)) else text)


def get_scheme(path: epath.Path) -> str | None:
    """Returns the URL scheme of `path`, such as `"gs"`, or `None` if it is local."""
    scheme, separator, _ = os.fspath(path).partition("://")
    return scheme if separator else None


def is_remote(path: epath.Path) -> bool:
    return get_scheme(path) is not None


def check_path_is_new(path: epath.Path) -> None:
    """Raises `FileExistsError` if `path` exists, or is in or is a dangling symlink."""
    if path.exists():
        raise FileExistsError(
            f"{path} exists and is never overwritten. Use a new path."
        )
    for link in filter(os.path.islink, (path, *path.parents)):
        if not link.exists():
            raise FileExistsError(
                f"{link} is a dangling symlink to {os.readlink(link)}, and is never "
                "overwritten. Use a new path."
            )


def is_file_with_suffix(path: epath.Path, suffixes: tuple[str, ...]) -> bool:
    return path.name.endswith(suffixes) and not path.is_dir()


def glob_directory(directory: epath.Path, pattern: str) -> list[epath.Path]:
    """Returns the sorted paths in `directory` that match `pattern`.

    Use it instead of `iterdir`, which gcsfs serves from a cache that never expires.
    """
    paths = sorted(epath.Path(glob.escape(os.fspath(directory))).glob(pattern))
    if not paths and not is_remote(directory):
        # `glob` suppresses I/O errors, so an unreadable directory would appear empty.
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            os.scandir(directory).close()
    return paths


def write_durably(file: epath.Path, content: bytes) -> None:
    """Writes `content` to `file`, and returns once it is in persistent storage."""
    with file.open("wb") as stream:
        stream.write(content)
        if not is_remote(file):  # closing a remote file uploads it
            stream.flush()
            os.fsync(stream.fileno())


@contextlib.contextmanager
def write_atomically(path: epath.Path) -> Iterator[epath.Path]:
    """Yields a temporary path of the same name, and renames it to the local `path`."""
    parent = path.parent
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".emaopt-partial-", dir=parent) as name:
        yield (temporary_path := resolve_path(name) / path.name)
        check_path_is_new(path)
        temporary_path.rename(path)


@contextlib.contextmanager
def report_corruption(subject: str, advice: str = "") -> Iterator[None]:
    """Reraises parsing errors as a `ValueError` that says `subject` is corrupt.

    `advice` is appended to the message. I/O errors, such as a timeout, propagate.
    """
    try:
        yield
    except (FileNotFoundError, LookupError, TypeError, ValueError) as error:
        cause = repr(error) if isinstance(error, LookupError) else str(error)
        message = f"{subject} is corrupt: {cause.rstrip('.'):.400}.{advice}"
        raise ValueError(message) from error


@contextlib.contextmanager
def report_deletion(file: epath.Path) -> Iterator[None]:
    """Reraises a `ValueError` as `FileNotFoundError` if `file` no longer exists."""
    try:
        yield
    except ValueError as error:
        if file.exists():
            raise
        message = f"{file} was deleted or moved after it was opened."
        raise FileNotFoundError(message) from error
