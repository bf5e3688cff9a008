"""Max pooling whose backward pass reaches every entry of a window."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode


class SoftPooling(TorchFunctionMode):
    """Within this context, max pooling shares its gradient over a window by a softmax.

    Otherwise an entry that ought to be its window's largest, and is not yet, is never raised. The
    temperature is relative to the size of an image's pooled values. None changes nothing.
    """

    def __init__(self, temperature: float | None) -> None:
        super().__init__()
        self._temperature = temperature

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func in (functional.max_pool2d, torch.max_pool2d) and self._temperature:
            return _soft_max_pool(self._temperature, *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def _soft_max_pool(
    temperature: float,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    sizes = kernel_size, stride or kernel_size, padding, dilation
    window = [(n[0], n[-1]) if isinstance(n, Sequence) else (n, n) for n in sizes]
    return _MaxPool.apply(input, window, ceil_mode, temperature)


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, taken: Tensor, window: Any, ceil_mode: bool, temperature: float
    ) -> Tensor:
        kernel, stride, padding, dilation = window
        largest = functional.max_pool2d(taken, kernel, stride, padding, dilation, ceil_mode)
        ctx.save_for_backward(taken, largest)
        ctx.window, ctx.temperature = window, temperature
        return largest.clone()  # An in-place activation may follow.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        taken, largest = ctx.saved_tensors
        spread = largest.square().mean((-3, -2, -1), keepdim=True).sqrt()
        sharpness = 1 / (ctx.temperature * spread).clamp(min=1e-30)
        axes = zip(taken.shape[-2:], largest.shape[-2:], *ctx.window, strict=True)
        rows, columns = (list(_taps(*axis)) for axis in axes)
        taps = [((..., i, j), (..., y, x)) for i, y in rows for j, x in columns]
        shares, total = [], torch.zeros_like(largest)
        for source, target in taps:
            gap = (taken[source] - largest[target]).mul_(sharpness)
            shares.append(gap.clamp_(min=-30).exp_())
            total[target] += shares[-1]
        back, grad = torch.zeros_like(taken), total.reciprocal_().mul_(grad)
        for (source, target), share in zip(taps, shares, strict=True):
            back[source].addcmul_(share, grad[target])
        return back, None, None, None


def _taps(
    size: int, pooled: int, kernel: int, stride: int, padding: int, dilation: int
) -> Iterator[tuple[slice, slice]]:
    """For each place in a window, along one axis: its entries, and the windows that have one."""
    for offset in range(-padding, kernel * dilation - padding, dilation):
        first, end = max(0, -(offset // stride)), min(pooled, (size - 1 - offset) // stride + 1)
        if first < end:
            yield (
                slice(offset + first * stride, offset + (end - 1) * stride + 1, stride),
                slice(first, end),
            )
