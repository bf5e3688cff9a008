"""BatchNorm and its derivatives: first-order kernels up to the second, elementary ones beyond."""

from typing import Any

import torch
from torch import Tensor

from ..internals.kernels import batch_norm_backward, has_batch_norm_kernels, native_batch_norm
from . import dispatch


def suits_kernels(input: Tensor, *others: Tensor | None) -> bool:
    """Whether `TrainNorm` and `fixed_norm` can take these tensors."""
    return dispatch.is_plain(input, *others) and has_batch_norm_kernels(input.device)


class TrainNorm(torch.autograd.Function):
    """BatchNorm by the batch's own statistics."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        running: tuple[Tensor | None, Tensor | None],
        momentum: float,
        eps: float,
    ) -> Tensor:
        output, mean, invstd = native_batch_norm(input, weight, bias, *running, True, momentum, eps)
        ctx.save_for_backward(input, weight, mean, invstd)
        ctx.eps, ctx.has_bias = eps, bias is not None
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, mean, invstd = ctx.saved_tensors
        mask = dispatch.wanted(ctx, True, weight is not None, ctx.has_bias)
        scale = torch.ones_like(mean) if weight is None else weight
        if not dispatch.is_plain(grad):
            found = _elementary_gradients(grad, input, scale, ctx.eps)
        elif torch.is_grad_enabled():
            found = _TrainNormGradients.apply(grad, input, scale, mean, invstd, ctx.eps)
        else:
            found = _stock_gradients(grad, input, scale, mean, invstd, mask)
        return *(x if asked else None for x, asked in zip(found, mask, strict=True)), *[None] * 3


class _TrainNormGradients(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        grad: Tensor,
        input: Tensor,
        weight: Tensor,
        mean: Tensor,
        invstd: Tensor,
        eps: float,
    ) -> tuple[Tensor, ...]:
        found = _stock_gradients(grad, input, weight, mean, invstd, [True, True, True])
        # Copies, since a caller may clip the gradients in place.
        sums = found[1].clone(), found[2].clone()
        ctx.save_for_backward(grad, input, weight, mean, invstd, *sums)
        ctx.eps = eps
        return found

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        grad, input, weight, mean, invstd, grad_dot, grad_sum = ctx.saved_tensors
        on_input, on_weight, on_bias = cotangents
        count = values_per_channel(input)
        if torch.is_grad_enabled() or not dispatch.is_plain(*cotangents):
            # A third derivative needs the statistics as functions of the input.
            mean, invstd, unit = _standardize(input, ctx.eps)
            grad_sum, grad_dot = _channel_sum(grad), _channel_sum(grad * unit)
            on_sum, on_dot = _channel_sum(on_input), _channel_sum(on_input * unit)
            cross = _channel_sum(on_input * grad)
        else:
            sums = [False, True, True]
            _, on_dot, on_sum = _stock_gradients(on_input, input, weight, mean, invstd, sums)
            identity = torch.zeros_like(mean), torch.ones_like(mean)
            _, cross, _ = _stock_gradients(on_input, grad, weight, *identity, sums)

        # With u the standardised input and P(v) = v - mean(v) - u * mean(v * u), the input's
        # gradient is gain * P(grad). Each result is linear in grad, on_input and u per channel.
        gain = weight * invstd
        to_weight = invstd * (cross - (on_sum * grad_sum + on_dot * grad_dot) / count)
        slope = on_weight - gain * on_dot / count
        by_grad, by_on = invstd * slope, -invstd * gain * grad_dot / count
        by_unit = -(by_grad * grad_dot + by_on * on_dot + gain * to_weight) / count
        constant = -(by_grad * grad_sum + by_on * on_sum) / count

        def combine(unit: Tensor, constant: Tensor, *terms: tuple[Tensor, Tensor]) -> Tensor:
            total = scale_and_shift(input, unit * invstd, constant - unit * invstd * mean)
            for factor, tensor in terms:
                add = Tensor.addcmul_ if dispatch.is_plain(tensor) else Tensor.addcmul
                total = add(total, tensor, _per_channel(factor, input))
            return total

        to_grad = combine(slope, on_bias - gain * on_sum / count, (gain, on_input))
        to_input = combine(by_unit, constant, (by_grad, grad), (by_on, on_input))
        return to_grad, to_input, to_weight, None, None, None


def fixed_norm(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, var: Tensor, eps: float
) -> Tensor:
    """BatchNorm of plain tensors by constant statistics."""
    if not dispatch.is_tracked(input, weight, bias):
        return native_batch_norm(input, weight, bias, mean, var, False, 0.0, eps)[0]
    return _FixedNorm.apply(*map(dispatch.non_leaf, (input, weight, bias)), (mean, var), eps)


class _FixedNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        statistics: tuple[Tensor, Tensor],
        eps: float,
    ) -> Tensor:
        mean, var = statistics
        # New tensors, since a later train-mode call may update the statistics in place.
        ctx.save_for_backward(input, weight, mean.clone(), (var + eps).rsqrt_())
        ctx.has_bias = bias is not None
        return native_batch_norm(input, weight, bias, mean, var, False, 0.0, eps)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, mean, invstd = ctx.saved_tensors
        wants_input, *wants_sums = dispatch.wanted(ctx, True, weight is not None, ctx.has_bias)
        by_input = by_weight = by_bias = None
        if wants_input:
            by_input = grad * _per_channel(invstd if weight is None else weight * invstd, input)
        if any(wants_sums) and not torch.is_grad_enabled() and dispatch.is_plain(grad):
            sums = [False, True, True]
            _, by_weight, by_bias = _stock_gradients(grad, input, invstd, mean, invstd, sums)
        elif any(wants_sums):
            by_bias = _channel_sum(grad)
            by_weight = (_channel_sum(grad * input) - mean * by_bias) * invstd
        by_weight, by_bias = (
            by_weight if wants_sums[0] else None,
            by_bias if wants_sums[1] else None,
        )
        return by_input, by_weight, by_bias, None, None


def _stock_gradients(
    grad: Tensor, input: Tensor, weight: Tensor, mean: Tensor, invstd: Tensor, mask: list[bool]
) -> tuple[Tensor, ...]:
    return batch_norm_backward(
        _like(input, grad), input, weight, None, None, mean, invstd, True, 0.0, mask
    )


def _like(input: Tensor, grad: Tensor) -> Tensor:
    """`grad` in the layout of `input`, which the vectorised kernels need."""
    if input.dim() == 4 and input.is_contiguous(memory_format=torch.channels_last):
        return grad.contiguous(memory_format=torch.channels_last)
    return grad.contiguous() if input.is_contiguous() else grad


def elementary(input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    output = _standardize(input, eps)[2]
    if weight is not None:
        output = output * _per_channel(weight, input)
    return (output if bias is None else output + _per_channel(bias, input)).to(input.dtype)


def _elementary_gradients(
    grad: Tensor, input: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, ...]:
    _, invstd, unit = _standardize(input, eps)
    count = values_per_channel(input)
    by_weight, by_bias = _channel_sum(grad * unit), _channel_sum(grad)
    projected = grad - scale_and_shift(unit, by_weight / count, by_bias / count)
    return projected * _per_channel(weight * invstd, input), by_weight, by_bias


def _standardize(input: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    mean, var = moments(input)
    invstd = (var + eps).rsqrt()
    return mean, invstd, (input - _per_channel(mean, input)) * _per_channel(invstd, input)


def scale_and_shift(input: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """`input * scale + shift`, with a scale and a shift for each channel."""
    if dispatch.is_vmapped(input) and input.dim() > 2:
        return dispatch.as_channels(lambda _, *args: scale_and_shift(*args), input, scale, shift)
    if suits_kernels(input, scale, shift):
        # The BatchNorm kernel is vectorised in every layout, which a broadcast addcmul is not.
        return fixed_norm(input, scale, shift, torch.zeros_like(scale), torch.ones_like(scale), 0.0)
    return torch.addcmul(_per_channel(shift, input), input, _per_channel(scale, input))


def _per_channel(vector: Tensor, input: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (input.dim() - 2))


def _channel_sum(tensor: Tensor) -> Tensor:
    return tensor.sum([0, *range(2, tensor.dim())])


def values_per_channel(input: Tensor) -> int:
    count = input.shape[0] * input.shape[2:].numel()
    if count == 1:
        raise ValueError(
            "Expected more than 1 value per channel for BatchNorm's batch statistics, "
            f"but its input is {tuple(input.shape)}."
        )
    return count


def moments(input: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and biased variance of each channel, in at least single precision."""
    values_per_channel(input)
    input = input.to(torch.promote_types(input.dtype, torch.float32))
    dims = [0, *range(2, input.dim())]
    mean = input.mean(dims, keepdim=True)
    centred = input - mean
    return mean.flatten(), (centred * centred).mean(dims)
