"""Copy a model, including those that `copy.deepcopy` refuses."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from meta.forward.special_modules import graph_caches
from meta.internals import base_of

from ..core.sharing import is_shared, shared

Model = TypeVar("Model", bound=nn.Module)


def copy_model(model: Model) -> Model:
    """A deep copy that shares no tensor with `model`, and remembers no graph that it has seen.

    A tensor that was computed from the weights, as `weight_norm`, `spectral_norm` and `prune`
    keep one, is copied by value. A view of a weight becomes a view of that weight's copy.
    Weights that are shared until they are written to, as a pretrained base's are, stay so.
    """
    caches = (vars(module)[key] for module in model.modules() for key in graph_caches(module))
    memo: dict[int, Any] = {id(cache): None for cache in caches}
    for weight in model.parameters():
        if not weight.requires_grad and is_shared(weight):
            memo[id(weight)] = nn.Parameter(shared(weight), requires_grad=False)
    with _CopyingAnyTensor():
        copied = copy.deepcopy(model, memo)
    # TorchScript copies a weight by cloning it, which would send its gradient to the original.
    for weight, own in zip(model.parameters(), copied.parameters(), strict=True):
        if not isinstance(own, nn.Parameter):
            own.detach_().requires_grad_(weight.requires_grad)
    return copied


class _CopyingAnyTensor(TorchFunctionMode):
    """Meets each tensor that `deepcopy` reaches, however deep in a list or a helper it lies."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is Tensor.__deepcopy__:
            return _copy_tensor(*args)
        return func(*args, **(kwargs or {}))


def _copy_tensor(tensor: Tensor, memo: dict[int, Any]) -> Tensor:
    if is_lazy(tensor):
        return nn.UninitializedBuffer(device=tensor.device, dtype=tensor.dtype)  # type: ignore[call-arg]
    if tensor.is_leaf:
        return copy.deepcopy(tensor, memo)
    base = base_of(tensor)
    if not isinstance(base, nn.Parameter) or base.dtype != tensor.dtype:
        return tensor.detach().clone()
    # By value, a weight that is tied as `weight.t()` would silently stop training.
    offset = tensor.storage_offset() - base.storage_offset()
    with torch.enable_grad():
        return copy.deepcopy(base, memo).as_strided(tensor.shape, tensor.stride(), offset)
