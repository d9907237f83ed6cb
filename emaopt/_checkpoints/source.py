"""The input of a weighted sum: a `Source`, whose leaves are read region by region."""

import abc
import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from etils import epath

from emaopt._checkpoints.regions import Region, ScaledArray, Shape, get_full_region
from emaopt._core.host_data import would_downcast
from emaopt._core.trees.paths import KeyPath, PyTree

if TYPE_CHECKING:
    from emaopt._checkpoints.formats.base import FileFormat


class StoredLeaf(abc.ABC):
    """One leaf of a source: one or more terms of equal shape. Reading is thread-safe.

    Attributes:
        shape: The shape of each term.
        dtype: The dtype of the first term.
        is_averaged: Whether the leaf is summed. If not, the last source supplies it.
        chunks: The regions that can only be read in full, if there are any.
        term_count: The maximum number of terms that `read` returns.
        key_impl: The PRNG implementation, if the leaf is the data of PRNG keys.
        is_boxed: Whether the leaf was in a Flax box that the abstract tree omits.
    """

    shape: Shape
    dtype: np.dtype
    is_averaged: bool
    chunks: Collection[Region] = ()
    term_count: int = 1
    key_impl: str | None = None
    is_boxed: bool = False

    @abc.abstractmethod
    def read(self, region: Region) -> Sequence[ScaledArray]:
        """Reads `region` of each term. Omitted trailing terms are zero."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def reshard_for_reading(self, sharding: Any) -> "StoredLeaf":
        """Returns an equal leaf of which each host can read its shards of `sharding`.

        If `sharding` is `None`, each host can read the full array.
        """
        return self

    def read_all(self) -> np.ndarray:
        """Reads the full array of a leaf that has a single, unscaled term."""
        if not math.prod(self.shape):
            return np.zeros(self.shape, self.dtype)
        terms = self.reshard_for_reading(None).read(get_full_region(self.shape))
        return terms[0].values

    def copy_to_devices(self, sharding: Any) -> Any:
        """Copies a leaf that is not averaged, unless that would downcast it."""
        array = np.array(self.read_all())
        if would_downcast(array):
            return array
        if sharding is None:
            copy = jax.device_put(array)
        else:  # `device_put` would wait for the other hosts
            copy = jax.make_array_from_callback(self.shape, sharding, array.__getitem__)
        if self.key_impl:
            return jax.random.wrap_key_data(copy, impl=self.key_impl)
        return copy


class Layout(NamedTuple):
    """How a source is stored. An export reproduces the layout of its last source.

    Attributes:
        file_format: The format that writes the export. `None` selects the default.
        shards: The key paths in each file, by file name. Empty means a single file.
        index_name: The name of the file that lists the shards, if there is one.
        metadata: The metadata in the file headers, such as `{"format": "pt"}`.
        directory: The directory with the model's config and tokenizer, if any.
        has_dotted_names: Whether each key path is one name, as in `"head.weight"`.
    """

    file_format: "FileFormat | None" = None
    shards: Mapping[str, Collection[KeyPath]] = {}
    index_name: str | None = None
    metadata: Mapping[str, str] = {}
    directory: epath.Path | None = None
    has_dotted_names: bool = False


class Contents(NamedTuple):
    """The metadata of an opened source.

    Attributes:
        abstract_tree: The params, with at least a shape and a dtype for each array.
        leaves: The arrays, by key path.
        layout: How the arrays are stored.
    """

    abstract_tree: PyTree
    leaves: dict[KeyPath, StoredLeaf]
    layout: Layout = Layout()


@dataclasses.dataclass(frozen=True)
class Source:
    """A checkpoint or a tree that is opened on demand.

    Attributes:
        name: Identifies the source in error messages.
        open: Reads the metadata.
        is_loader: Whether `open` loads all arrays into memory.
        allows_differing_constants: Whether the set of leaves that are not averaged may
            differ from the last source's. If not, a difference is an error.
    """

    name: str
    open: Callable[[], Contents]
    is_loader: bool = False
    allows_differing_constants: bool = False

    def __str__(self) -> str:
        return self.name
