"""ReLU's derivative is a step, so a fit cannot feel how to switch a unit on. Smooth it."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_RELUS = (F.relu, torch.relu, Tensor.relu)


class SoftKinks(TorchFunctionMode):
    """Inside it, ReLU and leaky ReLU bend over `softness` times their inputs' typical size."""

    def __init__(self, softness: float) -> None:
        super().__init__()
        self._softness = softness

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        # GATConv's scores, the only inputs with three axes, hardly depend on the edges.
        if (func not in _RELUS and func is not F.leaky_relu) or not args or args[0].ndim == 3:
            return func(*args, **kwargs)
        x, slope = args[0], kwargs.get("negative_slope", 0.0)
        width = self._softness * x.detach().abs().mean() + 1e-12
        bent = width * F.softplus(x / width)
        bent = slope * x + (1 - slope) * bent if slope else bent
        return x.copy_(bent) if kwargs.get("inplace") else bent
