"""A tensor's base, and its count of writes."""

import torch
from torch import Tensor

from .lookup import find, trial, unsupported

_BASE = find("torch.Tensor._base")
_VERSION = find("torch.Tensor._version")


@trial
def knows_bases() -> bool:
    tensor = torch.zeros(2, 2)
    return _BASE.__get__(tensor) is None and _BASE.__get__(tensor[0][:1]) is tensor


@trial
def counts_writes() -> bool:
    tensor = torch.zeros(2)
    before = _VERSION.__get__(tensor)
    unchanged = _VERSION.__get__(tensor) == before
    tensor[:1].add_(0)
    return unchanged and _VERSION.__get__(tensor) != before


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that `tensor` is a view of, or else itself. Ask `knows_bases` first."""
    if not knows_bases():
        raise unsupported("Following a view to its source", "Tensor._base")
    base = _BASE.__get__(tensor)
    return tensor if base is None else base


def version_of(tensor: Tensor) -> int:
    """A number that each write in place changes. Ask `counts_writes` first."""
    if not counts_writes():
        raise unsupported("Noticing a write in place", "Tensor._version")
    return _VERSION.__get__(tensor)
