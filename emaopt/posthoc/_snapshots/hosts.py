"""Runs a function on the hosts of one job, and gives all of them the outcome.

It uses a collective and no named barrier, so it cannot collide with Orbax's barriers.
"""

import json
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

_MESSAGE_BYTES = 2048


def run_on_all_hosts(function: Callable[[], Any]) -> list[Any]:
    """Returns each host's result, which must be short JSON. If one raises, all do."""
    try:
        result = function()
    except Exception as error:
        _gather_messages({"error": f"{error!r:.150}"})
        raise
    outcomes = _gather_messages({"result": result})
    for index, outcome in enumerate(outcomes):
        if "error" in outcome:
            raise OSError(f"Host {index} failed: {outcome['error']}")
    return [outcome["result"] for outcome in outcomes]


def run_on_first_host(function: Callable[..., Any], *args: Any) -> Any:
    """Calls `function(*args)` on host 0, and returns its result on every host."""
    return run_on_all_hosts(lambda: None if jax.process_index() else function(*args))[0]


def _gather_messages(message: Any) -> list[Any]:
    content = json.dumps(message).encode().ljust(_MESSAGE_BYTES)
    gathered = multihost_utils.process_allgather(np.frombuffer(content, np.uint8))
    return [json.loads(row.tobytes()) for row in gathered]
