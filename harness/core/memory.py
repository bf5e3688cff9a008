"""Refuse work that cannot fit in memory, before any of it is allocated."""

import math
import os

import psutil
import torch

from .errors import InputError

_VARIABLE = "METAMONKEY_MEMORY_GIB"
_GIB = 2**30


def memory_limit(device: torch.device | None = None) -> float:
    """In bytes: three quarters of the device's memory, unless the environment names a limit."""
    if text := os.environ.get(_VARIABLE):
        try:
            limit = float(text)
        except ValueError:
            limit = math.nan
        if not limit > 0:
            raise InputError(f"{_VARIABLE} must be a positive number, not {text!r}.")
        return limit * _GIB
    if device is not None and device.type == "cuda":
        return 0.75 * torch.cuda.get_device_properties(device).total_memory
    return 0.75 * psutil.virtual_memory().total


def check_memory(needed: float, what: str, remedy: str, device: torch.device | None = None) -> None:
    """Raise if `what` needs more bytes than the limit. `remedy` names the setting to change."""
    limit = memory_limit(device)
    if needed > limit:
        size = f"about {needed / _GIB:,.1f}" if needed < 1e30 else "over 10²⁰"
        raise InputError(
            f"{what} would need {size} GiB of memory, and the limit is "
            f"{limit / _GIB:,.1f} GiB. {remedy} To change the limit, set {_VARIABLE}."
        )
