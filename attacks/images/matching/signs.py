"""A derivative for messages that are signs, or nearly so, as an adaptive optimizer's steps are.

Their own is zero or a spike. The gradient behind them, at a fixed size, lends them its derivative.
Each wrong sign then pulls equally hard, and nothing is gained by shrinking the gradient. This is
the one-sided L1 fit of one-bit compressed sensing.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from harness.observation import Observation
from meta import Params

from ...derived import sees_update

_RELUS = functional.relu, torch.relu, Tensor.relu
_KINK_WIDTH = 0.7
"""As a fraction of the mean size of a layer's pre-activations."""


class RoundedKinks(TorchFunctionMode):
    """Within it, a ReLU keeps its value and takes the derivatives of a softplus.

    A sign says whether a unit was on. Under the plain derivative a search could only switch units
    off, since one that is off has none.
    """

    def __init__(self, width: float = _KINK_WIDTH) -> None:
        super().__init__()
        self._width = width

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func not in _RELUS or not args or not args[0].requires_grad:
            return func(*args, **kwargs or {})
        plain = args[0].detach()
        width = self._width * _size(plain)
        soft = width * functional.softplus(args[0] / width)
        rounded = soft + (plain.relu() - soft.detach())
        return args[0].copy_(rounded) if (kwargs or {}).get("inplace") else rounded


def shows_signs(seen: Observation) -> bool:
    """Whether each tensor arrived as the signs of the client's own, times one number."""
    if seen.channel.distortion().exact:  # So it seems to a naive attacker.
        return False
    for defence in filter(sees_update, seen.channel.defences):
        declared = defence.distortion()
        if declared.unknown or declared.masked or declared.projected:
            return False
    sizes = [tensor.abs() for tensor in seen.update.values()]
    return any(size.numel() > 1 for size in sizes) and all(s.min() == s.max() for s in sizes)


def as_signs(update: Params, arrived: Params) -> Params:
    """What `update` would arrive as, were its tensors as large as those that did."""
    return {n: torch.where(t < 0, -1, 1) * arrived[n].abs() for n, t in update.items()}


def as_steps(gradient: Params, arrived: Params) -> Params:
    """The same for an adaptive optimizer, which takes no step where the gradient is zero."""
    sizes = {name: t.abs().where(t != 0, _size(t)) for name, t in arrived.items()}
    return {name: t.sign() * sizes[name] for name, t in gradient.items()}


def with_derivative_of(values: Params, gradient: Params) -> Params:
    """`values`, which move as `gradient` does once each tensor is as large as theirs."""
    moving = {name: _size(values[name].detach()) / _size(t) * t for name, t in gradient.items()}
    return {name: values[name].detach() + (t - t.detach()) for name, t in moving.items()}


def _size(tensor: Tensor) -> Tensor:
    return tensor.abs().mean() + 1e-12
