"""Find a linear layer that can hold bins, and the one that it feeds, by running the model."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from meta.internals import pytree

from ..core.errors import InputError

NEEDS = (
    "A server that chooses the weights needs two trained linear layers, the first with a bias, "
    "and only a ReLU between them."
)


@dataclass(frozen=True, eq=False)
class LinearCall:
    """One call of a linear layer. `output` is on autograd's tape."""

    name: str
    layer: nn.Linear
    input: Tensor
    output: Tensor


@torch.enable_grad()
def linear_calls(model: nn.Module, batch: Tensor) -> tuple[list[LinearCall], Tensor]:
    """The linear layers that `model` calls, in order, and all its outputs as a row an example."""
    names = {layer: name for name, layer in model.named_modules() if isinstance(layer, nn.Linear)}
    calls: list[LinearCall] = []

    def record(layer: Any, args: Any, kwargs: Any, output: Tensor) -> Tensor:
        taken = (*args, *kwargs.values())[0].detach().clone()
        calls.append(LinearCall(names[layer], layer, taken, output.requires_grad_()))
        return output.clone()  # An in-place activation may follow.

    hooks = [layer.register_forward_hook(record, with_kwargs=True) for layer in names]
    try:
        leaves = pytree.tree_leaves(model(batch))
    finally:
        for hook in hooks:
            hook.remove()
    outputs = [t for t in leaves if isinstance(t, Tensor) and t.is_floating_point()]
    rows = [t.reshape(len(batch), -1) for t in outputs if t.shape[:1] == batch.shape[:1]]
    if not rows:
        raise InputError("The model returns no tensor with a row for each example.")
    return calls, torch.cat(rows, 1)


def suitable_pair(model: nn.Module, batch: Tensor) -> tuple[LinearCall, LinearCall]:
    """The earliest layer that can hold bins, and the next. Raises `InputError` if there is none."""
    calls, _ = linear_calls(model, batch)
    if len(calls) < 2:
        raise InputError(f"{NEEDS} This model calls {'only one' if calls else 'no'} linear layer.")
    reasons = []
    for first, second in pairwise(calls):
        reason = _objection(first, second, calls, len(batch))
        if reason is None:
            return first, second
        reasons.append(reason)
    raise InputError(f"{NEEDS} In this model, {'; '.join(list(dict.fromkeys(reasons))[:3])}.")


def modules_before(model: nn.Module, batch: Tensor, layer: nn.Module) -> list[nn.Module]:
    """Those that run before `layer` and have weights of their own, all of them trained."""
    order: list[nn.Module] = []
    hooks = [m.register_forward_hook(lambda m, *_: order.append(m)) for m in model.modules()]
    try:
        model(batch)
    finally:
        for hook in hooks:
            hook.remove()
    return [
        module
        for module in order[: order.index(layer)]
        if {weight.requires_grad for weight in module.parameters(recurse=False)} == {True}
    ]


def _objection(
    first: LinearCall, second: LinearCall, calls: list[LinearCall], count: int
) -> str | None:
    if first.layer.bias is None:
        return f"{first.name!r} has no bias"
    if first.input.numel() != count * first.layer.in_features:
        return f"{first.name!r} takes several rows for each example"
    if first.layer.out_features < 2:
        return f"{first.name!r} has a single unit"
    for call, keys in ((first, ("weight", "bias")), (second, ("weight",))):
        own = dict(call.layer.named_parameters(recurse=False))
        if not all(key in own and own[key].requires_grad for key in keys):
            return f"{call.name!r} is frozen, or computes its weights from others"
        if sum(other.layer.weight is call.layer.weight for other in calls) > 1:
            return f"the weight of {call.name!r} is used more than once"
        if torch.finfo(call.layer.weight.dtype).bits < 32:
            return f"{call.name!r} is in half precision, which is too coarse for its thresholds"
    if not _is_rectified(first.output.detach().flatten(), second.input.flatten()):
        return (
            f"something else, such as dropout or a norm, lies between {first.name!r} and "
            f"{second.name!r}"
        )
    return None


def _is_rectified(before: Tensor, after: Tensor) -> bool:
    """A leaky ReLU serves too, since its slope also steps at zero."""
    if before.shape != after.shape:
        return False
    lowest = before.argmin()
    leak = after[lowest] / before[lowest] if before[lowest] < 0 else 0.0
    return bool(leak < 1) and torch.allclose(after, before.where(before > 0, leak * before))
