"""Keep stored work from passing for the result of code that the user has since changed."""

import hashlib
import inspect
import marshal
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from harness.core.errors import InputError
from harness.core.plugins import defining_files
from harness.federation.config import FederationConfig

_LIBRARIES = {"meta", "harness", "attacks", "flwr", "pydantic", "builtins", "abc", "typing"}
_as_first_seen: dict[Path, bytes] = {}


def check_unchanged(files: Iterable[Path]) -> None:
    """Python runs a file once, so its old code's results would go under its new hash."""
    for file in files:
        content = file.read_bytes()
        if _as_first_seen.setdefault(file, content) != content:
            raise InputError(f"{file} has changed since this process loaded it. Restart Python.")


def classes_outside_plugins(component: object) -> list[type]:
    """The user's classes behind `component`, where a script or a module defines them."""
    if component is None or defining_files(component):
        return []
    lineage = type(component).__mro__
    return [cls for cls in lineage if cls.__module__.partition(".")[0] not in _LIBRARIES]


def hashes_outside_plugins(config: FederationConfig) -> list[str]:
    """Of the training code that `FederationConfig.source_files` does not reach."""
    parts = [*config.components(), getattr(config.strategy, "strategy", None)]
    classes = [cls for part in parts for cls in classes_outside_plugins(part)]
    return [hashlib.sha256(_code(cls)).hexdigest() for cls in classes]


def _code(cls: type) -> bytes:
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    if file and cls.__module__ != "__main__":
        check_unchanged([Path(file)])
        return Path(file).read_bytes()
    # Its methods alone, since the script also holds the grid, which is free to change.
    methods = [
        method.__code__
        for method in vars(cls).values()
        if inspect.isfunction(method) and method.__module__ == cls.__module__
    ]
    # Version 2 does not depend on which objects happen to be shared.
    return marshal.dumps(_placeless(tuple(methods)), 2)


def _placeless(value: Any) -> Any:
    """Code without its file's name and its line numbers."""
    if inspect.iscode(value):
        return value.co_code, value.co_names, _placeless(value.co_consts)
    return tuple(map(_placeless, value)) if isinstance(value, tuple) else value
