"""Find a pretrained model's files, on the hub or in a folder, and say exactly which they are."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import safetensors
from torch import Tensor

from ..core.errors import InputError, import_extra

_CONFIG, _WEIGHTS, _INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"


@dataclass(frozen=True)
class Snapshot:
    """The files of one version of a model. Two with the same bytes are equal, wherever they lie.

    Attributes:
        sha256: Of the hashes of its config and its weight files, one a line, in that order.
        revision: Its commit, if it comes from the hub.
        config: Its config.json, or nothing.
    """

    sha256: str
    source: str = field(compare=False)
    revision: str | None = field(compare=False)
    config: dict[str, Any] = field(compare=False)
    files: tuple[Path, ...] = field(compare=False)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Read, and not mapped, so that a file which changes later does not change them."""
        for path in self.files:
            try:
                with safetensors.safe_open(path, "pt", backend="pread") as file:
                    for name in file.offset_keys():
                        yield name, file.get_tensor(name)
            except safetensors.SafetensorError as error:
                raise InputError(
                    f"{path} is no safetensors file ({error}). If git cloned it, run git lfs pull."
                ) from None


def locate(source: str, revision: str | None = None) -> Snapshot:
    """`source` is an absolute path or a name on the hub, which is asked only if its cache fails."""
    path = Path(source)
    if not path.is_absolute():
        path = _from_hub(source, revision)
        revision = path.name
    elif not path.exists():
        raise InputError(
            f"The pretrained model {source} does not exist. If an observation names it and it has "
            "moved, pass its folder: base= in Python, or --model hf:FOLDER."
        )
    files = _weight_files(path, source)
    configs = [path / _CONFIG] if (path / _CONFIG).is_file() else []
    hashes = "".join(f"{_file_hash(file)}\n" for file in (*configs, *files))
    config = _table(configs[0]) if configs else {}
    return Snapshot(hashlib.sha256(hashes.encode()).hexdigest(), source, revision, config, files)


def _weight_files(path: Path, source: str) -> tuple[Path, ...]:
    if path.is_file() and path.suffix == ".safetensors":
        return (path,)
    if (path / "adapter_config.json").is_file() and not (path / _CONFIG).is_file():
        raise InputError(f"{source} holds an adapter. Name the model that it adapts.")
    files = tuple(path / name for name in _weight_names(path))
    if missing := [file.name for file in files if not file.is_file()]:
        raise InputError(
            f"{source} has no {missing[0]}. Only safetensors are read, since other formats can "
            "run code. Convert weights that you trust with save_pretrained or safetensors."
        )
    return files


def _weight_names(folder: Path) -> list[str]:
    if (folder / _WEIGHTS).is_file() or not (folder / _INDEX).is_file():
        return [_WEIGHTS]
    shards = _table(folder / _INDEX).get("weight_map")
    names = sorted(set(map(str, shards.values()))) if isinstance(shards, dict) else []
    if not names or any(Path(name).name != name for name in names):
        raise InputError(f"{folder / _INDEX} does not list weight files of its own folder.")
    if others := [name for name in names if not name.endswith(".safetensors")]:
        raise InputError(f"{folder / _INDEX} lists {others[0]}, and only safetensors are read.")
    return names


def _from_hub(name: str, revision: str | None) -> Path:
    hub = import_extra("huggingface_hub", "text", "A pretrained model")
    try:
        cached = hub.try_to_load_from_cache(name, _CONFIG, revision=revision)
        if isinstance(cached, str):
            folder = Path(cached).parent
        else:
            folder = Path(hub.hf_hub_download(name, _CONFIG, revision=revision)).parent

        def fetch(file: str) -> bool:
            try:
                if not (folder / file).is_file():
                    hub.hf_hub_download(name, file, revision=folder.name)
            except hub.errors.RemoteEntryNotFoundError:
                return False
            return True

        if (folder / _INDEX).is_file() or fetch(_WEIGHTS) or fetch(_INDEX):
            for file in _weight_names(folder):
                fetch(file)
    except InputError:
        raise
    except Exception as error:  # The hub's client fails in many ways, and some are its network's.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"The pretrained model {name!r}{f' at {revision}' if revision else ''} is no folder "
            f"here, and cannot be had from the Hugging Face hub or its cache: {cause} "
            "Check its name, or download it elsewhere and give its folder."
        ) from None
    return folder


def _table(path: Path) -> dict[str, Any]:
    try:
        table = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read: {error}") from None
    if not isinstance(table, dict):
        raise InputError(f"{path} holds no table of values.")
    return table


def _file_hash(path: Path) -> str:
    try:
        now = path.stat()
        return _hash_of_version(path, (now.st_ino, now.st_size, now.st_mtime_ns, now.st_ctime_ns))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


@cache
def _hash_of_version(path: Path, version: tuple[int, ...]) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
