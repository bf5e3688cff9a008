"""Look up a private name of torch, test what it does, and say what is lost without it."""

import contextlib
import functools
import pkgutil
import threading
from collections.abc import Callable
from typing import Any

import torch

SOUGHT: set[str] = set()
"""Every path that `find` was asked for. The tests remove each in turn."""


def find(path: str) -> Any:
    """The object at a dotted `path`, such as "torch._foreach_add_", or None if there is none."""
    SOUGHT.add(path)
    try:
        return functools.reduce(getattr, path.split(".")[1:], torch)
    except AttributeError:  # It may lie in a submodule that is not imported yet.
        with contextlib.suppress(ImportError, AttributeError):
            return pkgutil.resolve_name(path)
    return None


def trial(test: Callable[..., Any]) -> Callable[..., bool]:
    """Make `test` run once for each argument, when first asked. It fails if it raises.

    It runs in a thread of its own, out of reach of the caller's modes, transforms and tracers.
    It must draw no random numbers.
    """

    @functools.cache
    def passes(*args: Any) -> bool:
        verdicts = []

        def run() -> None:
            with contextlib.suppress(Exception):
                verdicts.append(bool(test(*args)))

        thread = threading.Thread(target=run)
        thread.start()
        thread.join()
        return verdicts == [True]

    return passes


def unsupported(feature: str, needs: str, remedy: str = "") -> RuntimeError:
    """The error for a `feature` that has no public path."""
    return RuntimeError(
        f"{feature} needs {needs}, which torch {torch.__version__} lacks or has changed. "
        f"{remedy + ', or install' if remedy else 'Install'} a torch from 2.8 to 2.14."
    )
