"""Questions about tensors: where they are, whose memory they use, what they were made from."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ..internals import unwrapped
from ..internals.autograd import leaf_of


def memory_of(tensor: Tensor) -> Hashable:
    """A key that is equal for tensors which share storage, also inside torch.func."""
    tensor = unwrapped(tensor)
    if tensor.layout != torch.strided:
        return id(tensor)
    return tensor.untyped_storage()


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors in nested containers and plain objects, such as a model's output, in order."""
    found: list[Tensor] = []
    _collect(value, found, set())
    return found


def _collect(value: Any, found: list[Tensor], seen: set[int]) -> None:
    if isinstance(value, Tensor):
        found.append(value)
        return
    if id(value) in seen or isinstance(value, nn.Module | type | ModuleType):
        return
    seen.add(id(value))
    children: Iterable[Any]
    if isinstance(value, Mapping):
        children = value.values()
    elif isinstance(value, list | tuple):
        children = value
    elif hasattr(value, "__dataclass_fields__"):
        children = [getattr(value, field, None) for field in value.__dataclass_fields__]
    else:
        children = getattr(value, "__dict__", {}).values()
    for child in children:
        _collect(child, found, seen)


def graph_nodes(tensors: Iterable[Tensor]) -> Iterator[Any]:
    """Every autograd node behind `tensors`, once."""
    pending: list[Any] = [tensor.grad_fn for tensor in tensors]
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            pending.extend(parent for parent, _ in node.next_functions)


def leaves_behind(tensor: Tensor) -> list[Tensor]:
    """Those that `backward` would give a gradient, such as `raw` for `raw.sigmoid()`."""
    if tensor.grad_fn is None:
        return [tensor] if tensor.requires_grad else []
    return [leaf for leaf in map(leaf_of, graph_nodes([tensor])) if leaf is not None]
