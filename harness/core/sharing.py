"""Frozen weights that many models hold, and memory holds once.

They are torch's copy-on-write tensors. Whoever writes to one first gets a copy of their own, so no
model can change another's. This file has every use of that private API. With a torch that lacks it,
nothing is shared: each model, and each file, holds its own copy.
"""

import torch
from torch import Tensor, nn

from meta.internals import find, trial

_lazy_clone = find("torch._lazy_clone")
_has_storage = find("torch._C._has_storage")
_is_copy_on_write = find("torch._C._is_cow_tensor")
_data_address = find("torch._C._data_address")


@trial
def _can_share() -> bool:
    """Whether they exist, and a write to a copy still ends its sharing and spares the original."""
    original = torch.zeros(2)
    copy = _lazy_clone(original)
    is_one = _is_copy_on_write(copy) and _data_address(copy) == _data_address(original)
    copy.add_(1)
    is_apart = not _is_copy_on_write(copy) and _data_address(copy) != _data_address(original)
    return _has_storage(copy) and is_one and is_apart and not original.any()


def is_shared(tensor: Tensor) -> bool:
    """Whether it came from `shared`, or was its argument, and has not been written to since."""
    if not _can_share():
        return False
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_plain and _has_storage(tensor) and _is_copy_on_write(tensor)


def shared(tensor: Tensor) -> Tensor:
    """A copy that takes no memory until one of the two is written to."""
    return _lazy_clone(tensor.detach()) if _can_share() else tensor.detach().clone()


def share_frozen(model: nn.Module) -> nn.Module:
    """From now on, `copy_model` shares the frozen weights of `model` with its copies."""
    for weight in model.parameters() if _can_share() else ():
        is_plain = type(weight) is nn.Parameter and weight.layout == torch.strided
        if is_plain and not weight.requires_grad and (weight.is_cpu or weight.is_cuda):
            shared(weight)
    return model


def same_memory(first: Tensor, second: Tensor) -> bool:
    def place(t: Tensor) -> tuple[object, ...]:
        return _data_address(t), t.storage_offset(), t.shape, t.stride(), t.dtype

    return is_shared(first) and is_shared(second) and place(first) == place(second)


def for_reading(tensor: Tensor) -> Tensor:
    """To take bytes from. Asking for a shared tensor's address would end its sharing for good."""
    return shared(tensor) if is_shared(tensor) else tensor.detach()
