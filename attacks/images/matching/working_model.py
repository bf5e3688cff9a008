"""The attacker's own copy of the model, arranged for many cheap double backward passes."""

import torch
from torch import Tensor, nn

from harness.models.copying import copy_model
from harness.models.state import hooks_of

from ...replay import drops_out

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_NORMS = (*_BATCH_NORMS, nn.GroupNorm, nn.LayerNorm)
_NEGLIGIBLE = 0.02


def working_copy(model: nn.Module, lean: bool) -> nn.Module:
    """A copy without dropout, since the mean over unknown masks is nearer than any one draw.

    Half precision becomes float32, since a search's small gradients would vanish in it.

    Args:
        model: It is not changed.
        lean: Also freeze the norm layers where they hold a negligible part of the weights. Their
            gradients cost several passes over the activations and tell little that is new.
    """
    model = copy_model(model)
    if any(weight.element_size() < 4 for weight in model.parameters()):
        model.float()
    for module in filter(drops_out, model.modules()):
        module.training = False
    if lean:
        _freeze_norms(model)
    return model


def accepts_channels_last(model: nn.Module, sample: Tensor) -> bool:
    """Whether `model` has convolutions, which are faster so, and no `view` that forbids it."""
    if not any(isinstance(module, nn.Conv2d) for module in model.modules()):
        return False
    trial = copy_model(model).to(memory_format=torch.channels_last)
    try:
        with torch.no_grad():
            trial(sample.contiguous(memory_format=torch.channels_last))
    except RuntimeError:
        return False
    return True


def _freeze_norms(model: nn.Module) -> None:
    norms = [module for module in model.modules() if type(module) in _NORMS]
    if sum(map(_trainable_size, norms)) > _NEGLIGIBLE * _trainable_size(model):
        return
    for norm in norms:
        norm.requires_grad_(False)
    for parent in list(model.modules()):
        if type(parent) is not nn.Sequential:
            continue
        for name, child in parent.named_children():
            is_fixed = type(child) in _BATCH_NORMS and child.running_var is not None
            if is_fixed and not (child.training or hooks_of(child)):
                setattr(parent, name, _Affine(child))


def _trainable_size(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters() if weight.requires_grad)


class _Affine(nn.Module):
    """A frozen eval-mode BatchNorm, whose derivatives are then one product each."""

    scale: Tensor
    shift: Tensor

    def __init__(self, norm: nn.Module) -> None:
        super().__init__()
        state = norm.state_dict()
        scale = state.get("weight", 1) * (state["running_var"] + norm.eps).rsqrt()
        self.register_buffer("scale", scale)
        self.register_buffer("shift", state.get("bias", 0) - state["running_mean"] * scale)

    def forward(self, values: Tensor) -> Tensor:
        shape = (-1, *[1] * (values.dim() - 2))
        return torch.addcmul(self.shift.view(shape), values, self.scale.view(shape))
