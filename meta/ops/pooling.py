"""2-D pooling by the channels-last kernel, the only one that is vectorised on a CPU."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..internals.kernels import batches_channels_last_pooling
from . import dispatch
from .layout import is_layout_free

_FEWEST_CHANNELS = 16  # Below one vector of channels, changing the layout costs more than it saves.


def max_pool2d(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if input.dim() != 4:
        return F.max_pool2d(input, *args, **kwargs)
    if dispatch.is_vmapped(input):
        return dispatch.as_channels(lambda _, merged: max_pool2d(merged, *args, **kwargs), input)
    if not input.is_contiguous():
        # The backward passes of stacked tasks never run under vmap.
        if is_layout_free() or torch.compiler.is_compiling() or batches_channels_last_pooling():
            return F.max_pool2d(input, *args, **kwargs)
        _, indices = F.max_pool2d_with_indices(input.detach(), *args, **kwargs)
        return _gathered_like(input, indices)
    is_large = input.shape[1] >= _FEWEST_CHANNELS and input.numel() >= dispatch.FEWEST_ELEMENTS
    if not (is_large and input.is_cpu and dispatch.is_plain(input)):
        return F.max_pool2d(input, *args, **kwargs)
    reordered = input.detach().contiguous(memory_format=torch.channels_last)
    _, indices = F.max_pool2d_with_indices(reordered, *args, **kwargs)
    return _gathered_like(input, indices.contiguous())


def _gathered_like(input: Tensor, indices: Tensor) -> Tensor:
    """The chosen pixels, laid out as `indices` is. A clone, since a model may write to it."""
    if indices.is_contiguous():
        return input.flatten(2).gather(2, indices.flatten(2)).view(indices.shape).clone()
    pixels, chosen = (x.movedim(1, 3).flatten(1, 2) for x in (input, indices))
    return pixels.gather(1, chosen).unflatten(1, indices.shape[2:]).movedim(3, 1).clone()


def avg_pool2d(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """`vmap`'s own rule folds the tasks into the batch, which loses a channels-last order."""
    if input.is_cpu and input.dim() == 4 and dispatch.is_vmapped(input) and is_layout_free():
        return dispatch.as_channels(lambda _, merged: F.avg_pool2d(merged, *args, **kwargs), input)
    return F.avg_pool2d(input, *args, **kwargs)


REPLACEMENTS: dict[Callable[..., Any], Callable[..., Any]] = {
    F.max_pool2d: max_pool2d,
    F.avg_pool2d: avg_pool2d,
}
