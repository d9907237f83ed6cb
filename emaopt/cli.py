"""The `emaopt` command, which averages stored checkpoints and snapshots."""

import argparse
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
from tqdm import tqdm

from emaopt import posthoc, profiles
from emaopt.posthoc._loading import describe_history, find_last_checkpoints
from emaopt.posthoc._run import MAX_ERROR
from emaopt.posthoc._snapshots.lineage import find_default_history
from emaopt.posthoc._snapshots.store import SnapshotStore

_INFO_WIDTHS = 0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.25
_EXAMPLES = {
    "info": ["emaopt info run"],
    "average": [
        "emaopt average run -o averaged --last 5",
        "emaopt average run -o averaged --power-ema 0.1",
        "emaopt average run -o ema.safetensors --ema 0.999 --subtree state/params",
    ],
    "merge": ["emaopt merge a b c -o soup --weights 2,1,1"],
}


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs the command. On invalid input it prints one line and exits with an error."""
    options = _build_parser().parse_args(arguments)
    try:
        options.run_command(options)
    except (ImportError, OSError, TypeError, ValueError) as error:
        sys.exit(f"emaopt: {' '.join(str(error).split())}")
    except KeyboardInterrupt:
        sys.exit(130)


def _run_info(options: argparse.Namespace) -> None:
    histories = SnapshotStore(options.run).list_histories()
    default = find_default_history(histories) if histories else None
    for number, history in histories.items():
        suffix = " (the default)" if number == default else ""
        print(f"History {number}{suffix}: {describe_history(history)}")
    if histories and default is None and options.history is None:
        print("The last saved history ends before another. Choose one with --history.")
        return
    run = posthoc.load(options.run, options.subtree, history=options.history)
    errors = {width: run.error(profiles.power_ema(width)) for width in _INFO_WIDTHS}
    print("Steps:", ", ".join(map(str, run.steps)))
    print("Size:", tqdm.format_sizeof(run.nbytes, "B"))
    print("Expected error, where 0 is exact and 1 is no better than the last weights:")
    for width, error in errors.items():
        suffix = " (rejected)" if error > MAX_ERROR else ""
        print(f"  --power-ema {width:<4}  {error:.3f}{suffix}")


def _run_average(options: argparse.Namespace) -> None:
    step = options.step
    selection = {"subtree": options.subtree, "history": options.history}
    if options.last is not None:
        paths = find_last_checkpoints(options.run, options.last, step, **selection)
        return _merge_paths(options, list(paths.values()), [f"step {x}" for x in paths])
    run = posthoc.load(options.run, **selection)
    if options.ema is None:
        profile = profiles.power_ema(options.power_ema)
    else:
        profile = profiles.ema(options.ema)
    keywords = _get_output_keywords(options) | {"max_error": options.max_error}
    output_path = run.export(profile, options.out, step=step, **keywords)
    weights = run.coefficients(profile, step=step)
    _print_weights({f"step {x}": weight for x, weight in weights.items()}, output_path)
    print(f"Expected error: {run.error(profile, step=step):.3f}")


def _run_merge(options: argparse.Namespace) -> None:
    _merge_paths(options, options.checkpoints, options.checkpoints, options.weights)


def _merge_paths(
    options: argparse.Namespace, paths: list, labels: list[str], weights: Any = None
) -> None:
    """Merges `paths` into `options.out`, and prints the total weight of each label."""
    keywords = _get_output_keywords(options) | {"subtree": options.subtree}
    output_path = posthoc.merge(paths, weights, out=options.out, **keywords)
    fractions = {x: np.average(np.equal(labels, x), weights=weights) for x in labels}
    _print_weights(fractions, output_path)


def _get_output_keywords(options: argparse.Namespace) -> dict[str, Any]:
    return {"dtype": options.dtype, "progress": sys.stderr.isatty()}


def _print_weights(weights: Mapping[str, float], output_path: object) -> None:
    width = max(map(len, weights))
    for label, weight in weights.items():
        print(f"{label:<{width}}  {weight:7.4f}")
    print(f"Wrote {output_path}")


class _Parser(argparse.ArgumentParser):
    """A parser that keeps the line breaks of its examples, and has one-line errors."""

    def __init__(self, examples: list[str], **keywords: Any) -> None:
        epilog = "\n  ".join(["examples:", *examples])
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(epilog=epilog, formatter_class=formatter, **keywords)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See {self.prog} --help.\n")


def _build_parser() -> _Parser:
    summary = "Averages Orbax and safetensors checkpoints, without the model's code."
    examples = [line for lines in _EXAMPLES.values() for line in lines]
    parser = _Parser(examples, prog="emaopt", description=summary)
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")

    def add_command(name: str, function: Callable, summary: str) -> _Parser:
        keywords: dict = {"help": summary, "description": summary}
        command = commands.add_parser(name, examples=_EXAMPLES[name], **keywords)
        command.set_defaults(run_command=function)
        command.add_argument("--subtree", metavar="PATH", help="key path of the params")
        return command

    info = add_command("info", _run_info, "show a run's steps and expected errors")
    average = add_command("average", _run_average, "average the checkpoints of one run")
    merge = add_command("merge", _run_merge, "take a weighted mean of checkpoints")
    for add in (info.add_argument, average.add_argument):
        add("run", metavar="RUN", help="a directory of checkpoints or snapshots")
        add("--history", type=int, metavar="N", help="a history number from info")
    for add in (average.add_argument, merge.add_argument):
        add("-o", "--out", required=True, help="a new directory or .safetensors file")
        dtypes = "bfloat16", "float16", "float32"
        add("--dtype", choices=dtypes, help="by default the input's dtype")

    add = average.add_mutually_exclusive_group().add_argument
    text = "a window that grows with the run; the default is %(default)s"
    add("--power-ema", type=float, default=0.1, metavar="WIDTH", help=text)
    add("--ema", type=float, metavar="DECAY", help="an EMA with this decay per step")
    add("--last", type=int, metavar="K", help="the mean of the last K checkpoints")

    add = average.add_argument
    add("--step", type=int, help="the step at which the average ends (default: last)")
    text = "the largest expected error to accept (default: %(default)s)"
    add("--max-error", type=float, default=MAX_ERROR, metavar="E", help=text)

    add = merge.add_argument
    add("checkpoints", nargs="+", metavar="CHECKPOINT", help="directories or files")
    add("--weights", type=_parse_numbers, metavar="A,B,…", help="equal by default")
    return parser


def _parse_numbers(text: str) -> list[float]:
    try:
        return [float(number) for number in text.split(",")]
    except ValueError:
        message = f"{text!r} is not a comma-separated list of numbers"
        raise argparse.ArgumentTypeError(message) from None
