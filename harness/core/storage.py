"""Atomic files, and safetensors files that carry a versioned JSON header. Nothing is pickled."""

import json
import os
import zlib
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from meta import Params

from .errors import InputError
from .sharing import for_reading

FORMAT_VERSION = 1
NAMES_ITS_BASE = 2
"""The format of a model or an observation that leaves out a pretrained base's weights."""
HEADER_KEY = "metamonkey"
PARTIAL_SUFFIX = ".partial"
START_AGAIN = (
    "Restore it from a copy, or start this run again: delete its folder, or pass --overwrite."
)

_WRITE_AGAIN = "Restore it from a copy, or delete it and repeat the command that wrote it."
CHECKSUM_FIELD = b'\\"crc32\\":\\"'
_BLANK = b"00000000"


def damaged(path: Path, cause: str, remedy: str = _WRITE_AGAIN) -> InputError:
    return InputError(f"{path} is damaged: {cause}. {remedy}")


def write_atomically(path: Path, content: bytes | str) -> None:
    """Leave `path` either as it was or with all of `content`, even if the power fails."""
    write_files({path: content.encode() if isinstance(content, str) else content})


def write_files(files: Mapping[Path, bytes]) -> None:
    """Replace each file atomically, in order, and none before all are on the disk."""
    partials = {p: p.with_name(f".{p.name}.{os.getpid()}{PARTIAL_SUFFIX}") for p in files}
    folders = {path.parent for path in files}

    def sync(path: Path) -> None:
        with _blamed_on(path):
            _sync(partials[path], os.O_RDWR)

    for folder in folders:
        folder.mkdir(parents=True, exist_ok=True)
    try:
        for path, content in files.items():
            with _blamed_on(path):
                partials[path].write_bytes(content)
        # Side by side, so that the file system can flush many at once.
        with ThreadPoolExecutor(16) as pool:
            list((pool.map if len(files) > 1 else map)(sync, files))
        for path, partial in partials.items():
            with _blamed_on(path):
                partial.replace(path)
    except BaseException:
        for partial in partials.values():
            partial.unlink(missing_ok=True)
        raise
    for folder in folders:
        with suppress(OSError):  # Windows and some network disks cannot sync a folder.
            _sync(folder, os.O_RDONLY)


def append(path: Path, text: str) -> None:
    """Add `text` to a file, durably. A failure may leave only its start there."""
    if not path.exists():
        write_atomically(path, text)
        return
    with _blamed_on(path), path.open("ab") as file:
        file.write(text.encode())
        file.flush()
        os.fsync(file.fileno())


def _sync(path: Path, mode: int) -> None:
    descriptor = os.open(path, mode)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _blamed_on(path: Path) -> Iterator[None]:
    """The system names no file when a disk is full."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None


def write_json(path: Path, content: Any) -> None:
    write_atomically(path, json.dumps(content, indent=2, allow_nan=False) + "\n")


def read_json(path: Path, keys: Collection[str] = (), remedy: str = _WRITE_AGAIN) -> dict[str, Any]:
    """A JSON table that has `keys`."""
    try:
        data = path.read_bytes()
        content = json.loads(data)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        cause = f"it is not JSON ({error})" if data.strip() else "it is empty"
        raise damaged(path, cause, remedy) from None
    if not isinstance(content, dict) or not content:
        raise damaged(path, "it holds no table of values", remedy)
    if missing := [key for key in keys if key not in content]:
        raise damaged(path, f"it lacks {missing[0]!r}", remedy)
    return content


def check_format(header: Any, source: object) -> None:
    version = header.get("format_version") if isinstance(header, dict) else None
    if type(version) is not int or version < 1:
        raise InputError(f"{source} has no valid format_version, so MetaMonkey did not write it.")
    newest = NAMES_ITS_BASE if header.get("kind") in ("model", "observation") else FORMAT_VERSION
    if version > newest:
        raise InputError(
            f"{source} has format_version {version}, and this MetaMonkey reads up to "
            f"{newest}. Upgrade MetaMonkey to open it."
        )


def header_metadata(kind: str, header: Mapping[str, Any]) -> dict[str, str]:
    # One key, since safetensors writes several in a random order.
    content = {"format_version": FORMAT_VERSION, "kind": kind, **header}
    return {HEADER_KEY: json.dumps(content, separators=(",", ":"))}


def parse_header(metadata: Mapping[str, str] | None, kind: str, source: object) -> dict[str, Any]:
    try:
        header = json.loads((metadata or {})[HEADER_KEY])
    except (KeyError, ValueError, TypeError, RecursionError):
        raise InputError(f"{source} is not a MetaMonkey {kind} file: it has no header.") from None
    check_format(header, source)
    if header.get("kind") != kind:
        raise InputError(f"{source} is of the kind {header.get('kind')!r}, not {kind!r}.")
    return header


def tensor_bytes(tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    """Safetensors bytes. Tied tensors, which that format refuses, are stored once for each name."""
    seen: set[int] = set()
    separate = {}
    for name, tensor in tensors.items():
        tensor = for_reading(tensor).cpu().contiguous()
        address = tensor.untyped_storage().data_ptr()
        separate[name] = tensor.clone() if address in seen else tensor
        seen.add(address)
    return safetensors.torch.save(separate, metadata)


def sealed_bytes(kind: str, tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> bytes:
    """With a header that holds a CRC-32 of every byte, taken with its own field as zeros."""
    data = tensor_bytes(tensors, header_metadata(kind, {"crc32": _BLANK.decode(), **header}))
    return data.replace(CHECKSUM_FIELD + _BLANK, CHECKSUM_FIELD + b"%08x" % zlib.crc32(data), 1)


def checksum_matches(data: bytes) -> bool:
    start = data.find(CHECKSUM_FIELD) + len(CHECKSUM_FIELD)
    end = start + len(_BLANK)
    checksum = zlib.crc32(memoryview(data)[end:], zlib.crc32(data[:start] + _BLANK))
    return b"%08x" % checksum == data[start:end]


def save_tensors(
    path: Path, kind: str, tensors: Mapping[str, Tensor], header: Mapping[str, Any]
) -> None:
    write_atomically(path, sealed_bytes(kind, tensors, header))


def load_tensors(
    path: Path, kind: str, remedy: str = _WRITE_AGAIN
) -> tuple[Params, dict[str, Any]]:
    """Older files have no checksum, and are taken as they are."""
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            header = parse_header(file.metadata(), kind, path)
            if header.pop("crc32", None) is not None and not checksum_matches(path.read_bytes()):
                raise damaged(path, "its checksum does not match", remedy)
            # Cloned, or the tensors would stay mapped onto a file that may be replaced.
            return {name: file.get_tensor(name).clone() for name in file.offset_keys()}, header
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error}") from None
    except safetensors.SafetensorError as error:
        raise damaged(path, f"it cannot be read ({error})", remedy) from None


def with_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> Params:
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def under_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> Params:
    start = f"{prefix}/"
    return {name[len(start) :]: t for name, t in tensors.items() if name.startswith(start)}
