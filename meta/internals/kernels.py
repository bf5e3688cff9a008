"""Kernels that torch does not document, and a call that passes by a mode just once."""

import threading
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from .lookup import find, trial, unsupported

convolution_backward = find("torch.ops.aten.convolution_backward.default")
batch_norm_backward = find("torch.ops.aten.native_batch_norm_backward.default")
native_batch_norm = find("torch.native_batch_norm")
native_layer_norm = find("torch.native_layer_norm")
weight_norm = find("torch._weight_norm")
_attention = find("torch._scaled_dot_product_attention_math")
_redispatch = find("torch.overrides.redispatch_function")
_choosing_attention = threading.RLock()


def _wave(*shape: int) -> Tensor:
    count = torch.Size(shape).numel()
    return torch.arange(count, dtype=torch.float32).square().sin().view(shape)


def _agree(found: Any, expected: Any) -> bool:
    # Loosely, since a GPU may round to TF32.
    pairs = zip(found, expected, strict=True)
    return all(a.shape == b.shape and (a - b).norm() <= 0.01 * b.norm() for a, b in pairs)


@trial
def has_convolution_backward(device: torch.device) -> bool:
    """Whether the kernel gives the gradients that autograd gives on the CPU."""
    tensors = [_wave(*shape).requires_grad_() for shape in ((2, 4, 7), (6, 2, 2), (6,))]
    output = F.conv1d(tensors[0], tensors[1], tensors[2], stride=2, padding=1, dilation=3, groups=2)
    grad = _wave(*output.shape)
    moved = (x.detach().to(device) for x in (grad, *tensors[:2]))
    found = convolution_backward(*moved, [6], [2], [1], [3], False, [0], 2, [True] * 3)
    return _agree([x.cpu() for x in found], torch.autograd.grad(output, tensors, grad))


@trial
def has_batch_norm_kernels(device: torch.device) -> bool:
    """Whether they speak of the inverse deviation. A back end is free to save the variance."""
    tensors = [_wave(*shape).add(1).mul(3).requires_grad_() for shape in ((4, 3), (3,), (3,))]
    output = F.batch_norm(tensors[0], None, None, tensors[1], tensors[2], training=True)
    grad = _wave(3, 4).t()
    var, mean = torch.var_mean(tensors[0].detach(), 0, correction=0)
    expected = [output, mean, var.rsqrt(), *torch.autograd.grad(output, tensors, grad), output]

    input, weight, bias, grad = (x.detach().contiguous().to(device) for x in (*tensors, grad))
    found = [*native_batch_norm(input, weight, bias, None, None, True, 0.1, 1e-5)]
    found += batch_norm_backward(grad, input, weight, None, None, *found[1:], True, 0.0, [True] * 3)
    fixed = mean.to(device), var.to(device)
    found.append(native_batch_norm(input, weight, bias, *fixed, False, 0.0, 0.0)[0])
    return _agree([x.cpu() for x in found], expected)


@trial
def batches_channels_last_pooling() -> bool:
    """Whether `vmap` can run over the second derivative of such pooling. Older torch raises."""
    input = _wave(1, 2, 2, 2).contiguous(memory_format=torch.channels_last).requires_grad_()
    (grad,) = torch.autograd.grad(F.max_pool2d(input, 2).square().sum(), input, create_graph=True)
    torch.vmap(lambda v: torch.autograd.grad(grad, input, v))(_wave(2, 1, 2, 2, 2))
    return True


@trial
def _has_reference_attention() -> bool:
    query, key, value = _wave(3, 1, 2, 4, 4)
    return all(
        _agree(
            [_attention(query, key, value, mask, 0.0, is_causal, scale=2.0)[0]],
            [F.scaled_dot_product_attention(query, key, value, mask, 0.0, is_causal, scale=2.0)],
        )
        for mask, is_causal in ((_wave(4, 4), False), (None, True))
    )


def reference_attention(*args: Any, **kwargs: Any) -> Tensor:
    """`F.scaled_dot_product_attention` by elementary operations."""
    if _has_reference_attention():
        return _attention(*args, **kwargs)[0]
    # This chooses the kernel for every thread, so two must not put each other's choice back.
    with _choosing_attention, sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(*args, **kwargs)


def run_body(function: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a Python function of torch, so that a mode sees the calls in it and not the function."""
    if _redispatch is not None:
        return _redispatch(function, types, args, kwargs)
    if "has_torch_function" not in function.__code__.co_names:
        raise unsupported(function.__name__, "torch.overrides.redispatch_function")
    scope = function.__globals__ | {"has_torch_function": lambda _: False}
    body: Callable[..., Any] = FunctionType(function.__code__, scope, None, function.__defaults__)
    return body(*args, **(function.__kwdefaults__ or {}) | kwargs)
