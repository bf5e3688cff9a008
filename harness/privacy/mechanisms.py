"""Clipping and Gaussian noise, as both whole updates and single examples' gradients get them."""

import torch
from torch import Tensor

from meta import Params

from ..core.errors import InputError
from ..core.float64 import float64_on_cpu


def clipped(tensors: Params, norm: float) -> Params:
    """Scaled to a joint L2 norm of at most `norm`. Differentiable, at zero too."""
    _check_floats(tensors)
    # Rounding to 16 bits can lengthen a vector, so the bound leaves room for that.
    norm *= 1 - max(torch.finfo(t.dtype).eps if t.itemsize < 4 else 0 for t in tensors.values())
    with float64_on_cpu(next(iter(tensors.values())).device):
        # Summed in float64, where the squares of a diverging float32 update do not overflow.
        square = torch.stack([t.double().square().sum() for t in tensors.values()]).sum()
        scale = norm / square.clamp(min=norm**2).sqrt()
        return {n: (_wide(t) * scale.to(_wide(t))).to(t.dtype) for n, t in tensors.items()}


def noised(tensors: Params, std: float, generator: torch.Generator) -> Params:
    """The noise is drawn on the CPU, so that one seed gives the same on every device."""
    _check_floats(tensors)
    return {
        name: (_wide(t) + std * torch.randn(t.shape, generator=generator).to(_wide(t))).to(t.dtype)
        for name, t in tensors.items()
    }


def _wide(tensor: Tensor) -> Tensor:
    """Only the result is rounded to 16 bits: a small scale or noise would underflow there."""
    return tensor.float() if tensor.itemsize < 4 else tensor


def _check_floats(tensors: Params) -> None:
    for name, tensor in tensors.items():
        if not tensor.is_floating_point():
            raise InputError(
                f"{name!r} is {tensor.dtype}, and clipping and noise cover real floating-point "
                "tensors alone."
            )
