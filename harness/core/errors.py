"""Errors that are meant to be read by a person."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class InputError(ValueError):
    """A setting or a file is wrong. The message names it and the cause."""


class MissingExtraError(ImportError):
    """An optional dependency is not installed. The message gives the install command."""


class RunError(RuntimeError):
    """A run cannot go on, as when a worker dies. What it has stored is intact."""


def suggest(name: str, choices: Iterable[str]) -> str:
    """A sentence that names the nearest choice, and all of them where they are few."""
    known = sorted(choices)
    nearest = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.5)
    parts = [f"Did you mean {nearest[0]!r}?"] if nearest else []
    if len(known) <= 24:
        parts.append(f"Choices: {', '.join(known) or 'none'}.")
    return " ".join(parts)


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import a module that one of the package's extras installs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{purpose} needs {error.name or module}, which is not installed. "
            f'In a MetaMonkey checkout, run: pip install ".[{extra}]"'
        ) from error
