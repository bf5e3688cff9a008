"""Tensors and bytes in Flower's records."""

from collections.abc import Mapping

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, RecordDict
from torch import Tensor

from meta import Params

from ..channel.messages import for_the_wire
from ..core.errors import InputError

_BYTES = "metamonkey.safetensors"


def to_record(tensors: Mapping[str, Tensor]) -> ArrayRecord:
    arrays = for_the_wire(dict(tensors))
    return ArrayRecord({name: Array(tensor.numpy()) for name, tensor in arrays.items()})


def to_tensors(record: ArrayRecord) -> Params:
    try:
        return {name: torch.from_numpy(array.numpy()) for name, array in record.items()}
    except (TypeError, EOFError) as error:
        raise InputError(f"The channel takes NumPy arrays of numbers alone: {error}") from None


def final_weights(start: Params, update: Params) -> ArrayRecord:
    """A client's weights as a strategy takes them.

    They are in float64, since strategies subtract whole weights from one another: in float32,
    Krum's distances between small updates are mostly rounding.
    """
    final = {name: np.asarray((t.double() - update[name]).numpy()) for name, t in start.items()}
    if not any(tensor.any() for tensor in update.values()):
        # Flower's clipping divides by the update's norm. This step is below any model's precision.
        for array in final.values():
            array += np.maximum(np.spacing(np.abs(array)), 1e-100)
    return ArrayRecord({name: Array(array) for name, array in final.items()})


def bytes_record(files: Mapping[str, bytes]) -> ArrayRecord:
    arrays = {name: Array("uint8", (len(data),), _BYTES, data) for name, data in files.items()}
    return ArrayRecord(arrays)


def record_bytes(record: ArrayRecord) -> dict[str, bytes]:
    return {name: array.data for name, array in record.items() if array.stype == _BYTES}


def size_of(content: RecordDict) -> int:
    """The bytes of every record's keys and values. Flower's own count fails on an empty text."""
    return sum(_size(item) for record in content.values() for item in record.items())


def _size(value: object) -> int:
    match value:
        case Array():
            return len(value.data)
        case str():
            return len(value.encode())
        case bytes():
            return len(value)
        case list() | tuple():
            return sum(map(_size, value))
    return 1 if isinstance(value, bool) else 8


def only_arrays(content: RecordDict) -> tuple[str, ArrayRecord]:
    """The key and value of a message's one ArrayRecord."""
    found = [(key, record) for key, record in content.items() if isinstance(record, ArrayRecord)]
    if len(found) != 1:
        raise InputError(f"A training message must hold one ArrayRecord, not {len(found)}.")
    return found[0]
