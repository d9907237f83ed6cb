import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import chex
import pytest
from loops import compute_tree_mean, make_random_walk
from model_files import load_pretrained, make_tensors, save_pretrained
from recording import make_branch, record_snapshots

from emaopt import posthoc, profiles
from emaopt._checkpoints.formats.safetensors import SafetensorsFile
from emaopt.cli import main

STEPS = range(100, 1_001, 100)


@pytest.fixture(autouse=True)
def run_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for step in STEPS:
        save_pretrained(tmp_path / "run" / f"checkpoint-{step}", make_tensors(step), 1)


@pytest.fixture
def run_command(capsys):
    def run_and_capture(command):
        main(shlex.split(command))
        output, errors = capsys.readouterr()
        assert not errors
        return output

    return run_and_capture


def test_last_averages_the_last_checkpoints_up_to_step(run_command):
    output = run_command("average run -o out --last 2 --step 950")
    assert output.splitlines()[:2] == ["step 800   0.5000", "step 900   0.5000"]
    expected = compute_tree_mean([make_tensors(800), make_tensors(900)])
    chex.assert_trees_all_close(load_pretrained(Path("out")), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("option", "profile"),
    [
        ("", profiles.power_ema(0.1)),
        ("--power-ema 0.2", profiles.power_ema(0.2)),
        ("--ema 0.995", profiles.ema(0.995)),
    ],
)
def test_average_writes_the_profile_and_prints_its_weights(
    run_command, option, profile
):
    printed = re.findall(
        r"step (\d+) +(\S+)", run_command(f"average run -o out {option}")
    )
    result, run = load_pretrained(Path("out")), posthoc.load("run")
    chex.assert_trees_all_close(result, run.average(profile))
    mixed = sum(float(x) * make_tensors(int(step))["wte.weight"] for step, x in printed)
    chex.assert_trees_all_close(result["wte.weight"], mixed, atol=1e-3)


def test_merge_applies_weights_and_dtype(run_command):
    paths = " ".join(f"run/checkpoint-{step}" for step in (100, 200))
    output = run_command(
        f"merge {paths} -o out.safetensors --weights 3,1 --dtype float16"
    )
    expected_lines = ["run/checkpoint-100   0.7500", "run/checkpoint-200   0.2500"]
    assert output.splitlines()[:2] == expected_lines
    result = load_pretrained(Path())
    expected = compute_tree_mean([make_tensors(step) for step in (100, 100, 100, 200)])
    chex.assert_trees_all_close(result, expected, rtol=1e-3)
    assert result["wte.weight"].dtype == "float16"


def test_merge_prints_the_total_weight_of_a_repeated_path(run_command):
    paths = " ".join(f"run/checkpoint-{step}" for step in (200, 100, 200))
    output = run_command(f"merge {paths} -o out")
    expected_lines = ["run/checkpoint-200   0.6667", "run/checkpoint-100   0.3333"]
    assert output.splitlines()[:-1] == expected_lines


@pytest.mark.parametrize(
    "command", ["average run", "average run --last 2", "merge run/checkpoint-100"]
)
def test_existing_output_is_rejected_before_any_array_is_read(monkeypatch, command):
    Path("out").mkdir()
    monkeypatch.setattr(SafetensorsFile, "read", lambda *_: pytest.fail("was read"))
    with pytest.raises(SystemExit, match="out exists"):
        main([*command.split(), "-o", "out"])


def test_info_prints_steps_size_and_expected_errors(run_command):
    output = run_command("info run")
    assert "Steps: 100, 200, 300" in output
    assert "Size: 1.60kB" in output
    assert re.search(r"0\.01 +\S+ \(rejected\)", output)
    assert f"0.2   {posthoc.load('run').error(profiles.power_ema(0.2)):.3f}\n" in output


def test_histories_are_listed_and_can_be_selected(run_command):
    record_snapshots("snapshots", thetas := make_random_walk(300), [100, 200, 300])
    assert "History 0 (the default): steps 100, 200, 300" in run_command(
        "info snapshots"
    )
    record_snapshots("snapshots", make_branch(thetas, 100, seed=1), [150])
    assert re.search(
        r"History 1: steps 100, 150.*\n.*--history", run_command("info snapshots")
    )
    assert "step 150" in run_command("average snapshots -o out.safetensors --history 1")
    with pytest.raises(SystemExit, match="not --last"):
        run_command("average snapshots -o out --last 2")


def test_progress_bar_is_shown_on_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    main(["average", "run", "-o", "out"])
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["", "info", "average", "merge"])
def test_help_prints_examples_and_exits_with_status_0(capsys, command):
    with pytest.raises(SystemExit) as raised:
        main([*command.split(), "--help"])
    assert raised.value.code == 0
    assert f"examples:\n  emaopt {command}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("info nowhere", "nowhere does not exist"),
        ("info .", "Subdirectories, such as run, are not searched"),
        ("info run/checkpoint-100", "checkpoint-100 is not a directory of checkpoints"),
        ("average run -o run/checkpoint-100", "checkpoint-100 exists"),
        ("average run -o out --last 11", "--last must be from 1 to the 10"),
        ("average run -o out --ema 1.5", "decay .* 1.5"),
        ("average run -o out --ema 0.5", "cannot support"),
        ("average run -o out --ema 0.9 --last 2", "not allowed with"),
        ("average run -o out --step 2000", "past the last"),
        ("average run -o out --subtree ema", "no tensor whose name begins with 'ema.'"),
        ("average run -o out --last 2 --history 0", "no history"),
        ("average run", "required: -o"),
        ("merge run/checkpoint-100 nowhere -o out", "nowhere does not exist"),
        ("merge run/checkpoint-100 -o out --weights 1,2", "weights must have 1"),
        ("merge run/checkpoint-100 -o out --weights x", "'x' is not a comma-sep"),
        ("merge run -o out", "run contains no checkpoint in a known format"),
    ],
)
def test_invalid_input_exits_with_a_one_line_error(capsys, command, message):
    with pytest.raises(SystemExit) as raised:
        main(shlex.split(command))
    assert raised.value.code
    (line,) = (capsys.readouterr().err or raised.value.code).splitlines()
    assert re.search(message, line)
    assert os.listdir() == ["run"]


@pytest.mark.slow
@pytest.mark.parametrize("is_module", [True, False])
def test_process_imports_no_flax_orbax_or_torch(is_module):
    script = Path(sys.executable).with_name("emaopt")
    launcher = [
        sys.executable,
        "-X",
        "importtime",
        *(["-m", "emaopt"] if is_module else [script]),
    ]
    command = [*launcher, "average", "run", "-o", "out"]
    succeeded = subprocess.run(command, capture_output=True, text=True, check=True)
    assert not re.search(r"\| +(flax|orbax|torch|tensorstore)$", succeeded.stderr, re.M)
    failed = subprocess.run(command, capture_output=True, text=True)
    assert failed.returncode == 1
    assert "Traceback" not in failed.stderr
