"""Where work runs: on which device, and on how many threads."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from .errors import InputError


def usable_device(name: str | torch.device) -> torch.device:
    try:
        device = torch.device(name.lower() if isinstance(name, str) else name)
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0].split(". ")[0]
        raise InputError(f"device: {name!r} cannot be used here: {reason}. Try 'cpu'.") from None
    return device


@contextmanager
def torch_threads(count: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)
