"""The wire format: safetensors bytes with a versioned header and a checksum."""

import hashlib
import json
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from meta import Params

from ..core.errors import InputError
from ..core.sharing import for_reading
from ..core.storage import (
    CHECKSUM_FIELD,
    HEADER_KEY,
    checksum_matches,
    parse_header,
    sealed_bytes,
    write_atomically,
)

MAX_PAYLOAD_BYTES = 2**31
MAX_HEADER_BYTES = 2**24


class PayloadError(InputError):
    """A payload is damaged, is not for this model, or cannot be made from an update.

    A payload is refused for any of these, before any tensor is rebuilt:

    - Its bytes are truncated or corrupt, it has a name twice, or its format is newer.
    - It was made by another compressor, or by the same one with other settings.
    - A part is missing, extra, or of the wrong dtype or length, or a position is out of range.
    - With `like`, a name, shape or dtype is not the model's.
    - It holds NaN or infinity. Only `dense` without `like` lets those through.
    - It has over 2 GiB, or its header over 16 MiB, or without `like` its compressed tensors would
      expand to over 1 GiB.

    A lossy compressor also refuses to compress NaN or infinity, which a sign or a mask would hide.
    """


def to_bytes(tensors: Mapping[str, Tensor], **header: Any) -> bytes:
    """Serialise a payload, with a checksum."""
    if "__metadata__" in tensors:
        raise PayloadError("safetensors cannot hold a tensor named '__metadata__'.")
    _check_size(sum(tensor.nbytes for tensor in tensors.values()))
    try:
        return sealed_bytes("payload", tensors, header)
    except (KeyError, ValueError, safetensors.SafetensorError) as error:
        unknown = [name for name, tensor in tensors.items() if str(tensor.dtype) in str(error)]
        raise PayloadError(f"safetensors cannot hold {unknown}: {error}") from None


def from_bytes(data: bytes) -> tuple[Params, dict[str, Any]]:
    """The tensors and header of a payload. Plain safetensors bytes have an empty header."""
    _check_size(len(data))
    end = 8 + int.from_bytes(data[:8], "little")
    if end > min(len(data), MAX_HEADER_BYTES):
        raise PayloadError(
            "The payload is truncated or corrupt: its header runs past its end, "
            f"or past the limit of {MAX_HEADER_BYTES:,} bytes."
        )
    try:
        is_sealed = data.find(CHECKSUM_FIELD, 0, end) >= 0
        if is_sealed and not checksum_matches(data):
            raise PayloadError("The payload is truncated or corrupt: its checksum does not match.")
        metadata = _READER.decode(data[8:end].decode()).get("__metadata__") or {}
        header = {}
        if HEADER_KEY in metadata:
            header = parse_header(metadata, "payload", "The payload")
            if not is_sealed:
                raise PayloadError("The payload is corrupt: its header has no checksum.")
        return safetensors.torch.load(data), header
    except InputError as error:
        raise PayloadError(str(error)) from None
    except Exception as error:  # json, safetensors and torch each have their own kinds.
        raise PayloadError(f"The payload is truncated or corrupt: {error}") from None


def save_payload(payload: Mapping[str, Tensor], path: str | PathLike[str]) -> None:
    """Write what `compress` returned to a safetensors file that `decompress` reads.

    The file's metadata key `metamonkey` holds JSON with `format_version` (1), `kind` ("payload")
    and `crc32`. A payload from a `Channel` also has `origin`, a hash of the starting weights. The
    CRC-32 covers every byte, with its own eight hex digits taken as zeros. It detects damage, and
    not forgery. Plain safetensors bytes of the same tensors are read too, with every check but the
    checksum. No seed travels. The tensors have these keys:

    - `:compressor` holds the compressor's name and settings, as uint8 JSON. `dense` has none.
    - `NAME` is a tensor that travels as it is. A name cannot hold a colon.
    - `NAME:like` is an empty tensor of the shape `(0, *shape)`, which declares a shape and dtype.
    - `NAME:PART` is each part in the compressor's `compression_param_names`.
    """
    write_atomically(Path(path), to_bytes(payload))


def load_payload(path: str | PathLike[str]) -> Params:
    try:
        _check_size(Path(path).stat().st_size)
        if not Path(path).is_file():
            raise PayloadError("This is not a file.")
        return from_bytes(Path(path).read_bytes())[0]
    except (OSError, ValueError) as error:
        raise PayloadError(f"{path} cannot be read: {error}") from None


def fingerprint(weights: Mapping[str, Tensor]) -> str:
    """A short hash that ties an update to the weights that it started from."""
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(name.encode())
        flat = for_reading(weights[name]).cpu().resolve_conj().reshape(-1).contiguous()
        digest.update(flat.view(torch.uint8).numpy().data if flat.numel() else b"")
    return digest.hexdigest()[:16]


def _check_size(size: int) -> None:
    if size > MAX_PAYLOAD_BYTES:
        raise PayloadError(f"The payload has {size:,} bytes. The limit is {MAX_PAYLOAD_BYTES:,}.")


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table = dict(pairs)
    if len(table) < len(pairs):
        raise PayloadError("The payload is corrupt: its header holds a name twice.")
    return table


_READER = json.JSONDecoder(object_pairs_hook=_without_duplicates)
