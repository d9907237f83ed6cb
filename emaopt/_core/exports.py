"""Sets the public module name of exported classes."""

import sys


def set_public_module(module_name: str) -> None:
    """Sets `__module__` to `module_name` for each class in that module's `__all__`.

    A pickle stores `__module__`, so it stays loadable when a private module moves.
    """
    module = sys.modules[module_name]
    for name in module.__all__:
        if isinstance(value := getattr(module, name), type):
            value.__module__ = module_name
