"""Saves snapshots during training, into a directory that other runs may also use."""

import contextlib
import warnings
from typing import NamedTuple, Self

import jax
from etils import epath
from jax.typing import DTypeLike

from emaopt._checkpoints.files import Json, PathLike, is_remote
from emaopt._core.dtypes import get_weight_dtype
from emaopt._core.trees.paths import PyTree
from emaopt._core.validation import check_count, check_output_dtype
from emaopt.posthoc._snapshots import encoding, manifests
from emaopt.posthoc._snapshots.encoding import SquaredNorms
from emaopt.posthoc._snapshots.format_2 import DirectoryName
from emaopt.posthoc._snapshots.hosts import run_on_all_hosts, run_on_first_host
from emaopt.posthoc._snapshots.store import CommitResult, SnapshotStore
from emaopt.posthoc._snapshots.writer import ChunkWriter
from emaopt.posthoc._solver.summary import SourceSummary
from emaopt.posthoc._tracker import transform
from emaopt.posthoc._tracker.transform import TrackedLeaf, TrackedParams


class _WriteTotals(NamedTuple):
    """The sums over all hosts of the `ChunkWriter` attributes with these names."""

    norms: SquaredNorms
    digest: int
    nan_count: int
    infinite_count: int


class Recorder:
    """Saves snapshots of a run that has `track()` in its chain.

    Each snapshot stores hashes that identify its ancestors. So the same script works
    on a first start, after a preemption and after a rollback. Constructing a `Recorder`
    writes nothing, and closing it is optional.

    Args:
        path: The directory, which may be a URL such as `gs://bucket/run`. It is created
            if it does not exist.
        dtype: By default a snapshot takes 7 bytes per float32 parameter. With a dtype
            it stores only the two averages, in that dtype: `"float16"` takes 4 bytes,
            and is less accurate.
        keep: The number of snapshots to keep. Each save deletes the snapshots of the
            run's own history that contribute least. Those that were saved without
            `keep`, that another history needs, or that are symlinks are neither
            deleted nor counted. By default none is deleted.

    Examples:
        >>> import tempfile, optax
        >>> from emaopt import posthoc
        >>> tx, params = optax.chain(optax.sgd(1.0), posthoc.track()), 0.0
        >>> state = tx.init(params)
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     recorder = posthoc.Recorder(directory)
        ...     for step in range(1, 7):
        ...         updates, state = tx.update(-1.0, state, params)
        ...         params = optax.apply_updates(params, updates)
        ...         if step % 2 == 0:
        ...             recorder.save(state, params)
        ...     print(posthoc.load(directory))
        Run(steps=[2, 4, 6])
    """

    def __init__(
        self, path: PathLike, *, dtype: DTypeLike | None = None, keep: int | None = None
    ) -> None:
        self._store, self._dtype = SnapshotStore(path), check_output_dtype(dtype)
        self._keep = None if keep is None else int(check_count("keep", keep, 1))
        if keep and is_remote(root := self._store.root) and set("[*?") & set(str(root)):
            raise ValueError(
                f"keep cannot delete from {root}, since fsspec treats [, * and ? as a "
                "glob pattern. Pass a path without them."
            )

    def save(self, opt_state: PyTree, params: PyTree) -> None:
        """Saves a snapshot, which is on disk on return. Every host must call it.

        The step is the tracker's own count of updates. If saving fails, this raises,
        and the call can be retried.

        If a tracked param is NaN or has become infinite, this saves and deletes
        nothing, and issues a `RuntimeWarning` on every host.

        Args:
            opt_state: The optimizer state, which contains a tracker.
            params: The current params, as they would be passed to the next `update`.
        """
        tracked = transform.read_trackers(opt_state, params)
        structure, leaves = encoding.describe_params(tracked, params)
        name = DirectoryName(*run_on_first_host(self._store.reserve_name, tracked.step))
        directory = self._store.root / str(name)
        try:
            totals = self._write_leaves(directory, leaves)
            if totals.nan_count:
                run_on_first_host(self._store.discard, directory)
                result = CommitResult.NOT_FINITE
            else:
                manifest = self._build_manifest(name, tracked, structure, totals)
                result = run_on_first_host(self._store.commit, directory, manifest)
        except Exception:
            if jax.process_index() == 0:
                with contextlib.suppress(OSError):  # report the original error
                    self._store.discard(directory)
            raise
        if result == CommitResult.COMMITTED and self._keep:
            run_on_first_host(self._store.prune, directory, self._keep)
        # After the last collective, since a filter may make one host's warning raise.
        if result == CommitResult.NOT_FINITE:
            warnings.warn(
                f"The params are not finite at step {tracked.step}, so no snapshot was "
                f"saved. The earlier ones in {self._store.root} are intact. Restore a "
                "checkpoint from before the run diverged.",
                RuntimeWarning,
                stacklevel=2,
            )

    def close(self) -> None:
        """Does nothing, since `save` is synchronous."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _write_leaves(self, path: epath.Path, leaves: list) -> _WriteTotals:
        """Writes each host's chunks of `leaves` to `path`."""
        writer = ChunkWriter(path)

        def write_local_chunks() -> tuple:
            aligned_leaves = map(encoding.align_shardings, leaves)
            try:
                for index, leaf in enumerate(aligned_leaves):
                    chunks = encoding.encode_leaf(leaf, self._dtype)
                    is_tracked = isinstance(leaf, TrackedLeaf)
                    writer.add_chunks(index, chunks, is_tracked=is_tracked)
            finally:
                # Resharding is collective, so finish it even if a write failed.
                for _ in aligned_leaves:
                    pass
            writer.flush()
            return writer.norms, writer.digest, writer.nan_count, writer.infinite_count

        norms, *integers = zip(*run_on_all_hosts(write_local_chunks), strict=True)
        return _WriteTotals(encoding.sum_norms(norms), *map(sum, integers))

    def _build_manifest(
        self,
        name: DirectoryName,
        tracked: TrackedParams,
        structure: Json,
        totals: _WriteTotals,
    ) -> Json:
        return manifests.build_manifest(
            self._summarize(tracked, totals.norms),
            structure,
            number=name.number,
            save_id=name.save_id,
            keep=self._keep,
            digest=totals.digest,
            infinite_count=totals.infinite_count,
        )

    def _summarize(self, tracked: TrackedParams, norms: SquaredNorms) -> SourceSummary:
        step, every, log = tracked.step, tracked.every, tracked.trajectory
        dtype = get_weight_dtype([x.lagged_averages for x in tracked.leaves.values()])
        tracker_error = norms.base * transform.estimate_lerp_error(step, every, dtype)
        errors = [norms.base_error, norms.wide_delta_error, norms.params_delta_error]
        errors = errors[: encoding.get_term_count(self._dtype)]
        return SourceSummary(step, every, norms.wide_delta, errors, tracker_error, log)
