"""Read a settings file."""

import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any

from harness.core.errors import InputError
from harness.core.user_files import read_text

Settings = dict[str, Any]
_PATH_KEYS = {"path", "data", "weights", "after", "images", "nodes", "edges", "plugins"}
_HINTS = {
    "\\": "Put a Windows path in single quotes.",
    "\N{NO-BREAK SPACE}": "It holds a no-break space: type a plain one.",
    "\N{LEFT DOUBLE QUOTATION MARK}": "It holds curly quotes: type straight ones.",
    "```": "Remove the lines of backticks.",
}


def read_config(path: Path) -> Settings:
    """A TOML file as any editor saves it, with its relative paths made relative to the file."""
    text = read_text(path)
    try:
        settings = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        hint = "".join(f" {advice}" for sign, advice in _HINTS.items() if sign in text)
        raise InputError(f"{path} is not valid TOML: {error}.{hint}") from None
    if not text.strip():
        raise InputError(f"{path} is empty.")
    return _anchored(settings, "", path.resolve().parent)


def _anchored(value: Any, key: str, folder: Path) -> Any:
    if isinstance(value, dict):
        names = [name.lower().replace("-", "_") for name in value]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise InputError(f"{repeated[0]}: this setting is given twice.")
        return {
            name: _anchored(item, key if name == "name" else name, folder)
            for name, item in zip(names, value.values(), strict=True)
        }
    if isinstance(value, list):
        return [_anchored(item, key, folder) for item in value]
    if not isinstance(value, str):
        return value
    path = Path(value.replace("\\", "/"))
    with suppress(RuntimeError):  # A name that merely starts with a tilde.
        path = path.expanduser()
    path = folder / path
    if key in _PATH_KEYS or (key == "model" and ".py:" in value):
        # A dataset's path that is not beside the file may be in the data folder.
        return value if key == "path" and not path.exists() else str(path)
    is_path = key == "dataset" and (Path(value).suffix or "/" in value or "\\" in value)
    return str(path) if is_path and path.exists() else value
