"""Records the column names and time units of the data that a `Moments` describes.

The labels are a class attribute of a generated subclass, so they are static under `jit`
and add no field to checkpoints. The unpickler in CHANGELOG.md refers to `Labels` and
`attach_labels` by name.
"""

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from emaopt._core.trees.leaves import is_instance


class Labels(NamedTuple):
    """The metadata that conversion to a numeric array drops.

    Attributes:
        columns: A DataFrame's column names. Empty for other data.
        time_units: The unit of each datetime or timedelta column, such as "ms".
    """

    columns: tuple[Hashable, ...] = ()
    time_units: tuple[str, ...] = ()


def get_labels(x: Any) -> Labels:
    """Returns the labels of `x`, which is either data or a `Moments`."""
    if isinstance(x, tuple):
        return getattr(x, "_labels", Labels())
    is_frame = is_instance(x, "pandas", "DataFrame")
    dtypes: Any = x.dtypes if is_frame else [getattr(x, "dtype", None)]
    time_dtypes = [d for d in dtypes if getattr(d, "kind", None) in ("m", "M")]
    # `base` converts pandas' timezone-aware dtype to a NumPy dtype.
    units = tuple(np.datetime_data(dtype.base)[0] for dtype in time_dtypes)
    return Labels(tuple(x.columns) if is_frame else (), units)


def merge_labels(moments: Any, other: Any, name: str) -> Labels:
    """Combines the labels of `moments` and of `other`, the argument called `name`.

    Raises:
        ValueError: If both have columns, or both have time units, and they differ.
    """
    columns, units = get_labels(moments)
    other_columns, other_units = get_labels(other)
    if is_instance(other, "pandas", "Series") and set(other.index) == set(columns):
        other_columns = tuple(other.index)  # `other` is one row of a DataFrame
    if set(columns) != set(other_columns):
        columns, other_columns = map(_drop_default_columns, (columns, other_columns))
    if columns and other_columns and columns != other_columns:
        raise ValueError(
            f"{name} has the columns {list(other_columns)}, but the moments have "
            f"{list(columns)}. Select those columns in that order: frame[columns]."
        )
    if units and other_units and units != other_units:
        raise ValueError(
            f"{name} measures time in {list(other_units)}, but the moments measure it "
            f"in {list(units)}. Convert {name} with astype or pandas' as_unit."
        )
    return Labels(columns or other_columns, units or other_units)


def attach_labels(base: type, labels: Labels, fields: tuple) -> Any:
    """Builds the named tuple `base` from `fields`, as a subclass if it has `labels`."""
    return (_make_labelled_subclass(base, labels) if any(labels) else base)(*fields)


def _drop_default_columns(columns: tuple[Hashable, ...]) -> tuple[Hashable, ...]:
    """Treats pandas' default `columns` 0, 1, 2, … as unnamed."""
    return () if columns == tuple(range(len(columns))) else columns


@functools.cache
def _make_labelled_subclass(base: Any, labels: Labels) -> type:
    # pickle cannot import a generated class, so it stores a method of `base` instead.
    def reduce_for_pickle(self: tuple) -> tuple:
        return base._unpickle_labelled, (tuple(labels), tuple(self))  # noqa: SLF001

    attributes = {"__slots__": (), "__reduce__": reduce_for_pickle, "_labels": labels}
    return type(base.__name__, (base,), attributes)
