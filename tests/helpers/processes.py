"""Simulates concurrent processes, whose file operations a test interleaves."""

import builtins
import math
import os
import shutil
import threading

FILE_OPERATIONS = [
    (builtins, "open"),
    (os, "scandir"),
    (os, "lstat"),
    (os, "mkdir"),
    (os, "remove"),
    (shutil, "rmtree"),
]


class Killed(BaseException):
    """Simulates a kill: `except Exception` does not catch it."""


class Process(threading.Thread):
    """Runs `function` only during `advance`, so that an interleaving is reproducible.

    Attributes:
        is_finished: Whether `function` has returned or raised.
        result: What it returned.
        error: What it raised, or `None`.
        written_paths: The files that it has opened for writing.
    """

    def __init__(self, function):
        super().__init__(daemon=True)
        self._function, self._is_killed = function, False
        self._resumed, self._paused = threading.Semaphore(0), threading.Semaphore(0)
        self.is_finished, self.result, self.error = False, None, None
        self.written_paths = []
        self.start()

    def run(self):
        self._resumed.acquire()
        try:
            self.result = self._function()
        except BaseException as error:
            self.error = error
        self.is_finished = True
        self._paused.release()

    def advance(self, operation_count=math.inf):
        """Runs until it has reached `operation_count` more file operations."""
        while operation_count > 0 and not self.is_finished:
            self._resumed.release()
            assert self._paused.acquire(timeout=120)
            operation_count -= 1

    def kill(self):
        self._is_killed = True
        self.advance()

    def pause(self):
        self._paused.release()
        self._resumed.acquire()
        if self._is_killed:
            raise Killed


def patch_file_operations(monkeypatch, root):
    """Makes each `Process` pause before every file operation under `root`."""

    def add_pause(operation):
        def pause_then_call(path, *args, **keywords):
            process = threading.current_thread()
            if isinstance(process, Process) and str(path).startswith(str(root)):
                process.pause()
                if args[:1] == ("wb",):
                    process.written_paths.append(os.fspath(path))
            return operation(path, *args, **keywords)

        return pause_then_call

    for module, name in FILE_OPERATIONS:
        monkeypatch.setattr(module, name, add_pause(getattr(module, name)))
