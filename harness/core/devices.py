"""Where work runs: on which device, and on how many threads."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from meta import Params

from .errors import InputError
from .float64 import float64_on_cpu
from .kernels import repeatable_kernels


def usable_device(name: str | torch.device) -> torch.device:
    try:
        device = torch.device(name.lower() if isinstance(name, str) else name)
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0].split(". ")[0]
        raise InputError(f"device: {name!r} cannot be used here: {reason}. Try 'cpu'.") from None
    return device


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """What an attack needs of its device: no TF32, and float64 wherever it asks."""
    with repeatable_kernels(), float64_on_cpu(device):
        yield


def on_cpu(stage: Callable[..., Params]) -> Callable[..., Params]:
    """`stage` for named tensors on any device. It gets them on the CPU, and autograd follows."""

    def run(tensors: Params, *args: Any) -> Params:
        device = next((tensor.device for tensor in tensors.values()), None)
        if device is None or device.type == "cpu":
            return stage(tensors, *args)
        result = stage({name: tensor.cpu() for name, tensor in tensors.items()}, *args)
        return {name: tensor.to(device) for name, tensor in result.items()}

    return run


@contextmanager
def torch_threads(count: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)
