"""What fused and adaptive kernels assume about the memory of weights and gradients."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

_FUSED_DEVICES = ("cpu", "cuda", "mps", "xpu")


def can_fuse(parameters: Iterable[Tensor]) -> bool:
    return all(
        weight.device.type in _FUSED_DEVICES
        and weight.is_floating_point()
        and (weight.is_contiguous() or weight.is_contiguous(memory_format=torch.channels_last))
        for weight in parameters
    )


def taking_any_gradient(optimizer: Optimizer) -> Optimizer:
    """Before each step, make every gradient dense and lay it out as its weight is.

    Most kernels refuse a sparse gradient, and the fused ones walk through memory in order, so they
    would pair a transposed gradient with the wrong weights.
    """
    optimizer.register_step_pre_hook(_before_step)
    return optimizer


def _before_step(
    optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    closure: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")
    if closure is None:
        _lay_out_gradients(optimizer)
        return None

    def closure_then_lay_out() -> Any:
        with torch.enable_grad():
            loss = closure()
        _lay_out_gradients(optimizer)
        return loss

    return args[:1], kwargs | {"closure": closure_then_lay_out}


def _lay_out_gradients(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        for weight in group["params"]:
            grad = weight.grad
            if grad is not None and (grad.is_sparse or grad.stride() != weight.stride()):
                weight.grad = torch.empty_like(weight).copy_(grad.detach().to_dense())
