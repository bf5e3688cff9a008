"""What the fast operations ask of autograd and `vmap`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual

from ..internals import pytree
from ..internals.autograd import may_execute
from ..internals.transforms import as_stacks as as_stacks
from ..internals.transforms import is_vmapped as is_vmapped
from ..internals.transforms import transforms_active, vmap
from ..internals.transforms import unwrapped as unwrapped

_first_order: ContextVar[bool] = ContextVar("first_order", default=False)

FEWEST_ELEMENTS = 2**16
"""On a smaller input, a custom Function's own overhead outweighs a cheaper double backward."""


@contextmanager
def expecting_first_order(expected: bool) -> Iterator[None]:
    """Say that no double backward will follow. This changes speed only."""
    token = _first_order.set(expected)
    try:
        yield
    finally:
        _first_order.reset(token)


def expects_first_order() -> bool:
    return not torch.is_grad_enabled() or (not torch.compiler.is_compiling() and _first_order.get())


def repays_overhead(input: Tensor) -> bool:
    """Whether a cheaper double backward is worth having, where the stock one is right too."""
    return input.numel() >= FEWEST_ELEMENTS and not expects_first_order()


def is_plain(first: Tensor, *others: Tensor | None) -> bool:
    """Whether these are dense tensors of one real type that only reverse-mode autograd watches."""
    if (
        transforms_active()
        or torch.compiler.is_compiling()
        or first.is_meta
        or _is_autocast_on("cpu" if first.is_cpu else first.device.type)
        or first.dtype not in (torch.float32, torch.float64)
        or first.layout != torch.strided
        or first.is_nested
        or first.numel() == 0
    ):
        return False
    return all(
        type(x) in (Tensor, nn.Parameter)
        and x.dtype == first.dtype
        and _has_storage(x)
        and unpack_dual(x).tangent is None
        for x in (first, *others)
        if x is not None
    )


def _is_autocast_on(device: str) -> bool:
    return torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)


def _has_storage(tensor: Tensor) -> bool:
    """False for the batches of `torch.autograd.grad(is_grads_batched=True)`."""
    try:
        tensor.untyped_storage()
    except RuntimeError:
        return False
    return True


def is_tracked(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def non_leaf(tensor: Any) -> Any:
    """`tensor` in a form that `wanted` can ask about: autograd refuses the question for a leaf."""
    is_leaf = tensor is not None and tensor.requires_grad and tensor.is_leaf
    return tensor.view_as(tensor) if is_leaf else tensor


def wanted(ctx: Any, *given: bool) -> list[bool]:
    """For a Function's leading inputs, whether the running backward pass uses their gradient.

    `ctx.needs_input_grad` only tells whether some pass might. `given` is False for a None input.
    """
    nodes = (node for node, _ in ctx.next_functions)
    found = [next(nodes) if is_tensor else None for is_tensor in given]
    return [may_execute(node) for node in found]


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """Apply `function` to each tensor of a nested container."""
    if isinstance(tree, Tensor):
        return function(tree)
    if type(tree) is dict:
        return {key: map_tensors(function, value) for key, value in tree.items()}
    if type(tree) in (tuple, list):
        return type(tree)([map_tensors(function, item) for item in tree])
    return None if tree is None else pytree.tree_map(partial(_on_tensor, function), tree)


def _on_tensor(function: Callable[[Tensor], Any], leaf: Any) -> Any:
    if leaf is not None and not isinstance(leaf, Tensor):
        raise TypeError(f"Only tensors can be stacked by task, not a {type(leaf).__name__}.")
    return None if leaf is None else function(leaf)


def map_tasks(function: Callable[..., Any], tasks: int, args: Any) -> Any:
    """`torch.vmap(function, randomness="different")(*args)`, where None passes through.

    On a small model, `torch.vmap` spends a fifth of a meta-step checking its arguments.
    """
    return vmap(function, tasks, args, map_tensors)


def as_channels(
    operation: Callable[..., Tensor], input: Tensor, *per_channel: Tensor | None
) -> Tensor:
    """Run a vmapped operation as one plain call whose channels are those of all the tasks.

    `operation(tasks, input, *per_channel)` sees `input` as `(N, tasks * C, ...)` and each other
    tensor as `(tasks * C, ...)`.
    """

    def merged(input: Tensor, *others: Tensor | None) -> Tensor:
        flat = (x if x is None else _flatten_tasks(x) for x in others)
        output = operation(len(input), input.transpose(0, 1).flatten(1, 2), *flat)
        return output.unflatten(1, (len(input), -1))

    return as_stacks(merged, input, *per_channel, dim=1)


def _flatten_tasks(stack: Tensor) -> Tensor:
    if stack.dim() == 5 and stack.stride(2) == 1:
        # Flattening an expanded stack copies it, and would lose its channels-last order.
        return stack.permute(0, 1, 3, 4, 2).flatten(0, 1).permute(0, 3, 1, 2)
    return stack.flatten(0, 1)
