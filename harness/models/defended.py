"""A model with the layers that defences add to it."""

from collections.abc import Sequence, Set

from torch import nn

from ..channel.defences import DEFENCES, Defence
from ..core.errors import InputError
from ..core.randomness import borrowed_torch_generator
from ..modalities.inputs import Inputs
from .copying import copy_model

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


def as_defended(
    model: nn.Module, names: Set[str], defences: Sequence[Defence], inputs: Inputs
) -> nn.Module:
    """A copy of a user's model, defended unless it already is. `names` are the client's tensors."""
    defences = [defence for defence in defences if defence.overrides("defend_model")]
    if defences and not any(hasattr(module, _MARK) for module in model.modules()):
        with borrowed_torch_generator(0):
            defended = defended_model(copy_model(model), defences, inputs)
        if defended.state_dict().keys() == names:
            return defended
    return copy_model(model)


def eval_but_for_defences(model: nn.Module) -> nn.Module:
    """For a client that trains in eval mode, which must not turn its defences' noise off."""
    for module in model.eval().modules():
        module.training = hasattr(module, _MARK)
    return model
