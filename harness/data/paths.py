"""Find the files that a dataset's settings name."""

import os
import re
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator

from ..core.errors import InputError


def check_spelling(name: str | Path) -> None:
    """Refuse a name whose bytes are no text, since no run could store or show it."""
    if re.search("[\ud800-\udfff]", str(name)):
        shown = os.fsencode(name).decode(errors="backslashreplace")
        raise InputError(f"The name '{shown}' is not in UTF-8. Rename that file or folder.")


def _anchored(path: Path) -> Path:
    path = path.expanduser()
    path = path.resolve() if path.exists() else path
    check_spelling(path)
    return path


DataPath = Annotated[Path, AfterValidator(_anchored)]
"""Absolute if it exists here, so that a stored setting holds anywhere. Else in the data folder."""


def locate(path: Path, root: Path) -> Path:
    """`path` itself if it exists, else the same under the data folder."""
    for candidate in (path.expanduser(), root / path):
        if candidate.exists():
            return candidate
    also = "" if path.is_absolute() else f", here or in the data folder {root}"
    raise InputError(f"{path} does not exist{also}.")
