"""Opens a directory of snapshots or of checkpoints as a `Run`."""

from collections.abc import Mapping
from typing import Any

from etils import epath

from emaopt._checkpoints import discovery
from emaopt._checkpoints.files import PathLike, glob_directory, resolve_path
from emaopt._checkpoints.merge import make_source
from emaopt._checkpoints.source import Source
from emaopt._core.validation import check_count
from emaopt.posthoc._run import Run
from emaopt.posthoc._snapshots import lineage, tracked_checkpoint
from emaopt.posthoc._snapshots.store import SnapshotStore
from emaopt.posthoc._solver.sampling import estimate_norms
from emaopt.posthoc._solver.summary import SourceSummary


def load(
    path: PathLike, subtree: str | None = None, *, history: int | None = None
) -> Run:
    """Opens a directory of snapshots or checkpoints, without the model's code.

    The directory may be a `Recorder`'s or an Orbax `CheckpointManager`'s, or contain
    safetensors checkpoints with the step in their names, such as `checkpoint-500/` or
    `step_500.safetensors`. Unfinished saves and other files are ignored. Orbax
    checkpoints that contain a tracker's state are used like snapshots.

    If a running job prunes a snapshot after `load` returns, a method that reads it
    raises `FileNotFoundError`. Call `load` again.

    Args:
        path: The directory, which may be a URL such as `gs://bucket/run`.
        subtree: The key path of the params in a checkpoint, such as `"state/params"`.
            By default the outermost subtree named `params` or `model`, or else the
            whole checkpoint.
        history: The number of a history in a `Recorder`'s directory. By default the one
            that has both the last save and the highest step.

    Raises:
        FileNotFoundError: If `path` contains no snapshot or checkpoint.
        ValueError: If a file is corrupt, or `history` or `subtree` is ambiguous. The
            message lists the choices.

    Examples:
        >>> import tempfile
        >>> from emaopt import posthoc
        >>> with tempfile.TemporaryDirectory() as root:
        ...     for step in (900, 1000):
        ...         _ = posthoc.save({"w": 1.0}, f"{root}/step_{step}.safetensors")
        ...     print(posthoc.load(root))
        Run(steps=[900, 1000])
    """
    root = resolve_path(path)
    if histories := SnapshotStore(root).list_histories():
        if subtree is not None:
            raise ValueError(f"{root} has snapshots, so omit subtree={subtree!r}.")
        snapshots = _select_history(root, histories, history)
        summaries = [snapshot.summary for snapshot in snapshots]
        return Run({x.step: x.source for x in snapshots}, lambda: summaries)
    paths = _find_checkpoints(root, subtree, history)
    if tracked := tracked_checkpoint.open_history(list(paths.values()), subtree):
        sources = {x.step: x.source for x in tracked}
        return Run(sources, lambda: tracked_checkpoint.measure_summaries(tracked))
    sources = {step: discovery.open_checkpoint(x, subtree) for step, x in paths.items()}
    return _make_checkpoint_run(sources)


def from_checkpoints(checkpoints: Mapping[int, Any]) -> Run:
    """Returns a `Run` of plain checkpoints.

    It is far less accurate than a run of as many snapshots, as `Run.error` shows.

    Args:
        checkpoints: For each step, the params after that many updates, the path of a
            checkpoint, or a function without arguments that loads the params. Loaded
            trees are not cached.

    Examples:
        >>> import emaopt
        >>> run = from_checkpoints({0: 0.0, 5: 5.0, 10: lambda: 10.0})
        >>> print(f"{run.average(emaopt.profiles.polyak()):.2f}")
        5.50
    """
    if not isinstance(checkpoints, Mapping):
        raise TypeError(
            f"checkpoints must map steps to params, got {type(checkpoints).__name__}. "
            "For a plain mean of trees, use merge."
        )
    if not checkpoints:
        raise ValueError("checkpoints is empty. Pass at least one step.")
    by_step = {int(check_count("step", s, 0)): x for s, x in checkpoints.items()}
    names = {step: f"the checkpoint of step {step}" for step in sorted(by_step)}
    return _make_checkpoint_run({s: make_source(by_step[s], names[s]) for s in names})


def describe_history(history: lineage.History) -> str:
    steps = [str(snapshot.step) for snapshot in history]
    shown = steps if len(steps) <= 8 else [*steps[:2], "…", *steps[-4:]]
    return f"steps {', '.join(shown)}, ending in {history[-1].directory.name}"


def find_last_checkpoints(
    path: PathLike, count: int, step: int | None, **selection: Any
) -> dict[int, epath.Path]:
    """Returns the last `count` checkpoints up to `step`, by step, for `--last`.

    `selection` is the `subtree` and `history` of `load`, which are checked as there.
    """
    if SnapshotStore(root := resolve_path(path)).list_histories():
        raise ValueError(f"{root} has snapshots. Use --power-ema or --ema, not --last.")
    paths = _find_checkpoints(root, **selection)
    eligible = [(s, x) for s, x in paths.items() if step is None or s <= step]
    if not 1 <= count <= len(eligible):
        limit = "" if step is None else f" up to step {step}"
        raise ValueError(
            f"--last must be from 1 to the {len(eligible)} checkpoints that {root} has"
            f"{limit}, got {count}."
        )
    return dict(eligible[-count:])


def _select_history(
    root: epath.Path, histories: lineage.Histories, number: int | None
) -> lineage.History:
    """Returns the history `number`, or the default history if `number` is `None`."""
    selected = lineage.find_default_history(histories) if number is None else number
    if selected in histories:
        return histories[selected]
    choices = (f"history={n} has {describe_history(x)}" for n, x in histories.items())
    advice = f"Choose one: {'; '.join(choices)}."
    if number is not None:
        raise FileNotFoundError(f"{root} has no history {number!r}. {advice}")
    raise ValueError(f"In {root}, the last saved history ends before another. {advice}")


def _find_checkpoints(
    root: epath.Path, subtree: str | None, history: int | None
) -> dict[int, epath.Path]:
    """Returns the checkpoints in `root` by ascending step, or raises if it has none."""
    if paths := discovery.find_numbered_checkpoints(root, subtree):
        if history is not None:
            raise ValueError(f"{root} has checkpoints, and no history {history!r}.")
        return paths
    if not root.exists():
        raise FileNotFoundError(f"{root} does not exist.")
    if discovery.is_single_checkpoint(root):
        raise ValueError(
            f"{root} is not a directory of checkpoints with steps in their names. Pass "
            "the directory that contains them all, or pass their paths to merge."
        )
    names = [path.name for path in glob_directory(root, "[!.]*") if path.is_dir()]
    advice = f" Subdirectories, such as {', '.join(names[:5])}, are not searched."
    raise FileNotFoundError(
        f"{root} contains no finished snapshot, and no Orbax or safetensors checkpoint "
        f"with a step in its name.{advice if names else ''}"
    )


def _make_checkpoint_run(sources: dict[int, Source]) -> Run:
    """Returns a run of `sources`, which contain only params, by ascending step."""

    def measure_summaries() -> list[SourceSummary]:
        norms = zip(sources, estimate_norms(list(sources.values())), strict=True)
        return [SourceSummary(step, None, x.base_displacement) for step, x in norms]

    return Run(sources, measure_summaries)
