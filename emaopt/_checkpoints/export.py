"""Selects the output format of a weighted sum, and streams it to a new path."""

import math

from etils import epath
from tqdm import tqdm

from emaopt._checkpoints import files
from emaopt._checkpoints.files import PathLike
from emaopt._checkpoints.formats import DEFAULT_FORMAT, FORMATS
from emaopt._checkpoints.weighted_sum import WeightedSum


def check_output_path(path: PathLike) -> epath.Path:
    """Resolves `path`, and raises if it exists or no format can write to its store."""
    out = files.resolve_path(path)
    # For any other scheme, Orbax would write the arrays to the local disk.
    if files.get_scheme(out) not in (None, "gs"):
        raise ValueError(
            f"Cannot write to {out}: the output must be a local path, or for an Orbax "
            "checkpoint a gs:// URL. Write to a local path, then upload the output."
        )
    files.check_path_is_new(out)
    return out


def export_weighted_sum(
    weighted_sum: WeightedSum, path: PathLike, *, progress: bool
) -> epath.Path:
    """Writes the first result of `weighted_sum`, and returns the absolute `path`."""
    out = check_output_path(path)
    _, leaves, layout = weighted_sum.last_contents
    formats_by_suffix = (x for x in FORMATS if out.name.endswith(x.output_suffixes))
    file_format = next(formats_by_suffix, layout.file_format or DEFAULT_FORMAT)
    total = sum(math.prod(leaf.shape) for leaf in leaves.values() if leaf.is_averaged)
    with tqdm(
        desc="Averaging", total=total, unit="", unit_scale=True, disable=not progress
    ) as progress_bar:
        file_format.write(weighted_sum.make_lazy_result(progress_bar.update), out)
    return out
