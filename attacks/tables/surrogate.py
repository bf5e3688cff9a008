"""Let a search see where a ReLU is about to open or close."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_RELUS = functional.relu, torch.relu, Tensor.relu
_WIDTH = 0.2
"""Of the sigmoid, in standard deviations of the ReLU's input."""


class SurrogateReLU(TorchFunctionMode):
    """A ReLU keeps its value and its derivative, a step, which gets a sigmoid's derivative.

    Most of what an update says of a row lies in which ReLUs it opened, and a step has no gradient.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func not in _RELUS or not args:
            return func(*args, **kwargs or {})
        values = args[0].clone()  # The original may be written to below.
        width = _WIDTH * values.detach().std(correction=0).clamp(min=1e-6)
        smooth = width * functional.softplus(values / width)
        tangent = smooth.detach() + (values.detach() / width).sigmoid() * (values - values.detach())
        result = values.relu() + (smooth - tangent)
        return args[0].copy_(result) if (kwargs or {}).get("inplace") else result
