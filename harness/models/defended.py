"""A model with the layers that defences add to it."""

from collections.abc import Sequence

from torch import nn

from ..channel.defences import DEFENCES, Defence
from ..core.errors import InputError
from ..modalities.inputs import Inputs

_MARK = "_added_by_a_defence"


def defended_model(model: nn.Module, defences: Sequence[Defence], inputs: Inputs) -> nn.Module:
    """It may change `model`."""
    own = set(model.modules())
    for defence in defences:
        model = defence.defend_model(model, inputs)
        if not isinstance(model, nn.Module):
            raise InputError(
                f"defences: defend_model of {DEFENCES.name_of(defence)!r} must return the model."
            )
    for module in set(model.modules()) - own:
        setattr(module, _MARK, True)
    return model


def eval_but_for_defences(model: nn.Module) -> nn.Module:
    """For a client that trains in eval mode, which must not turn its defences' noise off."""
    for module in model.eval().modules():
        module.training = hasattr(module, _MARK)
    return model
