"""Run a user's own Python file."""

import ast
import importlib
import os
import sys
import traceback
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from .errors import InputError

# A file is imported as a submodule whose name spells its path. So it shadows nothing, and a worker
# process that unpickles one of its classes finds the file by itself.
__path__: list[str] = []
_PREFIX = f"{__name__}.file_"
_added_folders: list[str] = []


def load_file(path: str | os.PathLike[str]) -> ModuleType:
    """The module that a Python file defines. It runs once a process, and may import siblings."""
    file = Path(path).expanduser().resolve()
    if not file.is_file():
        raise InputError(f"{file} {'is not a file' if file.exists() else 'does not exist'}.")
    if file.suffix.lower() != ".py":
        raise InputError(f"{file} is not a Python file: its name must end in .py.")
    try:
        return importlib.import_module(_PREFIX + os.fsencode(file).hex())
    except (Exception, SystemExit) as error:
        raise InputError(f"{file} cannot be loaded: {explain_failure(error, file)}") from error


def load_files(paths: Any) -> tuple[Path, ...]:
    """Load one plug-in file or several, and return their absolute paths."""
    listed = paths if isinstance(paths, list | tuple) else [paths]
    if not all(isinstance(path, str | os.PathLike) for path in listed):
        raise InputError(f"plugins: must be a list of Python files, not {paths!r}.")
    for path in listed:
        load_file(path)
    return tuple(Path(path).expanduser().resolve() for path in listed)


def explain_failure(error: BaseException, file: Path | None) -> str:
    """An error in a user's code, with the last line of `file` that it passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == str(file)]
    return f"{type(error).__name__}: {error}" + (f" (line {lines[-1]})" if lines else "")


def defining_files(component: object) -> list[Path]:
    """The loaded file that holds the class of `component`, and its siblings. Empty if built in."""
    module = type(component).__module__
    return with_imported_siblings(_file_of(module)) if module.startswith(_PREFIX) else []


def _file_of(module: str) -> Path:
    return Path(os.fsdecode(bytes.fromhex(module.removeprefix(_PREFIX))))


def with_imported_siblings(file: Path) -> list[Path]:
    """`file`, then the files beside and below it that its import statements reach. None is run."""
    files = [file]
    for source in files:
        files += sorted(_imported_files(source, file.parent) - set(files))
    return files


def _imported_files(source: Path, folder: Path) -> set[Path]:
    try:
        tree = ast.parse(source.read_bytes())
    except (OSError, SyntaxError) as error:
        raise InputError(f"{source} cannot be loaded: {error}") from None
    imports = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [(folder, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level <= len(source.parents):
            base = source.parents[node.level - 1] if node.level else folder
            imports += [(base, f"{node.module or ''}.{alias.name}") for alias in node.names]
    candidates = set()
    for base, name in imports:
        for part in filter(None, name.split(".")):
            candidates |= {base / f"{part}.py", base / part / "__init__.py"}
            base /= part
    return {path for path in candidates if path.is_file()}


class _UserFileFinder:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not name.startswith(_PREFIX):
            return None
        file = _file_of(name)
        _expose_siblings(file.parent)
        return spec_from_file_location(name, file, loader=SourceFileLoader(name, str(file)))


def _expose_siblings(folder: Path) -> None:
    """Search `folder` after installed packages, but before the folders of earlier files."""
    importlib.invalidate_caches()
    if str(folder) in sys.path and str(folder) not in _added_folders:
        return
    earlier = [entry for entry in _added_folders if entry != str(folder)]
    # Two projects may each have a utils.py, and neither must get the other's.
    siblings = {path.stem for path in folder.iterdir() if path.suffix == ".py" or path.is_dir()}
    for name in [name for name in sys.modules if name.partition(".")[0] in siblings]:
        homes = [Path(entry, name.partition(".")[0]) for entry in earlier]
        origin = Path((getattr(sys.modules[name], "__file__", None) or "").removesuffix(".py"))
        if any(map(origin.is_relative_to, homes)):
            del sys.modules[name]
    _added_folders[:] = [str(folder), *earlier]
    sys.path[:] = [entry for entry in sys.path if entry not in _added_folders] + _added_folders


sys.meta_path.append(_UserFileFinder)
