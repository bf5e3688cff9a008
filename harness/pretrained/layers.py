"""Changes to a pretrained network that keep its parameters' names."""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from meta.internals import NormBase

from ..core.registry import SettingError


def train_whole(model: nn.Module, freeze_embeddings: bool) -> None:
    tables = [module.weight for module in model.modules() if isinstance(module, nn.Embedding)]
    if freeze_embeddings and not tables:
        raise SettingError("model.freeze_embeddings", "this model has no table of embeddings.")
    for weight in model.parameters():
        if not (freeze_embeddings and any(weight is table for table in tables)):
            weight.data = weight.data.clone()
            weight.requires_grad = True


def to_training_mode(model: nn.Module) -> None:
    """A frozen BatchNorm keeps its statistics, since they are part of the base."""
    for module in model.train().modules():
        weights = list(module.parameters(recurse=False))
        if isinstance(module, NormBase) and not any(weight.requires_grad for weight in weights):
            module.training = False


def turn_dropout_off(model: nn.Module) -> None:
    """Its rate is a layer's `p`, or a number on a module or a config that a function is given."""
    for module in model.modules():
        for holder in (module, getattr(module, "config", None)):
            is_dropout = any(word in type(holder).__name__ for word in ("Drop", "StochasticDepth"))
            for name, value in list(getattr(holder, "__dict__", {}).items()):
                if type(value) is float and ("drop" in name or (is_dropout and name == "p")):
                    setattr(holder, name, 0.0)


def cast_inputs_of(module: nn.Module) -> None:
    """Where a float32 head meets a bfloat16 base, or float32 pixels do."""
    module.register_forward_pre_hook(_like_weights)


def _like_weights(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    dtype = next(module.parameters()).dtype
    return tuple(x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x for x in args)


def accept_grey(model: nn.Module) -> None:
    model.register_forward_pre_hook(_as_colour)


def _as_colour(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(pixels.expand(-1, 3, -1, -1) for pixels in args)


def compute_in_bfloat16(model: nn.Module) -> None:
    """Mixed precision: the weights stay float32, or small steps would be rounded away."""
    model.forward = MethodType(_autocast_forward, model)


def _autocast_forward(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    device = next(model.parameters()).device.type
    with torch.autocast(device, torch.bfloat16, cache_enabled=False):
        output = type(model).forward(model, *args, **kwargs)
    return output.float() if isinstance(output, Tensor) else output
