"""The one ArrayRecord that a client's arrays become: a note from the sender, then its files."""

import json
import math
from typing import Literal, NamedTuple

import torch
from flwr.app import ArrayRecord
from pydantic import BaseModel, NonNegativeInt, ValidationError

from ..channel.channel import Channel
from ..channel.defences import DEFENCES
from ..channel.messages import Files
from ..channel.payload import MAX_PAYLOAD_BYTES, PayloadError
from .records import bytes_record, record_bytes

# Known by their places, since the legacy API drops names.
_FILES = ("sender", "update", "statistics")


class Extra(NamedTuple):
    """An array of a reply that is not among the weights. The server cannot know it beforehand."""

    record: str
    key: str
    shape: tuple[NonNegativeInt, ...]
    dtype: Literal[
        "float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "bool"
    ]

    @property
    def name(self) -> str:
        return f"{self.record}/{self.key}"

    @property
    def carrier(self) -> torch.dtype:
        """Its type in the channel, which takes floats alone."""
        return getattr(torch, self.dtype) if self.dtype.startswith("float") else torch.float64


class Sender(BaseModel):
    """Node ids change from run to run, so a reply says which client it is from, and how made."""

    client: int
    defences: str = "[]"
    error_feedback: bool = False
    extras: tuple[Extra, ...] = ()


def defences_text(channel: Channel) -> str:
    """Those that act on the update."""
    stages = [defence for defence in channel.defences if defence.overrides("apply")]
    return json.dumps(list(map(DEFENCES.describe, stages)))


def sealed(sender: Sender, files: Files) -> ArrayRecord:
    files = files | {"sender": sender.model_dump_json(exclude_defaults=True).encode()}
    return bytes_record({name: files[name] for name in _FILES if name in files})


def opened(record: ArrayRecord) -> tuple[Sender, Files]:
    files = dict(zip(_FILES, record_bytes(record).values(), strict=False))
    if "update" not in files or len(files) != len(record):
        raise PayloadError("The reply holds no payload. Does the ClientApp have channel_mod?")
    try:
        sender = Sender.model_validate_json(files.pop("sender"))
    except ValidationError as error:
        raise PayloadError(f"The reply's note is corrupt: {error.errors()[0]['msg']}.") from None
    size = sum(math.prod(max(n, 1) for n in e.shape) * e.carrier.itemsize for e in sender.extras)
    if size > MAX_PAYLOAD_BYTES:
        raise PayloadError(f"The reply's extras pass the limit of {MAX_PAYLOAD_BYTES:,} bytes.")
    return sender, files
