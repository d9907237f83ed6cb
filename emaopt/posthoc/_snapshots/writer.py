"""Writes a snapshot of format 3: each host's array files, then manifest and marker."""

import itertools
from collections.abc import Iterable

import jax
import numpy as np
import safetensors.numpy
from etils import epath

from emaopt._checkpoints.files import Json, write_durably
from emaopt.posthoc._snapshots import format_2
from emaopt.posthoc._snapshots.encoding import Chunk, SquaredNorms, sum_norms
from emaopt.posthoc._snapshots.manifests import serialize_manifest

_FLUSH_BYTES = 2**26
_MARKER_CONTENT = b"Every file of this snapshot is written.\n"


class ChunkWriter:
    """Buffers this host's chunks of one snapshot, and writes them to `directory`.

    Attributes:
        digest: The sum of `compute_digest` over the tensors that were added.
        norms: The sum of the `norms` of the chunks that were added.
        nan_count: The number of tracked elements with a NaN base or a non-finite delta.
        infinite_count: The number of tracked elements whose base is infinite.
    """

    def __init__(self, directory: epath.Path) -> None:
        self._directory, self._file_numbers = directory, itertools.count()
        self._tensors: dict[str, np.ndarray] = {}
        self._descriptions: dict[str, str] = {}
        self._buffered_bytes, self.digest, self.norms = 0, 0, SquaredNorms()
        self.nan_count = self.infinite_count = 0

    def add_chunks(
        self, leaf_index: int, chunks: Iterable[Chunk], *, is_tracked: bool
    ) -> None:
        for chunk in chunks:
            if is_tracked:
                self._count_non_finite(chunk)
            self.norms = sum_norms([self.norms, chunk.norms])
            bounds = [n for axis in chunk.region for n in (axis.start, axis.stop)]
            for term_index, (values, scale) in enumerate(chunk.terms):
                name = "_".join(map(str, (leaf_index, term_index, *bounds)))
                # As bytes, since safetensors lacks some of JAX's dtypes.
                tensor = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
                description = format_2.describe_term(values.dtype, scale, tensor)
                self._tensors[name], self._descriptions[name] = tensor, description
                self.digest += format_2.compute_digest(name, description)
                self._buffered_bytes += tensor.nbytes
            if self._buffered_bytes >= _FLUSH_BYTES:
                self.flush()

    def flush(self) -> None:
        if self._tensors:
            name = f"host_{jax.process_index()}_{next(self._file_numbers)}.safetensors"
            self._directory.mkdir(parents=True, exist_ok=True)
            content = safetensors.numpy.save(self._tensors, self._descriptions)
            write_durably(self._directory / name, content)
        self._tensors, self._descriptions, self._buffered_bytes = {}, {}, 0

    def _count_non_finite(self, chunk: Chunk) -> None:
        terms = [x.values for x in chunk.terms if x.values.dtype.kind != "i"]
        if not all(np.isfinite(term).all() for term in terms):
            base, *deltas = terms
            masks = [np.isnan(base), *(~np.isfinite(delta) for delta in deltas)]
            self.nan_count += int(np.any(masks, axis=0).sum())
            self.infinite_count += int(np.isinf(base).sum())


def write_manifest_and_marker(directory: epath.Path, manifest: Json) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    write_durably(directory / format_2.MANIFEST_FILE, serialize_manifest(manifest))
    write_durably(directory / format_2.MARKER_FILE, _MARKER_CONTENT)
