"""`F.batch_norm`, right to every order of derivative. The stock third derivative raises."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..internals import transforms_active
from ..internals.kernels import native_batch_norm
from . import batch_norm_derivatives as derivatives
from . import dispatch
from .batch_norm_derivatives import moments, suits_kernels, values_per_channel

Normalizer = Callable[
    [Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None, float, float], Tensor
]
"""`(input, running_mean, running_var, weight, bias, momentum, eps) -> output`."""

_normalizer: ContextVar[Normalizer | None] = ContextVar("normalizer", default=None)


@contextmanager
def normalizing_with(normalizer: Normalizer) -> Iterator[None]:
    """Decide which statistics BatchNorm uses in this thread, whatever each layer's mode."""
    token = _normalizer.set(normalizer)
    try:
        yield
    finally:
        _normalizer.reset(token)


def normalize(
    input: Tensor, mean: Tensor, var: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    """BatchNorm by given statistics, which may themselves be differentiated."""
    _require_channels(input, mean, var, weight, bias)
    if not (mean.requires_grad or var.requires_grad) and suits_kernels(
        input, mean, var, weight, bias
    ):
        return derivatives.fixed_norm(input, weight, bias, mean, var, eps)
    scale = (var + eps).rsqrt() if weight is None else weight * (var + eps).rsqrt()
    shift = -mean * scale if bias is None else torch.addcmul(bias, mean, scale, value=-1)
    return derivatives.scale_and_shift(input, scale, shift).to(input.dtype)


def by_batch_statistics(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
) -> Tensor:
    """Train-mode BatchNorm. The running statistics, if any, are updated in place."""
    if (running_mean is None) != (running_var is None):
        raise ValueError("BatchNorm takes running_mean and running_var together, or neither.")
    _require_channels(input, running_mean, running_var, weight, bias)
    count = values_per_channel(input)
    if count == 0:
        return F.batch_norm(input, running_mean, running_var, weight, bias, True, momentum, eps)
    if suits_kernels(input, running_mean, running_var, weight, bias):
        if dispatch.expects_first_order():
            return F.batch_norm(input, running_mean, running_var, weight, bias, True, momentum, eps)
        tensors = map(dispatch.non_leaf, (input, weight, bias))
        return derivatives.TrainNorm.apply(*tensors, (running_mean, running_var), momentum, eps)

    def all_tasks(_: int, input: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        return by_batch_statistics(input, None, None, weight, bias, momentum, eps)

    if running_mean is not None and running_var is not None:
        mean, var = moments(input.detach())
        running_mean.mul_(1 - momentum).add_(mean, alpha=momentum)
        running_var.mul_(1 - momentum).add_(var, alpha=momentum * count / (count - 1))
    if dispatch.is_vmapped(input):
        return dispatch.as_channels(all_tasks, input, weight, bias)
    return derivatives.elementary(input, weight, bias, eps)


def by_running_statistics(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
) -> Tensor:
    """Eval-mode BatchNorm."""
    if running_mean is None or running_var is None:
        raise ValueError("This BatchNorm layer keeps no running statistics to normalise by.")
    constant = not (running_mean.requires_grad or running_var.requires_grad)
    if constant and not dispatch.repays_overhead(input) and dispatch.is_plain(input):
        return F.batch_norm(input, running_mean, running_var, weight, bias, False, momentum, eps)
    return normalize(input, running_mean, running_var, weight, bias, eps)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    normalizer = _normalizer.get() or (by_batch_statistics if training else by_running_statistics)
    return normalizer(input, running_mean, running_var, weight, bias, momentum, eps)


def _torch_batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    return batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)


def _native_batch_norm(input: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    # Elsewhere the kernel is right or raises, and the Functions here are built on it.
    if transforms_active():
        raise RuntimeError(
            "Under torch.func, torch.native_batch_norm can have a wrong second derivative. "
            "Call F.batch_norm instead."
        )
    return native_batch_norm(input, *args, **kwargs)


def _require_channels(input: Tensor, *vectors: Tensor | None) -> None:
    for vector in vectors:
        if vector is not None and (vector.numel(),) != input.shape[1:2]:
            raise ValueError(
                f"A BatchNorm of {vector.numel()} channels got an input of {tuple(input.shape)}."
            )


REPLACEMENTS: dict[Callable[..., Any], Callable[..., Any]] = {
    F.batch_norm: batch_norm,
    torch.batch_norm: _torch_batch_norm,
    native_batch_norm: _native_batch_norm,
}
