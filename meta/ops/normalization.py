"""Normalisations in elementary operations: the fused kernels' higher derivatives are wrong."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..internals import kernels


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    shape = torch.Size(normalized_shape)
    affine_fits = all(part is None or part.shape == shape for part in (weight, bias))
    if input.is_nested or input.shape[-len(shape) :] != shape or not affine_fits:
        # Torch words the shape error, where the formula below would broadcast.
        return F.layer_norm(input, shape, weight, bias, eps)
    dims = tuple(range(-len(shape), 0))
    wide = _at_least_float32(input)
    centred = wide - wide.mean(dims, keepdim=True)
    scale = (centred.square().mean(dims, keepdim=True) + eps).rsqrt()
    return _affine(centred * scale, weight, bias).to(input.dtype)


def native_layer_norm(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    return layer_norm(*args, **kwargs), *kernels.native_layer_norm(*args, **kwargs)[1:]


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    count = input.shape[2:].numel()
    if not use_input_stats or count == 1:
        return F.instance_norm(
            input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps
        )
    wide = _at_least_float32(input).flatten(2)
    mean = wide.mean(2, keepdim=True)
    centred = wide - mean
    variance = centred.square().mean(2, keepdim=True)
    for running, seen in (running_mean, mean), (running_var, variance * (count / (count - 1))):
        if running is not None:
            running.copy_((1 - momentum) * running + momentum * seen.detach().mean((0, 2)))
    weight, bias = (None if part is None else part[:, None] for part in (weight, bias))
    output = _affine(centred * (variance + eps).rsqrt(), weight, bias)
    return output.reshape(input.shape).to(input.dtype)


def torch_instance_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    running = running_mean, running_var
    return instance_norm(input, *running, weight, bias, use_input_stats, momentum, eps)


def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    return v * (g / torch.norm_except_dim(v, 2, dim))


def _affine(value: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    value = value if weight is None else value * weight
    return value if bias is None else value + bias


def _at_least_float32(value: Tensor) -> Tensor:
    return value.float() if value.dtype in (torch.float16, torch.bfloat16) else value


REPLACEMENTS: dict[Callable[..., Any], Callable[..., Any]] = {
    F.layer_norm: layer_norm,
    torch.layer_norm: layer_norm,
    kernels.native_layer_norm: native_layer_norm,
    F.instance_norm: instance_norm,
    torch.instance_norm: torch_instance_norm,
    kernels.weight_norm: weight_norm,
}
