"""A vmapped `F.linear` as one batched product. The stock rule records five autograd nodes more."""

import torch
import torch.nn.functional as F
from torch import Tensor

from . import dispatch


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if (
        dispatch.is_vmapped(input, weight, bias)
        and input.dim() == weight.dim() == 2
        and (bias is None or bias.dim() == 1)
    ):
        return dispatch.as_stacks(_stacked_linear, input, weight, bias)
    return F.linear(input, weight, bias)


def _stacked_linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return torch.bmm(input, weight.mT)
    return torch.baddbmm(bias.unsqueeze(1), input, weight.mT)
