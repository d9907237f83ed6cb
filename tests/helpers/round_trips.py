"""Saves and restores trees with Orbax and Flax, and loads pickled fixtures."""

import re
from pathlib import Path

import orbax.checkpoint as ocp
from flax import serialization


def round_trip_orbax(tree, target, directory):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(directory / "checkpoint", tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(directory / "checkpoint", target)


def round_trip_flax(tree, target, _directory):
    return serialization.from_bytes(target, serialization.to_bytes(tree))


def load_old_pickle(fixture_name):
    """Loads a fixture with the `Unpickler` that CHANGELOG.md documents."""
    tests_directory = Path(__file__).parents[1]
    changelog = (tests_directory.parent / "CHANGELOG.md").read_text(encoding="utf-8")
    source = re.search(r"^```python\n(.*?)^```", changelog, re.S | re.M)[1]
    exec(source, namespace := {})
    with (tests_directory / "fixtures" / fixture_name).open("rb") as file:
        return namespace["Unpickler"](file).load()
