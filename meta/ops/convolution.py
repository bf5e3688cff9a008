"""Convolutions with a cheap double backward.

A convolution is linear in its input and in its weight, so each of its derivatives, of any order,
is made of the three first-order kernels. The stock double backward instead gets its weight term
from a convolution with batch and channels swapped, which no kernel is tuned for.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..internals.kernels import convolution_backward, has_convolution_backward
from . import dispatch
from .layout import is_layout_free

Size = int | Sequence[int]
Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]


class _Geometry(NamedTuple):
    """The trailing arguments of `torch.convolution`."""

    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    transposed: bool
    output_padding: Sequence[int]
    groups: int


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, geometry: _Geometry
    ) -> Tensor:
        ctx.save_for_backward(input, weight)
        ctx.geometry, ctx.has_bias = geometry, bias is not None
        return torch.convolution(input, weight, bias, *geometry)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        mask = dispatch.wanted(ctx, True, True, ctx.has_bias)
        return *_gradients(grad, input, weight, ctx.geometry, mask), None


class _ConvolutionGradients(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, grad: Tensor, input: Tensor, weight: Tensor, geometry: _Geometry, mask: list[bool]
    ) -> Gradients:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(grad, input, weight)
        ctx.geometry = geometry
        return _stock_gradients(grad, input, weight, geometry, mask)

    @staticmethod
    def backward(
        ctx: Any, on_input: Tensor | None, on_weight: Tensor | None, on_bias: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        grad, input, weight = ctx.saved_tensors
        wants_grad, wants_input, wants_weight = dispatch.wanted(ctx, True, True, True)
        to_grad = to_input = to_weight = None
        if wants_grad:
            if on_weight is not None:
                to_grad = _convolve(input, on_weight, on_bias, ctx.geometry)
            elif on_bias is not None:
                to_grad = on_bias.view(-1, *[1] * (grad.dim() - 2)).expand_as(grad)
            if on_input is not None:
                term = _convolve(on_input, weight, None, ctx.geometry)
                to_grad = term if to_grad is None else term.add_(to_grad)
        mask = [wants_input and on_weight is not None, wants_weight and on_input is not None, False]
        if any(mask):
            # Where a cotangent is missing, its stand-in only lends its shape.
            to_input, to_weight, _ = _gradients(
                grad,
                input if on_input is None else on_input,
                weight if on_weight is None else on_weight,
                ctx.geometry,
                mask,
            )
        return to_grad, to_input, to_weight, None, None


def _convolve(input: Tensor, weight: Tensor, bias: Tensor | None, geometry: _Geometry) -> Tensor:
    if dispatch.is_tracked(input, weight, bias) and dispatch.is_plain(input, weight, bias):
        return _Convolution.apply(*map(dispatch.non_leaf, (input, weight, bias)), geometry)
    return torch.convolution(input, weight, bias, *geometry)


def _gradients(
    grad: Tensor, input: Tensor, weight: Tensor, geometry: _Geometry, mask: list[bool]
) -> Gradients:
    if dispatch.is_tracked(grad, input, weight) and dispatch.is_plain(grad, input, weight):
        tensors = map(dispatch.non_leaf, (grad, input, weight))
        return _ConvolutionGradients.apply(*tensors, geometry, mask)
    return _stock_gradients(grad, input, weight, geometry, mask)


def _stock_gradients(
    grad: Tensor, input: Tensor, weight: Tensor, geometry: _Geometry, mask: list[bool]
) -> Gradients:
    found = convolution_backward(grad, input, weight, [len(weight)], *geometry, mask)
    # Some kernels return the weight's gradient unasked, beside the bias's.
    by_input, by_weight, by_bias = (
        x if asked else None for x, asked in zip(found, mask, strict=True)
    )
    return by_input, by_weight, by_bias


def _convolution(
    stock: Callable[..., Tensor],
    rank: int,
    /,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Tensor:
    # The stock double backward is at its worst with groups, which it runs one at a time.
    is_costly = dispatch.repays_overhead(input) or (
        groups > 1 and not dispatch.expects_first_order()
    )

    def all_tasks(tasks: int, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if rank == 2 and input.is_cpu and is_layout_free():
            input = input.contiguous(memory_format=torch.channels_last)
        settings = stride, padding, dilation, groups * tasks
        return _convolution(stock, rank, input, weight, bias, *settings)

    if input.dim() == weight.dim() == rank + 2:
        if dispatch.is_vmapped(input, weight):
            return dispatch.as_channels(all_tasks, input, weight, bias)
        if is_costly and dispatch.is_plain(input, weight, bias):
            steps, spread = per_axis(stride, rank), per_axis(dilation, rank)
            margin = _margin(padding, weight.shape[2:], steps, spread)
            if margin is not None and has_convolution_backward(input.device):
                geometry = _Geometry(steps, margin, spread, False, [0] * rank, groups)
                return _convolve(input, weight, bias, geometry)
    return stock(input, weight, bias, stride, padding, dilation, groups)


def per_axis(size: Size, rank: int) -> Sequence[int]:
    sizes = list(size) if isinstance(size, Sequence) else [size]
    return sizes * rank if len(sizes) == 1 else sizes


def _margin(
    padding: Size | str, kernel: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
) -> Sequence[int] | None:
    """The padding on both sides of each axis, or None where the stock function must decide."""
    if not isinstance(padding, str):
        return per_axis(padding, len(kernel))
    if padding == "valid":
        return [0] * len(kernel)
    totals = [step * (size - 1) for size, step in zip(kernel, dilation, strict=False)]
    is_even = padding == "same" and set(stride) == {1} and not any(x % 2 for x in totals)
    return [total // 2 for total in totals] if is_even else None


REPLACEMENTS: dict[Callable[..., Any], Callable[..., Any]] = {
    torch.conv1d: partial(_convolution, torch.conv1d, 1),
    torch.conv2d: partial(_convolution, torch.conv2d, 2),
    torch.conv3d: partial(_convolution, torch.conv3d, 3),
}
