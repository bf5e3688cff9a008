"""Catch the `autograd.Function`s whose derivatives torch would drop without a word."""

import inspect
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from ..internals.autograd import function_of
from ..internals.transforms import grad_transform_active
from .tensors import graph_nodes, tensors_in

_ONCE_DIFFERENTIABLE = once_differentiable(lambda ctx: None).__code__


def refuse_reentrant_checkpoint() -> None:
    """Raise if one is running. Other libraries' versions keep torch's name for it."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_qualname.endswith("CheckpointFunction.forward"):
            raise RuntimeError(
                "Reentrant checkpointing hides the weights that it uses from "
                "torch.autograd.grad. Pass use_reentrant=False to checkpoint()."
            )
        frame = frame.f_back


def refuse_under_transform(function: Any) -> None:
    """Raise if torch.func differentiates a once-differentiable `function`: the order is unknown."""
    if _is_once_differentiable(function) and grad_transform_active():
        raise RuntimeError(_first_order_only(function))


def refuse_second_derivatives(output: Any) -> None:
    """Make a backward pass with `create_graph=True` raise at each once-differentiable node."""
    for node in graph_nodes(tensors_in(output)):
        function = function_of(node)
        if _is_once_differentiable(function):

            def refuse(grads: Any, function: Any = function) -> None:
                if torch.is_grad_enabled():
                    raise RuntimeError(_first_order_only(function))

            node.register_prehook(refuse)


def _is_once_differentiable(function: Any) -> bool:
    backward = getattr(function, "backward", None)
    while backward is not None:
        if getattr(backward, "__code__", None) is _ONCE_DIFFERENTIABLE:
            return True
        backward = getattr(backward, "__wrapped__", None)
    return False


def _first_order_only(function: Any) -> str:
    return (
        f"{function.__name__} is marked once_differentiable, so its part of a second derivative "
        "would be lost. Write its backward in differentiable operations and drop the mark, or "
        "take first derivatives only, without create_graph or torch.func."
    )
