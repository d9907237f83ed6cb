"""Finds the checkpoints in a directory, and opens a checkpoint of any format."""

import functools
import re

from etils import epath

from emaopt._checkpoints.files import glob_directory, is_file_with_suffix
from emaopt._checkpoints.formats import FORMATS
from emaopt._checkpoints.formats.base import FileFormat
from emaopt._checkpoints.formats.hugging_face import is_shard
from emaopt._checkpoints.formats.orbax_reader import TREE_METADATA
from emaopt._checkpoints.source import Contents, Source

_NUMBER = re.compile(r"\d+(?:\.\d+)?")
_LABELED_STEP = re.compile(r"(?:step|iter|iteration)s?[-_=]?(\d+)", re.IGNORECASE)
_TEMPORARY_NAME = re.compile(r"(?i)(?<![a-z])(tmp|temp|partial|incomplete)(?![a-z])")


def open_checkpoint(path: epath.Path, subtree: str | None) -> Source:
    """Returns a source that detects the format of `path` when it is first opened."""
    return Source(str(path), functools.cache(lambda: _read_contents(path, subtree)))


def find_numbered_checkpoints(
    root: epath.Path, subtree: str | None
) -> dict[int, epath.Path]:
    """Finds the finished checkpoints in `root` by the steps in their names.

    Returns:
        The path of each step, in ascending order.
    """
    paths = _find_series(root, subtree)
    paths_by_step: dict[int, epath.Path] = {}
    for step, path in zip(_parse_steps(paths), paths, strict=True):
        if (other_path := paths_by_step.setdefault(step, path)) != path:
            raise ValueError(f"{other_path} and {path} both have the step {step}.")
    steps = sorted(paths_by_step)
    if steps and not _is_checkpoint(paths_by_step[steps[-1]], subtree, is_last=True):
        steps.pop()
    return {step: paths_by_step[step] for step in steps}


def is_single_checkpoint(path: epath.Path) -> bool:
    """Returns whether `path` is a file or a checkpoint, not a directory of them."""
    return not path.is_dir() or (path / TREE_METADATA).exists() or _is_checkpoint(path)


def _detect_format(path: epath.Path, subtree: str | None) -> FileFormat | None:
    return next((x for x in FORMATS if x.detect(path, subtree)), None)


def _read_contents(path: epath.Path, subtree: str | None) -> Contents:
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    if file_format := _detect_format(path, subtree):
        return file_format.open(path, subtree)
    names = ", ".join(x.name for x in FORMATS)
    message = f"{path} contains no checkpoint in a known format ({names})."
    if subtrees := sorted({x.parent.name for x in _glob_weights(path, "*/*")}):
        message += f" Its subdirectories {subtrees[:5]} do: pass subtree= (--subtree)."
    raise ValueError(message)


def _is_checkpoint(
    path: epath.Path, subtree: str | None = None, *, is_last: bool = False
) -> bool:
    if file_format := _detect_format(path, subtree):
        return file_format.is_finished(path, subtree, is_last)
    # Weights that `subtree` does not select count too, so that `open` reports them.
    return path.is_dir() and any(_glob_weights(path, x) for x in ("*", "*/*"))


def _glob_weights(directory: epath.Path, stem_pattern: str) -> list[epath.Path]:
    """Finds files that match `stem_pattern` and the suffix of a non-fallback format."""
    suffixes = (suffix for x in FORMATS if not x.is_fallback for suffix in x.suffixes)
    patterns = (f"{stem_pattern}{suffix}*" for suffix in suffixes)
    return [path for pattern in patterns for path in glob_directory(directory, pattern)]


def _find_series(root: epath.Path, subtree: str | None) -> list[epath.Path]:
    """Finds the one series of checkpoints in `root` whose names differ by numbers."""
    groups: dict[str, list[epath.Path]] = {}
    for path in glob_directory(root, "*[0-9]*"):
        is_ignored = _TEMPORARY_NAME.search(path.name) or is_shard(path)
        if not is_ignored and _is_checkpoint(path, subtree):
            groups.setdefault(_NUMBER.sub("#", _get_stem(path)), []).append(path)
    # An unrelated file with a number in its name forms a series of length 1.
    candidates = [x for x in groups.values() if len(x) > 1] or list(groups.values())
    preferred = [x for x in candidates if not all(map(_is_fallback_file, x))]
    if len(preferred) > 1:
        raise ValueError(
            f"{root} contains several series of checkpoints, such as "
            f"{preferred[0][0].name} and {preferred[1][0].name}. Move each series to "
            "its own directory, or pass the paths to merge."
        )
    paths = next(iter(preferred or candidates), [])
    stems = {_get_stem(path) for path in paths if not _is_fallback_file(path)}
    return [x for x in paths if not (_is_fallback_file(x) and _get_stem(x) in stems)]


def _is_fallback_file(path: epath.Path) -> bool:
    return any(x.is_fallback and is_file_with_suffix(path, x.suffixes) for x in FORMATS)


def _get_stem(path: epath.Path) -> str:
    """Returns the name of `path` without the suffix of any format."""
    pattern = "|".join(re.escape(suffix) for x in FORMATS for suffix in x.suffixes)
    return re.sub(f"({pattern})$", "", path.name)


def _parse_steps(paths: list[epath.Path]) -> list[int]:
    """Returns the number after "step" in each name, or else the integer that varies."""
    matches = [_LABELED_STEP.search(path.name) for path in paths]
    if all(matches):
        return [int(match[1]) for match in matches if match]
    columns = zip(*(_NUMBER.findall(_get_stem(path)) for path in paths), strict=True)
    integer_columns = [x for x in columns if all(map(str.isdecimal, x))]
    candidates = [x for x in integer_columns if len(set(x)) > 1] or integer_columns[-1:]
    if len(candidates) != 1:
        raise ValueError(
            f"The step number in the name of {paths[0]} is ambiguous. Rename the "
            "checkpoints to the form step_500."
        )
    return list(map(int, candidates[0]))
